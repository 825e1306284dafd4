"""Gradient sync for one generation: buckets, launched at region edges of the last backward pass.

Only the buckets of the worker's own stage are. Those that it shares with other stages, such as
tied embeddings, follow all passes, as the first stage has its gradients last of all.

The rounds run on a side stream, which the compute stream waits for once, in `squared_norm`.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ntp import private
from ntp.comm.mesh import Mesh
from ntp.config.settings import SyncConfig
from ntp.errors import UsageError
from ntp.hardware.streams import side_stream
from ntp.layout.layout import Layout
from ntp.parallel.gradients.bucket import Bucket
from ntp.parallel.gradients.gradient import Gradient
from ntp.parallel.gradients.rounds import Rounds, SyncGroups, gradient_dtype
from ntp.parallel.model import ShardedModel
from ntp.parallel.plans.registry import Entry


class GradientSync:
    """Takes each gradient into its bucket, and has the buckets' rounds issued."""

    def __init__(
        self,
        model: ShardedModel,
        layout: Layout,
        groups: Sequence[SyncGroups],
        mesh: Mesh,
        config: SyncConfig,
    ) -> None:
        self._model = model
        self._rounds = [Rounds(model, layout, one, mesh, config) for one in groups]
        self.void: Tensor | None = None  # if true, the present backward pass adds nothing
        self._stream = side_stream(model.device, "sync")
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._trainable: list[Entry] = []
        self.close()
        self.begin()

    def begin(self) -> None:
        """Start a step."""
        self._uses: Counter[int] = Counter()  # forward passes of a region with no backward yet
        self._prepared = self._scaled = False
        for rounds in self._rounds:
            rounds.turn = 0
        for _, _, gradient in self._places.values():
            gradient.touched = False

    def refresh_trainable(self) -> None:
        """Before the step's first backward pass: the user may have frozen or thawed parameters."""
        if self._prepared:
            return
        self._prepared = True
        trainable = [entry for entry in self._model.parameters if entry.tensor.requires_grad]
        if trainable == self._trainable:
            return
        self.close()
        self._trainable = trainable
        for rounds in self._rounds:
            rounds.fill(trainable)
            for index, bucket in enumerate(rounds.buckets):
                self._places |= {id(g.entry.tensor): (rounds, index, g) for g in bucket.gradients}
                self._buckets.append(bucket)
        kept = {id(g.entry) for bucket in self._buckets if bucket.kept for g in bucket.gradients}
        for entry in trainable:
            parameter, placement = entry.tensor, entry.placement
            self._hooks.append(parameter.register_post_accumulate_grad_hook(self._accumulate))
            if id(entry) not in kept:
                self._foreign.append(gradient := Gradient(entry, ()))
                shape = placement.shape_of(placement.cut(self._model.geometry.nothing))
                gradient.total = parameter.new_empty(shape, dtype=gradient_dtype(parameter))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for rounds in self._rounds:
            rounds.fill([])
        self._hooks = []
        self._trainable = []
        self._buckets: list[Bucket] = []
        self._places: dict[int, tuple[Rounds, int, Gradient]] = {}  # by parameter, with its bucket
        self._foreign: list[Gradient] = []  # with no elements, for what other groups update

    def used(self, region: int, change: int) -> None:
        self._uses[region] += change

    def takes(self, weight: Tensor) -> bool:
        """Whether `add_product` may serve it: not if the user has a hook, which autograd calls."""
        return private.count_gradient_hooks(weight) == 1 and id(weight) in self._places

    def add_product(self, weight: Tensor, left: Tensor, right: Tensor) -> None:
        gradient = self._open(weight)
        if self.void is None:
            gradient.add_product(left, right)
        else:
            gradient.accumulate((left @ right).masked_fill_(self.void, 0))

    def launch_ready(self) -> None:
        """At an edge of the last backward pass."""
        self._rounds[0].launch_ready(self._uses)

    def launch_own(self) -> None:
        """After that pass."""
        self._rounds[0].launch_rest()

    def launch_rest(self) -> None:
        self.refresh_trainable()
        for rounds in self._rounds:
            rounds.launch_rest()

    def squared_norm(self) -> Tensor:
        """Wait for all sums. Returns this worker's part of their squared norm, on the device."""
        with self._stream.entered():
            counted = [sums for bucket in self._buckets for sums in bucket.counted()]
        self._stream.join()
        if not counted:
            return torch.zeros((), dtype=torch.float64, device=self._model.device)
        return torch.stack(private.foreach_norm(counted)).double().square().sum()

    def touched(self) -> list[bool]:
        """For each of the model's parameters, whether this worker computed a gradient."""
        touched = {id(g.entry) for bucket in self._buckets for g in bucket.gradients if g.touched}
        return [id(entry) in touched for entry in self._model.parameters]

    def gradients(self, scale: float, used: str) -> Iterator[Gradient]:
        """The scaled sums of the parameters that any worker used. Only a step's first call scales.

        Those that only other groups update are among them, with no elements. So the optimizer's
        counts and keys are alike in all workers.
        """
        buffers = [x.flat for x in self._buckets if x.kept and x.flat.numel()]
        if buffers and not self._scaled:
            private.foreach_mul_(buffers, scale)
        self._scaled = True
        wanted = {id(e) for e, bit in zip(self._model.parameters, used, strict=True) if bit == "1"}
        return (x for x in self.kept() + self._foreign if id(x.entry) in wanted)

    def kept(self) -> list[Gradient]:
        """Those whose sums this worker has, once `squared_norm` has waited for them."""
        return [gradient for x in self._buckets if x.kept for gradient in x.gradients]

    def _accumulate(self, parameter: Tensor) -> None:
        if (values := parameter.grad) is not None:
            parameter.grad = None
            self._open(parameter).accumulate(
                values if self.void is None else values.masked_fill_(self.void, 0)
            )

    def _open(self, parameter: Tensor) -> Gradient:
        if id(parameter) not in self._places:
            name = next(entry.name for entry in self._trainable if entry.tensor is parameter)
            raise UsageError(
                f"The loss is computed from {name}, which another pipeline stage holds. Use a "
                "parameter only through its module, and the optimizer's weight_decay for a penalty."
            )
        rounds, bucket, gradient = self._places[id(parameter)]
        if bucket < rounds.turn:
            raise UsageError(
                f"{gradient.entry.name} got a gradient after its block's backward pass. A sharded "
                "parameter can be used only inside its block, and only step.backward may run a "
                "backward pass."
            )
        return gradient
