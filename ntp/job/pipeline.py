"""A worker's dealings with the stages before and after it, for one try at a step or an evaluation.

Activations go forward whenever the script calls the model. For each `step.backward` one message
comes back, with the gradients of whichever forward passes that loss was made of. So only the last
stage looks at a loss. `ntp.layout.schedule` gives the order. With one stage, nothing happens here.

Where ntp calls the script's function, an earlier stage ends it at its last call of the model. Only
the last stage can see which that is. So for a function's first micro-batch it answers each call
with whether another follows, and all then remember the count.
"""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ntp.errors import UsageError
from ntp.hardware.device import generator
from ntp.job.data import seed_host
from ntp.job.generation import Generation
from ntp.layout.samples import derive_seed
from ntp.layout.schedule import Schedule
from ntp.parallel.layers.region import Handed
from ntp.parallel.stages.forward import StageDone

Key = tuple[int, int]  # a forward pass, and a tensor's place among those handed over in it
Waiting = Callable[[], contextlib.AbstractContextManager[None]]
_CALLS_DIFFER = (
    "The function given to step.run or job.evaluate called the model more or less often than for "
    "its first micro-batch, and earlier pipeline stages cannot follow that. Make the same calls "
    "for each, or pass another function for the steps that differ."
)


class Pipeline:
    """The `Neighbours` of a model's context. `waiting` is entered around each hand-over."""

    def __init__(
        self,
        generation: Generation,
        schedule: Schedule,
        device: torch.device,
        waiting: Waiting = contextlib.nullcontext,
    ) -> None:
        self._before, self._after = generation.handovers()
        self._counts = generation.calls
        self._schedule, self._device, self._waiting = schedule, device, waiting
        self.is_last = self._after is None
        self.queued = 0  # losses that were given to `step.backward`
        self.error: BaseException | None = None  # that cut a pass short
        self._seed = self._sent = self._taken = 0
        self._outputs: dict[int, list[Tensor]] = {}  # by forward pass, until its gradients come
        self._arrived: deque[tuple[list[Key], list[Tensor]]] = deque()
        self._gradients: dict[Key, Tensor] = {}  # of what it received, in this backward pass
        self._function: Any = None  # that ntp is calling
        self._calls = 0  # of the model, in it
        self.trains = False

    def begin_batch(self, *place: object) -> None:
        """Seed a micro-batch by its place, so draws are alike in a replica and in every try."""
        self._seed = derive_seed(*place)
        seed_host(self._seed)
        generator(self._device).manual_seed(self._seed)
        # A cached cast would outlive an update or a resize, and give its gradient after the edge.
        torch.clear_autocast_cache()

    def call(self, fn: Callable[[Any], Any], batch: Any) -> Any:
        """`fn(batch)`, which in an earlier stage gives None."""
        self._function = getattr(getattr(fn, "func", fn), "__code__", type(fn))
        self._calls, self.trains = 0, torch.is_grad_enabled()
        try:
            value = fn(batch)
        except StageDone as done:
            return done.release()
        finally:
            function, self._function = self._function, None
        if self._calls and self.is_last and function not in self._counts:
            self._counts[function] = self._calls
            self._answer(another=False)
        elif self._calls and not (self.is_last and self._calls == self._counts[function]):
            raise UsageError(_CALLS_DIFFER)
        return value if self.is_last else None

    @property
    def in_function(self) -> bool:
        return self._function is not None

    def receive(self) -> Handed:
        assert self._before is not None
        if self.in_function and self.is_last:
            if self._calls == self._counts.get(self._function):
                raise UsageError(_CALLS_DIFFER)
            if self._calls and self._function not in self._counts:
                self._answer(another=True)
            self._calls += 1
        with self._waiting():
            (number, queued, wanted, form), tensors = self._before.receive()
        if queued != self.queued:
            raise UsageError(
                "The pipeline stages called the model and step.backward in different orders. "
                "Every worker must run the same code inside `with step:`."
            )
        anchor = torch.empty(0, device="cpu", requires_grad=any(wanted))
        with torch.enable_grad():  # a reentrant checkpoint turns it off
            for place in (place for place, flag in enumerate(wanted) if flag):
                where = tensors[place], self._gradients, (number, place)
                tensors[place] = _Received.apply(anchor, where)
        return Handed(tensors, form)

    def send(self, handed: Handed) -> bool:
        assert self._after is not None
        self._take_gradients(self._schedule.gradients_taken(self.queued))
        wanted, self._sent = [tensor.requires_grad for tensor in handed.tensors], self._sent + 1
        if any(wanted):
            self._outputs[self._sent] = handed.tensors
        with self._waiting():
            self._after.send([self._sent, self.queued, wanted, handed.form], handed.tensors)
        if not self.in_function:
            return False
        self._calls += 1
        if self._function not in self._counts:
            with self._waiting():
                another, _ = self._after.receive()
            self._answer(another)
            if not another:
                self._counts[self._function] = self._calls
        return self._calls == self._counts.get(self._function)

    def after_forward(self) -> None:
        """Each stage has drawn for its own layers, and the script's next draws must be alike."""
        self.begin_batch(self._seed)

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error

    def next_gradients(self) -> tuple[list[Tensor], list[Tensor]]:
        """What the next backward pass starts from: outputs of this stage, and their gradients."""
        self._take_gradients(self._taken + (not self._arrived))
        keys, gradients = self._arrived.popleft()
        passes = {number: self._outputs.pop(number, None) for number in {key[0] for key in keys}}
        if not all(passes.values()):
            raise UsageError("Two calls of step.backward have losses from one call of the model.")
        return [(passes[number] or [])[place] for number, place in keys], gradients

    def return_gradients(self, void: Tensor | None) -> None:
        """After a backward pass. If `void` is true, that pass adds nothing."""
        if self._before is not None:
            keys = sorted(self._gradients)
            found = [self._gradients.pop(key) for key in keys]
            with self._waiting():
                self._before.send(
                    keys, [x if void is None else x.masked_fill(void, 0) for x in found]
                )

    def finish(self) -> None:
        for handover in filter(None, (self._before, self._after)):
            handover.wait()

    def close(self) -> None:
        """Both lead back here. In a cycle, a cut-off pass's activations would outlast the retry."""
        self.error, self._waiting = None, contextlib.nullcontext

    def _take_gradients(self, count: int) -> None:
        while self._after is not None and self._taken < count:
            with self._waiting():
                self._arrived.append(self._after.receive())
            self._taken += 1

    def _answer(self, another: bool) -> None:
        if self._before is not None:
            self._before.send(another)


class _Received(torch.autograd.Function):
    """Collects a received tensor's gradient. Unlike a leaf, a layer may change it in place."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, where: tuple[Tensor, dict[Key, Tensor], Key]) -> Tensor:
        tensor, ctx.gradients, ctx.key = where
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None]:
        if gradient is not None:
            earlier = ctx.gradients.get(ctx.key)
            ctx.gradients[ctx.key] = gradient if earlier is None else earlier + gradient
        return None, None
