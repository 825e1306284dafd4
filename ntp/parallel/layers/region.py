"""The edges of a sharded region, where a group's workers meet.

    whole input --enter--> each worker's units --leave--> whole output
    backward: all-reduce                       forward: all-reduce

With sequence parallelism the input and the output are `Split`. Each sum then leaves a worker only
its own tokens, and the same edge gathers in the other pass.

Every worker of a group crosses the same edges in the same order, with or without units there. So
the edges are also where transfers advance and gradient buckets launch.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ntp import private
from ntp.errors import Interrupted, UsageError
from ntp.hardware.device import generator
from ntp.layout.ranges import Ranges
from ntp.layout.samples import derive_seed
from ntp.layout.units import REPLICATED, Share
from ntp.parallel.layers.absent import Absent, refuse_more
from ntp.parallel.layers.items import LossItems
from ntp.parallel.layers.linear import Products
from ntp.parallel.layers.overlap import Overlap
from ntp.parallel.layers.split import Split, Splitting, gathered
from ntp.parallel.layers.tokens import Awaited, Reducer, Tokens, awaiting


class Observer:
    """Told of each edge. Recomputation under activation checkpointing counts as a forward."""

    def before_forward(self, region: int) -> None:
        pass

    def before_reducing(self, region: int) -> None:
        """In the backward pass, before the replica sums the gradients of the region's inputs."""

    def after_backward(self, region: int) -> None:
        """Autograd runs later nodes first, so this use of the region has all its gradients."""


@dataclass(frozen=True)
class Handed:
    """What one pipeline stage gives the next for a forward pass."""

    tensors: list[Tensor]  # the hidden state first
    form: list[int] | None  # what a layer returns, if it is a tuple


class Neighbours(Protocol):
    """The stages before and after this one."""

    @property
    def in_function(self) -> bool:
        """Whether ntp has called the script's function, and can end it."""

    @property
    def trains(self) -> bool:
        """Whether it did so with gradients on."""

    def receive(self) -> Handed: ...

    def send(self, handed: Handed) -> bool:
        """Returns whether that function makes no further call of the model."""

    def after_forward(self) -> None: ...

    def fail(self, error: BaseException) -> None:
        """A forward pass was cut short, so this stage is no longer in step with them."""


@dataclass
class _Binding:
    """What the models of a job run with, all at once."""

    edges: tuple[Reducer, Sequence[Observer]] | None = None
    neighbours: Neighbours | None = None
    shares: Sequence[Share] = ()
    outer_stream: Tensor | None = None
    halted: bool = False
    own_part: bool | None = None


