"""Logits that are not computed until something needs them, so that the loss can go in chunks.

The model's own code stands between its head and its loss. Element-wise steps there, such as a cast
or a soft cap, are only noted. Any other use computes the logits, which are then kept as ever.
"""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ntp import private
from ntp.hardware.device import generator

_METHODS = ("add", "sub", "mul", "div", "true_divide", "neg", "tanh", "sigmoid", "clamp", "clip")
_OPERATORS = ("add", "sub", "mul", "truediv", "radd", "rsub", "rmul", "neg")
_ELEMENTWISE = {
    *(getattr(owner, name) for owner in (torch, Tensor) for name in _METHODS),
    *(getattr(Tensor, f"__{name}__") for name in _OPERATORS),
    *(Tensor.float, Tensor.double, Tensor.to, Tensor.contiguous, torch.nn.functional.tanh),
}
_PROPERTIES = ("shape", "dtype", "device", "ndim", "requires_grad", "grad_fn")
_DESCRIBING = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point}
_DESCRIBING |= {getattr(Tensor, name).__get__ for name in _PROPERTIES}


class Formula:
    """How to get the logits of any of the tokens: the head, and the steps after it."""

    def __init__(
        self,
        step: Callable[[Tensor], Tensor],
        earlier: "Formula | None",
        hidden: Tensor,
        parameters: Sequence[Tensor],
    ) -> None:
        self._step, self._earlier = step, earlier
        self.hidden, self.parameters = hidden, parameters
        self._value: Tensor | None = None
        self._later: list[weakref.ref[Formula]] = []
        if earlier is not None:
            earlier._later.append(weakref.ref(self))
        self.trains, kind = torch.is_grad_enabled(), hidden.device.type
        self._autocast: Any = contextlib.nullcontext()
        if kind in ("cpu", "cuda"):
            dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
            self._autocast = torch.autocast(kind, dtype, enabled, cache_enabled=False)
        first = hidden.detach()[(slice(1),) * (hidden.dim() - 1)]
        with torch.no_grad(), self._autocast:  # one token's logits, for their width and their type
            self.sample: Tensor = step(first if earlier is None else earlier.sample)

    @property
    def computed(self) -> bool:
        return self._value is not None

    def of(self, hidden: Tensor) -> Tensor:
        return self._run(hidden if self._earlier is None else self._earlier.of(hidden))

    def value(self) -> Tensor:
        """All that were noted are computed together, before the model's code can change one."""
        if self._value is None and self._earlier is not None:
            self._earlier.value()
        elif self._value is None:
            self._compute(self.hidden, generator(self.hidden.device).get_state())
        assert self._value is not None
        return self._value

    def again(self, hidden: Tensor) -> Tensor:
        """`value` from a copy of the hidden state, with the same draws."""
        stream = generator(hidden.device)
        state = stream.get_state()
        stream.set_state(self._draws)
        try:
            return self.of(hidden)
        finally:
            stream.set_state(state)

    def _compute(self, x: Tensor, draws: Tensor) -> None:
        self._value, self._draws = self._run(x), draws
        for later in filter(None, (ref() for ref in self._later)):
            later._compute(self._value, draws)

    def _run(self, x: Tensor) -> Tensor:
        with torch.set_grad_enabled(self.trains), self._autocast:
            return self._step(x)


class Deferred(Tensor):
    """[tokens..., this worker's rows of the vocabulary]."""

    formula: Formula
    node: Any

    @staticmethod
    def __new__(cls, formula: Formula) -> "Deferred":
        one = formula.sample
        shape = (*formula.hidden.shape[:-1], one.shape[-1])
        logits: Deferred = private.make_dense_wrapper(cls, shape, one.dtype, one.device)
        logits.formula = formula
        return logits

    def __init__(self, formula: Formula) -> None:
        pass

    @property
    def is_pending(self) -> bool:
        """A reentrant checkpoint gives its result another node, which the formula would bypass."""
        return self.grad_fn is self.node and not self.formula.computed

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in _DESCRIBING:
            return private.no_torch_function(op, types, args, kwargs)
        first, *rest = private.tree_leaves((args, kwargs))
        if any(x.grad_fn is not x.node for x in (first, *rest) if isinstance(x, cls)):
            return private.no_torch_function(op, types, args, kwargs)
        alone = args and args[0] is first and not any(isinstance(x, Tensor) for x in rest)
        noted = op in _ELEMENTWISE and alone and first.is_pending
        if noted and (known := first.formula).trains == torch.is_grad_enabled():
            more, inputs = args[1:], (known.hidden, known.parameters)
            return deferred(Formula(lambda x: op(x, *more, **kwargs), known, *inputs))
        args, kwargs = private.tree_map_only(cls, lambda x: x.formula.value(), (args, kwargs))
        return op(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = private.tree_map_only(cls, lambda x: x.formula.value(), (args, kwargs or {}))
        return op(*args, **kwargs)


def deferred(formula: Formula) -> Tensor:
    logits: Deferred = _Unseen.apply(formula, formula.hidden, *formula.parameters)
    logits.node = logits.grad_fn
    return logits


class _Unseen(torch.autograd.Function):
    """Only a `Function` of the model's own leads here, as its `apply` cannot be intercepted."""

    @staticmethod
    def forward(ctx: Any, formula: Formula, *inputs: Tensor) -> Tensor:
        ctx.formula = formula
        return Deferred(formula)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        formula = ctx.formula
        # Cut off from the layers, through which a tied weight would get a second gradient.
        hidden = formula.hidden.detach().requires_grad_()
        formula.value()
        return None, *gradients_of(formula.again(hidden), [hidden, *formula.parameters], gradient)


def gradients_of(
    output: Tensor, inputs: Sequence[Tensor], gradient: Tensor | None = None
) -> list[Tensor | None]:
    """None for each input that needs none, or is not used."""
    wanted = [x for x in inputs if x.requires_grad and output.requires_grad]
    found = torch.autograd.grad(output, wanted, gradient, allow_unused=True) if wanted else ()
    by_input = dict(zip(map(id, wanted), found, strict=True))
    return [by_input.get(id(x)) for x in inputs]
