"""`job.evaluate`: a pass over a dataset, shared among the replicas."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ntp.comm.group import Group
from ntp.control.protocol.commits import witnesses
from ntp.control.protocol.interfaces import Ballot
from ntp.control.protocol.messages import Evaluated
from ntp.errors import Interrupted, UsageError
from ntp.faults.errors import is_device_error
from ntp.job.data import Samples
from ntp.job.figures import Figures, metrics_of
from ntp.job.generation import Generation
from ntp.job.losses import WeightedSum, with_weight
from ntp.job.pipeline import Pipeline
from ntp.job.runtime import Runtime
from ntp.layout.samples import ReplicaTime, deal
from ntp.layout.schedule import Schedule
from ntp.parallel.layers.items import LossItems
from ntp.parallel.model import ShardedModel
from ntp.state import codec


class _Unknown(float):
    """NaN. A worker that saw no batch cannot tell whether a dict is due, so it reads as one too."""

    def __getitem__(self, name: str) -> float:
        return math.nan

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __getattr__(self, name: str) -> Any:
        return getattr({} if name in ("get", "items", "keys", "values") else math.nan, name)


def evaluate(runtime: Runtime, fn: Callable[[Any], Any], samples: Samples, ema: bool) -> Any:
    member, model = runtime.member, runtime.state.model
    reporters, step = witnesses(member.record.layout), member.progress.step

    def work(generation: Generation) -> Ballot:
        nonlocal step
        step = member.progress.step  # which a restore sets back
        figures = Figures(model.device)
        with runtime.state.averaged(ema), contextlib.ExitStack() as held:
            sums = run(generation, figures, held)
        return runtime.state.prepare(member.due, member.progress, sums, figures=figures.sums)

    def run(
        generation: Generation, figures: Figures, held: contextlib.ExitStack
    ) -> dict[str, Tensor]:
        degrees, host = member.record.layout.degrees, generation.host_group
        # Whole micro-batches are dealt, so that each is the same under any layout.
        sizes = samples.sizes(len(samples.dataset))
        counts = deal(len(sizes), [ReplicaTime(1 / x) if x else None for x in degrees], "keep")
        first = sum(counts[: generation.seat.replica])
        total = WeightedSum(model.context)
        own = range(first, first + counts[generation.seat.replica])
        schedule = Schedule(model.stage, model.spans.stages, len(own))
        pipeline = Pipeline(generation, schedule, model.device)
        held.callback(pipeline.close)
        generation.calls.clear()
        for index, batch in _batches(samples, own, sizes, generation.replica_group, model):
            pipeline.begin_batch(runtime.config.run.seed, member.progress.step, "evaluate", index)
            runtime.injector.reach("evaluate")
            group, shares = generation.tensor_group, generation.shares
            with torch.no_grad(), model.context.bound(group, neighbours=pipeline, shares=shares):
                try:
                    value = pipeline.call(fn, batch)
                    if pipeline.error is not None:
                        raise pipeline.error
                except Exception as error:
                    if runtime.mesh.halted and not is_device_error(error):
                        raise Interrupted from error  # it may have read an abort's garbage
                    raise
                if isinstance(value, Mapping):
                    _add_figures(figures, value, model.context.items, sizes[index])
                elif pipeline.is_last:
                    total.add(*_mean_and_weight(value), sizes[index])
        pipeline.finish()
        return total.for_vote(host.rank, host.size)

    roots = [part.module for part in (model, *model.frozen)]
    modes = {module: module.training for root in roots for module in root.modules()}
    for root in roots:
        root.eval()
    try:
        totals = member.call(work, overlaps=model.spans.stages > 1 or bool(model.split_layers))
    finally:
        for module, training in modes.items():
            module.training = training
    if totals is None or not totals.figures:
        return totals.loss / totals.weight if totals and totals.weight else _Unknown("nan")
    if totals.weight:
        raise UsageError(
            "The function given to job.evaluate returned a dict for only some batches."
        )
    metrics = metrics_of(totals, model.spans.stages)
    if member.worker in reporters | witnesses(member.record.layout):  # a fault may have taken some
        (worker, incarnation), votes = runtime.client.who, member.progress.votes
        runtime.client.send(Evaluated(worker, incarnation, votes, step, ema, (*metrics.items(),)))
    return metrics


def _add_figures(figures: Figures, values: Mapping[str, Any], known: LossItems, size: int) -> None:
    """Each is weighted as it would be if it were returned alone."""
    figures.mark_present()
    for name, value in values.items():
        mean, weight = with_weight(value)
        if weight is None:
            items = known.of(mean)
            weight = size if items is None else items.count
            if items is not None and items.divisor is not None and known.is_loss(mean):
                mean = mean * items.divisor / weight
        figures.add(name, mean, weight)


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
            "model(**batch).loss, a pair (mean, weight), or a dict of either, and not a "
            f"{type(mean).__name__}."
        )
    return mean, weight
