"""The head and the loss, a chunk of the tokens at a time.

    for each chunk   logits -> loss, with one small all-reduce -> gradients -> free the logits

The gradients are taken in the forward pass, so no product is computed twice. The backward pass
scales them. What is kept between the two is the hidden state's gradient and the head's.

`by_chunks` is for a result with a value for each token, whose gradients only the backward pass
knows. It keeps nothing, and computes the logits again there.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ntp import private
from ntp.layout.loss_chunks import count_chunks
from ntp.parallel.layers.deferred import Deferred, Formula, gradients_of
from ntp.parallel.layers.linear import Products, autocast_off
from ntp.parallel.layers.loss import SummedLoss
from ntp.parallel.layers.saved import keeping_all
from ntp.parallel.layers.tokens import parts


def in_chunks(summed: SummedLoss, formula: Formula, products: Products) -> SummedLoss:
    """As `summed`, but it takes the logits from their formula."""

    def chunked(_: Tensor, targets: Tensor, ignored: int, smoothing: float) -> Tensor:
        def loss_of(hidden: Tensor, targets: Tensor) -> Tensor:
            return summed(formula.of(hidden), targets, ignored, smoothing)

        tokens = formula.hidden.shape[:-1].numel()
        if len(targets) != tokens:
            raise ValueError(f"The loss has {len(targets)} labels for {tokens} tokens' logits.")
        inputs = [formula.hidden, *formula.parameters]
        if not (formula.trains and torch.is_grad_enabled()):
            inputs = [formula.hidden.detach()]
        total: Tensor = _Chunked.apply(loss_of, targets, products, *inputs)
        return total

    return chunked


def by_chunks(
    compute: Callable[..., Tensor], logits: Sequence[Tensor], products: Products | None
) -> Tensor:
    """`compute(tokens, *their logits)` gives [..., tokens]. Returns that for all of the tokens."""
    formulas = [x.formula if isinstance(x, Deferred) and x.is_pending else None for x in logits]
    shapes = [x.hidden.shape for x in formulas if x is not None]
    count = max((count_chunks(x[:-1].numel(), x[-1]) for x in shapes), default=1)
    if count == 1:
        return compute(slice(None), *(x.flatten(0, -2) for x in logits))

    def of_chunk(tokens: slice, *rows: Tensor) -> Tensor:
        pairs = zip(formulas, rows, strict=True)
        return compute(tokens, *(x if formula is None else formula.of(x) for formula, x in pairs))

    pairs = zip(formulas, logits, strict=True)
    inputs = [(x if formula is None else formula.hidden).flatten(0, -2) for formula, x in pairs]
    weights = {id(p): p for x in formulas if x is not None and x.trains for p in x.parameters}
    chunks = [slice(*part) for part in parts(len(inputs[0]), count)]
    how = of_chunk, chunks, products, len(inputs)
    result: Tensor = _Recomputed.apply(how, *inputs, *weights.values())
    return result


class _Sums:
    """The parameters' gradients. A product is added with no temporary."""

    def __init__(self) -> None:
        self.found: dict[int, Tensor] = {}

    def add_product(self, weight: Tensor, left: Tensor, right: Tensor) -> None:
        if id(weight) in self.found:
            self.found[id(weight)].addmm_(left, right)
        else:
            self.found[id(weight)] = left @ right

    def add(self, parameter: Tensor, gradient: Tensor) -> None:
        earlier = self.found.get(id(parameter))
        self.found[id(parameter)] = gradient if earlier is None else earlier + gradient


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        loss_of: Any,
        targets: Tensor,
        products: Products,
        hidden: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        flat, trains = hidden.detach().flatten(0, -2), any(ctx.needs_input_grad)
        of_hidden = hidden.new_empty(hidden.shape) if ctx.needs_input_grad[3] else None
        sums, losses = _Sums(), []
        for start, stop in parts(len(flat), count_chunks(*flat.shape)):
            rows = flat[start:stop].requires_grad_(of_hidden is not None)
            with torch.set_grad_enabled(trains), keeping_all():
                loss = loss_of(rows, targets[start:stop])
            losses.append(loss.detach())
            if trains:
                with products.collecting(sums.add_product), autocast_off(flat.device):
                    part, *others = gradients_of(loss, [rows, *weights])
                if of_hidden is not None and part is not None:
                    of_hidden.view(flat.shape)[start:stop] = part
                for weight, gradient in zip(weights, others, strict=True):
                    if gradient is not None:
                        sums.add(weight, gradient)
            del loss
        ctx.save_for_backward(of_hidden, *(sums.found.get(id(weight)) for weight in weights))
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        times = Tensor.mul_ if private.accumulates_gradients() else Tensor.mul  # it may come again
        return None, None, None, *(x if x is None else times(x, scale) for x in ctx.saved_tensors)


class _Recomputed(torch.autograd.Function):
    """Takes tensors of [tokens, ...], and then the heads' weights."""

    @staticmethod
    def forward(ctx: Any, how: Any, *tensors: Tensor) -> Tensor:
        ctx.of_chunk, ctx.chunks, ctx.products, count = how
        ctx.save_for_backward(*tensors[:count])
        ctx.weights, inputs = tensors[count:], [x.detach() for x in tensors[:count]]
        with keeping_all():
            found = [ctx.of_chunk(at, *(x[at] for x in inputs)) for at in ctx.chunks]
        return torch.cat(found, -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, sums = ctx.saved_tensors, _Sums()
        pairs = list(zip(inputs, ctx.needs_input_grad[1:], strict=False))
        wholes = [x.new_zeros(x.shape) if wanted else None for x, wanted in pairs]
        for at in ctx.chunks:
            rows = [x.detach()[at].requires_grad_(wanted) for x, wanted in pairs]
            with torch.enable_grad(), keeping_all():
                result = ctx.of_chunk(at, *rows)
            with ctx.products.collecting(sums.add_product), autocast_off(gradient.device):
                found = gradients_of(result, [*rows, *ctx.weights], gradient[..., at])
            for whole, part in zip(wholes, found, strict=False):
                if whole is not None and part is not None:
                    whole[at] = part
            for weight, part in zip(ctx.weights, found[len(rows) :], strict=True):
                if part is not None:
                    sums.add(weight, part)
        return None, *wholes, *(sums.found.get(id(weight)) for weight in ctx.weights)
