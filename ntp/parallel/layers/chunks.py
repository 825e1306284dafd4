"""The head and the loss, a chunk of the tokens at a time.

    for each chunk   logits -> loss, with one small all-reduce -> gradients -> free the logits

The gradients are taken in the forward pass, so no product is computed twice. The backward pass
scales them. What is kept between the two is the hidden state's gradient and the head's.
"""

from typing import Any

import torch
from torch import Tensor

from ntp import private
from ntp.layout.loss_chunks import count_chunks
from ntp.parallel.layers.deferred import Formula, gradients_of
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
