"""From the survivors' reports to the next generation's record."""

import contextlib
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import chain, filterfalse

from ntp.config.settings import Config
from ntp.control.controller import explain
from ntp.control.controller.roster import Roster
from ntp.control.protocol.messages import (
    AS_BUILT,
    PAUSE,
    RUN,
    SNAPSHOT,
    Archive,
    Progress,
    Record,
    Report,
)
from ntp.errors import InvariantError, NoLayoutError, StateLostError
from ntp.layout.layout import Layout
from ntp.layout.planner import Planner
from ntp.layout.seats import Seats
from ntp.layout.units import Geometry, Holding, combined, without


def first_record(
    planner: Planner, record: Record, roster: Roster, resume: Archive | None
) -> Record:
    """The first generation's. If workers built different weights, a unit's first holder wins."""
    ready = roster.waiting
    members = tuple((worker, ready[worker].incarnation) for worker in sorted(ready))
    record = replace(record, generation=0, members=members).noting(homes=roster.place())
    seats = roster.seats(ready, record.layout)
    if resume is not None:
        return _restoring(planner, record, seats, resume)
    geometry = planner.geometry
    held = {worker: geometry.built_by(worker) for worker in sorted(ready)}
    digests = {pair for message in ready.values() for pair in message.digests}
    resets = {}
    if len(digests) > len(dict(digests)):
        taken = geometry.nothing
        for worker, home in held.items():
            resets[worker] = without(home.weights, taken)
            taken = combined(taken, home.weights)
    else:  # who built another column than its seat's drops it, so as not to hold both
        if all(message.snapshot for message in ready.values()):
            record = replace(record, progress=Progress(snapshot=AS_BUILT))
        built = {worker: geometry.grid.default_seat(worker)[1:] for worker in held}
        moved = {worker for worker, seat in seats.items() if seat[1:] != built[worker]}
        kept = {built[worker] for worker in held.keys() - moved}
        resets = {worker: geometry.nothing for worker in sorted(moved) if built[worker] in kept}
    held.update((worker, Holding.of(share)) for worker, share in resets.items())
    layout = planner.layout(seats, held)
    moves = planner.moves(layout, held)
    return replace(
        record, layout=layout, leader=layout.workers[0], moves=moves, resets=tuple(resets.items())
    )


def verdict(record: Record, reports: Collection[Report]) -> Progress:
    """The progress that stands: a vote that any survivor finished counts for all."""
    known = [record.progress, *[report.progress for report in reports]]
    votes, yields = [x.votes for x in known], [x.yields for x in known]
    return replace(known[votes.index(max(votes))], yields=max(yields))


def at_boundary(record: Record, reports: Collection[Report]) -> bool:
    """Whether all are between steps, the only place where they can meet a joiner."""
    return all(r.at_boundary for r in reports if r.worker in record.layout.seats)


def decide(
    config: Config,
    planner: Planner,
    record: Record,
    reports: Mapping[int, Report],
    roster: Roster,
    fallback: Archive | None,
    tainted: bool,
    count: int,
) -> Record | None:
    """The next record, or None if the job can go on only once lost workers are back.

    Others can join only between two steps. So if the survivors are inside one and need a spare or
    a replacement, they get a record that says to go there and report again: a regrouping. If
    they cannot form a replica, it parks them all.
    """
    if record.notes.ending is not None:
        return _closing(planner, record, reports, roster, fallback, tainted)
    left_loop = not record.layout.groups and bool(roster.finished)  # and cannot come back to it
    if left_loop and record.progress.step < count:  # by a `break`, which others would train past
        raise StateLostError(explain.LOST_AFTER_LOOP)
    rejoins = config.recovery.rejoin_after_s is not None
    anyone = any(worker not in roster.barred for worker in roster.members)
    replacing = rejoins and roster.awaited()
    if replacing and fallback is not None and not anyone:
        return None
    relaunching = rejoins and anyone and fallback is not None and roster.vanished()
    returning = replacing or (roster.awaits_hosts and (roster.cut_off() or relaunching))
    mid_step = not at_boundary(record, reports.values())
    try:
        successor = next_record(planner, record, reports, roster, fallback, tainted)
        regroup = config.layout.spares > 0 and could_improve(planner, roster, successor)
    except NoLayoutError as error:
        if not mid_step:
            if returning:
                return None
            raise (StateLostError(explain.LOST_AFTER_LOOP) if left_loop else error) from None
        unbounded = replace(planner, memory=None)  # no step will be taken in its layout
        try:
            successor = next_record(unbounded, record, reports, roster, fallback, tainted)
        except NoLayoutError:
            parked = _parking_all(planner, record, reports, roster, fallback, tainted)
            if returning or could_improve(planner, roster, parked):
                return parked
            raise
        if not (regroup := successor.progress.step < count):
            raise
    if regroup and mid_step and successor.progress.step < count:
        return replace(successor, regroup=True, state=PAUSE)
    return successor


