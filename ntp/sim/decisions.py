"""What the real controller does with a domain that has lost some GPUs, and how samples are dealt.

A domain holds one stage group, and no decision but the packing and the deal looks beyond it. So the
controller is asked once for each stage and number of lost GPUs, and samples are dealt to kinds of
replica. Which GPUs are lost, and in what order, changes only where KV heads are shared. The global
batch must be a multiple of the replicas.
"""

from bisect import bisect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul

from ntp.layout.samples import ReplicaTime, deal, least_samples
from ntp.sim.ideal_workers import IdealWorkers, lowest_degree
from ntp.sim.spec import STOPPED, JobSpec, Throughput

Tally = Mapping[int, int]  # a stage's domains, by how many GPUs they have lost

_LEVEL = 1.01  # a boosted group's cost, below which the controller may deal as if it were healthy


@dataclass(frozen=True)
class Decision:
    degree: int  # 0 if parked
    cost: float = 0.0
    boosted_cost: float = 0.0


class Decisions:
    """A cache of the controller's decisions, which all runs and policies share."""

    def __init__(self, job: JobSpec) -> None:
        self.job = job
        shape = job.config.layout
        self.spares = shape.spares // (shape.replicas * shape.stages)
        self.domain = shape.tp + self.spares
        self._healthy = Decision(shape.tp, 1.0, 1.0)
        self._healthy_pace = ReplicaTime.of(job.geometry.work)
        self._pairs = [_pair_of_groups(job, stage) for stage in range(shape.stages)]
        self._first_alike = [self._pairs.index(pair) for pair in self._pairs]
        # By the lowest degree and the stage, and then by GPUs down.
        self._known: dict[tuple[int, int], dict[int, Decision]] = {}

    def of(self, policy: str, stage: int, down: int) -> Decision:
        return self._decided(lowest_degree(self.job.config, policy), stage, down)

    def pace(self, policy: str, stages: Sequence[Tally]) -> Throughput:
        shape, boosted = self.job.config.layout, policy == "boost"
        usable = [
            [(x, count) for down, count in tally.items() if (x := self.of(policy, i, down)).degree]
            for i, tally in enumerate(stages)
        ]
        chains = list(chained(usable))
        if not chains and policy != "restart":  # one replica goes on, at any degrees that fit
            best = [[(self._decided(1, i, min(tally)), 1)] for i, tally in enumerate(stages)]
            chains = list(chained(best)) if all(x[0][0].degree for x in best) else []
        if not chains:
            return STOPPED
        whole = sum(n for chain, n in chains if all(x.degree == shape.tp for x in chain))
        extra = min(sum(tally.values()) for tally in stages) > shape.replicas
        costs = [[x.boosted_cost if boosted else x.cost for x in chain] for chain, _ in chains]
        real = list(map(self._pace_of, costs))
        beliefs = [real]
        if boosted:
            level = ([1.0 if x < _LEVEL else x for x in own] for own in costs)
            beliefs.append(list(map(self._pace_of, level)))
        counts = [count for _, count in chains]
        # Spare domains either train beside the damaged groups, or stand in for the weakest.
        choices = [counts, *[_first(shape.replicas, counts)] * extra]
        paces = (
            Throughput(*self._dealt(believed[: len(n)], real, n, extra), whole)
            for believed in beliefs
            for n in choices
        )
        return max(paces, key=lambda pace: pace.samples / pace.time)

    def _decided(self, min_tp: int, stage: int, down: int) -> Decision:
        if down <= self.spares:
            return self._healthy
        known = self._known.setdefault((min_tp, self._first_alike[stage]), {})
        if down not in known:
            parked = any(fewer < down and not known[fewer].degree for fewer in known)
            known[down] = Decision(0) if parked else self._ask(min_tp, stage, down)
        return known[down]

    def _ask(self, min_tp: int, stage: int, down: int) -> Decision:
        """The job starts without those GPUs, which spares planning moves."""
        pair = self._pairs[stage]
        config = replace(pair.config, layout=replace(pair.config.layout, min_tp=min_tp))
        workers = IdealWorkers(replace(pair, config=config), "boost", self.domain, range(down))
        while workers.watching:
            workers.stepped()
        for group in (x for x in workers.record.layout.groups if x.workers[0] < self.domain):
            return Decision(len(group.workers), workers.estimate(group), workers.cost(group))
        return Decision(0)

    def _pace_of(self, costs: list[float]) -> ReplicaTime:
        """From each stage's cost against its own healthy time."""
        return ReplicaTime.of(list(map(mul, costs, self.job.geometry.work)))

    def _dealt(
        self, believed: list[ReplicaTime], real: list[ReplicaTime], counts: list[int], extra: bool
    ) -> tuple[int, float]:
        """The deal goes by the `believed` paces, and the time by the `real` ones.

        Spare domains train too, but the batch does not grow nor the step shorten for them.
        """
        batch = samples = self.job.global_batch
        usual, healthy = batch // self.job.config.layout.replicas, self._healthy_pace
        if self.job.config.batch.policy == "keep":
            most = deal_by_kind(batch, believed, counts)
        else:
            most = deal(usual * len(believed), believed, "shrink", healthy)
            samples = sum(map(mul, most, counts))
        time = max(map(ReplicaTime.time, real, most)) / healthy.time(usual)
        return min(samples, batch), max(time, 1.0) if extra else time


