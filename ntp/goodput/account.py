"""The one model of a run, kept up to date as its log grows.

The page, the text report, the JSON and the metrics only put into words what an `Account` holds.
"""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

from ntp.errors import UsageError
from ntp.goodput.events import FILE_NAME, Event
from ntp.goodput.failures import Failures
from ntp.goodput.folder import is_claimed
from ntp.goodput.ledger import Ledger
from ntp.goodput.outages import Estimator, OutageRecord
from ntp.goodput.rates import Rates
from ntp.goodput.reader import UNFIT, Reader, log_of
from ntp.goodput.slowdowns import Slowdowns
from ntp.goodput.step_runs import StepRun
from ntp.goodput.workers import WorkerStates

REPORT_FORMAT = 1


class Account:
    """Reads a log and computes the run's report. It then passes each event to `listener`."""

    def __init__(self, log: Path, listener: Callable[[Event], None] | None = None) -> None:
        self.workers = workers = WorkerStates()
        self.ledger = Ledger(lambda worker: worker in workers.seating.seated)
        self.rates = Rates(self.ledger, workers)
        self.slowdowns = Slowdowns(self.ledger, workers, self.rates)
        self.failures = Failures(self.ledger, workers)
        self.outages = OutageRecord(self.ledger, workers, self.rates)
        self.reader = Reader(log, self._add, None if listener else self._add_steps)
        self.name = (log.parent.resolve() if log.name == FILE_NAME else log).name
        self.paced = False
        self.last_step: Event = {}
        self.saved_at: float | None = None
        self._claimed: bool | None = True  # until it is looked at, as for the job's own sinks
        self._listener = listener
        self._estimated_at: tuple[int, Estimator] | None = None
        self._estimate: dict[str, Any] | None = None

    @property
    def running(self) -> bool | None:
        """None if the log has no end, and no lock beside it tells, as in a copy."""
        return False if self.ledger.ending is not None else self._claimed

    @property
    def vanished(self) -> bool:
        """Whether the job is gone, and never logged its end."""
        return self.ledger.ending is None and self._claimed is False

    def read(self, most_lines: float = math.inf) -> bool:
        """Returns whether it reached the end of the log."""
        try:
            return self.reader.read(most_lines)
        except OSError as error:
            raise UsageError(f"Cannot read {self.reader.path}: {error.strerror}.") from None

    def update(self) -> None:
        """Reads to the end, and finds out whether the job runs."""
        log = self.reader.path
        self.read()
        self._claimed = is_claimed(log.parent) if log.name == FILE_NAME else None
        self.read()  # a job logs its end before it lets go of the folder

    def require_events(self) -> None:
        if self.ledger.began is None:
            problem = "".join(f" {line}." for line in self.reader.problems()[:1])
            raise UsageError(
                f"{self.reader.path} has no event of ntp's.{problem} It must be UTF-8, with one "
                "JSON object a line."
            )

    def figures(self) -> dict[str, Any]:
        """The report without its lists."""
        ledger, ending = self.ledger, self.ledger.ending
        return {
            "format": REPORT_FORMAT,
            "run": self.name,
            "began": ledger.began,
            "end": ending and {key: ending.get(key) for key in ("exit_code", "reason")},
            "running": self.running,
            "launches": ledger.launches,
            "paced": self.paced,
            "wall_s": ledger.wall_s,
            "productive_s": ledger.productive_s,
            "badput_s": ledger.badput_s,
            "slowdown_s": self.rates.slowdown_s(),
            "goodput": ledger.goodput,
            "steps": ledger.steps,
            "lost_steps": ledger.undone,
            "skipped_steps": ledger.skipped,
            "tokens": ledger.tokens,
            **self.rates.figures(),
        }

    def estimate(self, estimator: Estimator | None) -> dict[str, Any] | None:
        """Simulated again only when more of the log has been read."""
        if estimator is None:
            return None
        if self._estimated_at != (at := (self.reader.offset, estimator)):
            self._estimate, self._estimated_at = self.outages.estimate(estimator), at
        return self._estimate

    def report(
        self, estimator: Estimator | None = None, listed: slice = slice(None)
    ) -> dict[str, Any]:
        """With those incidents."""
        incidents = self.ledger.incidents_so_far()
        pairs = [*zip(incidents, self.slowdowns.seconds(len(incidents)), strict=True)][listed]
        return self.figures() | {
            "incidents": [x.describe() | {"slowdown_s": seconds} for x, seconds in pairs],
            "workers": self.failures.by_worker(self.vanished),
            "estimate": self.estimate(estimator),
            "corrupt_lines": list(self.reader.corrupt),
        }

    def _add(self, event: Event) -> None:
        self.ledger.add(event)
        if (kind := event["event"]) == "step":
            samples, seconds = [event.get("samples", 0)], [self.ledger.last_step_s]
            self.rates.add_steps([event["tokens"]], samples, seconds)
            self.slowdowns.add_steps(samples, seconds)
            self.last_step = event
        else:
            self.workers.add(event)
            self.rates.add(event)
            self.slowdowns.add(kind)
            self.failures.add(event)
            self.outages.add(event)
            if kind == "checkpoint":
                self.saved_at = event["time"]
            elif kind == "start":
                self.paced |= bool(event.get("config", {}).get("pace", {}).get("sample_s"))
        self._note(event)

    def _add_steps(self, events: list[Event]) -> bool:
        try:
            run = StepRun(events)
        except UNFIT:
            return False
        if taken := self.ledger.add_steps(run):
            self.rates.add_steps(run.tokens, run.samples, run.seconds)
            self.slowdowns.add_steps(run.samples, run.seconds)
            self._note_steps(run)
        return taken

    def _note(self, event: Event) -> None:
        if self._listener is not None:
            self._listener(event)

    def _note_steps(self, run: StepRun) -> None:
        """For a subclass, as is `_note`. A listener is given each step by itself."""


def report(run: str | os.PathLike[str], estimator: Estimator | None = None) -> dict[str, Any]:
    """What `ntp report RUN --json` prints."""
    account = Account(log_of(Path(run)))
    account.update()
    account.require_events()
    return account.report(estimator)


A = TypeVar("A", bound=Account)


class Live(Generic[A]):
    """An account that follows a job's log, and that several threads may read."""

    def __init__(self, kind: Callable[[Path], A], log: Path, in_job: bool = False) -> None:
        """A process `in_job` need not look whether that runs."""
        self.log, self._kind, self._in_job = log, kind, in_job
        self._account, self._lock = kind(log), threading.Lock()
        self.restarts = 0

    @contextlib.contextmanager
    def latest(self) -> Iterator[A]:
        """Reads what is new; or all, if another run's log has taken the name. It may have none."""
        with self._lock:
            if self._account.reader.replaced():
                self._account = self._kind(self.log)
                self.restarts += 1
            if self._in_job:
                self._account.read()
            elif self._account.reader.offset or self.log.exists():
                self._account.update()
            yield self._account
