"""Starting a worker or a probe: by fork, or by running the script again where a fork won't do."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict

import torch

from ntp.comm.store import Address
from ntp.control.service.assignment import Assignment, Host, JobStart
from ntp.errors import UsageError
from ntp.goodput.folder import RunFolder
from ntp.launcher.child import Child

_VARIABLE = "NTP_ASSIGNMENT"


def inherited_assignment() -> Assignment | None:
    """That of this process, if it is a script that a supervisor ran again."""
    fields = json.loads(os.environ.get(_VARIABLE, "{}"))
    if fields.pop("pid", None) != os.getpid():
        return None
    parts = {"address": Address, "job_start": JobStart, "host": Host, "folder": RunFolder}
    return Assignment(**fields | {name: cls(**fields[name]) for name, cls in parts.items()})


Main = Callable[[Assignment], int]


class Spawner:
    def __init__(self, main: Main, setting: str, device_kind: str, timeout_s: float) -> None:
        self._main = main
        self.device_kind = device_kind
        self._directory = os.getcwd()
        self._fork = setting == "fork" or (setting == "auto" and _can_fork(device_kind, timeout_s))
        if not self._fork and sys.argv[0] in ("", "-"):
            raise UsageError(
                "Workers cannot be forked from this process, and it has no script to run again. "
                "Save the program as a file, or call ntp.run before anything touches CUDA."
            )

    def start(self, assignment: Assignment) -> Child:
        if self._fork:
            return Child(lambda: self._main(assignment), with_death_pipe=not assignment.probe)
        return Child(lambda: self._execute(assignment))

    def _execute(self, assignment: Assignment) -> int:
        os.environ[_VARIABLE] = json.dumps({**asdict(assignment), "pid": os.getpid()})
        os.chdir(self._directory)
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _can_fork(device_kind: str, timeout_s: float) -> bool:
    """CUDA, autograd's device threads and an OpenMP pool do not survive a fork."""
    if os.environ.get("OMP_NUM_THREADS", "1") != "1" or torch.cuda.is_initialized():
        return False

    def try_it() -> int:  # even `torch.cuda.is_available()` spoils a fork, and leaves no sign
        try:
            if device_kind == "cuda":
                torch.cuda.init()
            with torch.enable_grad():
                torch.ones((), device="cpu", requires_grad=True).square().backward()
        except RuntimeError:
            return 1
        return 0

    child = Child(try_it)
    works = child.wait(timeout_s) == 0
    child.abandon()
    return works
