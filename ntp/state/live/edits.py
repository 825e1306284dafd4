"""Finds out whether the script changes weights in place, between a step's start and its vote.

A transfer under that step would carry some units from before the change, and some from after it.
Version counters would miss a change through `.data`, so it compares checksums, on the device.
"""

import torch
from torch import Tensor

from ntp.layout import ranges
from ntp.parallel.plans.placement import Cut
from ntp.parallel.plans.registry import Entry
from ntp.state.checksum import checksum, flat_bytes
from ntp.state.live.holdings import Holdings, StateTensor

_WAY_OUT = "Change them after the `with step:` block, or set reshard.mode=blocking."
EDITS_AS_A_RULE = (
    "The script changes weights in place before a step commits, so transfers will not overlap with "
    "steps. A fault repeats that change with the step, which is right for a clamp, but not for a "
    f"decay. {_WAY_OUT}"
)
EDITED_IN_TRANSFER = (
    "The script changed weights in place in a step that was moving them to other workers, so some "
    f"may have missed the change. {_WAY_OUT}"
)


class Edits:
    """The weights that this worker holds now, but for any that a refresh is about to write."""

    def __init__(self, holdings: Holdings, refreshed: bool) -> None:
        self._holdings = holdings
        self._cuts: dict[Entry, Cut] = {}
        for entry in holdings.model.parameters:
            state = StateTensor(entry, stale=entry in holdings.stale)
            cut = tuple(map(ranges.intersect, state.cut(holdings.held), self._room(entry)))
            if any(cut) and not (refreshed and state.stale):
                self._cuts[entry] = cut
        self._before = self._checksums()

    def counts(self) -> list[Tensor]:
        """Of the weights that have changed since."""
        return [(self._checksums() != self._before).sum()] if self._cuts else []

    def _room(self, entry: Entry) -> Cut:
        return StateTensor(entry).room(self._holdings.stored)

    def _checksums(self) -> Tensor:
        sums = [torch.empty(0, dtype=torch.int64, device=self._holdings.model.device)]
        for entry, cut in self._cuts.items():
            values, room = entry.tensor.data, self._room(entry)
            values = values if cut == room else entry.placement.extract(values, room, cut)
            sums.append(checksum(flat_bytes(values)))
        return torch.cat(sums)
