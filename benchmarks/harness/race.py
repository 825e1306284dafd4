"""Healthy steps of several contenders, side by side.

Each contender is a job of its own. They take a step in turn, and all processes of the others are
stopped meanwhile, so that what one does in the background is charged to it alone.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import ntp
from benchmarks.harness import sandbox
from benchmarks.harness.common import estimate, events, note, notes, settings
from benchmarks.harness.costs import Costs, helpers_s
from benchmarks.harness.workload import CLIP, LR, Workload, check_losses
from ntp.launcher.child import Child
from ntp.recipe.llama import Llama

NTP = "ntp"
INTERVAL = 10  # of audits, and with several replicas of snapshots
WARM_UP = INTERVAL + 1  # by then both snapshot buffers have their pages
Loop = Callable[[Llama, Workload], Any]  # makes a peer's, which has `optimizer` and `step(batches)`


class Gate:
    """Lets a job's workers take one step."""

    def __init__(self, load: Workload, folder: Path) -> None:
        context = multiprocessing.get_context("fork")
        self._go = [context.Semaphore(0) for _ in range(load.workers)]
        self._done, self._folder, self._steps = context.Semaphore(0), folder, load.steps
        self._losses: list[float] = []

    def arrive(self, worker: int, costs: Costs, loss: float | None = None) -> None:
        """In a worker, before its first step and after each."""
        self._losses += [] if loss is None else [loss]
        if len(self._losses) == WARM_UP:
            costs.reset()
        if len(self._losses) == self._steps:
            note(self._folder, "workers", {"losses": self._losses, **costs.read()})
        costs.counted_as(self._pass, own=False)(worker)

    def _pass(self, worker: int) -> None:
        self._done.release()
        self._go[worker].acquire()

    def gather(self, job: Child) -> None:
        for _ in self._go:
            sandbox.until(job, lambda: self._done.acquire(timeout=1), "the end of a step", 0)

    def open(self) -> None:
        for go in self._go:
            go.release()


@dataclass(frozen=True)
class Race:
    """What followed the warm-up."""

    times: dict[str, list[float]]  # each contender's steps
    workers: dict[str, list[Any]]  # their workers' losses and `Costs`
    saving_s: float  # ntp's checkpoint, for each step between two
    helping_s: float  # the CPU time of ntp's processes other than its workers

    def against(self, peer: str) -> tuple[float, tuple[float, float]]:
        """ntp's step over that peer's, with its interval."""
        ours = [seconds + self.saving_s for seconds in self.times[NTP]]
        pairs = list(zip(ours, self.times[peer], strict=True))
        return estimate(pairs, lambda some: sum(a for a, _ in some) / sum(b for _, b in some))

    def by_kind_of_step(self, peer: str) -> str:
        ratios = [a / b for a, b in zip(self.times[NTP], self.times[peer], strict=True)]
        saving = ratios[INTERVAL - 1 :: INTERVAL]
        del ratios[INTERVAL - 1 :: INTERVAL]
        return (
            f"medians against {peer}: {statistics.median(saving):.3f} in steps with an audit, "
            f"{statistics.median(ratios):.3f} in the others"
        )

    def __str__(self) -> str:
        losses = {
            name: dict(enumerate(map(statistics.fmean, zip(*_losses(ws), strict=True))))
            for name, ws in self.workers.items()
        }
        means = ", ".join(f"{name} {statistics.fmean(x):.3f} s" for name, x in self.times.items())
        count, gap = len(self.times[NTP]), check_losses(losses)
        return f"mean of {count} steps: {means}; losses within {gap:.1g}"


def race(
    load: Workload,
    intervals: int,
    folder: Path,
    peers: Mapping[str, Loop | list[str]],
    overrides: Sequence[str] = (),
    set_up: Callable[[str], None] = lambda name: None,
) -> Race:
    """A peer is a plain loop, or ntp with other overrides. `set_up` runs first in each job."""
    load = replace(load, steps=WARM_UP + intervals * INTERVAL, short_steps=WARM_UP - 1)
    mains = {NTP: functools.partial(_ntp, overrides)}
    for name, peer in peers.items():
        mains[name] = functools.partial(_plain if callable(peer) else _ntp, peer)
    gates, jobs, pids = {name: Gate(load, folder / name) for name in mains}, {}, {}

    def start(name: str) -> None:
        set_up(name)
        mains[name](load, folder / name, gates[name])

    def turn(name: str) -> float:
        sandbox.send(pids[name], signal.SIGCONT)
        began = time.monotonic()
        gates[name].open()
        gates[name].gather(jobs[name])
        seconds = time.monotonic() - began
        sandbox.send(pids[name], signal.SIGSTOP)
        return seconds

    with contextlib.ExitStack() as stack:
        for name in mains:
            bound = functools.partial(start, name)
            jobs[name] = stack.enter_context(sandbox.running(bound, folder / name))
        for name in mains:
            gates[name].gather(jobs[name])
            pids[name] = sandbox.family(jobs[name].pid)
            sandbox.send(pids[name], signal.SIGSTOP)
        run = folder / NTP / "run"
        helpers = set(pids[NTP]) - {event["pid"] for event in events(run, "worker")}
        times: dict[str, list[float]] = {name: [] for name in mains}
        for step in range(load.steps):
            if step == WARM_UP:
                before_s = helpers_s(helpers)
            for name in (NTP, *(peers if step % 2 else reversed(list(peers)))):
                times[name].append(turn(name))
        helping_s = helpers_s(helpers) - before_s
        saving_s = turn(NTP) / ntp.Config().checkpoint.every
    if len(layouts := events(run, "layout")) != 1:
        raise RuntimeError(f"the job was not healthy: {layouts[1]['reason']}")
    workers = {name: notes(folder / name, "workers") for name in mains}
    return Race({name: x[WARM_UP:] for name, x in times.items()}, workers, saving_s, helping_s)


def _losses(workers: list[Any]) -> list[list[float]]:
    return [worker["losses"] for worker in workers]


def _ntp(overrides: Sequence[str], load: Workload, folder: Path, gate: Gate) -> None:
    model = load.model()

    def train(job: ntp.Job) -> None:
        optimizer = torch.optim.AdamW(job.parallelize(model).parameters(), lr=LR)
        costs = Costs(model, optimizer)
        sizes = {"global_batch": load.global_batch, "micro_batch": load.micro_batch}
        options = {"count": load.steps, "clip": CLIP, "shuffle": False}
        for step in job.steps(load.dataset, optimizer, **sizes, **options):
            if step.index == 0:
                gate.arrive(job.worker, costs)
            with step:
                for batch in step.batches:
                    step.backward(model(**batch).loss)
            gate.arrive(job.worker, costs, step.loss)
        gate.arrive(job.worker, costs, step.loss)  # the final checkpoint is on disk

    ntp.run(train, [*settings(folder / "run", load.replicas, load.tp, load.stages), *overrides])


def _plain(make: Loop, load: Workload, folder: Path, gate: Gate) -> None:
    def work(worker: int) -> int:
        sandbox.tune_worker()
        meeting = f"file://{folder}/meeting"
        dist.init_process_group("gloo", meeting, rank=worker, world_size=load.workers)
        loop, replica = make(model, load), worker // (load.stages * load.tp)
        costs = Costs(model, loop.optimizer)
        gate.arrive(worker, costs)
        for step in range(load.steps):
            gate.arrive(worker, costs, loop.step(load.batches(step, replica)))
        return 0

    model, _ = load.model(), load.dataset
    for worker in range(load.workers):
        Child(functools.partial(work, worker))
    os.wait()
