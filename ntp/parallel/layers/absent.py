"""Stands in for a tensor that an earlier stage computed: the embeddings, or a layer's output.

Each stage runs the model's code before its layers, which builds masks and rotary tables from such
a tensor's shape. Whatever is computed from its values is absent too, and so ntp sees if a model
needs more of an earlier stage than the hidden state. It takes no memory and launches nothing.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ntp import private
from ntp.errors import UsageError


def refuse_more(what: str) -> NoReturn:
    raise UsageError(
        f"{what}. Only the hidden state, a layer's first tensor, passes from one pipeline stage "
        "to the next. Keep all that a layer needs of earlier ones in that one tensor, or use "
        "layout.stages=1."
    )


class Absent(Tensor):
    """Has a shape and a type, but no values."""

    __torch_function__: Any = private.no_torch_function
    origin: Any  # passed on to all that is computed from it

    @staticmethod
    def __new__(cls, like: Tensor, device: torch.device, origin: Any = None) -> "Absent":
        absent: Absent = private.make_wrapper(cls, like, device)
        absent.origin = origin
        return absent

    def __init__(self, like: Tensor, device: torch.device, origin: Any = None) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a tensor of an earlier stage, of shape {tuple(self.shape)}>"

    def tolist(self, *_: Any, **__: Any) -> NoReturn:
        refuse_more("The script reads a tensor that an earlier stage computed")

    numpy = tolist

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given, name = (args, kwargs or {}), op.overloadpacket.__name__
        absent = [x for x in private.tree_leaves(given) if isinstance(x, cls)]
        device = given[1].get("device") or absent[0].device
        origin = next((x.origin for x in absent if x.origin is not None), None)
        if name.endswith("_") and not all(isinstance(x, cls) for x in private.tree_leaves(args[0])):
            absent[0].tolist()  # it would be written into a real tensor
        args, kwargs = private.tree_map_only(Tensor, _on_meta, given)
        if len(absent) == 1 and (name.startswith("new_") or name.endswith("_like")):
            return op(*args, **kwargs | {"device": device})
        try:
            result = op(*args, **kwargs | {key: "meta" for key in kwargs if key == "device"})
        except (RuntimeError, NotImplementedError):  # its result depends on the values
            absent[0].tolist()
        if name.endswith("_"):
            return given[0][0]
        return private.tree_map_only(Tensor, lambda x: cls(x, device, origin), result)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
