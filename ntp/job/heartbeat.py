"""A worker's heartbeat. It beats while the process runs, and says whether the training does."""

import contextlib
import faulthandler
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from torch.distributed import DistError

from ntp.control.protocol.messages import Beat
from ntp.control.service.channel import Channel

# A value that changes with any progress; what the worker waits for; whether it is in a steady step.
Pulse = Callable[[], tuple[object, str | None, bool]]


def start_heartbeat(channel: Channel, who: tuple[int, int], every_s: float, pulse: Pulse) -> None:
    def beat() -> None:
        seen, since = None, time.monotonic()
        with contextlib.suppress(DistError):  # the store is gone, and so is the job
            while True:
                mark, waiting_for, steady = pulse()
                if (mark, waiting_for, steady) != seen:
                    seen, since = (mark, waiting_for, steady), time.monotonic()
                channel.send(Beat(*who, time.monotonic() - since, waiting_for, steady))
                time.sleep(every_s)

    threading.Thread(target=beat, name="ntp-heartbeat", daemon=True).start()


def leave_evicted(run_dir: str, who: tuple[int, int]) -> NoReturn:
    """Say where every thread was, and run no more of the user's code."""
    with (
        contextlib.suppress(OSError),
        Path(run_dir, "stacks-{}.{}.txt".format(*who)).open("w") as file,
    ):
        faulthandler.dump_traceback(file, all_threads=True)
    os._exit(1)
