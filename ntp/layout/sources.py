"""Where each worker fetches the units that a layout gives it."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, filterfalse

from ntp.errors import StateLostError
from ntp.layout import ranges
from ntp.layout.layout import Layout, Move, StageGroup
from ntp.layout.links import Links
from ntp.layout.units import OPTIMIZER, PARTS, WEIGHTS, Geometry, Holding, Share, without

_STATE_BYTES = 12  # of a parameter with Adam's moments; only the order of sources depends on it
_CANDIDATES = 16  # across the network, where one is as near as another

Wants = list[tuple[int, ranges.Ranges]]  # spaces and their units


def plan_moves(
    geometry: Geometry, layout: Layout, held: Mapping[int, Holding], links: Links
) -> Iterator[Move]:
    """Weights and optimizer state travel together if everyone holds and wants the same of both."""
    unsettled = [x for x in layout.placed_groups() if not x[2].is_home(geometry, held)]
    wanted = (holding for *_, group in unsettled for holding in group.holdings(geometry))
    distinct = dict(zip(map(id, held.values()), held.values(), strict=True)).values()
    alike = all(
        x.weights is x.optimizer or x.weights == x.optimizer for x in chain(distinct, wanted)
    )
    for parts in [PARTS] if alike else [(WEIGHTS,), (OPTIMIZER,)]:
        sources = _Sources(geometry, layout, held, links, parts)
        for index, stage, group in unsettled:
            yield from sources.supply(index, stage, group)


class _Sources:
    """The holders of some parts of the state, and how long each has to send already."""

    def __init__(
        self,
        geometry: Geometry,
        layout: Layout,
        held: Mapping[int, Holding],
        links: Links,
        parts: tuple[str, ...],
    ) -> None:
        self._geometry, self._links, self._parts = geometry, links, parts
        self._layout, self._held = layout, held
        # A holder without a seat counts at the one that it was built for.
        idle = filterfalse(layout.seats.__contains__, held)
        self._idle = {worker: geometry.grid.default_seat(worker) for worker in idle}
        self._idle_peers: dict[tuple[int, int], list[int]] = defaultdict(list)
        for worker, seat in self._idle.items():
            self._idle_peers[seat.replica, seat.stage].append(worker)
        self._column = functools.cache(self._list_column)
        self._busy_s: dict[int, float] = defaultdict(float)
        self._by_place = functools.cache(self._sort_by_place)

    def supply(self, index: int, stage: int, group: StageGroup) -> Iterator[Move]:
        """From the group itself if it has the units, which leaves the others undisturbed.
        Otherwise from whoever would deliver soonest."""
        geometry, held, links = self._geometry, self._held, self._links
        origin = index if group.origin is None else group.origin
        peers = sorted(
            [*self._idle_peers[origin, stage], *filter(held.__contains__, group.workers)]
        )
        by_space = list(zip(geometry.nothing, *map(self._share, peers), strict=True))
        merged = functools.cache(lambda units: ranges.merge(chain(*units)))  # layers are alike
        nearby = list(map(merged, by_space))
        for rank, holding in enumerate(group.holdings(geometry)):
            worker, share = group.workers[rank], holding[self._parts[0]]
            if share is (has := self._share(worker)):
                continue
            near = _turned(peers, rank)
            for column, wants in _by_column(geometry, without(share, has)).items():
                size = sum(_bytes(geometry, *want) for want in wants)
                mates = _turned(self._column(stage, column), rank + index)
                beside = (self._by_place(stage, column).get(x, ()) for x in links.places(worker))
                far = [*mates[:_CANDIDATES], *chain(*beside)]
                far.sort(key=lambda s: self._busy_s[s] + links.between(s, worker).seconds(size))
                for space, units in wants:
                    first = near if ranges.intersect(units, nearby[space]) else ()
                    yield from self._fetch(worker, space, units, chain(first, far, mates, held))

    def _share(self, worker: int) -> Share:
        return self._held.get(worker, self._geometry.empty)[self._parts[0]]

    def _list_column(self, stage: int, column: int) -> list[int]:
        """The holders in that column of the stage."""
        groups = self._layout.copies((stage,))
        found = [group.workers[column] for group in groups if group.columns is None]
        for group in groups:
            if group.columns and column in group.columns:
                found.append(group.workers[group.columns.index(column)])
        found += (worker for worker, seat in self._idle.items() if seat[1:] == (stage, column))
        return sorted(filter(self._held.__contains__, found))

    def _sort_by_place(self, stage: int, column: int) -> dict[int | str, list[int]]:
        found: dict[int | str, list[int]] = {}
        for table in (self._links.nvlinks, self._links.hosts):
            for holder in filter(table.__contains__, self._column(stage, column)):
                found.setdefault(table[holder], []).append(holder)
        return found

    def _fetch(
        self, worker: int, space: int, units: ranges.Ranges, sources: Iterable[int]
    ) -> Iterator[Move]:
        for source in sources:
            if found := ranges.intersect(units, self._share(source)[space]):
                rate = self._links.between(source, worker).bytes_per_s
                self._busy_s[source] += _bytes(self._geometry, space, found) / rate
                yield Move(source, worker, space, found, self._parts)
                if not (units := ranges.subtract(units, found)):
                    return
        what = self._geometry.spaces[space]
        spans = ", ".join(f"{a}-{b - 1}" for a, b in what.items(units))
        lost = f"{what.name} {spans}"
        if self._geometry.is_replicated(space):
            lost = "the replicated parameters"
        raise StateLostError(
            f"The last copy of {lost} is lost, and there is no whole snapshot or checkpoint to go "
            "back to. See layout.replicas, snapshot.every and checkpoint.every."
        )


def _by_column(geometry: Geometry, lacking: Share) -> dict[int, Wants]:
    wants: dict[int, Wants] = defaultdict(list)
    for space, units in enumerate(lacking):
        for column, part in geometry.by_owner(space, units) if units else ():
            wants[column].append((space, part))
    return wants


def _bytes(geometry: Geometry, space: int, units: ranges.Ranges) -> int:
    return geometry.item_count(space, units) * geometry.spaces[space].item_params * _STATE_BYTES


def _turned(items: list[int], by: int) -> list[int]:
    """Rotated, so that equally good sources share the load."""
    by %= len(items) or 1
    return items[by:] + items[:by]
