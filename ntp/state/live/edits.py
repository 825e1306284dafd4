"""Finds out whether the script changes its state in place, between a step's start and its vote.

A transfer under that step would carry some units from before the change, and some from after it.
Version counters miss a change through `.data`, so the weights' checksums are compared too.
"""

import torch
from torch import Tensor

from ntp import private
from ntp.layout import ranges
from ntp.parallel.plans.placement import Cut
from ntp.parallel.plans.registry import Entry
from ntp.state.checksum import checksum, flat_bytes
from ntp.state.live.holdings import Holdings, StateTensor

_WAY_OUT = "Change them after the `with step:` block, or set reshard.mode=blocking."
EDITS_AS_A_RULE = (
    "The script changes weights or optimizer state in place before a step commits, so transfers "
    "will not overlap with steps. A fault repeats that change with the step, which is right for a "
    f"clamp, but not for a decay. {_WAY_OUT}"
)
EDITED_IN_TRANSFER = (
    "The script changed weights or optimizer state in place in a step that was moving them to "
    f"other workers, so some may have missed the change. {_WAY_OUT}"
)
BEHIND_MASTERS = (
    "The script changes bf16 weights through .data. Their fp32 masters follow from now on, but "
    "may have overwritten earlier changes. Change the parameter itself, under torch.no_grad()."
)


class Edits:
    """The state that this worker holds and keeps, which no transfer or refresh writes."""

    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        self._cuts: dict[Entry, Cut] = {}
        for entry in holdings.model.parameters:
            state = StateTensor(entry, stale=entry in holdings.stale)
            cut = tuple(map(ranges.intersect, *map(state.cut, (holdings.held, holdings.stored))))
            if any(cut):
                self._cuts[entry] = cut
        self.watches = bool(self._cuts) or any(holdings.held.optimizer)  # a joiner has nothing
        self._before, self._counters = self._checksums(), self._versions()

    def counts(self) -> list[Tensor]:
        """Of the tensors that have changed since; and of the weights that left their masters."""
        changed = (self._checksums() != self._before).sum() + (self._versions() != self._counters)
        behind = self._holdings.optimizer.unseen_changes(entry.tensor for entry in self._cuts)
        return [changed, sum(behind, torch.zeros_like(changed))]

    def _versions(self) -> list[tuple[int, int]]:
        watched = (x for x in self._holdings.states() if x.key or x.entry in self._cuts)
        return [(id(x), private.count_changes(x)) for x in map(self._holdings.tensor, watched)]

    def _room(self, entry: Entry) -> Cut:
        return StateTensor(entry).room(self._holdings.stored)

    def _checksums(self) -> Tensor:
        sums = [torch.empty(0, dtype=torch.int64, device=self._holdings.model.device)]
        for entry, cut in self._cuts.items():
            values, room = entry.tensor.data, self._room(entry)
            values = values if cut == room else entry.placement.extract(values, room, cut)
            sums.append(checksum(flat_bytes(values)))
        return torch.cat(sums)
