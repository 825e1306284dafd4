"""An input projection inside a graph of torch.compile, as one operation that it cannot look into.

The graph has no weight. It has a handle that finds the projection, and an empty *anchor* with the
shard's width, which needs a gradient if the parameters do. So all layers share a graph, a resize
changes only symbolic sizes, and the gradients go where they go without compiling.
"""

import itertools
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ntp import private
from ntp.parallel.layers.linear import Products, autocast_dtype, autocast_off
from ntp.parallel.layers.overlap import Factor

_BY_HANDLE: "weakref.WeakValueDictionary[int, Traced]" = weakref.WeakValueDictionary()
_CALLS = itertools.count()
_ANCHORS = r".*\._anchor$"  # what a module's attributes lead to has a fixed shape, unless listed


class Traced:
    def __init__(self, base: Any, transposed: bool, products: Products) -> None:
        self._base, self._transposed, self._products = base, transposed, products
        self._handle = torch.tensor([id(self)], device="cpu")
        self._form: tuple[object, ...] = ()
        self._from_graph = False  # an input was a buffer of the graph's, which it may reuse
        _BY_HANDLE[id(self)] = self
        if _ANCHORS not in (listed := torch.compiler.config.dynamic_sources):
            torch.compiler.config.dynamic_sources = f"{listed},{_ANCHORS}".lstrip(",")
        self.follow()

    def follow(self) -> None:
        """Take note of a resize, or of parameters that were frozen or thawed."""
        weight, bias = self._base.weight, self._base.bias
        trains = weight.requires_grad or (bias is not None and bias.requires_grad)
        form = weight.shape[self._transposed], weight.dtype, trains, weight.requires_grad
        if form != self._form:
            self._form, self._saves = form, weight.requires_grad
            with torch.inference_mode(False):
                self._anchor = weight.new_empty(form[0], 0, requires_grad=trains)

    def __call__(self, x: Tensor) -> Tensor:
        dtype = autocast_dtype(x) or self._anchor.dtype
        result: Tensor = _project(x, self._anchor, self._handle, dtype, self._saves)
        return result

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        factor, overlap = self._factor(dtype), self._products.overlap
        self._from_graph |= not overlap.is_input(x)
        if (ready := overlap.first(x, factor)) is not None:
            return ready
        bias = None if factor.bias is None else factor.bias.to(dtype)
        return F.linear(x.to(dtype), factor.matrix(), bias).detach().contiguous()

    def backward(self, gradient: Tensor, x: Tensor | None, for_input: bool) -> Tensor:
        """The weight's product may be computed after the graph has reused its operands' memory."""
        factor = self._factor(gradient.dtype)
        if x is not None:
            gradient, x = gradient.clone(), x.to(gradient.dtype, copy=self._from_graph)
        if private.accumulates_gradients():
            found = self._products.gradients(gradient, x, factor, defer=True)
            for parameter, values in zip((factor.weight, factor.bias), found, strict=True):
                if parameter is not None and values is not None:
                    torch.autograd.backward(parameter, values.to(parameter.dtype))
        return (gradient @ factor.matrix()).contiguous() if for_input else gradient.new_empty(0)

    def _factor(self, dtype: torch.dtype) -> Factor:
        return Factor(self._base.weight, self._base.bias, self._transposed, dtype)


@torch.library.custom_op("ntp::project", mutates_args=())
def _project(x: Tensor, anchor: Tensor, handle: Tensor, dtype: torch.dtype, saves: bool) -> Tensor:
    with torch.no_grad(), autocast_off(x.device):
        return _BY_HANDLE[int(handle)].forward(x, dtype)


@torch.library.custom_op("ntp::project_backward", mutates_args=())
def _project_backward(
    gradient: Tensor, x: Tensor | None, anchor: Tensor, handle: Tensor, width: int, call: int
) -> tuple[Tensor, Tensor]:
    """The anchor's gradient keeps it in the graph. `call` keeps two alike from being merged."""
    with torch.no_grad(), autocast_off(gradient.device):
        of_input = _BY_HANDLE[int(handle)].backward(gradient, x, width > 0)
    return of_input, torch.empty_like(anchor)


@_project.register_fake
def _(x: Tensor, anchor: Tensor, handle: Tensor, dtype: torch.dtype, saves: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], anchor.shape[0], dtype=dtype)


@_project_backward.register_fake
def _(
    gradient: Tensor, x: Tensor | None, anchor: Tensor, handle: Tensor, width: int, call: int
) -> tuple[Tensor, Tensor]:
    shape = (*gradient.shape[:-1], width) if width > 0 else (0,)
    return gradient.new_empty(shape), torch.empty_like(anchor)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, anchor, handle, _, saves = inputs
    ctx.save_for_backward(x if saves else None, anchor, handle)
    ctx.width, ctx.dtype = x.shape[-1] if x.requires_grad else 0, x.dtype


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    of_input, of_anchor = _project_backward(gradient, *ctx.saved_tensors, ctx.width, next(_CALLS))
    return of_input.to(ctx.dtype) if ctx.width > 0 else None, of_anchor, None, None, None


_project.register_autograd(_backward, setup_context=_save)
