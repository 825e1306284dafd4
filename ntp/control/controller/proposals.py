"""Pausing a running generation for a better layout.

Groups are slow to build, so the next layout is first proposed. Workers build its new groups while
they train, and the pause is asked for once all have, or are late.
"""

from collections import Counter
from dataclasses import replace

from ntp.control.controller.next_generation import Situation, next_record
from ntp.control.controller.prospects import could_improve
from ntp.control.controller.reports import Reports
from ntp.control.controller.roster import Roster
from ntp.control.controller.tuner import Tuner
from ntp.control.protocol import messages as m
from ntp.errors import StateLostError
from ntp.layout.planner import Planner


class Proposals:
    """Proposes a better layout, and pauses once its groups are built. Methods return the record."""

    def __init__(self, roster: Roster, tuner: Tuner, timeout_s: float, now: float) -> None:
        self._roster, self._tuner, self._timeout_s = roster, tuner, timeout_s
        self._prepared: dict[int, m.GroupsBuilt] = {}  # for the record's proposal
        self._proposed_at = now

    def hear(self, record: m.Record, prepared: m.GroupsBuilt) -> None:
        if record.proposal is not None and prepared.proposal == record.proposal.number:
            self._prepared[prepared.worker] = prepared

    def consider(self, record: m.Record, planner: Planner | None, now: float) -> m.Record:
        """Propose a layout, if the latest change is worth a pause."""
        if not _may_pause(record):
            return record
        if record.notes.preempted:  # no step is to follow, so no groups are needed
            return record if record.stop else replace(record, state=m.PAUSE)
        # A proposal that is under way is looked at again when it is built.
        return record if record.proposal else self._propose(record, planner, now, late=False)

    def advance(self, record: m.Record, planner: Planner, now: float) -> m.Record:
        if record.proposal is None or not _may_pause(record):
            return record
        late = now - self._proposed_at >= self._timeout_s
        built = len(self._prepared) == len(record.proposal.members)
        return self._propose(record, planner, now, late) if late or built else record

    def withdraw(self, record: m.Record) -> m.Record:
        self._prepared = {}
        return replace(record, proposal=None)

    def take_built(self, successor: m.Record) -> tuple[str, ...]:
        """The groups that all their members have built, if those are members of `successor`."""
        prepared, self._prepared = self._prepared.values(), {}
        members = set(successor.members if prepared else ())
        present = (one for one in prepared if (one.worker, one.incarnation) in members)
        tally = Counter(group for one in present for group in one.groups)
        return tuple(name for (name, size), count in tally.items() if count == size)

    def _propose(
        self, record: m.Record, planner: Planner | None, now: float, late: bool
    ) -> m.Record:
        """If the present proposal is still what a pause would lead to, or is late, pause."""
        old, new, roster, tuner = record.proposal, None, self._roster, self._tuner
        if planner and (tuner.reason or could_improve(planner, roster, record)):
            try:
                new = _likely_next(tuner.tuned(planner), record, roster)
            except StateLostError:  # the reports will show whether an archive is needed
                return replace(record, state=m.PAUSE)
            if old and (
                late or (old.members, old.layout.workers) == (new.members, new.layout.workers)
            ):
                return replace(record, state=m.PAUSE)
        if not (new or old):
            return record
        self._prepared, self._proposed_at = {}, now
        count = record.notes.proposals + (new is not None)
        return replace(record, proposal=new).noting(proposals=count)


def _may_pause(record: m.Record) -> bool:
    running = record.generation >= 0 and record.state == m.RUN
    return running and record.final_votes is None and record.notes.ending is None


def _likely_next(planner: Planner, record: m.Record, roster: Roster) -> m.Proposal:
    """The next record's layout, if those who train pass one more vote and nobody is lost."""
    held, before = record.layout.holdings(planner.geometry), record.progress
    after = replace(before, votes=before.votes + 1)
    reports = Reports(
        m.Report(w, life, record.generation, after if w in held else before, held.get(w), True)
        for w, life in roster.members.items()
    )
    likely = next_record(Situation(planner, record, reports, roster))
    return m.Proposal(record.notes.proposals + 1, likely.members, likely.layout, likely.moves)
