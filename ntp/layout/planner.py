"""From the live workers and the copies they hold to the next layout and the moves that reach it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import mul, truediv

from ntp.errors import NoLayoutError
from ntp.layout.balance import balance
from ntp.layout.grid import Seat
from ntp.layout.layout import Layout, Move, Replica, StageGroup
from ntp.layout.links import Links
from ntp.layout.samples import deal
from ntp.layout.sources import plan_moves
from ntp.layout.units import Geometry, Holding, Share, combined

PARKED = Replica()


@dataclass(frozen=True)
class Memory:
    """One worker's budget. Activations are not counted."""

    limit_bytes: int
    item_bytes: tuple[int, ...]  # for each space: weights, gradients and optimizer state
    transfer_bytes: int  # buffers that exist only during a reshard


@dataclass(frozen=True)
class Planner:
    """Decides who holds which units and takes how many samples, with no communication."""

    geometry: Geometry
    global_batch: int
    min_tp: int = 1
    policy: str = "keep"
    memory: Memory | None = None
    speeds: Mapping[int, float] = field(default_factory=dict)  # of the workers that are slow
    paces: Mapping[tuple[int, ...], float] = field(default_factory=dict)  # costs, by workers
    links: Links = field(default_factory=Links)

    def layout(self, seats: Mapping[int, Seat], held: Mapping[int, Holding]) -> Layout:
        """Lay the model out on those seated workers whose replica can run; park the rest."""
        grid = self.geometry.grid
        members: list[list[dict[int, int]]] = [
            [{} for _ in range(grid.stages)] for _ in range(grid.replicas)
        ]
        for worker in sorted(seats):
            index, stage, column = seats[worker]
            members[index][stage][worker] = column
        fitting: dict[int, Replica] = {}
        needs = []
        for index, stages in enumerate(members):
            if all(stages):
                groups = tuple(self._group(columns, held) for columns in stages)
                needs.append(max(self.peak_bytes(group, held) for group in groups))
                if self.memory is None or needs[-1] <= self.memory.limit_bytes:
                    fitting[index] = Replica(groups)
        if not fitting:
            raise NoLayoutError(self._why_none_runs(needs))
        running = {i: replica for i, replica in fitting.items() if replica.degree >= self.min_tp}
        if not running:
            last = max(fitting, key=lambda index: fitting[index].degree)
            running = {last: fitting[last]}
        return self.dealt([running.get(index, PARKED) for index in range(grid.replicas)])

    def dealt(self, replicas: Sequence[Replica]) -> Layout:
        """A layout of those replicas, with the global batch shared out among them."""
        samples = deal(self.global_batch, [self.cost(r) for r in replicas], self.policy)
        return Layout(tuple(Replica(r.groups, n) for r, n in zip(replicas, samples, strict=True)))

    def cost(self, replica: Replica) -> float | None:
        """Its slowest group's time per sample against a healthy one's: measured, or estimated."""
        costs = [self.paces.get(group.workers) or self.estimate(group) for group in replica.groups]
        return max(costs, default=None)

    def estimate(self, group: StageGroup) -> float:
        """The cost with no boost: each block waits for the last to finish its share."""
        if group.shares is None and not self.speeds:
            return 1.0
        speeds = self._speeds(group.workers)
        if group.shares is None and min(speeds) == max(speeds):
            return 1 / speeds[0]
        shares = [group.share(self.geometry, worker) for worker in group.workers]
        return self._work(shares, speeds) / self._healthy_work

    def throughput(self, layout: Layout) -> float:
        """Samples in the time that a healthy replica takes for one."""
        return layout.samples / max(r.samples * (self.cost(r) or 0) for r in layout.replicas)

    def loads(self, group: StageGroup) -> list[int]:
        """Each worker's parameters, by TP rank."""
        geometry, params = self.geometry, [space.item_params for space in self.geometry.spaces]
        return [geometry.measure(group.share(geometry, w), params) for w in group.workers]

    def moves(self, layout: Layout, held: Mapping[int, Holding]) -> tuple[Move, ...]:
        """What each worker lacks, from the nearest holders. Raises if a unit has none."""
        return tuple(plan_moves(self.geometry, layout, held, self.links))

    def _speeds(self, workers: Sequence[int]) -> list[float]:
        return [self.speeds.get(worker, 1.0) for worker in workers]

    def _work(self, shares: Sequence[Share], speeds: Sequence[float]) -> float:
        by_space = zip(*map(self.geometry.item_counts, shares), strict=True)
        return sum(
            space.item_params * max(map(truediv, counts, speeds))
            for space, counts in zip(self.geometry.spaces, by_space, strict=True)
        )

    @cached_property
    def _healthy_work(self) -> float:
        largest = map(max, zip(*self.geometry.home_items, strict=True))
        return sum(x.item_params * n for x, n in zip(self.geometry.spaces, largest, strict=True))

    def _group(self, seated: Mapping[int, int], held: Mapping[int, Holding]) -> StageGroup:
        """A group of workers in those columns. Shares follow speeds, if that pays and fits."""
        geometry, workers, columns = self.geometry, tuple(seated), tuple(seated.values())
        even = StageGroup(workers, None if columns == self._all_columns else columns)
        if len(workers) == geometry.tp and self.speeds.keys().isdisjoint(workers):
            return even
        has, speeds = [held.get(w, geometry.empty).weights for w in workers], self._speeds(workers)
        if len(workers) < geometry.tp:
            even = replace(even, shares=balance(geometry, columns, has))
        if min(speeds) == max(speeds):
            return even
        weighted = replace(even, shares=balance(geometry, columns, has, speeds))
        fits = self.memory is None or self.peak_bytes(weighted, held) <= self.memory.limit_bytes
        return weighted if fits and self.estimate(weighted) < self.estimate(even) else even

    @cached_property
    def _all_columns(self) -> tuple[int, ...]:
        return tuple(range(self.geometry.tp))

    def peak_bytes(self, group: StageGroup, held: Mapping[int, Holding]) -> int:
        """The memory of the fullest worker. Old copies stay until a commit, so both count."""
        if self.memory is None:
            return 0
        geometry, peak = self.geometry, 0
        if group.is_home(geometry, held):
            return max(self._home_bytes)
        for worker, wanted in zip(group.workers, group.holdings(geometry), strict=True):
            has = held.get(worker, geometry.empty)
            if wanted is has:
                need = self._home_bytes[group.column(worker)]
            else:
                units = combined(wanted.weights, has.weights)
                need = geometry.measure(units, self.memory.item_bytes)
                need += self.memory.transfer_bytes if wanted != has else 0
            peak = max(peak, need)
        return peak

    @cached_property
    def _home_bytes(self) -> list[int]:
        assert self.memory is not None
        return [sum(map(mul, items, self.memory.item_bytes)) for items in self.geometry.home_items]

    def _why_none_runs(self, needs: list[int]) -> str:
        if not needs or self.memory is None:
            return "No worker is left to train."
        return (
            f"No replica fits in memory: a worker would need {min(needs) / 2**30:.3g} GiB for "
            f"weights, gradients and optimizer state, and has {self.memory.limit_bytes / 2**30:.3g}"
            " GiB. Raise layout.tp, or layout.memory_gib if the device has more."
        )
