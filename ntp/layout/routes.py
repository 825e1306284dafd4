"""Where gradients go to be reduced.

Each column all-reduces the units that it owns. Any other holder of a unit sends its gradient to a
proxy in the owning column, which adds it in before the all-reduce and sends the sum back after.

    replica 0   w0 w1 w2 w3        w2 is the proxy for the units of w6,
    replica 1   w4 w5 -- w7        which w4, w5 and w7 hold for now

The proxy is in the holder's own group if it can be, as for a shared KV head or a replicated
parameter. A column with no live member has no all-reduce: the first holder of each unit is
appointed to add up all the gradients, its own included.

Each span of stages is summed by itself. So to tied embeddings, the groups of the first stage and
of the last are simply twice as many copies.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from ntp.layout import ranges
from ntp.layout.layout import Layout, Move, StageGroup
from ntp.layout.units import Geometry, Span, only, without


@dataclass(frozen=True)
class Exchange:
    """The gradients that one group's workers send to proxies, and all who take part."""

    members: tuple[int, ...]
    routes: tuple[Move, ...]


def exchanges(geometry: Geometry, layout: Layout, worker: int, span: Span) -> list[Exchange]:
    """The exchanges that `worker` takes part in for the spaces of that span, in group order."""
    own, column = layout.group_of(worker), layout.seats[worker].column
    columns, copies = layout.columns(span, geometry.tp), layout.copies(span)
    spaces, found = _spaces(geometry, span), []
    for index, group in enumerate(copies):
        has_column = group.columns is None or column in group.columns
        if group is not own and has_column and all(columns):
            continue
        routes = tuple(_routes(geometry, spaces, columns, copies[0], index, group))
        members = {*group.workers, *(route.target for route in routes)}
        if routes and worker in members:
            found.append(Exchange(tuple(sorted(members)), routes))
    return found


def routed_spaces(geometry: Geometry, layout: Layout, span: Span) -> set[int]:
    """Those of the span's spaces in which any of its workers may have a gradient to send."""
    spaces = _spaces(geometry, span)
    if any(group.shares is not None for group in layout.copies(span)):
        return spaces
    strays = map(without, geometry.home, geometry.owned)
    return {space for share in strays for space in spaces if share[space]}


def _spaces(geometry: Geometry, span: Span) -> set[int]:
    return {space for space, holders in enumerate(geometry.spans) if holders == span}


def _routes(
    geometry: Geometry,
    spaces: set[int],
    columns: list[tuple[int, ...]],
    first: StageGroup,
    index: int,
    group: StageGroup,
) -> Iterator[Move]:
    neighbours = {group.column(worker): worker for worker in group.workers}
    for rank, holder in enumerate(group.workers):
        share, owned = group.share(geometry, holder), geometry.owned[group.column(holder)]
        for space, strays in enumerate(without(only(share, spaces), owned)):
            for column, units in geometry.by_owner(space, strays) if strays else ():
                if column in neighbours:
                    yield Move(holder, neighbours[column], space, units)
                elif members := columns[column]:
                    yield Move(holder, members[(rank + index) % len(members)], space, units)
                else:
                    yield from _to_appointed(geometry, first, holder, space, units)


def _to_appointed(
    geometry: Geometry, first: StageGroup, holder: int, space: int, units: ranges.Ranges
) -> Iterator[Move]:
    for proxy in first.workers:
        if found := ranges.intersect(units, first.share(geometry, proxy)[space]):
            yield Move(holder, proxy, space, found)
            units = ranges.subtract(units, found)
