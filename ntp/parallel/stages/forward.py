"""One stage's part of a forward pass. Every stage runs the model's own code from the top.

    the embedding         gives an absent tensor, except in the first stage
    earlier layers        give absent tensors; the last of them takes the activations
    its first layer       gets those activations, in place of its absent input
    the next stage's      hands its input on, and ends the pass by raising `StageDone`

So what passes is a layer's input, and code between two layers runs once. All of it happens inside
any activation checkpoint. A recomputation finds its activations by its input's `origin`.
"""

import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ntp import private
from ntp.errors import UsageError
from ntp.hardware.device import generator
from ntp.layout.samples import derive_seed
from ntp.parallel.layers.absent import Absent, refuse_more
from ntp.parallel.layers.projection import override
from ntp.parallel.layers.region import Context, Handed
from ntp.parallel.plans.registry import Entry, Layer
from ntp.parallel.plans.spans import Spans
from ntp.parallel.stages.kept import KeptTensors
from ntp.parallel.stages.placeholder import Placeholder
from ntp.parallel.stages.routers import RouterLogits
from ntp.parallel.stages.writes import LateWrites, LayerWrites

Forward = Callable[..., Any]
_NONE, _COMPUTED = -1, -2  # in a tuple that a layer returns; any other item is that input again


class StageDone(BaseException):
    """This stage has handed its activations on. If it is `final`, `fn` has no more to do here."""

    def __init__(self, final: bool) -> None:
        self.final = final

    def release(self) -> None:
        """Ends any checkpoint that it left, whose hooks would else stay until it is collected."""
        traceback.clear_frames(self.__traceback__)


def _check_input(argument: Any) -> None:
    if isinstance(argument, Placeholder):
        raise UsageError(
            "The model was given what an earlier call of it returned, which only the last pipeline "
            "stage has. Compute its inputs from the batch alone, or use layout.stages=1."
        )
    # transformers reads a cache's length from its first layer, which later stages never fill.
    if hasattr(argument, "get_seq_length"):
        raise UsageError(
            "With pipeline stages the model takes no cache of keys and values, so generate does "
            "not work. Export the weights and generate from those, or use layout.stages=1."
        )


