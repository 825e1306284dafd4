"""Gradient sync for one generation: buckets, launched at region edges of the last backward pass.

All workers of the job issue the buckets' rounds in one sequence, and a replica's workers do so at
the same edges, so the collectives of all groups share one order. A bucket with strays takes four
turns of that sequence, one for each round, so that a round rarely has to wait for the one before.

The rounds run on a side stream, which the compute stream waits for once, in `squared_norm`.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ntp import private
from ntp.comm.group import GroupKey
from ntp.comm.mesh import Mesh
from ntp.errors import UsageError
from ntp.hardware.streams import side_stream
from ntp.layout.layout import Layout
from ntp.layout.routes import Exchange, routed_spaces
from ntp.layout.units import Geometry
from ntp.parallel.gradients.bucket import Bucket
from ntp.parallel.gradients.gradient import Gradient
from ntp.parallel.model import ShardedModel
from ntp.parallel.plans.registry import Entry


def gradient_dtype(parameter: Tensor) -> torch.dtype:
    return torch.float32 if parameter.dtype.itemsize < 4 else parameter.dtype


def sync_groups(
    geometry: Geometry, layout: Layout, worker: int, exchanges: Sequence[Exchange]
) -> list[GroupKey]:
    """That of the worker's column, and then one for each of its exchanges."""
    seat = layout.seats[worker]
    column = layout.columns((seat.stage,), geometry.tp)[seat.column]
    return [GroupKey("side", members) for members in (column, *(e.members for e in exchanges))]


