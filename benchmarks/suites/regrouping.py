"""The stall after a kill and the pause at a return, where communicators are slow to build.

They are defined as in `stall` and `recovery`. A stall runs from the kill until the last worker has
been through the first layer, in the try that commits. A pause runs from the last worker's commit
until every worker has begun the next step, less the median of that gap in the job's other steps.
A return is also timed to the first layer's end, which adds the wait for that layer's weights.
"""

import os
import random
import signal
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import ntp
from benchmarks.harness.common import Figure, estimate, events, note, notes
from ntp.cli import operate
from ntp.recipe.llama import Llama, Shape
from tests.support import nccl_rules, strict_device
from tests.support.launching import begin, kill_family, shape, wait_until

SHAPE = Shape(vocab=64, hidden=48, layers=1, heads=6, kv_heads=6, channels=96)
REPLICAS, TP = 2, 3
BUILD_S, ABORT_S = 2.0, 0.5
STALL, PAUSE = "stall after a kill", "pause at a return"
TARGETS = {STALL: 2.5, PAUSE: 0.25}


def train(job: ntp.Job) -> None:
    model, computing = job.parallelize(Llama(SHAPE)), []

    def through_a_layer(module: torch.nn.Module, inputs: object, output: torch.Tensor) -> None:
        output.sum().item()
        computing.append(time.time())

    model.model.layers[0].register_forward_hook(through_a_layer)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(SHAPE.vocab, (64, 16))]
    for step in job.steps(data, optimizer, count=10**6, global_batch=4, micro_batch=4):
        computing.clear()
        with step:
            began = time.time()
            for batch in step.batches:
                step.backward(model(**batch).loss)
        if step.committed:
            note(job.run_dir, "marks", [step.index, began, computing[0], time.time()])


def strike(
    folder: Path, kills: int, *settings: str, setup: Callable[[], None] | None = None
) -> dict[str, list[float]]:
    """Seconds, for a SIGKILL at a random moment of a step each time."""
    rng, killed, run = random.Random(0), [], folder / "run"
    quiet = ["stragglers.steps=0", "recovery.stable_after_s=0", "recovery.rejoin_after_s=null"]
    job = begin(train, *shape(REPLICAS, TP), *quiet, *settings, setup=setup, name=str(run))

    def await_steps(layouts: int) -> list[dict]:
        def steps() -> list[dict]:
            if not job.process.is_alive():
                raise RuntimeError(job.log.read_text())
            if len(seen := events(run, "layout")) < layouts:
                return []
            found = [e for e in events(run, "step") if e["generation"] == seen[-1]["generation"]]
            return found if len(found) >= 3 else []

        return wait_until(steps, f"three steps in layout {layouts}")

    try:
        for turn in range(kills):
            step_s = await_steps(2 * turn + 1)[-1]["duration_s"]
            time.sleep(rng.random() * step_s)
            victim = rng.randrange(REPLICAS * TP)
            pid = [event["pid"] for event in events(run, "worker") if event["worker"] == victim][-1]
            killed.append(time.time())
            os.kill(pid, signal.SIGKILL)
            await_steps(2 * turn + 2)
            operate.request(run, victim, drain=False)
        await_steps(2 * kills + 1)
    finally:
        kill_family(job.process.pid)
    marks = began, computing, committed = [defaultdict(float) for _ in range(3)]
    for step, *times in notes(run, "marks"):
        for latest, moment in zip(marks, times, strict=True):
            latest[step] = max(latest[step], moment)
    firsts = [event["step"] for event in events(run, "layout")]

    def returns(ends: dict[int, float]) -> list[float]:
        gaps = {step: ends[step] - committed[step - 1] for step in sorted(committed)[1:-1]}
        usual_s = statistics.median(gap for step, gap in gaps.items() if step not in firsts)
        return [gaps[step] - usual_s for step in firsts[2::2]]

    stalls = [computing[step] - kill for step, kill in zip(firsts[1::2], killed, strict=True)]
    return {
        STALL: stalls,
        PAUSE: returns(began),
        "a return, to the first layer": returns(computing),
    }


def measure(folder: Path) -> Iterator[Figure | str]:
    def setup() -> None:
        os.chdir(folder)
        nccl_rules.install(build_s=BUILD_S, abort_s=ABORT_S)

    for name, times in strike(folder, 10, f"run.device={strict_device.NAME}", setup=setup).items():
        text = f"{name} in seconds, on the stand-in with builds of {BUILD_S:g} s"
        yield Figure(text, *estimate(times, statistics.fmean), at_most=TARGETS.get(name))
        yield f"the worst was {max(times):.2f}"
