"""Throughput with a GPU lost, boosted or slow, on paced devices: real arithmetic, simulated speed.

Each job trains healthy first, so that every figure is a ratio within one run.
"""

import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path

import torch

import ntp
from benchmarks.harness.common import Figure, estimate, events, settings
from ntp.recipe.llama import Llama, Shape

# Llama 70B's heads, and its proportions of channels and of the output head.
SHAPE = Shape(vocab=64, hidden=128, layers=2, heads=64, kv_heads=8, channels=448)
SAMPLES, MICRO_BATCH, SAMPLE_S, HEALTHY_STEPS = 64, 40, 0.125, 7
PACE_S = SAMPLES / 2 * SAMPLE_S
Results = Iterator[Figure | str]
# BERT on a V100, from the data of Zeus (You et al., NSDI 2023; Apache-2.0).
V100 = "[[100,.469],[125,.599],[150,.759],[175,.881],[200,.937],[225,.977],[250,1]]"
# What the NTP paper assumes (arXiv:2504.06095), carried on to 1.3 times the power.
PAPER = "[[150,1],[165,1.069],[180,1.122],[195,1.175]]"
KILL = f"faults.inject=[{{kind: kill, worker: 11, step: {HEALTHY_STEPS}}}]"


def lost(folder: Path) -> Results:
    ratios = _ratios(folder, 10, KILL, "power.driver=none")
    yield from _figures("1 of 16 out, no boost", ratios[1:], 0.95 * 15 / 16, folder)


def boosted(folder: Path) -> Results:
    yield from _boosted(folder, "V100 curve, allowed 1.3x", 0.99, V100, 1.3)


def budget(folder: Path) -> Results:
    yield from _boosted(folder, "V100 curve, the default budget", None, V100, 1.0)


def paper(folder: Path) -> Results:
    yield from _boosted(folder, "the paper's curve, allowed 1.3x", None, PAPER, 1.3)


def straggler(folder: Path) -> Results:
    fault = f"faults.inject=[{{kind: throttle, speed: 0.5, worker: 11, step: {HEALTHY_STEPS}}}]"
    ratios = _ratios(folder, 20, fault)
    _, change = events(folder, "layout")
    after = change["step"] - HEALTHY_STEPS
    before = statistics.median(ratios[:after])
    yield f"{change['reason']}, found after {after} steps at {before:.3f}"
    yield from _figures("one worker at half speed", ratios[after + 1 :], 0.95 * 15.5 / 16, folder)


def _boosted(folder: Path, name: str, target: float | None, curve: str, budget: float) -> Results:
    power = [f"pace.curve={curve}", "power.cap_w=150", f"power.budget_ratio={budget}"]
    ratios = _ratios(folder, 28, KILL, *power)
    yield from _figures(f"1 of 16 out, {name}, from the 20th step on", ratios[20:], target, folder)
    commits = [step["time"] for step in events(folder, "step")][HEALTHY_STEPS:]
    limits = [
        f"{event['limit_w'][0]:.1f} W at step {sum(at < event['time'] for at in commits)}"
        for event in events(folder, "power")[:-1]
    ]
    yield f"limits: {', '.join(limits)}; samples {events(folder, 'layout')[-1]['samples']}"


def _ratios(folder: Path, steps: int, *overrides: str) -> list[float]:
    """Each step's throughput from the fault on, against the median of the healthy steps'.

    What a healthy step takes beyond its pace is left out of both, since it would dilute any loss.
    """

    def train(job: ntp.Job) -> None:
        model = job.parallelize(Llama(SHAPE))
        optimizer = torch.optim.AdamW(model.parameters())
        data = [{"input_ids": x, "labels": x} for x in torch.randint(SHAPE.vocab, (256, 8))]
        sizes = {"global_batch": SAMPLES, "micro_batch": MICRO_BATCH}
        for step in job.steps(data, optimizer, count=HEALTHY_STEPS + steps, **sizes):
            with step:
                for batch in step.batches:
                    step.backward(model(**batch).loss)

    common = [f"pace.sample_s={SAMPLE_S}", "recovery.rejoin_after_s=null", "checkpoint.every=0"]
    ntp.run(train, [*settings(folder, 2, 8), *common, *overrides])
    assert len(events(folder, "fault")) == 1
    after = _intervals(folder)[HEALTHY_STEPS - 1 :]
    return [PACE_S / (seconds - _overhead_s(folder)) for seconds in after]


def _intervals(folder: Path) -> list[float]:
    return [b["time"] - a["time"] for a, b in itertools.pairwise(events(folder, "step"))]


def _overhead_s(folder: Path) -> float:
    return statistics.median(_intervals(folder)[: HEALTHY_STEPS - 1]) - PACE_S


def _figures(name: str, ratios: list[float], target: float | None, folder: Path) -> Results:
    yield Figure(name, *estimate(ratios), at_least=target, plot="of healthy throughput", paced=True)
    extra_s = _overhead_s(folder)
    if extra_s > 0.15 * PACE_S:
        yield "the machine was too busy for that figure to mean much"
    whole = (PACE_S + extra_s) / (PACE_S / statistics.median(ratios) + extra_s)
    yield f"with the {extra_s:.2f} s that a healthy step takes beyond its {PACE_S:g} s: {whole:.3f}"
