"""Tells the user, once, if saving takes over 5% of the steps, and which intervals would not."""

import math
import statistics
from collections import deque

from ntp.config.settings import Config
from ntp.control.protocol.messages import Committed

_SHARE = 0.05
_WORTH_A_WARNING_S = 1.0  # in all
_SNAPSHOT, _CHECKPOINT = "snapshot.every", "checkpoint.every"
# The first save into a buffer also allocates it, and must not decide the median.
_SAVES_NEEDED = {_SNAPSHOT: 5, _CHECKPOINT: 2}


class SavingOverhead:
    def __init__(self, config: Config) -> None:
        self._every = {_SNAPSHOT: config.snapshot_every, _CHECKPOINT: config.checkpoint.every}
        self._waits_s: dict[str, deque[float]] = {key: deque(maxlen=9) for key in self._every}
        self._steps_s: deque[float] = deque(maxlen=9)  # without their saving
        self._total_s, self._step, self._warned = 0.0, -1, False

    def hear(self, committed: Committed) -> str | None:
        result, every = committed.result, self._every[_CHECKPOINT]
        if self._warned or result.step == self._step:  # a second witness
            return None
        self._step = result.step
        self._total_s += result.checkpoint_s
        self._steps_s.append(result.productive_s + result.data_s + result.loop_s)
        snapshot = committed.snapshot is not None and committed.snapshot.step == result.step
        if every and result.step and result.step % every == 0:
            rest_s = result.checkpoint_s - snapshot * self._wait_s(_SNAPSHOT)
            self._waits_s[_CHECKPOINT].append(max(0.0, rest_s))
        elif snapshot:
            self._waits_s[_SNAPSHOT].append(result.checkpoint_s)
        else:
            return None
        warning = self._warning() if self._total_s >= _WORTH_A_WARNING_S else None
        self._warned = warning is not None
        return warning

    def _wait_s(self, key: str) -> float:
        waits_s = self._waits_s[key]
        return statistics.median_low(waits_s) if len(waits_s) >= _SAVES_NEEDED[key] else 0.0

    def _warning(self) -> str | None:
        step_s = statistics.median(self._steps_s)
        costs_s = {key: self._wait_s(key) / every for key, every in self._every.items() if every}
        cost_s, budget_s = sum(costs_s.values()), step_s * _SHARE / (1 - _SHARE)
        if cost_s <= budget_s or not budget_s:
            return None
        # A kind that is within half the budget stays as it is, and the other gets the rest.
        cheap_s = min(costs_s.values()) if len(costs_s) > 1 else 0.0
        allowed_s = budget_s - min(cheap_s, budget_s / 2)
        advice = " and ".join(
            f"{key}={math.ceil(self._wait_s(key) / allowed_s)}"
            for key in costs_s
            if costs_s[key] > allowed_s
        )
        share = cost_s / (cost_s + step_s)
        return f"saving takes {share:.1%} of the steps' time. {advice} would keep it under 5%"
