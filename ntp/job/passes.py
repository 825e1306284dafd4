"""One try at a step's forward and backward passes, and what must happen at their edges."""

import torch
from torch import Tensor

from ntp.control.protocol.member import OnPass
from ntp.errors import UsageError
from ntp.hardware.device import generator
from ntp.job.data import seed_host
from ntp.job.generation import Generation
from ntp.job.meter import Meter
from ntp.job.profiling import phase
from ntp.job.runtime import Runtime
from ntp.job.stopwatch import RECOVERY
from ntp.layout.samples import derive_seed
from ntp.parallel.layers.region import Context, Observer


class WeightedSum:
    """Losses that are each a mean over some weight, summed on the device."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._sums = torch.zeros(3, dtype=torch.float64, device=context.device)

    def add(self, mean: Tensor, weight: Tensor | float | None, samples: int) -> Tensor:
        """Returns the weight that was used, as a tensor."""
        tokens = self._context.take_tokens(mean)
        if weight is None:
            weight = samples if tokens is None else tokens
        if not isinstance(weight, Tensor):
            if not weight >= 0:
                raise UsageError(f"A loss's weight is a count of items, and {weight} is not.")
            weight = self._sums.new_full((), weight)
        weight = weight.detach().to(self._sums).reshape(())
        # A mean over nothing is NaN, and must add nothing.
        total = (mean.detach().to(self._sums).reshape(()) * weight).masked_fill(weight == 0, 0)
        self._sums += torch.stack([total, weight, weight if tokens is None else tokens.to(weight)])
        return weight

    def for_vote(self, tp_rank: int) -> list[Tensor]:
        """Loss, weight and tokens. A replica's workers have the same, so the first's count."""
        return list(self._sums.unbind()) if tp_rank == 0 else []


def begin_batch(runtime: Runtime, *place: object) -> None:
    """Random streams are alike within a replica, and the same when a step is repeated."""
    seed = derive_seed(runtime.config.run.seed, runtime.progress.step, *place)
    seed_host(seed)
    generator(runtime.mesh.device).manual_seed(seed)
    # A cached cast would outlive an update or a resize, and deliver its gradient after the edge.
    torch.clear_autocast_cache()


class Passes(Observer):
    def __init__(self, runtime: Runtime, generation: Generation, sizes: list[int]) -> None:
        self._runtime, self._generation, self._sizes = runtime, generation, sizes
        self._sync = generation.sync
        model = runtime.trainer.model
        self._middle, self._last = len(model.regions) // 2, len(model.regions) - 1
        self._long = model.long_regions
        self._losses, self._products = WeightedSum(model.context), model.context.products
        self._done = 0  # backward passes
        self._in_backward = False
        # A transfer is spread over the edges before the last backward pass. It leaves the last
        # tenth of them free, or a replica that is a little ahead would wait for the others there.
        self._edges, self._paced_edges = 0, 0.9 * len(model.regions) * max(1, 2 * len(sizes) - 1)
        self._sync.begin()
        runtime.trainer.clear_gradients()
        self._next_micro_batch()
        self.meter = Meter(generation.tensor_group, runtime.pace, model, sizes)

    def before_forward(self, region: int) -> None:
        self.meter.owe(region, backward=False)
        if (transfer := self._generation.transfer) is not None:
            with self._runtime.stopwatch.on(RECOVERY), phase("transfer"):
                with self.meter.stalled():
                    transfer.require(region)
                if region in self._long or not region:
                    later = (other for other in self._long if other > region)
                    transfer.prefetch(min(later, default=self._last))
        if not self._in_backward:
            self._sync.used(region, +1)
            self._pace(region)
            if region >= self._middle:
                self._runtime.reach("forward")

    def before_reducing(self, region: int) -> None:
        self.meter.owe(region, backward=True)

    def after_backward(self, region: int) -> None:
        if not self._in_backward:
            raise UsageError("Call step.backward(loss) in place of loss.backward().")
        self._sync.used(region, -1)
        if region <= self._middle:
            self._runtime.reach("backward")
        if self._done == len(self._sizes) - 1:
            with self.meter.aside(), phase("sync"):
                self._sync.launch_ready()
        else:
            self._pace(region - 1)

    def backward(self, loss: Tensor, weight: Tensor | float | None) -> None:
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
        self._runtime.reach("forward")
        self._sync.prepare()
        given = weight is not None
        weight = self._losses.add(loss, weight, self._sizes[self._done])
        # The user's mean over nothing has NaN for a gradient. The model's own loss does not.
        self._sync.void = weight == 0 if given else None
        if self._done == len(self._sizes) - 1:
            self._issue_transfer()
        if self._runtime.injector.poisoned:
            self._runtime.injector.poisoned, loss = False, loss * torch.inf
        self._in_backward = True
        try:
            with phase("backward"), self._products.into(self._sync):
                (loss * weight.to(torch.promote_types(loss.dtype, torch.float32))).sum().backward()
        finally:
            self._in_backward = False
        self._runtime.reach("backward")
        self.meter.end_batch()
        self._done += 1
        if self._done == len(self._sizes):
            self._sync.launch_ready()
        self._next_micro_batch()

    def finish(self, on_pass: OnPass) -> None:
        self._issue_transfer()
        with phase("sync"):
            self._sync.launch_rest()
        self._runtime.reach("sync")
        losses = self._losses.for_vote(self._generation.tensor_group.rank)
        with phase("sync"):
            sums = [self._sync.squared_norm(), *losses]
        self._runtime.vote(on_pass, sums, self._sync.touched(), meter=self.meter)

    def _next_micro_batch(self) -> None:
        begin_batch(self._runtime, self._generation.index, self._done)

    def _pace(self, coming: int) -> None:
        """The replica's next collective follows the chunks, so they go under the long blocks."""
        self._edges += 1
        if (transfer := self._generation.transfer) is not None and coming in self._long:
            with self._runtime.stopwatch.on(RECOVERY), phase("transfer"):
                transfer.pace(self._edges / self._paced_edges)

    def _issue_transfer(self) -> None:
        if (transfer := self._generation.transfer) is not None:
            with self._runtime.stopwatch.on(RECOVERY), phase("transfer"):
                transfer.flush()
