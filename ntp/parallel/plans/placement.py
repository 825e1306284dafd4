"""How a tensor is split into units, and copying units between tensors that hold different ones."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ntp import private
from ntp.layout import ranges
from ntp.layout.ranges import Ranges
from ntp.layout.units import REPLICATED, Share, Space

# The units that a tensor stores, in order, for each of its segments.
Cut = tuple[Ranges, ...]
_Form = tuple[tuple[int, int], ...]  # for each segment: the rows in a unit, and in all
_CACHED = 4096  # layers are alike, and so are a weight and its optimizer state


@dataclass(frozen=True)
class Segment:
    """A stretch of the split dimension. A fused projection has several: query, key and value."""

    index: int  # of the space
    space: Space
    width: int  # rows or columns for each item


@dataclass(frozen=True)
class Placement:
    """Where each space's units lie in one tensor."""

    shape: tuple[int, ...]  # of the whole tensor
    dim: int = 0
    segments: tuple[Segment, ...] = ()  # none if the tensor is replicated
    space: int = REPLICATED  # and then the space whose one unit it is part of

    @functools.cached_property
    def spaces(self) -> tuple[int, ...]:
        return tuple(segment.index for segment in self.segments) or (self.space,)

    @property
    def whole(self) -> Cut:
        return tuple(ranges.span(0, s.space.units) for s in self.segments) or (ranges.span(0, 1),)

    def cut(self, share: Share) -> Cut:
        return tuple(map(share.__getitem__, self.spaces))

    def only(self, space: int, units: Ranges) -> Cut:
        return tuple(units if space == own else () for own in self.spaces)

    def shape_of(self, cut: Cut) -> tuple[int, ...]:
        if not self.segments:
            return self.shape if cut[0] else (0, *self.shape[1:])  # scripts group by `ndim`
        return (*self.shape[: self.dim], _length(self._form, cut), *self.shape[self.dim + 1 :])

    def runs(self, a: Cut, b: Cut, only: Cut | None = None) -> Sequence[tuple[int, int, int]]:
        """(start in a, start in b, length) along `dim` of each run of units that both store."""
        return _runs(self._form, a, b, only)

    @functools.cached_property
    def _form(self) -> _Form:
        return tuple((s.space.block * s.width, s.space.size * s.width) for s in self.segments)

    def views(
        self, a: Tensor, cut_a: Cut, b: Tensor, cut_b: Cut, only: Cut | None = None
    ) -> list[tuple[Tensor, Tensor]]:
        """Matching views of the units that both tensors store."""
        if not self.segments:
            return [(a, b)] if cut_a[0] and cut_b[0] and (only is None or only[0]) else []
        return [
            (a.narrow(self.dim, start_a, length), b.narrow(self.dim, start_b, length))
            for start_a, start_b, length in self.runs(cut_a, cut_b, only)
        ]

    def copy(
        self, to: Tensor, to_cut: Cut, source: Tensor, source_cut: Cut, only: Cut | None = None
    ) -> None:
        # Through `.data`, so that autograd neither records the copy nor counts it as a change.
        for into, view in self.views(to.data, to_cut, source.data, source_cut, only):
            into.copy_(view)

    def extract(self, source: Tensor, source_cut: Cut, cut: Cut) -> Tensor:
        """A new tensor with those units, and zeros for any that `source` lacks."""
        result = source.data.new_zeros(self.shape_of(cut))
        self.copy(result, cut, source, source_cut)
        return result


def copy_all(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copy the second tensor of each pair to the first, all in one call."""
    if pairs:
        private.foreach_copy_([to for to, _ in pairs], [source for _, source in pairs])


def _rows(units: Ranges, step: int, size: int) -> Ranges:
    return tuple((start * step, min(stop * step, size)) for start, stop in units)


@functools.lru_cache(_CACHED)
def _length(form: _Form, cut: Cut) -> int:
    return sum(ranges.count(_rows(units, *sizes)) for sizes, units in zip(form, cut, strict=True))


@functools.lru_cache(_CACHED)
def _runs(form: _Form, a: Cut, b: Cut, only: Cut | None) -> tuple[tuple[int, int, int], ...]:
    runs, offset_a, offset_b = [], 0, 0
    for i, sizes in enumerate(form):
        both = ranges.intersect(a[i], b[i])
        wanted = _rows(both if only is None else ranges.intersect(both, only[i]), *sizes)
        rows_a, rows_b = _rows(a[i], *sizes), _rows(b[i], *sizes)
        places = zip(ranges.locate(rows_a, wanted), ranges.locate(rows_b, wanted), strict=True)
        runs += [(offset_a + in_a, offset_b + in_b, length) for (in_a, length), (in_b, _) in places]
        offset_a += ranges.count(rows_a)
        offset_b += ranges.count(rows_b)
    return tuple(runs)
