"""Keeps DNS out of recovery.

torch's store looks up the name of each address that it connects to, only to have it for messages,
and a dropped query stalls the connection for 5 s. It stops for good after one lookup has failed.
So one is made to fail, in a thread whose resolver sends nothing; forks inherit the result.

torch has no setting for this, and glibc's `RES_OPTIONS` would stop every lookup of the process.
The state of one thread's resolver is public, in <resolv.h>. tests/unit/test_lookups.py shows that
the change to it is needed, and that other lookups still work.
"""

import contextlib
import ctypes
import functools
import os
import socket
import threading
from datetime import timedelta

from torch.distributed import DistError, TCPStore


@functools.cache
def stop_reverse_lookups() -> None:
    """Call while the process has one thread: it hides torch's warning by replacing stderr."""
    stderr = os.dup(2)
    try:
        with open(os.devnull, "w") as null, socket.create_server(("127.0.0.1", 0)) as listener:
            os.dup2(null.fileno(), 2)
            thread = threading.Thread(target=_fail_one, args=listener.getsockname()[1:])
            thread.start()
            listener.settimeout(1)
            with contextlib.suppress(TimeoutError):
                listener.accept()[0].close()
        thread.join()
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _fail_one(port: int) -> None:
    _stop_queries_of_this_thread()
    with contextlib.suppress(DistError):
        TCPStore("127.0.0.1", port, timeout=timedelta(milliseconds=1))


def _stop_queries_of_this_thread() -> None:
    libc = ctypes.CDLL(None)
    with contextlib.suppress(AttributeError):  # not glibc
        libc["__res_init"]()
        state = libc["__res_state"]
        state.restype = ctypes.POINTER(ctypes.c_int)
        state()[1] = 0  # `retry`, the second int of `struct __res_state`
