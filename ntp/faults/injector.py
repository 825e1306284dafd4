"""Fires the faults of `faults.inject` at their step and phase."""

import os
import signal
from collections.abc import Callable, Sequence

import torch

from ntp.config.settings import OCCASIONAL_PHASES, Fault


class Injector:
    """One worker's faults.

    `claim(index, step)` records a firing for the whole job, and says whether the fault was still
    due: the count must outlive this process, whose replacement may meet the same step.
    """

    def __init__(
        self, faults: Sequence[Fault], worker: int, claim: Callable[[int, int], bool]
    ) -> None:
        self._faults = {i: fault for i, fault in enumerate(faults) if fault.worker == worker}
        self._claim = claim
        self.step = 0
        self.stepping = False

    def reach(self, phase: str) -> None:
        for index, fault in list(self._faults.items()):
            if phase in OCCASIONAL_PHASES:
                due = self.step >= fault.step
            else:
                due = self.stepping and self.step == fault.step
            if not due or fault.phase != phase:
                continue
            if not self._claim(index, self.step):
                self._faults.pop(index, None)
            elif fault.kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            else:
                raise torch.AcceleratorError("CUDA error: unspecified launch failure (injected)")
