"""Log-probabilities, a z-loss and a KL divergence for each token, with no whole logits.

    a chunk of tokens -> this worker's logits -> a few numbers a token, such as their log-sum-exp
    one all-reduce gives every worker all workers' numbers, and plain autograd does the rest

A token's gradient is not known in the forward pass, as it is for the model's own loss. So the
backward pass computes each chunk's logits again. All workers of a group make the same calls.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ntp.errors import UsageError
from ntp.parallel.layers.chunks import by_chunks
from ntp.parallel.layers.columns import all_reduced, moved, widened
from ntp.parallel.layers.logits import Logits, logits_of
from ntp.parallel.layers.loss import wide
from ntp.parallel.stages.placeholder import Placeholder

_IGNORED = -100


@torch.compiler.disable
def token_log_probs(output: Any, labels: Tensor) -> Any:
    """The log-probability of each next label: [batch, seq - 1], and 0 where that is -100.

    `output` is what a causal language model returned, and `labels` are not shifted.
    """
    if isinstance(output, Placeholder):
        return output
    logits = _checked(output, labels)
    targets = F.pad(labels[..., 1:], (0, 1), value=_IGNORED).reshape(-1)
    columns = targets.masked_fill(targets == _IGNORED, 0)
    # An id outside the vocabulary fails here, as it would with whole logits.
    columns = columns if logits.shard is None else logits.shard.local.index_select(0, columns)

    def numbers(tokens: slice, x: Tensor) -> list[Tensor]:
        x, own = wide(x), columns[tokens]
        if logits.shard is None:
            return [x.logsumexp(-1), x.gather(-1, own[:, None])[:, 0]]
        picked = x.gather(-1, own.clamp(min=0)[:, None])[:, 0] if x.shape[-1] else x.sum(-1)
        return [x.logsumexp(-1), picked.masked_fill(own < 0, 0)]

    normalizers, picked = _of_all_workers(numbers, [logits])
    return _by_label(picked.sum(0) - normalizers.logsumexp(0), labels)


@torch.compiler.disable
def token_z_loss(output: Any, labels: Tensor) -> Any:
    """The squared log-sum-exp of each position's logits, shaped and masked as `token_log_probs`."""
    if isinstance(output, Placeholder):
        return output
    logits = _checked(output, labels)
    (normalizers,) = _of_all_workers(lambda _, x: [wide(x).logsumexp(-1)], [logits])
    return _by_label(normalizers.logsumexp(0).square(), labels)


@torch.compiler.disable
def token_kl(output: Any, target: Any, labels: Tensor, *, temperature: float = 1.0) -> Any:
    """KL(target || output) at each position, shaped and masked as `token_log_probs`.

    Both are outputs of models with one vocabulary, and both may have a gradient.
    """
    if not 0 < temperature < math.inf:
        raise UsageError(f"token_kl takes a temperature above 0, not {temperature}.")
    if isinstance(output, Placeholder) or isinstance(target, Placeholder):
        return output if isinstance(output, Placeholder) else target
    ours, theirs = _checked(output, labels), _checked(target, labels)
    if ours.vocabulary != theirs.vocabulary:
        raise UsageError(
            f"token_kl needs one vocabulary, and these models have {ours.vocabulary} and "
            f"{theirs.vocabulary} rows. If they differ only by padding, call "
            "resize_token_embeddings on one before job.parallelize."
        )

    def numbers(_: slice, q: Tensor, p: Tensor) -> list[Tensor]:
        if ours.shard is not None and theirs.shard is not None:
            p = moved(p, theirs.shard, ours.shard)
        else:
            q, p = widened(q, ours.shard), widened(p, theirs.shard)
        q, p = (wide(x) if temperature == 1 else wide(x) / temperature for x in (q, p))
        gaps = (p - q).masked_fill_(p.isneginf(), 0)
        return [q.logsumexp(-1), p.logsumexp(-1), (p.softmax(-1) * gaps).sum(-1)]

    of_q, of_p, gaps = _of_all_workers(numbers, [ours, theirs])
    kl = (of_p.softmax(0) * gaps).sum(0) - of_p.logsumexp(0) + of_q.logsumexp(0)
    return _by_label(kl, labels)


def _checked(output: Any, labels: Tensor) -> Logits:
    logits = logits_of(output)
    if not isinstance(labels, Tensor):
        raise UsageError(f"The labels must be a tensor, not a {type(labels).__name__}.")
    if not (
        labels.dtype == torch.int64 and labels.dim() and labels.shape == logits.values.shape[:-1]
    ):
        raise UsageError(
            "The labels must be int64, not shifted, and one for each of the logits' positions, "
            f"which are {list(logits.values.shape[:-1])}. These are {labels.dtype}, and "
            f"{list(labels.shape)}."
        )
    return logits


def _of_all_workers(numbers: Callable[..., list[Tensor]], logits: Sequence[Logits]) -> Tensor:
    """[numbers, workers, tokens]. Of whole logits, each worker has computed the same."""
    shards = [x.shard for x in logits if x.shard is not None]

    def stacked(tokens: slice, *values: Tensor) -> Tensor:
        return torch.stack(numbers(tokens, *values))

    values = [x.values for x in logits]
    own = by_chunks(stacked, values, shards[0].products if shards else None)[:, None]
    if len(shards) < len(logits):
        return own
    group = shards[0].group
    return all_reduced(F.pad(own, (0, 0, group.rank, group.size - 1 - group.rank)), group)


def _by_label(values: Tensor, labels: Tensor) -> Tensor:
    return values.view(labels.shape)[..., :-1].masked_fill(labels[..., 1:] == _IGNORED, 0)
