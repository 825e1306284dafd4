"""Degrees and pipeline stages, as events give them. A log that names no stages has one."""

import functools
from array import array
from collections.abc import Sequence
from typing import Any

from ntp.goodput.events import Event
from ntp.goodput.reader import number

MOST_WORKERS = 1 << 20


def integers(values: Sequence[Any]) -> list[int]:
    try:
        return array("i", values).tolist()
    except TypeError:  # some writers give 8.0
        return array("i", [int(number(value)) for value in values]).tolist()


def stage_count(start: Event) -> int:
    stages = int(start.get("config", {}).get("layout", {}).get("stages", 1))
    if not 1 <= stages <= MOST_WORKERS:
        raise ValueError(f"{stages} stages are out of range")
    return stages


def stage_degrees(event: Event, stages: int) -> list[list[int]] | None:
    """Each replica's degrees, from a `step` or a `layout`. None with one stage, or if not given.

    Equal rows are one list, as a long run has millions.
    """
    if stages == 1 or (rows := event.get("stage_degrees")) is None:
        return None
    return [_row(stages, *row) for row in rows]


@functools.lru_cache(4096)
def _row(stages: int, *degrees: float) -> list[int]:
    row = integers(degrees) or [0] * stages  # where every replica is parked, it may be empty
    if len(row) != stages:
        raise ValueError(f"its stage_degrees are not of {stages} stages")
    return row
