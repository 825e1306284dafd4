"""Brings the weights that a step changed from their keepers to the other groups of the stage.

Block by block, just ahead of the forward pass:

    collect     a damaged keeper's workers give each column's root that column's home share
    broadcast   in each column, straight into a healthy group's weights
    pass on     proxies send a damaged group its strays (see `ntp.layout.routes`)

A healthy job only broadcasts. All workers of the stage issue these in one sequence, at the same
edges. A keeper's weights are in no collective, not even as the source, since an abort may leave
garbage in any buffer. So after a fault it can all be done again.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ntp.comm.group import Group, GroupKey, Pending
from ntp.comm.mesh import Mesh
from ntp.errors import UsageError
from ntp.hardware.streams import side_stream
from ntp.layout import ranges
from ntp.layout.layout import Layout, Move
from ntp.layout.routes import Collecting, collecting
from ntp.parallel.gradients.rounds import SyncGroups
from ntp.parallel.model import ShardedModel, store
from ntp.parallel.plans.placement import Cut, copy_all
from ntp.parallel.plans.registry import Entry
from ntp.state.checksum import checksum, flat_bytes

_Piece = tuple[Entry, Cut, Tensor]
CHANGED_LATE = (
    "A weight was changed in the forward pass, before its block was called, as by a pre-hook. With "
    "layout.state_copies it had been sent to the other replicas by then. Change it between steps, "
    "or leave that setting null."
)


@dataclass
class _Block:
    """Those of a block's weights that have one dtype."""

    region: int  # the first that uses it
    entries: list[Entry]
    keepers: tuple[int, ...]  # among the stage's groups
    homes: dict[Entry, Tensor] = field(default_factory=dict)  # shaped as the column's home share
    pending: list[Pending] = field(default_factory=list)
    arriving: list[_Piece] = field(default_factory=list)  # to be copied to the weights
    sent: Tensor | None = None  # in the source: the weights' checksums, when they were sent


