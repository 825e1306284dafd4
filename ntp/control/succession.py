"""From the survivors' reports to the next generation's record."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from ntp.config.errors import InvariantError, StateLostError
from ntp.control.messages import RUN, SNAPSHOT, Archive, Progress, Ready, Record, Report
from ntp.layout.layout import Layout
from ntp.layout.planner import Planner
from ntp.layout.units import Geometry, Share, combined, without


def first_record(planner: Planner, ready: Mapping[int, Ready], resume: Archive | None) -> Record:
    """Workers keep the weights that they built. If these differ, each unit's first holder wins."""
    members = tuple((worker, ready[worker].incarnation) for worker in sorted(ready))
    if resume is not None:
        return _restoring(planner, Record(generation=0, members=members), ready, resume)
    geometry = planner.geometry
    held = {worker: geometry.home_of(worker) for worker in sorted(ready)}
    digests = {pair for message in ready.values() for pair in message.digests}
    resets = {}
    if len(digests) > len(dict(digests)):
        taken = geometry.nothing
        for worker, home in held.items():
            resets[worker] = without(home, taken)
            taken = combined(taken, home)
        held.update(resets)
    layout = planner.layout(ready, held)
    return Record(
        generation=0,
        members=members,
        layout=layout,
        leader=layout.workers[0],
        moves=planner.moves(layout, held),
        resets=tuple(resets.items()),
    )


def verdict(record: Record, reports: Collection[Report]) -> Progress:
    """If any survivor finished a vote, all entered it with complete gradients, so it stands."""
    progress = max([record.progress, *(r.progress for r in reports)], key=lambda p: p.votes)
    return replace(progress, yields=max([progress.yields, *(r.progress.yields for r in reports)]))


def next_record(
    planner: Planner,
    record: Record,
    reports: Mapping[int, Report],
    joiners: Mapping[int, int],
    excluded: Collection[int],
    fallback: Archive | None,
) -> Record:
    """`joiners` maps workers to incarnations. With no live copy of a unit, `fallback` is used.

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
        resets=(),
        keep=_intact_everywhere(reports.values()),
    )
    shares = shares_of(geometry, record.layout)
    candidates = [worker for worker in reports if worker in shares]
    if record.final_votes == progress.votes:  # no call is left that needs the lost units
        return replace(successor, leader=_leader(record, candidates))

    held, resets = {}, {}
    for worker, report in reports.items():
        behind = progress.votes - report.progress.votes
        if behind == 0:
            held[worker] = geometry.home_of(worker) if report.held is None else report.held
        elif worker not in shares:
            resets[worker] = geometry.nothing  # the others trained on while it was parked
        elif behind == 1:
            held[worker] = shares[worker]  # once it has rolled forward
        else:
            raise InvariantError(f"worker {worker} is {behind} votes behind the others")

    # Joiners and parked workers wait inside `job.steps`, and can only meet the others there.
    if all(report.at_boundary for report in reports.values() if report.worker in shares):
        resets.update(dict.fromkeys(joiners, geometry.nothing))
        members.update(joiners)
        candidates = [worker for worker in members if worker not in excluded]
    successor = replace(successor, members=tuple(sorted(members.items())))
    layout = planner.layout(candidates, held)
    try:
        moves = planner.moves(layout, held)
    except StateLostError:
        if fallback is None:
            raise
        return _restoring(planner, successor, candidates, fallback)
    leader = _leader(record, layout.workers)
    return replace(
        successor, layout=layout, leader=leader, moves=moves, resets=tuple(resets.items())
    )


def _restoring(
    planner: Planner, record: Record, workers: Collection[int], archive: Archive
) -> Record:
    layout = planner.layout(workers, {})
    snapshot = archive if archive.kind == SNAPSHOT else None
    return replace(
        record,
        progress=replace(
            record.progress, step=archive.step, cursor=archive.cursor, snapshot=snapshot
        ),
        layout=layout,
        leader=_leader(record, layout.workers),
        restore=archive,
        resets=tuple((worker, planner.geometry.nothing) for worker, _ in record.members),
    )


def shares_of(geometry: Geometry, layout: Layout) -> dict[int, Share]:
    return {w: replica.share(geometry, w) for replica in layout.replicas for w in replica.workers}


def _leader(record: Record, workers: Collection[int]) -> int:
    return record.leader if record.leader in workers else min(workers, default=record.leader)


def _intact_everywhere(reports: Collection[Report]) -> tuple[str, ...]:
    """The groups in which every member has completed the same collectives."""
    tally = Counter(group for report in reports for group in report.groups)
    return tuple(name for (name, size, _), members in tally.items() if members == size)
