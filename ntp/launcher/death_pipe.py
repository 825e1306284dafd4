"""A pipe that reports a worker's death before the kernel has freed its memory.

Its sockets close and its parent is told only after that, which takes longer than all the rest of a
recovery once the process is large. But only the last of its threads to end does the freeing. So one
idle thread keeps a pipe in a table of descriptors of its own, and the pipe closes when it ends.
If that thread is the last, or Linux is older than 5.17, the death is found in the usual way.
"""

import contextlib
import ctypes
import os
import signal
import threading
from pathlib import Path

_UNSHARE = 2  # CLOSE_RANGE_UNSHARE
_EXIT_CODE = 49  # in /proc/PID/stat, after the name


def hold(descriptor: int) -> None:
    """In the worker. From now on only a new thread has it, and no fork inherits it."""
    libc, moved = ctypes.CDLL(None), threading.Lock()

    def keep() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        own = hasattr(libc, "close_range") and libc.close_range(descriptor + 1, -1, _UNSHARE) == 0
        if own:
            libc.close_range(0, descriptor - 1, 0)
        moved.release()
        while own:
            libc.pause()

    moved.acquire()
    threading.Thread(target=keep, name="ntp-death-pipe", daemon=True).start()
    moved.acquire()
    os.close(descriptor)


def coming_exit_code(pid: int) -> int | None:
    """Once the pipe has closed: that of a process which is dying, unless it is 0."""
    with contextlib.suppress(OSError, IndexError, ValueError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        if fields[0] not in b"Tt":  # a stopped process has its signal there
            return os.waitstatus_to_exitcode(int(fields[_EXIT_CODE])) or None
    return None
