"""Each parameter's state: the optimizer's own, and what ntp keeps beside it.

tensors   shaped as the parameter, and sharded as it is
others    of another shape, such as Adafactor's rows; whole in each worker of its stages
scalars   all else; alike in every worker of the job
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ntp.errors import UsageError
from ntp.layout.units import Share
from ntp.parallel.model import ShardedModel
from ntp.parallel.plans.placement import Placement
from ntp.parallel.plans.registry import Entry
from ntp.state.live.several import Optimizers

MASTER = "<master>"  # the fp32 copy of a bf16 parameter
AVERAGE = "<average>"  # its moving average
Form = dict[str, Any]  # by those three kinds: each key's type; its type and shape; its value


@dataclass(frozen=True)
class Update:
    """A parameter's next state. It has no tensors where other groups keep them."""

    form: Form
    tensors: dict[str, Tensor]


def has_elements(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def form_of(state: Mapping[str, Any], shape: tuple[int, ...]) -> Form:
    """Of a whole parameter's state."""
    tensors = {key: state[key] for key in sorted(state) if has_elements(state[key])}
    others = {key: x for key, x in tensors.items() if x.shape != shape}
    return {
        "tensors": {key: _type_name(x) for key, x in tensors.items() if key not in others},
        "others": {key: [_type_name(x), list(x.shape)] for key, x in others.items()},
        "scalars": {key: x for key, x in state.items() if key not in tensors},
    }


class States:
    def __init__(self, model: ShardedModel, optimizers: Optimizers) -> None:
        self._model, self._optimizers = model, optimizers
        self.masters: dict[Tensor, Tensor] = {}
        self.averages: dict[Tensor, Tensor] = {}
        self._own = {MASTER: self.masters, AVERAGE: self.averages}
        # For each of the others, the parameter's entry with that tensor's placement.
        self._others: dict[Tensor, dict[str, Entry]] = {}

    def keys(self, entry: Entry) -> Iterator[tuple[Entry, str]]:
        """Of all its tensors, each with the entry that places it."""
        yield from ((entry, key) for key, own in self._own.items() if entry.tensor in own)
        yield from ((entry, key) for key in self.sharded(entry))
        yield from ((other, key) for key, other in self._others.get(entry.tensor, {}).items())

    def sharded(self, entry: Entry) -> dict[str, Tensor]:
        """The optimizer's."""
        state, others = self._optimizers.state(entry.tensor), self._others.get(entry.tensor, ())
        return {k: state[k] for k in sorted(state) if has_elements(state[k]) and k not in others}

    def get(self, entry: Entry, key: str) -> Tensor:
        parameter = entry.tensor
        return self._own[key][parameter] if key in self._own else self._live(parameter)[key]

    def set(self, entry: Entry, key: str, tensor: Tensor) -> None:
        if key in self._own:
            self._own[key][entry.tensor] = tensor
        else:
            self._live(entry.tensor)[key] = tensor

    def form(self, entry: Entry) -> Form:
        state, form = self._optimizers.state(entry.tensor), dict[str, Any](tensors={})
        for placed, key in self.keys(entry):
            name = _type_name(self.get(entry, key))
            if placed is entry:
                form["tensors"][key] = name
            else:
                form.setdefault("others", {})[key] = [name, list(placed.placement.shape)]
        return form | {"scalars": {k: x for k, x in state.items() if not has_elements(x)}}

    def take_all(self) -> dict[Entry, dict[str, Tensor]]:
        """Empty it. Returns the tensors that it had."""
        had = {e: {k: self.get(e, k) for _, k in self.keys(e)} for e in self._model.parameters}
        tables: list[dict[Tensor, Any]] = [*self._own.values(), self._others]
        for table in (*tables, *(optimizer.state for optimizer in self._optimizers.all)):
            table.clear()
        return had

    def adopt(self, entry: Entry, form: Form, share: Share, known: Mapping[str, Tensor]) -> None:
        """Tensors that are not `known` are sized for `share`, and unfilled."""
        parameter, earlier = entry.tensor, self._others.pop(entry.tensor, {})
        self._optimizers.of(parameter).state.pop(parameter, None)
        if form["scalars"]:
            self._live(parameter).update(form["scalars"])
        placed = [(key, name, entry) for key, name in form["tensors"].items()]
        for key, (name, shape) in form.get("others", {}).items():
            placement, other = Placement(tuple(shape), space=self.home_of(entry)), earlier.get(key)
            if other is None or other.placement != placement:
                other = Entry(entry.name, parameter, placement, ())
            self._others.setdefault(parameter, {})[key] = other
            placed.append((key, name, other))
        for key, name, other in placed:
            shape, dtype = other.placement.shape_of(other.placement.cut(share)), vars(torch)[name]
            tensor = known.get(key)
            if tensor is None or tensor.shape != shape:
                tensor = parameter.new_empty(shape, dtype=dtype)
            self.set(entry, key, tensor.to(dtype))

    def home_of(self, entry: Entry) -> int:
        """The space of its others: that of all that its stages hold whole."""
        geometry, span = self._model.geometry, self._model.span_of(entry)
        for space, holders in enumerate(geometry.spans):
            if holders == span and geometry.is_replicated(space):
                return space
        raise UsageError(
            f"The optimizer has state that is not shaped as {entry.name}, which the stages {span} "
            "share. Give that parameter an element-wise optimizer, such as AdamW, or untie it."
        )

    def _live(self, parameter: Tensor) -> dict[str, Any]:
        state: dict[str, Any] = self._optimizers.of(parameter).state[parameter]
        return state


def _type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
