"""What the real controller does with a domain that has lost some GPUs, and how samples are dealt.

No decision but the deal looks beyond a domain. So the controller is asked once for each number of
lost GPUs, and samples are dealt to kinds of replica. Which GPUs are lost, and in what order,
changes only where KV heads are shared. The global batch must be a multiple of the replicas.
"""

from dataclasses import dataclass, replace

from ntp.layout.samples import deal
from ntp.sim.ideal_workers import IdealWorkers, lowest_degree
from ntp.sim.spec import STOPPED, JobSpec, Throughput

Mix = tuple[tuple[int, int], ...]  # GPUs down in a replica's worst domain, and how many replicas
Kinds = list[tuple[float, int]]  # a cost, and how many replicas have it

_LEVEL = 1.01  # a boosted replica's cost, below which the controller may deal as if it were healthy


@dataclass(frozen=True)
class Decision:
    degree: int  # 0 if parked
    cost: float = 0.0
    boosted_cost: float = 0.0


class Decisions:
    """A cache of the controller's decisions by GPUs down, which all runs and policies share."""

    def __init__(self, job: JobSpec) -> None:
        self.job = job
        shape = job.config.layout
        self.spares = shape.spares // shape.replicas
        self.domain = shape.tp + self.spares
        self._healthy = Decision(shape.tp, 1.0, 1.0)
        self._known: dict[int, dict[int, Decision]] = {}  # by the lowest degree, and GPUs down

    def of(self, policy: str, down: int) -> Decision:
        return self._decided(lowest_degree(self.job.config, policy), down)

    def pace(self, policy: str, mix: Mix) -> Throughput:
        kinds = [(self.of(policy, down), count) for down, count in mix]
        # If all would be parked, the best one goes on at any degree that fits.
        if not kinds[0][0].degree and policy != "restart":
            kinds = [(self._decided(1, mix[0][0]), 1)]
        boosted = policy == "boost"
        running = [(d.boosted_cost if boosted else d.cost, n) for d, n in kinds if d.degree]
        if not running:
            return STOPPED
        whole = sum(count for down, count in mix if down <= self.spares)
        extra = sum(count for _, count in mix) > self.job.config.layout.replicas
        beliefs = [running]
        if boosted:
            beliefs.append([(1.0 if cost < _LEVEL else cost, count) for cost, count in running])
        paces = (Throughput(*self._dealt(believed, running, extra), whole) for believed in beliefs)
        return max(paces, key=lambda pace: pace.samples / pace.time)

    def _decided(self, min_tp: int, down: int) -> Decision:
        if down <= self.spares:
            return self._healthy
        known = self._known.setdefault(min_tp, {})
        if down not in known:
            parked = any(fewer < down and not known[fewer].degree for fewer in known)
            known[down] = Decision(0) if parked else self._ask(min_tp, down)
        return known[down]

    def _ask(self, min_tp: int, down: int) -> Decision:
        """In a job of two domains that starts without those GPUs, which spares planning moves."""
        config = self.job.config
        shape = replace(config.layout, replicas=2, spares=2 * self.spares, min_tp=min_tp)
        pair = replace(self.job, config=replace(config, layout=shape), global_batch=2)
        workers = IdealWorkers(pair, "boost", self.domain, down=range(down))
        while workers.watching:
            workers.stepped()
        for group in workers.record.layout.replicas[0].groups:
            return Decision(len(group.workers), workers.estimate(group), workers.cost(group))
        return Decision(0)

    def _dealt(self, believed: Kinds, kinds: Kinds, extra: bool) -> tuple[int, float]:
        """Spare domains train too, but the batch does not grow nor the step shorten for them."""
        batch = samples = self.job.global_batch
        usual = batch // self.job.config.layout.replicas
        if self.job.config.batch.policy == "keep":
            most = deal_by_kind(batch, believed)
        else:
            most = [deal(usual, [cost], "shrink")[0] for cost, _ in believed]
            samples = sum(n * count for n, (_, count) in zip(most, kinds, strict=True))
        time = max(n * cost for n, (cost, _) in zip(most, kinds, strict=True)) / usual
        return min(samples, batch), max(time, 1.0) if extra else time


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
