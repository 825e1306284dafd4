"""Which of a micro-batch's tokens each worker of a group keeps, and the collectives that move them.

    whole   [batch, length, ...]    flattened and dealt in order, in counts that differ by at most 1
    rows    [own tokens, ...]       of which there may be none

Both collectives are one uneven all-to-all, since gloo has no uneven all-gather. All workers of the
group call them in the same order.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor

from ntp import private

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

    def gather(self, rows: Tensor, ahead: bool = False) -> Awaited:
        """With `ahead`, the worker goes on computing until it asks for the result."""
        group = self.group
        issue = getattr(group, "all_to_all_ahead", group.all_to_all) if ahead else group.all_to_all
        with _unrecorded():
            whole = rows.new_empty((*self.shape, *rows.shape[1:]))
            copies = rows.data.expand(group.size, *rows.shape).contiguous().view(-1)
            sizes = self._sizes(rows.shape[1:]), [rows.numel()] * group.size
            pending = issue(whole.data.view(-1), copies, *sizes)
        return awaiting(pending, whole)

    def scatter_sum(self, partial: Tensor) -> Awaited:
        """This worker's rows of the sum of all workers' `partial`."""
        rest, size = partial.shape[len(self.shape) :], self.group.size
        with _unrecorded():
            terms = partial.new_empty(size, self.own, *rest)
            sizes = [terms.numel() // size] * size, self._sizes(rest)
            flat = partial.detach().contiguous().view(-1)
            pending = self.group.all_to_all(terms.view(-1), flat, *sizes)

        def result() -> Tensor:
            pending.wait()
            with _unrecorded():
                return terms.sum(dim=0, dtype=terms.dtype)

        return result

    def _sizes(self, rest: torch.Size) -> list[int]:
        return [(b - a) * rest.numel() for a, b in parts(self.count, self.group.size)]


def _unrecorded() -> contextlib.AbstractContextManager[Any]:
    """Selective checkpointing must not keep a buffer that a collective has yet to fill."""
    modes = private.count_dispatch_modes()
    return private.without_dispatch_modes() if modes else contextlib.nullcontext()
