"""Selective recomputation: a cheap operation's result is not saved if its operands already are.

    saved as ever   gate, up, silu(gate), silu(gate) * up       x, x / rms, weight * x / rms
    and here        gate, up                                    x

It reads those operands from autograd's graph. So it runs none of the model's code again, draws no
random number, and repeats no matrix product or collective.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ntp import private
from ntp.parallel.layers import saved
from ntp.parallel.layers.absent import Absent
from ntp.parallel.layers.split import Split

_CAST, _EDGE = "ToCopyBackward0", "_EnterBackward"  # a block's entry passes a whole tensor on
_CASTS = (Tensor.to, Tensor.type, Tensor.type_as, Tensor.float, Tensor.bfloat16, Tensor.double)
_OF_UNCHANGED = "_ntp_of_unchanged"

# By autograd's name for a node: the function, and the names under which it has saved the operands.
_CHEAP: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "MulBackward0": (torch.mul, ("self", "other")),
    "SiluBackward0": (F.silu, ("self",)),
    "GeluBackward0": (lambda x, how: F.gelu(x, approximate=how), ("self", "approximate")),
}


@contextlib.contextmanager
def selective_recomputation() -> Iterator[None]:
    """Around a forward pass: leaves the results of norms and activations for the backward pass.

    The gradients keep their bits. Inside an activation checkpoint it changes nothing.
    """
    if saved.in_checkpoint():
        yield
        return
    with saved.leaving_out(_rule), _NotingCasts():
        yield


class _NotingCasts(TorchFunctionMode):
    """Autograd does not record a change without gradients, and a cast's counter starts anew."""

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if torch.compiler.is_dynamo_compiling() or op not in _CASTS or type(result) is not Tensor:
            return result
        node: Any = result.grad_fn
        if node is not None and result is not args[0] and not private.count_changes(args[0]):
            node.metadata[_OF_UNCHANGED] = True
        return result


def _rule(tensor: Tensor) -> saved.Remake | None:
    node: Any = tensor.grad_fn
    if node is None or isinstance(tensor, Absent | Split) or tensor.storage_offset():
        return None
    source, place = node, tensor.output_nr
    for kind in (_EDGE, _CAST, _EDGE):  # a second cast might have rounded it
        if source is not None and source.name() == kind:
            if kind == _CAST and _OF_UNCHANGED not in source.metadata:
                return None
            source, place = source.next_functions[place]
    if source is None or source.name() not in _CHEAP:
        return None
    # A checkpoint's tensors can be unpacked only once, and a product saves only what it needs.
    operands = private.unpack_hooks(source, _CHEAP[source.name()][1])
    if not all(map(saved.is_passed_on, operands)):
        return None
    form = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    return functools.partial(_recompute, source, form)


def _recompute(source: Any, form: Any) -> Tensor:
    """Several projections may have saved it, and they get one tensor while any still has that."""
    latest: Tensor | None = source.metadata.get(form, lambda: None)()
    if latest is None:
        function, names = _CHEAP[source.name()]
        with torch.no_grad():
            latest = function(*(private.saved_value(source, name) for name in names))
            if (latest.shape, latest.stride(), latest.dtype, latest.device) != form:
                into = torch.empty_strided(*form[:2], dtype=form[2], device=form[3])
                latest = into.copy_(latest)
        source.metadata[form] = weakref.ref(latest)
    return latest
