"""The units that a worker really holds, while its tensors change size around them.

`held` is what is valid. After `rearrange` the tensors store the new share, with gaps for a transfer
to fill; held units outside it wait in a stash. Nothing held is freed before `settle`, which follows
a vote, so a second fault finds every copy that the first one left.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ntp.layout import ranges
from ntp.layout.planner import Memory
from ntp.layout.units import REPLICATED, Share, combined, without
from ntp.parallel.gradients.sync import gradient_dtype
from ntp.parallel.model import store
from ntp.parallel.plans.placement import Cut, copy_all
from ntp.parallel.plans.registry import Entry
from ntp.state.checksum import checksum, flat_bytes
from ntp.state.live.optimizer import ShardedOptimizer

WEIGHTS = ""


@dataclass(frozen=True)
class StateTensor:
    """One tensor of the training state: an entry's weights, or a part of its optimizer state."""

    entry: Entry
    key: str


class Holdings:
    def __init__(self, trainer: ShardedOptimizer) -> None:
        self._trainer = trainer
        self.model = trainer.model
        self.held = self.model.share
        self._stashed = self.model.geometry.nothing
        self._stash: dict[StateTensor, Tensor] = {}

    def slots(self) -> Iterator[StateTensor]:
        for entry in self.model.entries:
            yield StateTensor(entry, WEIGHTS)
            yield from [StateTensor(entry, key) for key, _ in self._trainer.states(entry)]

    def tensor(self, slot: StateTensor) -> Tensor:
        if slot.key == WEIGHTS:
            return slot.entry.tensor
        return self._trainer.state(slot.entry, slot.key)

    def reads(self, slot: StateTensor, into: Tensor, cut: Cut) -> list[tuple[Tensor, Tensor]]:
        """The copies, to and from, that fetch whichever units of `cut` are held."""
        placement = slot.entry.placement
        held, stores = placement.cut(self.held), [(self.tensor(slot).data, self.model.share)]
        stores += [(self._stash[slot], self._stashed)] if slot in self._stash else []
        return [
            pair
            for tensor, share in stores
            for pair in placement.views(into, cut, tensor, placement.cut(share), held)
        ]

    def writes(self, slot: StateTensor, source: Tensor, cut: Cut) -> list[tuple[Tensor, Tensor]]:
        placement = slot.entry.placement
        return placement.views(self.tensor(slot).data, placement.cut(self.model.share), source, cut)

    def rearrange(self, share: Share) -> None:
        """Resize the tensors for `share`, one at a time."""
        spare = without(self.held, share)
        if share == self.model.share and spare == self._stashed:
            return
        for slot in self.slots():
            cut = slot.entry.placement.cut
            if cut(share) == cut(self.model.share) and cut(spare) == cut(self._stashed):
                continue
            resized = self._extract(slot, cut(share))
            if any(cut(spare)):
                self._stash[slot] = self._extract(slot, cut(spare))
            else:
                self._stash.pop(slot, None)
            if slot.key == WEIGHTS:
                store(slot.entry.tensor, resized, self.model.device)
            else:
                self._trainer.set_state(slot.entry, slot.key, resized)
        self._stashed = spare
        self.model.resized(share)

    def filled(self) -> None:
        """The transfer has arrived whole."""
        self.held = combined(self.held, self.model.share)

    def settle(self) -> None:
        """A vote has passed, so every worker has its share, and the old copies can go."""
        self.reset(self.model.share)

    def reset(self, held: Share) -> None:
        self.held, self._stashed = held, self.model.geometry.nothing
        self._stash.clear()

    def item_bytes(self) -> tuple[int, ...]:
        """For each space, what one item's weights and present optimizer state weigh."""
        return self._per_item([(s.entry, self.tensor(s).element_size()) for s in self.slots()])

    def memory(self, limit_bytes: int, chunk_bytes: int) -> Memory:
        """The budget once there are gradients and optimizer state, which there may not be yet."""
        entries = self.model.entries
        largest = max(e.tensor.numel() * gradient_dtype(e.tensor).itemsize for e in entries)
        item_bytes = self._per_item([(e, self._element_bytes(e, gradient=True)) for e in entries])
        share_bytes = self.model.geometry.measure(self.model.share, item_bytes)
        return Memory(limit_bytes, item_bytes, 4 * min(chunk_bytes, share_bytes) + 2 * largest)

    def state_bytes(self) -> int:
        """Of this worker's weights and optimizer state, once there is any."""
        entries = self.model.entries
        return sum(e.tensor.numel() * self._element_bytes(e, gradient=False) for e in entries)

    def digests(self, column: int) -> tuple[tuple[str, int], ...]:
        """Checksums of the weights, each named so that all who should match use the same name."""
        geometry, share = self.model.geometry, self.model.share
        digests: dict[str, int] = {}
        for entry in self.model.entries:
            placement = entry.placement
            for space in set(placement.spaces):
                parts = [(f"column {column}", share[space])]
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

    def _element_bytes(self, entry: Entry, gradient: bool) -> int:
        tensor, wide = entry.tensor, gradient_dtype(entry.tensor)
        copies = gradient + (wide != tensor.dtype) + self._trainer.states_per_element
        return tensor.element_size() + tensor.requires_grad * copies * wide.itemsize

    def _extract(self, slot: StateTensor, cut: Cut) -> Tensor:
        placement, like = slot.entry.placement, self.tensor(slot).data
        gaps = any(map(ranges.subtract, cut, placement.cut(self.held)))
        result = (like.new_zeros if gaps else like.new_empty)(placement.shape_of(cut))
        copy_all(self.reads(slot, result, cut))
        return result

    def _per_item(self, element_bytes: list[tuple[Entry, int]]) -> tuple[int, ...]:
        totals = [0] * len(self.model.geometry.spaces)
        for entry, size in element_bytes:
            placement = entry.placement
            whole = torch.Size(placement.shape).numel() * size
            if not placement.segments:
                totals[REPLICATED] += whole
            for segment in placement.segments:
                totals[segment.index] += whole // placement.shape[placement.dim] * segment.width
        return tuple(totals)
