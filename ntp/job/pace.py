"""A paced device: each block takes at least its work divided by the device's speed."""

import math

import torch
from torch import nn

from ntp.config.settings import Config
from ntp.control.service.channel import Channel
from ntp.hardware.power import SimulatedPower
from ntp.hardware.timer import Timer
from ntp.parallel.model import ShardedModel

_PASSES = 3  # a backward pass is twice the work of a forward one


class Pace:
    def __init__(self, config: Config, channel: Channel, worker: int, device: torch.device) -> None:
        self._sample_s, self._channel, self._worker = config.pace.sample_s, channel, worker
        self._power = SimulatedPower(config)
        self.timer = Timer(device, paced=self._sample_s is not None)
        self.throttle = 1.0  # an injected fault's

    def region_s(self, model: ShardedModel) -> list[float]:
        """Each region's least time for one sample's forward pass; none if there is no pace.

        Work is counted in parameters, and an embedding, which is only looked up, has none.
        """
        if self._sample_s is None:
            return []
        own, healthy = [0] * len(model.regions), 0.0
        for entry in model.parameters:
            for region in entry.regions if entry.placement.segments else ():
                if not isinstance(model.regions[region][1], nn.Embedding):
                    own[region] += entry.tensor.numel()
                    healthy += math.prod(entry.placement.shape) / model.geometry.tp
        ratio, _ = self._channel.boosts().get(self._worker, (1.0, 1.0))
        speed = self._power.speed(self._power.limit_w(ratio))
        return [self._sample_s / _PASSES * work / (healthy or 1) / speed for work in own]
