"""From the live workers and the copies they hold to the next layout and the moves that reach it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from operator import attrgetter, mul, truediv

from ntp.errors import NoLayoutError
from ntp.layout.balance import balance
from ntp.layout.grid import Grid, Seat, seats_of_group
from ntp.layout.keepers import deal_state
from ntp.layout.layout import Layout, Move, Replica, StageGroup
from ntp.layout.links import Links
from ntp.layout.memory import Memory
from ntp.layout.packing import Weakness, pack
from ntp.layout.samples import ReplicaTime, deal
from ntp.layout.sources import plan_moves
from ntp.layout.units import REPLICATED, Geometry, Holding, combined, without

PARKED = Replica()
_Chain = tuple[StageGroup, ...]
_shares_of = attrgetter("shares")


@dataclass(frozen=True)
class Planner:
    """Decides who holds which units and takes how many samples, with no communication."""

    geometry: Geometry
    global_batch: int
    min_tp: int = 1
    policy: str = "keep"
    memory: Memory | None = None
    speeds: Mapping[int, float] = field(default_factory=dict)  # of the workers that are slow
    paces: Mapping[tuple[int, ...], float] = field(
        default_factory=dict
    )  # as `estimate`, by workers
    links: Links = field(default_factory=Links)
    lenient: bool = False  # activations alone rule out no healthy group, nor a stage's last one
    micro_batch: int = 1  # with 0, the pipeline's bubble is left out
    state_copies: int | None = None  # of each block's optimizer state; None for one a replica

    def layout(self, seats: Mapping[int, Seat], held: Mapping[int, Holding]) -> Layout:
        """Lay the model out on as many replicas as those seated workers can form; park the rest."""
        grid = self.geometry.grid
        members = _seated_groups(grid, seats)
        if not all(members):
            raise NoLayoutError(_no_workers([s for s, x in enumerate(members) if not x], grid))
        fitting = [self._fitting(groups, held) for groups in members]
        usable = [
            {r: group for r, group in groups.items() if len(group.workers) >= self.min_tp}
            for groups in fitting
        ]
        most = grid.replicas
        if not all(usable):  # then one replica runs, as well as it can
            usable, most = [x or groups for x, groups in zip(usable, fitting, strict=True)], 1
        chains = pack(
            [{r: self._weakness(group) for r, group in groups.items()} for groups in usable],
            [{r: self._lacks(x, held) for r, x in groups.items()} for groups in usable],
            most,
        )
        replicas: list[_Chain] = [()] * grid.replicas
        for index, origins in chains.items():
            chain = zip(usable, origins, strict=True)
            replicas[index] = tuple(
                [x[r] if r == index else replace(x[r], origin=r) for x, r in chain]
            )
        return self._dealt(self._with_state(replicas, held))

    def _with_state(self, replicas: list[_Chain], held: Mapping[int, Holding]) -> list[_Chain]:
        if self.state_copies is None:
            return replicas
        stages = zip(*filter(None, replicas), strict=True)
        chains = zip(*(self._keeping(x, self.state_copies, held) for x in stages), strict=True)
        return [chain and next(chains) for chain in replicas]

    def _keeping(
        self, groups: Sequence[StageGroup], copies: int, held: Mapping[int, Holding]
    ) -> Sequence[StageGroup]:
        """One stage's groups, with its state dealt. One that has no room for its part gets none."""
        able, copies = list(groups), min(copies, len(groups))
        while True:
            if len(groups) == copies:
                dealt = [replace(group, keeps=None) for group in groups]
            else:
                dealt = deal_state(self.geometry, able, copies, held, self.links.hosts)
            full = [group for group in dealt if not self.fits(group, held)]
            if not full or len(able) - len(full) < copies:
                break
            able = [group for group, x in zip(able, dealt, strict=True) if x not in full]
        judge = self._without_activations if self.lenient else self
        need = max((judge.peak_bytes(group, held) for group in full), default=0)
        if judge.memory and need > judge.memory.limit_bytes:
            raise NoLayoutError(judge.memory.too_small(need))
        by_workers = {group.workers: group for group in dealt}
        return [by_workers.get(group.workers, group) for group in groups]

    def parked(self) -> Layout:
        """The layout in which nobody trains."""
        return Layout((PARKED,) * self.geometry.grid.replicas, self.geometry.grid.stages)

    def dealt(self, replicas: Sequence[Replica]) -> Layout:
        """A layout of those replicas, with the global batch shared out among them."""
        return self._dealt([replica.groups for replica in replicas])

    def _dealt(self, chains: Sequence[_Chain]) -> Layout:
        paces = [self._pace(chain) if chain else None for chain in chains]
        samples = deal(self.global_batch, paces, self.policy, self.healthy_pace)
        return Layout(tuple(map(Replica, chains, samples)))

    def cost(self, replica: Replica) -> float | None:
        """Its time per sample against a healthy one's: its slowest group's, measured or not."""
        return self._pace(replica.groups).sample if replica.groups else None

    @cached_property
    def healthy_pace(self) -> ReplicaTime:
        return ReplicaTime.of(self.geometry.work, self._pass_samples)

    @cached_property
    def _pass_samples(self) -> int:
        return min(self.micro_batch, -(-self.global_batch // self.geometry.grid.replicas))

    def _pace(self, chain: _Chain) -> ReplicaTime:
        paces, work = self.paces, self.geometry.work
        usual = not (self.speeds or any(map(_shares_of, chain)))
        if usual and len(chain) == len(work):  # only groups with shares of their own are measured
            return self.healthy_pace
        costs = [(paces.get(x.workers) or self.estimate(x)) * work[x.stage] for x in chain]
        return ReplicaTime.of(costs, self._pass_samples)

    def estimate(self, group: StageGroup) -> float:
        """Its time with no boost, against that of a healthy group of its stage.

        Each block waits for the last worker to finish its share.
        """
        if group.shares is None and not self.speeds:
            return 1.0
        speeds = self._speeds(group.workers)
        if group.shares is None and min(speeds) == max(speeds):
            return 1 / speeds[0]
        by_space = zip(*self._item_counts(group), strict=True)
        if min(speeds) == max(speeds):
            longest = [max(counts) / speeds[0] for counts in by_space]
        else:
            longest = [max(map(truediv, counts, speeds)) for counts in by_space]
        return sum(map(mul, self.geometry.item_params, longest)) / self._healthy_work[group.stage]

    def throughput(self, layout: Layout) -> float:
        """Samples in the time that the slowest healthy stage takes for one."""
        times = [self._pace(r.groups).time(r.samples) for r in layout.replicas if r.groups]
        return layout.samples / max(times)

    def loads(self, group: StageGroup) -> list[int]:
        """Each worker's parameters, by TP rank."""
        geometry, params = self.geometry, self.geometry.item_params
        return [geometry.measure(group.share(geometry, w), params) for w in group.workers]

    def moves(self, layout: Layout, held: Mapping[int, Holding]) -> tuple[Move, ...]:
        """What each worker lacks, from the nearest holders. Raises if a unit has none."""
        return tuple(plan_moves(self.geometry, layout, held, self.links))

    def _speeds(self, workers: Sequence[int]) -> list[float]:
        return [self.speeds.get(worker, 1.0) for worker in workers]

    def _item_counts(self, group: StageGroup) -> list[list[int]]:
        """Of each worker's share, by space."""
        if (counts := self._counted.get(group)) is None:
            shares = [holding.weights for holding in group.holdings(self.geometry)]
            counts = self._counted[group] = list(map(self.geometry.item_counts, shares))
        return counts

    @cached_property
    def _counted(self) -> dict[StageGroup, list[list[int]]]:
        """Memory, packing, the deal and the boosts all ask about the same few groups."""
        return {}

    @cached_property
    def _healthy_work(self) -> list[int]:
        largest = (map(max, zip(*stage.items, strict=True)) for stage in self.geometry.stages)
        return [sum(map(mul, self.geometry.item_params, counts)) for counts in largest]

    def _shared_out(self, even: StageGroup, held: Mapping[int, Holding]) -> StageGroup:
        """The group with its shares, which follow speeds if that pays and fits."""
        geometry, workers, stage = self.geometry, even.workers, even.stage
        columns = even.columns or tuple(range(geometry.tp))
        has, speeds = [held.get(w, geometry.empty).weights for w in workers], self._speeds(workers)
        if len(workers) < geometry.tp:
            even = replace(even, shares=balance(geometry, columns, has, stage=stage))
        if min(speeds) == max(speeds):
            return even
        weighted = replace(even, shares=balance(geometry, columns, has, speeds, stage))
        pays = self.estimate(weighted) < self.estimate(even)
        return weighted if pays and self.fits(weighted, held) else even

    def fits(self, group: StageGroup, held: Mapping[int, Holding]) -> bool:
        if self.memory is None:
            return True
        judge = self._without_activations if self.lenient and group.shares is None else self
        return judge.peak_bytes(group, held) <= self.memory.limit_bytes

    @cached_property
    def _without_activations(self) -> "Planner":
        return replace(self, memory=self.memory and replace(self.memory, activations=()))

    def peak_bytes(self, group: StageGroup, held: Mapping[int, Holding]) -> int:
        """The memory of the fullest worker. Old copies stay until a commit, so both count."""
        if self.memory is None:
            return 0
        geometry, peak = self.geometry, 0
        if group.keeps is None and group.is_home(geometry, held):
            return self._home_bytes[group.stage]
        holdings, counts = group.holdings(geometry), self._item_counts(group)
        for worker, wanted, computed in zip(group.workers, holdings, counts, strict=True):
            has = held.get(worker, geometry.empty)
            both = combined(wanted.weights, has.weights)
            stored = computed if both == wanted.weights else geometry.item_counts(both)
            need = self._bytes(group.stage, len(group.workers), computed, stored)
            if group.keeps is not None:
                others = without(both, combined(wanted.optimizer, has.optimizer))
                need -= geometry.measure(others, self.memory.state_bytes)
            peak = max(peak, need + (self.memory.transfer_bytes if wanted != has else 0))
        return peak

    def _bytes(
        self, stage: int, degree: int, computed: Sequence[int], stored: Sequence[int]
    ) -> int:
        """For those counts of each space's items."""
        assert self.memory is not None
        need = sum(map(mul, stored, self.memory.item_bytes))
        if activations := self.memory.activations[stage : stage + 1]:
            need += activations[0].of_items(computed, degree)
        return need

    @cached_property
    def _home_bytes(self) -> list[int]:
        stages, tp = enumerate(self.geometry.stages), self.geometry.tp
        return [max(self._bytes(index, tp, x, x) for x in stage.items) for index, stage in stages]

    def _fitting(
        self, seated: Mapping[int, StageGroup], held: Mapping[int, Holding]
    ) -> dict[int, StageGroup]:
        """Those of a stage's groups that fit in memory, by origin. Raises if none does."""
        tp, slow, groups = self.geometry.tp, self.speeds.keys(), dict(seated)
        if self.state_copies is not None:  # they keep none, until the state is dealt
            groups = {r: replace(group, keeps=()) for r, group in seated.items()}
        for r, group in groups.items():
            if len(group.workers) < tp or (slow and not slow.isdisjoint(group.workers)):
                groups[r] = self._shared_out(group, held)
        if self.memory is None:
            return groups
        if fitting := {r: group for r, group in groups.items() if self.fits(group, held)}:
            return fitting
        judge = self._without_activations if self.lenient else self
        needs = {r: judge.peak_bytes(group, held) for r, group in groups.items()}
        possible = [r for r, need in needs.items() if need <= self.memory.limit_bytes]
        if not possible:
            raise NoLayoutError((judge.memory or self.memory).too_small(min(needs.values())))
        likeliest = min(
            possible, key=lambda r: (-len(groups[r].workers), self._lacks(groups[r], held))
        )
        return {likeliest: groups[likeliest]}

    def _lacks(self, group: StageGroup, held: Mapping[int, Holding]) -> bool:
        """Whether it must fetch all its state before it can train."""
        first = held.get(group.workers[0])
        if first is not None and first.weights[REPLICATED]:
            return False
        return not any(held[w].weights[REPLICATED] for w in group.workers if w in held)

    def _weakness(self, group: StageGroup) -> Weakness:
        """With no boost: one that is packed away needs none, or is chained to others that do."""
        return self.estimate(group), -len(group.workers)


def _seated_groups(grid: Grid, seats: Mapping[int, Seat]) -> list[dict[int, StageGroup]]:
    """Each stage's groups by origin, with no shares yet."""
    workers, tp, at = tuple(sorted(seats)), grid.tp, 0
    places = tuple(map(seats.__getitem__, workers))
    found: list[dict[int, StageGroup]] = [{} for _ in range(grid.stages)]
    others: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    while at < len(workers):
        index, stage, column = places[at]
        if places[at : at + tp] == seats_of_group(index, stage, tp):  # as a rule, a whole group
            found[stage][index] = _even_group(workers[at : at + tp], None, stage)
            at += tp
        else:
            others[index, stage][workers[at]] = column
            at += 1
    for (index, stage), seated in others.items():
        columns = tuple(seated.values())
        in_order = columns == tuple(range(tp))
        found[stage][index] = _even_group(tuple(seated), None if in_order else columns, stage)
    return [dict(sorted(groups.items())) for groups in found]


@lru_cache(maxsize=1 << 15)  # nearly all groups are the same from one layout to the next
def _even_group(
    workers: tuple[int, ...], columns: tuple[int, ...] | None, stage: int
) -> StageGroup:
    return StageGroup(workers, columns, stage=stage)


def _no_workers(stages: list[int], grid: Grid) -> str:
    whole = len(stages) == grid.stages
    return f"No worker is left to train{'' if whole else f' stage {stages[0]}'}."
