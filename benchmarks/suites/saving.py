"""The pauses for a snapshot, a checkpoint, a drain and a freeze."""

import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import ntp
from benchmarks.harness.common import SHAPE, events, note, notes, random_tokens, settings, verdict
from ntp.cli import operate
from ntp.job.saving import Saver
from ntp.recipe.llama import Llama

STEPS, SNAPSHOT_EVERY, CHECKPOINT_EVERY, DRAINS, FREEZE, TIMEOUT_S = 66, 4, 6, (37, 45, 53), 62, 4


def train(job: ntp.Job) -> None:
    paused_s = 0.0

    def timed(name: str) -> None:  # what the training thread spends in the saver
        method = getattr(Saver, name)

        def wrapper(*args: object, **kwargs: object) -> None:
            nonlocal paused_s
            before, began = paused_s, time.perf_counter()
            method(*args, **kwargs)
            paused_s = before + time.perf_counter() - began

        setattr(Saver, name, wrapper)

    for name in ("plan", "start", "wait"):
        timed(name)
    model = job.parallelize(Llama(SHAPE))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for step in job.steps(random_tokens(), optimizer, count=STEPS, global_batch=16, micro_batch=4):
        paused_s = 0.0
        with step:
            for batch in step.batches:
                step.backward(model(**batch).loss)
        note(job.run_dir, "pauses", [step.index, paused_s])
        if job.worker == 0 and step.committed:
            for start in DRAINS:
                if step.index in (start, start + 4):
                    operate.request(job.run_dir, 3, drain=step.index == start)


def measure(folder: Path) -> Iterator[str]:
    overrides = [
        f"snapshot.every={SNAPSHOT_EVERY}",
        f"checkpoint.every={CHECKPOINT_EVERY}",
        f"recovery.hang_timeout_s={TIMEOUT_S}",
        f"faults.inject=[{{kind: freeze, worker: 2, step: {FREEZE}}}]",
        "recovery.rejoin_after_s=null",
    ]
    ntp.run(train, [*settings(folder, 2, 2), *overrides])
    steps = events(folder, "step")
    intervals = {b["step"]: b["time"] - a["time"] for a, b in itertools.pairwise(steps)}
    healthy = range(2, DRAINS[0])
    kinds = {
        "snapshot": [s for s in healthy if not s % SNAPSHOT_EVERY and s % CHECKPOINT_EVERY],
        "checkpoint": [s for s in healthy if not s % CHECKPOINT_EVERY and s % SNAPSHOT_EVERY],
    }
    plain = [s for s in healthy if s % SNAPSHOT_EVERY and s % CHECKPOINT_EVERY > 1]
    step_s = statistics.median(intervals[s] for s in plain)
    pauses = notes(folder, "pauses")
    for (kind, chosen), target in zip(kinds.items(), (0.05, 0.25), strict=True):
        pause = statistics.mean(max(p for at, p in pauses if at == s) for s in chosen) / step_s
        slowed = statistics.mean(intervals[s] for s in chosen) / step_s - 1
        yield (
            f"pause for a {kind}, in steps of {step_s:.2f} s: {pause:.3f} (the step is longer by "
            f"{slowed:.2f}, background work included); {verdict(pause, target)}"
        )
    # A degraded step is longer anyway, so a drain's first is held against the next two.
    firsts = [e["step"] for e in events(folder, "layout") if "drained" in e["reason"]]
    lost = [intervals[s] - (intervals[s + 1] + intervals[s + 2]) / 2 for s in firsts]
    mean = statistics.mean(lost) / step_s
    yield f"steps lost to each of {len(lost)} drains: mean {mean:.2f}; {verdict(mean, 0.25)}"
    stall_s = events(folder, "layout")[-1]["time"] - events(folder, "fault")[0]["time"]
    beyond = (stall_s - TIMEOUT_S) / step_s
    yield f"steps beyond the timeout, to evict a frozen worker: {beyond:.2f}; {verdict(beyond, 1)}"
