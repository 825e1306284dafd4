"""Carries out a generation's moves, in chunks, under the next step's compute.

    chunks    replicated | weights of region 0 | of region 1 | ... | optimizer state ...
    needed    at once    | by its forward      | by its forward    | by the vote

Each chunk is one all-to-all over all senders and receivers, and two are in flight at most, in two
buffers that are reused. When a chunk is issued depends only on the count of region edges, never on
timing, and all are issued before the first gradient bucket. So the collectives keep the job's one
order. Chunks are planned as they fall due, and packed, checked and unpacked on a side stream.

`ThreadedTransfer` moves the same chunks by UCX, which needs no such order.
"""

import functools
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ntp.comm.group import GroupKey, Movers
from ntp.hardware.streams import side_stream
from ntp.layout.layout import Move
from ntp.parallel.plans.placement import copy_all
from ntp.state.live.holdings import Holdings, StateTensor
from ntp.state.transfer.chunks import Chunk, Corrupt, Piece, chunked, pieces_of

_IN_FLIGHT = 2
_LEAST_FILL = 1 / 8  # of a chunk, by all senders together
REPLICATED_SECTION = -1


def transfer_group(moves: Sequence[Move]) -> GroupKey:
    return GroupKey("side", tuple(sorted({w for m in moves for w in (m.source, m.target)})))


class Transfer:
    """One worker's part in a generation's moves. All movers make the same calls on theirs."""

    def __init__(
        self,
        holdings: Holdings,
        group: Movers,
        moves: Sequence[Move],
        chunk_bytes: int,
        on_chunk: Callable[[], None],
    ) -> None:
        self._holdings, self._group, self._on_chunk = holdings, group, on_chunk
        self._chunk_bytes, self._worker = chunk_bytes, group.members[group.rank]
        self._stream = side_stream(holdings.model.device, "transfer")
        self._moves: dict[int, list[Move]] = {}
        self._total_bytes = self._own_bytes = 0
        geometry, item_bytes = holdings.model.geometry, functools.cache(holdings.item_bytes)
        for move in moves:
            self._moves.setdefault(move.space, []).append(move)
            size = geometry.item_count(move.space, move.units) * item_bytes(move.parts)[move.space]
            self._total_bytes += size
            self._own_bytes += size * (self._worker in (move.source, move.target))
        # A section is a region's weights or, after all of those, its optimizer state.
        self._regions = len(holdings.model.regions)
        sections: dict[int, list[StateTensor]] = {}
        for state in holdings.states():
            section = (
                min(state.entry.regions) if state.entry.placement.segments else REPLICATED_SECTION
            )
            sections.setdefault(section + bool(state.key) * (self._regions + 1), []).append(state)
        self._sections = deque(sorted(sections.items()))
        self._planned: deque[tuple[int, list[Piece]]] = deque()
        self._in_flight: deque[tuple[int, bool, Chunk]] = deque()  # and if it brings anything
        self._marks: deque[tuple[int, Any]] = deque()  # by section, of weights that were written
        self._spare: list[Tensor] = []
        self._required = self._prefetched = REPLICATED_SECTION - 1
        self._issued_bytes = self.received_bytes = 0
        self.corrupt: Corrupt = {}

    def require(self, section: int) -> None:
        """Make the compute stream wait for that region's weights, if this worker gets any."""
        if section <= self._required:
            return
        self._required = section
        with self._stream.entered():
            self._issue(section)
            # Replicated buffers may change in the forward pass, so their senders wait as well.
            while any(
                s <= section and (brings or s == REPLICATED_SECTION)
                for s, brings, _ in self._in_flight
            ):
                self._receive()
        self._join_marks(section)

    def prefetch(self, region: int) -> None:
        """Send for the weights up to that region's."""
        if region > self._prefetched:
            self._prefetched = region
            with self._stream.entered():
                self._issue(region)

    def pace(self, fraction: float) -> None:
        """Issue chunks until that fraction of all the bytes is under way."""
        if self._issued_bytes < (due := self._total_bytes * min(fraction, 1)):
            with self._stream.entered():
                self._issue(2 * self._regions, due)

    def flush(self) -> None:
        """Give the side stream all that is left, and free the buffers."""
        with self._stream.entered():
            self._issue(2 * self._regions)
            while self._in_flight:
                self._receive()
        self._spare.clear()

    def release(self) -> None:
        """The script's code comes next. What was asked for so far has the state from before it."""

    def finish(self) -> None:
        self.flush()
        self._stream.join()

    def _after_chunk(self) -> None:
        self._on_chunk()

    def _join_marks(self, section: int) -> None:
        while self._marks and self._marks[0][0] <= section:
            self._stream.join(self._marks.popleft()[1])

    def _issue(self, last_section: int, until_bytes: float = math.inf) -> None:
        while self._issued_bytes < until_bytes:
            while not self._planned and self._sections and self._sections[0][0] <= last_section:
                section, pieces = self._next_section()
                self._planned += [(section, chunk) for chunk in chunked(pieces, self._chunk_bytes)]
            if not self._planned or self._planned[0][0] > last_section:
                return
            if len(self._in_flight) == _IN_FLIGHT:
                self._receive()
            section, chunk = self._planned.popleft()
            sent = Chunk(self._holdings, self._group, chunk, self._buffer)
            self._in_flight.append((section, any(p.target == self._worker for p in chunk), sent))
            self._issued_bytes += sum(piece.size for piece in chunk)

    def _next_section(self) -> tuple[int, list[Piece]]:
        """Its pieces. A small section would cost a collective's latency, so the next joins it."""
        first, pieces, size = self._sections[0][0], list[Piece](), 0
        last = next(
            end for end in (REPLICATED_SECTION, self._regions - 1, math.inf) if first <= end
        )
        while (
            self._sections
            and self._sections[0][0] <= last
            and size < self._chunk_bytes * _LEAST_FILL
        ):
            for state in self._sections.popleft()[1]:
                spaces = dict.fromkeys(state.entry.placement.spaces)
                moves = [move for space in spaces for move in self._moves.get(space, ())]
                pieces += pieces_of(self._holdings, state, moves, self._chunk_bytes)
            size = sum(piece.size for piece in pieces)
        return first, pieces

    def _buffer(self, size: int) -> Tensor:
        if self._spare and len(spare := self._spare.pop()) >= size:
            return spare
        return self._allocate(max(size, min(self._chunk_bytes, self._own_bytes)))

    def _allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._holdings.model.device)

    def _receive(self) -> None:
        section, brings, sent = self._in_flight.popleft()
        places: list[tuple[Tensor, Tensor]] = []
        for piece, view in sent.receive(self.corrupt):
            places += self._holdings.writes(piece.state, view, piece.cut)
            self.received_bytes += piece.size
        copy_all(places)
        if section == REPLICATED_SECTION or (brings and section < self._regions):
            self._marks.append((section, self._stream.mark()))
        self._spare.append(sent.buffer)
        self._after_chunk()
