"""Times a device's work, with CUDA events or the host's clock. A mark never blocks."""

import contextlib
import os
import threading
import time
from typing import Any

import torch


class Timer:
    def __init__(self, device: torch.device, paced: bool) -> None:
        self._cuda = device.type == "cuda"
        self._queue: int | None = None
        if not (self._cuda or paced):  # workers share the cores, and a wait for one is not work
            with contextlib.suppress(OSError):
                path = f"/proc/self/task/{threading.get_native_id()}/schedstat"
                self._queue = os.open(path, os.O_RDONLY)

    def mark(self) -> Any:
        if self._cuda:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            return event
        queued_ns = 0 if self._queue is None else int(os.pread(self._queue, 96, 0).split()[1])
        return time.monotonic() - queued_ns / 1e9

    def seconds(self, start: Any, stop: Any) -> float:
        """Once the device has passed both."""
        return start.elapsed_time(stop) / 1000 if self._cuda else max(0.0, stop - start)
