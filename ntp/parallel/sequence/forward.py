"""Runs a model's layers on each worker's own tokens, with the model's own code.

    outside the layers   whole tensors, or `Split` ones, which mean the same
    in a layer           plain tensors of [1, own tokens, width]: norms, routers, residuals
    in a block           whole again: its entry gathers, and its exit sums and scatters

The norm that follows the last layer counts as one more layer. What the outermost call returns is
gathered, so a script never holds a `Split`. A `Probe` follows each layer's first pass.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ntp import private
from ntp.errors import UsageError
from ntp.faults.errors import is_device_error
from ntp.parallel.layers import saved
from ntp.parallel.layers.blocks import Forward
from ntp.parallel.layers.projection import override
from ntp.parallel.layers.region import Context
from ntp.parallel.layers.split import Split, by_token, gathered, joined, rows_of
from ntp.parallel.layers.tokens import Tokens
from ntp.parallel.plans.registry import Layer
from ntp.parallel.sequence.hooks import HookGuard
from ntp.parallel.sequence.partial import check_whole, into_block, into_layer
from ntp.parallel.sequence.probe import Answer, Probe
from ntp.parallel.sequence.regather import Regathered


@dataclasses.dataclass(frozen=True)
class BlockEdges:
    """What a layer needs to know of a block in it."""

    name: str
    inputs: int  # how many of its first tensors have a row for each token
    saving: Sequence[Tensor]  # the parameters whose gradients need the whole of the first


def split_layers(root: nn.Module, layers: Sequence[Layer]) -> list[Layer]:
    """The plan's layers, and the norm that is defined right after them, if there is one."""
    if not layers:
        raise UsageError(
            "layout.sequence_parallel=true needs to know the model's layers, and the plan names "
            'none. Add the modules that follow one another, as in ntp.Layers("layers.*").'
        )
    named, inside = list(root.named_modules()), set(layers[-1].module.modules())
    last = max(place for place, (_, module) in enumerate(named) if module in inside)
    norms = [
        x for x in named[last + 1 : last + 2] if re.search("(RMS|Layer)Norm$", type(x[1]).__name__)
    ]
    return [*layers, *(Layer(private.plain_name(name), norm, ()) for name, norm in norms)]


