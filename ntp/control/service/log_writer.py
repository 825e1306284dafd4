"""The controller's lines in the event log and on the terminal."""

import contextlib
import itertools
import time
from collections.abc import Callable
from typing import Any

from ntp.background import Background
from ntp.control.controller.log_events import History, next_to_log
from ntp.control.service.channel import DeposedError
from ntp.control.service.log_file import LogFile
from ntp.goodput.console import Console
from ntp.goodput.events import Event, read_log, take_over_log
from ntp.goodput.folder import RunFolder
from ntp.goodput.reader import UNFIT
from ntp.terminal import say

_STEPS_REPLAYED = 16  # of each run of them, while training may be waiting for the new controller
_MOST_LINES = 10_000  # that wait for the terminal
_REPLAY_S = 2.0  # a new controller waits no longer for the log
_FLUSH_S = 0.05
_STUCK_S = 5.0
# A new controller is told of these again. The fields say which occurrence an event is of.
_REPEATED = {
    "worker": ("worker", "incarnation"),
    "gpu": ("worker", "incarnation"),
    "ready": ("worker", "incarnation"),
    "lost": ("worker", "incarnation"),
    "probe": ("worker", "incarnation", "passed"),
    "health": ("worker", "reading", "time"),
    "interlude": ("time",),
    "model": (),
    "resume": ("step",),
    "fault": ("index", "step", "firing"),
}


class LogWriter:
    """Neither the disk nor the terminal holds up its caller."""

    def __init__(self, folder: RunFolder, check_term: Callable[[], None]) -> None:
        self._folder, self._check_term = folder, check_term
        self._terminal = Background("ntp-console", _MOST_LINES)
        self._file = LogFile(folder, check_term, self._say)
        self._console = Console()
        self._seen: set[tuple[Any, ...]] = set()
        self._name, self._stuck = folder.name, False

    @property
    def goodput(self) -> float | None:
        return self._file.goodput

    def take_over(self, start: Event, term: int, next_step: int, generation: int) -> History:
        """Go on with an earlier controller's log. `next_step` is for one that cannot be read."""
        found: list[list[Event]] = []
        self._file.tasks.submit(lambda: found.append(self._replay(start, term)))
        self._file.tasks.wait(_REPLAY_S)
        for event in found[0] if found else [start]:
            self._tell(event)
            self._is_news(event)
        next_step = next_to_log(found[0] if found else (), generation, next_step)
        if found and not found[0]:
            self.write("start", **start)
        return History(next_step, frozenset(key[1] for key in self._seen if key[0] == "fault"))

    def write(self, kind: str, /, **fields: Any) -> None:
        event = {"event": kind, "time": time.time(), **fields}
        if self._is_news(event):
            for line in self._tell(event):
                self._say(line)
            self._file.write(event)

    def tick(self) -> None:
        stuck, self._stuck = self._stuck, self._file.tasks.busy_s >= _STUCK_S
        if self._stuck and not stuck:
            message = f"the disk of run.dir has not answered for {_STUCK_S:g} s; events wait for it"
            self.write("warning", message=message)
        with contextlib.suppress(OSError):
            if (name := self._folder.present_name()) != self._name:
                self._name, what = name, f"was moved to {name}, and the job goes on there"
                if name.endswith(" (deleted)"):
                    what = "was deleted, and the job can save nothing more"
                self.write("warning", message=f"run.dir={self._folder.name} {what}")
        self._file.tick()

    def flush(self) -> None:
        """So that a controller which dies has, as a rule, logged all that it published."""
        self._file.tasks.wait(_FLUSH_S)

    def close(self, stuck_s: float) -> None:
        """At the job's end: wait for the lines that are left, unless one takes that long."""
        if not self._file.tasks.drain(stuck_s):
            self._say("warning: the last events are lost, as the disk of run.dir does not answer")
        self._terminal.drain(_STUCK_S)

    def _say(self, line: str) -> None:
        self._terminal.submit(lambda: say(line))

    def _tell(self, event: Event) -> list[str]:
        with contextlib.suppress(*UNFIT):  # a figure out of all range
            return list(self._console.lines(event))
        return []

    def _replay(self, start: Event, term: int) -> list[Event]:
        """This job's events so far."""
        events = [start]
        with contextlib.suppress(OSError, DeposedError):
            take_over_log(self._folder.path(), term, self._check_term)
            logged = read_log(self._folder.path(), _STEPS_REPLAYED)
            events = list(itertools.dropwhile(lambda x: x.get("job") != start["job"], logged))
        for event in events:
            self._file.remember(event)
        return events

    def _is_news(self, event: Event) -> bool:
        if event["event"] not in _REPEATED:
            return True
        key = (event["event"], *(event[name] for name in _REPEATED[event["event"]]))
        news = key not in self._seen
        self._seen.add(key)
        return news
