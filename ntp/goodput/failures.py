"""Which workers, hosts and GPUs failed, why, and how long they were out.

A failure is the loss of a process, even of one that was only joining; an eviction for corruption or
by a partition; or a drain that a GPU's health called for. The worker is out from then until it
or its replacement can train again, or its launch is over.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ntp.config.verdicts import DRAIN
from ntp.errors import RAISED
from ntp.goodput.events import Event
from ntp.goodput.ledger import Ledger
from ntp.goodput.reader import number
from ntp.goodput.seating import worker_id
from ntp.goodput.workers import IDLE, JOINING, TRAINING, WorkerStates

_LONGEST_TEXT = 200
_RETURNS = ("layout", "ready", "reconnected", "restore")
_EVICTED = "evicted"  # in place of an incarnation: the loss of that process is no further failure


class Whereabouts(NamedTuple):
    """Where a worker runs, as far as the log says, and since when."""

    host: str | None = None
    uuid: str | None = None
    since: float = 0.0


@dataclass(slots=True)
class Failure:
    time: float
    worker: int
    cause: str
    device: Whereabouts
    until: float | None = None  # when it was back, failed again or its launch was over


class Failures:
    """Lists the failures, and sums them by worker, host or GPU."""

    def __init__(self, ledger: Ledger, workers: WorkerStates) -> None:
        self._ledger, self._workers, self._launch = ledger, workers, workers.launch
        self.all: list[Failure] = []
        self.devices: dict[int, Whereabouts] = {}
        self.device_changes = 0
        self._open: dict[int, Failure] = {}
        self._counted: dict[int, object] = {}  # the incarnation whose failure is listed
        self._ailing: set[int] = set()
        self._found: set[int] = set()  # those whose GPU this launch has named
        self._handlers: dict[str, Callable[[Event], None]] = {
            **{"worker": self._worker, "gpu": self._gpu, "health": self._health},
            **{"lost": self._lost, "drain": self._drain, "probe": self._probe},
            "ready": self._ready,
            **{"partition": self._partition, "corruption": self._corruption},
        }

    def add(self, event: Event) -> None:
        """Call this after the ledger and the worker states have been given the event."""
        kind, workers = event["event"], self._workers
        if workers.launch != self._launch or kind == "end":
            for failure in self._open.values():
                failure.until = max(failure.time, self._ledger.stopped_at)
            self._launch, self._open, self._counted = workers.launch, {}, {}
            self._ailing, self._found = set(), set()
        if handler := self._handlers.get(kind):
            handler(event)
        for worker in workers.changed.keys() & self._open.keys():
            if workers.changed[worker] in (*TRAINING, IDLE) and kind in _RETURNS:
                self._close(worker, number(event["time"]))
                self._counted.pop(worker, None)

    def out_s(self, failure: Failure) -> float:
        until = self._ledger.last_event_at if failure.until is None else failure.until
        return max(0.0, until - failure.time)

    def by_worker(self, vanished: bool) -> list[dict[str, Any]]:
        """The report's `workers`. `host` and `uuid` are of the latest failure."""
        return [
            {"worker": worker, **sums, "state": self._workers.state(worker, vanished)}
            | {"host": own[-1].device.host, "uuid": own[-1].device.uuid}
            for worker, own, sums in self.grouped(lambda failure: failure.worker)
        ]

    def grouped(
        self, key: Callable[[Failure], Any]
    ) -> list[tuple[Any, list[Failure], dict[str, Any]]]:
        """Each key that is known, with its failures and their sums. The worst come first."""
        groups = defaultdict(list)
        for failure in self.all:
            groups[key(failure)].append(failure)
        groups.pop(None, None)
        rows = []
        for name, own in groups.items():
            causes = dict(Counter(failure.cause for failure in own).most_common())
            sums = {"failures": len(own), "out_s": sum(map(self.out_s, own)), "causes": causes}
            rows.append((name, own, sums))
        return sorted(rows, key=lambda row: (-len(row[1]), -row[2]["out_s"], row[0]))

    def _fail(self, event: Event, worker: int, cause: str, life: object = _EVICTED) -> None:
        time, worker = number(event["time"]), worker_id(worker)
        counted, self._counted[worker] = self._counted.get(worker), life
        if counted is not None and (counted in (life, _EVICTED) or life == _EVICTED):
            return
        self._close(worker, time)
        device = self.devices.get(worker, Whereabouts())
        if worker not in self._found:  # it may have another GPU than in the last launch
            device = device._replace(uuid=None)
        failure = Failure(time, worker, cause.partition("\n")[0][:_LONGEST_TEXT], device)
        failure.until = None if self._ledger.ending is None else time
        self.all.append(failure)
        if failure.until is None:
            self._open[worker] = failure

    def _close(self, worker: int, time: float) -> None:
        if (failure := self._open.pop(worker, None)) is not None:
            failure.until = max(failure.time, time)

    def _locate(self, event: Event, worker: int, host: str | None, uuid: str | None) -> None:
        if (host, uuid) != self.devices.get(worker, Whereabouts())[:2]:
            self.devices[worker] = Whereabouts(host, uuid, number(event["time"]))
            self.device_changes += 1

    def _worker(self, event: Event) -> None:
        worker, host = worker_id(event["worker"]), _text(event.get("hostname"))
        self._counted.pop(worker, None)
        if host != self.devices.get(worker, Whereabouts()).host:
            self._locate(event, worker, host, None)

    def _ready(self, event: Event) -> None:
        """It may wait long to be admitted, as in a parked replica, through no fault of its own."""
        if self._workers.state(worker := worker_id(event["worker"])) == JOINING:
            self._close(worker, number(event["time"]))

    def _gpu(self, event: Event) -> None:
        if uuid := _text(event.get("uuid")):
            self._found.add(worker := worker_id(event["worker"]))
            self._locate(event, worker, self.devices.get(worker, Whereabouts()).host, uuid)

    def _health(self, event: Event) -> None:
        self._gpu(event)
        if event.get("verdict") == DRAIN:
            self._ailing.add(worker_id(event["worker"]))

    def _lost(self, event: Event) -> None:
        reason = str(event.get("reason") or "lost")
        if reason != RAISED:
            self._fail(event, event["worker"], reason, event.get("incarnation"))

    def _drain(self, event: Event) -> None:
        if (worker := worker_id(event["worker"])) in self._ailing:
            self._ailing.remove(worker)
            self._fail(event, worker, f"drained: {event.get('reason')}")

    def _probe(self, event: Event) -> None:
        note = ", and failed its probe"
        failure = self._open.get(event["worker"])
        if failure and event.get("passed") is False and not failure.cause.endswith(note):
            failure.cause += note

    def _partition(self, event: Event) -> None:
        for worker in event["workers"]:
            self._fail(event, worker, "cut off by a partition")

    def _corruption(self, event: Event) -> None:
        for worker in event.get("culprits", ()):
            self._fail(event, worker, "corrupted data")


def _text(value: object) -> str | None:
    return str(value)[:_LONGEST_TEXT] if value else None