class Refresh:
    """One worker's part, for one generation. With no keepers there is nothing to do."""

    def __init__(
        self,
        model: ShardedModel,
        layout: Layout,
        groups: SyncGroups,
        mesh: Mesh,
        on_block: Callable[[], None],
    ) -> None:
        self._on_block = on_block
        self._model, self._layout, self._groups, self._mesh = model, layout, groups, mesh
        geometry, own = model.geometry, layout.group_of(mesh.worker)
        self._copies, self._keepers = layout.copies(groups.span), layout.keepers(own.stage)
        self._own, self._healthy = self._copies.index(own), own.shares is None
        self._column = layout.seats[mesh.worker].column
        self._home, self._owned = geometry.home[self._column], geometry.owned[self._column]
        self._stream = side_stream(model.device, "transfer")
        self._collections: dict[int, Collecting] = {}  # by source
        self._planned: deque[_Block] = deque()
        self._in_flight: deque[_Block] = deque()
        self.due = False  # alike in all stages
        self.dealt = own.keeps is not None
        self.late_changes: list[Tensor] = []  # counts of weights that changed after they were sent
        self._stale: Collection[Entry] = ()

    def begin(self, stale: Collection[Entry]) -> None:
        """After each vote. It only plans, so that the script may still change the weights."""
        self.due, self._stale, self.late_changes = bool(stale) and self.dealt, stale, []
        blocks: dict[tuple[int, int, torch.dtype], list[Entry]] = {}
        for entry in filter(stale.__contains__, self._model.parameters if self.due else ()):
            if (block := self._model.block_of(entry)) in self._keepers:
                blocks.setdefault((min(entry.regions), block, entry.tensor.dtype), []).append(entry)
        planned = (_Block(key[0], x, self._keepers[key[1]]) for key, x in blocks.items())
        self._planned = deque(sorted(planned, key=lambda block: block.region))

    def prefetch(self, region: int) -> None:
        """Send for the weights up to that region's."""
        while self._planned and self._planned[0].region <= region:
            self._in_flight.append(block := self._planned.popleft())
            if self._source(block) == self._own:
                block.sent = _checksums(block)
            with self._stream.entered():
                self._issue(block)
            self._on_block()

    def require(self, region: int) -> None:
        """Make the compute stream wait for them. One block at a time, which bounds the buffers."""
        while (waiting := self._in_flight or self._planned) and waiting[0].region <= region:
            self.prefetch(waiting[0].region)
            with self._stream.entered():
                self._receive(self._in_flight[0])
            block = self._in_flight.popleft()
            self._stream.join()
            if block.sent is not None:
                self.late_changes.append((_checksums(block) != block.sent).sum())

    def finish(self) -> None:
        self.require(len(self._model.regions))
        self.due = False

    def check_weights(self) -> None:
        """Refuse a NaN that the script has copied from stale weights. It reads from the device."""
        held = (e for e in self._model.parameters if self.dealt and e.placement.segments)
        own = [e for e in held if e.tensor.numel() and not self._was_refreshed(e)]
        found = torch.stack([e.tensor.data.max().isnan() for e in own]).tolist() if own else []
        for entry in itertools.compress(own, found):
            raise UsageError(
                f"{entry.name} has a NaN. With layout.state_copies, that marks the weights that "
                "are out of date between two steps, so the script has probably copied or combined "
                "them. Call job.evaluate or job.full_state_dict first, which bring them up to date."
            )

    def _was_refreshed(self, entry: Entry) -> bool:
        keepers = self._keepers.get(self._model.block_of(entry), [self._own])
        return entry in self._stale and self._own not in keepers

    def _source(self, block: _Block) -> int:
        return min(block.keepers, key=lambda index: self._copies[index].shares is not None)

    def close(self) -> None:
        """A collective that was cut short may yet write to its buffer, so that is replaced."""
        for block in self._in_flight:
            for entry in block.entries if self._own not in block.keepers else ():
                store(entry.tensor, torch.full_like(entry.tensor, math.nan), self._model.device)
        self._planned, self._in_flight = deque(), deque()

    def _issue(self, block: _Block) -> None:
        copies, keeps = self._copies, self._own in block.keepers
        source = self._source(block)
        if source not in self._collections:
            where = self._model.geometry, self._layout, self._groups.span, source
            self._collections[source] = collecting(*where)
        found = self._collections[source]
        in_place = self._healthy and not keeps
        for entry in block.entries:
            weights, cut = entry.tensor.data, entry.placement.cut(self._home)
            home = weights if in_place else weights.new_empty(entry.placement.shape_of(cut))
            block.homes[entry] = home
            if self._healthy and source == self._own:
                home.copy_(weights)
            block.arriving += [] if in_place or keeps else [(entry, cut, home)]
        if self._mesh.worker in found.members:
            self._collect(block, found)
        column = self._mesh[self._groups.column]
        for home in filter(Tensor.numel, block.homes.values()):
            block.pending.append(column.broadcast(home, found.roots[self._column]))
        for exchange, key in self._groups.exchanges:
            if copies[exchange.group].shares is not None and exchange.group not in block.keepers:
                self._receive(block)
                back = [Move(x.target, x.source, x.space, x.units) for x in exchange.routes]
                self._exchange(block, self._mesh[key], back, block.homes)

    def _collect(self, block: _Block, found: Collecting) -> None:
        """Nothing is broadcast yet, so the source's workers read their weights."""
        arriving, block.arriving = block.arriving, []
        self._exchange(block, self._mesh[GroupKey("side", found.members)], found.moves, {})
        pieces = list(block.arriving)
        self._receive(block)
        copy_all(
            [
                pair
                for entry, cut, values in pieces
                for pair in entry.placement.views(
                    block.homes[entry], entry.placement.cut(self._home), values, cut
                )
            ]
        )
        block.arriving = arriving

    def _exchange(
        self, block: _Block, group: Group, moves: Sequence[Move], homes: Mapping[Entry, Tensor]
    ) -> None:
        """One all-to-all, unless no member has anything of this block to send."""
        spaces = {space for entry in block.entries for space in entry.placement.spaces}
        if not (moves := [move for move in moves if move.space in spaces]):
            return
        worker, share = self._mesh.worker, self._model.share
        outbox, out_sizes, sent = _carve(block, moves, [(worker, w) for w in group.members])
        inbox, in_sizes, taken = _carve(block, moves, [(w, worker) for w in group.members])
        reads = []
        for entry, cut, values in sent:
            placement, source, holds = entry.placement, entry.tensor.data, share
            if homes and any(map(ranges.intersect, cut, placement.cut(self._owned))):
                source, holds = homes[entry], self._home
            reads += placement.views(values, cut, source, placement.cut(holds))
        copy_all(reads)
        block.pending.append(group.all_to_all(inbox, outbox, in_sizes, out_sizes))
        block.arriving += taken

    def _receive(self, block: _Block) -> None:
        while block.pending:
            block.pending.pop().wait()
        pieces, block.arriving, share = block.arriving, [], self._model.share
        for entry, cut, values in pieces if self._own not in block.keepers else ():
            placement = entry.placement
            copy_all(placement.views(entry.tensor.data, placement.cut(share), values, cut))


def _checksums(block: _Block) -> Tensor:
    return torch.cat([checksum(flat_bytes(entry.tensor.data)) for entry in block.entries])


def _carve(
    block: _Block, moves: Sequence[Move], ends: Sequence[tuple[int, int]]
) -> tuple[Tensor, list[int], list[_Piece]]:
    """A new buffer with a run for each source and target, the runs' sizes, and its pieces."""

    def cuts(pair: tuple[int, int]) -> Iterator[tuple[Entry, Cut, tuple[int, ...]]]:
        for move in (move for move in moves if (move.source, move.target) == pair):
            for entry in (x for x in block.entries if move.space in x.placement.spaces):
                cut = entry.placement.only(move.space, move.units)
                yield entry, cut, entry.placement.shape_of(cut)

    runs = [list(cuts(pair)) for pair in ends]
    sizes = [sum(math.prod(shape) for *_, shape in run) for run in runs]
    flat, pieces, start = block.entries[0].tensor.data.new_empty(sum(sizes)), [], 0
    for entry, cut, shape in itertools.chain(*runs):
        pieces.append((entry, cut, flat[start : start + math.prod(shape)].view(shape)))
        start += math.prod(shape)
    return flat, sizes, pieces