def _pair_of_groups(job: JobSpec, stage: int) -> JobSpec:
    """Two replicas of that stage alone, which are quick to plan. Like stages give equal jobs."""
    shape, memory = job.config.layout, job.memory
    own = {old: new for new, old in enumerate(sorted(job.geometry.stages[stage].spaces))}
    spaces = [
        replace(x, name="", stages=(0,), follows=None if x.follows is None else own[x.follows])
        for x in map(job.spaces.__getitem__, own)
    ]
    if memory is not None:
        memory = replace(memory, item_bytes=tuple(memory.item_bytes[index] for index in own))
    spares = 2 * (shape.spares // (shape.replicas * shape.stages))
    shape = replace(shape, replicas=2, stages=1, spares=spares)
    return JobSpec(replace(job.config, layout=shape), tuple(spaces), 2, job.costs, memory)


def _first(total: int, counts: list[int]) -> list[int]:
    """Those counts, cut off where they add up to `total`."""
    starts = accumulate(counts, initial=0)
    return [min(n, total - at) for n, at in zip(counts, starts, strict=False) if at < total]


def chained(stages: Sequence[list[tuple[Decision, int]]]) -> Iterator[tuple[list[Decision], int]]:
    """The replicas that `pack` makes of those groups, by kind: each stage's strongest together."""
    ranked = [sorted(groups, key=lambda x: (x[0].cost, -x[0].degree)) for groups in stages]
    ends = [list(accumulate(count for _, count in groups)) for groups in ranked]
    start, total = 0, min(x[-1] if x else 0 for x in ends)
    for stop in sorted({end for x in ends for end in x if end <= total}):
        places = zip(ranked, ends, strict=True)
        yield [groups[bisect(x, start)][0] for groups, x in places], stop - start
        start = stop


def deal_by_kind(batch: int, paces: Sequence[ReplicaTime], counts: Sequence[int]) -> list[int]:
    """The most that `deal` gives a replica of each pace under `keep`, without listing replicas."""
    kinds: Counter[ReplicaTime] = Counter()
    for pace, count in zip(paces, counts, strict=True):
        kinds[pace] += count
    most = least_samples(batch, kinds)
    batch -= sum(most[pace] * count for pace, count in kinds.items())
    while batch > 0:
        soonest = min(kinds, key=lambda pace: pace.time(most[pace] + 1))
        most[soonest] += 1
        batch -= kinds[soonest]
    return [most[pace] for pace in paces]