class Context:
    """What a model's sharded layers need to run. It is bound only while they may.

    Binding it also binds those that were made `beside` it, or that it was made beside.
    """

    def __init__(
        self, device: torch.device, warn: Callable[[str], None], beside: "Context | None" = None
    ) -> None:
        self.device, self.warn = device, warn
        self._binding: _Binding = beside._binding if beside else _Binding()
        self.items: LossItems = beside.items if beside else LossItems(warn)
        self.products: Products = beside.products if beside else Products(Overlap())
        self.overlap: Overlap = self.products.overlap
        self.splitting: Splitting = (
            beside.splitting if beside else Splitting(lambda: self.current()[0])
        )
        self.first_region = self.space_offset = 0  # of its model's, among those of the job
        self.foreign: dict[int, str] = {}  # the regions of other stages, with their names
        self.inside: tuple[int, torch.Size | None] | None = None  # a region, and its input's shape
        self.split_blocks: Collection[nn.Module] = ()  # those whose sums are scattered
        # Raises if a tensor outside the layers, such as the loss, uses what has a partial gradient.
        self.check_whole: Callable[[Tensor], None] = lambda tensor: None

    @contextlib.contextmanager
    def bound(
        self,
        group: Reducer,
        *observers: Observer,
        neighbours: Neighbours | None = None,
        shares: Sequence[Share] = (),
    ) -> Iterator[None]:
        """`shares` are those of the group's workers."""
        binding = self._binding
        binding.edges, binding.neighbours = (group, observers), neighbours
        binding.shares, binding.outer_stream, binding.own_part = shares, None, None
        self.items.reset()
        self.splitting.reset()
        self.overlap.reset()
        try:
            yield
        finally:
            binding.edges = binding.neighbours = None

    @contextlib.contextmanager
    def halted(self) -> Iterator[None]:
        self._binding.halted = True
        try:
            yield
        finally:
            self._binding.halted = False

    def current(self) -> tuple[Reducer, Sequence[Observer]]:
        if self._binding.halted:
            raise Interrupted
        if self._binding.edges is None:
            raise UsageError(
                "A parallelized model runs only inside `with step:`, where all its workers take "
                "part. To evaluate it between steps, call job.evaluate(fn, dataset, "
                "micro_batch=...) in every worker."
            )
        return self._binding.edges

    def neighbours(self) -> Neighbours:
        self.current()
        assert self._binding.neighbours is not None
        return self._binding.neighbours

    @property
    def own_part(self) -> bool | None:
        """Whether a forward pass is in this stage's part of a model. None if none is under way."""
        return self._binding.own_part

    @own_part.setter
    def own_part(self, own: bool | None) -> None:
        self._binding.own_part = own

    def joint_space(self, space: int) -> int:
        return space if space == REPLICATED else space + self.space_offset

    def units_by_worker(self, space: int) -> list[Ranges]:
        """Of one of this model's spaces, in the group that it is bound to."""
        return [share[self.joint_space(space)] for share in self._binding.shares]

    @torch.compiler.disable
    def enter(self, region: int, inputs: Sequence[Any], random: bool = False) -> list[Any]:
        """With `random`, draws until `leave` come from a stream of this worker's own."""
        group, observers = self.current()
        if region in self.foreign:
            raise UsageError(
                f"{self.foreign[region]} belongs to another pipeline stage, and was called by "
                "itself. Call the model. Code that follows its layers goes in step.run(fn)."
            )
        if any(isinstance(x, Absent) for x in inputs):
            refuse_more("A sharded block or the head takes a tensor of an earlier stage's")
        kind = self.device.type
        if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
            refuse_fp16(torch.get_autocast_dtype(kind))
        first = next((place for place, x in enumerate(inputs) if isinstance(x, Tensor)), None)
        leading = None if first is None else inputs[first]
        banded = leading if isinstance(leading, Split) and self.splitting.layer else None
        splits = {id(x): x for x in inputs if isinstance(x, Split)}
        gathers = {key: x.start_gather(x is banded) for key, x in splits.items()}
        for gather in gathers.values():
            if len(gather.bands) == 1:  # first, or it would wait for what the observers issue
                gather()
        for observer in observers:
            observer.before_forward(self.first_region + region)
        self.overlap.reset()
        if banded is not None:
            self.overlap.enter(self.first_region + region, banded.tokens, gathers[id(banded)])
        entered = [gathers[id(x)]() if id(x) in gathers else x for x in inputs]
        if random:
            self._binding.outer_stream = self._take_own_stream(group)
        self.inside = region, None if leading is None else leading.shape
        places = [i for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad]
        if places and torch.is_grad_enabled():
            wholes = [entered[place] for place in places]
            outputs = _Enter.apply(self, region, wholes, *(inputs[i] for i in places))
            for place, output in zip(places, outputs, strict=True):
                entered[place] = output
        split = (whole for whole, x in zip(entered, inputs, strict=True) if isinstance(x, Split))
        self.splitting.entered = next(split, None) if self.splitting.layer else None
        if first is not None:
            self.overlap.note_input(entered[first])
        return entered

    def use_own_stream(self) -> Callable[[], Any]:
        """Draws come from a stream of this worker's own, until the result is called."""
        state = self._take_own_stream(self.current()[0])
        return lambda: generator(self.device).set_state(state)

    def _take_own_stream(self, group: Reducer) -> Tensor:
        """Seeded from the CPU's stream, which checkpointing rewinds before it recomputes."""
        seed = derive_seed(int(torch.randint(2**62, (), device="cpu")), group.rank)
        stream = generator(self.device)
        state = stream.get_state()
        stream.manual_seed(seed)
        return state

    def leave(self, partial: Tensor, block: nn.Module, entered: Sequence[Any] = ()) -> Tensor:
        """Sum `partial` over the replica, in place: no earlier operation may have saved it."""
        group, _ = self.current()
        self.inside = None
        if self._binding.outer_stream is not None:
            generator(self.device).set_state(self._binding.outer_stream)
            self._binding.outer_stream = None
        inputs = [x for x in entered if isinstance(x, Tensor) and x.requires_grad]
        if not inputs and any(parameter.requires_grad for parameter in block.parameters()):
            inputs = [partial.new_empty(0).requires_grad_()]
        tokens = Tokens(tuple(partial.shape[:-1]), group) if block in self.split_blocks else None
        total: Tensor = _Leave.apply(self, tokens, partial, *inputs)
        return total

    def sum(self, partial: Tensor, tokens: Tokens | None) -> Awaited:
        """Over the group: for this worker's `tokens`, or with None for all, and then in place."""
        if tokens is not None:
            rows = tokens.scatter_sum(partial)
            return lambda: Split(rows(), tokens, self.splitting)
        total = partial.contiguous().detach()
        pending = self.current()[0].all_reduce(total.data)
        return awaiting(pending, total)


