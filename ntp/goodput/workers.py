"""Each worker's state, place and power, as the events tell them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from ntp.goodput import words
from ntp.goodput.events import Event
from ntp.goodput.reader import number
from ntp.goodput.seating import GridPlaces, Row, worker_id
from ntp.goodput.stages import MOST_WORKERS, stage_count

STATES = HEALTHY, BOOSTED, SLOW, JOINING, IDLE, DRAINED, LOST, QUARANTINED, STOPPED = (
    *("healthy", "boosted", "slow", "joining", "idle", "drained", "lost", "quarantined", "stopped"),
)
TRAINING, OUT = (HEALTHY, BOOSTED, SLOW), (DRAINED, LOST, QUARANTINED)


class WorkerStates:
    """Tracks which of `STATES` each worker is in. All begin a launch as joining."""

    def __init__(self) -> None:
        self.launch = 0  # grows whenever all begin anew
        self.changed: dict[int, str] = {}  # the states that the latest event gave
        self.moved: set[int] = set()  # the places that it may have given another worker
        self.reseated: set[int] = set()  # the workers that it may have seated or unseated
        self._begin(0, 1, 0, 0)
        self._handlers: dict[str, Callable[[Event], None]] = {
            **{"start": self._start, "layout": self._layout, "power": self._power},
            **{"straggler": self._straggler, "restore": self._restore, "drain": self._drain},
            **{"probe": self._probe, "ready": self._ready, "energy": self._energy},
            "worker": lambda event: self._put(event["worker"], JOINING),
            "reconnected": self._reconnected,
            "lost": lambda event: self._put(event["worker"], LOST),
            "partition": lambda event: self._bar(event["workers"], LOST),
            "corruption": lambda event: self._bar(event.get("culprits", ()), QUARANTINED),
            "end": lambda event: self.stop(),
        }

    def _begin(self, replicas: int, stages: int, tp: int, spares: int) -> None:
        size = replicas * stages * tp + spares
        if min(replicas, tp, spares) < 0 or max(size, tp, replicas * stages) > MOST_WORKERS:
            shape = words.shape(replicas, stages, tp)
            raise ValueError(f"{shape} workers and {spares} spares are out of range")
        self.replicas, self.stages, self.tp, self.size = replicas, stages, tp, size
        self.launch += 1
        self.seating = GridPlaces(replicas, stages, tp)
        self.healthy = self.whole = self.simulated = self._ended = self._guessed = False
        self.extra_w: dict[int, float] = {}  # of a boosted worker's limit, over its usual one
        self.draw_w: dict[int, float] = {}
        self.boost_w = self.power_w = 0.0  # the sums of those two
        self._slow: set[int] = set()
        self._idle: set[int] = set()
        self._unsettled: set[int] = set()  # lost or started since the latest layout
        self._others: dict[int, str] = {}  # of those that do not train
        self._barred: dict[int, str] = {}
        self._states: dict[int, str] = {}
        self._counts: Counter[str] = Counter()
        self._guessed_rows: dict[int, tuple[object, Row]] = {}

    def add(self, event: Event) -> None:
        self.changed, self.moved, self.reseated = {}, set(), set()
        if handler := self._handlers.get(event["event"]):
            handler(event)
            self.healthy = self.whole and not self._counts[SLOW]

    def stop(self) -> None:
        """The launch is over, and its boosts are undone."""
        boosted, self._ended = list(self.extra_w), True
        self.extra_w, self.draw_w, self.boost_w, self.power_w = {}, {}, 0.0, 0.0
        self._refresh(boosted)

    def state(self, worker: int, vanished: bool = False) -> str:
        """After a job's end, as it was then. A job that has `vanished` has no live worker."""
        state = self._states.get(worker, JOINING)
        return STOPPED if vanished and state not in OUT else state

    def unusual(self) -> dict[int, str]:
        """The workers that are not simply healthy."""
        states = ((worker, self.state(worker)) for worker in range(self.size))
        return {worker: state for worker, state in states if state != HEALTHY}

    def counts(self, vanished: bool = False) -> dict[str, int]:
        found = {state: self._counts[state] * (state in OUT or not vanished) for state in STATES}
        found[STOPPED if vanished else JOINING] += self.size - sum(found.values())
        return found

    def _refresh(self, workers: Iterable[int]) -> None:
        for worker in workers:
            if worker in self.seating.seated and worker not in self._others:
                boosted = worker in self.extra_w
                state = SLOW if worker in self._slow else BOOSTED if boosted else HEALTHY
            else:
                state = self._barred.get(worker) or self._others.get(worker, JOINING)
            if state != (old := self._states.get(worker, JOINING)):
                self._states[worker] = self.changed[worker] = state
                if worker < self.size:
                    self._counts[old] -= old != JOINING
                    self._counts[state] += state != JOINING

    def _start(self, event: Event) -> None:
        if event.get("continued") and self.size and not self._ended:
            return  # two parts of a rotated log, joined again
        layout = event.get("config", {}).get("layout", {})
        replicas, tp, spares = (int(layout.get(name, 0)) for name in ("replicas", "tp", "spares"))
        self._begin(replicas, stage_count(event), tp, spares)
        if event.get("continued") and event.get("degrees"):
            self._layout(event)
            absent = (w for w in range(self.size) if self.state(w) == JOINING)
            for worker in absent if "seats" in event else ():
                self._put(worker, LOST)
            for worker in event.get("quarantined", ()):
                self._put(worker, QUARANTINED)
            for worker in event.get("drained", ()):
                self._drain({"worker": worker})

    def _layout(self, event: Event) -> None:
        degrees, seats = event["degrees"], event.get("seats")
        if not self.size or (self._guessed and event.get("generation") == 0):
            self._begin(len(degrees), 1, max(map(len, seats)) if seats else int(max(degrees)), 0)
            self._guessed = True  # another writer's log, with no settings
        idle, whole = set(event.get("idle", ())), degrees.count(self.tp) == len(degrees)
        idled = list(map(worker_id, idle - self._idle))
        touched, self.moved = self.seating.update(seats or self._guess_seats(degrees, whole))
        touched |= self._unsettled
        self.whole, self._idle, self._unsettled, self.reseated = whole, idle, set(), touched
        for worker in touched:
            if worker not in self.seating.seated:
                self._others.setdefault(worker, LOST if seats else IDLE)
                continue
            self._others.pop(worker, None)
            if self._barred.get(worker, DRAINED) != DRAINED:
                del self._barred[worker]
        self._others.update(dict.fromkeys(idled, IDLE))
        self._refresh([*touched, *idled])

    def _guess_seats(self, degrees: Sequence[int], whole: bool) -> list[Row]:
        """For a log with no `seats`: a short replica lacks those that are lost."""
        width, gone = self.stages * self.tp, defaultdict(list)
        for worker in () if whole else self._others:
            if self._others[worker] != IDLE or worker in self._barred:
                gone[worker // width].append(worker)
        for replica, degree in enumerate(degrees):
            out = gone[replica] if degree < self.tp else []
            if len(out) > self.tp - degree and self.stages == 1:  # some have returned
                out = [worker for worker in out if self.state(worker) in OUT]
            if self._guessed_rows.get(replica, (None,))[0] != (key := (bool(degree), out)):
                workers = range(replica * width, (replica + bool(degree)) * width)
                self._guessed_rows[replica] = key, [None if w in out else w for w in workers]
        return [self._guessed_rows[replica][1] for replica in range(len(degrees))]

    def _put(self, worker: int, state: str) -> None:
        self._others[worker := worker_id(worker)] = state
        self._unsettled.add(worker)
        self._idle.discard(worker)
        self._slow.discard(worker)
        if state == LOST:  # its host may be gone, and then no reading replaces this one
            self.power_w -= self.draw_w.pop(worker, 0.0)
        self._refresh([worker])

    def _bar(self, workers: Iterable[int], state: str) -> None:
        for worker in list(map(worker_id, workers)):
            self._barred[worker] = state
            self._put(worker, LOST)

    def _reconnected(self, event: Event) -> None:
        for worker in list(map(worker_id, event["workers"])):
            if self._barred.get(worker) == LOST:
                del self._barred[worker]
                self._put(worker, IDLE if self.whole else JOINING)

    def _probe(self, event: Event) -> None:
        if event.get("quarantined"):
            self._put(event["worker"], QUARANTINED)

    def _ready(self, event: Event) -> None:
        worker = worker_id(event["worker"])
        if self.whole and self._others.get(worker) == JOINING and worker not in self.seating.seated:
            self._put(worker, IDLE)  # a spare, for which no layout follows

    def _drain(self, event: Event) -> None:
        if self._barred.get(worker := worker_id(event["worker"])) != QUARANTINED:
            self._barred[worker] = DRAINED
            self._refresh([worker])

    def _restore(self, event: Event) -> None:
        barred = self._barred.pop(worker := worker_id(event["worker"]), None)
        if self._others.get(worker) == QUARANTINED:
            self._others[worker] = LOST
        self._refresh([worker] if barred or worker in self._others else [])

    def _straggler(self, event: Event) -> None:
        worker, slow = worker_id(event["worker"]), number(event["speed"]) < 1
        (self._slow.add if slow else self._slow.discard)(worker)
        self._refresh([worker])

    def _power(self, event: Event) -> None:
        self.simulated = self.simulated or bool(event.get("simulated"))
        limits = zip(event["workers"], event["usual_w"], event["limit_w"], strict=True)
        extra = {worker_id(worker): number(now - usual) for worker, usual, now in limits}
        for worker, watts in () if self._ended else extra.items():
            self.boost_w += max(0.0, watts) - self.extra_w.pop(worker, 0.0)
            if watts > 0:
                self.extra_w[worker] = watts
        self.boost_w *= bool(self.extra_w)  # so that no rounding is left over
        self._refresh(extra)

    def _energy(self, event: Event) -> None:
        for worker, watts in zip(event["workers"], event["power_w"], strict=True):
            if watts is not None and not self._ended:
                self.power_w += number(watts) - self.draw_w.get(worker, 0.0)
                self.draw_w[worker] = watts
