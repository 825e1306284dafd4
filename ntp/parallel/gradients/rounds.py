"""The buckets of one span of stages, and the sequence in which their rounds are issued.

All workers of the span issue the rounds in that one sequence, and a group's workers do so at the
same edges, so the collectives of all groups share one order. A bucket with strays takes four turns
of it, one for each round, so that a round rarely has to wait for the one before.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ntp.comm.group import GroupKey
from ntp.comm.mesh import Mesh
from ntp.config.settings import SyncConfig
from ntp.hardware.streams import side_stream
from ntp.layout.layout import Layout
from ntp.layout.routes import Exchange, exchanges, routed_spaces
from ntp.layout.units import Geometry, Span
from ntp.parallel.gradients.bucket import Bucket, Keepers
from ntp.parallel.model import ShardedModel
from ntp.parallel.plans.registry import Entry


def gradient_dtype(parameter: Tensor) -> torch.dtype:
    return torch.float32 if parameter.dtype.itemsize < 4 else parameter.dtype


@dataclass(frozen=True)
class SyncGroups:
    """With whom one worker sums the gradients of a span."""

    span: Span
    column: GroupKey
    exchanges: list[tuple[Exchange, GroupKey]]

    @staticmethod
    def of(geometry: Geometry, layout: Layout, worker: int, span: Span) -> "SyncGroups":
        column = layout.columns(span, geometry.tp)[layout.seats[worker].column]
        found = exchanges(geometry, layout, worker, span)
        return SyncGroups(
            span, GroupKey("side", column), [(x, GroupKey("side", x.members)) for x in found]
        )

    @property
    def keys(self) -> set[GroupKey]:
        return {self.column, *(key for _, key in self.exchanges)}


class Rounds:
    def __init__(
        self,
        model: ShardedModel,
        layout: Layout,
        groups: SyncGroups,
        mesh: Mesh,
        config: SyncConfig,
    ) -> None:
        self._model, self._groups, self._mesh = model, groups, mesh
        self._bucket_bytes, self._bf16 = config.bucket_bytes, config.bf16
        self._stream = side_stream(model.device, "sync")
        self._routed_spaces = routed_spaces(model.geometry, layout, groups.span)
        self._owned = model.geometry.owned[layout.seats[mesh.worker].column]
        self._first = layout.group_of(mesh.worker).workers[0] == mesh.worker
        self._copies = layout.copies(groups.span)
        self._place = self._copies.index(layout.group_of(mesh.worker))
        self._keepers = layout.keepers(layout.seats[mesh.worker].stage)
        self.turn = 0
        self.fill([])

    def fill(self, trainable: Sequence[Entry]) -> None:
        """Make the buckets anew, for those of the parameters that are of this span."""
        self.buckets: list[Bucket] = []
        self._regions: list[set[int]] = []
        self._routed: list[bool] = []
        self._bound, groups = False, self._groups
        own = [entry for entry in trainable if self._model.span_of(entry) == groups.span]
        for entries in self._partition(own):
            column, legs = (
                self._mesh[groups.column],
                [(x, self._mesh[k]) for x, k in groups.exchanges],
            )
            dtype, share = gradient_dtype(entries[0].tensor), self._model.share
            options = self._keepers_of(entries[0]), self._bf16 and column.size > 1
            self.buckets.append(Bucket(entries, dtype, share, self._owned, column, legs, *options))
            sharded = [entry for entry in entries if entry.placement.segments]
            self._regions.append({region for entry in sharded for region in entry.regions})
            spaces = {space for entry in entries for space in entry.placement.spaces}
            self._routed.append(not spaces.isdisjoint(self._routed_spaces))

    def launch_ready(self, uses: Mapping[int, int]) -> None:
        """`uses` has, for each region, how many passes may yet add to its gradients."""
        while self.turn < len(self.buckets):
            regions = self._regions[self.turn]
            if not regions or any(uses[region] > 0 for region in regions):
                return
            self._take_turn()

    def launch_rest(self) -> None:
        while self.buckets and self.turn < len(self.buckets) + 3:
            self._take_turn()

    def _take_turn(self) -> None:
        """The oldest bucket goes first, and so leaves its scratch buffers to the next."""
        turn, count = self.turn, len(self.buckets)
        self.turn += 1
        with self._stream.entered():
            if not self._bound:  # this late, since a transfer's buffers are gone by now
                self._bind_scratch()
            for age, issue in ((3, Bucket.finish), (2, Bucket.answer), (1, Bucket.reduce)):
                # One with no strays was reduced at once, and may have sums to pass on or widen.
                if 0 <= turn - age < count and (self._routed[turn - age] or age == 2):
                    issue(self.buckets[turn - age])
            if turn < count:
                self.buckets[turn].seal(self._first)
                (Bucket.send if self._routed[turn] else Bucket.reduce)(self.buckets[turn])

    def _keepers_of(self, entry: Entry) -> Keepers:
        places = self._keepers.get(self._model.block_of(entry))
        if places is None:
            return Keepers(range(len(self._copies)), own=True)
        column = self._groups.column.members
        takers = tuple(w for place in places for w in self._copies[place].workers if w in column)
        # For a keeper that lacks this column, any of its members may be a proxy.
        return Keepers(places, self._place in places, takers if len(takers) == len(places) else ())

    def _bind_scratch(self) -> None:
        sizes = zip(*(bucket.scratch_bytes() for bucket in self.buckets), strict=True)
        scratch = [torch.empty(max(n), dtype=torch.uint8, device=self._model.device) for n in sizes]
        for bucket in self.buckets:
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
        tp, last = self._model.geometry.tp, len(self._model.trained.regions) - 1
        inner = [_bytes(block) for region, block in blocks.items() if 0 < region < last]
        # The embedding's gradient comes last, and must not hold up the layers'.
        embedding = blocks.pop(0, [])
        layers = [blocks[region] for region in sorted(blocks, reverse=True)]
        replicated = [[entry] for entry in trainable if not entry.placement.segments]
        alike = itertools.groupby(layers, lambda x: self._keepers.get(self._model.block_of(x[0])))
        least_bytes = max([self._bucket_bytes * tp, *inner])
        return [
            *(bucket for _, run in alike for bucket in _filled(list(run), least_bytes)),
            *_filled([embedding], 0),
            *_filled(replicated, self._bucket_bytes),
        ]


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
