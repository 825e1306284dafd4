"""A run's report, kept up to date as its log grows."""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

from ntp.errors import UsageError
from ntp.goodput.events import FILE_NAME, Event
from ntp.goodput.ledger import Ledger
from ntp.goodput.rates import Rates
from ntp.goodput.reader import Reader, log_of
from ntp.goodput.workers import WorkerStates

REPORT_FORMAT = 1


class Account:
    """Reads a log and computes the run's report. It then passes each event to `listener`."""

    def __init__(self, log: Path, listener: Callable[[Event], None] | None = None) -> None:
        self.ledger, self.workers = Ledger(), WorkerStates()
        self.rates = Rates(self.ledger, self.workers)
        self.reader = Reader(log, self._add)
        self.name = (log.parent.resolve() if log.name == FILE_NAME else log).name
        self.paced = False
        self.last_step: Event = {}
        self.saved_at: float | None = None
        self._listener = listener

    def read(self, most_lines: float = math.inf) -> bool:
        """Returns whether it reached the end of the log."""
        try:
            return self.reader.read(most_lines)
        except OSError as error:
            raise UsageError(f"Cannot read {self.reader.path}: {error.strerror}.") from None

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
            "launches": ledger.launches,
            "paced": self.paced,
            "wall_s": ledger.wall_s,
            "productive_s": ledger.productive_s,
            "badput_s": ledger.badput_s,
            "goodput": ledger.goodput,
            "steps": ledger.steps,
            "lost_steps": ledger.undone,
            "skipped_steps": ledger.skipped,
            "tokens": ledger.tokens,
            **self.rates.figures(),
        }

    def report(self) -> dict[str, Any]:
        incidents = [incident.describe() for incident in self.ledger.incidents]
        return self.figures() | {"incidents": incidents, "corrupt_lines": list(self.reader.corrupt)}

    def _add(self, event: Event) -> None:
        self.ledger.add(event)
        self.workers.add(event)
        self.rates.add(event)
        if event["event"] == "step":
            self.last_step = event
        elif event["event"] == "checkpoint":
            self.saved_at = event["time"]
        elif event["event"] == "start":
            self.paced |= bool(event.get("config", {}).get("pace", {}).get("sample_s"))
        if self._listener is not None:
            self._listener(event)


def report(run: str | os.PathLike[str]) -> dict[str, Any]:
    """What `ntp report RUN --json` prints."""
    account = Account(log_of(Path(run)))
    account.read()
    account.require_events()
    return account.report()


A = TypeVar("A", bound=Account)


class Live(Generic[A]):
    """An account that follows a running job's log, and that several threads may read."""

    def __init__(self, kind: Callable[[Path], A], log: Path) -> None:
        self.log, self._kind = log, kind
        self._account, self._lock = kind(log), threading.Lock()
        self.restarts = 0

    @contextlib.contextmanager
    def latest(self) -> Iterator[A]:
        """Reads what is new; or all, if another run's log has taken the name."""
        with self._lock:
            if self._account.reader.replaced():
                self._account = self._kind(self.log)
                self.restarts += 1
            self._account.read()
            yield self._account
