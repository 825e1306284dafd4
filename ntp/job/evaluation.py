"""`job.evaluate`: a pass over a dataset, shared among the replicas."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ntp.control.protocol.interfaces import Ballot
from ntp.errors import Interrupted, UsageError
from ntp.faults.errors import is_device_error
from ntp.job.data import Samples
from ntp.job.generation import Generation
from ntp.job.passes import WeightedSum, begin_batch
from ntp.job.runtime import Runtime
from ntp.layout.samples import deal
from ntp.state import codec


def evaluate(runtime: Runtime, fn: Callable[[Any], Any], samples: Samples) -> float:
    member, model = runtime.member, runtime.state.model

    def work(generation: Generation) -> Ballot:
        degrees, host = member.record.layout.degrees, generation.host_group
        # Whole micro-batches are dealt, so that each is the same under any layout.
        sizes = samples.sizes(len(samples.dataset))
        counts = deal(len(sizes), [1 / degree if degree else None for degree in degrees], "keep")
        first = sum(counts[: generation.seat.replica])
        total = WeightedSum(model.context)
        for index in range(first, first + counts[generation.seat.replica]):
            start, size = index * samples.micro_batch, sizes[index]
            data = samples.load(start, size) if host.rank == 0 else b""
            (batch,) = codec.decode(host.share_bytes(data, host.members[0]), model.device, True)
            begin_batch(
                model.device, runtime.config.run.seed, member.progress.step, "evaluate", index
            )
            runtime.injector.reach("evaluate")
            with torch.no_grad(), model.context.bound(generation.tensor_group):
                try:
                    value = fn(batch)
                except Exception as error:
                    if runtime.mesh.halted and not is_device_error(error):
                        raise Interrupted from error  # it may have read an abort's garbage
                    raise
                total.add(*_mean_and_weight(value), size)
        sums = total.for_vote(host.rank, host.size)
        return runtime.state.prepare(member.due, member.progress, sums)

    modes = {module: module.training for module in model.module.modules()}
    model.module.eval()
    try:
        totals = member.call(work)
    finally:
        for module, training in modes.items():
            module.training = training
    return totals.loss / totals.weight if totals and totals.weight else math.nan


def _mean_and_weight(value: Any) -> tuple[Tensor, Any]:
    mean, weight = value if isinstance(value, tuple) and len(value) == 2 else (value, None)
    if isinstance(mean, int | float):
        mean = torch.tensor(mean, dtype=torch.float64)
    if not (isinstance(mean, Tensor) and mean.numel() == 1):
        raise UsageError(
            "The function given to job.evaluate must return a mean over its batch, such as "
            f"model(**batch).loss, or a pair (mean, weight), and not a {type(mean).__name__}."
        )
    return mean, weight
