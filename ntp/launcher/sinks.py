"""Starts and restarts the wandb and Prometheus processes, on the host of the controller."""

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from ntp.config.settings import NOTICES, Config
from ntp.goodput.events import FILE_NAME
from ntp.goodput.folder import RunFolder
from ntp.goodput.sink import EXPLAINED, FINISH
from ntp.launcher.child import Child
from ntp.terminal import say

FINISH_S, HURRIED_S = 30.0, 3.0  # at the job's end; and after Ctrl-C, or a preemption's grace
_FIRST_WAIT_S, _LONGEST_WAIT_S = 2.0, 600.0
_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from ntp.goodput.sink import main; main(*sys.argv[2:])"
)


@dataclass
class _Sink:
    kind: str
    arguments: list[str]
    child: Child | None = None
    due: float = 0.0
    wait_s: float = _FIRST_WAIT_S


class Sinks:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._folder, self._name, prometheus = folder, folder.name, config.prometheus
        self._sinks = []
        if config.wandb.project is not None:
            self._sinks.append(_Sink("wandb", [config.wandb.project]))
        if prometheus.port is not None:
            self._sinks.append(_Sink("prometheus", [prometheus.host, str(prometheus.port)]))

    @property
    def children(self) -> list[Child]:
        return [sink.child for sink in self._sinks if sink.child is not None]

    def keep(self, wanted: bool, warn: Callable[[str], None]) -> None:
        """Never waits. One that fails is started again, after twice as long each time."""
        now, before = time.monotonic(), self._name
        wanted = self._find_folder() and wanted
        for sink in self._sinks:
            if (child := sink.child) is None:
                if wanted and now >= sink.due:
                    self._try_to_start(sink, warn)
            elif child.poll() is not None:
                if wanted:
                    how = "stopped" if child.exit_code == EXPLAINED else f"ended ({child.fate})"
                    warn(f"the {sink.kind} sink {how}, and starts again in {sink.wait_s:g} s")
                    sink.due, sink.wait_s = now + sink.wait_s, min(_LONGEST_WAIT_S, 2 * sink.wait_s)
                sink.child = None
            elif not wanted:
                child.kill()
            elif self._name != before:  # or it would read the log of whatever takes the old name
                child.abandon()
                sink.child = None

    def finish(self, wanted: bool, hurried: Callable[[], bool]) -> None:
        """wandb's is started if it is not running, as nothing else would send the last lines."""
        began = time.monotonic()
        for sink in self._sinks if self._find_folder() and wanted else ():
            if sink.kind == "wandb" and (sink.child is None or sink.child.poll() is not None):
                self._try_to_start(sink, lambda text: say(f"warning: {text}"))
        for child in self.children:
            if child.poll() is None:
                os.kill(child.pid, FINISH)
        for sink in self._sinks:
            while sink.child is not None and sink.child.wait(0.1) is None:
                if time.monotonic() - began >= (HURRIED_S if hurried() else FINISH_S):
                    late = f"the {sink.kind} sink did not finish in time"
                    say(f"warning: {late}; the log has everything")
                    break

    def _find_folder(self) -> bool:
        """Notes its present name, and returns whether it still has one."""
        self._name = self._folder.present_name()
        return not self._name.endswith(" (deleted)")

    def _try_to_start(self, sink: _Sink, warn: Callable[[str], None]) -> None:
        try:
            sink.child = _start(sink, f"{self._name}/{FILE_NAME}")
        except OSError as error:
            warn(f"the {sink.kind} sink cannot start: {error.strerror}")
            sink.due = time.monotonic() + _LONGEST_WAIT_S


def _start(sink: _Sink, log: str) -> Child:
    def execute() -> int:
        for number in (*NOTICES, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that nothing can prompt
        os.dup2(2, 1)
        path = json.dumps(list(map(str, sys.path)))
        words = [path, sink.kind, log, *sink.arguments]
        os.execv(sys.executable, [sys.executable, "-c", _PROGRAM, *words])

    before = signal.pthread_sigmask(signal.SIG_BLOCK, [FINISH])
    try:
        return Child(execute)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
