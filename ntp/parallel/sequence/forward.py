"""Runs a model's layers on each worker's own tokens, with the model's own code.

    outside the layers   whole tensors, or `Split` ones, which mean the same
    in a layer           plain tensors of [1, own tokens, width]: norms, routers, residuals
    in a block           whole again: its entry gathers, and its exit sums and scatters

The norm that follows the last layer counts as one more layer. What the outermost call returns is
gathered, so a script never holds a `Split`. A `Probe` follows each layer's first pass.
"""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ntp import private
from ntp.errors import UsageError
from ntp.faults.errors import is_device_error
from ntp.parallel.layers.blocks import Forward
from ntp.parallel.layers.projection import override
from ntp.parallel.layers.region import Context
from ntp.parallel.layers.split import Split, by_token, gathered
from ntp.parallel.plans.registry import Layer
from ntp.parallel.sequence.calls import Answer, Arguments, BlockCall, BlockEdges, LayerCall
from ntp.parallel.sequence.hooks import HookGuard
from ntp.parallel.sequence.partial import check_whole
from ntp.parallel.sequence.probe import Probe

_NORM = re.compile("(RMS|Layer)Norm$")


def split_layers(root: nn.Module, layers: Sequence[Layer]) -> list[Layer]:
    """The plan's layers, and the norm that is defined right after them, if there is one."""
    if not layers:
        raise UsageError(
            "layout.sequence_parallel=true needs to know the model's layers, and the plan names "
            'none. Add the modules that follow one another, as in ntp.Layers("layers.*").'
        )
    named, inside = list(root.named_modules()), set(layers[-1].module.modules())
    last = max(place for place, (_, module) in enumerate(named) if module in inside)
    after = [Layer(private.plain_name(name), x, ()) for name, x in named[last + 1 : last + 2]]
    return [*layers, *(one for one in after if _NORM.search(type(one.module).__name__))]


