"""The real controller, with ideal workers: they answer at once, and finish every transfer."""

import copy
from collections.abc import Collection, Iterable
from dataclasses import replace

from ntp.config.settings import Config
from ntp.control.controller.controller import Controller
from ntp.control.protocol import messages as m
from ntp.control.protocol.actions import Boost
from ntp.hardware.power import SimulatedPower
from ntp.layout.layout import StageGroup
from ntp.layout.planner import Planner
from ntp.layout.samples import ReplicaTime
from ntp.sim.spec import STOPPED, Change, JobSpec, Throughput

_WATCHED_STEPS = 30  # after a change: the controller has then long settled, as no time is noisy


def lowest_degree(config: Config, policy: str) -> int:
    return config.layout.tp if policy in ("restart", "drop") else config.layout.lowest_degree


def _settings(config: Config, policy: str) -> Config:
    config = copy.deepcopy(config)
    config.layout.min_tp = lowest_degree(config, policy)
    config.layout.speeds, config.faults.inject, config.stragglers.steps = [], [], 0
    config.pace.sample_s, config.recovery.rejoin_after_s = 1.0, None
    return config


class IdealWorkers:
    """A job whose domains have `domain` workers each."""

    def __init__(self, job: JobSpec, policy: str, domain: int, down: Collection[int] = ()) -> None:
        self._job, self._domain, self._boosting = job, domain, policy == "boost"
        self._config = _settings(job.config, policy)
        shape = self._config.layout
        self._planner = Planner(job.geometry, job.global_batch)
        self._usual = self._planner.healthy_pace.time(-(-job.global_batch // shape.replicas))
        self._power = SimulatedPower(self._config)
        self._lives = dict.fromkeys(range(shape.workers), 0)
        self._down = set(down)
        self._launch()

    @property
    def record(self) -> m.Record:
        return self._controller.record

    @property
    def pace(self) -> Throughput:
        if self.record.exit_code is not None:
            return STOPPED
        layout = self.record.layout
        running = (r for r in layout.replicas if r.groups)
        time = max(ReplicaTime.of(list(map(self._time, r.groups))).time(r.samples) for r in running)
        whole = layout.degrees.count(self._config.layout.tp)
        return Throughput(layout.samples, time / self._usual, whole)

    @property
    def watching(self) -> bool:
        return self._watch > 0 and bool(self._speeds) and self.record.exit_code is None

    def cost(self, group: StageGroup) -> float:
        """Its time for a sample against a healthy group's, at the power that it has now."""
        return self.estimate(group) / min(self._speeds.get(w, 1.0) for w in group.workers)

    def estimate(self, group: StageGroup) -> float:
        if group.workers not in self._estimates:
            self._estimates[group.workers] = self._planner.estimate(group)
        return self._estimates[group.workers]

    def lose(self, workers: Collection[int]) -> Change:
        self._down.update(workers)
        self._send(message for worker in workers for message in self._last_words(worker))
        return self._settle()

    def admit(self, workers: Collection[int]) -> Change:
        self._down.difference_update(workers)
        for worker in workers:
            self._lives[worker] += 1
        if self.record.exit_code is not None:
            self._launch()
            return Change()
        self._send(map(self._ready, workers))
        return self._settle()

    def stepped(self) -> Change:
        self._watch -= 1
        generation = self.record.generation
        for group in self.record.layout.groups:
            who, cost = self._who(group.workers[0]), self._time(group)
            self._send([m.Timed(*who, generation, (cost,) * len(group.workers), cost)])
        return self._settle()

    def _time(self, group: StageGroup) -> float:
        """For a sample, against the slowest healthy stage's."""
        return self.cost(group) * self._job.geometry.work[group.stage]

    def _launch(self) -> None:
        """At the start, and from a checkpoint whenever the controller has had to end the job."""
        saved = [m.Archive(m.CHECKPOINT, 0, 0)] if self._down else []
        self._controller = Controller(self._config, 0.0, saved)
        self._speeds: dict[int, float] = {}
        self._estimates: dict[tuple[int, ...], float] = {}
        self._watch = _WATCHED_STEPS
        *first, last = sorted(self._lives, key=lambda worker: worker not in self._down)
        self._send(map(self._ready, first))  # even the lost, for the sake of their domains
        self._send(message for worker in sorted(self._down) for message in self._last_words(worker))
        self._send([self._ready(last)])

    def _who(self, worker: int) -> tuple[int, int]:
        return worker, self._lives[worker]

    def _ready(self, worker: int) -> m.Ready:
        job, host = self._job, worker // self._domain * self._domain
        shape = m.JobShape(job.spaces, job.global_batch, 2**62, job.global_batch, job.work)
        return m.Ready(*self._who(worker), shape, memory=job.memory, host=host)

    def _last_words(self, worker: int) -> list[m.Message]:
        return [m.Lost(*self._who(worker), "an outage"), m.Probed(*self._who(worker), passed=False)]

    def _send(self, messages: Iterable[m.Message]) -> None:
        for message in messages:
            for action in self._controller.handle(message, 0.0):
                if isinstance(action, Boost) and self._boosting:
                    self._grant(action)

    def _grant(self, boost: Boost) -> None:
        usual_w, limit_w = self._power.usual_w, self._power.limit_w(boost.ratio)
        for worker in boost.workers:
            self._speeds.pop(worker, None)
            if limit_w > usual_w:
                self._speeds[worker] = self._power.speed(limit_w)
        self._send([m.Power(tuple((w, usual_w, limit_w) for w in boost.workers), simulated=True)])

    def _settle(self) -> Change:
        first, restored = self.record, False
        while (record := self._prepared()).state != m.RUN and record.exit_code is None:
            self._send(self._reports(record))
            assert self.record.generation > record.generation or self.record.exit_code is not None
            restored |= self.record.restore is not None
            self._estimates, self._watch = {}, _WATCHED_STEPS
        halted = not self._down.isdisjoint(first.layout.workers)
        return Change(halted, restored, not halted and self.record.generation > first.generation)

    def _prepared(self) -> m.Record:
        while self.record.state == m.RUN and (proposal := self.record.proposal) is not None:
            self._send(m.GroupsBuilt(*who, proposal.number) for who in proposal.members)
        return self.record

    def _reports(self, record: m.Record) -> Iterable[m.Report]:
        """Those who trained have taken a step in this layout, and a snapshot after it."""
        geometry, before = self._planner.geometry, record.progress
        trained, step = record.layout.holdings(geometry), before.step + 1
        snapshot = m.Archive(m.SNAPSHOT, step, 0, record.generation, step % 2)
        after = replace(before, votes=before.votes + 1, step=step, snapshot=snapshot)
        for worker, life in record.members:
            if worker not in self._down and life == self._lives[worker]:
                progress = after if worker in trained else before
                held = trained.get(worker, geometry.empty)
                yield m.Report(worker, life, record.generation, progress, held, at_boundary=True)
