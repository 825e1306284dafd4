"""What a real run's outages would have cost if it had dropped replicas, or restarted.

Neither policy trains a group that is short of a worker, so neither needs the model or the planner.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from itertools import product

from ntp.config.settings import CheckpointConfig, Config
from ntp.goodput.outages import LaunchOutages, MeasuredCosts
from ntp.outages.sources import Outage
from ntp.sim.simulator import Simulator, Timeline, timeline
from ntp.sim.spec import STOPPED, Change, Costs, JobSpec, Throughput


class WholeGroups:
    """The simulator's engine for a job that chains its whole groups into replicas.

    Any spare may take any vacant seat.
    """

    watching = False

    def __init__(self, launch: LaunchOutages) -> None:
        self._replicas, self._stages, self._tp, size = launch.shape
        self._batch, self._shrinks = max(1, launch.samples), launch.shrinks
        self._seats: dict[int, int] = {}  # of the workers that have taken another's
        self._spares = set(range(self._replicas * self._stages * self._tp, size))
        self._vacant: dict[int, None] = {}  # the seats, oldest first
        self._missing: Counter[int] = Counter()  # by group
        self._whole = [self._replicas] * self._stages
        self._pace_at = cache(self._pace_of)

    @property
    def pace(self) -> Throughput:
        return self._pace_at(min(self._whole))

    def _pace_of(self, whole: int) -> Throughput:
        replicas, batch = self._replicas, self._batch
        if not whole:
            return STOPPED
        if batch < replicas:  # the log does not count samples
            return Throughput(batch, replicas / whole, whole)
        if self._shrinks:
            return Throughput(batch * whole // replicas, 1.0, whole)
        return Throughput(batch, math.ceil(batch / whole) / math.ceil(batch / replicas), whole)

    def lose(self, workers: Collection[int]) -> Change:
        halted = False
        for worker in set(workers) - self._spares:
            seat = self._seats.get(worker, worker)
            halted |= not self._missing[seat // self._tp]
            self._vacant[seat] = None
            self._recount(seat, 1)
        self._spares.difference_update(workers)
        self._fill()
        return Change(halted)

    def admit(self, workers: Collection[int]) -> Change:
        before = min(self._whole)
        for worker in workers:
            if (seat := self._seats.get(worker, worker)) in self._vacant:
                self._seat(worker, seat)
            else:
                self._spares.add(worker)
        self._fill()
        return Change(paused=min(self._whole) != before)

    def stepped(self) -> Change:
        return Change()

    def _fill(self) -> None:
        while self._spares and self._vacant:
            self._seat(self._spares.pop(), next(iter(self._vacant)))

    def _seat(self, worker: int, seat: int) -> None:
        del self._vacant[seat]
        self._seats[worker] = seat
        self._recount(seat, -1)

    def _recount(self, seat: int, change: int) -> None:
        group = seat // self._tp
        was_whole = not self._missing[group]
        self._missing[group] += change
        self._whole[group % self._stages] += (not self._missing[group]) - was_whole


def estimate(
    launches: Sequence[LaunchOutages], measured: MeasuredCosts
) -> dict[str, dict[str, float]]:
    """For each policy, the seconds of healthy training that the outages cost it."""
    lost_s = {"drop": 0.0, "restart": 0.0}
    for launch in launches:
        outages = [
            Outage(start_s, None if end_s is None else max(0.0, end_s - start_s), (worker,))
            for worker, start_s, end_s in launch.outages
        ]
        step_s, own = launch.step_s + measured.between_s, launch.checkpoint_every
        costs = Costs(step_s, measured.restart_s, measured.stall_s, measured.regrow_s)
        costs = replace(costs, fixed_s=measured.between_s, save_s=measured.save_s or 0.0)
        unharmed = _healthy_s(launch, costs, [], "drop", own)
        events, intervals = timeline(outages, costs.join_s), {own}
        if outages:  # Young's, so that it is no straw man; a save that was never timed is free
            best_s = math.sqrt(2 * costs.save_s * launch.span_s / len(outages))
            intervals.add(max(1, round(best_s / step_s)))
        drops = (_healthy_s(launch, costs, events, "drop", every) for every in intervals)
        lost_s["drop"] += unharmed - max(drops)
        costs = replace(costs, regrow_s=costs.save_s + costs.restart_s)
        restarts = (
            _healthy_s(launch, costs, events, "restart", every, regrows)
            for every, regrows in product(intervals, (False, True))
        )
        lost_s["restart"] += unharmed - max(restarts)
    return {policy: {"lost_s": max(0.0, seconds)} for policy, seconds in lost_s.items()}


def _healthy_s(
    launch: LaunchOutages,
    costs: Costs,
    events: Timeline,
    policy: str,
    every: int,
    regrows: bool = False,
) -> float:
    config = Config(checkpoint=CheckpointConfig(every=every))
    job = JobSpec(config, (), max(1, launch.samples), costs)
    simulator = Simulator(job, WholeGroups(launch), policy, regrows=regrows)
    return simulator.follow(events, launch.span_s, math.inf).healthy_s
