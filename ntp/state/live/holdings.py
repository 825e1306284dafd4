"""The units that a worker really holds, while its tensors change size around them.

`stored` is what the tensors have room for, and `held` what is valid. After `rearrange` the tensors
have gaps for a transfer to fill, and held units outside them wait in a stash. Nothing held is freed
before `settle`, which follows a vote, so a second fault finds every copy that the first one left.

Where only some groups keep a block's optimizer state, only they update its weights. Until the next
vote those are `stale` in the others: so they count as held, and move, with the optimizer state.
"""

import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ntp.layout import ranges
from ntp.layout.memory import Memory
from ntp.layout.units import OPTIMIZER, PARTS, WEIGHTS, Holding
from ntp.parallel.gradients.rounds import gradient_dtype
from ntp.parallel.model import store
from ntp.parallel.plans.placement import Cut, copy_all
from ntp.parallel.plans.registry import Entry
from ntp.state.checksum import checksum, flat_bytes
from ntp.state.live.buffers import Buffers
from ntp.state.live.optimizer import ShardedOptimizer


@dataclass(frozen=True)
class StateTensor:
    """One tensor of the training state: an entry's weights, or a part of its optimizer state."""

    entry: Entry
    key: str = ""  # in the optimizer's state; empty for the weights
    stale: bool = False  # weights that are right only where the optimizer state is

    @property
    def part(self) -> str:
        return OPTIMIZER if self.key or self.stale else WEIGHTS

    def cut(self, holding: Holding) -> Cut:
        """Its units that a worker with that holding can vouch for."""
        return self.entry.placement.cut(holding[self.part])

    def room(self, holding: Holding) -> Cut:
        """Its units that such a worker stores."""
        return self.entry.placement.cut(holding.optimizer if self.key else holding.weights)


def is_frozen(entry: Entry) -> bool:
    return isinstance(entry.tensor, torch.nn.Parameter) and not entry.tensor.requires_grad


