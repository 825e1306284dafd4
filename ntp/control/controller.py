"""The controller: a pure state machine. Messages and the time go in; actions come out.

start --every worker ready or lost--> RUN
RUN   --a waiting worker could train; a drain; preemption--> PAUSE
RUN, PAUSE --a worker is lost or hung, or a collective fails--> HALT
PAUSE, HALT --every live member has reported--> RUN, in the next generation
any   --all have finished; a bug; no copy or archive of a unit is left--> ended
"""

import contextlib
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

from ntp.config.errors import StateLostError, UsageError
from ntp.config.settings import Config
from ntp.control import messages as m
from ntp.control import succession
from ntp.control.actions import Action, Answer, Log, Publish
from ntp.control.attempts import Attempts
from ntp.control.boosts import Boosts
from ntp.control.commits import Commits, witnesses
from ntp.control.explain import (
    LEFT_ALONE,
    attempts_exhausted,
    change_reason,
    disagreement,
    name_workers,
)
from ntp.control.ladder import Ladder
from ntp.control.roster import Roster
from ntp.control.vigil import Vigil
from ntp.layout.layout import Layout
from ntp.layout.planner import Planner
from ntp.layout.units import Geometry

PREEMPTED = 75  # the exit code: EX_TEMPFAIL, try again


