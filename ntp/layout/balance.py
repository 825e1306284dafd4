"""Sharing out a damaged group's units with the least movement.

    healthy    w0 [a a a]   w1 [b b b]     w2 [c c c]   w3 [d d d]
    w2 lost    w0 [a a a c] w1 [b b b c]                w3 [c d d d]
    w2 slow    w0 [a a a c] w1 [b b b c]   w2 [c]       w3 [d d d]

A worker keeps its home units, then whatever else it holds, up to a quota that follows its speed. So
a shrink moves only the lost units, and a worker that returns takes back exactly its own.
"""

import heapq
from collections.abc import Sequence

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
    for space, weight in own.dealt:
        home = [geometry.home[column][space] for column in columns]
        has = [share[space] for share in held]
        for rank, units in enumerate(_place(geometry.spaces[space].units, home, has, load, speeds)):
            dealt[rank][space] = units
            if units is not home[rank]:
                load[rank] += (ranges.count(units) - ranges.count(home[rank])) * weight
    return tuple(map(own.complete, dealt))


def _place(
    units: int, home: list[Ranges], held: list[Ranges], load: list[float], speeds: Sequence[float]
) -> list[Ranges]:
    own = [ranges.count(h) for h in home]
    has = [ranges.count(ranges.union(a, b)) for a, b in zip(home, held, strict=True)]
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
    room = [max(0, quota - count) for quota, count in zip(quotas, own, strict=True)]
    orphans = ranges.subtract(ranges.span(0, units), ranges.merge(s for p in placed for s in p))
    for wanted in (held, None):
        for r in (r for r, left in enumerate(room) if left):
            offered = orphans if wanted is None else ranges.intersect(wanted[r], orphans)
            taken = ranges.split(offered, room[r])[0]
            placed[r], orphans = ranges.union(placed[r], taken), ranges.subtract(orphans, taken)
            room[r] -= ranges.count(taken)
    return placed