def needs_healing(
    planner: Planner, record: Record, reports: Mapping[int, Report], roster: Roster
) -> bool:
    """Whether the state is whole, but only with copies that are beyond a partition."""
    cut_off, geometry = roster.cut_off(), planner.geometry
    if not (cut_off and roster.awaits_hosts) or record.notes.ending or record.final_votes:
        return False
    if record.layout.groups and record.layout.seats.keys().isdisjoint(reports):
        return False  # all who trained are lost, so an archive may be newer than any copy
    progress = verdict(record, reports.values())
    held = _sound_copies(geometry, record, reports, roster.untrusted() - cut_off, None, progress)
    near = [holding for worker, holding in held.items() if worker not in cut_off]
    return geometry.is_whole(held.values()) and not geometry.is_whole(near)


def await_healing(
    planner: Planner, record: Record, reports: Mapping[int, Report], roster: Roster
) -> Record | None:
    """A record that parks all, unless they are parked already."""
    if not record.layout.groups:
        return None
    return _parking_all(planner, record, reports, roster, None, tainted=False)


def next_record(
    planner: Planner,
    record: Record,
    reports: Mapping[int, Report],
    roster: Roster,
    fallback: Archive | None,
    tainted: bool = False,
    anywhere: bool = False,
) -> Record:
    """Plan the layout and its moves. If a unit has no sound live copy, restore `fallback`.

    With `anywhere`, others join even if the survivors are inside a step. Raises `StateLostError`
    if training cannot go on.
    """
    geometry, successor = planner.geometry, _successor(record, reports)
    progress, trained = successor.progress, record.layout.seats
    candidates = (reports.keys() & trained.keys()) - roster.untrusted()
    if record.final_votes == progress.votes:  # no call is left that needs the lost units
        # A last save may yet follow, in which all would seem to have this step's copies.
        parked = (report for worker, report in reports.items() if worker not in trained)
        stale = ((x.worker, geometry.nothing) for x in parked if x.progress.votes < progress.votes)
        return replace(successor, leader=_leader(record, candidates), resets=tuple(stale))

    unsound = reports.keys() if tainted else roster.untrusted()
    held = _sound_copies(geometry, record, reports, unsound, fallback, progress)
    resets = dict.fromkeys(filterfalse(held.__contains__, reports), geometry.nothing)
    # If none of those who trained may go on, there is nobody to meet.
    if anywhere or not candidates or at_boundary(record, reports.values()):
        resets.update(dict.fromkeys(roster.waiting, geometry.nothing))
        joiners = {worker: ready.incarnation for worker, ready in roster.waiting.items()}
        members = tuple(sorted((dict(successor.members) | joiners).items()))
        successor, candidates = replace(successor, members=members), roster.available()
    seats = roster.seats(candidates, record.layout)
    layout = planner.layout(seats, held)
    try:
        moves = planner.moves(layout, held)
    except StateLostError:
        if fallback is None:
            raise
        return _restoring(planner, successor, seats, fallback)
    return replace(
        successor,
        progress=replace(progress, copied=progress.copied or bool(moves)),
        layout=layout,
        leader=_leader(record, layout.seats),
        moves=moves,
        resets=tuple(resets.items()),
    )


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


