"""Pipeline stages, as the log's events give them. A log that does not name them has one."""

from collections import Counter

from ntp.goodput.events import Event
from ntp.goodput.reader import number

MOST_WORKERS = 1 << 20


def stage_count(start: Event) -> int:
    stages = int(start.get("config", {}).get("layout", {}).get("stages", 1))
    if not 1 <= stages <= MOST_WORKERS:
        raise ValueError(f"{stages} stages are out of range")
    return stages


def stage_degrees(event: Event, stages: int) -> list[list[int]] | None:
    """Each replica's degrees, from a `step` or a `layout`. None with one stage, or if not given."""
    if stages == 1 or (rows := event.get("stage_degrees")) is None:
        return None
    # Where every replica is parked, the rows may be empty.
    rows = [[int(number(degree)) for degree in row] or [0] * stages for row in rows]
    if any(len(row) != stages for row in rows):
        raise ValueError(f"its stage_degrees are not of {stages} stages")
    return rows


def follow_groups(
    owners: dict[int, int], seated: dict[int, int], replicas: int, stages: int, tp: int
) -> dict[int, int]:
    """Returns `owners` once the stage groups have been chained into the replicas of `seated`.

    Both map a seat, numbered as its first worker is, to a worker; `owners` leaves out those that
    are equal. A layout names only the workers that train. The others move with their group, and a
    group with none that trains takes a place that is left over in its stage.
    """
    moved, groups = set(owners.values()), range(replicas * stages)
    before = {seat: seat for seat in range(len(groups) * tp) if seat not in moved} | owners
    group_of = {worker: seat // tp for seat, worker in before.items()}
    moves = Counter((group_of[w], seat // tp) for seat, w in seated.items() if w in group_of)
    target: dict[int, int] = {}
    free = set(groups)
    for old, new in (*(move for move, _ in moves.most_common()), *zip(groups, groups, strict=True)):
        if old not in target and new in free and old % stages == new % stages:
            target[old] = new
            free.remove(new)
    for stage in range(stages):
        own = groups[stage::stages]
        unplaced = [group for group in own if group not in target]
        target.update(zip(unplaced, (group for group in own if group in free), strict=False))
    after = {target[seat // tp] * tp + seat % tp: worker for seat, worker in before.items()}
    return {seat: worker for seat, worker in after.items() if seat != worker}