class SequenceForward:
    def __init__(
        self,
        root: nn.Module,
        layers: Sequence[Layer],
        blocks: Mapping[nn.Module, BlockEdges],
        partial: Mapping[int, str],
        context: Context,
    ) -> None:
        """`partial` names the parameters whose gradients are sums over a worker's own tokens."""
        self._blocks, self._partial, self._context = blocks, partial, context
        self._splitting = context.splitting
        self._probe: Probe | None = None  # that is running
        self._answers: dict[nn.Module, tuple[int, Answer]] | None = None  # for one that is to
        self._probed: dict[Any, list[bool]] = {}
        context.split_blocks = set(blocks)
        context.check_whole = functools.partial(check_whole, parameters=partial)

        whole = {part for block in blocks for part in block.modules() if part is not block}
        own = {layer.module for layer in layers}
        on_rows = {part for layer in own for part in layer.modules()} - whole - own
        self._guard = HookGuard(root, on_rows, self._splitting)
        self._tables = self._guard.tables(root.modules())
        for block in blocks:
            override(block, functools.partial(self._run_block, block), compiles=True)
        for dropout in (part for part in whole if type(part) is nn.Dropout):
            override(dropout, by_token)  # after the output projection, it would gather
        for layer in layers:
            tables = self._guard.tables(layer.module.modules())
            override(layer.module, functools.partial(self._run_layer, layer, tables), compiles=True)
        for module in root.modules():
            if not own.isdisjoint(module.modules()):
                override(module, self._run_part, compiles=True)

    def _run_part(self, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        """The model, a layer, or any module between those."""
        with self._in_model() as outermost:
            output = forward(*args, **kwargs)
            return _with_whole_tensors(output) if outermost else output

    @contextlib.contextmanager
    def _in_model(self) -> Iterator[bool]:
        splitting = self._splitting
        if outermost := not (splitting.depth or private.in_backward()):
            self._guard.cover(self._tables)
        splitting.depth += 1
        try:
            yield outermost
        finally:
            splitting.depth -= 1

    def _run_layer(self, layer: Layer, tables: Any, forward: Forward, *args: Any, **kw: Any) -> Any:
        self._guard.cover(tables)
        call = _LayerCall(layer.name, forward, args, kw, self._context)
        key = layer.module, layer.module.training, call.kind
        self._answers = None if key in self._probed or private.in_backward() else {}
        outer, self._splitting.forward = self._splitting.forward, call.tokens
        restore_stream = self._context.use_own_stream()  # or all would draw the same masks
        try:
            inner, named = call.on_rows()
            output = forward(*inner, **named)
            if self._answers is not None:
                self._probed[key] = self._run_probe(layer, call)
            return call.joined(output, self._probed.get(key))
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            hardware = is_device_error(error) or isinstance(error, torch.OutOfMemoryError)
            if self._answers is not None and not (hardware or isinstance(error, UsageError)):
                self._run_probe(layer, call)  # which can say why the shapes did not fit
            raise
        finally:
            restore_stream()
            self._splitting.forward, self._answers = outer, None

    @torch.compiler.disable
    def _run_probe(self, layer: Layer, call: "_LayerCall") -> list[bool]:
        answers, self._answers = self._answers or {}, None
        self._probe = Probe(layer.name, layer.module, answers, self._partial)
        try:
            return self._probe.run(call.with_hidden, call.hidden, call.others)
        finally:
            self._probe = None

    def _run_block(self, block: nn.Module, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        given, edges = [*args, *kwargs.values()], self._blocks[block]
        first = [x for x in given if isinstance(x, Tensor)][: edges.inputs]
        places = [place for place, x in enumerate(given) if any(x is one for one in first)]
        if self._probe is not None:
            return self._probe.stand_in(block, given, places)
        splitting = self._splitting
        rows, tokens = self._into_block(edges, given, places)
        regathers = tokens.group.size > 1 and any(x.requires_grad for x in edges.saving)
        again = None
        if regathers and torch.is_grad_enabled() and not saved.in_checkpoint():
            again = Regathered(splitting, tokens)
        try:
            with saved.leaving_out(again.rule) if again else contextlib.nullcontext():
                named = dict(zip(kwargs, given[len(args) :], strict=True))
                output = forward(*given[: len(args)], **named)
        finally:
            splitting.entered = None
        total, answer = _first_tensor(edges.name, output)
        if total.shape[:-1] != tokens.shape:
            _refuse(f"{edges.name} returns {list(total.shape)} for the tokens {list(tokens.shape)}")
        if self._answers is not None:
            self._answers[block] = total.shape[-1], answer
        own = rows_of(total, tokens, splitting)
        return answer(_shaped(again.follow(own, rows) if again else own, tokens))

    @torch.compiler.disable
    def _into_block(
        self, edges: BlockEdges, given: list[Any], places: list[int]
    ) -> tuple[Tensor, Tokens]:
        """Changes `given`. Returns the rows of the first input, and its tokens."""
        splitting, inputs = self._splitting, {}
        if (layer := splitting.layer) is None or not places:
            _refuse(f"{edges.name} was not called by its layer, on the hidden state")
        for place, x in enumerate(given):
            if place in places:
                if id(x) not in inputs:
                    rows, tokens = _unshaped(x, layer, f"The input of {edges.name}")
                    inputs[id(x)] = x, rows, tokens, joined(rows, tokens, splitting)
                given[place] = inputs[id(x)][-1]
            elif isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():
                given[place] = into_block(x, layer.group.rank)
        return next(iter(inputs.values()))[1:3]


class _LayerCall:
    """A layer's arguments. Those that are shaped as the hidden state are split, as it is."""

    @torch.compiler.disable
    def __init__(self, name: str, forward: Forward, args: Any, kwargs: Any, context: Context):
        self._name, self._forward, self._context = name, forward, context
        self._given, self._names = [*args, *kwargs.values()], list(kwargs)
        floats = [(i, x) for i, x in enumerate(self._given) if _is_float(x)]
        if not floats or floats[0][1].dim() < 2:
            _refuse(f"{name} does not take the hidden state as an argument of its own")
        self._places = [i for i, x in floats if x.shape == floats[0][1].shape]
        self.hidden = [self._given[place] for place in self._places]
        self.others = [x for place, x in enumerate(self._given) if place not in self._places]
        self.tokens = Tokens(tuple(self.hidden[0].shape[:-1]), context.current()[0])
        # What the layer's code may branch on, or broadcast.
        self._leaves = list(map(_leaves, self._given))
        self.kind = *self._names, *(_kind(x) for leaves in self._leaves for x in leaves)
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}

    @torch.compiler.disable
    def on_rows(self) -> tuple[list[Any], dict[str, Any]]:
        splitting, trains = self._context.splitting, torch.is_grad_enabled()

        def enter(x: Tensor) -> Tensor:
            if x.requires_grad:
                inside = into_layer(gathered(x), splitting.group)
                self._originals[id(inside)] = inside, x
            return inside if x.requires_grad else gathered(x)

        given = list(self._given)
        for place, value in enumerate(given):
            tensors = [x for x in self._leaves[place] if isinstance(x, Tensor)]
            for x in (x for x in tensors if trains and x.requires_grad):
                self._context.check_whole(x)
            if place in self._places:
                given[place] = _shaped(rows_of(value, self.tokens, splitting), self.tokens)
            elif any((trains and x.requires_grad) or isinstance(x, Split) for x in tensors):
                given[place] = private.tree_map_only(Tensor, enter if trains else gathered, value)
        return self._arguments(given)

    def with_hidden(self, *hidden: Tensor) -> Any:
        given = list(self._given)
        for place, x in zip(self._places, hidden, strict=True):
            given[place] = x
        args, kwargs = self._arguments(given)
        return self._forward(*args, **kwargs)

    @torch.compiler.disable
    def joined(self, output: Any, with_tokens: list[bool] | None) -> Any:
        """`with_tokens` has a flag for each of the output's leaves, once the probe has run."""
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

    def _arguments(self, given: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        count = len(given) - len(self._names)
        return given[:count], dict(zip(self._names, given[count:], strict=True))


def _leaves(value: Any) -> list[Any]:
    """Most arguments are no containers, and pytree is slow to say so."""
    return private.tree_leaves(value) if isinstance(value, tuple | list | dict) else [value]


def _kind(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, *(size == 1 for size in value.shape)
    return value if isinstance(value, bool | str) else type(value)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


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


def _first_tensor(name: str, output: Any) -> tuple[Tensor, Answer]:
    """A block's sum, and a function that puts another tensor in its place."""
    if isinstance(output, Tensor):
        return output, lambda x: x
    if type(output) not in (tuple, list) or not isinstance(output[0], Tensor):
        _refuse(f"{name} returns a {type(output).__name__} that does not start with a tensor")
    kind, others = type(output), list(map(gathered, output[1:]))
    return output[0], lambda x: kind([x, *others])


@torch.compiler.disable
def _with_whole_tensors(output: Any) -> Any:
    def convert(value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            for key, item in getattr(value, "__dict__", {}).items():
                vars(value)[key] = _with_whole_tensors(item)
        return gathered(value)

    def is_open(value: Any) -> bool:
        return isinstance(value, Split) or dataclasses.is_dataclass(value)

    leaves, tree = private.tree_flatten(output)
    if not any(map(is_open, leaves)):
        return output
    return tree.unflatten(list(map(convert, leaves)))


def _refuse(what: str) -> NoReturn:
    raise UsageError(
        f"{what}, so layout.sequence_parallel=true cannot split its tokens. Keep them in the "
        "leading dimensions of a tensor that goes from layer to layer, or turn the setting off."
    )
