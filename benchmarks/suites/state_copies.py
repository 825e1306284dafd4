"""Optimizer state in two copies: memory, traffic, a healthy step, and kills."""

import functools
import gc
import itertools
import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

import ntp
from benchmarks.baselines.fsdp import FsdpLoop
from benchmarks.baselines.static import ZeroLoop
from benchmarks.harness import sandbox
from benchmarks.harness.common import Figure, events, note, notes, settings
from benchmarks.harness.outages import Outage, Outages
from benchmarks.harness.race import race
from benchmarks.harness.workload import BASE, LARGE, Workload
from benchmarks.suites.healthy import own_cost
from ntp.config.settings import STEP_PHASES
from ntp.recipe.llama import Llama, Shape

TWO = "layout.state_copies=2"
ZERO, FSDP = "ZeroRedundancyOptimizer", "FSDP2"
# As one of four stages of Llama 70B is in proportions, at 1/64 of its width.
STAGE = Shape(vocab=1024, hidden=128, layers=20, heads=64, kv_heads=8, channels=448)


def sizes(folder: Path) -> Iterator[Figure | str]:
    """In bf16 with AdamW, at degree 1: so all traffic is between replicas."""
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in Llama(STAGE).parameters())
    sent = {}
    for replicas, overrides in ((4, [TWO]), (8, [TWO]), (8, [])):
        own = folder / f"{replicas}-{len(overrides)}"
        quiet = ["snapshot.every=0", "checkpoint.every=0", "stragglers.steps=0", *overrides]
        main = functools.partial(ntp.run, _weighed, [*settings(own / "run", replicas, 1), *quiet])
        with sandbox.running(main, own) as job:
            sandbox.until(job, lambda own=own: events(own / "run", "end"), "its end", 0.5)
        facts = notes(own / "run", "facts")
        name = f"{replicas} replicas, {'two copies' if overrides else 'all copies'}"
        target = 1.1 * (6 + 24 / replicas) if overrides else None
        fullest = max(fact["live"] for fact in facts) / count
        yield Figure(f"bytes a parameter in the fullest worker, {name}", fullest, at_most=target)
        sent[replicas, bool(overrides)] = statistics.fmean(fact["sent"] for fact in facts)
        yield f"{name}: each sends {sent[replicas, bool(overrides)] / replicas / count:.2f} of them"
    yield Figure(
        "bytes between 8 replicas, over all copies'", sent[8, True] / sent[8, False], at_most=1
    )


def _weighed(job: ntp.Job) -> None:
    """Notes all of the process's live tensors after a step, and the traffic of a step."""
    model = job.parallelize(Llama(STAGE).bfloat16())
    optimizer, marks = torch.optim.AdamW(model.parameters()), []
    data = [{"input_ids": x, "labels": x} for x in torch.randint(STAGE.vocab, (8, 4))]
    for step in job.steps(data, optimizer, count=5, global_batch=8, micro_batch=2):
        with step:
            for batch in step.batches:
                step.backward(model(**batch).loss)
            marks.append(_loopback_bytes())
        if step.index == 4:
            tensors = [x for x in gc.get_objects() if type(x) in (Tensor, nn.Parameter)]
            live = sum(storage.nbytes() for storage in {x.untyped_storage() for x in tensors})
    note(job.run_dir, "facts", {"live": live, "sent": (marks[4] - marks[1]) / 3})


def _loopback_bytes() -> int:
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[0]) for line in lines if "lo:" in line)


def step(folder: Path) -> Iterator[Figure | str]:
    load = Workload(LARGE, replicas=4, tp=2, micro_batch=2)
    peers = {ZERO: lambda model, load: ZeroLoop(model, load.tp), FSDP: FsdpLoop}
    result = race(load, 2, folder, peers, [TWO])
    yield f"4 x 2, {result}"
    yield Figure(f"against {ZERO}", *result.against(ZERO), at_most=1.03)
    yield Figure(f"against {FSDP} with DTensor", *result.against(FSDP), at_most=0.9)
    yield from own_cost("4 x 2", load, result, ZERO)


def kills(folder: Path) -> Iterator[Figure | str]:
    """Three in each phase, with nothing to go back to."""
    phases = itertools.product(("refresh", *STEP_PHASES), range(3))
    outages = Outages(
        folder,
        [Outage(3 * i % 8, 1 + 4 * i, 3 + 4 * i, phase) for i, (phase, _) in enumerate(phases)],
    )
    load = Workload(replace(BASE, layers=2), replicas=4, seq_len=16, micro_batch=2)

    def train(job: ntp.Job) -> None:
        model = job.parallelize(load.model())
        optimizer, count = torch.optim.AdamW(model.parameters()), outages.outages[-1].recall + 2
        outages.await_recall(job)
        for step in job.steps(load.dataset, optimizer, count=count, global_batch=8, micro_batch=2):
            outages.recall(step.index)
            with step:
                for batch in step.batches:
                    step.backward(model(**batch).loss)

    unsaved = ["snapshot.every=0", "checkpoint.every=0"]
    ntp.run(train, [*settings(folder, 4, 2), TWO, *unsaved, *outages.settings()])
    outages.check()
    undone = sum(layout["lost_steps"] for layout in events(folder, "layout"))
    yield Figure(f"steps undone by {len(outages.outages)} kills", undone, at_most=0)
