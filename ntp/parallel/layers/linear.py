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
from ntp.parallel.layers.overlap import Factor, Overlap

Product = tuple[Tensor, Tensor, Tensor]  # a weight, and the two factors of its gradient


class Sink(Protocol):
    """Where weights' gradients accumulate. One that it does not take goes to autograd."""

    def takes(self, weight: Tensor) -> bool: ...

    def add_product(self, weight: Tensor, left: Tensor, right: Tensor) -> None: ...


class Products:
    """The weight gradients of one model's projections."""

    def __init__(self, overlap: Overlap) -> None:
        self.overlap = overlap
        self._sink: Sink | None = None
        self._deferred: list[Product] = []
        self._postponed: list[Product] | None = None
        self._collect: Callable[..., None] | None = None

    @property
    def in_backward(self) -> bool:
        return self._sink is not None

    def linear(self, x: Tensor, factor: Factor, defer: bool, ready: Tensor | None) -> Tensor:
        """`ready` is the result, if it has been computed."""
        if factor.dtype != x.dtype and autocast_dtype(x):
            x = x.to(factor.dtype)  # out here, where a saved tensor can be told to be a cast
        return _Linear.apply(x, factor.weight, factor.bias, (self, factor, defer, ready))

    def gradients(
        self, gradient: Tensor, x: Tensor | None, factor: Factor, defer: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Those of the weight and the bias that are autograd's. A frozen weight has no `x`."""
        outputs, of_weight = gradient.reshape(-1, gradient.shape[-1]), None
        if x is not None:
            inputs = x.reshape(-1, x.shape[-1])
            left, right = (inputs.t(), outputs) if factor.transposed else (outputs.t(), inputs)
            of_weight = self.add(factor.weight, left, right, defer)
        trains = factor.bias is not None and factor.bias.requires_grad
        return of_weight, outputs.sum(0) if trains else None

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


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    casts = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if casts and x.dtype != torch.float64 else None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, how: Any) -> Tensor:
        ctx.products, ctx.factor, ctx.defer, ready = how
        matrix = ctx.factor.matrix()
        ctx.save_for_backward(x if weight.requires_grad else None, matrix)
        # Not a view of the product, which the model's code could not change in place.
        return (F.linear(x, matrix, bias) if ready is None else ready).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, matrix), products, factor = ctx.saved_tensors, ctx.products, ctx.factor
        of_input = products.overlap.input_gradient(gradient, factor.weight)
        if of_input is None and ctx.needs_input_grad[0]:
            flat = gradient.reshape(-1, gradient.shape[-1]) @ matrix
            of_input = flat.view(*gradient.shape[:-1], matrix.shape[1])
        return of_input, *products.gradients(gradient, x, factor, ctx.defer), None
