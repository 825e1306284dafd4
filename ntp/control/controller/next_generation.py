"""From the survivors' reports to the next generation's record."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

from ntp.config.settings import Config
from ntp.control.controller import explain
from ntp.control.controller.prospects import could_improve
from ntp.control.controller.reports import Reports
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
from ntp.layout.planner import Planner
from ntp.layout.seats import Seats
from ntp.layout.units import Holding, combined, without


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
    layout = planner.layout(seats, _occupied(planner, held, record.progress))
    moves = planner.moves(layout, held)
    return replace(
        record, layout=layout, leader=layout.workers[0], moves=moves, resets=tuple(resets.items())
    )


def verdict(record: Record, reports: Collection[Report]) -> Progress:
    """The progress that stands: a vote that any survivor finished counts for all."""
    known = [record.progress, *[report.progress for report in reports]]
    votes, yields = [x.votes for x in known], [x.yields for x in known]
    return replace(known[votes.index(max(votes))], yields=max(yields))


@dataclass(frozen=True)
class Situation:
    """All that the next record is decided from, once every live member has reported."""

    planner: Planner
    record: Record  # of the generation that they have left
    reports: Reports
    roster: Roster
    fallback: Archive | None = None  # to restore if a unit has no sound live copy
    tainted: bool = False  # no live copy can be trusted
    has_checkpoint: bool = False

    @cached_property
    def progress(self) -> Progress:
        return verdict(self.record, self.reports.distinct())

    @cached_property
    def mid_step(self) -> bool:
        """Whether any who trained are inside a step, where they cannot meet a joiner."""
        return not self.record.layout.seats.keys().isdisjoint(self.reports.inside_a_step())

    @property
    def any_trained(self) -> bool:
        return not self.record.layout.seats.keys().isdisjoint(self.reports.by_worker)

    def with_any_memory(self) -> "Situation":
        """For a layout in which no step will be taken."""
        return replace(self, planner=replace(self.planner, memory=None))


def decide(config: Config, now: Situation, count: int) -> Record | None:
    """The next record, or None if the job can go on only once lost workers are back.

    Others can join only between two steps. So if the survivors are inside one and need a spare, a
    group that stands by or a replacement, they get a record that says to go there and report
    again: a regrouping. If they cannot form a replica, it parks them all.
    """
    planner, record, roster, fallback = now.planner, now.record, now.roster, now.fallback
    if now.tainted and fallback is None:
        raise StateLostError(explain.NOTHING_AUDITED)
    if record.notes.ending is not None:
        return _closing(now)
    if _needs_healing(now):
        return _parking_all(replace(now, fallback=None)) if record.layout.groups else None
    left_loop = not record.layout.groups and bool(roster.finished)  # and cannot come back to it
    if left_loop and not record.progress.is_over(count):  # by a `break`: others would train on
        raise StateLostError(explain.LOST_AFTER_LOOP)
    rejoins = config.recovery.rejoin_after_s is not None
    anyone = any(worker not in roster.barred for worker in roster.members)
    replacing = rejoins and roster.awaited()
    if replacing and fallback is not None and not anyone:
        return None
    relaunching = rejoins and anyone and fallback is not None and roster.vanished()
    returning = replacing or (roster.awaits_hosts and (roster.cut_off() or relaunching))
    try:
        successor = next_record(now)
        reserves = config.layout.spares or roster.standing_by()
        regroup = now.mid_step and bool(reserves) and could_improve(planner, roster, successor)
    except NoLayoutError as error:
        if not now.mid_step:
            if returning:
                return None
            raise (StateLostError(explain.LOST_AFTER_LOOP) if left_loop else error) from None
        try:
            successor = next_record(now.with_any_memory())
        except NoLayoutError:
            parked = _parking_all(now)
            if returning or could_improve(planner, roster, parked):
                return parked
            raise
        if not (regroup := not successor.progress.is_over(count)):
            raise
    if regroup and not successor.progress.is_over(count):
        return replace(successor, regroup=True, state=PAUSE)
    return successor


def next_record(now: Situation, anywhere: bool = False) -> Record:
    """Plan the layout and its moves. If a unit has no sound live copy, restore the fallback.

    With `anywhere`, others join even if the survivors are inside a step. Raises `StateLostError`
    if training cannot go on.
    """
    planner, record, roster, progress = now.planner, now.record, now.roster, now.progress
    nothing, successor = planner.geometry.nothing, _successor(now)
    candidates = roster.active - roster.untrusted()
    if record.final_votes == progress.votes:  # no call is left that needs the lost units
        # A last save may yet follow, in which all would seem to have this step's copies.
        stale = sorted(now.reports.behind(progress.votes) - roster.active)
        emptied = tuple((worker, nothing) for worker in stale)
        return replace(successor, leader=_leader(record, candidates), resets=emptied)

    held, resets = _sound_copies(now, roster.untrusted())
    # If none of those who trained may go on, there is nobody to meet.
    if anywhere or not candidates or not now.mid_step:
        resets += roster.waiting
        joiners = {worker: ready.incarnation for worker, ready in roster.waiting.items()}
        members = tuple(sorted((roster.members | joiners).items()))
        successor, candidates = replace(successor, members=members), roster.available()
    seats = roster.seats(candidates, record.layout)
    layout = planner.layout(seats, _occupied(planner, held, progress))
    try:
        moves = planner.moves(layout, held)
    except StateLostError:
        if now.fallback is None:
            raise
        return _restoring(planner, successor, seats, now.fallback)
    return replace(
        successor,
        progress=replace(progress, copied=progress.copied or bool(moves)),
        layout=layout,
        leader=_leader(record, layout.seats),
        moves=moves,
        resets=tuple((worker, nothing) for worker in resets),
    )


def _successor(now: Situation) -> Record:
    """The next record's verdict and members, still with the old layout."""
    record = now.record
    undone = record.final_votes is not None and record.final_votes > now.progress.votes
    return replace(
        record,
        generation=record.generation + 1,
        state=RUN,
        members=tuple(now.roster.members.items()),
        progress=now.progress,
        moves=(),
        restore=None,
        away=(),
        regroup=False,
        resets=(),
        keep=now.reports.intact_groups(),
        proposal=None,
        final_votes=None if undone else record.final_votes,  # all who had finished it are lost
    )


