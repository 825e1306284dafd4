"""Lends the model the moving average of its weights, for an evaluation or a gather."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from ntp.state.live.optimizer import ShardedOptimizer
from ntp.state.transfer.refresh import Refresh


@contextlib.contextmanager
def averaged(optimizer: ShardedOptimizer, new_refresh: Callable[[], Refresh]) -> Iterator[None]:
    """The weights are set aside, and are back with no peer, before any fault is reported.

    Groups that keep no state of a block get its average from a keeper.
    """
    averages = optimizer.states.averages
    entries = [entry for entry in optimizer.model.parameters if entry.tensor in averages]
    aside = [(entry.tensor, entry.tensor.data) for entry in entries]
    try:
        for parameter, weights in aside:
            average, parameter.data = averages[parameter], torch.empty_like(weights)
            if average.shape == weights.shape:
                parameter.data.copy_(average)
        refresh = new_refresh()
        refresh.begin(frozenset(entries))
        refresh.finish()
        yield
    finally:
        for parameter, weights in aside:
            parameter.data = weights
