"""What the controller logs of steps and layouts."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ntp.control.protocol import messages as m
from ntp.control.protocol.actions import Log
from ntp.layout.grid import Grid
from ntp.layout.layout import Layout
from ntp.layout.units import Geometry

Sizes = set[tuple[int, ...]]  # workers' `item_bytes`; each knows only its own stage's in full


@dataclass(frozen=True)
class History:
    """What the job's log and its store already have, when a controller takes over."""

    next_step: int = 0
    fired: frozenset[int] = frozenset()
    snapshots: tuple[m.Archive, ...] = ()


def next_to_log(events: Iterable[Mapping[str, Any]], generation: int, step: int = 0) -> int:
    """The step that follows those events. A layout that was logged and never published undid none.

    `generation` is the record's, and `step` is for a log with neither steps nor layouts.
    """
    for event in events:
        if event["event"] == "step":
            step = event["step"] + 1
        elif event["event"] == "layout":
            published = event["generation"] <= generation
            step = event["step"] if published else max(step, event["step"])
    return step


def resume_line(resumed: m.Resumed) -> Log:
    differences = list(map(asdict, resumed.differences))
    fields = {"step": resumed.step, "count": resumed.count, "differences": differences}
    return Log("resume", {**fields, "groups": json.loads(resumed.rates)})


def step_lines(results: Collection[m.StepResult]) -> list[Log]:
    lines = []
    for fields in map(asdict, results):
        metrics = dict(fields.pop("metrics"))
        lines.append(Log("step", fields | ({"metrics": metrics} if metrics else {})))
    return lines


def seating(record: m.Record, stages: int, tp: int) -> dict[str, object]:
    """The fields of a `layout` event that name workers. A replica's seats go stage by stage."""
    seats: list[list[int | None]] = [[None] * (stages * tp) for _ in record.layout.replicas]
    for worker, seat in record.layout.seats.items():
        seats[seat.replica][seat.stage * tp + seat.column] = worker
    idle = [worker for worker, _ in record.members if worker not in record.layout.seats]
    return {"seats": seats, "idle": idle}


def reported_sizes(
    grid: Grid, layout: Layout, reports: Mapping[int, m.Report], votes: int
) -> Sizes:
    """From each stage's most advanced worker: optimizer state comes with the first step."""
    found: dict[int, m.Report] = {}
    wanted = set(range(grid.stages))
    for worker, report in reports.items():
        stage = (layout.seats.get(worker) or grid.default_seat(worker)).stage
        if stage not in found or found[stage].progress.votes < report.progress.votes:
            found[stage] = report
        if report.progress.votes == votes and worker in layout.seats:
            found[stage] = report
            wanted.discard(stage)
            if not wanted:
                break
    return {report.item_bytes for report in found.values()}


def layout_line(
    geometry: Geometry,
    record: m.Record,
    reason: str,
    logged_steps: int,
    rolled_forward: int,
    sizes: Sizes,
    weight_bytes: Sequence[int],
) -> Log:
    """The `layout` event."""
    item_bytes = list(map(max, zip(*filter(None, sizes), strict=True)))
    moves = record.moves if item_bytes and not record.regroup else ()
    progress = record.progress
    fields = {
        "generation": record.generation,
        "degrees": record.layout.degrees,
        "stage_degrees": record.layout.stage_degrees,
        "reason": reason,
        "moved_bytes": sum(move.size(geometry, item_bytes, weight_bytes) for move in moves),
        "lost_steps": max(0, logged_steps - progress.step),
        "restored": record.restore and record.restore.kind,
        "step": progress.step,
        "rolled_forward": rolled_forward,
        "samples": [replica.samples for replica in record.layout.replicas],
        "leader": record.leader if record.layout.groups else None,
    }
    return Log("layout", fields)
