"""A healthy step against the static loop and DTensor, with every setting at its default.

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
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

import ntp
from benchmarks.baselines.dtensor import DTensorLoop
from benchmarks.baselines.static import StaticLoop
from benchmarks.harness import sandbox
from benchmarks.harness.common import Figure, estimate, events, note, notes, settings
from benchmarks.harness.costs import Costs, helpers_s
from benchmarks.harness.workload import CLIP, LARGE, LR, Workload, check_losses
from ntp.launcher.child import Child

NTP, FLOOR, DTENSOR = "ntp", "the floor", "DTensor"
INTERVAL = 10  # of audits, and with several replicas of snapshots
WARM_UP = INTERVAL + 1  # by then both snapshot buffers have their pages
# Each with its number of intervals.
CASES = [
    ("2 x 2", Workload(tp=2), 8),
    ("2 x 4", Workload(tp=4), 5),
    ("2 x 8", Workload(tp=8), 3),
    ("2 x 2, ten times the model", Workload(LARGE), 3),
    ("1 x 4", Workload(replicas=1, tp=4), 4),
]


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


def _ntp(load: Workload, folder: Path, gate: Gate) -> None:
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

    ntp.run(train, settings(folder / "run", load.replicas, load.tp))


def _plain(kind: Callable[..., StaticLoop | DTensorLoop], load: Workload, folder: Path, gate: Gate):
    def work(worker: int) -> int:
        sandbox.tune_worker()
        meeting = f"file://{folder}/meeting"
        dist.init_process_group("gloo", meeting, rank=worker, world_size=load.workers)
        loop = kind(model, load.tp)
        costs = Costs(model, loop.optimizer)
        gate.arrive(worker, costs)
        for step in range(load.steps):
            gate.arrive(worker, costs, loop.step(load.batches(step, worker // load.tp)))
        return 0

    model, _ = load.model(), load.dataset
    for worker in range(load.workers):
        Child(functools.partial(work, worker))
    os.wait()


CONTENDERS = {
    NTP: _ntp,
    FLOOR: functools.partial(_plain, StaticLoop),
    DTENSOR: functools.partial(_plain, DTensorLoop),
}


def race(load: Workload, folder: Path) -> tuple[dict[str, list[float]], float, float]:
    """Each contender's steps; then ntp's final checkpoint, and its helper processes' CPU time."""
    names = list(CONTENDERS)
    gates, jobs, pids = {name: Gate(load, folder / name) for name in names}, {}, {}

    def turn(name: str) -> float:
        sandbox.send(pids[name], signal.SIGCONT)
        began = time.monotonic()
        gates[name].open()
        gates[name].gather(jobs[name])
        seconds = time.monotonic() - began
        sandbox.send(pids[name], signal.SIGSTOP)
        return seconds

    with contextlib.ExitStack() as stack:
        for name in names:
            main = functools.partial(CONTENDERS[name], load, folder / name, gates[name])
            jobs[name] = stack.enter_context(sandbox.running(main, folder / name))
        for name in names:
            gates[name].gather(jobs[name])
            pids[name] = sandbox.family(jobs[name].pid)
            sandbox.send(pids[name], signal.SIGSTOP)
        helpers = set(pids[NTP]) - {
            event["pid"] for event in events(folder / NTP / "run", "worker")
        }
        times: dict[str, list[float]] = {name: [] for name in names}
        for step in range(load.steps):
            if step == WARM_UP:
                before_s = helpers_s(helpers)
            for name in names if step % 2 else (NTP, DTENSOR, FLOOR):
                times[name].append(turn(name))
        spent_s = helpers_s(helpers) - before_s
        return {name: seconds[WARM_UP:] for name, seconds in times.items()}, turn(NTP), spent_s


def compare(label: str, load: Workload, intervals: int, folder: Path) -> Iterator[Figure | str]:
    count = intervals * INTERVAL
    load = replace(load, steps=WARM_UP + count, short_steps=WARM_UP - 1)
    times, checkpoint_s, helping_s = race(load, folder)
    run, every = folder / NTP / "run", ntp.Config().checkpoint.every
    if len(events(run, "layout")) != 1:
        raise RuntimeError(f"the job was not healthy: {events(run, 'layout')[1]['reason']}")
    workers = {name: notes(folder / name, "workers") for name in times}
    losses = {name: zip(*(w["losses"] for w in ws), strict=True) for name, ws in workers.items()}
    gap = check_losses({n: dict(enumerate(map(statistics.fmean, ls))) for n, ls in losses.items()})
    means = ", ".join(f"{name} {statistics.fmean(ts):.3f} s" for name, ts in times.items())
    yield f"{label}, mean of {count} steps: {means}; losses within {gap:.1g}"

    grows = load.shape != LARGE and load.replicas > 1
    where = {"x": ("workers", load.workers), "plot": "ntp's step over a peer's"} if grows else {}
    suffix = "" if grows else f", {label}"
    for peer, target in ((FLOOR, 1.02), (DTENSOR, 1.0)):
        pairs = [
            (a + checkpoint_s / every, b) for a, b in zip(times[NTP], times[peer], strict=True)
        ]
        ratio = estimate(pairs, lambda some: sum(a for a, _ in some) / sum(b for _, b in some))
        yield Figure(f"against {peer}{suffix}", *ratio, at_most=target, **where)

    def extra_s(part: str) -> float:
        return sum(w[part] for w in workers[NTP]) - sum(w[part] for w in workers[FLOOR])

    # The workers share the cores, so a second of CPU time holds the step up by its share of them.
    capacity_s = sum(times[FLOOR]) * min(load.workers, len(os.sched_getaffinity(0)))
    parts = {
        "in the training thread": extra_s("own_s") / capacity_s,
        "in other threads": extra_s("threads_s") / capacity_s,
        "in other processes": helping_s / capacity_s,
        "for a checkpoint": checkpoint_s / every / statistics.fmean(times[FLOOR]),
    }
    yield Figure(f"own cost, timed directly, {label}", sum(parts.values()), at_most=0.02)
    yield "of which " + ", ".join(f"{share:.4f} {name}" for name, share in parts.items())


def measure(folder: Path) -> Iterator[Figure | str]:
    for index, (label, load, intervals) in enumerate(CASES):
        yield from compare(label, load, intervals, folder / str(index))