def refuse_fp16(dtype: torch.dtype) -> None:
    if dtype == torch.float16:
        raise UsageError(
            "ntp does not train in fp16, which needs loss scaling. Use bfloat16, as weights or "
            "under torch.autocast, and drop the GradScaler."
        )


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, context: Context, region: int, wholes: list[Tensor], *inputs: Tensor
    ) -> Any:
        ctx.context, ctx.region = context, region
        ctx.tokens = [x.tokens if isinstance(x, Split) else None for x in inputs]
        return tuple(x.detach() for x in wholes)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (_, observers), region = ctx.context.current(), ctx.context.first_region + ctx.region
        # Several inputs may have been given the same tensor, and each is summed in place.
        partials = [gradients[0], *(other.clone() for other in gradients[1:])]
        for observer in observers:
            observer.before_reducing(region)
        sums = list(map(ctx.context.sum, partials, ctx.tokens))
        ctx.context.products.settle()
        for observer in observers:
            observer.after_backward(region)
        return None, None, None, *[total() for total in sums]


class _Leave(torch.autograd.Function):
    """Sums, and gives a worker that computed nothing here the same backward pass as its peers.

    Taking the inputs makes `_Enter.backward` run, and the output need a gradient if the peers'
    does. Saving a tensor makes a checkpoint's recomputation start, and stop early, at the same
    place in every worker.
    """

    @staticmethod
    def forward(
        ctx: Any, context: Context, tokens: Tokens | None, partial: Tensor, *inputs: Tensor
    ) -> Tensor:
        ctx.context, ctx.inputs = context, len(inputs)
        ctx.save_for_backward(partial.new_empty(0))
        rows, ctx.factor = context.overlap.leave(partial)
        if tokens is not None:
            rows = rows or tokens.scatter_sum(partial, banded=True)
            return Split(rows(), tokens, context.splitting)
        if private.count_dispatch_modes():
            with private.without_dispatch_modes():  # selective checkpointing may have kept it
                partial = partial.clone()
        return context.sum(partial, None)()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        splitting, gather = ctx.context.splitting, None
        if isinstance(gradient, Split) and not torch.is_grad_enabled():
            gather = gradient.start_gather(banded=True)
            if len(gather.bands) == 1:
                gather()
        else:
            gradient = gathered(gradient)
        issue, splitting.after_gather = splitting.after_gather, None
        if issue is not None:
            issue()
        if gather is not None:
            gradient = ctx.context.overlap.gather_gradient(gather, ctx.factor)
        return None, None, gradient, *[None] * ctx.inputs
