"""Many runs of every policy on the same faults, and their means with confidence intervals."""

import math
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ntp.config.gpus import GPUS
from ntp.errors import UsageError
from ntp.layout.samples import derive_seed
from ntp.layout.schedule import bubble
from ntp.outages import sources
from ntp.outages.sources import DAY_S, Outage, Trace
from ntp.sim.census import Census
from ntp.sim.cluster import Cluster
from ntp.sim.decisions import Decisions
from ntp.sim.simulator import CAUSES, Outcome, Simulator
from ntp.sim.spec import POLICIES

Source = Callable[[int, float, int], list[Outage]]  # from the workers, the span and a seed
Repairs = Sequence[tuple[float, float]]

MAX_FAULTS = 2_000_000  # over all the runs of a case
_BINS = 120


def steady(per_gpu_day: float, repairs: Repairs) -> Source:
    """The cluster has failed at this rate for so long that the job finds some GPUs down."""
    lead_s = 2 * max(seconds for _, seconds in repairs)

    def source(workers: int, span_s: float, seed: int) -> list[Outage]:
        drawn = sources.at_rate(workers, lead_s + span_s, per_gpu_day, repairs, seed=seed)
        return sources.window(drawn, lead_s, span_s)

    return source


def rate_for(down: float, repairs: Repairs) -> float:
    """The faults a GPU-day that keep this part of the GPUs down."""
    return down / (1 - down) * DAY_S / sum(share * seconds for share, seconds in repairs)


def traced(trace: Trace, node_size: int) -> Source:
    """Each run has other nodes of the trace's fleet, and another stretch of its time."""

    def source(workers: int, span_s: float, seed: int) -> list[Outage]:
        room_s = max(0.0, trace.span_s - span_s) if trace.fleet else 0.0
        start_s = random.Random(seed).uniform(0, room_s)
        return sources.window(sources.place(trace, workers, node_size, seed=seed), start_s, span_s)

    return source


class Study:
    """Simulates every policy on one cluster, once for each seed."""

    def __init__(self, cluster: Cluster, span_s: float, runs: int, seed: int = 0) -> None:
        self.cluster, self.job, self.span_s = cluster, cluster.job(), span_s
        self._seeds = [derive_seed(seed, run) for run in range(runs)]
        self._decisions = Decisions(self.job)

    def workers(self, spare_domains: int = 0) -> int:
        cluster = self.cluster
        return (cluster.replicas * cluster.stages + spare_domains) * cluster.domain

    def setup(self) -> dict[str, Any]:
        return {
            "simulated": True,
            "projection": False,  # a released key
            **asdict(self.cluster),
            "gpus": self.workers(),
            "replicas": self.cluster.replicas,
            **{name: getattr(self.job.costs, name) for name in ("step_s", "stall_s", "regrow_s")},
            "bubble": bubble(self.cluster.stages, self.cluster.local_batch),
            "power_w": GPUS[self.cluster.gpu].power_w,
            "days": self.span_s / DAY_S,
            "runs": len(self._seeds),
        }

    def run(
        self, policy: str, outages: list[Outage], spare_domains: int = 0, every: int = 0
    ) -> Outcome:
        config = self.job.config
        config = replace(config, checkpoint=replace(config.checkpoint, every=every))
        census = Census(self._decisions, policy, spare_domains)
        simulator = Simulator(replace(self.job, config=config), census, policy)
        return simulator.run(outages, self.span_s, math.inf)

    def case(self, source: Source, spare_domains: int = 0) -> dict[str, Any]:
        workers, span_s, draws = self.workers(spare_domains), self.span_s, []
        for seed in self._seeds:
            draws.append(source(workers, span_s, seed))
            if len(draws[-1]) * len(self._seeds) > MAX_FAULTS:
                raise UsageError(
                    f"{len(self._seeds)} runs of {len(draws[-1]):,} faults are more than "
                    f"{MAX_FAULTS:,}. Lower --runs, --days or --gpus."
                )
        faults = statistics.fmean(sum(o.start_s > 0 for o in drawn) for drawn in draws)
        down_s = statistics.fmean(
            sum(len(o.workers) * (min(o.end_s, span_s) - o.start_s) for o in drawn)
            for drawn in draws
        )
        policies = {}
        for policy in POLICIES:
            every = self._checkpoint_every(policy, faults)
            outcomes = [self.run(policy, drawn, spare_domains, every) for drawn in draws]
            policies[policy] = {"checkpoint_every": every, **self._summary(outcomes, workers)}
        case = {"spare_domains": spare_domains, "faults": faults, "down": down_s / span_s / workers}
        return case | {"policies": policies}

    def _checkpoint_every(self, policy: str, faults: float) -> int:
        """A job that restarts gets Young's best interval, so that it is no straw man."""
        if self.cluster.checkpoint_every is not None:
            return self.cluster.checkpoint_every
        costs, usual = self.job.costs, self.job.config.checkpoint.every
        best = math.sqrt(2 * costs.save_s * self.span_s / (faults or 1)) / costs.step_s
        return max(1 if policy == "restart" else usual, round(best))

    def _summary(self, outcomes: list[Outcome], workers: int) -> dict[str, Any]:
        cluster, span_s = self.cluster, self.span_s
        used = cluster.replicas * cluster.stages * cluster.tp / workers
        lost = {"slowdown": [o.productive_s - o.healthy_s for o in outcomes]}
        lost |= {cause: [o.badput_s[cause] for o in outcomes] for cause in CAUSES[1:]}
        effective = [o.effective_goodput for o in outcomes]
        rates = [o.healthy_s / o.productive_s for o in outcomes if o.productive_s]
        series = np.array([self._binned(outcome) for outcome in outcomes])
        return {
            "goodput": interval([o.goodput for o in outcomes]),
            "effective_goodput": interval(effective),
            "per_gpu_owned": interval([value * used for value in effective]),
            "throughput": interval(rates or [0.0]),
            "lost": {cause: statistics.fmean(values) / span_s for cause, values in lost.items()},
            "over_time": [interval(column.tolist()) for column in series.T],
        }

    def _binned(self, outcome: Outcome) -> Any:
        """The mean throughput of its layouts in each equal stretch of time."""
        starts, rates = np.array(outcome.rates or [(0.0, 0.0)]).T
        times = np.append(starts, self.span_s)
        times[0] = 0.0
        work = np.append(0.0, np.cumsum(rates * np.diff(times)))
        edges = np.linspace(0, self.span_s, _BINS + 1)
        return np.diff(np.interp(edges, times, work)) / np.diff(edges)


def interval(values: Sequence[float]) -> dict[str, float | None]:
    """The mean, with Student's 95% confidence interval if there are two values or more."""
    mean, count = statistics.fmean(values), len(values)
    if count < 2:
        return {"mean": mean, "low": None, "high": None}
    half = _student(count - 1) * float(np.std(values, ddof=1)) / math.sqrt(count)
    return {"mean": mean, "low": max(0.0, mean - half), "high": min(max(1.0, mean), mean + half)}


def _student(freedom: int) -> float:
    """The 97.5th percentile, by Fisher's expansion where that is within 0.1%."""
    if freedom <= 4:
        return (12.706, 4.303, 3.182, 2.776)[freedom - 1]
    return 1.95996 + 2.37227 / freedom + 2.82250 / freedom**2 + 2.55585 / freedom**3
