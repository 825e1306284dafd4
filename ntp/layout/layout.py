"""Layouts and moves: the planner's immutable results.

Layout -> a Replica for each copy of the model -> a StageGroup for each stage -> workers
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ntp.layout.grid import Seat, seats_of_group
from ntp.layout.ranges import Ranges
from ntp.layout.units import PARTS, WEIGHTS, Geometry, Holding, Share, Span


@dataclass(frozen=True)
class StageGroup:
    """The tensor-parallel group that computes one stage of one replica. Tuples are by TP rank."""

    workers: tuple[int, ...]
    columns: tuple[int, ...] | None = None  # None while each is in the column of its rank
    shares: tuple[Share, ...] | None = None  # None while each holds its column's home share
    stage: int = 0
    origin: int | None = None  # the replica whose seats it fills, if it is chained into another
    keeps: tuple[int, ...] | None = None  # the blocks whose optimizer state it has; None for all

    def column(self, worker: int) -> int:
        rank = self.workers.index(worker)
        return rank if self.columns is None else self.columns[rank]

    def share(self, geometry: Geometry, worker: int) -> Share:
        """The units that the worker computes with."""
        if self.shares is None:
            return geometry.stages[self.stage].home[self.column(worker)]
        return self.shares[self.workers.index(worker)]

    def holdings(self, geometry: Geometry) -> tuple[Holding, ...]:
        """What each worker is to hold: the weights of its share, and the state that it keeps."""
        if self.keeps is not None:
            holding = geometry.stages[self.stage].holding
            return tuple(holding(self.share(geometry, w), self.keeps) for w in self.workers)
        if self.shares is not None:
            return tuple(map(Holding.of, self.shares))
        home = geometry.stages[self.stage].holdings
        return home if self.columns is None else tuple(home[column] for column in self.columns)

    def is_home(self, geometry: Geometry, held: Mapping[int, Holding]) -> bool:
        """Whether it is healthy, and each worker holds just its share. At scale nearly all are."""
        usual = self.shares is None and self.columns is None
        return usual and tuple(map(held.get, self.workers)) == self.holdings(geometry)


@dataclass(frozen=True)
class Replica:
    """One data-parallel copy of the model, and how many of a step's samples it takes."""

    groups: tuple[StageGroup, ...] = ()  # by stage; none if the replica is parked
    samples: int = 0

    @property
    def degree(self) -> int:
        return min((len(group.workers) for group in self.groups), default=0)

    @property
    def workers(self) -> tuple[int, ...]:
        return tuple(worker for group in self.groups for worker in group.workers)


@dataclass(frozen=True)
class Layout:
    """Which workers compute which units, and how many samples each replica takes."""

    replicas: tuple[Replica, ...] = ()
    parked_stages: int = 0  # how many stages there are, if all replicas are parked

    @cached_property
    def degrees(self) -> tuple[int, ...]:
        return tuple(replica.degree for replica in self.replicas)

    @cached_property
    def stage_degrees(self) -> tuple[tuple[int, ...], ...]:
        parked = (0,) * max([self.parked_stages, *(len(r.groups) for r in self.replicas)])
        return tuple(tuple(len(g.workers) for g in r.groups) or parked for r in self.replicas)

    @cached_property
    def samples(self) -> int:
        return sum(replica.samples for replica in self.replicas)

    @cached_property
    def groups(self) -> tuple[StageGroup, ...]:
        return tuple(group for replica in self.replicas for group in replica.groups)

    @cached_property
    def seats(self) -> dict[int, Seat]:
        """The seat of each worker that trains, in the order of replica, stage and TP rank."""
        workers: list[int] = []
        places: list[Seat] = []
        for index, stage, group in self.placed_groups():
            workers += group.workers
            if group.columns is None:
                places += seats_of_group(index, stage, len(group.workers))
            else:
                places += (Seat(index, stage, column) for column in group.columns)
        return dict(zip(workers, places, strict=True))

    @cached_property
    def places(self) -> dict[int, Seat]:
        """The same, as they were before any group was chained into another replica."""
        moved = {w: g.origin for g in self.groups if g.origin is not None for w in g.workers}
        if not moved:
            return self.seats
        return self.seats | {w: self.seats[w]._replace(replica=r) for w, r in moved.items()}

    @property
    def workers(self) -> tuple[int, ...]:
        return tuple(self.seats)

    def placed_groups(self) -> Iterator[tuple[int, int, StageGroup]]:
        """(replica, stage, group) for each group."""
        for index, replica in enumerate(self.replicas):
            for stage, group in enumerate(replica.groups):
                yield index, stage, group

    def group_of(self, worker: int) -> StageGroup:
        seat = self.seats[worker]
        return self.replicas[seat.replica].groups[seat.stage]

    def copies(self, span: Span) -> list[StageGroup]:
        """The groups of those stages, in the order of replica and stage."""
        return [r.groups[stage] for r in self.replicas if r.groups for stage in span]

    def keepers(self, stage: int) -> dict[int, tuple[int, ...]]:
        """For each block that not all keep: the places of its keepers among `copies((stage,))`."""
        found: dict[int, tuple[int, ...]] = {}
        for index, group in enumerate(self.copies((stage,))):
            for block in group.keeps or ():
                found[block] = (*found.get(block, ()), index)
        return found

    def columns(self, span: Span, tp: int) -> list[tuple[int, ...]]:
        """The workers in each column of those stages."""
        columns: list[list[int]] = [[] for _ in range(tp)]
        for worker, seat in self.seats.items():
            if seat.stage in span:
                columns[seat.column].append(worker)
        return [tuple(column) for column in columns]

    def holding(self, geometry: Geometry, worker: int) -> Holding:
        group = self.group_of(worker)
        return group.holdings(geometry)[group.workers.index(worker)]

    def holdings(self, geometry: Geometry) -> dict[int, Holding]:
        found: dict[int, Holding] = {}
        for group in self.groups:
            found.update(zip(group.workers, group.holdings(geometry), strict=True))
        return found


@dataclass(frozen=True)
class Move:
    """Units that go from one worker to another: their state in a reshard, or their gradients."""

    source: int
    target: int
    space: int
    units: Ranges
    parts: tuple[str, ...] = PARTS  # of their state

    def size(
        self, geometry: Geometry, item_bytes: Sequence[int], weight_bytes: Sequence[int]
    ) -> int:
        """In bytes, given each space's for one item: of all parts, and of the weights alone."""
        each = item_bytes[self.space]
        if self.parts != PARTS:
            weights = weight_bytes[self.space]
            each = weights if WEIGHTS in self.parts else each - weights
        return geometry.item_count(self.space, self.units) * each
