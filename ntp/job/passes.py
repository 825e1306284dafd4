"""One try at a step's forward and backward passes, and what must happen at their edges.

Within a replica, neighbouring stages hand over in one order, so no chain of waits is a circle.
Between replicas there are the transfer and the gradient buckets. A transfer that runs under the
passes involves one stage alone, and is all issued before that stage takes its last gradients,
which is the first thing that can wait for a bucket. Where the weights are refreshed, that takes the
first micro-batch's forward pass in every stage, and only then does a transfer go on.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntp import private
from ntp.errors import UsageError
from ntp.job.figures import Figures
from ntp.job.generation import Generation
from ntp.job.losses import WeightedSum, with_weight
from ntp.job.meter import Meter
from ntp.job.pipeline import Pipeline
from ntp.job.profiling import phase
from ntp.job.stopwatch import RECOVERY, Stopwatch
from ntp.layout.schedule import Schedule
from ntp.parallel.layers.absent import Absent
from ntp.parallel.layers.linear import Product
from ntp.parallel.layers.region import Observer
from ntp.parallel.model import ShardedModel
from ntp.state.transfer.refresh import Refresh
from ntp.state.transfer.reshard import Transfer


class PassObserver(Observer):
    """Told of more than the edges: for a paced device, and for injected faults."""

    def at_micro_batch(self, index: int, split: bool) -> None:
        """The next passes are that one's. With `split` they leave out the weights' gradients."""

    def waited_for_weights(self, seconds: float) -> None:
        pass

    def before_handover(self) -> None:
        pass

    def after_handover(self) -> None:
        pass

    def before_backward(self, start: Tensor) -> Tensor:
        """`start` is the loss, or a gradient from the next stage."""
        return start

    def after_weight_gradients(self, region: int, index: int) -> None:
        """Of that micro-batch, which were postponed."""

    def after_micro_batch(self) -> None:
        pass


class _WeightPass(NamedTuple):
    """The weights' gradients that a backward pass left out."""

    micro_batch: int
    void: Tensor | None
    products: dict[int, list[Product]]  # by region


