"""Where each worker stands, as far as the controller knows."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType

from ntp.config.settings import LayoutConfig
from ntp.control.protocol import messages as m
from ntp.layout.grid import Grid
from ntp.layout.layout import Layout
from ntp.layout.seats import Domain, Seating, Seats, first_order


class Roster:
    """Which workers train, wait, are lost or are barred, and on which hosts and seats."""

    def __init__(self, shape: LayoutConfig, record: m.Record) -> None:
        self.grid, self.size = Grid(shape.replicas, shape.tp, shape.stages), shape.workers
        self.members: dict[int, int] = {}  # the record's, less those lost since
        self.active: set[int] = set()  # the layout's workers, less those lost since
        self.waiting: dict[int, m.Ready] = {}  # to become members
        self.finished: dict[int, m.Finished] = {}
        self.closing = record.notes.ending is not None  # then those take part in the last save
        self._barred = dict(record.barred)
        self.barred = MappingProxyType(self._barred)  # who may not train, and why
        self._evicted, self._recalled = dict(record.evicted), dict(record.recalled)
        places = record.notes.places
        self.hosts = {worker: host for worker, host, _ in places}
        self.nvlinks = {worker: name for worker, _, name in places}  # of each that has been ready
        self._domains: Mapping[int, Domain] = {}
        self.out: dict[int, str] = {}  # lost and not coming back for now, and why
        self.awaits_hosts = True  # that are silent or cut off, if nobody can train without them
        self._trained = Layout()  # the latest in which any did
        order = record.notes.homes or range(self.size)
        self.homes = dict(zip(order, self.grid.seats, strict=False))
        self.begin(record)
        self.lives = dict(self.members)  # the incarnation of each process believed to be alive
        absent = (w for w in range(self.size) if record.generation >= 0 and w not in self.members)
        self.dead = dict.fromkeys(absent, -1)  # each worker's latest lost incarnation
        self.dead.update((w, life) for w, life in record.evicted if w not in self.members)

    def orders(self) -> dict[str, tuple[tuple[int, object], ...]]:
        """The record's fields that name workers to kill, to replace and to keep out."""
        return {
            "evicted": tuple(self._evicted.items()),
            "recalled": tuple(self._recalled.items()),
            "barred": tuple(self._barred.items()),
        }

    def bar(self, workers: Iterable[int], why: str) -> None:
        """Keep those workers from training. Only a quarantine replaces an earlier reason."""
        for worker in workers:
            if why == m.QUARANTINED or worker not in self._barred:
                self._barred[worker] = why

    def unbar(self, workers: Iterable[int]) -> None:
        for worker in workers:
            self._barred.pop(worker, None)

    def restore(self, worker: int) -> None:
        """An operator wants it back: lift any bar, and have a lost one replaced at once."""
        self.unbar([worker])
        if worker in self.absent():
            self._recalled[worker] = self.dead[worker]
            self.out.pop(worker, None)

    def evict(self, worker: int) -> int:
        """Have its process killed. Returns that one's incarnation."""
        life = self._evicted[worker] = self.lives[worker]
        return life

    def cut_off(self) -> set[int]:
        return {worker for worker, why in self.barred.items() if why == m.CUT_OFF}

    def vanished(self) -> set[int]:
        """The workers that are lost with no supervisor left to replace them."""
        return {worker for worker, why in self.out.items() if why == "lost"}

    def untrusted(self) -> set[int]:
        """The workers from which no state may be fetched."""
        return {worker for worker, why in self.barred.items() if why != m.DRAINED}

    def is_void(self, message: m.FromWorker) -> bool:
        """Whether the message is from a process that has been lost or replaced."""
        worker, life = message.worker, message.incarnation
        return life <= self.dead.get(worker, -1) or life < self.lives.get(worker, 0)

    def lose(self, loss: m.Lost) -> None:
        self.dead[loss.worker] = loss.incarnation
        self.active.discard(loss.worker)
        for table in (self.lives, self.members, self.waiting, self.finished):
            table.pop(loss.worker, None)

    def probed(self, probe: m.Probed) -> None:
        self.out.pop(probe.worker, None)
        if probe.quarantined or not probe.passed:
            self.out[probe.worker] = m.QUARANTINED if probe.quarantined else "broken"

    def begin(self, record: m.Record) -> None:
        self.members = dict(record.members)
        self.active = self.members.keys() & record.layout.seats.keys()
        self._parked = self.members.keys() - self.active - self._barred.keys()
        self._trained = record.layout if record.layout.groups else self._trained
        self.waiting = {w: ready for w, ready in self.waiting.items() if w not in self.members}

    def standing_by(self) -> set[int]:
        """The sound workers that are parked, and whose groups other stages could be chained to."""
        parked = self._parked if self.grid.stages > 1 else ()
        return {w for w in parked if w in self.members and w not in self._barred}

    def last_active(self) -> set[int]:
        """The live workers that train; or if all are parked, that did."""
        return self.active or self.members.keys() & self._trained.seats.keys()

    def locate(self, ready: m.Ready) -> None:
        worker, place = ready.worker, (ready.host, ready.nvlink)
        if (self.hosts.get(worker), self.nvlinks.get(worker)) != place:
            self.hosts[worker], self.nvlinks[worker], self._domains = *place, {}

    def places(self) -> tuple[tuple[int, int, str], ...]:
        """Lost workers' hosts and NVLinks, which no live process would tell a new controller."""
        return tuple(
            (w, self.hosts[w], self.nvlinks[w]) for w in self.absent() if self.nvlinks.get(w)
        )

    def domains(self) -> Mapping[int, Domain]:
        """GPUs that share NVLink, if they are enough for a group; otherwise hosts."""
        if len(self._domains) != len(self.hosts):
            self._domains = self._find_domains()
        return self._domains

    def _find_domains(self) -> Mapping[int, Domain]:
        sizes = Counter(filter(None, self.nvlinks.values()))
        linked = {w: name for w, name in self.nvlinks.items() if sizes[name] >= self.grid.tp}
        if not linked:
            return dict(self.hosts)
        guesses = {self.hosts[worker]: name for worker, name in linked.items()}
        return {
            w: linked.get(w, host) if w in self.nvlinks else guesses.get(host, host)
            for w, host in self.hosts.items()
        }

    def place(self) -> tuple[int, ...]:
        """At the start: choose the first seats. Returns them as `Notes.homes`."""
        order = first_order(self.grid, self.domains(), self.size)
        self.homes = dict(zip(order, self.grid.seats, strict=True))
        return () if order == list(range(len(order))) else tuple(order)

    def seats(self, workers: Collection[int], before: Layout) -> Seats:
        before = before if before.groups else self._trained
        return Seating(self.grid, self.homes, self.domains()).fill(workers, before)

    def available(self) -> set[int]:
        present = self.members.keys() | self.waiting.keys()
        return present - self.barred.keys() - (set() if self.closing else self.finished.keys())

    def absent(self) -> set[int]:
        """The lost workers that have no replacement ready."""
        return {w for w in self.dead if w not in self.members and w not in self.waiting}

    def awaited(self) -> set[int]:
        return self.absent() - self.out.keys() - self.barred.keys()

    def unheard(self) -> list[int]:
        """Before the first generation: those that have neither reached `job.steps` nor ended."""
        heard = self.waiting.keys() | self.dead.keys() | self.finished.keys()
        return [worker for worker in range(self.size) if worker not in heard]

    def states(self, layout: Layout, handing_over: Collection[int]) -> list[str]:
        seated = self.seats(self.available(), layout)

        def state(worker: int) -> str:
            if why := self.barred.get(worker):
                busy = why == m.DRAINED and (worker in self.active or worker in handing_over)
                return "draining" if busy else why
            if worker in self.active:
                return "training"
            if worker in self.members or worker in self.waiting:
                idle = "parked" if worker in self.members else "joining"
                return idle if worker in seated else "spare"
            return self.out.get(worker, "lost") if worker in self.dead else "joining"

        return list(map(state, range(self.size)))
