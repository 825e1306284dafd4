"""A linear layer that computes its weight's gradient straight into the bucket, and may do so late.

A block's input projections defer theirs, which then run under the sum of the input's gradient:

    backward   each projection's input gradient -> issue the sum -> weight gradients -> wait

A pipeline stage may postpone all of them, to run when it would be idle.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ntp import private

Product = tuple[Tensor, Tensor, Tensor]  # a weight, and the two factors of its gradient


class Sink(Protocol):
    """Where weights' gradients accumulate. One that it does not take goes to autograd."""

    def takes(self, weight: Tensor) -> bool: ...

    def add_product(self, weight: Tensor, left: Tensor, right: Tensor) -> None: ...


class Products:
    """The weight gradients of one model's projections."""

    def __init__(self) -> None:
        self._sink: Sink | None = None
        self._deferred: list[Product] = []
        self._postponed: list[Product] | None = None
        self._collect: Callable[..., None] | None = None

    @property
    def in_backward(self) -> bool:
        return self._sink is not None

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, defer: bool
    ) -> Tensor:
        """The weight is [outputs, inputs], unless `transposed`."""
        dtype = _autocast_dtype(x)
        if dtype is not None:  # out here, where a saved tensor can be told to be a cast
            x = x.to(dtype)
        return _Linear.apply(x, weight, bias, (self, transposed, defer))

    @contextlib.contextmanager
    def into(self, sink: Sink, postponed: list[Product] | None = None) -> Iterator[None]:
        """Around a backward pass. With `postponed`, the sink's products are only listed there."""
        self._sink, self._postponed = sink, postponed
        try:
            yield
            with torch.no_grad():
                self.settle()  # for a block whose input needs no gradient
        finally:
            self._sink, self._deferred, self._postponed = None, [], None

    @contextlib.contextmanager
    def collecting(self, collect: Callable[[Tensor, Tensor, Tensor], None]) -> Iterator[None]:
        """Around an `autograd.grad`, whose products go to `collect` in place of its result."""
        self._collect = collect
        try:
            yield
        finally:
            self._collect = None

    def add(self, weight: Tensor, left: Tensor, right: Tensor, defer: bool) -> Tensor | None:
        """Returns the product, if it is autograd's to accumulate."""
        if self._collect is not None:
            return self._collect(weight, left, right)
        if self._sink is None or not (private.accumulates_gradients() and self._sink.takes(weight)):
            return left @ right
        if self._postponed is not None:
            self._postponed.append((weight, left, right))
        elif defer:
            self._deferred.append((weight, left, right))
        else:
            self._sink.add_product(weight, left, right)
        return None

    def settle(self) -> None:
        while self._sink is not None and self._deferred:
            self._sink.add_product(*self._deferred.pop())


def autocast_off(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    known = device.type in ("cpu", "cuda")
    return torch.autocast(device.type, enabled=False) if known else contextlib.nullcontext()


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    casts = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if casts and x.dtype != torch.float64 else None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, how: tuple[Products, bool, bool]
    ) -> Tensor:
        ctx.weight, ctx.how = weight, how
        weight = (weight.t() if how[1] else weight).to(_autocast_dtype(x) or weight.dtype)
        ctx.save_for_backward(x, weight)
        # Not a view of the product, which the model's code could not change in place.
        return F.linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (products, transposed, defer) = ctx.saved_tensors, ctx.how
        for_input, _, for_bias, _ = ctx.needs_input_grad
        outputs, inputs = gradient.reshape(-1, gradient.shape[-1]), x.reshape(-1, x.shape[-1])
        of_input = (outputs @ weight).view(x.shape) if for_input else None
        left, right = (inputs.t(), outputs) if transposed else (outputs.t(), inputs)
        of_weight = products.add(ctx.weight, left, right, defer)
        return of_input, of_weight, outputs.sum(0) if for_bias else None, None
