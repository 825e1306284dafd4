"""Where the grid shows each worker, from one layout to the next.

Places are numbered as the workers first are: by replica, stage and column, and then the spares'.
Each has exactly one worker. A layout names only those that train, so the others keep their places,
swap with whoever takes them, or move with their stage's group when it joins another replica.
The work for a layout grows with what it changes, and not with the job.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from operator import is_not

from ntp.goodput.stages import MOST_WORKERS

Row = Sequence[int | None]


def worker_id(value: float) -> int:
    if not 0 <= (worker := int(value)) < MOST_WORKERS:
        raise ValueError(f"there is no worker {worker}")
    return worker


class GridPlaces:
    """A permutation of the workers, and which of them the latest layout has."""

    def __init__(self, replicas: int, stages: int, tp: int) -> None:
        self._stages, self._tp = stages, tp
        self._rows: list[Row] = [()] * replicas
        self._workers: dict[int, int] = {}  # by place, where the two may differ
        self._places: dict[int, int] = {}
        self.seated: set[int] = set()

    def worker_at(self, place: int) -> int:
        return self._workers.get(place, place)

    def place_of(self, worker: int) -> int:
        return self._places.get(worker, worker)

    def update(self, rows: Sequence[Row]) -> tuple[set[int], set[int]]:
        """Returns the workers that it seats or unseats, and the places that may have another."""
        stages, tp = self._stages, self._tp
        if len(rows) > len(self._rows):
            raise ValueError("it has more seats than the job")
        rows = [*rows, *[()] * (len(self._rows) - len(rows))]
        changed, before = [], set[int]()
        others = compress(range(len(rows)), map(is_not, rows, self._rows))  # the parser shares rows
        for replica in (other for other in others if rows[other] != self._rows[other]):
            if len(rows[replica]) > stages * tp:
                raise ValueError("it has more seats than the job")
            for stage in range(stages):
                columns = slice(stage * tp, (stage + 1) * tp)
                if rows[replica][columns] != (old := self._rows[replica][columns]):
                    changed.append(replica * stages + stage)
                    before.update(int(worker) for worker in old if worker is not None)
        seats = self._seats(rows, changed)
        self._rows, after = rows, set(seats.values())
        self.seated -= before
        self.seated |= after
        moved: set[int] = set()
        strays = [w for place, w in seats.items() if self._workers.get(place, place) != w]
        if strays and stages > 1:
            involved = {*changed, *(self.place_of(w) // tp for w in strays)}
            groups = sorted(group for group in involved if group < len(rows) * stages)
            seats = self._seats(rows, groups)  # one that has not changed may be displaced
            self._follow_groups(groups, seats, moved)
        for place, worker in seats.items() if strays else ():
            if (other := self.worker_at(place)) != worker:
                self._put({self.place_of(worker): other, place: worker}, moved)
        return before ^ after, moved

    def _seats(self, rows: Sequence[Row], groups: Sequence[int]) -> dict[int, int]:
        """The workers of those groups, by place."""
        stages, tp, seats = self._stages, self._tp, {}
        for group in groups:
            start = group % stages * tp
            for place, worker in enumerate(rows[group // stages][start : start + tp], group * tp):
                if worker is not None:
                    seats[place] = worker if worker == place else worker_id(worker)
        return seats

    def _follow_groups(self, groups: list[int], seats: dict[int, int], moved: set[int]) -> None:
        """Each group goes where most of its workers do, or else to what is left in its stage."""
        stages, tp = self._stages, self._tp
        votes = Counter(
            (self.place_of(worker) // tp, place // tp) for place, worker in seats.items()
        )
        unplaced, free, after = set(groups), set(groups), {}

        def move(old: int, new: int) -> None:
            if old in unplaced and new in free and old % stages == new % stages:
                unplaced.remove(old)
                free.remove(new)
                if old != new:
                    after.update({new * tp + x: self.worker_at(old * tp + x) for x in range(tp)})

        for old, new in (*(pair for pair, _ in votes.most_common()), *((x, x) for x in groups)):
            move(old, new)
        left = (sorted(own, key=lambda group: (group % stages, group)) for own in (unplaced, free))
        for old, new in zip(*left, strict=True):
            move(old, new)
        self._put(after, moved)

    def _put(self, workers: dict[int, int], moved: set[int]) -> None:
        self._workers.update(workers)
        self._places.update(zip(workers.values(), workers, strict=True))
        moved.update(workers)