class Controller:
    def __init__(self, config: Config, now: float, checkpoints: Iterable[m.Archive] = ()) -> None:
        self.record = m.Record()
        self._config = config
        self._now = now
        self._troubled = now  # the start, or the latest loss
        self._actions: list[Action] = []
        self._first: m.Ready | None = None
        self._planner: Planner | None = None
        self._roster = Roster(config.layout.workers)
        self._reports: dict[int, m.Report] = {}
        self._losses: list[m.Lost] = []  # that halted this generation
        self._traceback = ""  # of the latest device error, until a step commits
        self._unfired = set(range(len(config.faults.inject)))
        self._attempts = Attempts(config.recovery.max_attempts)
        self._attempt_counted = False
        self._commits = Commits()
        self._boosts = Boosts()
        self._ladder = Ladder(checkpoints, config.checkpoint.keep)
        self._vigil = Vigil(config.recovery)
        self._deadlock: str | None = None  # that halted this generation
        self._preemption: tuple[str, float] | None = None  # why, and the end of the grace period

    def handle(self, message: m.Message, now: float) -> list[Action]:
        if self.record.exit_code is not None:
            return []
        self._now, self._actions, before = now, [], self.record
        try:
            self._receive(message)
            if self.record.exit_code is None:
                self._advance()
        except UsageError as error:
            self._end(str(error), 2)
        except StateLostError as error:
            causes = change_reason(self._losses)
            parts = [f"{causes}. {error}" if causes else str(error), self._traceback]
            self._end("\n".join(filter(None, parts)), 1)
        return self._actions + ([Publish(self.record)] if self.record is not before else [])

    def status(self) -> dict[str, Any]:
        record, count = self.record, self._first and self._first.shape.count
        unsettled = self._commits.next == record.progress.step
        givers = {move.source for move in record.moves if unsettled}
        return {
            "step": self._commits.next,
            "count": count,
            "generation": record.generation,
            "degrees": record.layout.degrees,
            "leader": record.leader,
            "checkpoint": self._ladder.saved_step,
            "workers": [self._roster.state(w, givers) for w in range(self._roster.size)],
        }

    def _receive(self, message: m.Message) -> None:
        match message:
            case m.Tick():
                self._tick()
            case m.Drain():
                self._actions.append(Answer(message.request, self._drain(message.worker)))
            case m.Restore():
                self._restore(message.worker)
                self._actions.append(Answer(message.request))
            case m.Failed():
                self._end(message.reason, message.exit_code)
            case m.Preempted():
                self._preempt(message.reason)
            case m.Saved():  # a durable part stays good if its writer dies
                self._actions += self._ladder.saved(message)
            case m.Sealed():
                self._ladder.sealed(message.archive)
            case m.Started():
                self._log("worker", **asdict(message))
            case m.Fired():
                self._unfired.discard(message.fault)
                fault = asdict(self._config.faults.inject[message.fault])
                self._log("fault", **{**fault, "worker": message.worker, "step": message.step})
            case m.Probed():
                self._attempts.probed((message.worker, message.incarnation), message.passed)
                self._roster.probed(message)
                self._log("probe", **asdict(message))
            case m.FromWorker() if self._roster.is_void(message):
                pass
            case m.Beat():
                self._vigil.hear(message, self._now)
            case m.Lost():
                self._lose(message)
            case m.Ready():
                self._enrol(message)
            case m.Report() if message.generation == self.record.generation:
                self._take_report(message)
            case m.Committed() if message.result.generation == self.record.generation:
                self._ladder.begun([message.snapshot])
                alone = len(witnesses(self.record.layout)) == 1
                self._log_steps(self._commits.witnessed(message.worker, message.result, alone))
            case m.Finished():
                self._roster.finished[message.worker] = message
                if message.worker in self._roster.active and self.record.final_votes is None:
                    self.record = replace(self.record, final_votes=message.votes)

    def _lose(self, loss: m.Lost) -> None:
        worker, roster = loss.worker, self._roster
        sends = worker in roster.members and any(x.source == worker for x in self.record.moves)
        needed = sends or worker in roster.active
        roster.lose(loss)
        self._reports.pop(worker, None)
        self._troubled, self._traceback = self._now, loss.traceback or self._traceback
        self._log("lost", worker=worker, reason=loss.reason, traceback=loss.traceback or None)
        if needed or self.record.generation < 0:
            self._losses.append(loss)
        if needed:
            self._halt()

    def _enrol(self, ready: m.Ready) -> None:
        if self._first is None:
            layout, self._first = self._config.layout, ready
            self._planner = Planner(
                Geometry(ready.shape.spaces, layout.replicas, layout.tp),
                ready.shape.global_batch,
                layout.lowest_degree,
                self._config.batch.policy,
                ready.memory,
            )
        if ready.shape != self._first.shape:
            raise UsageError(disagreement(self._first, ready))
        self._roster.waiting[ready.worker] = ready
        self._pause_if_useful()

    def _take_report(self, report: m.Report) -> None:
        self._reports[report.worker] = report
        self._ladder.begun([report.progress.snapshot, report.snapshot])
        if report.unreadable and self.record.restore is not None:
            self._actions += self._ladder.unreadable(self.record.restore, report.error or "")
        if report.error is not None:
            self._halt()

    def _drain(self, worker: int) -> str:
        """Returns why not, if it is refused."""
        if self.record.generation < 0 or self.record.final_votes is not None:
            return "The job is starting or ending. Try again when it trains."
        try:
            self._layout_of(self._roster.available() - {worker})
        except StateLostError as error:
            return f"Worker {worker} cannot be drained. {error}"
        self._roster.drained.add(worker)
        self._log("drain", worker=worker)
        self._pause_if_useful()
        return ""

    def _restore(self, worker: int) -> None:
        self._roster.drained.discard(worker)
        self._log("restore", worker=worker)
        if worker in self._roster.absent():
            recalled = {**dict(self.record.recalled), worker: self._roster.dead[worker]}
            self.record = replace(self.record, recalled=tuple(recalled.items()))
            self._roster.out.pop(worker, None)
        self._pause_if_useful()

    def _preempt(self, reason: str) -> None:
        if self._preemption is None:
            self._preemption = reason, self._now + self._config.preemption.grace_s
            if self.record.generation < 0:
                self._end_preempted(saved=True)
            self._pause_if_useful()

    def _halt(self) -> None:
        if self.record.state != m.HALT:
            self.record = replace(self.record, state=m.HALT)

    def _pause_if_useful(self) -> None:
        record = self.record
        if record.generation < 0 or record.state != m.RUN or record.final_votes is not None:
            return
        if self._preemption is not None:
            self.record = record if record.stop else replace(record, state=m.PAUSE)
            return
        with contextlib.suppress(StateLostError):  # then a drained worker must stay for now
            if self._layout_of(self._roster.available()).workers != record.layout.workers:
                self.record = replace(record, state=m.PAUSE)

    def _layout_of(self, available: set[int]) -> Layout:
        """What a pause would lead to."""
        assert self._planner is not None
        if available == self._roster.active:
            return self.record.layout
        held = succession.shares_of(self._planner.geometry, self.record.layout)
        return self._planner.layout(available, held)

    def _tick(self) -> None:
        recovery, quiet_s = self._config.recovery, self._now - self._troubled
        if self._preemption is not None and self._now >= self._preemption[1]:
            return self._end_preempted(saved=False)
        if self.record.generation < 0:
            if quiet_s >= recovery.start_timeout_s:
                raise StateLostError(
                    f"{name_workers(self._roster.unheard())} did not reach job.steps in "
                    f"recovery.start_timeout_s={recovery.start_timeout_s:g}. Check that every host "
                    "was launched, or raise the setting."
                )
            return
        if self._roster.deserted and quiet_s >= recovery.start_timeout_s:  # go on with who is back
            self._roster.out |= dict.fromkeys(self._roster.absent(), "lost")
        if quiet_s >= 2 * recovery.probe_timeout_s:
            for process in self._attempts.unprobed():
                self._attempts.probed(process, False)  # its supervisor is gone: a vanished host
        for worker, why in self._vigil.hung(
            self._roster.members, self._roster.active, self._now
        ).items():
            evicted = {**dict(self.record.evicted), worker: self._roster.members[worker]}
            self.record = replace(self.record, evicted=tuple(evicted.items()))
            self._lose(m.Lost(worker, evicted[worker], why))
        if self.record.state != m.HALT and (deadlock := self._vigil.deadlock(self._roster.active)):
            if self.record.final_votes is not None:
                raise UsageError(LEFT_ALONE)
            self._deadlock = deadlock
            self._halt()

    def _advance(self) -> None:
        if self.record.generation < 0:
            heard = len(self._roster.waiting) + len(self._roster.dead) + len(self._roster.finished)
            if heard >= self._config.layout.workers and not self._roster.unheard():
                self._start()
        elif self._roster.active and self._roster.active <= self._roster.finished.keys():
            self._finish()
        elif self.record.state != m.RUN and len(self._reports) == len(self._roster.members):
            self._succeed()

    def _start(self) -> None:
        if self._roster.finished and self._roster.waiting:
            raise UsageError(
                f"{name_workers(self._roster.finished)} returned from train without reaching "
                "job.steps, which the others did. Every worker must run the same loop."
            )
        if self._roster.finished:
            self._end("finished", 0)
        elif self._planner is None or self._first is None:
            raise StateLostError("No worker reached job.steps.")
        else:
            self._begin(
                succession.first_record(self._planner, self._roster.waiting, self._ladder.best()),
                self._first,
            )

    def _succeed(self) -> None:
        assert self._planner is not None
        reports = self._reports.values()
        progress = succession.verdict(self.record, reports)
        self._log_steps(self._commits.decided(progress.step, (r.last_step for r in reports)))
        errors = [report.error for report in reports if not report.unreadable]
        if self._losses or self._deadlock or any(errors):
            if not self._attempt_counted:
                self._attempt_counted = True
                lost = ((loss.worker, loss.incarnation) for loss in self._losses)
                self._attempts.failed(self._commits.next, lost)
            if self._attempts.unprobed():
                return
            if self._attempts.exhausted:
                raise StateLostError(
                    attempts_exhausted(self._commits.next, self._config, self._deadlock)
                )
        fallback = self._ladder.best()
        returning = self._config.recovery.rejoin_after_s is not None and fallback is not None
        awaited = self._roster.absent() - self._roster.out.keys()
        if self._roster.deserted and returning and awaited:
            return  # every worker is lost, and the job goes on when they are back
        joiners = {worker: ready.incarnation for worker, ready in self._roster.waiting.items()}
        excluded = self._roster.finished.keys() | self._roster.drained
        record = succession.next_record(
            self._planner, self.record, self._reports, joiners, excluded, fallback
        )
        sizes = max(reports, key=lambda r: (r.progress.votes, sum(r.item_bytes)), default=None)
        self._begin(record, sizes)

    def _begin(self, record: m.Record, sizes: m.Ready | m.Report | None) -> None:
        assert self._planner is not None
        if self._losses or record.restore is not None:  # a checkpoint under way may never be whole
            saved_step = min(self._ladder.saved_step, record.progress.step)
            record = replace(record, progress=replace(record.progress, saved_step=saved_step))
        record = replace(record, stop=self._preemption is not None)
        if record.final_votes == record.progress.votes:
            self._warn_of_late_losses()
        else:
            self._log_layout(record, sizes)
            self._actions += self._boosts.follow(self._planner, record.layout)
        self.record = record
        self._roster.begin(record)
        self._reports, self._losses = {}, []
        self._commits.next = record.progress.step
        self._deadlock, self._attempt_counted = None, False
        self._vigil.begin(self._roster.members, self._now)
        self._pause_if_useful()

    def _log_layout(self, record: m.Record, sizes: m.Ready | m.Report | None) -> None:
        assert self._planner is not None
        items = self._planner.geometry.item_count
        moved = (items(x.space, x.units) * sizes.item_bytes[x.space] for x in record.moves if sizes)
        votes = [r.progress.votes for w, r in self._reports.items() if w in self._roster.active]
        self._log(
            "layout",
            generation=record.generation,
            degrees=record.layout.degrees,
            reason=self._reason(record),
            moved_bytes=sum(moved),
            lost_steps=max(0, self._commits.next - record.progress.step),
            restored=record.restore and record.restore.kind,
            step=record.progress.step,
            rolled_forward=sum(count < record.progress.votes for count in votes),
            samples=[replica.samples for replica in record.layout.replicas],
            leader=record.leader,
        )

    def _reason(self, record: m.Record) -> str:
        if record.generation == 0:
            return change_reason(self._losses) or "start"
        before, after = self._roster.active, set(record.layout.workers)
        returned, drained = after - before, (before - after) & self._roster.drained
        reason = change_reason(self._losses, self._reports.values(), returned, drained)
        return self._deadlock or reason or ("stopping" if record.stop else "replanned")

    def _finish(self) -> None:
        generation = self.record.generation
        steps = [done.last_step for done in self._roster.finished.values()]
        steps = [result for result in steps if result and result.generation == generation]
        done = max((result.step + 1 for result in steps if result), default=0)
        self._log_steps(self._commits.decided(done, steps))
        assert self._first is not None
        if self.record.stop and self._commits.next < self._first.shape.count:
            return self._end_preempted(saved=self._ladder.saved_step >= self._commits.next)
        self._warn_of_late_losses()
        for index in sorted(self._unfired):
            self._log("warning", message=f"faults.inject[{index}] never fired")
        self._end("finished", 0)

    def _end_preempted(self, saved: bool) -> None:
        assert self._preemption is not None
        how = "" if saved else ", and its last steps were not saved in preemption.grace_s"
        step = self._ladder.saved_step
        self._end(f"{self._preemption[0]}{how}; the same run.dir resumes at step {step}", PREEMPTED)

    def _warn_of_late_losses(self) -> None:
        if self._losses:
            message = f"{change_reason(self._losses)} after the last step"
            self._log("warning", message=f"{message}: anything it had yet to write is missing")

    def _end(self, reason: str, exit_code: int) -> None:
        self._actions += self._boosts.end()
        self._log("end", reason=reason, exit_code=exit_code)
        # Members that remain are let exit by themselves; supervisors kill all the others.
        members = tuple((w, done.incarnation) for w, done in self._roster.finished.items())
        self.record = replace(self.record, members=members, exit_code=exit_code)

    def _log_steps(self, results: list[m.StepResult]) -> None:
        for result in results:
            self._log("step", **asdict(result))
            if result.generation == self.record.generation and self.record.state != m.HALT:
                self._traceback = ""

    def _log(self, event: str, **fields: Any) -> None:
        self._actions.append(Log(event, fields))
