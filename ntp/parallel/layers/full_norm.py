"""An RMS norm across all of an attention's heads, as OLMo 2 has for its queries and its keys.

Each worker sums the squares of its own heads, and one all-reduce of a number a token adds those
up. The backward pass has another. A worker with no head issues both too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ntp import private
from ntp.errors import UsageError
from ntp.parallel.layers.blocks import Forward
from ntp.parallel.layers.projection import override
from ntp.parallel.layers.region import Context


class FullNorm:
    """Takes the place of the module's forward code, which would average over the worker's part."""

    def __init__(self, name: str, module: Any) -> None:
        self._module = module
        self._eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        shapes = {part: tensor.dim() for part, tensor in module.named_parameters()}
        if shapes != {"weight": 1} or not isinstance(self._eps, float):
            raise UsageError(
                f"{name} is in `full_norms`, which takes only RMS norms: modules with a `weight`, "
                "an `eps` or `variance_epsilon`, and no bias."
            )
        self._size = len(module.weight)

    def install(self, context: Context, has_gradient: Callable[[], bool]) -> None:
        def norm(_: Forward, x: Tensor) -> Tensor:
            wide = x.to(torch.promote_types(x.dtype, torch.float32))
            by_head = wide.unflatten(-1, (len(self._counted), -1)).square().sum(dim=-1)
            # A worker whose own part needs no gradient must still meet its peers.
            anchor = x.new_empty(0, requires_grad=has_gradient())
            total = _SummedBothWays.apply(
                context, (by_head * self._counted).sum(-1, keepdim=True), anchor
            )
            normalized = wide * torch.rsqrt(total / self._size + self._eps)
            result: Tensor = (self._module.weight * normalized).to(x.dtype)
            return result

        override(self._module, norm)

    def resize(self, counted: Sequence[bool], device: torch.device) -> None:
        """For each head that the norm will be given, whether this worker adds it to the sum."""
        self._counted = torch.tensor(counted).to(device)


class _SummedBothWays(torch.autograd.Function):
    """Each worker uses the sum for its own heads, so the gradient is summed too."""

    @staticmethod
    def forward(ctx: Any, context: Context, partial: Tensor, anchor: Tensor) -> Tensor:
        ctx.context = context
        with private.without_dispatch_modes():  # selective checkpointing may keep what it sees
            partial = partial.clone()
        return context.sum(partial, None)()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.context.sum(gradient.clone(), None)(), None
