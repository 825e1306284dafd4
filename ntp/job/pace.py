"""A simulated device: each block takes at least its work divided by the device's speed.

It is in use only with `pace.sample_s`, or a fault of the kind `throttle`.
"""

import math
import time
from collections.abc import Sequence

from torch import nn

from ntp.config.settings import Config
from ntp.control.service.facts import Facts
from ntp.hardware.power import SimulatedPower
from ntp.job.meter import WatchedGroup
from ntp.job.passes import PassObserver
from ntp.parallel.layers.tokens import Reducer
from ntp.parallel.model import ShardedModel

_PASSES = 3  # a backward pass is twice the work of a forward one


class Pace:
    """The device's speed."""

    def __init__(self, config: Config, facts: Facts, worker: int) -> None:
        self._sample_s, self._facts, self._worker = config.pace.sample_s, facts, worker
        self._power = SimulatedPower(config)
        self.throttle = 1.0  # an injected fault's

    def region_s(self, model: ShardedModel) -> list[float]:
        """Each region's least time for one sample's forward pass.

        Work is counted in parameters, and an embedding, which is only looked up, has none.
        """
        own, healthy = [0] * len(model.regions), 0.0
        if self._sample_s is None:
            return [0.0] * len(own)
        for entry in model.parameters:
            for region in entry.regions if entry.placement.segments else ():
                if not isinstance(model.regions[region][1], nn.Embedding):
                    own[region] += entry.tensor.numel()
                    healthy += math.prod(entry.placement.shape) / model.geometry.tp
        ratio, _ = self._facts.boosts().get(self._worker, (1.0, 1.0))
        speed = self._power.speed(self._power.limit_w(ratio))
        return [self._sample_s / _PASSES * work / (healthy or 1) / speed for work in own]


class Pacer(WatchedGroup, PassObserver):
    """Holds one try at a step to that speed, by sleeping before each of the group's collectives."""

    def __init__(
        self, group: Reducer, pace: Pace, model: ShardedModel, sizes: Sequence[int]
    ) -> None:
        super().__init__(group)
        self._pace, self._region_s, self._sizes = pace, pace.region_s(model), [*sizes, 0]
        self._owed_s, self._resumed = 0.0, time.monotonic()
        self.at_micro_batch(0, split=False)

    def at_micro_batch(self, index: int, split: bool) -> None:
        self._samples, self._backward_passes = self._sizes[index], _PASSES - 1 - split

    def before_forward(self, region: int) -> None:
        self._owed_s += self._region_s[region] * self._samples

    def before_reducing(self, region: int) -> None:
        self._owed_s += self._region_s[region] * self._samples * self._backward_passes

    def after_weight_gradients(self, region: int, index: int) -> None:
        self._owed_s += self._region_s[region] * self._sizes[index]
        self.after_micro_batch()

    def before_handover(self) -> None:
        self.stop_work()

    def after_handover(self) -> None:
        self.resume_work()

    def waited_for_weights(self, seconds: float) -> None:
        self._resumed += seconds

    def after_micro_batch(self) -> None:
        self.stop_work()
        self.resume_work()

    def stop_work(self) -> None:
        if self._owed_s or self._pace.throttle < 1:
            spent_s = time.monotonic() - self._resumed
            time.sleep(max(spent_s, self._owed_s) / self._pace.throttle - spent_s)
            self._owed_s = 0.0

    def resume_work(self) -> None:
        self._resumed = time.monotonic()
