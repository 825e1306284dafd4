"""Where each worker fetches the units that a layout gives it."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

from ntp.errors import StateLostError
from ntp.layout import ranges
from ntp.layout.layout import Layout, Move
from ntp.layout.links import Links
from ntp.layout.units import REPLICATED, Geometry, Share, without

_STATE_BYTES = 12  # of a parameter with Adam's moments; only the order of sources depends on it
_CANDIDATES = 16  # across the network, where one is as near as another

Wants = list[tuple[int, ranges.Ranges]]  # spaces and their units


def plan_moves(
    geometry: Geometry, layout: Layout, held: Mapping[int, Share], links: Links
) -> Iterator[Move]:
    """From the worker's own replica if it has them, which leaves the others undisturbed. Otherwise
    from whoever would deliver soonest, given the link and what it has to send already."""
    peers: list[list[int]] = [[] for _ in layout.replicas]
    columns: list[list[int]] = [[] for _ in range(geometry.tp)]
    seats = layout.seats(geometry.tp)
    for worker in sorted(held):
        index, column = divmod(seats.get(worker, worker), geometry.tp)
        peers[index % geometry.replicas].append(worker)
        columns[column].append(worker)

    @functools.cache
    def by_place(column: int) -> dict[int | str, list[int]]:
        found: dict[int | str, list[int]] = {}
        for table in (links.nvlinks, links.hosts):
            for holder in filter(table.__contains__, columns[column]):
                found.setdefault(table[holder], []).append(holder)
        return found

    busy_s: dict[int, float] = defaultdict(float)
    for index, replica in enumerate(layout.replicas):
        if replica.is_home(geometry, held):
            continue
        by_space = zip(geometry.nothing, *(held[peer] for peer in peers[index]), strict=True)
        nearby = [ranges.merge(chain(*units)) for units in by_space]
        for rank, worker in enumerate(replica.workers):
            share, has = replica.share(geometry, worker), held.get(worker, geometry.nothing)
            if share is has:
                continue
            near = _turned(peers[index], rank)
            for column, wants in _by_column(geometry, without(share, has)).items():
                size = sum(_bytes(geometry, *want) for want in wants)
                mates = _turned(columns[column], rank + index)
                beside = (by_place(column).get(place, ()) for place in links.places(worker))
                far = [*mates[:_CANDIDATES], *chain(*beside)]
                far.sort(key=lambda s: busy_s[s] + links.between(s, worker).seconds(size))
                for want in wants:
                    first = near if ranges.intersect(want[1], nearby[want[0]]) else ()
                    for move in _fetch(
                        geometry, worker, *want, chain(first, far, mates, held), held
                    ):
                        sent = _bytes(geometry, move.space, move.units)
                        busy_s[move.source] += sent / links.between(move.source, worker).bytes_per_s
                        yield move


def _by_column(geometry: Geometry, lacking: Share) -> dict[int, Wants]:
    wants: dict[int, Wants] = defaultdict(list)
    for space, units in enumerate(lacking):
        for column, part in geometry.by_owner(space, units) if units else ():
            wants[column].append((space, part))
    return wants


def _fetch(
    geometry: Geometry,
    worker: int,
    space: int,
    units: ranges.Ranges,
    sources: Iterable[int],
    held: Mapping[int, Share],
) -> Iterator[Move]:
    for source in sources:
        if found := ranges.intersect(units, held[source][space]):
            yield Move(source, worker, space, found)
            if not (units := ranges.subtract(units, found)):
                return
    what = geometry.spaces[space]
    spans = ", ".join(f"{a}-{b - 1}" for a, b in what.items(units))
    lost = "the replicated parameters" if space == REPLICATED else f"{what.name} {spans}"
    raise StateLostError(
        f"The last copy of {lost} is lost, and there is no whole snapshot or checkpoint to go "
        "back to. See layout.replicas, snapshot.every and checkpoint.every."
    )


def _bytes(geometry: Geometry, space: int, units: ranges.Ranges) -> int:
    return geometry.item_count(space, units) * geometry.spaces[space].item_params * _STATE_BYTES


def _turned(items: list[int], by: int) -> list[int]:
    """Which spreads the load over equals."""
    by %= len(items) or 1
    return items[by:] + items[:by]
