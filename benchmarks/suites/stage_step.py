"""A healthy step on stages against `torch.distributed.pipelining`'s 1F1B, with ntp's defaults.

As in `healthy`, the two jobs take a step in turn, and all processes of the other are stopped.
"""

import contextlib
import functools
import os
import signal
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

import ntp
from benchmarks.baselines.pipelining import PipelinedLoop
from benchmarks.harness import sandbox
from benchmarks.harness.common import Figure, estimate, events, notes, settings
from benchmarks.harness.costs import Costs, helpers_s
from benchmarks.harness.workload import CLIP, LARGE, LR, Workload, check_losses
from benchmarks.suites.healthy import INTERVAL, NTP, WARM_UP, Gate
from ntp.launcher.child import Child

PEER = "pipelining"
LOAD, INTERVALS = Workload(LARGE, replicas=2, stages=2, tp=2, micro_batch=1), 3
Pairs = list[tuple[float, float]]  # for each step, ntp's seconds and the peer's


def measure(folder: Path) -> Iterator[Figure | str]:
    count = INTERVALS * INTERVAL
    load = replace(LOAD, steps=WARM_UP + count, short_steps=WARM_UP - 1)
    walls, cpus, checkpoint_s = _race(load, folder)
    if len(layouts := events(folder / NTP / "run", "layout")) != 1:
        raise RuntimeError(f"the job was not healthy: {layouts[1]['reason']}")
    gap = check_losses({name: _losses(folder / name) for name in (NTP, PEER)})
    with torch.device("meta"):
        millions = sum(p.numel() for p in load.model().parameters()) / 1e6
    ours_s, theirs_s = map(statistics.fmean, zip(*walls, strict=True))
    yield (
        f"{load.replicas} x {load.stages} x {load.tp}, {millions:.1f} million parameters, "
        f"{len(load.batches(0, 0))} micro-batches, mean of {count} steps: {NTP} {ours_s:.3f} s, "
        f"{PEER} {theirs_s:.3f} s; losses within {gap:.1g}"
    )
    saving_s = checkpoint_s / ntp.Config().checkpoint.every
    walls = [(ours + saving_s, theirs) for ours, theirs in walls]
    yield Figure(f"a step, against {PEER}'s 1F1B", *estimate(walls, _ratio), at_most=1.03)
    yield Figure("the CPU time of all its processes, likewise", *estimate(cpus, _ratio))


def _race(load: Workload, folder: Path) -> tuple[Pairs, Pairs, float]:
    """The steps by the clock and in CPU time, and then ntp's final checkpoint."""
    mains = {NTP: _ntp, PEER: _peer}
    gates = {name: Gate(load, folder / name) for name in mains}
    jobs: dict[str, Child] = {}
    pids: dict[str, list[int]] = {}

    def turn(name: str) -> tuple[float, float]:
        used_s = helpers_s(pids[name])
        sandbox.send(pids[name], signal.SIGCONT)
        began = time.monotonic()
        gates[name].open()
        gates[name].gather(jobs[name])
        seconds = time.monotonic() - began
        sandbox.send(pids[name], signal.SIGSTOP)
        return seconds, helpers_s(pids[name]) - used_s

    with contextlib.ExitStack() as stack:
        for name, main in mains.items():
            bound = functools.partial(main, load, folder / name, gates[name])
            jobs[name] = stack.enter_context(sandbox.running(bound, folder / name))
        for name in mains:
            gates[name].gather(jobs[name])
            pids[name] = sandbox.family(jobs[name].pid)
            sandbox.send(pids[name], signal.SIGSTOP)
        steps = [{name: turn(name) for name in mains} for _ in range(load.steps)][WARM_UP:]
        walls, cpus = ([(step[NTP][part], step[PEER][part]) for step in steps] for part in (0, 1))
        return walls, cpus, turn(NTP)[0]


def _ntp(load: Workload, folder: Path, gate: Gate) -> None:
    model = load.model()

    def train(job: ntp.Job) -> None:
        optimizer = torch.optim.AdamW(job.parallelize(model).parameters(), lr=LR)
        costs = Costs(model, optimizer)
        for step in job.steps(
            load.dataset,
            optimizer,
            count=load.steps,
            global_batch=load.global_batch,
            micro_batch=load.micro_batch,
            clip=CLIP,
            shuffle=False,
        ):
            if step.index == 0:
                gate.arrive(job.worker, costs)
            with step:
                for batch in step.batches:
                    step.backward(model(**batch).loss)
            gate.arrive(job.worker, costs, step.loss)
        gate.arrive(job.worker, costs, step.loss)  # the final checkpoint is on disk

    same_cut = f"layout.stage_layers={[load.shape.layers // load.stages] * load.stages}"
    ntp.run(train, [*settings(folder / "run", load.replicas, load.tp, load.stages), same_cut])


def _peer(load: Workload, folder: Path, gate: Gate) -> None:
    def work(worker: int) -> int:
        sandbox.tune_worker()
        meeting = f"file://{folder}/meeting"
        dist.init_process_group("gloo", meeting, rank=worker, world_size=load.workers)
        loop, replica = PipelinedLoop(model, load), worker // (load.stages * load.tp)
        costs = Costs(model, loop.optimizer)
        gate.arrive(worker, costs)
        for step in range(load.steps):
            gate.arrive(worker, costs, loop.step(load.batches(step, replica)))
        return 0

    model, _ = load.model(), load.dataset
    for worker in range(load.workers):
        Child(functools.partial(work, worker))
    os.wait()


def _losses(folder: Path) -> dict[int, float]:
    by_step = zip(*(worker["losses"] for worker in notes(folder, "workers")), strict=True)
    return dict(enumerate(map(statistics.fmean, by_step)))


def _ratio(pairs: Pairs) -> float:
    return sum(ours for ours, _ in pairs) / sum(theirs for _, theirs in pairs)
