"""Simulates a job's steps from one outage to the next, and accounts for its time.

A loss throws away the step under way. Workers that return wait for the end of a step; under the
`restart` policy they wait for the next restart.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ntp.outages.sources import Outage, merged
from ntp.sim.spec import Change, Engine, JobSpec

CAUSES = ("startup", "recovery", "repeated", "checkpoint", "downtime")
Timeline = list[tuple[float, bool, set[int]]]  # when, whether they return, and which workers


@dataclass(frozen=True)
class Outcome:
    wall_s: float
    steps: int  # that were kept
    productive_s: float  # that they took
    healthy_s: float  # that a healthy job would take for their samples
    badput_s: dict[str, float]
    halts: int
    rates: tuple[tuple[float, float], ...]  # from when, and the throughput against a healthy job's

    @property
    def goodput(self) -> float:
        return self.productive_s / self.wall_s

    @property
    def effective_goodput(self) -> float:
        """Committed samples over what the healthy rate would have given."""
        return self.healthy_s / self.wall_s


def timeline(outages: Iterable[Outage], join_s: float) -> Timeline:
    longer = (
        Outage(o.start_s, None if o.duration_s is None else o.duration_s + join_s, o.workers)
        for o in outages
    )
    events: dict[tuple[float, bool], set[int]] = defaultdict(set)
    for outage in merged(longer):
        events[outage.start_s, False].update(outage.workers)
        events[outage.end_s, True].update(outage.workers)
    return [(*key, events[key]) for key in sorted(events)]


class Simulator:
    """Runs one policy on a list of outages, and asks `engine` for the layouts."""

    def __init__(
        self, job: JobSpec, engine: Engine, policy: str, needs: int = 1, regrows: bool = False
    ) -> None:
        """A job that restarts waits until it has `needs` whole replicas.

        If it `regrows`, it takes repaired workers back as the other policies do, for `regrow_s`.
        """
        self._job, self._costs, self._engine = job, job.costs, engine
        self._restarts, self._needs = policy == "restart", needs
        self._regrows = regrows or not self._restarts
        self._now_s = 0.0  # up to which all time is booked
        self._resume_s, self._cause = job.costs.startup_s, "startup"
        self._back: set[int] = set()  # ready, and not yet admitted
        self._kept: list[tuple[int, float, float]] = []  # steps, and each one's two times
        self._step = self._halts = 0
        self._badput_s = dict.fromkeys(CAUSES, 0.0)
        self._rates: list[tuple[float, float]] = []

    def run(self, outages: Iterable[Outage], span_s: float, steps: float) -> Outcome:
        """Until either runs out. Outages at time 0 are there before the job starts."""
        return self.follow(timeline(outages, self._costs.join_s), span_s, steps)

    def follow(self, events: Timeline, span_s: float, steps: float) -> Outcome:
        self._last_step = steps
        for time_s, returns, workers in events:
            if time_s >= span_s or self._advance(time_s):
                break
            if returns:
                self._return(workers, time_s)
            else:
                self._lose(workers, time_s)
        wall_s = self._now_s if self._advance(span_s) or span_s == math.inf else span_s
        self._badput_s["repeated"] += wall_s - self._now_s  # a step that the end cut short
        productive_s, healthy_s = (sum(k[0] * k[i] for k in self._kept) for i in (1, 2))
        kept, rates = self._step, tuple(self._rates)
        return Outcome(wall_s, kept, productive_s, healthy_s, self._badput_s, self._halts, rates)

    @property
    def _runs(self) -> bool:
        pace = self._engine.pace
        return pace.whole >= self._needs if self._restarts else pace.samples > 0

    def _advance(self, until_s: float) -> bool:
        """Takes the steps that end by then. Returns whether the last has been taken."""
        costs, engine, every = self._costs, self._engine, self._job.config.checkpoint.every
        save_s = costs.save_s / every if every else 0.0
        while self._step < self._last_step:
            if not self._runs:
                self._note(0.0)
                if until_s < math.inf:
                    self._book("downtime", until_s)
                return False
            self._book(self._cause, min(self._resume_s, until_s))
            if self._now_s < self._resume_s:
                return False
            pace, waited_for = engine.pace, bool(self._back) and self._regrows
            step_s = costs.fixed_s + (costs.step_s - costs.fixed_s) * pace.time
            healthy_s = costs.step_s * pace.samples / self._job.global_batch
            self._note(healthy_s / step_s)
            most = 1 if waited_for or engine.watching else self._last_step - self._step
            count = int(min(most, (until_s - self._now_s) / (step_s + save_s) + 1e-9))
            if count <= 0:
                return False
            self._kept.append((count, step_s, healthy_s))
            self._step += count
            self._now_s += count * (step_s + save_s)
            self._badput_s["checkpoint"] += count * save_s
            if engine.watching:
                self._pause(engine.stepped())
            if waited_for:
                self._pause(self._admit())
        return True

    def _return(self, workers: set[int], time_s: float) -> None:
        self._back |= workers
        if not self._runs:
            self._admit()
            self._stall(self._cause, time_s + self._costs.restart_s - self._costs.join_s)
        elif self._restarts and time_s <= self._resume_s:
            self._admit()

    def _lose(self, workers: set[int], time_s: float) -> None:
        ran, present, self._back = self._runs, workers - self._back, self._back - workers
        change = self._engine.lose(sorted(present))
        if not (time_s and ran and change.halted):
            return
        self._halts += 1
        self._book("repeated", time_s)
        config = self._job.config
        if self._restarts or not self._runs:
            self._admit()
            self._go_back(config.checkpoint.every)
            self._stall("recovery", time_s + self._costs.restart_s)
            return
        if change.restored:
            self._go_back(config.snapshot_every or config.checkpoint.every)
        self._stall("recovery", time_s + self._costs.stall_s)

    def _admit(self) -> Change:
        back, self._back = self._back, set()
        return self._engine.admit(sorted(back)) if back else Change()

    def _pause(self, change: Change) -> None:
        if change.paused:
            self._stall("recovery", max(self._now_s, self._resume_s) + self._costs.regrow_s)

    def _stall(self, cause: str, until_s: float) -> None:
        self._cause, self._resume_s = cause, max(self._resume_s, until_s)

    def _go_back(self, every: int) -> None:
        lost = self._step % every if every else self._step
        self._step -= lost
        while lost:
            count, step_s, healthy_s = self._kept.pop()
            self._badput_s["repeated"] += min(count, lost) * step_s
            if count > lost:
                self._kept.append((count - lost, step_s, healthy_s))
            lost -= min(count, lost)

    def _book(self, cause: str, until_s: float) -> None:
        self._badput_s[cause] += max(0.0, until_s - self._now_s)
        self._now_s = max(self._now_s, until_s)

    def _note(self, rate: float) -> None:
        if not self._rates or self._rates[-1][1] != rate:
            self._rates.append((self._now_s, rate))
