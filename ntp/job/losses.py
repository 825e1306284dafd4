"""The losses of a step or an evaluation, summed on the device."""

from typing import Any

import torch
from torch import Tensor

from ntp.errors import UsageError
from ntp.parallel.layers.region import Context


class WeightedSum:
    """Losses that are each a mean over some weight, summed on the device."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._sums = torch.zeros(3, dtype=torch.float64, device=context.device)
        self._divided: list[Tensor] = []  # each `num_items_in_batch`, beside its loss's own count

    def add(
        self, mean: Tensor, weight: Tensor | float | None, samples: int
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the factor that makes the loss a sum, and whether it may be NaN over nothing."""
        if mean.requires_grad:
            self._context.check_whole(mean)
        items = self._context.items.take(mean, weight is not None)
        if not (weight is None or isinstance(weight, Tensor) or weight >= 0):
            raise UsageError(f"A loss's weight is a count of items, and {weight} is not.")
        count = self._scalar(samples if items is None else items.count)
        own = factor = count if weight is None else self._scalar(weight)
        if weight is None and items is not None and items.divisor is not None:
            factor = self._scalar(items.divisor)
            self._divided.append(torch.stack([factor, own]))
        void = own == 0  # a mean over nothing is NaN, and must add nothing
        total = (self._scalar(mean) * factor).masked_fill(void, 0)
        self._sums += torch.stack([total, own, own if items is None else count])
        return factor, None if factor is count else void

    def for_vote(self, tp_rank: int, degree: int) -> dict[str, Tensor]:
        """A group's workers have the same sums, so only the first's count."""
        loss, weight, tokens = self._sums.unbind()
        if tp_rank:
            return {"drift": loss}
        sums = {"loss": loss, "weight": weight, "tokens": tokens, "drift": loss * (1 - degree)}
        if self._divided:
            divisors, counts = torch.stack(self._divided).unbind(1)
            odd = (divisors != counts) & (divisors != weight)
            sums |= {"divisors": (divisors * odd).sum(), "odd_divisors": odd.sum()}
        return sums

    def _scalar(self, value: Tensor | float) -> Tensor:
        if isinstance(value, Tensor):
            return value.detach().to(self._sums).reshape(())
        return self._sums.new_full((), value)


def with_weight(value: Any) -> tuple[Any, Any]:
    """A function of the script's returns a loss, or a pair of that and its weight."""
    return value if isinstance(value, tuple) and len(value) == 2 else (value, None)
