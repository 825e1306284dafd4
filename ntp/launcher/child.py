"""Child processes that cannot outlive their supervisor, and whose own children cannot either.

Each child leads a process group, and holds the reading end of a pipe that only the supervisor can
write to. However the supervisor ends, the pipe closes and the kernel kills the group.
"""

import contextlib
import ctypes
import fcntl
import os
import select
import signal
import traceback
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NoReturn

from ntp import forks, private
from ntp.config.settings import NOTICES
from ntp.launcher import death_pipe, output
from ntp.waiting import poll_until

_PR_SET_PDEATHSIG = 1


class Child:
    """A forked process, and the process group that it leads."""

    _descriptors: ClassVar[set[int]] = set()  # the supervisor's own, which no child may keep

    def __init__(self, main: Callable[[], int], with_death_pipe: bool = False) -> None:
        """Fork, and exit with what `main` returns. The caller has no other thread.

        `with_death_pipe` costs the child a thread, and lets `dying` know of its death early.
        """
        output.flush()
        supervisor = os.getpid()
        parent_pipe, self._parent_pipe = os.pipe()
        ends: tuple[int | None, int | None] = os.pipe() if with_death_pipe else (None, None)
        self.death_fd, far_end = ends
        self._descriptors.update(fd for fd in (self._parent_pipe, self.death_fd) if fd is not None)
        self.pid = forks.fork()
        if self.pid == 0:
            self._become_child(supervisor, parent_pipe, far_end, main)
        self._close(parent_pipe, far_end)
        self._coming_code: int | None = None
        with contextlib.suppress(OSError):  # the child does the same; either may come first
            os.setpgid(self.pid, self.pid)
        self.exit_code: int | None = None  # negative for a signal
        self.pidfd: int | None = None  # readable at its death; without one, it is found by polling
        with contextlib.suppress(OSError, AttributeError):
            self.pidfd = os.pidfd_open(self.pid)
            self._descriptors.add(self.pidfd)

    def poll(self) -> int | None:
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        if self.exit_code is None and os.waitid(os.P_PID, self.pid, flags) is not None:
            self.kill()  # until it is reaped, its id cannot be given to another group
            self.exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            self._close(self._parent_pipe, self.pidfd, self.death_fd)
            self.pidfd = self.death_fd = None
        return self.exit_code

    def dying(self) -> bool:
        """Whether it is dead or exiting, so that `fate` is known. It may still hold its device."""
        if self.death_fd is not None:
            watch = select.poll()
            watch.register(self.death_fd)
            if watch.poll(0):
                self._close(self.death_fd)
                self.death_fd, self._coming_code = None, death_pipe.coming_exit_code(self.pid)
        return self._coming_code is not None or self.poll() is not None

    def kill(self) -> None:
        if self.exit_code is None:
            for send in (os.killpg, os.kill):
                with contextlib.suppress(ProcessLookupError):
                    send(self.pid, signal.SIGKILL)

    def abandon(self, timeout_s: float = 1.0) -> None:
        """Kill and reap it. A process stuck in a driver may not die, so the wait is bounded."""
        self.kill()
        self.wait(timeout_s)

    def wait(self, timeout_s: float) -> int | None:
        poll_until(lambda: self.poll() is not None, timeout_s, 0.005)
        return self.exit_code

    @property
    def fate(self) -> str:
        code = self._coming_code if self.exit_code is None else self.exit_code
        assert code is not None
        if code >= 0:
            return f"exited with code {code}"
        names = {int(known): known.name for known in signal.Signals}
        return f"killed by {names.get(-code, f'signal {-code}')}"

    def _close(self, *descriptors: int | None) -> None:
        for descriptor in descriptors:
            if descriptor is not None:
                self._descriptors.discard(descriptor)
                os.close(descriptor)

    def _become_child(
        self, supervisor: int, parent_pipe: int, death_fd: int | None, main: Callable[[], int]
    ) -> NoReturn:
        code = 1
        try:
            os.setpgid(0, 0)
            self._close(*self._descriptors)
            _handle((signal.SIGINT,), signal.SIG_DFL)
            disregard_notices()
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it prints from the background
            fcntl.fcntl(parent_pipe, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(parent_pipe, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(parent_pipe, fcntl.F_SETFL, os.O_ASYNC)
            os.set_inheritable(parent_pipe, True)
            # In case the script forked something else that keeps the pipe open.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            private.clear_exit_handlers()  # the script's are the launching process's to run
            if death_fd is not None:
                death_pipe.hold(death_fd)
            if os.getppid() == supervisor:
                code = main()
        except BaseException:
            traceback.print_exc()
        finally:
            leave(code)


def leave(code: int) -> NoReturn:
    """Exit without destructors, which would wait for peers that may be gone."""
    try:
        if code == 0:
            private.run_exit_handlers()
        output.flush(drain=True)
    finally:
        os._exit(code)


def disregard_notices() -> None:
    """A scheduler may send its notice to every process. It is the supervisor's to act on."""
    numbers = (*NOTICES, signal.SIGHUP)
    _handle(numbers, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: _handle(numbers, signal.SIG_DFL))


def _handle(numbers: Iterable[int], handler: Any) -> None:
    """A signal that the launcher ignores stays ignored."""
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)
