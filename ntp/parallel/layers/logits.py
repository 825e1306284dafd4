"""Keeps a shard of the logits from passing for the whole."""

import functools
from collections.abc import MutableMapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ntp.errors import UsageError


def _refuse(*_args: object, **_kwargs: object) -> NoReturn:
    raise UsageError(
        "Each worker has only its part of the logits. Use the model's own loss (pass it labels), "
        "or call job.parallelize(model, gather_logits=True) to get whole, differentiable logits."
    )


def refuse_other_gradients(logits: Tensor, region: int, head: nn.Module) -> None:
    """Whatever else a shard of the logits comes from would get only that shard's gradient."""
    own, nodes, seen = set(map(id, head.parameters())), list[Any]([logits.grad_fn]), set()
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        entered, leaf = getattr(node, "region", None), getattr(node, "variable", None)
        if entered not in (None, region) or (leaf is not None and id(leaf) not in own):
            raise UsageError(
                "Between its head and its loss, the model combines the logits with a tensor that "
                "has a gradient, such as a learned scale. Each worker has only its part of them: "
                "apply that before the head, or call job.parallelize with gather_logits=True."
            )
        if entered is None and node.name() != "CheckpointFunctionBackward":  # which hides the head
            nodes += [earlier for earlier, _ in node.next_functions]


class _Withheld:
    """Stands in for the logits inside a tuple or a mapping, and raises at any use."""

    __getitem__ = __len__ = __iter__ = __float__ = __neg__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    __torch_function__: Any = classmethod(_refuse)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse()

    def __repr__(self) -> str:
        return "<sharded logits>"


@torch.compiler.disable
def withhold(output: Any) -> Any:
    """The model's output, with logits that raise when read."""
    if isinstance(output, Tensor):
        return output if output.dim() == 0 else _Withheld()
    if isinstance(output, tuple):
        # As in transformers: the loss, if there is one, and then the logits.
        place = next((i for i, x in enumerate(output) if isinstance(x, Tensor) and x.dim()), None)
        items = [_Withheld() if i == place else item for i, item in enumerate(output)]
        return type(output)(*items) if hasattr(output, "_fields") else tuple(items)
    if isinstance(output, MutableMapping) and "logits" in output:
        output["logits"] = _Withheld()
    if "logits" in getattr(output, "__dict__", ()):
        output.__dict__["logits"] = _Withheld()
        object.__setattr__(output, "__class__", _guarded(output.__class__))
    return output


@functools.cache
def _guarded(cls: Any) -> Any:
    def read(self: Any) -> Any:
        value = self.__dict__["logits"]
        return _refuse() if isinstance(value, _Withheld) else value

    def item(self: Any, key: Any) -> Any:
        value = cls.__getitem__(self, key)
        return _refuse() if isinstance(value, _Withheld) else value

    members = {
        "logits": property(read, lambda self, value: self.__dict__.update(logits=value)),
        "__repr__": lambda self: f"{cls.__name__}({self.__dict__})",
        "__module__": __name__,
    }
    if hasattr(cls, "__getitem__"):
        members["__getitem__"] = item
    return type(cls)(cls.__name__, (cls,), members)
