"""What a pause would lead to, judged while a generation runs."""

import contextlib

from ntp.control.controller.roster import Roster
from ntp.control.protocol.messages import Record
from ntp.errors import NoLayoutError, StateLostError
from ntp.layout.layout import Layout
from ntp.layout.planner import Planner


def layout_on(planner: Planner, roster: Roster, workers: set[int], record: Record) -> Layout:
    """The layout that a pause would lead to, with those workers available."""
    layout = record.layout
    if workers == layout.seats.keys():
        return layout
    seats = roster.seats(workers, layout)
    if seats.keys() == layout.seats.keys():
        return layout
    return planner.layout(seats, layout.holdings(planner.geometry))


def check_drain(planner: Planner, roster: Roster, worker: int, record: Record) -> None:
    """Raises `NoLayoutError` if the job needs that worker, if only for its activations' sake."""
    layout = layout_on(planner, roster, roster.available() - {worker}, record)
    held = record.layout.holdings(planner.geometry)
    running = {group.workers for group in record.layout.groups}
    for group in layout.groups:
        if planner.memory and group.workers not in running and not planner.fits(group, held):
            raise NoLayoutError(planner.memory.too_small(planner.peak_bytes(group, held)))


def could_improve(planner: Planner, roster: Roster, record: Record) -> bool:
    """Whether a pause would change who trains."""
    with contextlib.suppress(StateLostError):  # then a drained worker must stay for now
        better = layout_on(planner, roster, roster.available(), record)
        return better.seats.keys() != record.layout.seats.keys()
    return False
