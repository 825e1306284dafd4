"""Keeps a shard of the logits from passing for the whole, and gives it to what can use it."""

import functools
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ntp.errors import UsageError
from ntp.layout.ranges import Ranges
from ntp.parallel.layers.linear import Products
from ntp.parallel.layers.tokens import Reducer


@dataclass(frozen=True)
class Shard:
    """Which of the vocabulary's rows a worker's logits are for."""

    group: Reducer
    columns: list[Ranges]  # those of each of the group's workers
    held: Tensor  # its own
    local: Tensor  # for each row, its place among those, or -1
    products: Products


@dataclass(frozen=True)
class Logits:
    values: Tensor
    shard: Shard | None  # None if they are whole

    @property
    def vocabulary(self) -> int:
        return self.values.shape[-1] if self.shard is None else len(self.shard.local)


Opener = Callable[[], Logits]


def _refuse(*_args: object, **_kwargs: object) -> NoReturn:
    raise UsageError(
        "Each worker has only its part of the logits. Use the model's own loss (pass it labels), "
        "or give ntp.token_log_probs the output itself, or call "
        "job.parallelize(model, gather_logits=True) to get whole, differentiable logits."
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

    def __init__(self, opener: Opener) -> None:
        self._opener = opener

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
def withhold(output: Any, keep: Callable[[Any], Opener]) -> Any:
    """The model's output, with logits that raise when read."""
    if isinstance(output, Tensor):
        return output if output.dim() == 0 else _Withheld(keep(output))
    if isinstance(output, tuple):
        # As in transformers: the loss, if there is one, and then the logits.
        place = next((i for i, x in enumerate(output) if isinstance(x, Tensor) and x.dim()), None)
        items = [_Withheld(keep(item)) if i == place else item for i, item in enumerate(output)]
        return type(output)(*items) if hasattr(output, "_fields") else tuple(items)
    withheld = _Withheld(keep(_named_logits(output)))
    if isinstance(output, MutableMapping) and "logits" in output:
        output["logits"] = withheld
    if "logits" in getattr(output, "__dict__", ()):
        output.__dict__["logits"] = withheld
        object.__setattr__(output, "__class__", _guarded(output.__class__))
    return output


def logits_of(output: Any) -> Logits:
    """Of what any causal language model returned, parallelized or not."""
    given = output if isinstance(output, tuple) else (output, _named_logits(output))
    for item in given:
        if isinstance(item, _Withheld):
            return item._opener()
        if isinstance(item, Tensor) and item.dim():
            return Logits(item, None)
    raise UsageError(f"A model's output with logits is needed, not a {type(output).__name__}.")


def _named_logits(output: Any) -> Any:
    if isinstance(output, _Withheld):
        return None
    if "logits" in getattr(output, "__dict__", ()):
        return output.__dict__["logits"]
    return output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)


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
