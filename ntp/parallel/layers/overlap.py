"""Runs a block's matrix products under its gathers and its scatter, a band of tokens at a time.

    forward    gather the input    -> each band, as it arrives, through the input projections
               scatter the sum     <- each band of the output projection, as it is computed
    backward   gather the gradient -> each band, as it arrives, back through the output projection

The model's own code calls the input projections only later. So the entry computes those that took
the gathered tensor in the block's last call, and a projection that finds its product uses it. One
that does not computes the same bands, so a recomputation has the bits of the first pass.

The collectives depend only on the tokens and their width. So a worker with no units, or one that
has just joined, issues the same ones as its peers.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ntp import private
from ntp.errors import InvariantError
from ntp.parallel.layers.tokens import Awaited, Gather, Tokens


@dataclass(frozen=True, eq=False)
class Factor:
    """A projection's parameters, and the type that it computes in."""

    weight: Tensor
    bias: Tensor | None
    transposed: bool  # the weight is [inputs, outputs]
    dtype: torch.dtype

    def matrix(self) -> Tensor:
        """[outputs, inputs]."""
        return (self.weight.t() if self.transposed else self.weight).to(self.dtype)

    def key(self) -> tuple[object, ...]:
        parameters = (x for x in (self.weight, self.bias) if x is not None)
        return self.dtype, *((id(x), private.count_changes(x)) for x in parameters)


class _Product:
    """`x @ matrix.T + bias`, which `fill` computes for some of the tokens. Not differentiable."""

    def __init__(self, x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> None:
        self._x, self._right = x.detach().flatten(0, -2), matrix.detach().t()
        self._bias = None if bias is None else bias.detach().to(matrix.dtype)
        self.result = self._right.new_empty(*x.shape[:-1], len(matrix))

    def fill(self, rows: slice) -> None:
        x, out = self._x[rows].to(self._right.dtype), self.result.data.flatten(0, -2)[rows]
        if self._bias is None:
            torch.mm(x, self._right, out=out)
        else:
            torch.addmm(self._bias, x, self._right, out=out)


@dataclass
class _Call:
    """A block in a layer, from its entry to its exit."""

    tokens: Tokens
    bands: list[slice]  # of its gathered input; none if products are not cut
    used: list[Factor]  # so far, on that input
    ready: dict[tuple[object, ...], Tensor] = field(default_factory=dict)
    summing: tuple[Awaited, Factor, torch.Size] | None = None


class Overlap:
    """One model's. With whole sequences, or with one band, it has nothing to do."""

    def __init__(self) -> None:
        self._used: dict[int, list[Factor]] = {}  # by region, in its last call
        self._back: tuple[Tensor, Tensor, Tensor] | None = None  # a gradient, a weight, a product
        self.reset()

    def reset(self) -> None:
        self._entered: Callable[[], Tensor | None] = lambda: None
        self._call: _Call | None = None

    def note_input(self, x: Tensor) -> None:
        """The first tensor that a block's code is about to get."""
        self._entered = weakref.ref(x)

    def is_input(self, x: Tensor) -> bool:
        return x is self._entered()

    def enter(self, region: int, tokens: Tokens, gather: Gather) -> None:
        """Once the region's weights are there. Waits for the whole of its input."""
        bands = gather.bands if _cuts(len(gather.bands)) else []
        known = [factor for factor in self._used.get(region, ()) if bands and factor.weight.numel()]
        products = {x.key(): _Product(gather.whole, x.matrix(), x.bias) for x in known}
        _fill(products.values(), gather.arrivals())
        self._used[region] = []
        ready = {key: product.result for key, product in products.items()}
        self._call = _Call(tokens, bands, self._used[region], ready)

    def first(self, x: Tensor, factor: Factor) -> Tensor | None:
        """An input projection's product, if `x` came in bands."""
        call = self._call
        if call is None or not call.bands or not self.is_input(x) or private.count_changes(x):
            return None
        call.used.append(factor)
        if (result := call.ready.pop(factor.key(), None)) is None:
            _fill([product := _Product(x, factor.matrix(), factor.bias)], call.bands)
            result = product.result
        return result

    def last(self, x: Tensor, factor: Factor) -> Tensor | None:
        """The output projection's, with its sum under way. It must go straight to the exit."""
        if (call := self._call) is None:
            return None
        tokens = Tokens(tuple(x.shape[:-1]), call.tokens.group)
        width = factor.weight.shape[factor.transposed]
        if not _cuts(tokens.bands(width * factor.dtype.itemsize)):
            return None
        product = _Product(x, factor.matrix())
        rows = tokens.scatter_sum(product.result, banded=True, fill=product.fill)
        call.summing = rows, factor, product.result.shape
        return product.result

    def leave(self, partial: Tensor) -> tuple[Awaited, Factor] | tuple[None, None]:
        """What `last` began, if anything."""
        call, self._call = self._call, None
        if call is None or call.summing is None:
            return None, None
        rows, factor, shape = call.summing
        if partial.shape != shape or private.count_changes(partial):
            raise InvariantError("a block's output was changed after its sum had been issued")
        return rows, factor

    def gather_gradient(self, gather: Gather, factor: Factor | None) -> Tensor:
        """Of a block's output. With the factor that `leave` gave, its product runs meanwhile."""
        if factor is not None and _cuts(len(gather.bands)) and gather.whole.dtype == factor.dtype:
            _fill([product := _Product(gather.whole, factor.matrix().t())], gather.arrivals())
            self._back = gather.whole, factor.weight, product.result
        return gather()

    def input_gradient(self, gradient: Tensor, weight: Tensor) -> Tensor | None:
        back, self._back = self._back, None
        return back[2] if back and back[0] is gradient and back[1] is weight else None


def _cuts(bands: int) -> bool:
    """Selective checkpointing must see whole products. Inference mode does not count changes."""
    return bands > 1 and not (private.count_dispatch_modes() or torch.is_inference_mode_enabled())


def _fill(products: Iterable[_Product], bands: Iterable[slice]) -> None:
    for rows in bands:
        for product in products:
            product.fill(rows)
