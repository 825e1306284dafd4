"""From the live workers and the copies they hold to the next layout and the moves that reach it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import mul, truediv

from ntp.errors import NoLayoutError
from ntp.layout.balance import balance
from ntp.layout.layout import Layout, Move, Replica
from ntp.layout.links import Links
from ntp.layout.samples import deal
from ntp.layout.sources import plan_moves
from ntp.layout.units import Geometry, Share, combined

_PARKED = Replica((), 0)


@dataclass(frozen=True)
class Memory:
    """One worker's budget. Activations are not counted."""

    limit_bytes: int
    item_bytes: tuple[int, ...]  # for each space: weights, gradients and optimizer state
    transfer_bytes: int  # buffers that exist only during a reshard


@dataclass(frozen=True)
class Planner:
    geometry: Geometry
    global_batch: int
    min_tp: int = 1
    policy: str = "keep"
    memory: Memory | None = None
    speeds: Mapping[int, float] = field(default_factory=dict)  # of the workers that are slow
    paces: Mapping[tuple[int, ...], float] = field(default_factory=dict)  # costs, by workers
    links: Links = field(default_factory=Links)

    def layout(self, seats: Mapping[int, int], held: Mapping[int, Share]) -> Layout:
        """Lay the model out on those seated workers whose replica can run; park the rest."""
        tp = self.geometry.tp
        members: list[list[int]] = [[] for _ in range(self.geometry.replicas)]
        for worker in sorted(seats):
            members[seats[worker] // tp].append(worker)
        unusual = {seat // tp for w, seat in seats.items() if (w - seat) % tp or w in self.speeds}
        fitting: dict[int, Replica] = {}
        needs = []
        for index, group in enumerate(members):
            if group:
                replica = Replica(tuple(group), 0)
                if len(group) < tp or index in unusual:
                    replica = self._replica(replica.workers, seats, held)
                needs.append(self.peak_bytes(replica, held))
                if self.memory is None or needs[-1] <= self.memory.limit_bytes:
                    fitting[index] = replica
        if not fitting:
            raise NoLayoutError(self._why_none_runs(needs))
        running = {i: r for i, r in fitting.items() if len(r.workers) >= self.min_tp}
        if not running:
            last = max(fitting, key=lambda index: len(fitting[index].workers))
            running = {last: fitting[last]}
        replicas = [running.get(index, _PARKED) for index in range(len(members))]
        return self.dealt(replicas)

    def dealt(self, replicas: Sequence[Replica]) -> Layout:
        samples = deal(self.global_batch, [self.cost(r) for r in replicas], self.policy)
        pairs = zip(replicas, samples, strict=True)
        return Layout(tuple(Replica(r.workers, n, r.shares, r.columns) for r, n in pairs))

    def cost(self, replica: Replica) -> float | None:
        """Time per sample against a healthy replica's, as measured or else as estimated."""
        if not replica.workers:
            return None
        return self.paces.get(replica.workers) or self.estimate(replica)

    def estimate(self, replica: Replica) -> float:
        """The cost with no boost: each block waits for the last to finish its share."""
        if replica.shares is None and not self.speeds:
            return 1.0
        speeds = self._speeds(replica.workers)
        if replica.shares is None and min(speeds) == max(speeds):
            return 1 / speeds[0]
        shares = [replica.share(self.geometry, worker) for worker in replica.workers]
        return self._work(shares, speeds) / self._healthy_work

    def throughput(self, layout: Layout) -> float:
        """Samples in the time that a healthy replica takes for one."""
        return layout.samples / max(r.samples * (self.cost(r) or 0) for r in layout.replicas)

    def loads(self, replica: Replica) -> list[int]:
        """Each worker's parameters, by TP rank."""
        geometry, params = self.geometry, [space.item_params for space in self.geometry.spaces]
        return [geometry.measure(replica.share(geometry, w), params) for w in replica.workers]

    def moves(self, layout: Layout, held: Mapping[int, Share]) -> tuple[Move, ...]:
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

    def _replica(
        self, workers: tuple[int, ...], seats: Mapping[int, int], held: Mapping[int, Share]
    ) -> Replica:
        """With shares that follow the workers' speeds, if those are faster and fit in memory."""
        geometry, speeds = self.geometry, self._speeds(workers)
        columns = tuple(seats[worker] % geometry.tp for worker in workers)
        usual = all(w % geometry.tp == column for w, column in zip(workers, columns, strict=True))
        even = Replica(workers, 0, None, None if usual else columns)
        has = [held.get(worker, geometry.nothing) for worker in workers]
        if len(workers) < geometry.tp:
            even = replace(even, shares=balance(geometry, columns, has))
        if min(speeds) == max(speeds):
            return even
        weighted = replace(even, shares=balance(geometry, columns, has, speeds))
        fits = self.memory is None or self.peak_bytes(weighted, held) <= self.memory.limit_bytes
        return weighted if fits and self.estimate(weighted) < self.estimate(even) else even

    def peak_bytes(self, replica: Replica, held: Mapping[int, Share]) -> int:
        """Old copies stay until the new layout commits, so both count."""
        if self.memory is None:
            return 0
        geometry, peak = self.geometry, 0
        if replica.is_home(geometry, held):
            return max(self._home_bytes)
        for worker in replica.workers:
            share, has = replica.share(geometry, worker), held.get(worker, geometry.nothing)
            if replica.shares is None and share is has:
                need = self._home_bytes[replica.column(geometry.tp, worker)]
            else:
                need = geometry.measure(combined(share, has), self.memory.item_bytes)
                need += self.memory.transfer_bytes if share != has else 0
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
