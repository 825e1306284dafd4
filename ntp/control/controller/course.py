"""The job's record, and every change of its state or generation.

start --every worker ready or lost--> RUN
RUN   --a waiting worker could train; a drain; a straggler--> RUN, with a proposal
RUN   --all have built the proposal's groups, or are late with them; preemption--> PAUSE
RUN, PAUSE --a worker is lost or hung, or a collective fails--> HALT
PAUSE, HALT --every live member has reported--> RUN, in the next generation
any   --all have finished; a bug; no copy or archive of a unit is left--> ended
"""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ntp.config.settings import Config
from ntp.control.controller import explain, next_generation
from ntp.control.controller.diagnosis import Diagnosis
from ntp.control.controller.liveness import Liveness
from ntp.control.controller.log_events import History, layout_line, step_lines
from ntp.control.controller.restore_points import RestorePoints
from ntp.control.controller.roster import Roster
from ntp.control.controller.tuner import Tuner
from ntp.control.protocol import messages as m
from ntp.control.protocol.actions import Action, Log
from ntp.control.protocol.commits import Commits
from ntp.errors import NoLayoutError, StateLostError, UsageError
from ntp.layout.layout import Layout
from ntp.layout.planner import Planner

PREEMPTED = 75  # the exit code: EX_TEMPFAIL, try again


