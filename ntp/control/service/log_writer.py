"""The controller's lines in the event log and on the terminal."""

import contextlib
import itertools
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ntp.control.controller.log_events import History
from ntp.errors import UsageError
from ntp.goodput.console import Console, summary
from ntp.goodput.events import FILE_NAME, Event, EventLog, read_log, take_over_log
from ntp.goodput.ledger import Ledger
from ntp.goodput.reader import UNFIT, Reader

_STEPS_REPLAYED = 16  # of each run of them, while training may be waiting for the new controller
_LINES_AT_ONCE = 500  # of the earlier log, read between two messages for the running goodput
# A new controller is told of these again. The fields say which occurrence an event is of.
_REPEATED = {
    "worker": ("worker", "incarnation"),
    "lost": ("worker", "incarnation"),
    "probe": ("worker", "incarnation", "passed"),
    "health": ("worker", "reading", "time"),
    "interlude": ("time",),
    "model": (),
    "fault": ("index", "step", "firing"),
}


class LogWriter:
    def __init__(self, run_dir: Path, job: str, term: int, check_term: Callable[[], None]) -> None:
        self._run_dir, self._job = run_dir, job
        self._console = Console()
        self._seen: set[tuple[Any, ...]] = set()
        self._failed = False
        self.begun = False  # the log has this job's `start`
        next_step = 0
        if term:
            take_over_log(run_dir, term, check_term)
            for event in self._replay():
                self.begun = True
                self._is_news(event)
                if event["event"] in ("step", "layout"):
                    next_step = event["step"] + (event["event"] == "step")
        fired = frozenset(key[1] for key in self._seen if key[0] == "fault")
        self.history = History(next_step, fired)
        self._log = EventLog(run_dir)
        self._ledger, self._shown_s = Ledger(), 0.0  # of all launches
        self._backlog: Reader | None = Reader(run_dir / FILE_NAME, self._ledger.add)
        self._catch_up(_LINES_AT_ONCE)
        threading.Thread(target=self._log.keep_durable, name="ntp-log", daemon=True).start()

    def write(self, kind: str, /, **fields: Any) -> None:
        """A full disk or a closed terminal loses lines, and does not stop the training."""
        event = {"event": kind, "time": time.time(), **fields}
        if not self._is_news(event):
            return
        lines = self._tell(event)
        try:
            self._log.write(event)
        except OSError as error:
            if not self._failed:
                lines.append(f"warning: events are being lost: {error.strerror} in {self._run_dir}")
            self._failed = True
        if self._backlog is None:
            with contextlib.suppress(*UNFIT):
                self._ledger.add(event)
        if kind == "end" and not event["exit_code"]:
            self._catch_up(math.inf)
            lines += [summary(self._ledger)] if self._ledger.steps else []
        with contextlib.suppress(OSError):
            sys.stderr.write("".join(f"ntp: {line}\n" for line in lines))

    def fresh_goodput(self) -> float | None:
        """None if it has not changed, or while a long log is still being read."""
        self._catch_up(_LINES_AT_ONCE)
        if self._backlog is not None or self._ledger.now == self._shown_s:
            return None
        self._shown_s = self._ledger.now
        return self._ledger.goodput

    def _catch_up(self, most_lines: float) -> None:
        with contextlib.suppress(OSError, UsageError):
            if self._backlog is not None and self._backlog.read(most_lines):
                self._backlog = None

    def _tell(self, event: Event) -> list[str]:
        with contextlib.suppress(*UNFIT):  # a figure out of all range
            return list(self._console.lines(event))
        return []

    def _replay(self) -> Iterator[Event]:
        """This job's events so far, which the console sees too."""
        events = read_log(self._run_dir, _STEPS_REPLAYED)
        for event in itertools.dropwhile(lambda event: event.get("job") != self._job, events):
            self._tell(event)
            yield event

    def _is_news(self, event: Event) -> bool:
        if event["event"] not in _REPEATED:
            return True
        key = (event["event"], *(event[name] for name in _REPEATED[event["event"]]))
        news = key not in self._seen
        self._seen.add(key)
        return news
