"""Takes a layer's arguments to a worker's own rows and its result back; a block's the other way.

torch.compile is kept out of all of this. It compiles what lies between.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from ntp import private
from ntp.errors import UsageError
from ntp.parallel.layers import saved
from ntp.parallel.layers.region import Context
from ntp.parallel.layers.split import Split, Splitting, gathered, joined, rows_of
from ntp.parallel.layers.tokens import Tokens
from ntp.parallel.sequence.partial import into_block, into_layer
from ntp.parallel.sequence.regather import Regathered

Arguments = tuple[list[Any], dict[str, Any]]
Answer = Callable[[Tensor], Any]  # a block's result, given the sum that is part of it
_WHOLE = "_ntp_whole"


class LayerCall:
    """The arguments that are shaped as the hidden state are split, as it is."""

    def __init__(self, name: str, args: Any, kwargs: Any, context: Context) -> None:
        self._name, self._context = name, context
        self._given, self._names = [*args, *kwargs.values()], list(kwargs)
        if context.splitting.forward is not None:
            _refuse(f"{name} is called inside another layer")
        floats = [(i, x) for i, x in enumerate(self._given) if _is_float(x)]
        if not floats or floats[0][1].dim() < 2:
            _refuse(f"{name} does not take the hidden state as an argument of its own")
        self._places = [i for i, x in floats if x.shape == floats[0][1].shape]
        self.hidden = [self._given[place] for place in self._places]
        self.others = [x for place, x in enumerate(self._given) if place not in self._places]
        self.tokens = Tokens(tuple(self.hidden[0].shape[:-1]), context.current()[0])
        self._leaves = list(map(_leaves, self._given))
        # What the layer's code may branch on, or broadcast.
        kinds = (_kind(x) for leaves in self._leaves for x in leaves)
        self.kind = *self._names, *self._places, *kinds
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}

    def on_rows(self) -> Arguments:
        given, splitting = list(self._given), self._context.splitting
        for place, value in enumerate(given):
            tensors = [x for x in self._leaves[place] if isinstance(x, Tensor)]
            for x in filter(_trains, tensors):
                self._context.check_whole(x)
            if place in self._places:
                given[place] = _shaped(rows_of(value, self.tokens, splitting), self.tokens)
                if place != self._places[0]:
                    note_whole(given[place], value)
            elif any(_trains(x) or isinstance(x, Split) for x in tensors):
                given[place] = private.tree_map_only(Tensor, self._enter, value)
        return _arguments(given, self._names)

    def with_hidden(self, hidden: Sequence[Tensor]) -> Arguments:
        given = list(self._given)
        for place, x in zip(self._places, hidden, strict=True):
            given[place] = x
            if place != self._places[0]:
                note_whole(x, self._given[place])
        return _arguments(given, self._names)

    def result(self, output: Any, with_tokens: list[bool] | None) -> Any:
        """`with_tokens` has a flag for each of the output's leaves, as the probe found."""
        leaves, tree = private.tree_flatten(output)
        if with_tokens is None or len(with_tokens) != len(leaves):
            _refuse(f"What {self._name} returns differs between calls with like arguments")
        if not any(with_tokens):
            _refuse(f"{self._name} returns a {type(output).__name__}, and not the hidden state")
        for place, x in enumerate(leaves):
            if with_tokens[place]:
                rows, tokens = _unshaped(x, self.tokens, f"The output of {self._name}")
                leaves[place] = joined(rows, tokens, self._context.splitting)
            elif id(x) in self._originals:
                leaves[place] = self._originals[id(x)][1]
        return tree.unflatten(leaves)

    def _enter(self, x: Tensor) -> Tensor:
        if not _trains(x):
            return gathered(x)
        inside = into_layer(gathered(x), self._context.splitting.group)
        self._originals[id(inside)] = inside, x
        return inside


@dataclass(frozen=True)
class BlockEdges:
    """What a layer needs to know of a block in it."""

    name: str
    inputs: int  # how many of its first tensors have a row for each token
    saving: Sequence[Tensor]  # the parameters whose gradients need the whole of the first

    def places(self, given: Sequence[Any]) -> list[int]:
        """Of the arguments that are gathered. One tensor may be given several times."""
        first = [x for x in given if isinstance(x, Tensor)][: self.inputs]
        return [place for place, x in enumerate(given) if any(x is one for one in first)]


