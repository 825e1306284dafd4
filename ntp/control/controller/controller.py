"""The controller: a pure state machine. Messages and the time go in; actions come out.

    start --every worker ready or lost--> RUN
    RUN   --a waiting worker could train; a drain; a straggler--> RUN, with a proposal
    RUN   --all have built the proposal's groups, or are late with them; preemption--> PAUSE
    RUN, PAUSE --a worker is lost or hung, or a collective fails--> HALT
    PAUSE, HALT --every live member has reported--> RUN, in the next generation
    HALT  --the survivors are inside a step, and form no replica--> PAUSE, with all parked
    any   --all have finished; a bug; no copy or archive of a unit is left--> ended, see `last_save`

`handle` first notes what a message says, and then makes whichever transition is due. A recovery is
`_lose`, then `_take_report` for each survivor, then `_next_generation`.

A new controller starts from the last record, in whatever state that is. Every live process then
repeats its latest messages, so each message may come twice.
"""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from typing import Any

from ntp.config.settings import Config
from ntp.config.verdicts import DRAIN, EVICT
from ntp.control.controller import explain, next_generation
from ntp.control.controller.diagnosis import Diagnosis
from ntp.control.controller.last_save import LastSave
from ntp.control.controller.liveness import Liveness
from ntp.control.controller.log_events import (
    History,
    Sizes,
    layout_line,
    reported_sizes,
    resume_line,
    step_lines,
)
from ntp.control.controller.proposals import Proposals
from ntp.control.controller.prospects import check_drain
from ntp.control.controller.reports import Reports
from ntp.control.controller.restore_points import RestorePoints
from ntp.control.controller.roster import Roster
from ntp.control.controller.tuner import Tuner
from ntp.control.protocol import messages as m
from ntp.control.protocol.actions import Action, Answer, Log, Publish
from ntp.control.protocol.commits import Commits, witnesses
from ntp.control.protocol.member import LEFT_ALONE
from ntp.control.tuning.saving_overhead import SavingOverhead
from ntp.errors import StateLostError, UsageError
from ntp.layout.memory import Activations, largest
from ntp.layout.planner import Planner
from ntp.layout.units import Geometry

PREEMPTED = 75  # the exit code: EX_TEMPFAIL, try again


