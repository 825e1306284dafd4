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
from ntp.layout.units import Geometry, Span, combined, only, without


@dataclass(frozen=True)
class Exchange:
    """The gradients that one group's workers send to proxies, and all who take part."""

    group: int  # its place among the span's copies
    members: tuple[int, ...]
    routes: tuple[Move, ...]


@dataclass(frozen=True)
class Collecting:
    """How one group's weights get to where all others can have them: the way its gradients go."""

    roots: dict[int, int]  # by column: the worker that then has the column's home share
    members: tuple[int, ...] = ()  # those of the group's exchange; none if it is healthy
    moves: tuple[Move, ...] = ()


def exchanges(geometry: Geometry, layout: Layout, worker: int, span: Span) -> list[Exchange]:
    """The exchanges that `worker` takes part in for the spaces of that span, in group order."""
    own, column = layout.group_of(worker), layout.seats[worker].column
    columns, copies = layout.columns(span, geometry.tp), layout.copies(span)
    spaces, found = _spaces(geometry, span), []
    for index, group in enumerate(copies):
        has_column = group.columns is None or column in group.columns
        if group is not own and has_column and all(columns):
            continue
        exchange = _exchange(geometry, spaces, columns, copies, index)
        if exchange.routes and worker in exchange.members:
            found.append(exchange)
    return found


def collecting(geometry: Geometry, layout: Layout, span: Span, index: int) -> Collecting:
    """For that one of the span's copies. An appointed worker gets the units that it sums."""
    columns, copies = layout.columns(span, geometry.tp), layout.copies(span)
    group, spaces = copies[index], _spaces(geometry, span)
    roots = {group.column(worker): worker for worker in group.workers}
    if group.shares is None:
        return Collecting(roots)
    exchange = _exchange(geometry, spaces, columns, copies, index)
    for route in exchange.routes:
        roots.setdefault(layout.seats[route.target].column, route.target)
    wants = {root: geometry.home[column] for column, root in roots.items()}
    for empty in (column for column, members in enumerate(columns) if not members):
        for worker in filter(exchange.members.__contains__, copies[0].workers):
            share = copies[0].share(geometry, worker)
            summed = without(share, without(share, geometry.owned[empty]))
            wants[worker] = combined(wants.get(worker, geometry.nothing), summed)
    moves = [
        Move(holder, target, space, units)
        for target, share in wants.items()
        for space in sorted(filter(share.__getitem__, spaces))
        for holder, units in _first_holders(geometry, group, space, share[space])
    ]
    return Collecting(roots, exchange.members if exchange.routes else (), tuple(moves))


def routed_spaces(geometry: Geometry, layout: Layout, span: Span) -> set[int]:
    """Those of the span's spaces in which any of its workers may have a gradient to send."""
    spaces = _spaces(geometry, span)
    if any(group.shares is not None for group in layout.copies(span)):
        return spaces
    strays = map(without, geometry.home, geometry.owned)
    return {space for share in strays for space in spaces if share[space]}


def _spaces(geometry: Geometry, span: Span) -> set[int]:
    return {space for space, holders in enumerate(geometry.spans) if holders == span}


def _exchange(
    geometry: Geometry,
    spaces: set[int],
    columns: list[tuple[int, ...]],
    copies: list[StageGroup],
    index: int,
) -> Exchange:
    routes = tuple(_routes(geometry, spaces, columns, copies[0], index, copies[index]))
    members = {*copies[index].workers, *(route.target for route in routes)}
    return Exchange(index, tuple(sorted(members)), routes)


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
                    for proxy, found in _first_holders(geometry, first, space, units):
                        yield Move(holder, proxy, space, found)


def _first_holders(
    geometry: Geometry, group: StageGroup, space: int, units: ranges.Ranges
) -> Iterator[tuple[int, ranges.Ranges]]:
    for worker in group.workers:
        if found := ranges.intersect(units, group.share(geometry, worker)[space]):
            yield worker, found
            units = ranges.subtract(units, found)