class StageForward:
    """Makes a model run only the layers of `stage`, which may change between two steps."""

    def __init__(
        self,
        root: nn.Module,
        layers: Sequence[Layer],
        embeddings: Sequence[nn.Module],
        spans: Spans,
        context: Context,
    ) -> None:
        self._root, self._layers, self._spans, self._context = root, layers, spans, context
        self._routers = RouterLogits(root, layers[0].module)
        self._next = 0  # the layer that is due
        self._in_model = False
        self._origin: list[Tensor] = []  # gets the activations, until the first layer has them
        self._form: list[int] | None = None  # of its last layer's output, if that is a tuple
        self._earlier_form: list[int] | None = None
        self._trains = False  # the model was called with gradients on
        self._kept: KeptTensors | None = None  # in a pass that is watched
        self._writes: LayerWrites | None = None  # likewise
        self._late = LateWrites(root, [layer.module for layer in layers], spans)
        for index, layer in enumerate(layers):
            override(layer.module, functools.partial(self._run_layer, index), compiles=True)
        for embedding in embeddings:
            override(embedding, functools.partial(self._embed, embedding))
        inside = {part for layer in layers for part in layer.module.modules()} | {*embeddings}
        for name, module in root.named_modules():
            if module not in inside and any(True for _ in module.parameters(recurse=False)):
                module.register_forward_pre_hook(functools.partial(self._check_held, name))
        override(root, self._run_model, compiles=True)

    def become(self, stage: int, own: Sequence[Entry]) -> None:
        """`own` has the parameters that this stage holds, and the last does not."""
        self._stage, self._own = stage, {id(entry.tensor) for entry in own}
        self._has_received = False  # and so knows what a layer returns
        self._earlier_train = False  # the stages before it, in the present pass
        self._first = sum(self._spans.counts[:stage])
        self._stop = self._first + self._spans.counts[stage]
        self._watched: set[bool] = set()  # the plain loop, and a function

    def _run_model(self, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        if self._context.products.in_backward or self._in_model:
            return forward(*args, **kwargs)
        neighbours = self._context.neighbours()
        for argument in (*args, *kwargs.values()):
            _check_input(argument)
        self._in_model, self._next, self._trains = True, 0, torch.is_grad_enabled()
        try:
            self._begin_pass()
            output = forward(*args, **kwargs)
            self._end_pass()
        except StageDone as done:
            if done.final:
                raise
            done.release()
            output = Placeholder(self._own, self._context.device, neighbours.in_function)
        except Exception as error:
            neighbours.fail(error)
            raise
        finally:
            self._in_model, self._next, self._trains, self._origin = False, 0, False, []
            self._stop_watching()
            self._leave_model()
        neighbours.after_forward()
        return output

    @torch.compiler.disable
    def _begin_pass(self) -> None:
        self._context.own_part = not self._stage
        if self._stop == len(self._layers):
            self._late.begin_pass()

    @torch.compiler.disable
    def _end_pass(self) -> None:
        if self._next == len(self._layers):
            self._late.end_pass()
        elif self._next:
            self._refuse_order(f"did not run {self._layers[self._next].name}")

    @torch.compiler.disable
    def _leave_model(self) -> None:
        self._context.own_part = None
        self._late.reveal()

    def _embed(self, module: Any, forward: Forward, ids: Tensor) -> Tensor:
        if not self._stage:
            return forward(ids)
        weight = module.weight
        like = torch.empty(*ids.shape, weight.shape[1], dtype=weight.dtype, device="meta")
        return self._absent(like, None)

    def _run_layer(self, index: int, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        if index < self._first:
            return self._skip(index, (args, kwargs))
        if index >= self._stop:
            self._hand_on(index, (args, kwargs))
        args, kwargs = self._enter(index, args, kwargs)
        output = forward(*args, **kwargs)
        self._leave(index, (args, kwargs), output)
        return output

    @torch.compiler.disable
    def _skip(self, index: int, given: Any) -> Any:
        self._count(index)
        hidden = self._hidden(index, given)
        if self._context.products.in_backward:
            origin = getattr(hidden, "origin", None)
        else:
            origin = self._origin = self._origin if index else []
            # As late as can be, so that skipping is done while the stage before still computes.
            if not origin and (index == self._first - 1 or not self._has_received):
                origin.append(self._receive())
        if not index:  # or each stage would draw the same masks for its dropout
            seed = derive_seed(int(torch.randint(2**62, (), device="cpu")), self._stage)
            torch.default_generator.manual_seed(seed)
            generator(self._context.device).manual_seed(seed)
        absent = self._absent(origin[0] if origin and index == self._first - 1 else hidden, origin)
        if self._earlier_form is None:
            return absent
        inputs, known = private.tree_leaves(given), {_NONE: None, _COMPUTED: absent}
        return tuple(known[x] if x < 0 else inputs[x] for x in self._earlier_form)

    def _receive(self) -> Tensor:
        handed = self._context.neighbours().receive()
        hidden, *router_logits = handed.tensors
        self._routers.take(router_logits)
        self._has_received, self._earlier_form = True, handed.form
        self._earlier_train = hidden.requires_grad
        return hidden

    @torch.compiler.disable
    def _enter(self, index: int, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self._count(index)
        if index == self._first:
            if index:
                args, kwargs = self._with_activations(index, args, kwargs)
            self._watch((args, kwargs))
        if self._stage and any(isinstance(x, Absent) for x in private.tree_leaves((args, kwargs))):
            refuse_more(
                f"{self._layers[index].name} takes a tensor that is computed from the embeddings "
                "or from an earlier stage's layer"
            )
        if self._writes is not None:
            self._writes.before((args, kwargs), self._hidden(index, (args, kwargs)))
        return args, kwargs

    @torch.compiler.disable
    def _leave(self, index: int, given: Any, output: Any) -> None:
        if self._writes is not None:
            self._writes.after(self._layers[index].name)
        if index == self._stop - 1:
            self._note_form(index, given, output)

    def _watch(self, given: Any) -> None:
        """In the plain loop, the placeholder sees whether the loss uses what a hook has kept."""
        neighbours = self._context.neighbours()
        new = neighbours.in_function not in self._watched and self._stop < len(self._layers)
        if new and self._training() and not self._context.products.in_backward:
            self._stop_watching()
            own = [layer.module for layer in self._layers[self._first : self._stop]]
            self._kept = KeptTensors(self._root, given, own if neighbours.in_function else ())
            self._writes = LayerWrites(self._root, own)

    def _training(self) -> bool:
        return self._trains if self._in_model else self._context.neighbours().trains

    def _stop_watching(self) -> None:
        if self._kept is not None:
            self._kept.close()
        self._kept = self._writes = None

    def _with_activations(self, index: int, args: Any, kwargs: Any) -> tuple[Any, Any]:
        hidden, name = self._hidden(index, (args, kwargs)), self._layers[index].name
        if not isinstance(hidden, Absent):
            refuse_more(f"The first tensor that {name} takes is not the output of the layer before")
        if not hidden.origin:
            raise UsageError(
                f"One activation checkpoint has both {name} and the first layer in it, and a "
                "pipeline stage begins there. Checkpoint each layer by itself."
            )
        real, self._origin = list(hidden.origin), []

        def swap(value: Any) -> Any:
            if not (real and any(x is hidden for x in private.tree_leaves(value))):
                return value
            return private.tree_map_only(
                Absent, lambda x: real.pop() if x is hidden and real else x, value
            )

        return tuple(map(swap, args)), {key: swap(value) for key, value in kwargs.items()}

    @torch.compiler.disable
    def _hand_on(self, index: int, given: Any) -> None:
        name, neighbours = self._layers[index].name, self._context.neighbours()
        hidden = self._hidden(index, given)
        # A reentrant checkpoint's tensors have no gradient until it returns, which this will not.
        cut_short = self._training() and not (hidden.requires_grad or torch.is_grad_enabled())
        learning = (p.requires_grad and p.numel() for p in self._root.parameters())
        if cut_short and (self._earlier_train or any(learning)):
            raise UsageError(
                f"The input of {name} has no gradient, though a pipeline stage that trains ends "
                "there. Checkpoint each layer by itself, with use_reentrant=False."
            )
        self._count(index)
        self._next, self._context.own_part = 0, None
        if isinstance(hidden, Absent):
            refuse_more(f"The input of {name} is computed from an earlier stage's layer too")
        if self._kept is not None:
            self._kept.check(given)
            self._watched.add(neighbours.in_function)
            self._stop_watching()
        final = neighbours.send(Handed([hidden, *self._routers.to_hand_on()], self._form))
        if not (final or self._in_model):
            raise UsageError(
                "The script runs the model's layers without calling the model itself, and only "
                "the last pipeline stage has their output. Put that code in step.run(fn)."
            )
        raise StageDone(final)

    def _note_form(self, index: int, given: Any, output: Any) -> None:
        """Later stages cannot run a layer to see what it returns."""
        self._form = None
        if self._stop == len(self._layers) or isinstance(output, Tensor):
            return
        if type(output) not in (tuple, list):
            refuse_more(f"{self._layers[index].name} returns a {type(output).__name__}")
        places = {id(x): place for place, x in enumerate(private.tree_leaves(given))}
        places |= {id(None): _NONE, id(self._hidden(index, output)): _COMPUTED}
        self._form = [places.get(id(item), _COMPUTED) for item in output]

    def _count(self, index: int) -> None:
        if self._context.products.in_backward:
            return
        if not (index or self._in_model):
            self._next = 0
        if index != self._next:
            self._refuse_order(f"ran {self._layers[index].name} out of turn")
        self._next += 1
        self._context.own_part = self._first <= index < self._stop  # until the next layer begins
        if self._in_model and self._stop == len(self._layers):
            if index == self._spans.counts[0]:
                self._late.first_stage_ends()
            if index == self._first:
                self._late.last_stage_begins()

    def _refuse_order(self, what: str) -> None:
        raise UsageError(
            f"The model {what}. With pipeline stages, each of the plan's ntp.Layers must run once "
            "in a forward pass, in the order of definition. Name others, or use layout.stages=1."
        )

    def _check_held(self, name: str, module: nn.Module, _: Any) -> None:
        if self._stage not in self._spans.of([module]):
            raise UsageError(
                f"{name} is defined after the layers, so only the last pipeline stage has it, and "
                f"stage {self._stage} called it. If the model needs it before its last layer, "
                "define it before them. Code that follows the layers goes in step.run(fn)."
            )

    def _hidden(self, index: int, given: Any) -> Tensor:
        for leaf in private.tree_leaves(given):
            if isinstance(leaf, Tensor) and leaf.is_floating_point():
                return leaf
        refuse_more(f"{self._layers[index].name} does not go from a tensor to a tensor")

    def _absent(self, like: Tensor, origin: list[Tensor] | None) -> Absent:
        """A reentrant checkpoint gives a gradient only if an input asks for one."""
        absent = Absent(like, self._context.device, origin)
        absent.requires_grad_(torch.is_grad_enabled())
        return absent
