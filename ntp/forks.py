"""Forks that may be killed at any moment, with no harm to the processes that are left."""

import os
import sys
import threading


def fork() -> int:
    if not (pid := os.fork()):
        unshare_locks()
    return pid


def unshare_locks() -> None:
    """tqdm, which datasets and transformers use, shares one semaphore among all forks.

    One that is killed while it draws a bar would keep that, and stop every other at its next bar.
    """
    if (module := sys.modules.get("tqdm.std")) is not None:
        lock, classes = threading.RLock(), [module.tqdm]
        while classes:  # each may have taken its own reference to it
            classes[-1].set_lock(lock)
            classes += classes.pop().__subclasses__()
