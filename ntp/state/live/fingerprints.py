"""Fingerprints of a worker's parameters and optimizer state, to compare with other holders'.

A fingerprint is a sum over rows, modulo a prime, so it does not depend on who holds which rows:

    "column 3 of (0,)"   the dealt units of those stages in that home column; a group's add up
    "5/2"                unit 2 of space 5, which several workers of a group may hold whole

The optimizer state of a block that only some groups keep has names of its own, with those groups.

Each holder weights its own so that equal copies cancel. The vote adds these *skews*, and so one
number tells whether all copies in the job agree.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ntp.control.controller.corruption import ADDED
from ntp.control.protocol.messages import PRIME
from ntp.layout import ranges
from ntp.layout.layout import Layout
from ntp.layout.samples import derive_seed
from ntp.layout.units import Share
from ntp.parallel.plans.placement import Placement
from ntp.state.live.holdings import Holdings

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32, 16: torch.int32}
_AT_ONCE = 1 << 22  # elements, which the sum widens to 64 bits
_Parts = list[tuple[str, ranges.Ranges]]  # of one space, each with its name


class Fingerprints:
    """Computes one worker's fingerprints under one layout."""

    def __init__(self, holdings: Holdings, layout: Layout, worker: int) -> None:
        geometry, seat, group = (
            holdings.model.geometry,
            layout.seats[worker],
            layout.group_of(worker),
        )
        self._holdings = holdings
        copies = {span: layout.copies(span) for span in {*geometry.spans} if seat.stage in span}
        places = {span: _coefficient(x.index(group), len(x)) for span, x in copies.items()}
        shares, rank = (
            [group.share(geometry, w) for w in group.workers],
            group.workers.index(worker),
        )
        share = shares[rank]
        self._weights: dict[str, int] = {}

        def parts_of(space: int, across: int, suffix: str = "") -> _Parts:
            found: list[tuple[str, ranges.Ranges, int]] = []
            if geometry.is_dealt(space):
                for column, part in geometry.by_owner(space, share[space]):
                    found.append((f"{ADDED}{column} of {geometry.spans[space]}", part, across))
            for unit in () if geometry.is_dealt(space) else ranges.members(share[space]):
                part = ranges.span(unit, unit + 1)
                holders = [r for r, has in enumerate(shares) if ranges.intersect(has[space], part)]
                within = _coefficient(holders.index(rank), len(holders)) * derive_seed("within")
                found.append((f"{space}/{unit}", part, within + across * (holders[0] == rank)))
            for name, _, coefficient in found:
                self._weights[name + suffix] = coefficient * derive_seed(name + suffix) % PRIME
            # With a coefficient of 0 it is the only copy.
            return [(name + suffix, part) for name, part, coefficient in found if coefficient]

        weights = [parts_of(i, places.get(span, 0)) for i, span in enumerate(geometry.spans)]
        states, keepers = list(weights), layout.keepers(seat.stage)
        own = layout.copies((seat.stage,)).index(group)
        for space, block in enumerate(geometry.leaders):
            if (kept := keepers.get(block)) is not None:
                across = _coefficient(kept.index(own), len(kept)) if own in kept else None
                states[space] = [] if across is None else parts_of(space, across, f" in {kept}")
        # By parameter, as buffers are not kept alike; and by whether it is optimizer state.
        self._plans = {
            (id(entry), is_state): list(_stretches_of(entry.placement, share, parts))
            for entry in holdings.model.parameters
            for is_state, parts in ((False, weights), (True, states))
        }
        self._stretches: list[tuple[str, int]] = []  # a name and a salt for each number measured

    def measure(self) -> Tensor:
        """On the device, with one pass over the state. `read` takes its values."""
        model, rows, lengths, self._stretches = self._holdings.model, [], [], []
        for state in self._holdings.states():
            if not (plan := self._plans.get((id(state.entry), bool(state.key)))):
                continue
            placement, salt = state.entry.placement, derive_seed(state.entry.name, state.key)
            values = self._holdings.tensor(state).data
            sums = _row_sums(values, placement.dim if placement.segments else None)
            sizes = [length for _, _, length in plan]
            starts = itertools.accumulate(sizes, initial=0)
            if [start for _, start, _ in plan] + [sums.shape[0]] == list(starts):
                rows.append(sums)
            else:
                rows += [sums[start : start + length] for _, start, length in plan]
            lengths += sizes
            self._stretches += [(name, salt) for name, _, _ in plan]
        if not rows:
            return torch.zeros(0, dtype=torch.int64, device=model.device)
        # Squared, so that opposite errors in two rows do not cancel.
        totals = torch.cat(rows).remainder(PRIME).square().remainder(PRIME).cumsum(0)
        ends = torch.tensor(lengths, device="cpu").cumsum(0) - 1
        return totals[ends.to(model.device, non_blocking=True)].remainder(PRIME)

    def read(self, totals: Iterable[float]) -> tuple[tuple[tuple[str, int], ...], int]:
        """The fingerprints by name, and this worker's skew."""
        prints: Counter[str] = Counter()
        before = 0
        for (name, salt), total in zip(self._stretches, map(int, totals), strict=True):
            prints[name], before = (prints[name] + salt * (total - before)) % PRIME, total
        skew = sum(value * self._weights[name] for name, value in prints.items())
        return tuple(prints.items()), skew % PRIME


def _stretches_of(
    placement: Placement, share: Share, parts: list[_Parts]
) -> Iterator[tuple[str, int, int]]:
    stored = placement.cut(share)
    for space in dict.fromkeys(placement.spaces):
        for name, units in parts[space]:
            if not placement.segments:
                yield name, 0, 1
            for start, _, length in placement.runs(stored, placement.only(space, units)):
                yield name, start, length


def _coefficient(index: int, count: int) -> int:
    """Those of `count` holders add up to 0, and no two are alike."""
    return index if index else -count * (count - 1) // 2


def _row_sums(values: Tensor, dim: int | None) -> Tensor:
    """Of the bits, as integers. The sums are exact: one that wrapped would miss whole patterns."""
    rows = values.reshape(1, -1) if dim is None else values.movedim(dim, 0)
    bits = rows[..., None, None].view(_INTEGERS[values.element_size()])
    within = tuple(range(1, bits.dim()))
    if bits.numel() <= _AT_ONCE:
        return bits.sum(within)
    slices = bits.split(max(1, _AT_ONCE * bits.shape[1] // bits.numel()), dim=1)
    return functools.reduce(torch.add, (part.sum(within) for part in slices))