class Course:
    """The controller tells its parts what it hears, and then lets it `advance`."""

    def __init__(
        self,
        config: Config,
        now: float,
        checkpoints: Iterable[m.Archive],
        record: m.Record,
        history: History,
    ) -> None:
        self._config, self.now, self.record = config, now, record
        self.actions: list[Action] = []  # for the present message
        self.first: m.Ready | None = None
        self.planner: Planner | None = None
        self.reports: dict[int, m.Report] = {}
        self.prepared: dict[int, m.Prepared] = {}  # for the record's proposal
        self._proposed_at = now
        self.unfired = set(range(len(config.faults.inject))) - history.fired
        self.roster = Roster(config.layout, record)
        self.commits = Commits(history.next_step)
        self.tuning = Tuner(config, record, self.roster)
        self.restore_points = RestorePoints(checkpoints, config)
        self.restore_points.begun([record.progress.snapshot])
        self.diagnosis = Diagnosis(config, self.roster, self.restore_points, record.link_check)
        self.liveness = Liveness(config.recovery)
        self.liveness.begin(self.roster.members, now)
        if record.term:
            self.liveness.take_over(range(self.roster.size), now)

    def amend(self, **fields: Any) -> None:
        self.record = replace(self.record, **fields)

    def advance(self) -> None:
        roster = self.roster
        if self.record.generation < 0:
            heard = len(roster.waiting) + len(roster.dead) + len(roster.finished)
            if heard >= roster.size and not roster.unheard():
                self._start()
        elif self.planner is None:  # after a takeover
            if not (roster.members or roster.awaited()):
                raise StateLostError("No worker is left to train.")
        elif roster.active and roster.active <= roster.finished.keys():
            self._finish()
        elif self.record.state != m.RUN and len(self.reports) == len(roster.members):
            self.planner = self.tuning.tuned(self.planner)
            self._succeed(self.planner)
        elif self._may_pause and (proposal := self.record.proposal) is not None:
            late = self.now - self._proposed_at >= self._config.recovery.hang_timeout_s
            if late or len(self.prepared) == len(proposal.members):
                self._propose(late)

    def halt(self) -> None:
        if self.record.state != m.HALT:
            self.amend(state=m.HALT)

    def pause_if_useful(self) -> None:
        """By way of a proposal, unless no step is to follow."""
        record = self.record
        if not self._may_pause:
            return
        if record.preempted:
            if not record.stop:
                self.amend(state=m.PAUSE)
        elif record.proposal is None:  # else this is looked into when that one is built
            self._propose()

    def withdraw_proposal(self) -> None:
        """One of its members is lost."""
        self.amend(proposal=None)
        self.prepared = {}
        self.pause_if_useful()

    def layout_of(self, available: set[int], layout: Layout) -> Layout:
        """What a pause in `layout` would lead to."""
        assert self.planner is not None
        if available == layout.indices.keys():
            return layout
        seats = self.roster.seats(available, layout)
        if seats.keys() == layout.indices.keys():
            return layout
        return self.planner.layout(seats, next_generation.shares_of(self.planner.geometry, layout))

    def end(self, reason: str, exit_code: int) -> None:
        self.actions += self.tuning.end()
        self.log("end", reason=reason, exit_code=exit_code)
        # Members that remain are let exit by themselves; supervisors kill all the others.
        members = tuple((w, done.incarnation) for w, done in self.roster.finished.items())
        self.amend(members=members, exit_code=exit_code, reason=reason)

    def end_preempted(self, saved: bool) -> None:
        self.end(
            explain.preempted(self.record.preempted, saved, self.restore_points.saved_step),
            PREEMPTED,
        )

    def log_steps(self, results: list[m.StepResult]) -> None:
        self.actions += step_lines(results)
        if results and self.record.state != m.HALT:
            self.diagnosis.traceback = ""

    def log(self, event: str, **fields: Any) -> None:
        self.actions.append(Log(event, fields))

    @property
    def _may_pause(self) -> bool:
        record = self.record
        return record.generation >= 0 and record.state == m.RUN and record.final_votes is None

    def _propose(self, late: bool = False) -> None:
        """If the present proposal is still what a pause would lead to, or is late, pause."""
        old, new = self.record.proposal, None
        if self.planner and (self.tuning.reason or self._could_improve(self.record.layout)):
            try:
                new = next_generation.propose(
                    self.tuning.tuned(self.planner), self.record, self.roster
                )
            except StateLostError:  # the reports will show whether an archive is needed
                return self.amend(state=m.PAUSE)
            if old and (
                late or (old.members, old.layout.workers) == (new.members, new.layout.workers)
            ):
                return self.amend(state=m.PAUSE)
        if new or old:
            self.amend(proposal=new, proposals=self.record.proposals + (new is not None))
            self.prepared, self._proposed_at = {}, self.now

    def _could_improve(self, layout: Layout) -> bool:
        if self.planner is not None:
            with contextlib.suppress(StateLostError):  # then a drained worker must stay for now
                return self.layout_of(self.roster.available(), layout).workers != layout.workers
        return False

    def _start(self) -> None:
        roster = self.roster
        if roster.finished and roster.waiting:
            raise UsageError(explain.left_early(roster.finished))
        if roster.finished:
            self.end("finished", 0)
        elif self.planner is None or self.first is None:
            raise StateLostError("No worker reached job.steps.")
        else:
            planner = self.planner = self.tuning.tuned(self.planner)
            record = next_generation.first_record(
                planner, self.record, roster, self.restore_points.best()
            )
            if warning := explain.crossings(record.layout, planner.links):
                self.log("warning", message=warning)
            self._begin(record, self.first.item_bytes)

    def _succeed(self, planner: Planner) -> None:
        reports, diagnosis = self.reports, self.diagnosis
        progress = next_generation.verdict(self.record, reports.values())
        last_steps = (report.last_step for report in reports.values())
        self.log_steps(self.commits.decided(progress.step, last_steps))
        if not diagnosis.conclude(self.record, reports, progress, self.commits.next, self.actions):
            return
        fallback = self.restore_points.best()
        if diagnosis.tainted and fallback is None:
            raise StateLostError(explain.NOTHING_AUDITED)
        returning = self._config.recovery.rejoin_after_s is not None and self.roster.awaited()
        if (
            returning
            and fallback is not None
            and not self.roster.members.keys() - self.roster.barred
        ):
            return  # every worker is lost, and the job goes on when they are back

        def successor(planner: Planner) -> m.Record:
            roster, tainted = self.roster, diagnosis.tainted
            return next_generation.next_record(
                planner, self.record, reports, roster, fallback, tainted
            )

        # Others can join only between two steps. For a spare, the survivors go there at once.
        mid_step = not next_generation.at_boundary(self.record, reports.values())
        try:
            record = successor(planner)
            regroup = self._config.layout.spares > 0 and self._could_improve(record.layout)
        except NoLayoutError:
            if returning and not mid_step:
                return
            unbounded = replace(planner, memory=None)  # no step will be taken in its layout
            if not (mid_step and self._steps_remain(record := successor(unbounded))):
                raise
            regroup = True
        if regroup and mid_step and self._steps_remain(record):
            record = replace(record, regroup=True, state=m.PAUSE)
        sizes = ((report.progress.votes, report.item_bytes) for report in reports.values())
        self._begin(record, max(sizes, default=(0, ()))[1])

    def _steps_remain(self, record: m.Record) -> bool:
        return self.first is not None and record.progress.step < self.first.shape.count

    def _begin(self, record: m.Record, item_bytes: tuple[int, ...]) -> None:
        assert self.planner is not None
        roster, diagnosis = self.roster, self.diagnosis
        if (
            diagnosis.losses or record.restore is not None
        ):  # a checkpoint under way may never be whole
            saved_step = min(self.restore_points.saved_step, record.progress.step)
            record = replace(record, progress=replace(record.progress, saved_step=saved_step))
        if record.restore is not None:
            cut_off = [worker for worker, why in roster.barred.items() if why == m.CUT_OFF]
            away = {*self.liveness.stranded(range(roster.size), self.now), *cut_off}
            record = replace(record, away=tuple(sorted({roster.hosts.get(w, w) for w in away})))
        record = replace(
            record, stop=bool(record.preempted), speeds=tuple(self.planner.speeds.items())
        )
        if record.final_votes == record.progress.votes:
            self._warn_of_late_losses()
        else:
            reason = diagnosis.reason(record, self.reports.values(), self.tuning.reason)
            trained = {w: report for w, report in self.reports.items() if w in roster.active}
            geometry, logged = self.planner.geometry, self.commits.next
            self.actions.append(layout_line(geometry, record, reason, logged, trained, item_bytes))
            if not record.regroup:
                self.actions += self.tuning.begin(self.planner, record.layout)
        built = next_generation.built_everywhere(self.prepared.values(), record)
        self.record, self.reports, self.prepared = replace(record, keep=record.keep + built), {}, {}
        self.commits.next = record.progress.step
        roster.begin(record)
        diagnosis.begin()
        self.liveness.begin([*roster.members, *roster.waiting], self.now)
        self.pause_if_useful()

    def _finish(self) -> None:
        generation = self.record.generation
        steps = [done.last_step for done in self.roster.finished.values()]
        steps = [result for result in steps if result and result.generation == generation]
        done = max((result.step + 1 for result in steps if result), default=0)
        self.log_steps(self.commits.decided(done, steps))
        assert self.first is not None
        if self.record.stop and self.commits.next < self.first.shape.count:
            return self.end_preempted(saved=self.restore_points.saved_step >= self.commits.next)
        self._warn_of_late_losses()
        for index in sorted(self.unfired):
            self.log("warning", message=f"faults.inject[{index}] never fired")
        self.end("finished", 0)

    def _warn_of_late_losses(self) -> None:
        if losses := self.diagnosis.losses:
            message = f"{explain.change_reason(losses)} after the last step"
            self.log("warning", message=f"{message}: anything it had yet to write is missing")
