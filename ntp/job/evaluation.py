"""`job.evaluate`: a pass over a dataset, shared among the replicas."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ntp.comm.group import Group
from ntp.control.protocol.interfaces import Ballot
from ntp.errors import Interrupted, UsageError
from ntp.faults.errors import is_device_error
from ntp.job.data import Samples
from ntp.job.generation import Generation
from ntp.job.losses import WeightedSum, with_weight
from ntp.job.pipeline import Pipeline
from ntp.job.runtime import Runtime
from ntp.layout.samples import ReplicaTime, deal
from ntp.layout.schedule import Schedule
from ntp.parallel.model import ShardedModel
from ntp.state import codec


def evaluate(runtime: Runtime, fn: Callable[[Any], Any], samples: Samples, ema: bool) -> float:
    member, model = runtime.member, runtime.state.model

    def work(generation: Generation) -> Ballot:
        with runtime.state.averaged(ema):
            sums = run(generation)
        return runtime.state.prepare(member.due, member.progress, sums)

    def run(generation: Generation) -> dict[str, Tensor]:
        degrees, host = member.record.layout.degrees, generation.host_group
        # Whole micro-batches are dealt, so that each is the same under any layout.
        sizes = samples.sizes(len(samples.dataset))
        counts = deal(len(sizes), [ReplicaTime(1 / x) if x else None for x in degrees], "keep")
        first = sum(counts[: generation.seat.replica])
        total = WeightedSum(model.context)
        own = range(first, first + counts[generation.seat.replica])
        schedule = Schedule(model.stage, model.spans.stages, len(own))
        pipeline = Pipeline(generation, schedule, model.device)
        generation.calls.clear()
        for index, batch in _batches(samples, own, sizes, generation.replica_group, model):
            pipeline.begin_batch(runtime.config.run.seed, member.progress.step, "evaluate", index)
            runtime.injector.reach("evaluate")
            with torch.no_grad(), model.context.bound(generation.tensor_group, neighbours=pipeline):
                try:
                    value = pipeline.call(fn, batch)
                    if pipeline.error is not None:
                        raise pipeline.error
                except Exception as error:
                    if runtime.mesh.halted and not is_device_error(error):
                        raise Interrupted from error  # it may have read an abort's garbage
                    raise
                if pipeline.is_last:
                    total.add(*_mean_and_weight(value), sizes[index])
        pipeline.finish()
        return total.for_vote(host.rank, host.size)

    modes = {module: module.training for module in model.module.modules()}
    model.module.eval()
    try:
        totals = member.call(work)
    finally:
        for module, training in modes.items():
            module.training = training
    return totals.loss / totals.weight if totals and totals.weight else math.nan


def _batches(
    samples: Samples, own: range, sizes: list[int], replica: Group, model: ShardedModel
) -> Iterator[tuple[int, Any]]:
    """The stages meet to share them, which empties the pipeline. So they come several at a time."""
    at_once = 1 + 8 * (model.spans.stages - 1)
    for indices in (own[at : at + at_once] for at in range(0, len(own), at_once)):
        start, count = indices[0] * samples.micro_batch, sum(sizes[index] for index in indices)
        data = samples.load(start, count) if replica.rank == 0 else b""
        data = replica.share_bytes(data, replica.members[0])
        yield from zip(indices, codec.decode(data, model.device, True), strict=True)


def _mean_and_weight(value: Any) -> tuple[Tensor, Any]:
    mean, weight = with_weight(value)
    if isinstance(mean, int | float):
        mean = torch.tensor(mean, dtype=torch.float64)
    if not (isinstance(mean, Tensor) and mean.numel() == 1):
        raise UsageError(
            "The function given to job.evaluate must return a mean over its batch, such as "
            f"model(**batch).loss, or a pair (mean, weight), and not a {type(mean).__name__}."
        )
    return mean, weight
