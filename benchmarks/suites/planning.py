"""Planning a loss in a large job, and a healthy step's control traffic as jobs grow."""

import gc
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch

import ntp
from benchmarks.harness.common import Figure, estimate, note, notes, settings
from ntp.config.loading import resolve
from ntp.control.controller.controller import Controller
from ntp.control.protocol import messages as m
from ntp.control.service.channel import Channel
from ntp.layout.memory import Memory
from ntp.layout.planner import Planner
from ntp.recipe.llama import Llama, Shape
from ntp.sim.models import Model

_WORKERS, _LOSSES, _STEPS = 32_768, 7, 40


def measure(folder: Path) -> Iterator[Figure]:
    plot = f"ms for a loss among {_WORKERS:,} workers"
    for tp in (8, 64):
        planner_ms, controller_ms = _losses(tp, stages=1)
        yield Figure(f"the planner, degree {tp}", *estimate(planner_ms), at_most=100, plot=plot)
        yield Figure(
            f"the controller's whole decision, degree {tp}", *estimate(controller_ms), plot=plot
        )
    name, controller_ms = "the controller's whole decision, 8 stages", _losses(8, stages=8)[1]
    yield Figure(name, *estimate(controller_ms), at_most=150, plot=plot)
    for replicas in (2, 4, 8):
        run_dir = folder / str(replicas)
        ntp.run(_count_messages, [*settings(run_dir, replicas, 2), "checkpoint.every=0"])
        counts, x = notes(run_dir, "sent"), ("workers", 2 * replicas)
        plot = "messages to the controller in a step, heartbeats aside"
        yield Figure("the busiest worker", max(counts), plot=plot, x=x)
        yield Figure("the mean worker", sum(counts) / len(counts), plot=plot, x=x)


def _losses(tp: int, stages: int) -> tuple[list[float], list[float]]:
    """In Llama 70B. The planner's part is the layout and the moves."""
    model, replicas = Model(128_256, 8192, 80, 64, 8, 28_672), _WORKERS // (tp * stages)
    spaces, work = model.spaces(tp, stages), model.cut(stages)[1]
    sizes = tuple(12 * space.item_params for space in spaces)
    shape = m.JobShape(spaces, 10**9, 10**6, 8 * _WORKERS // tp, work)
    memory = Memory(1 << 40, sizes, 0)
    config = resolve([f"layout.replicas={replicas}", f"layout.tp={tp}", f"layout.stages={stages}"])
    planner_ms, controller_ms = [], []
    for loss in range(_LOSSES):
        controller, victim = Controller(config, 0), 11 + 4001 * loss
        for w in range(_WORKERS):
            controller.handle(m.Ready(w, 0, shape, (), sizes, memory, w // 8 * 8, str(w // tp)), 0)
        controller.handle(m.Lost(victim, 0, "killed"), 0)
        controller.handle(m.Probed(victim, 0, False), 0)
        survivors = [worker for worker in range(_WORKERS) if worker != victim]
        *reports, last = (
            m.Report(w, 0, 0, m.Progress(5, 5), None, False, sizes) for w in survivors
        )
        for report in reports:
            controller.handle(report, 0)
        gc.collect()
        began = time.perf_counter()
        controller.handle(last, 0)
        controller_ms.append(1000 * (time.perf_counter() - began))
        assert len(controller.record.layout.seats) == _WORKERS - 1
        planner: Planner = controller.planner
        seats = {w: planner.geometry.grid.seats[w] for w in survivors}
        held = {w: planner.geometry.built_by(w) for w in survivors}
        began = time.perf_counter()
        moves = planner.moves(planner.layout(seats, held), held)
        planner_ms.append(1000 * (time.perf_counter() - began))
        assert moves == controller.record.moves
    return planner_ms, controller_ms


def _count_messages(job: ntp.Job) -> None:
    sent, send = Counter(), Channel.send
    Channel.send = lambda self, message: sent.update([type(message)]) or send(self, message)
    model = job.parallelize(Llama(Shape(32, 16, 1, 4, 2, 16)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (64, 8))]
    for step in job.steps(data, optimizer, count=_STEPS + 2, global_batch=8, micro_batch=4):
        if step.index == 2:
            sent.clear()
        with step:
            for batch in step.batches:
                step.backward(model(**batch).loss)
    note(job.run_dir, "sent", (sent.total() - sent[m.Beat]) / _STEPS)
