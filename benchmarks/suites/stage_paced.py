"""A pipeline's idle time, and its throughput with workers out: real arithmetic, simulated speed.

The cases take turns within one job.
"""

import itertools
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import ntp
from benchmarks.harness.common import Figure, estimate, events, note, notes, ratio, settings
from benchmarks.harness.outages import Outage, Outages
from ntp.comm.group import Group
from ntp.recipe.llama import Llama, Shape

# Llama 70B's heads and proportion of channels. A stage has one layer, and the head is 1% of that.
SHAPE = Shape(vocab=16, hidden=128, layers=1, heads=64, kv_heads=8, channels=448)
MICRO_BATCHES = 16  # of one sample each, in a healthy replica
STAGE_S = 0.3  # a stage's passes of one micro-batch
IDLE_PAIRS = 6
LOST_ROUNDS, LOST_STEPS = 2, 4  # the steps are of each case in a round, with the one that changes


def idle(folder: Path) -> Iterator[Figure | str]:
    """Idle is all of a step, from commit to commit, that is not the busiest stage's paced work.

    So it includes that stage's own TP sums, its Python and its update. Its waits are timed too.
    """
    stages, tp, warm_up = 4, 2, 2
    train = _training(stages, 1, warm_up + 2 * IDLE_PAIRS, with_run=lambda step: step % 2 == 1)
    ntp.run(_timing_waits(train), [*settings(folder, 1, tp, stages), *_pace(stages)])
    if len(layouts := events(folder, "layout")) != 1:
        raise RuntimeError(f"the job was not healthy: {layouts[1]['reason']}")
    commits = [step["time"] for step in events(folder, "step")][warm_up - 1 :]
    seconds = [after - before for before, after in itertools.pairwise(commits)]
    work_s, bubble = MICRO_BATCHES * _busiest_s(stages), (stages - 1) / MICRO_BATCHES
    yield f"1 x {stages} x {tp}, {MICRO_BATCHES} micro-batches, {work_s:.2f} s of work in a step"
    (waits,) = notes(folder, "waits")
    for name, first, allowed in (("the plain loop", 0, bubble), ("step.run", 1, bubble / 2)):
        steps, waited = seconds[first::2], waits[warm_up + first :: 2]
        yield Figure(
            f"idle time over work, {name}",
            *estimate([step_s / work_s - 1 for step_s in steps], statistics.fmean),
            at_most=allowed + 0.03,
            plot="idle time over work",
            paced=True,
        )
        parts = [wait_s / (step_s - wait_s) for step_s, wait_s in zip(steps, waited, strict=True)]
        text = f"the last stage's waits for other stages, over the rest of its time, {name}"
        yield Figure(text, *estimate(parts, statistics.fmean), paced=True)


def _timing_waits(train: Callable[[ntp.Job], None]) -> Callable[[ntp.Job], None]:
    """Notes each step's waits in groups that span stages, in the last stage's first worker."""

    def timed(job: ntp.Job) -> None:
        wait, shape, waits = Group.wait, job.config.layout, Counter[int]()

        def timed_wait(group: Group, collective: Any) -> None:
            began = time.monotonic()
            wait(group, collective)
            if len({worker // shape.tp for worker in group.members}) > 1:
                waits[job._runtime.member.progress.step] += time.monotonic() - began

        Group.wait = timed_wait
        train(job)
        if job.worker == shape.workers - shape.tp:
            note(job.run_dir, "waits", [waits[step] for step in range(max(waits))])

    return timed


def lost(folder: Path) -> Iterator[Figure | str]:
    """What a healthy step takes beyond its pace is left out, since it would dilute any loss."""
    replicas, stages, tp, period = 2, 2, 4, 3 * LOST_STEPS + 1
    victims = 1, (stages + 1) * tp + 2  # in replica 0, stage 0, and in replica 1, stage 1
    kills = [
        Outage(worker, start + turn * LOST_STEPS, recall=start + period - 1)
        for start in range(0, LOST_ROUNDS * period, period)
        for turn, worker in enumerate(victims, 1)
    ]
    outages = Outages(folder, kills)
    train = _training(stages, replicas, LOST_ROUNDS * period - 1, outages=outages)
    ntp.run(train, [*settings(folder, replicas, tp, stages), *_pace(stages), *outages.settings()])
    outages.check()
    cases: list[list[float]] = [[], [], []]  # by how many workers are out
    shapes: list[set[str]] = [set(), set(), set()]
    samples = {layout["generation"]: layout["samples"] for layout in events(folder, "layout")}
    for step, seconds in outages.calm_steps():
        out = replicas * stages * tp - sum(map(sum, step["stage_degrees"]))
        cases[out].append(seconds)
        shapes[out].add(f"degrees {step['stage_degrees']}, samples {samples[step['generation']]}")
    for out, (times, seen) in enumerate(zip(cases, shapes, strict=True)):
        mean = f"{len(times)} steps of {statistics.fmean(times):.2f} s"
        yield f"{out} out: {mean}; {'; '.join(sorted(seen))}"

    pace_s = (MICRO_BATCHES - 1) * _busiest_s(stages) + stages * STAGE_S
    extra_s = statistics.fmean(cases[0]) - pace_s
    allowed = (replicas - 1 / tp) / replicas  # one replica goes at its damaged stage's speed
    healthy, one, two = ([seconds - extra_s for seconds in times] for times in cases)
    for name, before, after, target in (
        ("one out, of healthy", healthy, one, None),
        ("one out, of what the slowest stage allows", [s / allowed for s in healthy], one, 0.95),
        ("one out in each replica, of one out", one, two, 0.97),
    ):
        yield Figure(name, *ratio(before, after), at_least=target, plot="throughput", paced=True)
    healthy_s, one_s, two_s = map(statistics.fmean, cases)
    yield (
        f"with the {extra_s:.2f} s that a healthy step takes beyond its {pace_s:.2f} s, the last "
        f"two are {healthy_s / allowed / one_s:.3f} and {one_s / two_s:.3f}"
    )
    if extra_s > 0.15 * pace_s:
        yield "the machine was too busy for those figures to mean much"


def _training(
    stages: int,
    replicas: int,
    count: int,
    with_run: Callable[[int], bool] = lambda step: False,
    outages: Outages | None = None,
) -> Callable[[ntp.Job], None]:
    def train(job: ntp.Job) -> None:
        model = job.parallelize(Llama(replace(SHAPE, layers=stages)))
        optimizer = torch.optim.AdamW(model.parameters())
        data = [{"input_ids": x, "labels": x} for x in torch.randint(SHAPE.vocab, (256, 8))]
        samples = replicas * MICRO_BATCHES
        if outages is not None:
            outages.await_recall(job)
        for step in job.steps(data, optimizer, count=count, global_batch=samples, micro_batch=1):
            if outages is not None:
                outages.recall(step.index)
            with step:
                if with_run(step.index):
                    step.run(lambda batch: model(**batch).loss)
                else:
                    for batch in step.batches:
                        step.backward(model(**batch).loss)

    return train


def _pace(stages: int) -> list[str]:
    return [f"pace.sample_s={stages * STAGE_S}", "checkpoint.every=0"]


def _busiest_s(stages: int) -> float:
    """The last stage's time for a micro-batch. The pace is shared out by multiplied parameters."""
    with torch.device("meta"):
        model = Llama(SHAPE)
    layer = sum(p.numel() for p in model.model.layers.parameters() if p.dim() > 1)
    head = model.lm_head.weight.numel()
    return stages * STAGE_S * (layer + head) / (stages * layer + head)
