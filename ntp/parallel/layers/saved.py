"""Leaves tensors out of what autograd saves, and makes them again for the backward pass.

Only the innermost of torch's saved-tensor hooks counts, so these pass on whatever they do keep.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ntp import private

Remake = Callable[[], Tensor]
# Is given a tensor that is no view. Returns a function that makes it again, or None to keep it.
Rule = Callable[[Tensor], Remake | None]


def in_checkpoint() -> bool:
    """Whether what is saved now is dropped anyway, or is about to be used."""
    hooks = private.saved_tensors_hooks()
    by_torch = hooks and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
    return bool(by_torch) or private.in_backward()


def leaving_out(rule: Rule) -> contextlib.AbstractContextManager[None]:
    pack_outer, unpack_outer = private.saved_tensors_hooks() or (_pack, _unpack)

    def pack(tensor: Tensor) -> tuple[Callable[[Any], Tensor], Any]:
        base = private.base_of(tensor)
        if private.count_changes(base) or (remake := rule(base)) is None:
            return unpack_outer, pack_outer(tensor)
        return _view, (remake, tensor.shape, tensor.stride(), tensor.storage_offset())

    return torch.autograd.graph.saved_tensors_hooks(pack, _unpack_either)


def is_passed_on(unpack: Callable[..., Any] | None) -> bool:
    """Whether a tensor with that hook was saved under `leaving_out`."""
    return unpack is _unpack_either


def keeping_all() -> contextlib.AbstractContextManager[None]:
    """For a graph that is used at once, and so is none of an outer checkpoint's business."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _unpack_either(packed: tuple[Callable[[Any], Tensor], Any]) -> Tensor:
    return packed[0](packed[1])


def _view(packed: Any) -> Tensor:
    remake, *geometry = packed
    view: Tensor = remake().as_strided(*geometry)
    return view


def _pack(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), private.count_changes(tensor)  # or an output would keep itself alive


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    """Under hooks, autograd does not check this itself."""
    tensor, changes = packed
    if private.count_changes(tensor) != changes:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {tuple(tensor.shape)}"
        )
    return tensor
