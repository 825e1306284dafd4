"""How many steps a job takes, and the global batch of each."""

import math
from collections.abc import Callable
from fractions import Fraction

from ntp.recipe.settings import LoopConfig


class Budget:
    """With `train.epochs`, an epoch's last step takes what is left of it, as a DataLoader's."""

    def __init__(self, loop: LoopConfig, epoch: int, sample_tokens: Fraction) -> None:
        self._loop, self.steps = loop, loop.steps
        self._short: dict[int, int] = {}  # by step
        if loop.tokens is not None:
            self.steps, _ = self._reach(0, math.ceil(Fraction(loop.tokens) / sample_tokens))
        elif loop.epochs is not None:
            self.steps, total = 0, math.ceil(Fraction(str(loop.epochs)) * epoch)
            for start in range(0, total, epoch):
                self.steps, last = self._reach(self.steps, min(epoch, total - start))
                self._short[self.steps - 1] = last

    @property
    def global_batch(self) -> int | Callable[[int], int]:
        """For `job.steps`."""
        return self.at if self._short or self._loop.ramp_steps else self._loop.global_batch

    def at(self, step: int) -> int:
        return self._short.get(step) or self._ramped(step)

    def _ramped(self, step: int) -> int:
        loop = self._loop
        if step >= loop.ramp_steps:
            return loop.global_batch
        return loop.first_batch + (loop.global_batch - loop.first_batch) * step // loop.ramp_steps

    def _reach(self, step: int, samples: int) -> tuple[int, int]:
        """The step after those that take so many samples, and how many the last of them needs."""
        while step < self._loop.ramp_steps and samples > self._ramped(step):
            step, samples = step + 1, samples - self._ramped(step)
        whole, rest = divmod(samples - 1, self._ramped(step))
        return step + whole + 1, rest + 1
