"""Asks for the power that keeps a damaged group level with a healthy replica, and no more.

It aims at the healthy pace of its own stage, since even a quick stage's time is part of the bubble.
The first request is a guess, as the controller does not know how speed follows power. It is then
corrected from measured times, by steps that are cautious downwards and that shrink where the curve
has proved steep; each turn makes it look longer. What it cannot make up is left to the samples.
"""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress

from ntp.config.settings import Config
from ntp.control.protocol.actions import Boost
from ntp.layout.layout import Layout, StageGroup
from ntp.layout.planner import Planner
from ntp.layout.seats import Domain

_EXPONENT, _STEEPEST = 0.63, 4.0  # of speed against power: for a guess, and the most believed
_BAND, _AIM = (0.975, 1.003), 0.99  # of a boosted group's time against the pace to keep
_LOOK, _LONGEST_LOOK = 3, 96  # steps
_HEALTHY = 15  # steps of a stage's healthy groups, whose median is its time
_SURE = 3.0  # standard errors

Workers = tuple[int, ...]


@dataclass
class _Loop:
    speed: float  # that the group needs, by the estimate
    ratio: float  # asked for, against the usual limit
    ceiling: float
    look: int = _LOOK
    direction: int = 0
    before: tuple[float, float] | None = None  # the last ratio, and the lag that it gave
    skip: int = 1  # steps that may have begun before the last request took effect
    lags: deque[float] = field(default_factory=lambda: deque(maxlen=_LONGEST_LOOK))