class Passes(Observer):
    """Runs the backward passes as they fall due, and observes the edges of all passes.

    Each edge advances the transfer, and in the last backward pass the gradient sync.
    """

    def __init__(
        self,
        model: ShardedModel,
        generation: Generation,
        sizes: list[int],
        seed: tuple[int, ...],
        meter: Meter,
        stopwatch: Stopwatch,
        observers: Sequence[PassObserver],
    ) -> None:
        self._model, self._sizes, self._seed, self.meter = model, sizes, seed, meter
        self._sync, self._transfer = generation.sync, generation.transfer
        self._refresh, self._at_edge = generation.refresh, generation.edits.at_edge
        self._stopwatch, self._observers = stopwatch, observers
        self._schedule = Schedule(model.stage, model.spans.stages, len(sizes))
        self.pipeline = Pipeline(generation, self._schedule, model.device, self._handing_over)
        self._losses = WeightedSum(model.context)
        self.figures = Figures(model.device)
        self._done = 0  # backward passes
        self._postponed: deque[_WeightPass] = deque()
        self._in_backward = False
        # A transfer is spread over the edges before the last backward passes. It leaves the last
        # tenth of them free, or a replica that is a little ahead would wait for the others there.
        passes = len(sizes) + self._schedule.backward_passes(len(sizes) - 1)
        self._edges, self._transfer_edges = 0, 0.9 * len(model.own_regions) * max(1, passes)
        self._sync.begin()
        self.pipeline.begin_batch(*seed, 0)

    @property
    def error(self) -> BaseException | None:
        """That cut a pass short, which the step cannot do without."""
        return self.pipeline.error

    def before_forward(self, region: int) -> None:
        if self.error is not None:
            raise self.error
        self._at_edge()
        if self._refresh.due:
            with self.meter.away(), phase("refresh"):
                self._fetch_weights(self._refresh, region)
        elif self._transfer is not None:
            with self._transferring():
                self._fetch_weights(self._transfer, region)
        if not self._in_backward:
            self._sync.used(region, int(private.may_be_differentiated()))
            self._advance_transfer(region)

    def _fetch_weights(self, source: Refresh | Transfer, region: int) -> None:
        long, began = self._model.long_regions, time.monotonic()
        source.require(region)
        for observer in self._observers:
            observer.waited_for_weights(time.monotonic() - began)
        if region in long or region == self._model.own_regions[0]:
            later = (other for other in long if other > region)
            source.prefetch(min(later, default=len(self._model.regions) - 1))

    def log(self, name: str, value: Any, weight: Any) -> None:
        """A hook on a layer also fires in the stages that skip it, where it must not count."""
        own = self._model.context.own_part
        if self._in_backward:  # a gradient's hook counts, and a recomputation does not
            own = not (torch.is_grad_enabled() or isinstance(value, Absent))
        if own is not False:
            self.figures.add(name, value, weight, not (own or self.pipeline.is_last))

    def run(self, fn: Callable[[Any], Any], batches: Sequence[Any]) -> None:
        if self.pipeline.queued:
            raise UsageError("step.run takes the place of step.backward: call only one, and once.")
        # A postponed product keeps whole tensors, which would undo what splitting tokens saves.
        split = self._schedule.stage > 0 and not self._model.split_layers
        self._schedule = replace(self._schedule, split=split)
        for batch in batches:
            self.backward(*with_weight(self.pipeline.call(fn, batch)))

    def backward(self, loss: Tensor, weight: Tensor | float | None) -> None:
        """Queue a micro-batch's loss, and run the backward passes that are then due."""
        pipeline, count = self.pipeline, len(self._sizes)
        if self.error is not None:
            raise self.error
        if pipeline.queued == count:
            raise UsageError(
                "step.backward was called more often than step.batches has micro-batches. Add up "
                "each micro-batch's losses, and call it once."
            )
        total = self._weigh(loss, weight) if pipeline.is_last else None
        if not pipeline.queued:
            self._model.check_frozen()
        self._sync.refresh_trainable()
        pipeline.queued += 1
        self.meter.switch(on=False)
        self._refresh.finish()
        if pipeline.queued == count:
            self._flush_transfer()
        try:
            while self._done < self._schedule.backward_passes(pipeline.queued):
                self._backward_pass(total)
        except BaseException as error:
            pipeline.fail(error)
            raise
        if self._done == count:
            self._finish_own()
        for observer in self._observers:
            observer.at_micro_batch(pipeline.queued, self._schedule.split)
        pipeline.begin_batch(*self._seed, pipeline.queued)

    def after_backward(self, region: int) -> None:
        if not self._in_backward:
            raise UsageError(
                "Call step.backward(loss) in place of loss.backward()."
                if private.accumulates_gradients()
                else "torch.autograd.grad cannot go through a parallelized model in a step: only "
                "step.backward may run a backward pass."
            )
        self._sync.used(region, -1)
        if self._done < len(self._sizes) - 1:
            self._advance_transfer(region - 1)
        elif not self._schedule.split:
            with self.meter.aside(), phase("sync"):
                self._sync.launch_ready()

    def drain(self) -> None:
        """Run the backward passes that are left, as some are if the script skips a micro-batch."""
        while self._done < self.pipeline.queued:
            self._flush_transfer()
            self._backward_pass(None)

    def launch_rest(self) -> None:
        """Issue whatever of the transfer and the gradient sync no edge has."""
        self._flush_transfer()
        self._finish_own()
        with phase("sync"):
            self._sync.launch_rest()
        self.pipeline.finish()

    def sums(self) -> dict[str, Tensor]:
        """This worker's parts of the vote's totals, on the device."""
        with phase("sync"):
            squared_norm = self._sync.squared_norm()
        losses = self._losses.for_vote(self.meter.rank, self.meter.size)
        return {"squared_norm": squared_norm, **losses}

    def _weigh(self, loss: Tensor, weight: Tensor | float | None) -> Tensor:
        """In the last stage: the micro-batch's summed loss."""
        if not isinstance(loss, Tensor):
            raise UsageError(
                f"step.backward takes a tensor of one element, not {type(loss).__name__}. A model "
                "returns a loss only if it is given labels."
            )
        if loss.numel() != 1:
            raise UsageError(
                f"step.backward takes a tensor of one element, not one of {list(loss.shape)}. Take "
                "its mean, and give the count as the weight."
            )
        # The user's mean over nothing has NaN for a gradient. The model's own loss does not.
        weight, self._sync.void = self._losses.add(loss, weight, self._sizes[self._done])
        for observer in self._observers:
            loss = observer.before_backward(loss)
        return (loss * weight.to(torch.promote_types(loss.dtype, torch.float32))).sum()

    def _backward_pass(self, total: Tensor | None) -> None:
        """Of the oldest micro-batch: from its loss, or from the next stage's gradients."""
        outputs, gradients = (
            ([total], None) if total is not None else self.pipeline.next_gradients()
        )
        for observer in self._observers:
            observer.at_micro_batch(self._done, self._schedule.split)
            gradients = gradients and list(map(observer.before_backward, gradients))
        products: list[Product] | None = [] if self._schedule.split else None
        self.meter.switch(on=True)
        self._in_backward = True
        try:
            with phase("backward"), self._model.context.products.into(self._sync, products):
                torch.autograd.backward(outputs, gradients)
        finally:
            self._in_backward = False
        for observer in self._observers:
            observer.after_micro_batch()
        self.meter.end_micro_batch(self._sizes[self._done])
        self.pipeline.return_gradients(self._sync.void)
        if products is not None:
            by_region: dict[int, list[Product]] = {}
            while products:
                product = products.pop()
                by_region.setdefault(self._model.region_of[id(product[0])], []).append(product)
            self._postponed.append(_WeightPass(self._done, self._sync.void, by_region))
        self._done += 1
        due = self._schedule.weight_passes(self._done)
        while self._postponed and self._postponed[0].micro_batch < due:
            oldest = self._postponed.popleft()
            for region in list(oldest.products):
                self._weight_gradients(oldest, region)

    def _weight_gradients(self, postponed: _WeightPass, region: int) -> None:
        self._sync.void = postponed.void
        with torch.no_grad(), phase("backward"):
            for product in postponed.products.pop(region):
                self._sync.add_product(*product)
        for observer in self._observers:
            observer.after_weight_gradients(region, postponed.micro_batch)

    def _finish_own(self) -> None:
        """The last weight passes go region by region, so that buckets launch under them."""
        regions = sorted({region for one in self._postponed for region in one.products})
        for region in regions:
            self._sync.used(region, +1)
        for region in reversed(regions):
            for postponed in (one for one in self._postponed if region in one.products):
                self._weight_gradients(postponed, region)
            self._sync.used(region, -1)
            with phase("sync"):
                self._sync.launch_ready()
        self._postponed.clear()
        with phase("sync"):
            self._sync.launch_own()

    @contextlib.contextmanager
    def _handing_over(self) -> Iterator[None]:
        for observer in self._observers:
            observer.before_handover()
        with self.meter.away(), phase("handover"):
            yield
        for observer in self._observers:
            observer.after_handover()

    def _advance_transfer(self, coming: int) -> None:
        """Issue chunks only before a long region, as the group's next collective waits for them."""
        self._edges += 1
        if self._transfer and coming in self._model.long_regions and not self._refresh.due:
            with self._transferring():
                self._transfer.pace(self._edges / self._transfer_edges)

    def _flush_transfer(self) -> None:
        self._refresh.finish()
        if self._transfer is not None:
            with self._transferring():
                self._transfer.flush()

    @contextlib.contextmanager
    def _transferring(self) -> Iterator[None]:
        with self._stopwatch.on(RECOVERY), phase("transfer"):
            yield
