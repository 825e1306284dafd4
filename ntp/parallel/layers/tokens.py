"""Which of a micro-batch's tokens each worker of a group keeps, and the collectives that move them.

    whole   [batch, length, ...]    flattened and dealt in order, in counts that differ by at most 1
    rows    [own tokens, ...]       of which there may be none

Both collectives are uneven all-to-alls, since gloo has no uneven all-gather. All workers of the
group call them in the same order. A *banded* one takes a round for each band of neighbouring
workers, in which every band sends to another, so each round uses all links.
"""

import contextlib
import functools
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor

from ntp import private
from ntp.layout.bands import count_bands

Awaited = Callable[[], Tensor]  # waits for a collective, and gives its result


class Waitable(Protocol):
    def wait(self) -> None: ...


class Reducer(Protocol):
    rank: int
    size: int

    def all_reduce(self, tensor: Tensor) -> Waitable: ...

    def all_to_all(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int], /
    ) -> Waitable: ...


def awaiting(pending: Waitable, output: Tensor) -> Awaited:
    def result() -> Tensor:
        pending.wait()
        return output

    return result


class Gather:
    """One in flight. Calling it waits for all of it."""

    def __init__(self, whole: Tensor, bands: list[tuple[slice, Waitable]]) -> None:
        self.whole, self._pending = whole, deque(bands)
        self.bands = [rows for rows, _ in bands]  # of the flattened tokens

    def arrivals(self) -> Iterator[slice]:
        """Waits for each band in turn."""
        while self._pending:
            rows, pending = self._pending.popleft()
            pending.wait()
            yield rows

    def __call__(self) -> Tensor:
        deque(self.arrivals(), 0)
        return self.whole


@functools.lru_cache(256)
def parts(count: int, workers: int) -> tuple[tuple[int, int], ...]:
    """Each worker's start and stop."""
    return tuple(pairwise(count * rank // workers for rank in range(workers + 1)))


@dataclass(frozen=True)
class Tokens:
    """The leading dimensions of a whole tensor, and the group that they are split among."""

    shape: tuple[int, ...]
    group: Reducer

    @functools.cached_property
    def count(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def own(self) -> int:
        start, stop = parts(self.count, self.group.size)[self.group.rank]
        return stop - start

    def without_filler(self, rows: Tensor) -> Tensor:
        return rows if self.own else rows[:0]

    def flattened(self) -> "Tokens":
        return Tokens((self.count,), self.group)

    def rows_of(self, whole: Tensor) -> Tensor:
        """A copy, which does not keep the whole alive."""
        start, stop = parts(self.count, self.group.size)[self.group.rank]
        return whole.flatten(0, len(self.shape) - 1)[start:stop].clone(
            memory_format=torch.contiguous_format
        )

    def bands(self, token_bytes: int) -> int:
        return count_bands(self.count, token_bytes, self.group.size)

    def gather(self, rows: Tensor, banded: bool = False, ahead: bool = False) -> Gather:
        """With `ahead`, the worker goes on computing until it asks for the result."""
        width, own = rows.shape[1:].numel(), [rows.numel()] * self.group.size
        rounds = self._rounds(self.bands(width * rows.itemsize) if banded else 1)
        issue, sizes, bands = self._issuer(ahead or len(rounds) > 1), self._sizes(width), []
        with _unrecorded():
            whole = rows.new_empty((*self.shape, *rows.shape[1:]))
            most = max(len(targets) for _, targets in rounds)
            copies = rows.data.expand(most, *rows.shape).contiguous()
            for sources, targets in rounds:
                band = self._rows(sources)
                inbox, outbox = whole.data.view(self.count, width)[band], copies[: len(targets)]
                counts = _only(sizes, sources), _only(own, targets)
                bands.append((band, issue(inbox.view(-1), outbox.view(-1), *counts)))
        return Gather(whole, bands)

    def scatter_sum(
        self, partial: Tensor, banded: bool = False, fill: Callable[[slice], None] | None = None
    ) -> Awaited:
        """This worker's rows of the sum of all workers' `partial`.

        `fill` computes some of its rows, just before they are sent.
        """
        rest, size = partial.shape[len(self.shape) :], self.group.size
        rounds = self._rounds(self.bands(rest.numel() * partial.itemsize) if banded else 1)
        issue, sizes = self._issuer(len(rounds) > 1), self._sizes(rest.numel())
        pending, own = [], [self.own * rest.numel()] * size
        with _unrecorded():
            terms = partial.new_empty(size, self.own, *rest)
            flat = partial.data.contiguous().view(self.count, rest.numel())
            for targets, sources in reversed(rounds):  # the own band has the least to send
                if fill is not None:
                    fill(self._rows(targets))
                inbox, outbox = terms[sources.start : sources.stop], flat[self._rows(targets)]
                counts = _only(own, sources), _only(sizes, targets)
                pending.append(issue(inbox.view(-1), outbox.view(-1), *counts))

        def result() -> Tensor:
            for one in pending:
                one.wait()
            with _unrecorded():
                return terms.sum(dim=0, dtype=terms.dtype)

        return result

    def _rounds(self, count: int) -> list[tuple[range, range]]:
        """For each round, the band that many places after this worker's, and the one before."""
        bands = [range(*ranks) for ranks in parts(self.group.size, count)]
        own = next(place for place, band in enumerate(bands) if self.group.rank in band)
        return [(bands[(own + turn) % count], bands[own - turn]) for turn in range(count)]

    def _rows(self, ranks: range) -> slice:
        bounds = parts(self.count, self.group.size)
        return slice(bounds[ranks[0]][0], bounds[ranks[-1]][1])

    def _issuer(self, ahead: bool) -> Callable[..., Waitable]:
        plain = self.group.all_to_all
        return getattr(self.group, "all_to_all_ahead", plain) if ahead else plain

    def _sizes(self, width: int) -> list[int]:
        return [(b - a) * width for a, b in parts(self.count, self.group.size)]


def _only(sizes: list[int], ranks: range) -> list[int]:
    return [size * (rank in ranks) for rank, size in enumerate(sizes)]


def _unrecorded() -> contextlib.AbstractContextManager[Any]:
    """Selective checkpointing must not keep a buffer that a collective has yet to fill."""
    modes = private.count_dispatch_modes()
    return private.without_dispatch_modes() if modes else contextlib.nullcontext()
