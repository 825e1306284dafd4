"""From the survivors' reports to the next generation's record."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from operator import attrgetter

from ntp.control.controller.roster import Roster
from ntp.control.protocol.messages import (
    RUN,
    SNAPSHOT,
    Archive,
    Prepared,
    Progress,
    Proposal,
    Record,
    Report,
)
from ntp.errors import InvariantError, StateLostError
from ntp.layout.layout import Layout
from ntp.layout.planner import Planner
from ntp.layout.seats import Seats
from ntp.layout.units import Geometry, Share, combined, without


def first_record(
    planner: Planner, record: Record, roster: Roster, resume: Archive | None
) -> Record:
    """Workers keep the weights that they built. If these differ, each unit's first holder wins."""
    ready = roster.waiting
    members = tuple((worker, ready[worker].incarnation) for worker in sorted(ready))
    record = replace(record, generation=0, members=members, homes=roster.place())
    seats = roster.seats(ready, record.layout)
    if resume is not None:
        return _restoring(planner, record, seats, resume)
    geometry = planner.geometry
    held = {worker: geometry.home_of(worker) for worker in sorted(ready)}
    digests = {pair for message in ready.values() for pair in message.digests}
    resets = {}
    if len(digests) > len(dict(digests)):
        taken = geometry.nothing
        for worker, home in held.items():
            resets[worker] = without(home, taken)
            taken = combined(taken, home)
    else:  # who built another column than its seat's drops it, so as not to hold both
        astray = {w for w, seat in seats.items() if seat % geometry.tp != geometry.column_of(w)}
        kept = {geometry.column_of(worker) for worker in held.keys() - astray}
        resets = {w: geometry.nothing for w in sorted(astray) if geometry.column_of(w) in kept}
    held.update(resets)
    layout = planner.layout(seats, held)
    moves = planner.moves(layout, held)
    return replace(
        record, layout=layout, leader=layout.workers[0], moves=moves, resets=tuple(resets.items())
    )


def verdict(record: Record, reports: Collection[Report]) -> Progress:
    """If any survivor finished a vote, all entered it with complete gradients, so it stands."""
    known = [record.progress, *map(attrgetter("progress"), reports)]
    return replace(
        max(known, key=attrgetter("votes")), yields=max(map(attrgetter("yields"), known))
    )


def at_boundary(record: Record, reports: Collection[Report]) -> bool:
    """Joiners and parked workers wait inside `job.steps`, and can only meet the others there."""
    return all(r.at_boundary for r in reports if r.worker in record.layout.indices)


def next_record(
    planner: Planner,
    record: Record,
    reports: Mapping[int, Report],
    roster: Roster,
    fallback: Archive | None,
    tainted: bool = False,
) -> Record:
    """With no live copy of a unit, or with all of them `tainted`, `fallback` is used.

    Raises `StateLostError` if training cannot go on.
    """
    geometry = planner.geometry
    progress = verdict(record, reports.values())
    members = {worker: report.incarnation for worker, report in reports.items()}
    successor = replace(
        record,
        generation=record.generation + 1,
        state=RUN,
        members=tuple(sorted(members.items())),
        progress=progress,
        moves=(),
        restore=None,
        away=(),
        regroup=False,
        resets=(),
        keep=_intact_everywhere(reports.values()),
        proposal=None,
    )
    if record.final_votes is not None and record.final_votes > progress.votes:
        successor = replace(successor, final_votes=None)  # all who had finished it are lost
    shares, untrusted = shares_of(geometry, record.layout), roster.untrusted
    candidates = {worker for worker in reports if worker in shares} - untrusted
    if record.final_votes == progress.votes:  # no call is left that needs the lost units
        return replace(successor, leader=_leader(record, candidates))

    # With all who trained lost, the others' copies are from before any step of this generation.
    outdated = shares.keys().isdisjoint(reports) and fallback and fallback.step > progress.step
    held, resets = {}, {}
    for worker, report in reports.items():
        behind = progress.votes - report.progress.votes
        if tainted or outdated or worker in untrusted or (behind and worker not in shares):
            resets[worker] = geometry.nothing  # in the last case, the others trained on without it
        elif behind == 0:
            held[worker] = geometry.home_of(worker) if report.held is None else report.held
        elif behind == 1:
            held[worker] = shares[worker]  # once it has rolled forward
        else:
            raise InvariantError(f"worker {worker} is {behind} votes behind the others")

    # If none of those who trained may go on, there is nobody to meet.
    if not candidates or at_boundary(record, reports.values()):
        resets.update(dict.fromkeys(roster.waiting, geometry.nothing))
        members.update((worker, ready.incarnation) for worker, ready in roster.waiting.items())
        candidates = roster.available()
    successor = replace(successor, members=tuple(sorted(members.items())))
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
        leader=_leader(record, layout.indices),
        moves=moves,
        resets=tuple(resets.items()),
    )


def propose(planner: Planner, record: Record, roster: Roster) -> Proposal:
    """The next record's layout, if those who train pass one more vote and nobody is lost."""
    shares, before = shares_of(planner.geometry, record.layout), record.progress
    after = replace(before, votes=before.votes + 1)
    reports = {
        w: Report(w, life, record.generation, after if w in shares else before, shares.get(w), True)
        for w, life in roster.members.items()
    }
    likely = next_record(planner, record, reports, roster, None)
    return Proposal(record.proposals + 1, likely.members, likely.layout, likely.moves)


def built_everywhere(prepared: Collection[Prepared], successor: Record) -> tuple[str, ...]:
    """The groups of a proposal that all their members have built, and come along with."""
    members = set(successor.members)
    present = (one for one in prepared if (one.worker, one.incarnation) in members)
    tally = Counter(group for one in present for group in one.groups)
    return tuple(name for (name, size), count in tally.items() if count == size)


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
        went_back=(record.generation, archive.step),
        resets=tuple((worker, planner.geometry.nothing) for worker, _ in record.members),
    )


def shares_of(geometry: Geometry, layout: Layout) -> dict[int, Share]:
    home, tp = geometry.home, geometry.tp
    shares = {worker: home[worker % tp] for worker in layout.indices}
    for replica in layout.replicas:
        if replica.shares or replica.columns:
            shares |= {worker: replica.share(geometry, worker) for worker in replica.workers}
    return shares


def _leader(record: Record, workers: Collection[int]) -> int:
    return record.leader if record.leader in workers else min(workers, default=record.leader)


def _intact_everywhere(reports: Collection[Report]) -> tuple[str, ...]:
    """The groups in which every member has completed the same collectives."""
    tally = Counter(group for report in reports for group in report.groups)
    return tuple(name for (name, size, _), members in tally.items() if members == size)
