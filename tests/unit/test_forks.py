"""A fork that is killed takes no lock with it."""

import multiprocessing
import os
import signal

from tqdm.auto import tqdm
from tqdm.std import TqdmDefaultWriteLock

from ntp.launcher.child import Child


def test_killed_while_it_draws_a_progress_bar():
    def die_drawing():
        with tqdm.get_lock():
            os.kill(os.getpid(), signal.SIGKILL)

    def script():
        TqdmDefaultWriteLock.mp_lock = multiprocessing.RLock()  # and not that of other tests
        tqdm.set_lock(lock := TqdmDefaultWriteLock())  # as after loading a dataset
        assert Child(die_drawing).wait(60) == -signal.SIGKILL
        return 0 if lock.mp_lock.acquire(block=False) else 3

    assert Child(script).wait(60) == 0
