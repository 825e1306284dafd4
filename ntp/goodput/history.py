"""Every change of the grid of workers, from which the page rebuilds any moment of the run."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import compress
from operator import ne
from typing import Any

from ntp.goodput.columns import SECONDS, WHOLE, Columns
from ntp.goodput.events import Event
from ntp.goodput.ledger import Ledger
from ntp.goodput.workers import OUT, STATES, WorkerStates

# What a row sets: `count` workers' states, places' workers (which count up), or groups' degrees.
STATE, PLACE, DEGREE = range(3)
_CODES = {state: code for code, state in enumerate(STATES)}
_FAULTS = ("lost", "partition", "corruption")


@dataclass
class Moment:
    """The grid that stands for an incident: its last while those that it lost were still out."""

    launch: int = 0
    changes: int = 0  # how many had been made
    at: float = 0.0
    until: float = 0.0  # the incident's end
    lost: set[int] = field(default_factory=set)
    others: set[int] = field(default_factory=set)  # who joined or were drained
    fixed: bool = False


class GridHistory:
    """Times are in seconds from the first launch."""

    def __init__(self, ledger: Ledger, workers: WorkerStates) -> None:
        self._ledger, self._workers, self._launch = ledger, workers, workers.launch
        self.changes = Columns(at=SECONDS, kind=WHOLE, key=WHOLE, count=WHOLE, value=WHOLE)
        self.launches: list[dict[str, Any]] = []
        self._moments: list[Moment] = []  # of the ledger's incidents
        self._next = Moment()  # of the one that is open, or else the next
        self._unanswered: set[int] = set()  # lost since the latest layout
        self._degrees: list[Any] = []
        self._at, self.in_incident = 0.0, False

    def moment(self, incident: int) -> Moment:
        return self._moments[incident] if incident < len(self._moments) else self._next

    def add_commit(self) -> None:
        """Needed only while `in_incident`."""
        ledger, last = self._ledger, self._next
        last.until = ledger.now - (ledger.began or 0.0)
        self._unanswered = self._unanswered if ledger.is_halted else set()
        self._next = Moment(last.launch, last.changes, last.at, last.at, set(self._unanswered))
        self.in_incident = ledger.is_halted

    def add(self, event: Event, at: float) -> None:
        """Any event but a step."""
        kind, ledger, workers, moment = event["event"], self._ledger, self._workers, self._next
        self._at, begins = max(self._at, at), workers.launch != self._launch
        if (begins or kind == "end") and self.launches:
            self.launches[-1]["until"] = ledger.stopped_at - (ledger.began or 0.0)
        if begins:
            self._launch, self._degrees = workers.launch, []
            shape = {name: getattr(workers, name) for name in ("replicas", "stages", "tp", "size")}
            self.launches.append({"at": at, "until": None, "first": len(self.changes), **shape})
        self._record(STATE, ((w, _CODES[workers.changed[w]]) for w in sorted(workers.changed)))
        self._record(PLACE, ((x, workers.seating.worker_at(x)) for x in sorted(workers.moved)))
        if kind == "layout" or (begins and workers.seating.seated):
            self._record(DEGREE, self._new_degrees())

        if kind in _FAULTS and (lost := workers.changed.keys() & workers.seating.seated):
            self._unanswered |= lost
            moment.lost |= lost
            moment.fixed = False
        elif moment.lost:
            back = (workers.changed[w] not in OUT for w in moment.lost & workers.changed.keys())
            moment.fixed |= begins or any(back)
        if kind == "layout":
            self._unanswered = set()
            moment.others.update(workers.changed if event["generation"] else ())
        if not moment.fixed:
            moment.launch, moment.changes = len(self.launches) - 1, len(self.changes)
            moment.at = self._at
        if ledger.open is not None or len(self._moments) < len(ledger.incidents):
            self._moments += [moment] * (len(ledger.incidents) - len(self._moments))
        moment.until, self.in_incident = self._at, True
        if ledger.open is None and self._moments and self._moments[-1] is moment:
            self.add_commit()  # the job's end has closed it

    def _new_degrees(self) -> Iterable[tuple[int, int]]:
        ledger, stages = self._ledger, self._workers.stages
        rows: list[Any] = (ledger.stage_degrees or ledger.degrees or [])[: self._workers.replicas]
        before, self._degrees = self._degrees + [None] * len(rows), rows
        for replica in compress(range(len(rows)), map(ne, rows, before)):
            new, old = (
                x if isinstance(x, list) else [x] * stages for x in (rows[replica], before[replica])
            )
            for stage in compress(range(stages), map(ne, new, old)):
                yield replica * stages + stage, new[stage]

    def _record(self, kind: int, pairs: Iterable[tuple[int, int]]) -> None:
        rise, first, start, count = kind == PLACE, 0, 0, 0
        for key, value in pairs:
            if count and (key, value) != (first + count, start + count * rise):
                self.changes.add(self._at, kind, first, count, start)
                count = 0
            if not count:
                first, start = key, value
            count += 1
        if count:
            self.changes.add(self._at, kind, first, count, start)
