"""Measures what a stage's passes save for backward, so the controller knows it before a shrink.

A saved tensor counts as part of a block's units if it is saved inside the block, and is not shaped
as the block's input. Any other is whole in every worker, unless sequence parallelism splits it by
tokens. What is recomputed or only passes through is not seen.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ntp import private
from ntp.job.passes import PassObserver
from ntp.layout.memory import Activations
from ntp.layout.schedule import held_passes
from ntp.parallel.layers.absent import Absent
from ntp.parallel.layers.split import Split
from ntp.parallel.model import ShardedModel

_BY_TOKENS = -1  # in place of a region


class ActivationWatch:
    """Has a step measured if its largest micro-batch, or the count that it holds, is a record."""

    def __init__(self, model: ShardedModel, report: Callable[[int, Activations], None]) -> None:
        self._model, self._report = model, report
        self._records: dict[int, tuple[int, int]] = {}  # by stage

    def measuring(self, batches: Sequence[Any]) -> "Measurement | None":
        stage, stages = self._model.stage, self._model.spans.stages
        size, count = max(map(_elements, batches), default=0), min(len(batches), stages)
        known = self._records.get(stage, (0, 0))
        if size <= known[0] and count <= known[1]:
            return None

        def done(found: Activations) -> None:
            self._records[stage] = max(size, known[0]), max(count, known[1])
            self._report(stage, found)

        return Measurement(self._model, len(batches), done)


class Measurement(PassObserver):
    """Of one try at a step."""

    def __init__(
        self, model: ShardedModel, count: int, done: Callable[[Activations], None]
    ) -> None:
        self._model, self._count, self._done = model, count, done
        self._state = {entry.tensor.untyped_storage().data_ptr() for entry in model.entries}
        self._seen: set[int] = set()
        self._bytes: Counter[int | None] = Counter()  # of the present micro-batch, by region
        self._largest: Counter[int | None] = Counter()
        self._split = self._complete = False

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with torch.autograd.graph.saved_tensors_hooks(self._note, lambda tensor: tensor):
            yield
        if self._complete:
            self._done(self._result())

    def at_micro_batch(self, index: int, split: bool) -> None:
        self._largest |= self._bytes
        self._bytes, self._seen, self._split = Counter(), set(), split
        self._complete = index == self._count

    def _note(self, tensor: Tensor) -> Tensor:
        context = self._model.context
        if not (isinstance(tensor, Absent) or tensor.is_sparse or context.products.in_backward):
            stored = tensor.stored if isinstance(tensor, Split) else tensor
            storage = stored.untyped_storage()
            if (address := storage.data_ptr()) not in self._seen and address not in self._state:
                self._seen.add(address)
                region, shape = context.inside or (None, None)
                tokens = context.splitting.layer if region is None else None
                if isinstance(tensor, Split):
                    tokens = None if stored.shape == tensor.shape else tensor.tokens
                if tokens is not None:  # this worker's are a sample of them
                    self._bytes[_BY_TOKENS] += storage.nbytes() * tokens.count // max(tokens.own, 1)
                else:
                    self._bytes[None if tensor.shape == shape else region] += storage.nbytes()
        return tensor.detach()  # or an output would keep itself alive

    def _result(self) -> Activations:
        model, geometry = self._model, self._model.geometry
        held = held_passes(0 if self._split else model.stage, model.spans.stages, self._count)
        whole, per_item = self._largest.pop(None, 0), [0.0] * len(geometry.spaces)
        by_tokens = self._largest.pop(_BY_TOKENS, 0)
        sharded = (entry for entry in model.parameters if entry.placement.segments)
        spaces = {r: e.placement.spaces[0] for e in reversed(list(sharded)) for r in e.regions}
        items = geometry.item_counts(model.share)
        for region, size in self._largest.items():
            if region in spaces and items[space := spaces[region]]:
                per_item[space] += held * size / items[space]
            else:
                whole += size
        return Activations(held * whole, tuple(per_item), held * by_tokens)


def _elements(batch: Any) -> int:
    return sum(x.numel() for x in private.tree_leaves(batch) if isinstance(x, Tensor))
