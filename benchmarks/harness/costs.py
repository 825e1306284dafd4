"""CPU time that goes to a runtime and not to training, which is far steadier than a step's time."""

import functools
import os
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ntp.job.passes import Passes


class Costs:
    """In a worker. Training is the forward pass, the backward pass and the optimizer's step.

    What ntp does at the edges of blocks, inside the passes, is counted as its own.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._own = [True]  # a stack
        self.reset()
        model.forward = self.counted_as(model.forward, own=False)
        torch.autograd.backward = self.counted_as(torch.autograd.backward, own=False)
        optimizer.step = self.counted_as(optimizer.step, own=False)
        for edge in ("before_forward", "after_backward"):
            setattr(Passes, edge, self.counted_as(getattr(Passes, edge), own=True))

    def reset(self) -> None:
        self._own_s, self._since, self._threads_s = 0.0, time.thread_time(), _python_threads_s()

    def read(self) -> dict[str, float]:
        return {"own_s": self._own_s, "threads_s": _python_threads_s() - self._threads_s}

    def _charge(self) -> None:
        since, self._since = self._since, time.thread_time()
        self._own_s += (self._since - since) * self._own[-1]

    def counted_as(self, call: Callable[..., Any], own: bool) -> Callable[..., Any]:
        @functools.wraps(call)
        def counted(*arguments: Any, **options: Any) -> Any:
            self._charge()
            self._own.append(own)
            try:
                return call(*arguments, **options)
            finally:
                self._charge()
                self._own.pop()

        return counted


def helpers_s(pids: Iterable[int]) -> float:
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)  # as clock_getcpuclockid


def _python_threads_s() -> float:
    """Of all but the training thread and gloo's, those that have ended included."""
    python = {str(thread.native_id) for thread in threading.enumerate()}
    python.add(str(threading.get_native_id()))  # after a fork, its `native_id` is the parent's
    native = [Path("/proc/self/task", t, "schedstat") for t in os.listdir("/proc/self/task")]
    native_ns = sum(int(p.read_text().split()[0]) for p in native if p.parent.name not in python)
    return time.process_time() - time.thread_time() - native_ns / 1e9
