"""The language-model loss, on whole logits or on each worker's rows of the vocabulary."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ntp.parallel.layers.tokens import Reducer

# (logits [tokens..., rows], targets [tokens], ignore_index, label_smoothing) -> the summed loss
SummedLoss = Callable[[Tensor, Tensor, int, float], Tensor]


def causal_lm_loss(
    logits: Tensor, labels: Tensor, vocab_size: int | None = None, **options: Any
) -> Tensor:
    """The mean cross-entropy of each position's logits against the next position's label.

    `job.parallelize` swaps it for one that needs no whole logits, in a model that keeps it as
    `self.loss_function`. The options are `label_smoothing`, and transformers' `ignore_index`,
    `shift_labels` and `num_items_in_batch`. With no labelled token the loss is 0.
    """
    return mean_loss(_whole, logits, labels, options)


def targets_of(labels: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Each position's target, flattened, and how many are labelled."""
    ignored, targets = options.get("ignore_index", -100), options.get("shift_labels")
    if targets is None:
        targets = F.pad(labels, (0, 1), value=ignored)[..., 1:]
    return targets.reshape(-1), (targets != ignored).sum()


def mean_loss(
    summed: SummedLoss, logits: Tensor, labels: Tensor, options: dict[str, Any]
) -> Tensor:
    targets, labelled = targets_of(labels, options)
    ignored, smoothing = options.get("ignore_index", -100), options.get("label_smoothing", 0.0)
    total = summed(logits, targets, ignored, smoothing)
    items = options.get("num_items_in_batch")
    mean: Tensor = total / (labelled.clamp(min=1) if items is None else items)
    return mean


def wide(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _whole(logits: Tensor, targets: Tensor, ignored: int, smoothing: float) -> Tensor:
    return F.cross_entropy(
        wide(logits.flatten(0, -2)),
        targets,
        ignore_index=ignored,
        reduction="sum",
        label_smoothing=smoothing,
    )


def sharded(group: Reducer, local: Tensor) -> SummedLoss:
    """`local` maps each token id to its column in this worker's logits, or to -1."""

    def summed(logits: Tensor, targets: Tensor, ignored: int, smoothing: float) -> Tensor:
        labelled = targets != ignored
        # An id outside the vocabulary fails here, as it would in the whole loss.
        columns = local.index_select(0, targets.masked_fill(~labelled, 0))
        flat = logits.flatten(0, -2)
        total: Tensor = _Sharded.apply(flat, columns, labelled, smoothing, len(local), group)
        return total

    return summed


class _Sharded(torch.autograd.Function):
    """One all-reduce of [degree + 1, tokens]: each worker's log-sum-exp, and target logits."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        columns: Tensor,
        labelled: Tensor,
        smoothing: float,
        vocabulary: int,
        group: Reducer,
    ) -> Tensor:
        values = wide(logits)
        here, columns = columns >= 0, columns.clamp(min=0)[:, None]
        table = values.new_zeros(group.size + 1, len(values))
        table[group.rank] = values.logsumexp(dim=-1)
        if values.shape[-1]:
            table[-1] = values.gather(-1, columns)[:, 0].masked_fill(~here, 0) * (1 - smoothing)
        if smoothing:
            table[-1] += values.sum(dim=-1) * (smoothing / vocabulary)
        group.all_reduce(table).wait()
        normalizer = table[:-1].logsumexp(dim=0)
        ctx.save_for_backward(logits, normalizer, columns, here, labelled)
        ctx.smoothing, ctx.vocabulary = smoothing, vocabulary
        return (normalizer - table[-1]).masked_fill(~labelled, 0).sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        logits, normalizer, columns, here, labelled = ctx.saved_tensors
        result = (logits - normalizer[:, None]).exp_()
        if result.shape[-1]:
            result.scatter_add_(-1, columns, here[:, None].to(result.dtype) * (ctx.smoothing - 1))
        if ctx.smoothing:
            result.sub_(ctx.smoothing / ctx.vocabulary)
        result.mul_((labelled * gradient)[:, None])
        return result.to(logits.dtype), None, None, None, None, None