class GradientSync:
    """Takes each gradient into its bucket, and issues the buckets' rounds."""

    def __init__(
        self,
        model: ShardedModel,
        layout: Layout,
        exchanges: Sequence[Exchange],
        mesh: Mesh,
        bucket_bytes: int,
    ) -> None:
        geometry, worker = model.geometry, mesh.worker
        self._model, self._mesh, self._bucket_bytes = model, mesh, bucket_bytes
        self._column, *keys = sync_groups(geometry, layout, worker, exchanges)
        self._exchanges = list(zip(exchanges, keys, strict=True))
        self._routed_spaces = routed_spaces(geometry, layout, (0,))
        self._owned = geometry.owned[layout.seats[worker].column]
        self._first = layout.group_of(worker).workers[0] == worker
        self.void: Tensor | None = None  # if true, the present backward pass adds nothing
        self._stream, self._bound = side_stream(model.device, "sync"), False
        self._trainable: list[Entry] = []
        self._buckets: list[Bucket] = []
        self._regions: list[set[int]] = []
        self._routed: list[bool] = []
        self._places: dict[int, tuple[int, Gradient]] = {}  # by parameter: its bucket, and itself
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self.begin()

    def begin(self) -> None:
        """Start a step."""
        self._turn = 0
        self._uses: Counter[int] = Counter()  # forward passes of a region with no backward yet
        self._prepared = False
        for bucket in self._buckets:
            for gradient in bucket.gradients:
                gradient.touched = False

    def refresh_trainable(self) -> None:
        """Before the step's first backward pass: the user may have frozen or thawed parameters."""
        if self._prepared:
            return
        self._prepared = True
        trainable = [entry for entry in self._model.parameters if entry.tensor.requires_grad]
        if trainable != self._trainable:
            self.close()
            self._trainable = trainable
            for entries in self._partition(trainable):
                self._add_bucket(entries)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._trainable, self._buckets, self._hooks, self._places = [], [], [], {}
        self._regions, self._routed, self._bound = [], [], False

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
        while self._turn < len(self._buckets):
            regions = self._regions[self._turn]
            if not regions or any(self._uses[region] > 0 for region in regions):
                return
            self._take_turn()

    def launch_rest(self) -> None:
        self.refresh_trainable()
        while self._turn < len(self._buckets) + 3:
            self._take_turn()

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
        """The scaled sums of the parameters that any worker used."""
        if buffers := [bucket.flat for bucket in self._buckets if bucket.flat.numel()]:
            private.foreach_mul_(buffers, scale)
        wanted = {id(e) for e, bit in zip(self._model.parameters, used, strict=True) if bit == "1"}
        return (g for bucket in self._buckets for g in bucket.gradients if id(g.entry) in wanted)

    def _take_turn(self) -> None:
        """The oldest bucket goes first, and so leaves its scratch buffers to the next."""
        turn, count = self._turn, len(self._buckets)
        self._turn += 1
        with self._stream.entered():
            if not self._bound:  # this late, since a transfer's buffers are gone by now
                self._bind_scratch()
            for age, issue in ((3, Bucket.finish), (2, Bucket.answer), (1, Bucket.reduce)):
                if 0 <= turn - age < count and self._routed[turn - age]:
                    issue(self._buckets[turn - age])
            if turn < count:
                self._buckets[turn].seal(self._first)
                (Bucket.send if self._routed[turn] else Bucket.reduce)(self._buckets[turn])

    def _bind_scratch(self) -> None:
        sizes = zip(*(bucket.scratch_bytes() for bucket in self._buckets), strict=True)
        scratch = [torch.empty(max(n), dtype=torch.uint8, device=self._model.device) for n in sizes]
        for bucket in self._buckets:
            bucket.bind(scratch)
        self._bound = True

    def _partition(self, trainable: Sequence[Entry]) -> list[list[Entry]]:
        """In the order of the backward pass, and alike in every worker whatever its share.

        A round runs under the backward pass of the next bucket. So buckets end only at edges, and
        hold at least the largest block's bytes: an MLP's round would not hide under an attention.
        """
        blocks: dict[int, list[Entry]] = {}
        for entry in trainable:
            if entry.placement.segments:
                blocks.setdefault(min(entry.regions), []).append(entry)
        tp, last = self._model.geometry.tp, len(self._model.regions) - 1
        inner = [_bytes(block) for region, block in blocks.items() if 0 < region < last]
        # The embedding's gradient comes last, and must not hold up the layers'.
        embedding = blocks.pop(0, [])
        layers = [blocks[region] for region in sorted(blocks, reverse=True)]
        replicated = [[entry] for entry in trainable if not entry.placement.segments]
        return [
            *_filled(layers, max([self._bucket_bytes * tp, *inner])),
            *_filled([embedding], 0),
            *_filled(replicated, self._bucket_bytes),
        ]

    def _add_bucket(self, entries: list[Entry]) -> None:
        mesh = self._mesh
        bucket = Bucket(
            entries,
            gradient_dtype(entries[0].tensor),
            self._model.share,
            self._owned,
            mesh[self._column],
            [(exchange, mesh[key]) for exchange, key in self._exchanges],
        )
        for gradient in bucket.gradients:
            parameter = gradient.entry.tensor
            self._places[id(parameter)] = len(self._buckets), gradient
            self._hooks.append(parameter.register_post_accumulate_grad_hook(self._accumulate))
        self._buckets.append(bucket)
        sharded = [entry for entry in entries if entry.placement.segments]
        self._regions.append({region for entry in sharded for region in entry.regions})
        spaces = {space for entry in entries for space in entry.placement.spaces}
        self._routed.append(not spaces.isdisjoint(self._routed_spaces))

    def _accumulate(self, parameter: Tensor) -> None:
        if (values := parameter.grad) is not None:
            parameter.grad = None
            self._open(parameter).accumulate(
                values if self.void is None else values.masked_fill_(self.void, 0)
            )

    def _open(self, parameter: Tensor) -> Gradient:
        bucket, gradient = self._places[id(parameter)]
        if bucket < self._turn:
            raise UsageError(
                f"{gradient.entry.name} got a gradient after its block's backward pass. A sharded "
                "parameter can be used only inside its block, and only step.backward may run a "
                "backward pass."
            )
        return gradient


def _bytes(entries: Sequence[Entry]) -> int:
    return sum(math.prod(e.placement.shape) * gradient_dtype(e.tensor).itemsize for e in entries)


def _filled(blocks: list[list[Entry]], least_bytes: int) -> Iterator[list[Entry]]:
    """Buckets of whole blocks, with one dtype in each."""
    for dtype in dict.fromkeys(gradient_dtype(e.tensor) for block in blocks for e in block):
        bucket, size = [], 0
        for block in blocks:
            part = [entry for entry in block if gradient_dtype(entry.tensor) == dtype]
            bucket += part
            size += _bytes(part)
            if bucket and size >= least_bytes:
                yield bucket
                bucket, size = [], 0
        if bucket:
            yield bucket