class SequenceForward:
    """Each `_run` method leaves the model's code to torch.compile, and hides all else from it."""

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
        self._answers: dict[nn.Module, tuple[int, Answer]] | None = None  # for one that will
        self._probed: dict[Any, list[bool]] = {}
        context.split_blocks = set(blocks)
        context.check_whole = functools.partial(check_whole, parameters=partial)

        whole = {part for block in blocks for part in block.modules() if part is not block}
        own = {layer.module for layer in layers}
        on_rows = {part for layer in own for part in layer.modules()} - whole - own
        self._guard = HookGuard(root, on_rows, self._splitting)
        self._tables = {x: self._guard.tables(x.modules()) for x in (root, *own)}
        self._root = root
        self._partial_tensors = [x for x in root.parameters() if id(x) in partial]
        for block in blocks:
            override(block, functools.partial(self._run_block, block), compiles=True)
        for dropout in (part for part in whole if type(part) is nn.Dropout):
            override(dropout, by_token)  # after the output projection, it would gather
        for layer in layers:
            override(layer.module, functools.partial(self._run_layer, layer), compiles=True)
        for module in root.modules():
            if not own.isdisjoint(module.modules()):
                override(module, self._run_part, compiles=True)

    def _run_part(self, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        """The model, a layer, or any module between those."""
        outermost = self._enter_part()
        try:
            output = forward(*args, **kwargs)
            return _with_whole_tensors(output) if outermost else output
        finally:
            self._splitting.depth -= 1

    @torch.compiler.disable
    def _enter_part(self) -> bool:
        if outermost := not (self._splitting.depth or private.in_backward()):
            self._guard.cover(self._tables[self._root])
            for hooked in filter(private.has_gradient_hooks, self._partial_tensors):
                raise UsageError(
                    f"{self._partial[id(hooked)]} has a hook on its gradient, of which each worker "
                    "has only its own tokens' part with layout.sequence_parallel=true. Use a step "
                    "pre-hook of the optimizer, which sees the sum, or turn the setting off."
                )
        self._splitting.depth += 1
        return outermost

    def _run_layer(self, layer: Layer, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        call, (inner, named), restore = self._enter_layer(layer, args, kwargs)
        try:
            output = forward(*inner, **named)
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            self._explain(layer, forward, call, error)
            raise
        else:
            return self._leave_layer(layer, forward, call, output)
        finally:
            restore()

    @torch.compiler.disable
    def _enter_layer(
        self, layer: Layer, args: Any, kwargs: Any
    ) -> tuple[LayerCall, Arguments, Any]:
        self._guard.cover(self._tables[layer.module])  # transformers adds its own in a pass
        call = LayerCall(layer.name, args, kwargs, self._context)
        arguments = call.on_rows()
        known = (_key(layer, call), torch.is_grad_enabled()) in self._probed
        known = known or private.in_backward()
        self._splitting.forward, self._answers = call.tokens, None if known else {}
        restore_stream = self._context.use_own_stream()  # or all would draw the same masks

        @torch.compiler.disable
        def restore() -> None:
            restore_stream()
            self._splitting.forward = self._splitting.entered = self._answers = None

        return call, arguments, restore

    @torch.compiler.disable
    def _leave_layer(self, layer: Layer, forward: Forward, call: LayerCall, output: Any) -> Any:
        key, grad = _key(layer, call), torch.is_grad_enabled()
        # A reentrant checkpoint runs a layer without gradients, and later with them.
        later = layer.module.training and not torch.is_inference_mode_enabled()
        for mode in sorted({grad, grad or later}) if self._answers is not None else ():
            with torch.set_grad_enabled(mode):
                self._probed[key, mode] = self._run_probe(layer, forward, call)
        return call.result(output, self._probed.get((key, grad), self._probed.get((key, False))))

    @torch.compiler.disable
    def _explain(self, layer: Layer, forward: Forward, call: LayerCall, error: Exception) -> None:
        """If a first pass failed for lack of the other tokens, the probe says where."""
        other = is_device_error(error) or isinstance(error, torch.OutOfMemoryError | UsageError)
        if self._answers is not None and not other:
            self._run_probe(layer, forward, call)

    def _run_probe(self, layer: Layer, forward: Forward, call: LayerCall) -> list[bool]:
        def run(*hidden: torch.Tensor) -> Any:
            args, kwargs = call.with_hidden(hidden)
            return forward(*args, **kwargs)

        self._probe = Probe(layer.name, layer.module, self._answers or {}, self._partial)
        try:
            return self._probe.run(run, call.hidden, call.others)
        finally:
            self._probe = None

    def _run_block(self, block: nn.Module, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        if self._probe is not None:
            given = [*args, *kwargs.values()]
            return self._probe.stand_in(block, given, self._blocks[block].places(given))
        call = self._enter_block(block, args, kwargs)
        with call.saving:
            output = forward(*call.arguments[0], **call.arguments[1])
        return self._leave_block(block, call, output)

    @torch.compiler.disable
    def _enter_block(self, block: nn.Module, args: Any, kwargs: Any) -> BlockCall:
        return BlockCall(self._blocks[block], args, kwargs, self._splitting)

    @torch.compiler.disable
    def _leave_block(self, block: nn.Module, call: BlockCall, output: Any) -> Any:
        self._splitting.entered = None
        own, answer = call.result(output)
        if self._answers is not None:
            self._answers[block] = own.shape[-1], answer
        return answer(own)


def _key(layer: Layer, call: LayerCall) -> Any:
    """A layer is probed once for each."""
    return layer.module, layer.module.training, call.kind


@torch.compiler.disable
def _with_whole_tensors(output: Any) -> Any:
    def convert(value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            for key, item in getattr(value, "__dict__", {}).items():
                vars(value)[key] = _with_whole_tensors(item)
        return gathered(value)

    leaves, tree = private.tree_flatten(output)
    if not any(isinstance(x, Split) or dataclasses.is_dataclass(x) for x in leaves):
        return output
    return tree.unflatten(list(map(convert, leaves)))