class Controller:
    """Decides who trains in which layout, and publishes that as `record`."""

    def __init__(
        self,
        config: Config,
        now: float,
        checkpoints: Iterable[m.Archive] = (),
        record: m.Record | None = None,
        history: History | None = None,
    ) -> None:
        record, history = record or m.Record(), history or History()
        self.record = record
        self.planner: Planner | None = None  # once a worker has described the model
        self._config, self._now = config, now
        self._actions: list[Action] = []  # for the present message
        self._first: m.Ready | None = None  # which all others must agree with
        self._reports = Reports()
        self._unfired = set(range(len(config.faults.inject))) - history.fired
        self._to_drain: dict[int, m.HealthReport] = {}  # to be drained as soon as they can be
        self._remarked: set[m.Remark] = set()  # those that are logged once
        self._last_loss_at = self._preempted_at = now
        self._roster = roster = Roster(config.layout, record)
        self._commits = Commits(history.next_step)
        self._tuner = Tuner(config, record, roster)
        self._overhead = SavingOverhead(config)
        self._proposals = Proposals(roster, self._tuner, config.recovery.hang_timeout_s, now)
        self._restore_points = RestorePoints(checkpoints, config)
        self._restore_points.begun([record.progress.snapshot, *history.snapshots])
        self._last_save = LastSave(config, self._restore_points, now)
        self._finished_at: float | None = None  # when the last returned from `train`
        self._diagnosis = Diagnosis(config, roster, self._restore_points, record.link_check)
        self._liveness = Liveness(config.recovery)
        self._liveness.begin(roster.members, now)
        if record.term:
            self._liveness.take_over(range(roster.size), now)

    def handle(self, message: m.Message, now: float) -> list[Action]:
        if self.record.exit_code is not None:
            return self._tuner.read_back(message) if isinstance(message, m.Power) else []
        self._now, self._actions, before = now, [], self.record
        if self._attempt(lambda: self._receive(message)) and not self._attempt(self._advance):
            self._attempt(self._advance)  # towards the last save
        self._amend(**self._roster.orders(), link_check=self._diagnosis.link_check)
        return self._actions + ([Publish(self.record)] if self.record is not before else [])

    def status(self) -> dict[str, Any]:
        return {
            "step": self._commits.next,
            "count": self._first and self._first.shape.count,
            "generation": self.record.generation,
            "degrees": self.record.layout.degrees,
            "stage_degrees": self.record.layout.stage_degrees,
            "leader": self.record.leader if self.record.layout.groups else None,
            "checkpoint": self._restore_points.saved_step,
            "workers": self._roster.states(self.record.layout, self._sources()),
        }

    # Transitions.

    def _attempt(self, work: Callable[[], None]) -> bool:
        """Returns False if that made the job fail."""
        try:
            work()
        except UsageError as error:
            self._fail(m.Failed(str(error), 2, saves=True))
        except StateLostError as error:
            if ending := self.record.notes.ending:
                self._end(*self._last_save.end(ending, explain.NO_COPY))
            else:
                self._fail(m.Failed(self._diagnosis.end_reason(self.record, error), saves=True))
        else:
            return True
        return False

    def _advance(self) -> None:
        roster, ending = self._roster, self.record.notes.ending
        if self.record.exit_code is not None:
            pass
        elif ending and (end := self._last_save.outcome(self.record, self._now)):
            self._end(*end)
        elif self.record.generation < 0:
            heard = len(roster.waiting) + len(roster.dead) + len(roster.finished)
            if heard >= roster.size and not roster.unheard():
                self._first_generation()
        elif self.planner is None or self._first is None:  # after a takeover
            if not (roster.members or roster.awaited()):
                raise StateLostError("No worker is left to train.")
        elif self._all_finished() and not ending:
            self._finish(self._first.shape.count)
        elif self.record.state != m.RUN and len(self._reports.by_worker) == len(roster.members):
            self.planner = self._tuner.tuned(self.planner)
            self._next_generation(self.planner, self._first.shape.count)
        else:
            self.record = self._proposals.advance(self.record, self.planner, self._now)

    def _all_finished(self) -> bool:
        return bool(self._roster.active) and self._roster.active <= self._roster.finished.keys()

    def _halt(self) -> None:
        self._amend(state=m.HALT)

    def _consider_pause(self) -> None:
        self.record = self._proposals.consider(self.record, self.planner, self._now)

    def _first_generation(self) -> None:
        roster = self._roster
        if roster.finished and roster.waiting:
            raise UsageError(explain.left_early(roster.finished))
        if roster.finished:
            return self._end("finished", 0)
        if len({ready.settings for ready in roster.waiting.values()}) > 1:
            raise UsageError(explain.SETTINGS_DIFFER)
        try:
            if self.planner is None or self._first is None:
                raise StateLostError("No worker reached job.steps.")
            planner = self.planner = self._tuner.tuned(self.planner)
            resume = self._restore_points.best()
            record = next_generation.first_record(planner, self.record, roster, resume)
        except StateLostError:
            if self._config.recovery.rejoin_after_s is not None and roster.awaited():
                return None  # a replacement builds what is missing
            raise
        record = record.noting(shape=_digest(self._first.shape))
        self._restore_points.begun([record.progress.snapshot])
        if warning := explain.crossings(roster.grid, record.layout, planner.links):
            self._log("warning", message=warning)
        self._begin(planner, record, {ready.item_bytes for ready in roster.waiting.values()})

    def _next_generation(self, planner: Planner, count: int) -> None:
        """Once all have reported: decide the next record, or wait for probes or replacements."""
        reports, diagnosis, roster = self._reports, self._diagnosis, self._roster
        verdict = next_generation.verdict(self.record, reports.distinct())
        last_steps = (report.last_step for report in reports.distinct())
        self._log_steps(self._commits.decided(verdict.step, last_steps))
        cut_off = roster.cut_off()
        if not diagnosis.conclude(self.record, reports, verdict, self._commits.next, self._actions):
            return
        if roster.cut_off() - cut_off:
            self._last_loss_at, roster.awaits_hosts = self._now, True
        points = self._restore_points
        state = points.best(), diagnosis.tainted, bool(points.saved_step)
        situation = next_generation.Situation(planner, self.record, reports, roster, *state)
        waits = points.better_is_near(self._now)
        try:
            record = next_generation.decide(self._config, situation, count)
        except StateLostError:
            if waits:
                return
            raise
        if record is not None and not (waits and record.restore):
            sizes = reported_sizes(
                roster.grid, self.record.layout, reports.by_worker, verdict.votes
            )
            self._begin(planner, record, sizes)

    def _begin(self, planner: Planner, record: m.Record, sizes: Sizes) -> None:
        """Complete a new generation's record, log it, and reset what is kept by generation."""
        roster, diagnosis = self._roster, self._diagnosis
        progress, ending = replace(record.progress, unsaved_step=None), record.notes.ending
        begins_to_save = (
            not self.record.saves_only and progress.step > self._restore_points.saved_step
        )
        if ending and ending.exit_code and begins_to_save:
            self._log("warning", message=explain.saving_first(ending, progress.step))
        if (
            diagnosis.losses or record.restore or record.saves_only
        ):  # one under way may never be whole
            saved_step = min(self._restore_points.saved_step, progress.step)
            progress = replace(progress, saved_step=saved_step)
        record = replace(record, progress=progress, by_ucx=self._by_ucx(progress))
        if record.restore is not None:
            away = {*self._liveness.stranded(range(roster.size), self._now), *roster.cut_off()}
            record = replace(record, away=tuple(sorted({roster.hosts.get(w, w) for w in away})))
        keep = record.keep + self._proposals.take_built(record)
        record = replace(record, stop=record.saves_only or bool(record.notes.preempted), keep=keep)
        self._log_steps(self._commits.resumed_at(progress.step))
        if record.final_votes == record.progress.votes:
            self._warn_of_late_losses()
        elif not record.saves_only or record.restore or record.layout != self.record.layout:
            reason = diagnosis.reason(record, self._reports.distinct(), self._tuner.reason)
            behind = len(self._reports.behind(progress.votes) & roster.active)
            weighed = sizes, self._first.weight_bytes if self._first else ()
            self._actions.append(
                layout_line(planner.geometry, record, reason, self._commits.next, behind, *weighed)
            )
            if not (record.regroup or record.saves_only):
                self._actions += self._tuner.begin(planner, record.layout)
        recovered = record.layout.groups and record.restore is None
        record = record.noting(losses=() if recovered else diagnosis.open_losses(self.record))
        self.record, self._reports = record.noting(speeds=tuple(planner.speeds.items())), Reports()
        self._commits.next = record.progress.step
        roster.begin(record)
        diagnosis.begin()
        self._liveness.begin([*roster.members, *roster.waiting], self._now)
        self._consider_pause()

    def _by_ucx(self, progress: m.Progress) -> bool:
        """A transfer that UCX could not carry goes by collectives, and the next by UCX again."""
        if self._config.reshard.transport != "ucx" or not self.record.is_moving(progress):
            return self._config.reshard.transport == "ucx"
        if self.record.by_ucx and self._diagnosis.unexplained:
            self._log("warning", message=explain.UCX_FAILED)
            return False
        return self.record.by_ucx

    def _finish(self, count: int) -> None:
        """End the job, now that all who train have returned from `train`."""
        last = (done.last_step for done in self._roster.finished.values())
        steps = [step for step in last if step and step.generation == self.record.generation]
        reached = max((result.step + 1 for result in steps), default=0)
        self._log_steps(self._commits.decided(reached, steps))
        done = [self._roster.finished[worker] for worker in self._roster.active]
        ending = m.Ending("finished", 0, max(self._commits.next, *(one.step for one in done)))
        self._finished_at = self._finished_at or self._now
        if self._restore_points.is_sealing(ending.step):
            if self._now - self._finished_at >= self._config.recovery.patience_s / 2:
                self._end(*self._last_save.end(ending, "the disk did not answer"))
            return None
        if self.record.stop and self._commits.next < count and not any(x.over for x in done):
            return self._end_preempted(saved=self._restore_points.saved_step >= self._commits.next)
        self._warn_of_late_losses()
        if (holder := self.record.notes.holder) is not None:
            ending = replace(ending, reason=explain.holder_lost(holder), exit_code=1)
        if not self._last_save.is_due(self.record, ending.step):
            return self._end(ending.reason, ending.exit_code)
        if not any(one.altered for one in done):
            return self._save_and_end(ending)
        reason, exit_code = self._last_save.end(ending, "the script has changed the weights since")
        if ending.step < count and not ending.exit_code:  # it left the loop, and saves for itself
            self._log("warning", message=reason)
            reason, exit_code = ending.reason, 0
        self._end(reason, exit_code)

    def _fail(self, failure: m.Failed) -> None:
        step, ending = max(failure.step, self._commits.next), self.record.notes.ending
        if ending is not None:
            if not failure.saves:
                self._end(*self._last_save.end(ending, failure.reason.splitlines()[-1]))
            elif not self.record.saves_only:
                self._halt()
        elif failure.saves and self._last_save.is_due(self.record, step):
            self._save_and_end(m.Ending(failure.reason, failure.exit_code, step))
        else:
            self._end(failure.reason, failure.exit_code)

    def _save_and_end(self, ending: m.Ending) -> None:
        self.record = self._proposals.withdraw(self.record)
        self.record = self._last_save.begin(self.record, ending, self._now)
        self._roster.closing = True

    def _end_preempted(self, saved: bool) -> None:
        why, saved_step = self.record.notes.preempted, self._restore_points.saved_step
        self._end(explain.preempted(why, saved, saved_step), PREEMPTED)

    def _end(self, reason: str, exit_code: int) -> None:
        for index in () if exit_code else sorted(self._unfired):
            self._log("warning", message=f"faults.inject[{index}] never fired")
        self._actions += self._tuner.end()
        self._log("end", reason=reason, exit_code=exit_code)
        # Members that remain are let exit by themselves; supervisors kill all the others.
        members = tuple((w, done.incarnation) for w, done in self._roster.finished.items())
        self._amend(members=members, exit_code=exit_code, reason=reason)

    # Messages.

    def _receive(self, message: m.Message) -> None:
        match message:
            case m.Tick():
                self._check_deadlines()
            case m.HostBeat():
                self._roster.hosts.update(dict.fromkeys(message.workers, message.host))
                self._liveness.hear_host(message, self._now)
                if workers := self._diagnosis.hear_host(message):
                    self._log("reconnected", workers=workers)
                    self._consider_pause()
            case m.Drain():
                refusal = self._drain(message.worker, "asked for")
                self._actions.append(Answer(message.request, refusal))
            case m.Readmit():
                self._roster.restore(message.worker)
                self._log("restore", worker=message.worker)
                self._consider_pause()
                self._actions.append(Answer(message.request))
            case m.Refused() if self.record.generation < 0:
                self._end(message.reason, 2)
            case m.Refused():
                self._log("warning", message=f"a host could not join: {message.reason}")
            case m.HealthReport():
                self._log("health", **asdict(message))
                self._apply_health(message)
            case m.Power():
                self._actions += self._tuner.read_back(message)
            case m.Energy():
                self._log("energy", **asdict(message))
            case m.Remark() if message not in self._remarked:
                self._remarked.update([message] * message.once)
                self._log("warning", message=message.message)
            case m.Failed():
                self._fail(message)
            case m.Preempted() if not self.record.notes.preempted:
                self.record = self.record.noting(preempted=message.reason)
                self._preempted_at = self._now
                if self.record.generation < 0:
                    self._end_preempted(saved=True)
                self._consider_pause()
            case m.Saved() if (message.worker, message.incarnation) in self.record.evicted:
                pass  # it woke, and what it saved may be of steps that the job has undone
            case m.Saved():  # a durable part stays good if its writer dies
                went_back = self.record.notes.went_back
                self._actions += self._restore_points.saved(message, went_back, self._now)
            case m.Sealed():
                self._actions += self._restore_points.sealed(message)
            case m.Resumed():
                self._actions.append(resume_line(message))
            case m.Fired():
                self._unfired.discard(message.index)
                fields = asdict(message)
                self._log("fault", **fields.pop("fault") | fields)
            case m.Probed() if message.incarnation >= self._roster.lives.get(message.worker, 0):
                self._diagnosis.probed((message.worker, message.incarnation), message.passed)
                self._roster.probed(message)
                self._log("probe", **asdict(message))
            case m.FromWorker() if not self._roster.is_void(message):
                self._hear_worker(message)

    def _hear_worker(self, message: m.FromWorker) -> None:
        worker, roster, generation = message.worker, self._roster, self.record.generation
        if roster.lives.get(worker, message.incarnation) < message.incarnation:
            self._evict(worker, "its host was launched again", vanished=True)
        roster.lives[worker] = message.incarnation
        self._liveness.hear_worker(worker, self._now)
        match message:
            case m.Started():
                roster.out.pop(worker, None)
                self._log("worker", **asdict(message))
            case m.Identified():
                self._log("gpu", **asdict(message))
            case m.Beat():
                self._liveness.hear(message, self._now)
            case m.Lost():
                self._lose(message)
            case m.Ready():
                self._enrol(message)
            case m.GroupsBuilt():
                self._proposals.hear(self.record, message)
            case m.Report() if message.generation == generation:
                self._take_report(message)
            case m.Committed() if message.result.generation == generation:
                self._restore_points.begun([message.snapshot])
                alone = len(witnesses(self.record.layout)) == 1
                self._log_steps(self._commits.witnessed(worker, message.result, alone))
                if warning := self._overhead.hear(message):
                    self._log("warning", message=warning)
            case m.Timed() if message.generation == generation:
                self._take_times(message)
            case m.Measured():
                unknown = (Activations(0),) * message.stage
                self._take_activations((*unknown, message.activations))
            case m.Interlude() if message.generation == generation:
                self._log("interlude", time=message.time, **dict(message.spent))
            case m.Evaluated() if (message.votes, message.step) > self.record.notes.evaluated:
                self.record = self.record.noting(evaluated=(message.votes, message.step))
                metrics = dict(message.metrics)
                self._log("evaluation", step=message.step, ema=message.ema, metrics=metrics)
            case m.Finished():
                roster.finished[worker] = message
                first = self.record.final_votes is None and not roster.closing
                if first and worker in roster.active:
                    self._amend(final_votes=message.votes)
                    self.record = self.record.noting(final_yields=message.yields)
            case m.Delivered() if (
                worker in roster.members and message.votes >= self.record.delivered
            ):
                self._amend(delivered=message.votes)
                self.record = self.record.noting(holder=None if message.returned else worker)

    def _enrol(self, ready: m.Ready) -> None:
        roster, config = self._roster, self._config
        usual = self._first is not None and ready.shape == self._first.shape  # a digest is slow
        if not usual and self.record.notes.shape not in (0, _digest(ready.shape)):
            how = explain.disagreement(self._first, ready) if self._first else "Its job differs."
            self._log("warning", message=f"worker {ready.worker} cannot return. {how}")
            return self._evict(ready.worker, "it built another job")
        if self._first is None or self.planner is None:
            geometry = Geometry(ready.shape.spaces, roster.grid, ready.shape.stage_work)
            rules = config.layout.lowest_degree, config.batch.policy, ready.memory
            self._first = ready
            self.planner = Planner(
                geometry,
                ready.shape.global_batch,
                *rules,
                lenient=True,
                micro_batch=ready.shape.micro_batch,
                state_copies=config.layout.state_copies,
            )
            self._take_activations(())
        if ready.shape != self._first.shape:
            raise UsageError(explain.disagreement(self._first, ready))
        roster.locate(ready)
        if roster.active and not self._tuner.begun and roster.nvlinks.keys() >= roster.active:
            self.planner = self._tuner.tuned(self.planner)  # after a takeover
            self._actions += self._tuner.begin(self.planner, self.record.layout)
        if ready.worker not in roster.members:
            roster.waiting[ready.worker] = ready
            self._consider_pause()

    def _lose(self, loss: m.Lost) -> None:
        worker, roster = loss.worker, self._roster
        needed = worker in roster.active or (worker in roster.members and worker in self._sources())
        roster.lose(loss)
        self.record = self.record.noting(places=roster.places())
        self._reports.discard(worker)
        self._last_loss_at = self._now
        self._log("lost", **{**asdict(loss), "traceback": loss.traceback or None})
        self._diagnosis.lost(loss, needed or self.record.generation < 0)
        if needed:
            self._halt()
        elif self.record.proposal and worker in dict(self.record.proposal.members):
            self.record = self._proposals.withdraw(self.record)
            self._consider_pause()

    def _evict(self, worker: int, why: str, vanished: bool = False, silent_s: float = 0) -> None:
        life = self._roster.evict(worker)
        self._lose(m.Lost(worker, life, why, silent_s=silent_s))
        if vanished:  # which explains the failed try, and no probe will come
            self._diagnosis.probed((worker, life), passed=False)
            self._roster.out[worker], self._roster.awaits_hosts = "lost", True

    def _take_report(self, report: m.Report) -> None:
        self._reports.add(report)
        self._restore_points.reported(report)
        if report.unreadable and (archive := self.record.restore) is not None:
            self._actions += self._restore_points.unreadable(archive, report.error or "", self._now)
        # In a regrouping, a parked worker may be waiting to hand over units that nobody will take.
        regrouping = self.record.regroup and report.worker in self._roster.active
        if report.error is not None or regrouping:
            self._halt()

    def _take_times(self, timed: m.Timed) -> None:
        if self.record.state == m.RUN and self.planner and self._tuner.begun:
            actions, drains = self._tuner.observe(self.planner, self.record.layout, timed)
            self._actions += actions
            for worker, why in drains.items():
                self._drain(worker, why)
            if self._tuner.reason:
                self._consider_pause()

    def _take_activations(self, measured: tuple[Activations, ...]) -> None:
        """They count from the next layout on."""
        known = largest(self.record.notes.activations, measured)
        self.record = self.record.noting(activations=known)
        planner = self.planner
        if planner and planner.memory and (memory := planner.memory.grown(known)) != planner.memory:
            self.planner = replace(planner, memory=memory)

    def _apply_health(self, report: m.HealthReport) -> None:
        """Act on a health verdict once: it is repeated to each new controller."""
        worker, applied = report.worker, dict(self.record.notes.ailments)
        if report.verdict not in (DRAIN, EVICT) or report.time <= applied.get(worker, 0):
            return
        if report.verdict == DRAIN and self._drain(worker, report.detail):
            self._to_drain[worker] = report
            return
        self.record = self.record.noting(ailments=tuple({**applied, worker: report.time}.items()))
        if report.verdict == EVICT and worker in self._roster.lives:
            self._evict(worker, report.detail)

    def _drain(self, worker: int, why: str) -> str:
        """Take the worker out at the next pause. Returns the reason if that is refused."""
        record, roster = self.record, self._roster
        if record.generation < 0 or record.final_votes is not None or not self.planner:
            return "The job is starting or ending. Try again when it trains."
        try:
            check_drain(self.planner, roster, worker, record)
        except StateLostError as error:
            return f"Worker {worker} cannot be drained. {error}"
        roster.bar([worker], m.DRAINED)
        self._log("drain", worker=worker, reason=why)
        self._consider_pause()
        return ""

    def _check_deadlines(self) -> None:
        recovery, roster, liveness = self._config.recovery, self._roster, self._liveness
        now, grace_s = self._now, self._config.preemption.grace_s
        if self.record.notes.preempted and now >= self._preempted_at + grace_s:
            return self._end_preempted(saved=False)
        self._actions += self._restore_points.overdue(now)
        for worker in liveness.stranded(roster.lives, now):
            why = f"its host was silent for {recovery.host_s:g} s"
            self._evict(worker, why, vanished=True, silent_s=liveness.silent_s(worker, now))
        quiet_s = now - self._last_loss_at
        if self.record.generation < 0:
            if quiet_s >= recovery.start_timeout_s:
                missing = roster.unheard() or roster.absent()
                raise StateLostError(explain.never_started(missing, recovery))
            return
        if quiet_s >= recovery.start_timeout_s:  # wait for them no longer
            roster.out |= dict.fromkeys(roster.awaited(), "lost")
            roster.awaits_hosts = False
        if quiet_s >= 2 * recovery.probe_timeout_s:
            self._diagnosis.give_up_probes()
        for worker in list(self._to_drain):
            self._apply_health(self._to_drain.pop(worker))
        present = [*roster.members, *roster.waiting]
        hurried_s = max(2 * recovery.beat_s, grace_s / 2) if self.record.notes.preempted else None
        for worker, why in liveness.hung(present, roster.active, now, hurried_s).items():
            self._evict(worker, why, silent_s=liveness.silent_s(worker, now))
        idle = self.record.state == m.HALT or roster.closing or self._all_finished()
        if roster.active and not idle and (deadlock := liveness.deadlock(roster.active)):
            # In a pause they may only be waiting for a parked worker's report.
            if self.record.final_votes is not None and self.record.state == m.RUN:
                raise UsageError(LEFT_ALONE)
            self._diagnosis.deadlock = deadlock
            self._halt()

    def _sources(self) -> set[int]:
        """The workers that send units in a transfer which no step has confirmed yet."""
        unsettled = self._commits.next <= self.record.progress.step
        return {move.source for move in self.record.moves} if unsettled else set()

    def _amend(self, **fields: Any) -> None:
        self.record = m.amended(self.record, **fields)

    def _log(self, event: str, **fields: Any) -> None:
        self._actions.append(Log(event, fields))

    def _log_steps(self, results: list[m.StepResult]) -> None:
        self._actions += step_lines(results)
        if results and self.record.state != m.HALT:
            self._diagnosis.traceback = ""
            self.record = self.record.noting(losses=())

    def _warn_of_late_losses(self) -> None:
        if losses := self._diagnosis.losses:
            message = f"{explain.change_reason(losses)} after the last step"
            self._log("warning", message=f"{message}: anything it had yet to write is missing")


def _digest(shape: m.JobShape) -> int:
    return zlib.crc32(repr(shape).encode()) + 1