def _sound_copies(now: Situation, untrusted: set[int]) -> tuple[dict[int, Holding], list[int]]:
    """What each worker holds of the state that the verdict names, and the workers with none."""
    geometry, layout, reports = now.planner.geometry, now.record.layout, now.reports
    present, votes = reports.by_worker.keys(), now.progress.votes
    # If all who trained are lost, the others' copies may be from before their steps.
    outdated = not now.any_trained and now.fallback and now.fallback.step > now.progress.step
    if now.tainted or outdated:
        return {}, sorted(present)
    behind = reports.behind(votes)
    # Those who are behind with no seat were parked, and the others trained on without them.
    unsound = (present & untrusted) | {worker for worker in behind if worker not in layout.seats}
    if lagging := reports.behind(votes - 1) - unsound:
        raise InvariantError(f"worker {min(lagging)} is more than one vote behind the others")
    held = geometry.built_by_each(present) | reports.held
    for worker in behind - unsound:
        held[worker] = layout.holding(geometry, worker)  # once it has rolled forward
    for worker in unsound:
        del held[worker]
    return held, sorted(unsound)


def _needs_healing(now: Situation) -> bool:
    """Whether the state is whole, but only with copies that are beyond a partition."""
    record, roster, cut_off = now.record, now.roster, now.roster.cut_off()
    # A snapshot is on its worker's host, so only a checkpoint makes up for one that is cut off.
    if now.tainted or now.has_checkpoint or record.final_votes:
        return False
    if not (cut_off and roster.awaits_hosts):
        return False
    if record.layout.groups and not now.any_trained:  # so an archive may be newer than any copy
        return False
    held, _ = _sound_copies(replace(now, fallback=None), roster.untrusted() - cut_off)
    near = [holding for worker, holding in held.items() if worker not in cut_off]
    return now.planner.geometry.is_whole(held.values()) and not now.planner.geometry.is_whole(near)


def _occupied(planner: Planner, held: dict[int, Holding], progress: Progress) -> dict[int, Holding]:
    """Before the first vote all hold the optimizer state of their units, as there is none yet."""
    if progress.votes or planner.state_copies is None:
        return held
    return {worker: Holding(x.weights, planner.geometry.nothing) for worker, x in held.items()}


def _parking_all(now: Situation) -> Record:
    """A regrouping in which nobody has a seat. Sound copies are kept, even beyond a partition."""
    _, unsound = _sound_copies(now, now.roster.untrusted() - now.roster.cut_off())
    resets = tuple((worker, now.planner.geometry.nothing) for worker in unsound)
    layout = now.planner.parked()
    return replace(_successor(now), layout=layout, resets=resets, regroup=True, state=PAUSE)


def _closing(now: Situation) -> Record:
    """Of a generation that only saves. It takes no step, so failing a usual layout any will do."""
    now = replace(now, record=replace(now.record, stop=True, saves_only=True, final_votes=None))
    try:
        return next_record(now)
    except NoLayoutError:
        now = now.with_any_memory()
    try:
        return next_record(now)
    except NoLayoutError:
        return next_record(now, anywhere=True)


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
