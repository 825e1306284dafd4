"""Each worker's speed, from its own compute time and the work that it had.

A speed changes only when nearly all of the last steps agree, by a margin, and it matters.
"""

import statistics
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from ntp.config.hardware import StragglersConfig
from ntp.control.protocol.messages import Timed
from ntp.layout.layout import StageGroup

_MATTERS = 0.1  # the part of its group's time for which a worker must keep it waiting
_RECOVERED = 0.9
_GRAIN = 0.025


class Stragglers:
    def __init__(self, settings: StragglersConfig, speeds: dict[int, float]) -> None:
        self._settings = settings
        self.speeds = speeds  # of those that are not 1
        self._seen: dict[int, deque[tuple[int, float]]] = defaultdict(self._window)
        self._alone: dict[int, dict[int, float]] = defaultdict(dict)  # at degree 1: rates, by stage

    def begin(self) -> None:
        """A new layout, in which the old times mean nothing."""
        self._seen.clear()
        self._alone.clear()

    def observe(self, group: StageGroup, loads: Sequence[float], timed: Timed) -> list[int]:
        """Returns the workers whose speed has changed."""
        if not (self._settings.steps and min(timed.own_s) > 0):
            return []
        return [
            w
            for w, sign, estimate in self._signs(group, loads, timed)
            if self._note(w, sign, estimate)
        ]

    def _signs(
        self, group: StageGroup, loads: Sequence[float], timed: Timed
    ) -> Iterator[tuple[int, int, float]]:
        workers = group.workers
        speeds = [self.speeds.get(worker, 1.0) for worker in workers]
        rates = [
            load / s / speed for load, s, speed in zip(loads, timed.own_s, speeds, strict=True)
        ]
        # A slow worker that has recovered must not make its peers look slow.
        top = max(speeds)
        usual = statistics.median_high(r for r, s in zip(rates, speeds, strict=True) if s == top)
        usual_s = statistics.median_low(timed.own_s)
        if len(workers) == 1:  # it has no peer but those of its stage in other replicas
            peers = self._alone[group.stage]
            peers |= {workers[0]: rates[0]} if top == 1 else {}
            usual = statistics.median_high(peers.values() or rates)
            usual_s = loads[0] / usual / speeds[0]
        for worker, rate, own_s, speed in zip(workers, rates, timed.own_s, speeds, strict=True):
            margin, change = self._settings.ratio, rate / usual
            slower = change < 1 / margin and own_s - usual_s >= _MATTERS * timed.whole_s
            faster = speed < _RECOVERED and change >= min(margin, _RECOVERED / speed)
            yield worker, faster - slower, speed * change

    def _note(self, worker: int, sign: int, estimate: float) -> bool:
        seen = self._seen[worker]
        seen.append((sign, estimate))
        agreed = abs(sum(sign for sign, _ in seen)) >= 0.9 * self._settings.steps
        if len(seen) < self._settings.steps or not agreed:
            return False
        speed = statistics.median(estimate for _, estimate in seen)
        seen.clear()
        self.speeds.pop(worker, None)
        if speed < _RECOVERED:
            self.speeds[worker] = max(_GRAIN, round(round(speed / _GRAIN) * _GRAIN, 3))
        return True

    def _window(self) -> deque[tuple[int, float]]:
        return deque(maxlen=self._settings.steps)
