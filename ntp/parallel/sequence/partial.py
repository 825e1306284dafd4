"""Inside a layer, a gradient is a sum over the worker's own tokens. Outside, it is the whole.

So a tensor that has no tokens needs an edge where it goes from one to the other. A layer's
parameter has none, and the gradient sync adds up its parts. It must then be used only in there.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ntp.errors import UsageError
from ntp.parallel.layers.split import PARTIAL
from ntp.parallel.layers.tokens import Reducer

_SUMMED = "_ntp_summed"


def into_layer(x: Tensor, group: Callable[[], Reducer]) -> Tensor:
    inside: Tensor = _Summed.apply(x, group)
    inside.grad_fn.metadata[_SUMMED] = True  # type: ignore[union-attr, index]
    return inside


def into_block(x: Tensor, rank: int) -> Tensor:
    """The block's edge sums this one's gradient, which only one worker may then count."""
    return x * (rank == 0) + x.detach() * (rank != 0)


def check_whole(tensor: Tensor, parameters: Mapping[int, str]) -> None:
    """For a tensor outside the layers. It looks back as far as the last layer's output."""
    nodes: list[Any] = [tensor.grad_fn or torch.autograd.graph.get_gradient_edge(tensor).node]
    seen = set()
    while nodes:
        if (node := nodes.pop()) is None or node in seen or PARTIAL in node.metadata:
            continue
        seen.add(node)
        name = parameters.get(id(getattr(node, "variable", None)))
        if name or _SUMMED in node.metadata:
            raise UsageError(
                f"{name or 'A tensor that a layer computed from its arguments'} is used outside "
                "its layer. With layout.sequence_parallel=true each worker has a part of its "
                "gradient, so that use would count once for each. Use the optimizer's "
                "weight_decay for a penalty, or turn the setting off."
            )
        nodes += [earlier for earlier, _ in node.next_functions]


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Callable[[], Reducer]) -> Tensor:
        ctx.group = group
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        ctx.group().all_reduce(total).wait()
        return total, None
