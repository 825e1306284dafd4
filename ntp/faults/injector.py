"""Fires the faults of `faults.inject`."""

import os
import signal
import threading
import time
from collections.abc import Callable

import torch
from torch import Tensor

from ntp.config.settings import OCCASIONAL_PHASES, Config, Fault
from ntp.layout.samples import derive_seed


class Injector:
    """One worker's faults.

    `claim(index, fault, step)` records a firing for the whole job, and says whether the fault was
    still due: the count must outlive this process, whose replacement may meet the same step.
    `damage` carries out the kinds that reach into the model, the groups or the host.
    """

    def __init__(
        self,
        config: Config,
        worker: int,
        launched: float,
        step: Callable[[], int],
        claim: Callable[[int, Fault, int], bool],
        damage: Callable[[Fault], None],
    ) -> None:
        faults = enumerate(config.faults.inject)
        self._faults = {index: fault for index, fault in faults if fault.worker in (worker, None)}
        self._config, self._worker, self._launched, self._claim = config, worker, launched, claim
        self._step, self._damage = step, damage
        self._tried: dict[int, int] = {}  # each fault's latest step
        self.poisoned = False  # the next backward pass is to make a non-finite gradient

    @property
    def armed(self) -> bool:
        return bool(self._faults) or self.poisoned

    def reach(self, phase: str) -> None:
        """Fire any fault that is due in this phase."""
        for index, fault in list(self._faults.items()):
            step = self._step()
            untried = fault.phase == phase and self._tried.get(index) != step
            if untried and self._due(index, fault, step):
                self._tried[index] = step
                if self._claim(index, fault, step):
                    self._fire(fault)
                elif fault.rate is None:
                    self._faults.pop(index, None)

    def _due(self, index: int, fault: Fault, step: int) -> bool:
        occasional = fault.phase in OCCASIONAL_PHASES
        if fault.rate is not None:
            seed = self._config.run.seed
            draw, victim = (derive_seed(seed, part, index, step) for part in ("when", "who"))
            chosen = (
                fault.worker is not None or victim % self._config.layout.workers == self._worker
            )
            return chosen and draw / 2**63 < fault.rate
        if fault.time_s is not None:
            return time.time() >= self._launched + fault.time_s
        assert fault.step is not None
        return step >= fault.step if occasional or fault.kind == "slow" else step == fault.step

    def _fire(self, fault: Fault) -> None:
        match fault.kind:
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "hang":
                threading.Event().wait()
            case "slow":
                time.sleep(fault.delay_s)
            case "nonfinite":
                self.poisoned = True
            case "device_error":
                raise torch.AcceleratorError("CUDA error: unspecified launch failure (injected)")
            case _:
                self._damage(fault)


def flip_bit(values: Tensor) -> None:
    """In the first element. In a float it is high in the mantissa: wrong, and still finite."""
    first = values[(0,) * values.dim()].view(1).view(torch.uint8)
    first[max(0, len(first) - 2)].bitwise_xor_(8)
