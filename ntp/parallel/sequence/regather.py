"""A block's gathered input is not saved. Its rows are, and the backward pass gathers them again.

    backward   gather the output's gradient -> issue the input's gather -> the block's backward
               pass, up to the first projection that needs its input -> wait

Every worker of the group issues that gather, whether or not it has units that need it.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from ntp import private
from ntp.errors import UsageError
from ntp.parallel.layers.saved import Remake
from ntp.parallel.layers.split import Splitting
from ntp.parallel.layers.tokens import Awaited, Tokens


class Regathered:
    """One call's input. It lives as long as autograd has a saved tensor that stands for it."""

    def __init__(self, splitting: Splitting, tokens: Tokens) -> None:
        self._splitting, self._tokens = splitting, tokens
        self._awaited: Awaited | None = None
        self._casts: dict[torch.dtype, Tensor] = {}

    def rule(self, tensor: Tensor) -> Remake | None:
        """Autocast and LoRA save a cast of the input, one for each projection."""
        whole, node = self._splitting.entered, tensor.grad_fn
        if whole is None or private.count_changes(whole):
            return None
        if tensor.shape != whole.shape or tensor.device != whole.device:
            return None
        cast = node is not None and node.name() == "ToCopyBackward0" and tensor.is_contiguous()
        source = node.next_functions[0] if cast and node else None
        if tensor is whole or source == (whole.grad_fn or False, whole.output_nr):
            return functools.partial(self._remake, tensor.dtype)
        return None

    def follow(self, output: Tensor, rows: Tensor) -> Tensor:
        """Returns the block's `output`, whose backward pass will start the gather of `rows`."""
        result: Tensor = _Follow.apply(output, rows, self)
        return result

    def _remake(self, dtype: torch.dtype) -> Tensor:
        if self._awaited is None:
            raise UsageError(
                "With layout.sequence_parallel=true, a gradient can enter a block only through "
                "the block's output. Take the loss from that, or turn the setting off."
            )
        if dtype not in self._casts:
            self._casts[dtype] = self._awaited().to(dtype)
        return self._casts[dtype]


class _Follow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, rows: Tensor, owner: Regathered) -> Tensor:
        ctx.owner, ctx.splitting, ctx.tokens = weakref.ref(owner), owner._splitting, owner._tokens
        ctx.save_for_backward(rows)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows = ctx.tokens.without_filler(ctx.saved_tensors[0])

        def issue() -> None:
            awaited = ctx.tokens.gather(rows, ahead=True)
            if (owner := ctx.owner()) is not None:
                owner._awaited, owner._casts = awaited, {}

        ctx.splitting.after_gather = issue
        return gradient, None, None