class BlockCall:
    """Call the block with `arguments`, under `saving`, and give `result` its output."""

    def __init__(self, edges: BlockEdges, args: Any, kwargs: Any, splitting: Splitting) -> None:
        self._name, self._splitting = edges.name, splitting
        given = [*args, *kwargs.values()]
        places, layer, split = edges.places(given), splitting.layer, {}
        if layer is None or not places:
            _refuse(f"{edges.name} was not called by its layer, on the hidden state")
        for place, x in reversed(list(enumerate(given))):
            if place in places:
                self._rows, self._tokens = _unshaped(x, layer, f"The input of {edges.name}")
                if id(x) not in split:
                    split[id(x)] = joined(self._rows, self._tokens, splitting)
                given[place] = split[id(x)]
            elif (whole := whole_of(x)) is not None:
                given[place] = whole
            elif _trains(x):
                given[place] = into_block(x, layer.group.rank)
        self.arguments = _arguments(given, list(kwargs))
        self._again: Regathered | None = None
        self.saving: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if layer.group.size > 1 and any(map(_trains, edges.saving)) and not saved.in_checkpoint():
            self._again = Regathered(splitting, self._tokens)
            self.saving = saved.leaving_out(self._again.rule)

    def result(self, output: Any) -> tuple[Tensor, Answer]:
        """This worker's rows of the sum, and how to put a tensor in its place."""
        total, answer = self._first_tensor(output)
        if total.shape[:-1] != self._tokens.shape:
            _refuse(
                f"{self._name} returns {list(total.shape)} for {list(self._tokens.shape)} tokens"
            )
        own = rows_of(total, self._tokens, self._splitting)
        if self._again is not None:
            own = self._again.follow(own, self._rows)
        return _shaped(own, self._tokens), answer

    def _first_tensor(self, output: Any) -> tuple[Tensor, Answer]:
        if isinstance(output, Tensor):
            return output, lambda x: x
        if type(output) not in (tuple, list) or not isinstance(output[0], Tensor):
            _refuse(f"{self._name} returns neither a tensor nor a tuple that starts with one")
        kind, others = type(output), list(map(gathered, output[1:]))
        return output[0], lambda x: kind([x, *others])


def note_whole(rows: Tensor, whole: Tensor) -> None:
    """A context or a mask may have the hidden state's shape by chance, and a block needs it all."""
    vars(rows)[_WHOLE] = whole, torch.is_grad_enabled(), _changes(rows)


def whole_of(x: Any) -> Tensor | None:
    """Not inside a reentrant checkpoint, whose recomputation would get a copy without the note."""
    whole, *then = getattr(x, _WHOLE, [None])
    return whole if whole is not None and then == [torch.is_grad_enabled(), _changes(x)] else None


def _changes(x: Tensor) -> int:
    return 0 if x.is_inference() else private.count_changes(x)


def _arguments(given: list[Any], names: list[str]) -> Arguments:
    count = len(given) - len(names)
    return given[:count], dict(zip(names, given[count:], strict=True))


def _leaves(value: Any) -> list[Any]:
    """Most arguments are no containers, and pytree is slow to say so."""
    return private.tree_leaves(value) if isinstance(value, tuple | list | dict) else [value]


def _kind(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, *(size == 1 for size in value.shape)
    return value if isinstance(value, bool | str) else type(value)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _trains(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def _shaped(rows: Tensor, tokens: Tokens) -> Tensor:
    """With as many dimensions as the whole has."""
    return rows.view(*[1] * (len(tokens.shape) - 1), *rows.shape)


def _unshaped(x: Tensor, layer: Tokens, what: str) -> tuple[Tensor, Tokens]:
    """The reverse, for a tensor in which the layer's code may have flattened the tokens."""
    tokens = layer if x.dim() > len(layer.shape) else layer.flattened()
    rank = len(tokens.shape)
    if x.shape[:rank] != (*[1] * (rank - 1), max(layer.own, 1)):
        _refuse(f"{what} has the shape {list(x.shape)}, with the tokens in other dimensions")
    return x.flatten(0, rank - 1), tokens


def _refuse(what: str) -> NoReturn:
    raise UsageError(
        f"{what}, so layout.sequence_parallel=true cannot split its tokens. Keep them in the "
        "leading dimensions of a tensor that goes from layer to layer, or turn the setting off."
    )
