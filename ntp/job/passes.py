"""One try at a step's forward and backward passes, and what must happen at their edges."""

import contextlib
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ntp.errors import UsageError
from ntp.hardware.device import generator
from ntp.job.data import seed_host
from ntp.job.generation import Generation
from ntp.job.meter import Meter
from ntp.job.profiling import phase
from ntp.job.stopwatch import RECOVERY, Stopwatch
from ntp.layout.samples import derive_seed
from ntp.parallel.layers.region import Context, Observer
from ntp.parallel.model import ShardedModel


class WeightedSum:
    """Losses that are each a mean over some weight, summed on the device."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._sums = torch.zeros(3, dtype=torch.float64, device=context.device)
        self._divided: list[Tensor] = []  # each `num_items_in_batch`, beside its loss's own count

    def add(
        self, mean: Tensor, weight: Tensor | float | None, samples: int
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the factor that makes the loss a sum, and whether it may be NaN over nothing."""
        items = self._context.items.take(mean, weight is not None)
        if not (weight is None or isinstance(weight, Tensor) or weight >= 0):
            raise UsageError(f"A loss's weight is a count of items, and {weight} is not.")
        count = self._scalar(samples if items is None else items.count)
        own = factor = count if weight is None else self._scalar(weight)
        if weight is None and items is not None and items.divisor is not None:
            factor = self._scalar(items.divisor)
            self._divided.append(torch.stack([factor, own]))
        void = own == 0  # a mean over nothing is NaN, and must add nothing
        total = (self._scalar(mean) * factor).masked_fill(void, 0)
        self._sums += torch.stack([total, own, own if items is None else count])
        return factor, None if factor is count else void

    def for_vote(self, tp_rank: int, degree: int) -> dict[str, Tensor]:
        """A group's workers have the same sums, so only the first's count."""
        loss, weight, tokens = self._sums.unbind()
        if tp_rank:
            return {"drift": loss}
        sums = {"loss": loss, "weight": weight, "tokens": tokens, "drift": loss * (1 - degree)}
        if self._divided:
            divisors, counts = torch.stack(self._divided).unbind(1)
            odd = (divisors != counts) & (divisors != weight)
            sums |= {"divisors": (divisors * odd).sum(), "odd_divisors": odd.sum()}
        return sums

    def _scalar(self, value: Tensor | float) -> Tensor:
        if isinstance(value, Tensor):
            return value.detach().to(self._sums).reshape(())
        return self._sums.new_full((), value)


def begin_batch(device: torch.device, *place: object) -> None:
    """Seed a micro-batch by its place, so draws are alike in a replica and in a repeated step."""
    seed = derive_seed(*place)
    seed_host(seed)
    generator(device).manual_seed(seed)
    # A cached cast would outlive an update or a resize, and deliver its gradient after the edge.
    torch.clear_autocast_cache()


class PassObserver(Observer):
    """Told of more than the edges: for a paced device, and for injected faults."""

    def waited_for_weights(self, seconds: float) -> None:
        pass

    def before_backward(self, loss: Tensor) -> Tensor:
        return loss

    def after_micro_batch(self) -> None:
        pass


class Passes(Observer):
    """Observes the edges: each advances the transfer, and in the last backward pass the sync."""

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
        self._stopwatch, self._observers = stopwatch, observers
        self._losses = WeightedSum(model.context)
        self._done = 0  # backward passes
        self._in_backward = False
        self.error: BaseException | None = None  # that cut one of them short
        # A transfer is spread over the edges before the last backward pass. It leaves the last
        # tenth of them free, or a replica that is a little ahead would wait for the others there.
        self._edges, self._transfer_edges = 0, 0.9 * len(model.regions) * max(1, 2 * len(sizes) - 1)
        self._sync.begin()
        begin_batch(model.device, *seed, 0)

    def before_forward(self, region: int) -> None:
        if self.error is not None:
            raise self.error
        if self._transfer is not None:
            long, began = self._model.long_regions, time.monotonic()
            with self._transferring():
                self._transfer.require(region)
                for observer in self._observers:
                    observer.waited_for_weights(time.monotonic() - began)
                if region in long or not region:
                    later = (other for other in long if other > region)
                    self._transfer.prefetch(min(later, default=len(self._model.regions) - 1))
        if not self._in_backward:
            self._sync.used(region, +1)
            self._advance_transfer(region)

    def backward(self, loss: Tensor, weight: Tensor | float | None) -> None:
        if self.error is not None:
            raise self.error
        if self._done == len(self._sizes):
            raise UsageError(
                "step.backward was called more often than step.batches has micro-batches. Add up "
                "each micro-batch's losses, and call it once."
            )
        if not (isinstance(loss, Tensor) and loss.numel() == 1):
            raise UsageError(
                f"step.backward takes a tensor of one element, not {type(loss).__name__} "
                f"{getattr(loss, 'shape', '')}. A model returns a loss only if it is given labels."
            )
        self._sync.refresh_trainable()
        samples = self._sizes[self._done]
        # The user's mean over nothing has NaN for a gradient. The model's own loss does not.
        weight, self._sync.void = self._losses.add(loss, weight, samples)
        for observer in self._observers:
            loss = observer.before_backward(loss)
        if self._done == len(self._sizes) - 1:
            self._flush_transfer()
        self._in_backward = True
        try:
            with phase("backward"), self._model.context.products.into(self._sync):
                (loss * weight.to(torch.promote_types(loss.dtype, torch.float32))).sum().backward()
        except BaseException as error:
            self.error = error
            raise
        finally:
            self._in_backward = False
        for observer in self._observers:
            observer.after_micro_batch()
        self.meter.end_micro_batch(samples)
        self._done += 1
        if self._done == len(self._sizes):
            self._sync.launch_ready()
        begin_batch(self._model.device, *self._seed, self._done)

    def after_backward(self, region: int) -> None:
        if not self._in_backward:
            raise UsageError("Call step.backward(loss) in place of loss.backward().")
        self._sync.used(region, -1)
        if self._done == len(self._sizes) - 1:
            with self.meter.aside(), phase("sync"):
                self._sync.launch_ready()
        else:
            self._advance_transfer(region - 1)

    def launch_rest(self) -> None:
        """Issue whatever of the transfer and the gradient sync no edge has."""
        self._flush_transfer()
        with phase("sync"):
            self._sync.launch_rest()

    def sums(self) -> dict[str, Tensor]:
        """This worker's parts of the vote's totals, on the device."""
        with phase("sync"):
            squared_norm = self._sync.squared_norm()
        losses = self._losses.for_vote(self.meter.rank, self.meter.size)
        return {"squared_norm": squared_norm, **losses}

    def _advance_transfer(self, coming: int) -> None:
        """Issue chunks only before a long region, as the group's next collective waits for them."""
        self._edges += 1
        if self._transfer is not None and coming in self._model.long_regions:
            with self._transferring():
                self._transfer.pace(self._edges / self._transfer_edges)

    def _flush_transfer(self) -> None:
        if self._transfer is not None:
            with self._transferring():
                self._transfer.flush()

    @contextlib.contextmanager
    def _transferring(self) -> Iterator[None]:
        with self._stopwatch.on(RECOVERY), phase("transfer"):
            yield
