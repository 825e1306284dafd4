"""Which of a stage's groups keep each block's optimizer state, under `layout.state_copies`.

                attention 0   MLP 0   attention 1   MLP 1
    replica 0        x          x
    replica 1                   x          x
    replica 2        x                                x
    replica 3                              x          x

A keeper's workers have the state of all their units of the block, so it has the shard's shape.
State stays where it is, unless a copy is missing or the groups' loads are far from even.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ntp.layout import ranges
from ntp.layout.layout import StageGroup
from ntp.layout.units import Geometry, Holding

_EVEN_ENOUGH = 1 + 1 / 16


def deal_state(
    geometry: Geometry,
    groups: Sequence[StageGroup],
    copies: int,
    held: Mapping[int, Holding],
    hosts: Mapping[int, int],
) -> list[StageGroup]:
    """Groups of one stage, at least `copies` of them, each with the blocks that it is to keep."""
    blocks = geometry.stages[groups[0].stage].blocks
    dealer = _Dealer(blocks, [{hosts[w] for w in g.workers if w in hosts} for g in groups])
    had = _units_held(groups, blocks, held)
    for block in blocks:
        while len(dealer.keepers[block]) < copies and dealer.leave_in_place(block, had[block]):
            pass
    for block in blocks:
        while len(dealer.keepers[block]) < copies:
            dealer.give(block, had[block])
    while dealer.even_out():
        pass
    return [replace(g, keeps=tuple(sorted(x))) for g, x in zip(groups, dealer.kept, strict=True)]


def _units_held(
    groups: Sequence[StageGroup], blocks: Mapping[int, int], held: Mapping[int, Holding]
) -> dict[int, Counter[int]]:
    """For each block: how many of its units' state each group has, by the group's index."""
    found: dict[int, Counter[int]] = {block: Counter() for block in blocks}
    for index, group in enumerate(groups):
        for share in (held[worker].optimizer for worker in group.workers if worker in held):
            for block in filter(share.__getitem__, blocks):
                found[block][index] += ranges.count(share[block])
    return found


class _Dealer:
    """Groups go by their index."""

    def __init__(self, blocks: Mapping[int, int], hosts: Sequence[set[int]]) -> None:
        self._params, self._hosts = blocks, hosts
        self._loads = [0] * len(hosts)
        self.keepers: dict[int, set[int]] = {block: set() for block in blocks}
        self.kept: list[set[int]] = [set() for _ in hosts]

    def leave_in_place(self, block: int, had: Counter[int]) -> bool:
        """Choose a group that has the state already, if there is one on other hosts."""
        keepers = self.keepers[block]
        holders = [g for g in had if g not in keepers and not self._shares_host(g, keepers)]
        if holders:
            self._add(block, min(holders, key=lambda g: (-had[g], self._loads[g])))
        return bool(holders)

    def give(self, block: int, had: Counter[int]) -> None:
        keepers = self.keepers[block]

        def cost(group: int) -> tuple[int, ...]:
            return self._shares_host(group, keepers), -had[group], self._loads[group]

        self._add(block, min((g for g in range(len(self.kept)) if g not in keepers), key=cost))

    def even_out(self) -> bool:
        """Move one block from a fullest group, if that lowers its load and makes none as full."""
        loads = self._loads
        order = sorted(range(len(loads)), key=loads.__getitem__)
        most = loads[order[-1]]
        if most <= _EVEN_ENOUGH * sum(loads) / len(loads):
            return False
        for source in (group for group in order if loads[group] == most):
            for target in order:
                if blocks := self._movable(source, target):
                    half = (most - loads[target]) / 2
                    block = min(blocks, key=lambda block: abs(self._params[block] - half))
                    self.keepers[block].remove(source)
                    self.kept[source].remove(block)
                    loads[source] -= self._params[block]
                    self._add(block, target)
                    return True
        return False

    def _movable(self, source: int, target: int) -> list[int]:
        room = self._loads[source] - self._loads[target]
        return [
            block
            for block in sorted(self.kept[source] - self.kept[target])
            if 0 < self._params[block] < room
            if self._shares_host(target, others := self.keepers[block] - {source})
            <= self._shares_host(source, others)
        ]

    def _shares_host(self, group: int, others: set[int]) -> bool:
        return any(not self._hosts[group].isdisjoint(self._hosts[other]) for other in others)

    def _add(self, block: int, group: int) -> None:
        self.keepers[block].add(group)
        self.kept[group].add(block)
        self._loads[group] += self._params[block]
