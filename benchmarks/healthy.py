"""A healthy step against the static loop. The same processes take one step of each, in turn."""

import copy
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

import ntp
from benchmarks.common import SHAPE, median_interval, note, notes, random_tokens, settings, verdict
from benchmarks.static import StaticLoop
from ntp.recipe.llama import Llama

STEPS, WARM_UP = 33, 3


def train(job: ntp.Job) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    layout, whole = job.config.layout, Llama(SHAPE)
    meeting = job.run_dir / "meeting"
    static = StaticLoop(copy.deepcopy(whole), job.worker, layout.replicas, layout.tp, meeting)
    model = job.parallelize(whole)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def clock() -> float:
        dist.barrier()
        return time.perf_counter()

    began = clock()
    options = {"count": STEPS, "global_batch": 8, "micro_batch": 4, "clip": 1.0}
    for step in job.steps(random_tokens(), optimizer, **options):
        with step:
            for batch in step.batches:
                step.backward(model(**batch).loss)
        between = clock()
        norm = static.step(step.batches, clip=1.0)
        ended = clock()
        if abs(norm / step.grad_norm - 1) > 1e-3:
            raise RuntimeError(f"the loops differ: gradient norms {step.grad_norm} and {norm}")
        if job.is_leader and step.index >= WARM_UP:
            note(job.run_dir, "times", [between - began, ended - between])
        began = time.perf_counter()


def measure(folder: Path) -> Iterator[str]:
    for tp in (2, 8):
        run_dir = folder / str(tp)
        ntp.run(train, settings(run_dir, 2, tp))
        times = notes(run_dir, "times")
        ratios = [ours / floor for ours, floor in times]
        floor = statistics.median(floor for _, floor in times)
        yield (
            f"2 x {tp}, step against the static loop's {floor:.2f} s: {median_interval(ratios)}; "
            f"{verdict(statistics.median(ratios), 1.10)}"
        )
