"""Runs a contender as a job of its own, in a network that has nothing but loopback."""

import contextlib
import ctypes
import fcntl
import gc
import importlib
import os
import signal
import socket
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ntp.hardware.heap import keep_freed_memory
from ntp.launcher.child import Child

_NEW_UTS, _NEW_USER, _NEW_NET = 0x04000000, 0x10000000, 0x40000000
_SIOCSIFFLAGS, _UP = 0x8914, 0x41


@contextlib.contextmanager
def running(main: Callable[[], object], folder: Path) -> Iterator[Child]:
    """Every contender gets what ntp gives itself: shared imports, and `tune_worker`."""

    def isolated() -> int:
        log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for stream in (1, 2):
            os.dup2(log, stream)
        _isolate()
        os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "no_proxy": "*"}
        gc.freeze()
        main()
        return 0

    importlib.import_module("torch._dynamo")
    folder.mkdir(parents=True)
    job = Child(isolated)
    try:
        yield job
    except Exception as error:
        error.add_note(f"The end of its output:\n{(folder / 'log').read_text()[-3000:]}")
        raise
    finally:
        send(family(job.pid) if job.poll() is None else [], signal.SIGSTOP, signal.SIGKILL)
        job.abandon()


def tune_worker() -> None:
    """As an ntp worker on a CPU is. The scheduler makes collectives up to four times faster."""
    keep_freed_memory()
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def family(pid: int) -> list[int]:
    """It and its descendants."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
    found = [pid]
    for member in found:
        found += [child for child, parent in parents.items() if parent == member]
    return found


def send(pids: list[int], *numbers: int) -> None:
    for number in numbers:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


def until(job: Child, done: Callable[[], object], what: str, poll_s: float = 0.05) -> None:
    deadline = time.monotonic() + 90
    while not done():
        if job.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"a contender ended or hung before {what}")
        time.sleep(poll_s)


def _isolate() -> None:
    """torchrun's and torchft's servers listen on every interface, and go by the host's name."""
    user, group, libc = os.geteuid(), os.getegid(), ctypes.CDLL(None, use_errno=True)
    if libc.unshare(_NEW_NET | _NEW_UTS | (_NEW_USER if user else 0)):
        raise OSError(ctypes.get_errno(), "the peers need network namespaces (try `unshare -rn`)")
    if user:
        maps = {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}
        for name, text in maps.items():
            Path("/proc/self", name).write_text(text)
    socket.sethostname("localhost")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _UP))
