"""Sharing out a damaged group's units with the least movement.

    healthy    w0 [a a a]   w1 [b b b]     w2 [c c c]   w3 [d d d]
    w2 lost    w0 [a a a c] w1 [b b b c]                w3 [c d d d]
    w2 slow    w0 [a a a c] w1 [b b b c]   w2 [c]       w3 [d d d]

A worker keeps its home units, then whatever else it holds, up to a quota that follows its speed. So
a shrink moves only the lost units, and a worker that returns takes back exactly its own.
"""

import heapq
from collections.abc import Sequence
from itertools import chain

from ntp.layout import ranges
from ntp.layout.ranges import Ranges
from ntp.layout.units import Geometry, Share


def balance(
    geometry: Geometry,
    columns: Sequence[int],
    held: Sequence[Share],
    speeds: Sequence[float] = (),
    stage: int = 0,
) -> tuple[Share, ...]:
    speeds, own = speeds or [1.0] * len(columns), geometry.stages[stage]
    load = [own.load[column] for column in columns]
    dealt: list[dict[int, Ranges]] = [{} for _ in columns]
    homes = list(zip(*(geometry.home[column] for column in columns), strict=True))  # by space
    holds = list(zip(*held, strict=True))
    for space, weight in own.dealt:
        home, has = homes[space], holds[space]
        for rank, units in enumerate(_place(geometry.spaces[space].units, home, has, load, speeds)):
            dealt[rank][space] = units
            if units is not home[rank]:
                load[rank] += (ranges.count(units) - ranges.count(home[rank])) * weight
    return tuple(map(own.complete, dealt))


def _place(
    units: int,
    home: Sequence[Ranges],
    held: Sequence[Ranges],
    load: list[float],
    speeds: Sequence[float],
) -> list[Ranges]:
    own = list(map(ranges.count, home))
    has = own if held == home else list(map(ranges.count, map(ranges.union, home, held)))
    total = sum(speeds)
    quotas = [int(units * speed / total) for speed in speeds]
    # Of those who would finish it alike, a unit goes to whose home it is in, then to who has it
    # already, then to the lightest.
    queue = [
        ((quota + 1) / speeds[r], own[r] <= quota, has[r] <= quota, load[r], r)
        for r, quota in enumerate(quotas)
    ]
    heapq.heapify(queue)
    for _ in range(units - sum(quotas)):
        r = heapq.heappop(queue)[-1]
        quota = quotas[r] = quotas[r] + 1
        heapq.heappush(
            queue, ((quota + 1) / speeds[r], own[r] <= quota, has[r] <= quota, load[r], r)
        )

    placed = [
        h if n <= q else ranges.split(h, q)[0] for h, n, q in zip(home, own, quotas, strict=True)
    ]
    room = {r: quota - own[r] for r, quota in enumerate(quotas) if quota > own[r]}
    orphans = ranges.subtract(ranges.span(0, units), ranges.merge(chain(*placed)))
    for wanted in (held, None):
        for r in filter(room.get, room):
            offered = orphans if wanted is None else ranges.intersect(wanted[r], orphans)
            if offered:
                taken = ranges.split(offered, room[r])[0]
                placed[r], orphans = ranges.union(placed[r], taken), ranges.subtract(orphans, taken)
                room[r] -= ranges.count(taken)
    return placed
