"""Each worker's state, seat and power, as the events tell them."""

from collections import Counter
from collections.abc import Callable

from ntp.goodput import words
from ntp.goodput.events import Event
from ntp.goodput.reader import number
from ntp.goodput.stages import MOST_WORKERS, follow_groups, stage_count

STATES = HEALTHY, BOOSTED, SLOW, JOINING, IDLE, DRAINED, LOST = (
    *("healthy", "boosted", "slow", "joining", "idle", "drained", "lost"),
)


class WorkerStates:
    """Tracks whether each worker is healthy, boosted, slow, joining, idle, drained or lost."""

    def __init__(self) -> None:
        self.version = 0  # grows with each event that may have changed a state
        self._begin(0, 1, 0, 0)
        self._handlers: dict[str, Callable[[Event], None]] = {
            **{"start": self._start, "layout": self._layout, "power": self._power},
            **{"straggler": self._straggler, "restore": self._restore, "drain": self._drain},
            "worker": lambda event: self._put([event["worker"]], JOINING),
            "lost": lambda event: self._put([event["worker"]], LOST),
            "partition": lambda event: self._bar(event["workers"]),
            "corruption": lambda event: self._bar(event.get("culprits", ())),
        }

    def add(self, event: Event) -> None:
        if handler := self._handlers.get(event["event"]):
            handler(event)
            self.version += 1
            self.healthy = self._whole and not self.speeds.keys() & self._training
        elif event["event"] == "energy":
            pairs = zip(event["workers"], event["power_w"], strict=True)
            self.draw_w.update((int(w), number(watts)) for w, watts in pairs if watts is not None)

    def state(self, worker: int) -> str:
        if worker in self._training:
            return SLOW if worker in self.speeds else BOOSTED if worker in self.extra_w else HEALTHY
        return self._barred.get(worker) or self._others.get(worker, JOINING)

    def unusual(self) -> dict[int, str]:
        """The workers that are not simply healthy."""
        workers = self._absent | self._others.keys() | self.speeds.keys() | self.extra_w.keys()
        return {worker: self.state(worker) for worker in sorted(workers)}

    def counts(self) -> dict[str, int]:
        found = Counter(self.unusual().values())
        found[HEALTHY] = max(0, self.size - found.total())
        return {state: found[state] for state in STATES}

    def _begin(self, replicas: int, stages: int, tp: int, spares: int) -> None:
        size = replicas * stages * tp + spares
        if min(replicas, tp, spares) < 0 or max(size, replicas * stages) > MOST_WORKERS:
            shape = words.shape(replicas, stages, tp)
            raise ValueError(f"{shape} workers and {spares} spares are out of range")
        self.replicas, self.stages, self.tp, self.size = replicas, stages, tp, size
        self.healthy = self._whole = False
        self.owners: dict[int, int] = {}  # each seat's latest worker, unless that is its number
        self.speeds: dict[int, float] = {}
        self.extra_w: dict[int, float] = {}  # of a boosted worker's limit, over its usual one
        self.draw_w: dict[int, float] = {}
        self.simulated = False
        self._training: set[int] = set()
        self._absent = set(range(self.size))  # from the layout
        self._others: dict[int, str] = {}
        self._barred: dict[int, str] = {}

    def _start(self, event: Event) -> None:
        layout = event.get("config", {}).get("layout", {})
        replicas, tp, spares = (int(layout.get(name, 0)) for name in ("replicas", "tp", "spares"))
        self._begin(replicas, stage_count(event), tp, spares)

    def _layout(self, event: Event) -> None:
        degrees = event["degrees"]
        if not self.size:
            self._begin(len(degrees), 1, int(max(degrees)), 0)
        tp, width, seats = self.tp, self.stages * self.tp, event.get("seats")
        self._whole = all(degree == tp for degree in degrees)
        if seats is None:  # another writer's log
            out = {w for w, state in self._others.items() if state == LOST and not self._whole}
            rows = [
                range(r * width, (r + bool(degree)) * width) for r, degree in enumerate(degrees)
            ]
            seats = [[None if worker in out else worker for worker in row] for row in rows]
        seated = {
            replica * width + place: int(worker)
            for replica, row in enumerate(seats)
            for place, worker in enumerate(row)
            if worker is not None
        }
        if self.stages > 1:
            if max(seated, default=0) >= self.replicas * width:
                raise ValueError("it has more seats than the job")
            self.owners = follow_groups(self.owners, seated, self.replicas, self.stages, tp)
        self._training = training = set(seated.values())
        vacant = {s: w for s, w in self.owners.items() if s not in seated and w not in training}
        self.owners = vacant | {seat: worker for seat, worker in seated.items() if seat != worker}
        self._absent = set(range(self.size)) - training
        self._others = {w: state for w, state in self._others.items() if w not in training}
        self._others.update((int(worker), IDLE) for worker in event.get("idle", ()))
        self._barred = {w: x for w, x in self._barred.items() if x == DRAINED or w not in training}

    def _put(self, workers: list[int], state: str) -> None:
        for worker in map(int, workers):
            self._others[worker] = state
            self._training.discard(worker)
            self.speeds.pop(worker, None)

    def _bar(self, workers: list[int]) -> None:
        self._put(workers, LOST)
        self._barred.update(dict.fromkeys(map(int, workers), LOST))

    def _drain(self, event: Event) -> None:
        self._barred[int(event["worker"])] = DRAINED

    def _restore(self, event: Event) -> None:
        self._barred.pop(event["worker"], None)

    def _straggler(self, event: Event) -> None:
        worker, speed = int(event["worker"]), number(event["speed"])
        self.speeds[worker] = speed
        if speed >= 1:
            del self.speeds[worker]

    def _power(self, event: Event) -> None:
        self.simulated = self.simulated or bool(event.get("simulated"))
        limits = zip(map(int, event["workers"]), event["usual_w"], event["limit_w"], strict=True)
        for worker, usual_w, limit_w in limits:
            self.extra_w[worker] = number(limit_w - usual_w)
            if limit_w <= usual_w:
                del self.extra_w[worker]
