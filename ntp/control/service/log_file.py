"""The event log as the controller writes it: from a thread, so that no decision waits for it."""

import contextlib
import math
import time
from collections.abc import Callable
from pathlib import Path

from ntp.background import Background
from ntp.control.service.channel import DeposedError
from ntp.errors import UsageError
from ntp.goodput.console import summary
from ntp.goodput.events import FILE_NAME, Event, EventLog
from ntp.goodput.folder import RunFolder
from ntp.goodput.ledger import Ledger
from ntp.goodput.reader import UNFIT, Reader

_MOST_WAITING = 200_000  # lines
_LINES_AT_ONCE = 500  # of the earlier log, read at each tick for the running goodput
_OF_LAYOUT = ("degrees", "stage_degrees", "seats", "idle")
_SYNC_EVERY_S = 1.0  # a host that dies loses its NFS cache


class LogFile:
    """Lines wait in memory while the disk is stuck, and are lost while it is full."""

    def __init__(
        self, folder: RunFolder, check_term: Callable[[], None], say: Callable[[str], None]
    ) -> None:
        self._folder, self._check_term, self._say = folder, check_term, say
        self.tasks = Background("ntp-log", _MOST_WAITING)
        self._syncs = Background("ntp-log-sync", 1)
        self._log: EventLog | None = None
        self._heading: dict[str, Event] = {}  # what a rotated log begins with
        self._ledger = Ledger()  # of all launches
        self._backlog: Reader | None = Reader(Path(folder.handle, FILE_NAME), self._ledger.add)
        self._failed = False
        self._sync_at = math.inf
        self.goodput: float | None = None  # None while a long log is still being read

    def write(self, event: Event) -> None:
        if not self.tasks.submit(lambda: self._append(event)):
            self._lose(f"the disk of {self._folder.name} does not answer")

    def remember(self, event: Event) -> None:
        """Of each event in the log, in order."""
        if event["event"] in ("start", "model"):
            self._heading[event["event"]] = event
        elif (start := self._heading.get("start")) is not None and event["event"] != "step":
            self._heading["start"] = start | _lasting(event, start)

    def tick(self) -> None:
        if not self.tasks.busy_s:
            self.tasks.submit(lambda: self._catch_up(_LINES_AT_ONCE))
        if time.monotonic() >= self._sync_at and self._syncs.submit(self._sync):
            self._sync_at = math.inf

    def _append(self, event: Event) -> None:
        try:
            self._opened(event["time"]).write(event)
            self._sync_at = min(self._sync_at, time.monotonic() + _SYNC_EVERY_S)
        except DeposedError:
            return
        except OSError as error:
            self._lose(error.strerror or str(error))
        self.remember(event)
        if self._backlog is None:
            with contextlib.suppress(*UNFIT):
                self._ledger.add(event)
        if event["event"] == "end" and not event["exit_code"]:
            self._catch_up(math.inf)
            if self._ledger.steps:
                self._say(summary(self._ledger))

    def _opened(self, now: float) -> EventLog:
        if self._log is None or self._log.was_rotated():
            self._check_term()  # a successor replaces the file, so that this one cannot write
            old, self._log = self._log, EventLog(self._folder.path())
            if old is not None:
                old.close()
                self._backlog = None
            if old is not None or not self._log.size:
                for event in self._heading.values():
                    self._log.write(event | {"time": now, "continued": True})
        return self._log

    def _lose(self, why: str) -> None:
        if not self._failed:
            self._say(f"warning: events are being lost: {why}")
        self._failed = True

    def _sync(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            if self._log is not None:
                self._log.sync()

    def _catch_up(self, most_lines: float) -> None:
        with contextlib.suppress(OSError, UsageError):
            if self._backlog is not None and self._backlog.read(most_lines):
                self._backlog = None
        if self._backlog is None:
            self.goodput = self._ledger.goodput


def _lasting(event: Event, start: Event) -> Event:
    """What it changes in the `start` that a rotated log begins with."""
    kind, named = event["event"], [event.get("worker")]
    drained, quarantined = (start.get(key, []) for key in ("drained", "quarantined"))
    if kind == "layout":
        return {key: event[key] for key in _OF_LAYOUT if key in event}
    if kind == "drain":
        return {"drained": drained + named}
    if kind == "corruption" or (kind == "probe" and event.get("quarantined")):
        return {"quarantined": quarantined + list(event.get("culprits", named))}
    if kind == "restore":
        lists = {"drained": drained, "quarantined": quarantined}
        return {key: [x for x in workers if x not in named] for key, workers in lists.items()}
    return {}
