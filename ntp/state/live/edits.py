"""Finds out whether the script changes its state in place, between a step's start and its vote.

A transfer under that step would carry some units from before the change, and some from after it.
Version counters miss a change through `.data`, so the weights' checksums are compared too.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ntp import private
from ntp.layout import ranges
from ntp.layout.layout import Layout, Move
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
    """One generation's watch, in the steps for which it is begun."""

    def __init__(
        self, holdings: Holdings, layout: Layout, moves: Sequence[Move], overlaps: bool
    ) -> None:
        """With `overlaps`, the moves may still be under way when the script gets a step."""
        self._holdings, self._layout = holdings, layout
        self._under_way = moves if overlaps else ()
        self._start: _Start | None = None
        self._from_edge = self.forbidden = False

    def begin(self) -> None:
        """From now; or from the first edge, if a change before that reaches all that is sent."""
        self.forbidden = bool(self._under_way)
        self._from_edge = self.forbidden and all(map(self._stays_at_source, self._under_way))
        self._start = None if self._from_edge else _Start(self._holdings)

    def at_edge(self) -> None:
        if self._from_edge:
            self._start, self._from_edge = _Start(self._holdings), False

    def counts(self) -> list[Tensor]:
        """Of the tensors that have changed, and the weights that left their masters; or nothing."""
        return self._start.counts() if self._start and self._start.has_state else []

    def settle(self, is_step: bool) -> None:
        """A vote has passed, so the transfer is over."""
        self._under_way, self.forbidden = (), False
        if is_step:
            self._start, self._from_edge = None, False

    def _stays_at_source(self, move: Move) -> bool:
        if move.source not in self._layout.seats:
            return False
        holding = self._layout.holding(self._holdings.model.geometry, move.source)
        return not any(ranges.subtract(move.units, holding[x][move.space]) for x in move.parts)


class _Start:
    """The state that this worker holds and keeps, which no transfer or refresh writes."""

    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        self._cuts: dict[Entry, Cut] = {}
        for entry in holdings.model.parameters:
            state = StateTensor(entry, stale=entry in holdings.stale)
            cut = tuple(map(ranges.intersect, *map(state.cut, (holdings.held, holdings.stored))))
            if any(cut):
                self._cuts[entry] = cut
        self.has_state = bool(self._cuts) or any(holdings.held.optimizer)  # a joiner has nothing
        self._before, self._counters = self._checksums(), self._versions()

    def counts(self) -> list[Tensor]:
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
