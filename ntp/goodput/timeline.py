"""A run's history for plotting, in a size that does not grow with its length."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from ntp.goodput.events import Event
from ntp.goodput.reader import finite
from ntp.goodput.stages import stage_degrees
from ntp.goodput.workers import WorkerStates

_POINTS = 1000
_MOMENTS, _MOMENT_ENTRIES = 500, 50_000


class Levels:
    """A step function of time. After `_POINTS` changes it is averaged over equal spans."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.values: list[Sequence[float]] = []

    def set(self, time: float, values: Sequence[float]) -> None:
        if self.values and self.values[-1] == values:
            return
        self.times.append(max([time, *self.times[-1:]]))
        self.values.append(values)
        if len(self.times) > _POINTS:
            self._coarsen(_POINTS // 2)

    def _coarsen(self, count: int) -> None:
        first, last = self.times[0], self.times[-1]
        span, width = (last - first) / count or 1.0, max(map(len, self.values))
        means = [[0.0] * width for _ in range(count)]
        for start, stop, values in zip(self.times, self.times[1:], self.values, strict=False):
            a, b = (start - first) / span, (stop - first) / span
            for column in range(int(a), min(count, int(b) + 1)):
                share = min(b, column + 1) - max(a, column)
                for index, value in enumerate(values):
                    means[column][index] += share * value
        self.times = [min(last, first + column * span) for column in range(count)] + [last]
        self.values = [*means, self.values[-1]]


class Timeline:
    """The steps, degrees, power and worker states over time, downsampled as they grow."""

    def __init__(self, workers: WorkerStates) -> None:
        self._workers = workers
        self.latest = 0.0
        self.stages = 1  # the most of any launch: `degrees` has that many values for each replica
        self.degrees, self.draw_w, self.boost_w = Levels(), Levels(), Levels()
        # Runs of `_stride` commits: the last's time and index; sums of tokens, losses and counts.
        self.points: list[list[float]] = []
        self._stride, self._room = 1, 0
        self._moments: deque[dict[str, Any]] = deque()
        self._entries = self._version = 0
        self._changed_at: float | None = None

    def add(self, event: Event) -> None:
        kind, time, workers = event["event"], finite(event.get("time")), self._workers
        if time is None:
            return
        if workers.version != self._version:
            self._version, self._changed_at = workers.version, time
        if kind == "step":
            self._commit(time, event)
            if self._changed_at is not None:
                self._remember(self._changed_at)
        elif kind == "layout":
            lowest = [[int(degree)] for degree in event["degrees"]]
            self._set_degrees(time, stage_degrees(event, workers.stages) or lowest)
        elif kind in ("start", "end"):
            stopped_at = self.latest or time if kind == "start" else time
            self._set_degrees(stopped_at, [[0] * workers.stages] * workers.replicas)
            for levels in (self.boost_w, self.draw_w):
                if levels.times:
                    levels.set(self.latest if kind == "start" else time, [])
        elif kind == "power":
            self.boost_w.set(time, [sum(workers.extra_w.values())])
        elif kind == "energy":
            self.draw_w.set(time, [sum(workers.draw_w.values())])
        elif kind not in ("interlude", "lost", "halt"):
            return
        self.latest = max(self.latest, time)

    def moments(self) -> list[dict[str, Any]]:
        """The workers' states at the first commit after each change, and as they are now."""
        now = [] if self._changed_at is None else [self._moment(self._changed_at)]
        return [*self._moments, *now]

    def _set_degrees(self, time: float, replicas: Sequence[Sequence[float]]) -> None:
        old, new = self.stages, max([self.stages, *map(len, replicas)])
        if new > old:
            self.stages, self.degrees.values = (
                new,
                [
                    _spread([row[at : at + old] for at in range(0, len(row), old)], new)
                    for row in self.degrees.values
                ],
            )
        self.degrees.set(time, _spread(replicas, new))

    def _commit(self, time: float, event: Event) -> None:
        if not self._room:
            if len(self.points) == _POINTS:
                pairs = zip(self.points[::2], self.points[1::2], strict=True)
                self.points = [[*b[:2], a[2] + b[2], a[3] + b[3], a[4] + b[4]] for a, b in pairs]
                self._stride *= 2
            self.points.append([0, 0, 0, 0, 0])
            self._room = self._stride
        self._room -= 1
        point = self.points[-1]
        point[0], point[1] = time, event["step"]
        point[2] += event["tokens"]
        if (loss := finite(event.get("loss"))) is not None:
            point[3] += loss / 2**40  # so that no sum overflows
            point[4] += 1 / 2**40

    def _moment(self, time: float) -> dict[str, Any]:
        workers = self._workers
        shape = {name: getattr(workers, name) for name in ("replicas", "stages", "tp", "size")}
        return {"time": time, **shape, "states": workers.unusual(), "owners": dict(workers.owners)}

    def _remember(self, time: float) -> None:
        self._changed_at, moment = None, self._moment(time)
        if self._moments and self._moments[-1] | {"time": time} == moment:
            return
        self._moments.append(moment)
        self._entries += _entries(moment)
        while len(self._moments) > (1 if self._entries > _MOMENT_ENTRIES else _MOMENTS):
            self._entries -= _entries(self._moments.popleft())


def _spread(replicas: Sequence[Sequence[float]], count: int) -> list[float]:
    """`count` degrees for each replica. One with fewer stages repeats them."""
    return [row[index * len(row) // count] for row in replicas for index in range(count)]


def _entries(moment: dict[str, Any]) -> int:
    return len(moment["states"]) + len(moment["owners"])
