"""What the real controller does with a domain that has lost some GPUs, and how samples are dealt.

A domain holds one stage group, and no decision but the packing and the deal looks beyond it. So the
controller is asked once for each stage and number of lost GPUs, and samples are dealt to kinds of
replica. Which GPUs are lost, and in what order, changes only where KV heads are shared. The global
batch must be a multiple of the replicas.
"""

from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul

from ntp.layout.samples import deal
from ntp.layout.units import Space
from ntp.sim.ideal_workers import IdealWorkers, lowest_degree
from ntp.sim.pipeline import replica_time
from ntp.sim.spec import STOPPED, JobSpec, Throughput

Tally = Mapping[int, int]  # a stage's domains, by how many GPUs they have lost
Kinds = list[tuple[float, int]]  # a cost, and how many replicas have it

_LEVEL = 1.01  # a boosted replica's cost, below which the controller may deal as if it were healthy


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
        own_costs = ([x.boosted_cost if boosted else x.cost for x in chain] for chain, _ in chains)
        real = [list(map(mul, own, self.job.geometry.work)) for own in own_costs]
        beliefs = [list(map(max, real))]
        if boosted:
            beliefs.append([1.0 if cost < _LEVEL else cost for cost in beliefs[0]])
        counts = [count for _, count in chains]
        # Spare domains either train beside the damaged groups, or stand in for the weakest.
        choices = [counts, *[_first(shape.replicas, counts)] * extra]
        paces = (
            Throughput(*self._dealt(costs[: len(n)], real[: len(n)], n, extra), whole)
            for costs in beliefs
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

    def _dealt(
        self, costs: list[float], real: list[list[float]], counts: list[int], extra: bool
    ) -> tuple[int, float]:
        """The deal goes by `costs`, and the time by each stage's `real` one.

        Spare domains train too, but the batch does not grow nor the step shorten for them.
        """
        batch = samples = self.job.global_batch
        usual, work = batch // self.job.config.layout.replicas, self.job.geometry.work
        if self.job.config.batch.policy == "keep":
            most = deal_by_kind(batch, list(zip(costs, counts, strict=True)))
        else:
            most = [deal(usual, [cost], "shrink")[0] for cost in costs]
            samples = sum(map(mul, most, counts))
        time = max(map(replica_time, real, most)) / replica_time(work, usual)
        return min(samples, batch), max(time, 1.0) if extra else time


def _pair_of_groups(job: JobSpec, stage: int) -> JobSpec:
    """Two replicas of that stage alone, which are quick to plan. Like stages give equal jobs.

    A boost aims at the slowest stage's pace. If that is another, an empty stage stands for it.
    """
    shape, memory, work = job.config.layout, job.memory, job.geometry.work[stage]
    own = {old: new for new, old in enumerate(sorted(job.geometry.stages[stage].spaces))}
    spaces = [
        replace(x, name="", stages=(0,), follows=None if x.follows is None else own[x.follows])
        for x in map(job.spaces.__getitem__, own)
    ]
    works = (work, 1.0) if work < 1 else (work,)
    spaces += [Space("", shape.tp, 1, stages=(1,))] * (work < 1)
    if memory is not None:
        memory = replace(memory, item_bytes=(*(memory.item_bytes[index] for index in own), 0))
    spares = 2 * len(works) * (shape.spares // (shape.replicas * shape.stages))
    shape = replace(shape, replicas=2, stages=len(works), spares=spares)
    return JobSpec(replace(job.config, layout=shape), tuple(spaces), 2, job.costs, memory, works)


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


def deal_by_kind(batch: int, kinds: Kinds) -> list[int]:
    """The most that `deal` gives a replica of each kind under `keep`, without listing replicas."""
    speed = sum(count / cost for cost, count in kinds)
    most = [int(batch / speed / cost) for cost, _ in kinds]
    batch -= sum(n * count for n, (_, count) in zip(most, kinds, strict=True))
    while batch > 0:
        soonest = min(range(len(kinds)), key=lambda k: (most[k] + 1) * kinds[k][0])
        most[soonest] += 1
        batch -= kinds[soonest][1]
    return most
