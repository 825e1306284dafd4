"""How much work a run did, against what its devices could have done."""

import math
from bisect import bisect
from collections import defaultdict
from dataclasses import dataclass, field
from operator import truediv
from typing import Any

from ntp.config.gpus import gpu_named
from ntp.goodput.events import Event
from ntp.goodput.ledger import Ledger
from ntp.goodput.reader import finite, number
from ntp.goodput.workers import WorkerStates

_SHORTEST_S = 1e-9
_BINS = 200  # for each factor of e in a step's time


@dataclass
class _LaunchWork:
    """The work of one launch, and a histogram of its healthy steps' times a sample."""

    shape: tuple[int, int, int, int] = (0, 1, 0, 0)  # replicas, stages, degree and all workers
    wall_s: float = 0.0
    steps: int = 0
    tokens: int = 0
    samples: float = 0
    short_s: float = 0.0  # in the steps of a layout that lacked workers
    short_samples: float = 0
    bins: dict[int, list[float]] = field(default_factory=lambda: defaultdict(lambda: [0, 0.0]))

    @property
    def seats(self) -> int:
        return math.prod(self.shape[:3])

    def sample_s(self) -> float | None:
        """The median."""
        below = 0.0
        for _, (count, seconds) in sorted(self.bins.items()):
            if (below := below + count) >= self.steps / 2:
                return seconds / count
        return None

    def rate(self) -> float | None:
        return self.tokens / self.samples / sample_s if (sample_s := self.sample_s()) else None


def excess_s(seconds: float, samples: float, healthy_step: tuple[float, int]) -> float:
    """How much longer those samples took than healthy steps would have; 0 if that is unknown."""
    step_s, step_samples = healthy_step
    return max(0.0, seconds - samples * step_s / step_samples) if step_s else 0.0


class Rates:
    """Computes token rates, effective goodput, MFU, GPU-hours and energy from the events."""

    def __init__(self, ledger: Ledger, workers: WorkerStates) -> None:
        self._ledger, self._workers = ledger, workers
        self._launches: dict[int, _LaunchWork] = defaultdict(_LaunchWork)
        self._launch = _LaunchWork()
        self._counted_s = 0.0
        self._gpus: set[str | None] = set()
        self._token_flops: float | None = None
        self._position_flops = self._tokens = self._samples = 0.0
        self._fresh = True  # a layout's first step warms up
        self.joules: float | None = None

    def add_steps(self, tokens: list[int], samples: list[float], seconds: list[float]) -> None:
        """Of one layout. Call this, or `add`, after the ledger and the worker states."""
        launch, fresh, self._fresh = self._launch, self._fresh, False
        self._samples += number(sum(samples))
        self._tokens += sum(tokens)
        if min(samples) < 1:
            samples = [max(1, count) for count in samples]
        if not self._workers.whole:
            launch.short_s += sum(seconds)
            launch.short_samples += sum(samples)
        elif self._workers.healthy and not fresh and max(seconds) > 0:
            launch.steps += len(tokens)
            launch.samples += sum(samples)
            launch.tokens += sum(tokens)
            times, at = sorted(map(truediv, seconds, samples)), 0  # samples may follow a schedule
            while at < len(times):
                index = round(math.log(max(times[at], _SHORTEST_S)) * _BINS)
                stop = bisect(times, math.exp((index + 0.5) / _BINS), at + 1)
                launch.bins[index][0] += stop - at
                launch.bins[index][1] += max(sum(times[at:stop]), _SHORTEST_S)
                at = stop

    def add(self, event: Event) -> None:
        """Any event but a step."""
        kind, workers = event["event"], self._workers
        if kind in ("start", "layout"):
            self._count_time()
            self._launch, self._fresh = self._launches[self._ledger.launches], True
            self._launch.shape = workers.replicas, workers.stages, workers.tp, workers.size
        elif kind == "end" and (excused_s := self._ledger.excused_s):
            self._launches[self._ledger.launches - 1].wall_s -= excused_s  # it had been counted
            self._counted_s -= excused_s
        elif kind == "worker":
            self._gpus.add(event.get("gpu") and str(event["gpu"]))
        elif kind == "model":
            self._token_flops = finite(event.get("token_flops"))
            self._position_flops = finite(event.get("position_flops")) or 0.0
        elif kind == "energy":
            used = [number(joules) for joules in event["joules"] if joules is not None]
            self.joules = (self.joules or 0.0) + sum(used) if used else self.joules

    def figures(self) -> dict[str, Any]:
        self._count_time()
        ledger, launches = self._ledger, self._launches.values()
        tokens, wall_s, rates = ledger.tokens, ledger.wall_s, self._rates()
        possible = sum(x.wall_s * rate for x, rate in zip(launches, rates, strict=False))
        share = tokens / possible if possible else None
        gpu_s = sum(launch.shape[3] * launch.wall_s for launch in launches)
        used = ledger.goodput if share is None else share
        return {
            "effective_goodput": share,
            "tokens_per_s": tokens / wall_s if wall_s else None,
            "healthy_tokens_per_s": rates[-1] if rates else None,
            "mfu": self._mfu(tokens, gpu_s),
            "gpu_hours": gpu_s / 3600,
            "gpu_hours_lost": gpu_s / 3600 * max(0.0, 1 - (used or 0.0)),
            "energy_j": self.joules,
        }

    def healthy_step(self, launch: int) -> tuple[float, int]:
        """Its seconds and samples in that launch, or in another of its shape; zeros if unknown."""
        own = self._launches[launch]
        for work in (own, *(() if own.steps else self._launches.values())):
            if work.shape == own.shape and (sample_s := work.sample_s()):
                return sample_s * work.samples / work.steps, round(work.samples / work.steps)
        return 0.0, 0

    def slowdown_s(self) -> float:
        """How much longer than healthy steps those took that were short of workers."""
        short = [(count, x) for count, x in self._launches.items() if x.short_s]
        return math.fsum(
            excess_s(x.short_s, x.short_samples, self.healthy_step(n)) for n, x in short
        )

    def _rates(self) -> list[float]:
        """Each launch's healthy rate. One with no healthy step borrows another's, per worker."""
        pairs = [(launch, launch.rate()) for launch in self._launches.values()]
        each = {launch.shape: rate / max(1, launch.seats) for launch, rate in pairs if rate}
        if not each:
            return []
        other = [*each.values()][-1]
        return [rate or each.get(launch.shape, other) * launch.seats for launch, rate in pairs]

    def _count_time(self) -> None:
        wall_s = self._ledger.wall_s
        if self._launches:
            self._launch.wall_s += wall_s - self._counted_s
            self._counted_s = wall_s

    def _mfu(self, tokens: int, gpu_s: float) -> float | None:
        peaks = {gpu and gpu.peak_flops for gpu in map(gpu_named, self._gpus)}
        if len(peaks) != 1 or not (peak := peaks.pop()) or not (gpu_s and self._token_flops):
            return None
        length = self._tokens / self._samples if self._samples else 0.0
        return tokens * (self._token_flops + self._position_flops * length) / (gpu_s * peak)
