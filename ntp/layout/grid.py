"""The shape of a healthy job, and the seats in it. Only here does a worker's id imply a place."""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, product
from typing import NamedTuple


class Seat(NamedTuple):
    """A place that one worker fills. The seats of one stage and column hold the same units."""

    replica: int
    stage: int
    column: int


@dataclass(frozen=True)
class Grid:
    replicas: int
    tp: int
    stages: int = 1

    @cached_property
    def seats(self) -> tuple[Seat, ...]:
        groups = product(range(self.replicas), range(self.stages))
        return tuple(chain.from_iterable(seats_of_group(*group, self.tp) for group in groups))

    def name_group(self, replica: int, stage: int) -> str:
        return f"stage {stage} of " * (self.stages > 1) + f"replica {replica}"

    def default_seat(self, worker: int) -> Seat:
        """The seat that a worker builds its model for. A layout may give it another, or none."""
        return self.seats[worker % len(self.seats)]


@cache  # a layout of 32,768 workers would take longer to make its seats than to plan
def seats_of_group(replica: int, stage: int, tp: int) -> tuple[Seat, ...]:
    return tuple(Seat(replica, stage, column) for column in range(tp))
