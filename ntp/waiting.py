"""Waits with a deadline, for what offers none of its own."""

import fcntl
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import IO, Any

_SLICE_S = 0.5


def poll_until(condition: Callable[[], object], timeout_s: float, every_s: float = 0.02) -> bool:
    """Returns whether the condition came true in time. It is tried at least once."""
    deadline = time.monotonic() + timeout_s
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(every_s)
    return bool(holds)


def try_lock(file: IO[bytes]) -> bool:
    """Take the file's exclusive lock, unless another has it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def call_within(timeout_s: float, call: Callable[[], Any], name: str) -> Future[Any]:
    """Run it in a thread, which is gone once the result is done, so that a fork may follow."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    slices = math.ceil(timeout_s / _SLICE_S)  # counted, since the process may be suspended
    for _ in range(slices):
        thread.join(timeout_s / slices)
        if not thread.is_alive():
            break
    return future
