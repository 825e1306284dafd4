"""Time lost to a kill on stages: one in each phase of a step, in the first, middle and last stage.

It is the time from the commit before the kill to the first commit without the victim, less a
healthy step for each step that was made. Healthy steps are timed between the kills.
"""

import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path

import torch

import ntp
from benchmarks.harness.common import Figure, estimate, events, settings
from benchmarks.harness.outages import Outage, Outages
from ntp.recipe.llama import Llama, Shape

# Llama 3 8B's proportions of heads and channels, in counts that three workers can share.
SHAPE = Shape(vocab=1536, hidden=384, layers=6, heads=24, kv_heads=6, channels=1344)
REPLICAS, STAGES, TP = 2, 3, 3
SEQ_LEN, SAMPLES = 32, 8
PHASES = ("forward", "handover", "backward", "sync", "commit", "vote", "optimizer")
PERIOD = 5  # steps from one kill to the next


def measure(folder: Path) -> Iterator[Figure | str]:
    kills = []
    for index, (phase, stage) in enumerate(itertools.product(PHASES, range(STAGES))):
        group, column = index % REPLICAS * STAGES + stage, (index // STAGES + stage) % TP
        step = 3 + index * PERIOD
        kills.append(Outage(group * TP + column, step, step + 2, phase))
    outages = Outages(folder, kills)

    def train(job: ntp.Job) -> None:
        with torch.device("meta"):
            model = Llama(SHAPE)
        job.parallelize(model, init=Llama.init_weights)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        data = [{"input_ids": x, "labels": x} for x in torch.randint(SHAPE.vocab, (256, SEQ_LEN))]
        count = kills[-1].step + PERIOD
        outages.await_recall(job)
        for step in job.steps(data, optimizer, count=count, global_batch=SAMPLES, micro_batch=1):
            outages.recall(step.index)
            with step:
                for batch in step.batches:
                    step.backward(model(**batch).loss)

    ntp.run(train, [*settings(folder, REPLICAS, TP, STAGES), *outages.settings()])
    outages.check()
    healthy = [seconds for step, seconds in outages.calm_steps() if min(step["degrees"]) == TP]
    healthy_s = statistics.median(healthy)
    lost = {kill: _lost_steps(folder, kill, healthy_s) for kill in kills}
    yield (
        f"{REPLICAS} x {STAGES} x {TP}: all {len(kills)} kills fired; a healthy step is "
        f"{healthy_s:.2f} s, the median of {len(healthy)}"
    )
    mean = estimate(list(lost.values()), statistics.fmean)
    yield Figure("steps lost to a kill, mean", *mean, at_most=1, plot="steps")
    yield Figure("steps lost to a kill, worst", max(lost.values()), plot="steps")
    for phase in PHASES:
        by_stage = ", ".join(f"{steps:.2f}" for kill, steps in lost.items() if kill.phase == phase)
        yield f"in {phase}, by stage: {by_stage}"


def _lost_steps(folder: Path, kill: Outage, healthy_s: float) -> float:
    steps = {step["step"]: step for step in events(folder, "step")}
    before = steps[kill.step - 1]
    if min(before["degrees"]) < TP:
        raise RuntimeError(f"the job had not regained its shape before {kill}")
    tries = (steps[index] for index in range(kill.step, kill.recall))
    if (after := next((step for step in tries if min(step["degrees"]) < TP), None)) is None:
        raise RuntimeError(f"no step ran without the victim of {kill}")
    return (after["time"] - before["time"]) / healthy_s - (after["step"] - before["step"])
