"""One view of `nn.Linear`, transformers' `Conv1D`, and either inside a LoRA layer."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ntp.errors import UsageError
from ntp.parallel.layers.linear import Products, autocast_dtype
from ntp.parallel.layers.overlap import Factor
from ntp.parallel.layers.region import Context
from ntp.parallel.layers.traced import Traced


def override(module: nn.Module, replacement: Callable[..., Any], compiles: bool = False) -> None:
    """Make `replacement(original, ...)` this one module's forward. Its class and hooks stay.

    torch.compile leaves it alone; with `compiles`, it takes up again in what that calls. So no
    graph has a collective or a shard in it, and a resize changes only the shapes of activations.
    """
    original = module.forward
    if compiles:
        replacement = torch.compiler.disable(replacement, recursive=False)

    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if not compiles and not args and len(kwargs) == 1:  # layers differ in their input's name
            return replacement(original, *kwargs.values())
        return replacement(original, *args, **kwargs)

    module.forward = torch.compiler.disable(forward, recursive=not compiles)
    vars(module)["__deepcopy__"] = _refuse_copy


def _refuse_copy(_: object) -> NoReturn:
    raise UsageError(
        "A copy of a parallelized model would still run the original. Copy it before "
        "job.parallelize; for a reference or a teacher, pass that copy with frozen=True."
    )


@torch.compiler.disable
def note_trainable(projections: Iterable["Projection"]) -> None:
    """Before a block's code, which may be compiled."""
    for projection in projections:
        for traced in projection.traced:
            traced.follow()


def _opaque(layer: Any, products: Products) -> Traced:
    """Keeps a linear layer's shard out of compiled graphs."""
    traced, original = Traced(layer, False, products), layer.forward
    layer.forward = lambda x: traced(x) if torch.compiler.is_dynamo_compiling() else original(x)
    return traced


class Projection:
    def __init__(self, name: str, module: Any) -> None:
        self.name = name
        self.module: Any = module
        self._lora = hasattr(module, "lora_A")
        self.base: Any = module.base_layer if self._lora else module
        self._transposed = type(self.base).__name__ == "Conv1D"  # its weight is [in, out]
        if not (self._transposed or type(self.base).forward is nn.Linear.forward):
            raise UsageError(
                f"{name} is a {type(self.base).__name__}, which ntp cannot split. It takes "
                "nn.Linear, Conv1D, and LoRA layers over either, unquantized."
            )
        self._out_dim = int(self._transposed)
        self.outputs: int = self.base.weight.shape[self._out_dim]
        self.inputs: int = self.base.weight.shape[1 - self._out_dim]

    def by_output(self) -> Iterator[tuple[Tensor, int | None]]:
        """Each tensor with its split dimension, or None if all workers use the whole of it."""
        yield self.base.weight, self._out_dim
        if self.base.bias is not None:
            yield self.base.bias, 0
        yield from self._adapters(None, 0)

    def by_input(self) -> Iterator[tuple[Tensor, int | None]]:
        """The same, but for the bias, which is added once, after the sum."""
        yield self.base.weight, 1 - self._out_dim
        yield from self._adapters(1, None)

    def product(self, x: Tensor) -> Tensor:
        """The base layer without its bias. Either size may be 0."""
        weight: Tensor = self.base.weight
        return F.linear(x, weight.t() if self._transposed else weight)

    def install(self, context: Context, first: bool) -> None:
        """The `first` projections of a block defer their gradients. The last adds no bias."""
        base, transposed, overlap = self.base, self._transposed, context.overlap
        traced = Traced(base, transposed, context.products)
        # An adapter's first matrix is whole in every worker, so it may enter the graph as it is.
        seconds = self.module.lora_B.values() if first and self._lora else ()
        self.traced = [traced, *(_opaque(layer, context.products) for layer in seconds)]

        def forward(x: Tensor) -> Tensor:
            if first and torch.compiler.is_dynamo_compiling():
                return traced(x)
            weight, bias, ready = base.weight, base.bias if first else None, None
            factor = Factor(weight, bias, transposed, autocast_dtype(x) or weight.dtype)
            if weight.numel() and (first or not self._lora):
                ready = overlap.first(x, factor) if first else overlap.last(x, factor)
            trains = weight.requires_grad and weight.numel() and torch.is_grad_enabled()
            if trains or ready is not None:
                return context.products.linear(x, factor, first, ready)
            return F.linear(x, weight.t() if transposed else weight, bias)

        base.forward = forward

    def wrap(self, replacement: Callable[..., Any]) -> None:
        """As `override`, for an input projection, which stays in a compiled graph."""
        original = self.module.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            if not args and len(kwargs) == 1:  # the input's name differs
                return replacement(original, *kwargs.values())
            return replacement(original, *args, **kwargs)

        self.module.forward = forward
        vars(self.module)["__deepcopy__"] = _refuse_copy

    def refresh(self) -> None:
        """Make the layer's stated sizes those of its shard."""
        shape = self.base.weight.shape
        names = ("nx", "nf") if self._transposed else ("out_features", "in_features")
        for name, size in zip(names, shape, strict=True):
            setattr(self.base, name, size)

    def _adapters(self, a: int | None, b: int | None) -> Iterator[tuple[Tensor, int | None]]:
        if self._lora:
            yield from ((layer.weight, a) for layer in self.module.lora_A.values())
            yield from ((layer.weight, b) for layer in self.module.lora_B.values())
