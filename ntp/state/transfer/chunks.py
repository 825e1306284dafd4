"""State on the wire: pieces of tensors, dealt to chunks, each sent as one checked all-to-all."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ntp import private
from ntp.comm.group import Movers, Pending
from ntp.errors import InvariantError
from ntp.layout import ranges
from ntp.layout.layout import Move
from ntp.parallel.plans.placement import Cut, copy_all
from ntp.state.checksum import checksum
from ntp.state.live.holdings import Holdings, StateTensor

_WORD = 8  # pieces are padded to it, and each message ends with a checksum of that size
# By sender, a count on the device of messages that failed their checksum.
Corrupt = dict[int, Tensor]


class Piece(NamedTuple):
    source: int
    target: int
    state: StateTensor
    cut: Cut
    dtype: torch.dtype
    shape: tuple[int, ...]
    size: int  # in bytes

    @property
    def padded(self) -> int:
        return -(-self.size // _WORD) * _WORD


class MessageBuffer:
    """A flat buffer with a message for, or from, each member of a group."""

    data: Tensor

    def __init__(self, pieces: Sequence[Sequence[Piece]]) -> None:
        self._pieces = pieces
        self.sizes = [sum(p.padded for p in run) + _WORD if run else 0 for run in pieces]

    def messages(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each message's sender, its payload, and the place of its checksum."""
        for run, message in zip(self._pieces, self.data.split(self.sizes), strict=True):
            if run:
                yield run[0].source, message[:-_WORD], message[-_WORD:].view(torch.int64)

    def views(self) -> Iterator[tuple[Piece, Tensor]]:
        typed: dict[torch.dtype, Tensor] = {}
        offset = self.data.storage_offset()
        for run in self._pieces:
            for piece in run:
                if (dtype := piece.dtype) not in typed:
                    typed[dtype] = self.data.view(dtype)
                start = offset // dtype.itemsize
                yield piece, typed[dtype].as_strided(piece.shape, strides_of(piece.shape), start)
                offset += piece.padded
            offset += _WORD * bool(run)


class Chunk:
    """One chunk in flight. Every member of the group makes one from the same pieces."""

    def __init__(
        self,
        holdings: Holdings,
        group: Movers,
        pieces: Sequence[Piece],
        buffer_of: Callable[[int], Tensor] | None = None,
    ) -> None:
        """`buffer_of` gives at least that many bytes, which are in use until it is received."""
        worker, device = group.members[group.rank], holdings.model.device
        sent: dict[int, list[Piece]] = {peer: [] for peer in group.members}
        taken: dict[int, list[Piece]] = {peer: [] for peer in group.members}
        for piece in pieces:
            if piece.source == worker:
                sent[piece.target].append(piece)
            if piece.target == worker:
                taken[piece.source].append(piece)
        outbox = MessageBuffer(list(sent.values()))
        self._inbox = MessageBuffer(list(taken.values()))
        sizes = [sum(outbox.sizes), sum(self._inbox.sizes)]
        new = functools.partial(torch.empty, dtype=torch.uint8, device=device)
        self.buffer: Tensor = (buffer_of or new)(sum(sizes))
        outbox.data, self._inbox.data = self.buffer[: sum(sizes)].split(sizes)
        if (wire := group.device) != device:  # a gather to the host
            self._inbox.data = torch.empty_like(self._inbox.data, device=wire)
        self._expected = list(self._inbox.messages())
        if self._expected:  # or an earlier message could pass for one that never came
            private.foreach_zero_([place for _, _, place in self._expected])
        places: list[tuple[Tensor, Tensor]] = []
        for piece, view in outbox.views():
            if any(map(ranges.subtract, piece.cut, piece.state.cut(holdings.held))):
                raise InvariantError(f"asked for units of {piece.state.entry.name} that it lacks")
            places += holdings.reads(piece.state, view, piece.cut)
        copy_all(places)
        for _, payload, place in outbox.messages():
            place.copy_(checksum(payload))
        self._pending: Pending = group.all_to_all(
            self._inbox.data, outbox.data.to(wire), self._inbox.sizes, outbox.sizes
        )

    def receive(self, corrupt: Corrupt) -> Iterator[tuple[Piece, Tensor]]:
        """Wait for it. Failed checksums are counted in `corrupt`, to be read once, later."""
        self._pending.wait()
        for source, payload, expected in self._expected:
            corrupt[source] = (checksum(payload) != expected).sum() + corrupt.get(source, 0)
        return self._inbox.views()


def pieces_of(
    holdings: Holdings, state: StateTensor, moves: Sequence[Move], chunk_bytes: int
) -> Iterator[Piece]:
    """Pieces no larger than a chunk, unless a single unit is."""
    placement, dtype = state.entry.placement, holdings.tensor(state).dtype

    def piece(move: Move, units: ranges.Ranges) -> Piece:
        shape = placement.shape_of(cut := placement.only(move.space, units))
        size = math.prod(shape) * dtype.itemsize
        return Piece(move.source, move.target, state, cut, dtype, shape, size)

    room = chunk_bytes - 2 * _WORD
    for move in (move for move in moves if state.part in move.parts):
        if (whole := piece(move, move.units)).size <= room:
            yield from [whole] if whole.size else []
            continue
        rest, count = move.units, max(1, room // max(1, piece(move, ranges.span(0, 1)).size))
        while rest:
            units, rest = ranges.split(rest, count)
            yield piece(move, units)


def chunked(pieces: Sequence[Piece], chunk_bytes: int) -> list[list[Piece]]:
    """Deal pieces to chunks, in none of which a worker moves over `chunk_bytes` in all."""
    chunks: list[list[Piece]] = []
    loads: list[Counter[int]] = []
    open_at: Counter[int] = Counter()
    for piece in pieces:
        ends, size = (piece.source, piece.target), piece.padded + _WORD
        index = max(open_at[end] for end in ends)
        while index < len(chunks) and any(
            loads[index][end] and loads[index][end] + size > chunk_bytes for end in ends
        ):
            index += 1
        if index == len(chunks):
            chunks.append([])
            loads.append(Counter())
        chunks[index].append(piece)
        for end in ends:
            loads[index][end] += size
            open_at[end] = index
    return chunks


@functools.lru_cache(1024)
def strides_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