class Holdings:
    """A worker's weights and optimizer state by unit: what it stores, and what of that is valid."""

    def __init__(self, optimizer: ShardedOptimizer) -> None:
        self.optimizer, self.model = optimizer, optimizer.model
        self.buffers = Buffers(self.model)
        self.held = self.stored = Holding.of(self.model.share)
        self.stale: frozenset[Entry] = frozenset()
        self._stashed = self.model.geometry.empty
        self._stash: dict[StateTensor, Tensor] = {}

    def note_update(self, used: str) -> None:
        """`used` is that of the latest vote's totals."""
        pairs = zip(self.model.parameters, used, strict=bool(used))
        self.stale = frozenset(entry for entry, bit in pairs if bit == "1")

    def states(self) -> Iterator[StateTensor]:
        for entry in self.model.entries:
            yield StateTensor(entry, stale=entry in self.stale)
            yield from [StateTensor(*placed) for placed in self.optimizer.states.keys(entry)]

    def tensor(self, state: StateTensor) -> Tensor:
        return (
            self.optimizer.states.get(state.entry, state.key) if state.key else state.entry.tensor
        )

    def reads(self, state: StateTensor, into: Tensor, cut: Cut) -> list[tuple[Tensor, Tensor]]:
        """The copies, to and from, that fetch whichever units of `cut` are held."""
        views, held = state.entry.placement.views, state.cut(self.held)
        pairs = []
        if state in self._stash:
            pairs = views(into, cut, self._stash[state], state.cut(self._stashed), held)
            held = tuple(map(ranges.subtract, held, state.cut(self._stashed)))
        return pairs + views(into, cut, self.tensor(state).data, state.room(self.stored), held)

    def writes(self, state: StateTensor, source: Tensor, cut: Cut) -> list[tuple[Tensor, Tensor]]:
        views = state.entry.placement.views
        return views(self.tensor(state).data, state.room(self.stored), source, cut)

    def rearrange(self, wanted: Holding) -> None:
        """Resize the tensors to store that, one at a time."""
        spare = self.held - wanted
        if wanted == self.stored and spare == self._stashed:
            return
        stage = self.model.stage
        # What is dropped goes first, so a worker that changes its stage never has two whole ones.
        for state in sorted(self.states(), key=lambda state: any(state.room(wanted))):
            cut, room = state.cut, state.room
            if room(wanted) == room(self.stored) and cut(spare) == cut(self._stashed):
                continue
            resized = self._extract(state, room(wanted))
            if any(cut(spare)):
                self._stash[state] = self._extract(state, cut(spare))
            else:
                self._stash.pop(state, None)
            if state.key:
                self.optimizer.states.set(state.entry, state.key, resized)
            else:
                store(state.entry.tensor, resized, self.model.device)
        self.stored, self._stashed = wanted, spare
        self.model.resized(wanted.weights)
        if self.model.stage != stage:
            self.buffers.resized()

    def filled(self) -> None:
        """Count all stored units as held, now that the transfer has arrived whole."""
        self.held |= self.stored

    def settle(self) -> None:
        """A vote has passed, so every worker has its share, and the old copies can go."""
        self.reset(self.stored)

    def reset(self, held: Holding) -> None:
        self.held, self._stashed = held, self.model.geometry.empty
        self._stash.clear()

    def item_bytes(self, parts: Collection[str] = PARTS) -> tuple[int, ...]:
        """For each space, what those parts of one item's present state weigh."""
        states = (state for state in self.states() if state.part in parts)
        return self._per_item(
            [(state.entry, self.tensor(state).element_size()) for state in states]
        )

    def memory(self, limit_bytes: int, chunk_bytes: int) -> Memory:
        """The budget once there are gradients and optimizer state, which there may not be yet."""
        entries = self.model.entries
        largest = max(e.tensor.numel() * gradient_dtype(e.tensor).itemsize for e in entries)
        item_bytes = self._per_item([(e, self._element_bytes(e)) for e in entries])
        share_bytes = self.model.geometry.measure(self.model.share, item_bytes)
        state_bytes = self._per_item([(e, self._state_bytes(e)) for e in entries])
        buffers = 4 * min(chunk_bytes, share_bytes) + 2 * largest
        return Memory(limit_bytes, item_bytes, buffers, state_bytes=state_bytes)

    def snapshot_bytes(self, kept: float) -> int:
        """Of two snapshots, once there is optimizer state. They share the frozen weights.

        `kept` is the part of its blocks whose state a group keeps.
        """
        total, blocks = 0.0, self.model.geometry.stages[self.model.stage].blocks
        for entry in self.model.entries:
            size = entry.tensor.nbytes + entry.tensor.numel() * self._state_bytes(entry)
            part = kept if self.model.block_of(entry) in blocks else 1
            total += size if is_frozen(entry) else 2 * size * part
        return round(total)

    def digests(self, column: int) -> tuple[tuple[str, int], ...]:
        """Checksums of the weights, each named so that all who should match use the same name."""
        geometry, share = self.model.geometry, self.model.share
        digests: dict[str, int] = {}
        for entry in self.model.entries:
            placement = entry.placement
            for space in set(placement.spaces):
                parts = [(f"column {column} of {geometry.spans[space]}", share[space])]
                if not geometry.is_dealt(space):
                    units = ranges.members(share[space])
                    parts = [(f"{space}/{unit}", ranges.span(unit, unit + 1)) for unit in units]
                for name, part in parts:
                    cut = placement.only(space, part)
                    values = placement.extract(entry.tensor, placement.cut(share), cut)
                    if values.numel():
                        raw = checksum(flat_bytes(values)).cpu().numpy().tobytes()
                        digests[name] = zlib.crc32(raw, digests.get(name, 0))
        return tuple(digests.items())

    def digest(self) -> int:
        """Of the parameters as they are stored here. It reads from the device."""
        sums = [checksum(flat_bytes(entry.tensor.data)) for entry in self.model.parameters]
        return zlib.crc32(torch.cat(sums).cpu().numpy().tobytes())

    def _element_bytes(self, entry: Entry) -> int:
        gradient = entry.tensor.requires_grad * gradient_dtype(entry.tensor).itemsize
        return entry.tensor.element_size() + gradient + self._state_bytes(entry)

    def _state_bytes(self, entry: Entry) -> int:
        """For one element, with its fp32 master."""
        tensor, wide = entry.tensor, gradient_dtype(entry.tensor)
        copies = (wide != tensor.dtype) + self.optimizer.state_elements
        return tensor.requires_grad * copies * wide.itemsize

    def _extract(self, state: StateTensor, cut: Cut) -> Tensor:
        placement, like = state.entry.placement, self.tensor(state).data
        gaps = any(map(ranges.subtract, cut, state.cut(self.held)))
        result = (like.new_zeros if gaps else like.new_empty)(placement.shape_of(cut))
        copy_all(self.reads(state, result, cut))
        return result

    def _per_item(self, element_bytes: list[tuple[Entry, int]]) -> tuple[int, ...]:
        totals = [0] * len(self.model.geometry.spaces)
        for entry, size in element_bytes:
            placement = entry.placement
            whole = torch.Size(placement.shape).numel() * size
            if not placement.segments:
                totals[placement.space] += whole
            for segment in placement.segments:
                totals[segment.index] += whole // placement.shape[placement.dim] * segment.width
        return tuple(totals)
