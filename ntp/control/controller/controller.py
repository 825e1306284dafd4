"""The controller: a pure state machine. Messages and the time go in; actions come out.

This is what each message means. `course` has the states, and the ways between them.

A new controller starts from the last record, in whatever state that is. Every live process then
repeats its latest messages, so each message may come twice.
"""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from ntp.config.settings import Config
from ntp.config.verdicts import DRAIN, EVICT
from ntp.control.controller import explain
from ntp.control.controller.course import Course
from ntp.control.controller.log_events import History
from ntp.control.protocol import messages as m
from ntp.control.protocol.actions import Action, Answer, Publish
from ntp.control.protocol.commits import witnesses
from ntp.control.protocol.member import LEFT_ALONE
from ntp.control.tuning.saving_overhead import SavingOverhead
from ntp.errors import StateLostError, UsageError
from ntp.layout.planner import Planner
from ntp.layout.units import Geometry


class Controller:
    def __init__(
        self,
        config: Config,
        now: float,
        checkpoints: Iterable[m.Archive] = (),
        record: m.Record | None = None,
        history: History | None = None,
    ) -> None:
        course = Course(config, now, checkpoints, record or m.Record(), history or History())
        self._config, self._course = config, course
        self._roster, self._restore_points, self._diagnosis = (
            course.roster,
            course.restore_points,
            course.diagnosis,
        )
        self._tuning, self._liveness = course.tuning, course.liveness
        self._overhead = SavingOverhead(config)
        self._troubled = now  # the start, or the latest loss
        self._preempted_at = now
        self._ailing: dict[int, m.Ailing] = {}  # to be drained as soon as they can be

    @property
    def record(self) -> m.Record:
        return self._course.record

    def handle(self, message: m.Message, now: float) -> list[Action]:
        course = self._course
        if self.record.exit_code is not None:
            return self._tuning.read_back(message) if isinstance(message, m.Power) else []
        course.now, course.actions, before = now, [], self.record
        try:
            self._receive(message)
            if self.record.exit_code is None:
                course.advance()
        except UsageError as error:
            course.end(str(error), 2)
        except StateLostError as error:
            course.end(self._diagnosis.end_reason(error), 1)
        barred, link_check = tuple(self._roster.barred.items()), self._diagnosis.link_check
        if (barred, link_check) != (self.record.barred, self.record.link_check):
            course.amend(barred=barred, link_check=link_check)
        return course.actions + ([Publish(self.record)] if self.record is not before else [])

    def status(self) -> dict[str, Any]:
        record, count = self.record, self._course.first and self._course.first.shape.count
        return {
            "step": self._course.commits.next,
            "count": count,
            "generation": record.generation,
            "degrees": record.layout.degrees,
            "leader": record.leader,
            "checkpoint": self._restore_points.saved_step,
            "workers": self._roster.states(record.layout, self._givers()),
        }

    def _givers(self) -> set[int]:
        """Those who send units, until a step has confirmed their arrival."""
        unsettled = self._course.commits.next <= self.record.progress.step
        return {move.source for move in self.record.moves} if unsettled else set()

    def _receive(self, message: m.Message) -> None:
        course = self._course
        match message:
            case m.Tick():
                self._tick()
            case m.HostBeat():
                self._hear_host(message)
            case m.Drain():
                course.actions.append(
                    Answer(message.request, self._drain(message.worker, "asked for"))
                )
            case m.Restore():
                self._restore(message.worker)
                course.actions.append(Answer(message.request))
            case m.Refused() if self.record.generation < 0:
                course.end(message.reason, 2)
            case m.Refused():
                course.log("warning", message=f"a host could not join: {message.reason}")
            case m.Ailing():
                course.log("health", **asdict(message))
                self._heed(message)
            case m.Power():
                course.actions += self._tuning.read_back(message)
            case m.Energy():
                course.log("energy", **asdict(message))
            case m.Remark():
                course.log("warning", message=message.message)
            case m.Failed():
                course.end(message.reason, message.exit_code)
            case m.Preempted():
                self._preempt(message.reason)
            case m.Saved() if (message.worker, message.incarnation) in self.record.evicted:
                pass  # it woke, and its timeline may not be the job's
            case m.Saved():  # a durable part stays good if its writer dies
                course.actions += self._restore_points.saved(message, self.record.went_back)
            case m.Sealed():
                self._restore_points.sealed(message.archive)
            case m.Fired():
                course.unfired.discard(message.index)
                fields = asdict(message)
                course.log("fault", **fields.pop("fault") | fields)
            case m.Probed() if message.incarnation >= self._roster.lives.get(message.worker, 0):
                self._diagnosis.probed((message.worker, message.incarnation), message.passed)
                self._roster.probed(message)
                course.log("probe", **asdict(message))
            case m.FromWorker() if not self._roster.is_void(message):
                self._hear_worker(message)

    def _hear_worker(self, message: m.FromWorker) -> None:
        course = self._course
        worker, roster = message.worker, self._roster
        if roster.lives.get(worker, message.incarnation) < message.incarnation:
            self._evict(worker, "its host was launched again", vanished=True)
        roster.lives[worker] = message.incarnation
        self._liveness.hear_worker(worker, course.now)
        match message:
            case m.Started():
                roster.out.pop(worker, None)
                course.log("worker", **asdict(message))
            case m.Beat():
                self._liveness.hear(message)
            case m.Lost():
                self._lose(message)
            case m.Ready():
                self._enrol(message)
            case m.Prepared() if self.record.proposal and message.proposal == self.record.proposals:
                course.prepared[worker] = message
            case m.Report() if message.generation == self.record.generation:
                self._take_report(message)
            case m.Committed() if message.result.generation == self.record.generation:
                self._restore_points.begun([message.snapshot])
                alone = len(witnesses(self.record.layout)) == 1
                course.log_steps(course.commits.witnessed(worker, message.result, alone))
                if warning := self._overhead.hear(message):
                    course.log("warning", message=warning)
            case m.Timed() if message.generation == self.record.generation:
                self._take_times(message)
            case m.Interlude() if message.generation == self.record.generation:
                course.log("interlude", time=message.time, **dict(message.spent))
            case m.Finished():
                roster.finished[worker] = message
                if worker in roster.active and self.record.final_votes is None:
                    course.amend(final_votes=message.votes)

    def _hear_host(self, beat: m.HostBeat) -> None:
        self._roster.hosts.update(
            dict.fromkeys(range(beat.host, beat.host + beat.count), beat.host)
        )
        self._liveness.hear_host(beat, self._course.now)
        if self._diagnosis.hear_host(beat):
            self._course.pause_if_useful()

    def _heed(self, ailing: m.Ailing) -> None:
        """Once: a new controller hears of it again, when the device may long be well."""
        worker, heeded = ailing.worker, dict(self.record.ailments)
        if ailing.verdict not in (DRAIN, EVICT) or ailing.time <= heeded.get(worker, 0):
            return
        if ailing.verdict == DRAIN and self._drain(worker, ailing.detail):
            self._ailing[worker] = ailing
            return
        self._course.amend(ailments=tuple({**heeded, worker: ailing.time}.items()))
        if ailing.verdict == EVICT and worker in self._roster.lives:
            self._evict(worker, ailing.detail)

    def _take_times(self, timed: m.Timed) -> None:
        course = self._course
        if self.record.state == m.RUN and course.planner and self._tuning.begun:
            actions, drains = self._tuning.observe(course.planner, self.record.layout, timed)
            course.actions += actions
            for worker, why in drains.items():
                self._drain(worker, why)
            if self._tuning.reason:
                course.pause_if_useful()

    def _evict(self, worker: int, why: str, vanished: bool = False, silent_s: float = 0) -> None:
        life = self._roster.lives[worker]
        evicted = {**dict(self.record.evicted), worker: life}
        self._course.amend(evicted=tuple(evicted.items()))
        self._lose(m.Lost(worker, life, why, silent_s=silent_s))
        if vanished:  # which explains the failed try, and no probe will come
            self._diagnosis.probed((worker, life), passed=False)
            self._roster.out[worker] = "lost"

    def _lose(self, loss: m.Lost) -> None:
        course = self._course
        worker, roster = loss.worker, self._roster
        needed = worker in roster.active or (worker in roster.members and worker in self._givers())
        roster.lose(loss)
        if (places := roster.places()) != self.record.places:
            course.amend(places=places)
        course.reports.pop(worker, None)
        self._troubled = course.now
        course.log("lost", **{**asdict(loss), "traceback": loss.traceback or None})
        self._diagnosis.lost(loss, needed or self.record.generation < 0)
        if needed:
            course.halt()
        elif self.record.proposal and worker in dict(self.record.proposal.members):
            course.withdraw_proposal()

    def _enrol(self, ready: m.Ready) -> None:
        course = self._course
        if course.first is None:
            layout, course.first = self._config.layout, ready
            course.planner = Planner(
                Geometry(ready.shape.spaces, layout.replicas, layout.tp),
                ready.shape.global_batch,
                layout.lowest_degree,
                self._config.batch.policy,
                ready.memory,
            )
        if ready.shape != course.first.shape:
            raise UsageError(explain.disagreement(course.first, ready))
        roster = self._roster
        roster.locate(ready)
        if roster.active and not self._tuning.begun and roster.nvlinks.keys() >= roster.active:
            assert course.planner is not None
            course.planner = self._tuning.tuned(course.planner)  # after a takeover
            course.actions += self._tuning.begin(course.planner, self.record.layout)
        if ready.worker not in self._roster.members:
            self._roster.waiting[ready.worker] = ready
            course.pause_if_useful()

    def _take_report(self, report: m.Report) -> None:
        self._course.reports[report.worker] = report
        self._restore_points.reported(report)
        if report.unreadable and self.record.restore is not None:
            self._course.actions += self._restore_points.unreadable(
                self.record.restore, report.error or ""
            )
        # In a regrouping, a parked worker may be waiting to hand over units that nobody will take.
        if report.error is not None or (
            self.record.regroup and report.worker in self._roster.active
        ):
            self._course.halt()

    def _drain(self, worker: int, why: str) -> str:
        """Returns why not, if it is refused."""
        course = self._course
        if self.record.generation < 0 or self.record.final_votes is not None or not course.planner:
            return "The job is starting or ending. Try again when it trains."
        try:
            course.layout_of(self._roster.available() - {worker}, self.record.layout)
        except StateLostError as error:
            return f"Worker {worker} cannot be drained. {error}"
        self._roster.barred.setdefault(worker, m.DRAINED)
        course.log("drain", worker=worker, reason=why)
        course.pause_if_useful()
        return ""

    def _restore(self, worker: int) -> None:
        self._roster.barred.pop(worker, None)
        self._course.log("restore", worker=worker)
        if worker in self._roster.absent():
            recalled = {**dict(self.record.recalled), worker: self._roster.dead[worker]}
            self._course.amend(recalled=tuple(recalled.items()))
            self._roster.out.pop(worker, None)
        self._course.pause_if_useful()

    def _preempt(self, reason: str) -> None:
        course = self._course
        if not self.record.preempted:
            course.amend(preempted=reason)
            self._preempted_at = course.now
            if self.record.generation < 0:
                course.end_preempted(saved=True)
            course.pause_if_useful()

    def _tick(self) -> None:
        recovery, roster, now = self._config.recovery, self._roster, self._course.now
        if self.record.preempted and now >= self._preempted_at + self._config.preemption.grace_s:
            return self._course.end_preempted(saved=False)
        for worker in self._liveness.stranded(roster.lives, now):
            why = f"its host was silent for {recovery.host_s:g} s"
            self._evict(worker, why, vanished=True, silent_s=self._liveness.silent_s(worker, now))
        quiet_s = now - self._troubled
        if self.record.generation < 0:
            if quiet_s >= recovery.start_timeout_s:
                raise StateLostError(explain.never_started(roster.unheard(), recovery))
            return
        if quiet_s >= recovery.start_timeout_s:  # wait for them no longer
            roster.out |= dict.fromkeys(roster.awaited(), "lost")
        if quiet_s >= 2 * recovery.probe_timeout_s:
            self._diagnosis.give_up_probes()
        for worker in list(self._ailing):
            self._heed(self._ailing.pop(worker))
        present = [*roster.members, *roster.waiting]
        for worker, why in self._liveness.hung(present, roster.active, now).items():
            self._evict(worker, why, silent_s=self._liveness.silent_s(worker, now))
        if self.record.state != m.HALT and (deadlock := self._liveness.deadlock(roster.active)):
            if self.record.final_votes is not None:
                raise UsageError(LEFT_ALONE)
            self._diagnosis.deadlock = deadlock
            self._course.halt()
