"""One policy's run: `ntp train`, and outages done to it from outside, by the clock.

The clock starts after a few healthy steps. An outage is a SIGKILL, and its end an `ntp restore`.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ntp.config.settings import Config
from ntp.errors import UsageError
from ntp.goodput.events import FILE_NAME, Event
from ntp.goodput.reader import Reader
from ntp.outages.sources import Outage

_WARM_STEPS, _MOST_WARM_STEPS = 5, 20
_POLL_S = 0.02
_STOP_S = 30.0
_PR_SET_PDEATHSIG = 1
_FOR_GOOD = 10**9


class TrialError(Exception):
    """The job ended by itself, or never trained."""


@dataclass(frozen=True)
class Setup:
    config: Config
    overrides: tuple[str, ...]
    outages: tuple[Outage, ...]
    span_s: float
    restart_waits: bool
    restore: Callable[[Path, int], object]


@dataclass(frozen=True)
class TrialRun:
    began: float  # Unix time at which the clock started
    stopped: bool  # at the end, so that what it had not saved was lost


class Trial:
    """Runs `ntp train` under one policy, and kills and restores its workers on schedule."""

    def __init__(self, setup: Setup, policy: str, folder: Path) -> None:
        self._setup, self._policy, self._folder = setup, policy, folder
        self._shape, self._output = setup.config.layout, folder.with_suffix(".txt")
        self._job: subprocess.Popen[bytes] | None = None
        self._groups: list[int] = []  # the stage groups that it was launched on
        self._pids: dict[int, int] = {}  # of the workers that are yet to be killed
        self._killed: set[int] = set()
        self._lost: set[int] = set()  # as the job has logged
        self._steps = 0
        self._reader = Reader(folder / FILE_NAME, self._on_event)

    def run(self) -> TrialRun:
        self._folder.mkdir()
        try:
            self._launch(self._usable(set()))
            deadline = time.monotonic() + self._setup.config.recovery.start_timeout_s
            every, steps = self._setup.config.checkpoint.every, _WARM_STEPS
            if 0 < every <= _MOST_WARM_STEPS:  # so that a restart undoes no step from before
                steps = -(-steps // every) * every + 1
            while self._steps < steps:
                self._follow()
                if time.monotonic() > deadline:
                    raise TrialError(f"it took no {steps} steps in recovery.start_timeout_s")
            began, zero, before = time.time(), time.monotonic(), -1.0
            while (now := time.monotonic() - zero) < self._setup.span_s:
                outages = (o for o in self._setup.outages if o.start_s <= now)
                # One that came and went since the last look still counts.
                current = (o for o in outages if now < o.end_s or before < o.start_s)
                down = {worker for outage in current for worker in outage.workers}
                self._restart(down) if self._policy == "restart" else self._go_on(down)
                before = now
                self._follow()
            return TrialRun(began, stopped=self._job is None)
        finally:
            self._stop(signal.SIGINT)

    def _go_on(self, down: set[int]) -> None:
        for worker in down & self._pids.keys():
            self._kill(self._pids.pop(worker))
            self._killed.add(worker)
        for worker in (self._killed & self._lost) - down:
            self._setup.restore(self._folder, worker)
            self._killed.remove(worker)
            self._lost.remove(worker)

    def _restart(self, down: set[int]) -> None:
        """As a static job does: any loss ends it, and it starts again on whole stage groups."""
        damaged = {worker // self._shape.tp for worker in down}
        if damaged.intersection(self._groups):
            self._stop(signal.SIGKILL)
        whole = self._usable(damaged)
        if self._job is None and whole and not (damaged and self._setup.restart_waits):
            self._launch(whole)

    def _usable(self, damaged: set[int]) -> list[int]:
        """As many whole groups as make full replicas. In a new launch any can take any stage."""
        stages = self._shape.stages
        whole = [group for group in range(self._shape.replicas * stages) if group not in damaged]
        return whole[: len(whole) // stages * stages]

    def _launch(self, groups: list[int]) -> None:
        settings = [
            *self._setup.overrides,
            *policy_settings(self._policy, self._setup.config),
            f"layout.replicas={len(groups) // self._shape.stages}",
            f"run.dir={self._folder}",
            f"train.steps={_FOR_GOOD}",
            f"recovery.rejoin_after_s={_FOR_GOOD}",
            f"recovery.max_attempts={_FOR_GOOD}",
        ]
        with self._output.open("ab") as output:
            self._job = subprocess.Popen(
                [sys.executable, "-m", "ntp", "train", *settings],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                preexec_fn=_end_with_parent,
            )
        self._groups = groups

    def _stop(self, number: int) -> None:
        job, self._job, self._groups = self._job, None, []
        if job is not None:
            job.send_signal(number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(_STOP_S)
            job.kill()
            job.wait()

    def _kill(self, pid: int) -> None:
        """Only while that id is still a child of the job's."""
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]
            if self._job is not None and int(parent) == self._job.pid:
                os.kill(pid, signal.SIGKILL)

    def _follow(self) -> None:
        time.sleep(_POLL_S)
        with contextlib.suppress(FileNotFoundError):
            self._reader.read()
        if self._job is not None and (code := self._job.poll()) is not None:
            said = self._output.read_text(errors="replace").rpartition("ntp: error: ")[2].strip()
            if code == 2:
                raise UsageError(said)
            raise TrialError(f"its job exited with code {code}: {said[-2000:]}")

    def _on_event(self, event: Event) -> None:
        if event["event"] == "step":
            self._steps += 1
        elif event["event"] == "worker":
            self._pids[event["worker"]] = event["pid"]
        elif event["event"] == "lost":
            self._lost.add(event["worker"])
            self._killed.add(event["worker"])  # also one that died by itself comes back


def policy_settings(policy: str, config: Config) -> list[str]:
    """A real driver stays on without a boost, since it also sets the cap."""
    unboosted = "power.max_ratio=1" if config.power.is_real else "power.driver=none"
    return {
        "restart": [unboosted, "snapshot.every=0"],
        "drop": [unboosted, f"layout.min_tp={config.layout.tp}"],
        "ntp": [unboosted],
        "boost": [],
    }[policy]


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
