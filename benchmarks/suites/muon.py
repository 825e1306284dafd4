"""How evenly a group shares Muon's update, on paced devices.

Muon runs for real on small matrices, and then sleeps until each has taken the time that its shape
gives it. The shapes have Llama 70B's proportions, in one stage of four. Every other step is not
paced, which shows what the workers' own Python takes on the cores that they share.
"""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import ntp
from benchmarks.harness.common import Figure, estimate, note, notes, settings
from ntp.job import state
from ntp.recipe.llama import Llama, Shape

SHAPE = Shape(vocab=128, hidden=128, layers=20, heads=64, kv_heads=8, channels=448)
ALONE_S, STEPS = 24.0, 3  # for one process to update all matrices


def flops(shape: torch.Size) -> float:
    """Of a Newton-Schulz iteration."""
    short, long = sorted(shape)
    return 4 * short**2 * long + 2 * short**3


def matrices(model: Llama) -> list[torch.nn.Parameter]:
    return [p for p in model.model.layers.parameters() if p.ndim == 2]


def measure(folder: Path) -> Iterator[Figure | str]:
    total = sum(flops(p.shape) for p in matrices(Llama(SHAPE)))

    def train(job: ntp.Job) -> None:
        def paced(optimizer: torch.optim.Muon) -> None:
            began, real = time.monotonic(), job._runtime.member.stepping and one.index % 2
            step(optimizer)
            work = sum(flops(p.shape) for group in optimizer.param_groups for p in group["params"])
            time.sleep(max(0, real * ALONE_S * work / total - (time.monotonic() - began)))

        def timed(*arguments: object) -> None:
            began = time.monotonic()
            prepare(*arguments)
            note(job.run_dir, "updates", {"step": one.index, "s": time.monotonic() - began})

        model = job.parallelize(Llama(SHAPE))
        optimizer = torch.optim.Muon(matrices(model))
        step, torch.optim.Muon.step = torch.optim.Muon.step, paced
        prepare, state.prepare_whole_tensors = state.prepare_whole_tensors, timed
        data = [{"input_ids": x, "labels": x} for x in torch.randint(SHAPE.vocab, (8, 2))]
        for one in job.steps(data, optimizer, count=2 * STEPS + 1, global_batch=1, micro_batch=1):
            with one:
                one.run(lambda batch: model(**batch).loss)

    for degree in (8, 7):
        quiet = ["snapshot.every=0", "checkpoint.every=0"]
        ntp.run(train, [*settings(folder / str(degree), 1, degree), *quiet])
        found = notes(folder / str(degree), "updates")
        # The last worker to arrive waits for nobody's backward pass.
        times = [min(x["s"] for x in found if x["step"] == i) for i in range(2 * STEPS + 1)]
        ratios = [seconds * degree / ALONE_S for seconds in times[1::2]]
        name = f"the update at degree {degree}, over one process's divided by the degree"
        yield Figure(name, *estimate(ratios, statistics.fmean), at_most=1.25, paced=True)
        yield Figure("the same with no pace", statistics.fmean(times[2::2]) * degree / ALONE_S)