class Boosts:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._loops: dict[Workers, _Loop] = {}
        kept = _HEALTHY + 2 * config.stragglers.steps
        self._healthy_s = [deque[float](maxlen=kept) for _ in range(config.layout.stages)]
        self.limits_w: dict[int, tuple[float, float]] = {}  # usual and present, as read back
        self.paces: dict[Workers, float] = {}  # measured, as `Planner.paces`

    def follow(
        self, planner: Planner, layout: Layout, domains: Mapping[int, Domain]
    ) -> list[Boost]:
        """Withdrawals come first, so that the power they free is there for the requests."""
        geometry = planner.geometry
        damaged = {x: i for i, _, x in layout.placed_groups() if len(x.workers) < geometry.tp}
        ceilings = self._ceilings(layout, list(damaged), domains) if damaged else {}
        loops, requests = {}, []
        for group, index in damaged.items():
            if (speed := planner.estimate(group)) <= 1:
                continue
            loop, ceiling = self._loops.get(group.workers), ceilings[group.workers]
            if loop is None or (loop.speed, loop.ceiling) != (speed, ceiling):
                ratio = max(1.0, min(ceiling, speed ** (1 / _EXPONENT)))
                loop = _Loop(speed, ratio, ceiling)
                name = geometry.grid.name_group(index, group.stage)
                reason = f"{name} runs at degree {len(group.workers)}"
                requests.append(Boost(group.workers, speed, ratio, reason))
            loops[group.workers] = loop
        self.paces = {workers: pace for workers, pace in self.paces.items() if workers in loops}
        return self._withdraw(loops, "no longer needed") + requests

    def doubt(self, group: StageGroup) -> None:
        """It has had a straggler for some steps, whose times are no guide."""
        self.paces.pop(group.workers, None)
        healthy_s = self._healthy_s[group.stage]
        for _ in range(min(2 * self._config.stragglers.steps, len(healthy_s) - 1)):
            healthy_s.pop()

    def end(self) -> list[Boost]:
        return self._withdraw({}, "the job ended")

    def observe(
        self, planner: Planner, group: StageGroup, sample_s: float
    ) -> tuple[list[Boost], tuple[float, float] | None]:
        """Returns any correction. Unless more power is coming, also the cost and its doubt, against
        a healthy group's estimated time."""
        loop = self._loops.get(group.workers)
        if loop is None:
            if group.shares is None:
                self._healthy_s[group.stage].append(sample_s / planner.estimate(group))
            return [], None
        if not self._healthy_s[group.stage]:
            return [], None
        if (skip := loop.skip) > 0:
            loop.skip = skip - 1
            return [], None
        loop.lags.append(sample_s / self._stage_s(group.stage))
        lags = list(loop.lags)[-4 * loop.look :]
        if len(lags) < loop.look:
            return [], None
        lag, doubt = statistics.fmean(lags), _SURE * statistics.stdev(lags) / math.sqrt(len(lags))
        ratio, slope = loop.ratio, 0.0
        if loop.before is not None:
            slope = min(
                _STEEPEST, math.log(loop.before[1] / lag) / math.log(ratio / loop.before[0])
            )
        if lag - doubt > _BAND[1] and self._was_granted(group.workers, loop.ratio):
            ratio = min(loop.ceiling, ratio * (lag / _AIM) ** (1 / max(_EXPONENT, slope)))
        elif lag + doubt < _BAND[0]:
            least = 1.0 if loop.before else (1 + ratio) / 2  # nothing is known of the slope yet
            ratio = max(least, ratio * (lag / _AIM) ** (1 / max(1, slope)))
        misjudged = self._misjudged(group.stage, planner.geometry.work)
        cost = 1.0 if lag < 1.01 else max(1.0, lag * misjudged), doubt
        if abs(ratio - loop.ratio) < 1e-3:
            return [], cost
        direction = 1 if ratio > loop.ratio else -1
        loop.look = min(_LONGEST_LOOK, loop.look * (2 if direction == -loop.direction else 1))
        loop.before = loop.ratio, lag
        loop.ratio, loop.direction, loop.skip = ratio, direction, 1
        loop.lags.clear()
        reason = f"a sample takes it {lag:.3f} of a healthy replica's time"
        boost = Boost(group.workers, max(loop.speed, ratio**_EXPONENT), ratio, reason)
        return [boost], cost if direction < 0 else None

    def _stage_s(self, stage: int) -> float:
        return statistics.median(list(self._healthy_s[stage])[-_HEALTHY:])

    def _misjudged(self, stage: int, work: Sequence[float]) -> float:
        """A healthy stage's time over its estimate, both as parts of the slowest one's."""
        timed = [index for index, times_s in enumerate(self._healthy_s) if times_s]
        measured = self._stage_s(stage) / max(map(self._stage_s, timed))
        return measured * max(work[index] for index in timed) / (work[stage] or 1)

    def _limit_of(self, worker: int) -> tuple[float, float]:
        return self.limits_w.get(worker, (1.0, 1.0))

    def _was_granted(self, workers: Workers, ratio: float) -> bool:
        """The slowest sets the pace, so more for the others would be wasted."""
        return all(now >= 0.99 * ratio * usual for usual, now in map(self._limit_of, workers))

    def _ceilings(
        self, layout: Layout, damaged: list[StageGroup], domains: Mapping[int, Domain]
    ) -> dict[Workers, float]:
        """A domain's boosted workers share what its budget has beyond those who train."""
        power = self._config.power
        typical_w = statistics.fmean(usual for usual, _ in self.limits_w.values() or [(1, 1)])
        boosted = {worker for group in damaged for worker in group.workers}
        free: dict[Domain | None, float] = defaultdict(float)
        asking: dict[Domain | None, float] = defaultdict(float)
        touched = set(map(domains.get, boosted))
        workers = range(self._config.layout.workers)
        for worker in compress(workers, map(touched.__contains__, map(domains.get, workers))):
            usual_w, domain = self.limits_w.get(worker, (typical_w,))[0], domains.get(worker)
            free[domain] += usual_w * (power.budget_ratio - (worker in layout.seats))
            asking[domain] += usual_w * (worker in boosted)
        most = {domain: 1 + free[domain] / watts for domain, watts in asking.items() if watts}
        return {
            r.workers: round(min(power.max_ratio, *(most[domains.get(w)] for w in r.workers)), 6)
            for r in damaged
        }

    def _withdraw(self, wanted: dict[Workers, _Loop], reason: str) -> list[Boost]:
        kept = {worker for workers in wanted for worker in workers}
        idle = tuple(worker for workers in self._loops for worker in workers if worker not in kept)
        self._loops = wanted
        return [Boost(idle, 1.0, 1.0, reason)] if idle else []
