"""What a kill and a return cost: time, bytes and memory. Kills come at random moments."""

import itertools
import multiprocessing
import os
import random
import signal
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import ntp
from benchmarks.harness.common import (
    SHAPE,
    Figure,
    estimate,
    events,
    note,
    notes,
    random_tokens,
    settings,
)
from ntp.comm.group import Group
from ntp.recipe.llama import Llama

REPLICAS, TP, KILLS = 2, 8, 20
SEQ_LEN = 80  # for a step of about a second, on two cores
_HEAD_BYTES = 3 * 4 * 2 * SHAPE.hidden * SHAPE.hidden // SHAPE.heads  # K and V, with moments


def train(job: ntp.Job) -> None:
    wire_bytes, all_to_all = 0, Group.all_to_all

    def counting(group: Group, output: torch.Tensor, *arguments: Any) -> Any:
        nonlocal wire_bytes
        wire_bytes += output.nbytes if output.dtype == torch.uint8 else 0
        return all_to_all(group, output, *arguments)

    Group.all_to_all = counting
    with torch.device("meta"):
        model = Llama(SHAPE)
    job.parallelize(model, init=Llama.init_weights)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def stored(matrices: bool) -> int:
        chosen = [p for p in model.parameters() if (p.dim() > 1) == matrices]
        tensors = [t for p in chosen for t in (p, *optimizer.state[p].values()) if t.dim()]
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    data = [{key: ids[:SEQ_LEN] for key, ids in row.items()} for row in random_tokens()]
    for step in job.steps(data, optimizer, count=10**6, global_batch=4, micro_batch=2):
        began = time.time()
        with step:
            for batch in step.batches:
                step.backward(model(**batch).loss)
        if step.committed:
            keys = (layer.self_attn.k_proj.weight for layer in model.model.layers)
            facts = {
                "step": step.index,
                "worker": job.worker,
                "degree": job.degrees[job.worker // TP],
                "sharded": stored(True),
                "replicated": stored(False),
                "kv_heads": sum(len(key) for key in keys) * SHAPE.heads // SHAPE.hidden,
                "wire": wire_bytes,
                "began": began,
            }
            note(job.run_dir, "facts", facts)
            wire_bytes = 0
            if (job.run_dir / f"stop-{step.index}").exists():
                break


def strike(folder: Path) -> None:
    rng = random.Random(0)

    def whole_steps(since: float, count: int) -> list[dict[str, Any]]:
        for _ in range(1200):
            steps = [event for event in events(folder, "step") if event["time"] > since]
            steps = list(itertools.dropwhile(lambda e: since and min(e["degrees"]) == TP, steps))
            if len(steps) >= count and all(min(e["degrees"]) == TP for e in steps[-count:]):
                return steps
            time.sleep(0.25)
        raise TimeoutError("the job did not regain its shape")

    since = 0.0
    for _ in range(KILLS):
        steps = whole_steps(since, 3)
        time.sleep(rng.uniform(0, steps[-1]["duration_s"]))
        worker = rng.randrange(REPLICAS * TP)
        pid = [event["pid"] for event in events(folder, "worker") if event["worker"] == worker][-1]
        since = time.time()
        os.kill(pid, signal.SIGKILL)
        note(folder, "kills", {"worker": worker, "time": since})
    (folder / f"stop-{whole_steps(since, 1)[-1]['step'] + 2}").touch()


def measure(folder: Path) -> Iterator[Figure | str]:
    striker = multiprocessing.get_context("fork").Process(target=strike, args=(folder,))
    striker.start()
    try:
        returns = ["recovery.stable_after_s=0", "recovery.rejoin_after_s=2"]
        ntp.run(train, [*settings(folder, REPLICAS, TP), *returns])
    finally:
        striker.kill()
    steps = events(folder, "step")
    healthy_s = statistics.median(
        b["time"] - a["time"]
        for a, b in itertools.pairwise(steps)
        if a["generation"] == b["generation"] and min(b["degrees"]) == TP
    )
    facts = {(fact["step"], fact["worker"]): fact for fact in notes(folder, "facts")}
    lost, moved, moved_alone = [], [], []
    for kill in notes(folder, "kills"):
        before = [step for step in steps if step["time"] < kill["time"]][-1]
        after = next(s for s in steps if s["time"] > kill["time"] and min(s["degrees"]) < TP)
        lost.append((after["time"] - before["time"]) / healthy_s - (after["step"] - before["step"]))
        survivors = [worker for worker in range(REPLICAS * TP) if worker != kill["worker"]]
        pairs = [(facts[before["step"], w], facts[after["step"], w]) for w in survivors]
        wire = sum(new["wire"] for _, new in pairs)
        gained = sum(new["kv_heads"] - old["kv_heads"] for old, new in pairs)
        victim = facts[before["step"] - 1, kill["worker"]]
        # Its own KV heads are among those that gain a holder, and must not count twice.
        moved.append(wire / (victim["sharded"] + (gained - victim["kv_heads"]) * _HEAD_BYTES))
        moved_alone.append(wire / victim["sharded"])
    pairs = list(itertools.pairwise(steps))
    returns = [(a, b) for a, b in pairs if min(a["degrees"]) < min(b["degrees"]) == TP]
    calm = [(a, b) for a, b in pairs if a["generation"] == b["generation"]]

    def gap_s(before: dict[str, Any], after: dict[str, Any]) -> float:
        """From a commit until the last worker has begun the next step."""
        return (
            max(f["began"] for f in facts.values() if f["step"] == after["step"]) - before["time"]
        )

    usual_s = statistics.median(itertools.starmap(gap_s, calm))
    pauses = [(gap_s(a, b) - usual_s) / healthy_s for a, b in returns]
    slowed = [(b["time"] - a["time"]) / healthy_s - 1 for a, b in returns]
    yield f"{len(lost)} kills and {len(pauses)} returns, with a healthy step of {healthy_s:.2f} s"
    for name, values, target in (
        ("lost to a kill", lost, 1),
        ("of pause at a return", pauses, 0.25),
        ("lost to a return, with the work under its step", slowed, 0.25),
    ):
        mean = estimate(values, statistics.fmean)
        yield Figure(f"steps {name}, mean", *mean, at_most=target, plot="steps")
        yield Figure(f"steps {name}, worst", max(values), plot="steps")
    name = "bytes sent in a shrink, at worst, over the lost shard"
    yield Figure(f"{name} and the KV heads that gain a holder", max(moved), at_most=1.01)
    yield Figure(f"{name} alone", max(moved_alone))
    with torch.device("meta"):
        whole = sum(3 * p.nbytes for p in Llama(SHAPE).parameters() if p.dim() > 1)
    for degree in (TP, TP - 1):
        worst = max(f["sharded"] for f in facts.values() if f["degree"] == degree) * degree / whole
        name = f"sharded parameter and optimizer memory at degree {degree}, over an even share"
        yield Figure(name, worst, at_most=1.1)
