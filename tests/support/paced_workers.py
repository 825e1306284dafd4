"""The real controller, with workers that are only arithmetic: their times follow their speeds."""

import copy
import functools
import random

import numpy as np
import yaml

from ntp.config.loading import resolve
from ntp.control.controller.controller import Controller
from ntp.control.protocol import messages as m
from ntp.control.protocol.actions import Boost, Log
from ntp.layout.layout import StageGroup
from ntp.layout.planner import Planner
from ntp.layout.samples import ReplicaTime
from tests.support.geometries import transformer

V100 = [100, 125, 150, 175, 200, 225, 250], [0.469, 0.599, 0.759, 0.881, 0.937, 0.977, 1]


@functools.cache
def _defaults():
    return resolve([])


def configured(settings):
    """As `resolve` for good settings, without Hydra's quarter of a second."""
    config = copy.deepcopy(_defaults())
    for setting in settings:
        key, value = setting.split("=")
        group, name = key.split(".")
        assert hasattr(getattr(config, group), name), key
        setattr(getattr(config, group), name, yaml.safe_load(value))
    return config


class PacedWorkers:
    """As a rule two replicas of degree 8 in Llama 70B's proportions, capped at 150 W.

    `work` has each stage's time as the controller is told it, and `stage_s` as it is.
    """

    def __init__(
        self, *settings, noise=0.0, curve=V100, seed=0, hosts=None, nvlinks=None, work=(1,)
    ):
        usual = "layout.replicas=2", "layout.tp=8", f"layout.stages={len(work)}", "pace.sample_s=1"
        self.config, self.stage_s = configured([*usual, *settings]), list(work)
        layout, workers = self.config.layout, range(self.config.layout.workers)
        shape = layout.replicas, layout.tp, 128, layout.stages, work
        self.planner = Planner(transformer(64, 8, 448, 128, 4, *shape), 32 * layout.replicas)
        self.noise, self.curve, self.random = noise, curve, random.Random(seed)
        self.controller, self.events, self.step = Controller(self.config, 0), [], 0
        self.speeds, self.watts = dict.fromkeys(workers, 1.0), dict.fromkeys(workers, 150)
        self.lives, self.grants = dict.fromkeys(workers, 0), True
        self._hosts, self._nvlinks = hosts or [0] * len(workers), nvlinks or [""] * len(workers)
        for worker in workers:
            self.enrol(worker)

    def logged(self, kind):
        return [fields for event, fields in self.events if event == kind]

    def enrol(self, worker):
        geometry, batch = self.planner.geometry, self.planner.global_batch
        shape = m.JobShape(geometry.spaces, 1000, 10**9, batch, tuple(geometry.work))
        place = self._hosts[worker], self._nvlinks[worker]
        self.tell(m.Ready(worker, self.lives[worker], shape, (), (), None, *place))

    def tell(self, message):
        for action in self.controller.handle(message, 0):
            if isinstance(action, Log):
                self.events.append((action.event, action.fields))
            elif isinstance(action, Boost):
                self.events.append(("boost", {**vars(action), "step": self.step}))
                self.watts |= dict.fromkeys(
                    action.workers, 150 * (action.ratio if self.grants else 1)
                )
                self.tell(m.Power(tuple((w, 150, self.watts[w]) for w in action.workers)))

    def lose(self, worker):
        self.tell(m.Lost(worker, self.lives[worker], "killed"))
        self.tell(m.Probed(worker, self.lives[worker], False))
        self.lives[worker] += 1

    def take_over(self):
        record = self.controller.record
        self.controller = Controller(self.config, 0, (), m.Record(**{**vars(record), "term": 1}))
        for worker, _ in record.members:
            self.enrol(worker)

    def run(self, steps):
        """Returns the last step's throughput, against a healthy one's."""
        for _ in range(steps):
            self._regroup()
            record = self.controller.record
            seconds = [
                ReplicaTime.of([self._time(record, group) for group in r.groups]).time(r.samples)
                for r in record.layout.replicas
                if r.samples
            ]
            self.step += 1
        return ReplicaTime.of(self.stage_s).time(32) / max(seconds)

    def _regroup(self):
        while (record := self.controller.record).state == m.RUN and record.proposal:
            for who in record.proposal.members:
                self.tell(m.GroupsBuilt(*who, record.proposal.number))
        if record.state != m.RUN:
            trained = record.layout.holdings(self.planner.geometry)
            for who in record.members:
                progress = m.Progress(self.step, self.step)
                held = trained.get(who[0], self.planner.geometry.empty)
                self.tell(m.Report(*who, record.generation, progress, held, True))

    def _time(self, record, group):
        def speed(worker):
            now, usual = np.interp([self.watts[worker], 150], *self.curve)
            return self.speeds[worker] * float(now / usual)

        speeds = {worker: speed(worker) for worker in group.workers}
        true = Planner(self.planner.geometry, 64, speeds=speeds)
        tp, stage_s = true.geometry.tp, self.stage_s[group.stage]
        loads, whole_s = true.loads(group), true.estimate(group) * stage_s
        unit = sum(true.loads(StageGroup(tuple(range(tp)), stage=group.stage))) / tp / stage_s
        own_s = [
            load / unit / s * self._jitter() for load, s in zip(loads, speeds.values(), strict=True)
        ]
        first = group.workers[0]
        times = tuple(own_s), whole_s * self._jitter()
        self.tell(m.Timed(first, self.lives[first], record.generation, *times))
        return whole_s

    def _jitter(self):
        return self.random.gauss(1, self.noise)
