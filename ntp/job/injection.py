"""Injected faults that reach into a step or a host. A job with none runs nothing of this."""

import os
import signal

import torch
from torch import Tensor

from ntp.faults.injector import Injector, flip_bit
from ntp.job.passes import PassObserver
from ntp.parallel.model import ShardedModel


class FaultPoints(PassObserver):
    """The phases `forward` and `backward` come halfway through a pass, or else at its end."""

    def __init__(self, injector: Injector, model: ShardedModel) -> None:
        self._injector, self._middle = injector, model.own_regions[len(model.own_regions) // 2]

    def before_forward(self, region: int) -> None:
        if region >= self._middle:
            self._injector.reach("forward")

    def after_handover(self) -> None:
        self._injector.reach("handover")

    def before_backward(self, start: Tensor) -> Tensor:
        self._injector.reach("forward")
        poisoned, self._injector.poisoned = self._injector.poisoned, False
        return start * torch.inf if poisoned else start

    def after_backward(self, region: int) -> None:
        if region <= self._middle:
            self._injector.reach("backward")

    def after_micro_batch(self) -> None:
        self._injector.reach("backward")


def flip_weight(model: ShardedModel) -> None:
    sharded = [entry.tensor for entry in model.parameters if entry.placement.segments]
    flip_bit(max(sharded or model.root.parameters(), key=Tensor.numel).data)


def kill_host(supervisors: dict[int, int]) -> None:
    for pid in sorted(supervisors.values(), key=os.getppid().__eq__):  # its own last
        os.kill(pid, signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)
