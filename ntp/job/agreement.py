"""What the workers must agree on, checked by sums that the vote carries at no further cost."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

from ntp.control.protocol.messages import Totals
from ntp.errors import UsageError

_LOSS_TOLERANCE = 1e-6
_LOSSES_DIFFER = (
    "The workers of one replica computed different losses, so the loop reads a shard as if it were "
    "the whole: a sharded parameter, attention weights, or what a hook sees inside a block. Use a "
    "parameter only through its module, and the optimizer's weight_decay for a penalty."
)


def digest_sums(digest: int, unsure: bool) -> dict[str, float]:
    """The numbers are all equal if, and only if, their variance is 0. The sums are exact."""
    digest %= 2**16
    return {"voters": 1, "digests": digest, "squared_digests": digest**2, "unsure": unsure}


def with_batch(totals: Totals, samples: int) -> Totals:
    samples %= 2**16
    return replace(totals, batches=samples, squared_batches=samples**2)


def check_batches(totals: Totals, workers: int) -> None:
    if workers * round(totals.squared_batches) != round(totals.batches) ** 2:
        raise UsageError(
            "global_batch gave the workers different sizes for one step. It must be a function of "
            "the step's index, and not of the worker, a clock or a random draw."
        )


def check_measurers(totals: Totals, workers: int) -> None:
    if round(totals.measurers) not in (0, workers):
        raise UsageError(
            "Only some workers called step.log_grad_norms, and each has a part of the gradient. "
            "Call it in all, right under `with step:`, and choose the steps by step.index."
        )


def check_objects(totals: Totals, names: Collection[str]) -> None:
    which = f"state[{next(iter(names))!r}]" if len(names) == 1 else f"One of state={sorted(names)}"
    if round(totals.voters) * round(totals.squared_digests) != round(totals.digests) ** 2:
        raise UsageError(
            f"{which} differs between workers, and only one copy is saved or sent to a joiner. "
            "Update it alike in all, from step.loss for example, and not from a shard, a "
            "replica's own batches or a clock. For an average of the weights, pass ema= to "
            "job.steps."
        )
    if names and totals.voters and totals.unsure == totals.voters:
        raise UsageError(f"{which} may be half updated, as every worker was between two steps.")


def check_losses(totals: Totals, first: bool, audited: bool, warn: Callable[[str], None]) -> None:
    """After a job's `first` step, a difference may be the hardware's, which is for the audit."""
    if abs(totals.drift) > _LOSS_TOLERANCE * abs(totals.loss):
        if first:
            raise UsageError(_LOSSES_DIFFER)
        if audited:
            warn(_LOSSES_DIFFER)
    if not math.isclose(totals.divisors, totals.odd_divisors * totals.weight, rel_tol=1e-6):
        raise UsageError(
            "num_items_in_batch is not the number of labelled tokens in step.batches, "
            "(labels[:, 1:] != -100).sum(). Leave it out: step.backward already weights each "
            "micro-batch by its tokens, over the whole global batch."
        )
