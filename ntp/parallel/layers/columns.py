"""Differentiable collectives on [tokens, a worker's columns of the logits]."""

from typing import Any

import torch
from torch import Tensor

from ntp.layout import ranges
from ntp.parallel.layers.logits import Shard
from ntp.parallel.layers.tokens import Reducer


def all_reduced(partial: Tensor, group: Reducer) -> Tensor:
    """The sum, which all workers must use alike: each then has the whole of its gradient."""
    total: Tensor = _AllReduced.apply(partial, group)
    return total


def widened(x: Tensor, shard: Shard | None) -> Tensor:
    """With all columns."""
    if shard is None:
        return x
    return all_reduced(
        x.new_zeros(len(x), len(shard.local)).index_copy(1, shard.held, x), shard.group
    )


def moved(x: Tensor, source: Shard, target: Shard) -> Tensor:
    """With the columns that this worker has of another head. Only those that differ travel."""
    if source.columns == target.columns:
        return x
    group, tokens = source.group, len(x)
    has, wants = source.columns[group.rank], target.columns[group.rank]

    def runs(wanted: ranges.Ranges) -> list[Tensor]:
        return [x.narrow(1, *run) for run in ranges.locate(has, wanted)]

    def of_others(own: ranges.Ranges, theirs: list[ranges.Ranges]) -> list[ranges.Ranges]:
        return [() if r == group.rank else ranges.intersect(own, y) for r, y in enumerate(theirs)]

    sent, taken = of_others(has, target.columns), of_others(wants, source.columns)
    # The empty pieces keep a worker with nothing to exchange in the backward pass's collective.
    outbox = torch.cat([y.reshape(-1) for y in (x[:, :0], *(y for one in sent for y in runs(one)))])
    sizes = ([tokens * ranges.count(one) for one in each] for each in (taken, sent))
    inbox: Tensor = _AllToAll.apply(outbox, group, *sizes)
    kept, arrived = ranges.intersect(has, wants), [run for one in taken for run in one]
    lengths = [stop - start for start, stop in arrived]
    pieces = zip(inbox.split([tokens * n for n in (*lengths, 0)]), (*lengths, 0), strict=True)
    found = [*runs(kept), *(piece.view(tokens, n) for piece, n in pieces)]
    starts = [*(start for start, _ in (*kept, *arrived)), 0]
    return torch.cat([found[i] for i in sorted(range(len(found)), key=starts.__getitem__)], 1)


class _AllReduced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: Reducer) -> Tensor:
        total = partial.clone(memory_format=torch.contiguous_format)
        group.all_reduce(total.data).wait()
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outbox: Tensor, group: Reducer, taken: list[int], sent: list[int]) -> Any:
        ctx.reverse, inbox = (group, sent, taken), outbox.new_empty(sum(taken))
        group.all_to_all(inbox.data, outbox.detach().contiguous(), taken, sent).wait()
        return inbox

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(gradient, *ctx.reverse), None, None, None
