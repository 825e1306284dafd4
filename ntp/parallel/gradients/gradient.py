"""A parameter's gradient, as pieces of a bucket's flat buffer."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ntp import private
from ntp.parallel.plans.placement import Cut
from ntp.parallel.plans.registry import Entry

Piece = tuple[Tensor, Cut]
Run = tuple[Tensor, int, int]  # a view of a piece, and its start and length in the worker's shard


@dataclass
class Gradient:
    entry: Entry
    cut: Cut
    pieces: list[Piece] = field(default_factory=list)  # which cover the worker's share
    total: Tensor = field(init=False)  # shaped as the shard: the sum, once its bucket is finished
    touched: bool = False
    overhangs: bool = False  # the first piece has units that a slow worker sums, and does not hold

    @property
    def plain(self) -> bool:
        """Whether it is stored as the shard is."""
        return len(self.pieces) <= 1 and not self.overhangs

    def accumulate(self, gradient: Tensor) -> None:
        """The step's first is copied, which is cheaper than clearing the bucket and adding."""
        if not self.touched and self.overhangs:
            self.pieces[0][0].zero_()
        if self.plain:
            for piece, _ in self.pieces:
                (piece.add_ if self.touched else piece.copy_)(gradient)
        elif self._runs:
            apply = private.foreach_add_ if self.touched else private.foreach_copy_
            apply(*self._pairs(self._runs, gradient))
        self.touched = True

    def add_product(self, left: Tensor, right: Tensor) -> None:
        """With no temporary, where the bucket stores it as the shard is, and in its dtype."""
        if not (self.plain and self.pieces and self.total.dtype == left.dtype):
            return self.accumulate(left @ right)
        self.pieces[0][0].addmm_(left, right, beta=int(self.touched))  # 0 ignores even a NaN
        self.touched = True

    def assemble(self, runs: Sequence[Run]) -> None:
        """Fill `total`, which may overlap those runs."""
        if runs:
            shard = torch.empty_like(self.total)
            sums, places = self._pairs(runs, shard)
            private.foreach_copy_(places, sums)
            self.total.copy_(shard)

    def runs(self, pieces: Sequence[Piece]) -> list[Run]:
        placement = self.entry.placement
        return [
            (piece.narrow(placement.dim, inside, length), start, length)
            for piece, cut in pieces
            for inside, start, length in placement.runs(cut, self.cut)
        ]

    @functools.cached_property
    def _runs(self) -> list[Run]:
        return self.runs(self.pieces)

    def _pairs(self, runs: Sequence[Run], shard: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        dim = self.entry.placement.dim
        return [view for view, _, _ in runs], [shard.narrow(dim, *place) for _, *place in runs]


Cuts = list[tuple[Gradient, Cut]]


def size_of(cuts: Cuts) -> int:
    return sum(math.prod(gradient.entry.placement.shape_of(cut)) for gradient, cut in cuts)


def carve(flat: Tensor, cuts: Cuts) -> list[tuple[Gradient, Piece]]:
    """Views of `flat`, one after another."""
    pieces, start = [], 0
    for gradient, cut in cuts:
        shape = gradient.entry.placement.shape_of(cut)
        pieces.append((gradient, (flat[start : start + math.prod(shape)].view(shape), cut)))
        start += math.prod(shape)
    return pieces