def _successor(record: Record, reports: Mapping[int, Report]) -> Record:
    """The next record's verdict and members, still with the old layout."""
    progress = verdict(record, reports.values())
    undone = record.final_votes is not None and record.final_votes > progress.votes
    return replace(
        record,
        generation=record.generation + 1,
        state=RUN,
        members=tuple(sorted([(worker, x.incarnation) for worker, x in reports.items()])),
        progress=progress,
        moves=(),
        restore=None,
        away=(),
        regroup=False,
        resets=(),
        keep=_intact_everywhere(reports.values()),
        proposal=None,
        final_votes=None if undone else record.final_votes,  # all who had finished it are lost
    )


def _sound_copies(
    geometry: Geometry,
    record: Record,
    reports: Mapping[int, Report],
    unsound: Collection[int],
    fallback: Archive | None,
    progress: Progress,
) -> dict[int, Holding]:
    """What each worker holds of the state that the verdict names, if it has any."""
    layout, held = record.layout, {}
    if layout.seats.keys().isdisjoint(reports) and fallback and fallback.step > progress.step:
        return {}  # all who trained are lost, and the others' copies are from before their steps
    for worker, report in reports.items():
        behind = progress.votes - report.progress.votes
        if worker in unsound or (behind and worker not in layout.seats):
            continue  # in the second case, the others trained on without it
        if behind > 1:
            raise InvariantError(f"worker {worker} is {behind} votes behind the others")
        if behind:
            held[worker] = layout.holding(geometry, worker)  # once it has rolled forward
        else:
            held[worker] = report.held or geometry.built_by(worker)
    return held


def _parking_all(
    planner: Planner,
    record: Record,
    reports: Mapping[int, Report],
    roster: Roster,
    fallback: Archive | None,
    tainted: bool,
) -> Record:
    """A regrouping in which nobody has a seat. Sound copies are kept, even beyond a partition."""
    geometry, successor = planner.geometry, _successor(record, reports)
    unsound = reports.keys() if tainted else roster.untrusted() - roster.cut_off()
    held = _sound_copies(geometry, record, reports, unsound, fallback, successor.progress)
    resets = tuple((worker, geometry.nothing) for worker in reports if worker not in held)
    return replace(successor, layout=planner.parked(), resets=resets, regroup=True, state=PAUSE)


def _closing(
    planner: Planner,
    record: Record,
    reports: Mapping[int, Report],
    roster: Roster,
    fallback: Archive | None,
    tainted: bool,
) -> Record:
    """Of a generation that only saves. It takes no step, so failing a usual layout any will do."""
    record = replace(record, stop=True, saves_only=True, final_votes=None)
    try:
        return next_record(planner, record, reports, roster, fallback, tainted)
    except NoLayoutError:
        unbounded = replace(planner, memory=None)
    try:
        return next_record(unbounded, record, reports, roster, fallback, tainted)
    except NoLayoutError:
        return next_record(unbounded, record, reports, roster, fallback, tainted, anywhere=True)


def _restoring(planner: Planner, record: Record, seats: Seats, archive: Archive) -> Record:
    layout = planner.layout(seats, {})
    progress = replace(
        record.progress,
        step=archive.step,
        cursor=archive.cursor,
        snapshot=archive if archive.kind == SNAPSHOT else None,
        audited_step=None,
        copied=False,
    )
    return replace(
        record,
        progress=progress,
        layout=layout,
        leader=_leader(record, layout.workers),
        restore=archive,
        resets=tuple((worker, planner.geometry.nothing) for worker, _ in record.members),
    ).noting(went_back=(record.generation, archive.step))


def _leader(record: Record, workers: Collection[int]) -> int:
    return record.leader if record.leader in workers else min(workers, default=record.leader)


def _intact_everywhere(reports: Collection[Report]) -> tuple[str, ...]:
    """The groups in which every member has completed the same collectives."""
    tally = Counter(chain.from_iterable([report.groups for report in reports]))
    return tuple(name for (name, size, _), members in tally.items() if members == size)
