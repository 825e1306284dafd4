"""Two paced replicas with the proportions of a 70B model at degree 8, run through a script."""

import importlib
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest
import torch

import ntp
from benchmarks.harness.common import events, note, notes, settings
from benchmarks.harness.namespaces import Fabric
from ntp.job.meter import Meter
from ntp.job.pace import Pacer
from ntp.parallel.gradients.sync import GradientSync
from ntp.recipe.llama import Llama, Shape
from ntp.state.transfer.reshard import Transfer
from ntp.state.transfer.threaded import ThreadedTransfer

# Llama 70B's heads, and its proportions of channels and vocabulary, in 16 layers for its 80.
SHAPE = Shape(vocab=384, hidden=128, layers=16, heads=64, kv_heads=8, channels=448)
TP, VICTIM = 4, 6  # at degree 8, two cores could not keep the pace
FORWARD_S, BACKWARD_S, CROSSING_S = 0.358, 0.717, 0.35
_SAMPLE = torch.arange(1, 5)
Facts = list[dict[str, Any]]  # of one step, from each worker


@dataclass(frozen=True)
class Line:
    """One step of a script."""

    name: str
    batches: int = 1
    mode: str = "overlapped"


# The victim dies as a step called `shrink` begins, and is back in the step after a `recall`.
_WARM_UP = [Line("first"), *[Line("calibrate", 3)] * 3]


def run(folder: Path, lines: Sequence[Line], *more: str) -> list[tuple[Line, Facts]] | str:
    """Each step with its facts, or why this machine cannot run them."""
    script = [*_WARM_UP, *lines]
    torch.manual_seed(0)
    model = Llama(SHAPE)
    gradient_bytes = sum(p.nbytes for p in model.parameters() if p.dim() > 1) // TP
    shrinks = [index for index, line in enumerate(script) if line.name == "shrink"]
    kills = ", ".join(f"{{kind: kill, worker: {VICTIM}, step: {index}}}" for index in shrinks)
    overrides = [
        *settings(folder, 2, TP),
        *("pace.sample_s=1", "power.driver=none", "stragglers.steps=0", "run.bind_cpus=false"),
        *("snapshot.every=0", "checkpoint.every=0", "audit.every=1000", "loader.prefetch=0"),
        *("recovery.rejoin_after_s=0", "recovery.stable_after_s=0", f"faults.inject=[{kills}]"),
        *("sync.bucket_bytes=32768", f"reshard.chunk_bytes={gradient_bytes // SHAPE.layers}"),
        *more,
    ]
    importlib.import_module("torch._dynamo")  # once, for all the nodes
    fabric = Fabric()
    try:
        fabric.wire(2, TP, gradient_bytes / CROSSING_S)
        fabric.run(lambda job: _train(job, model, script), overrides, folder / "log")
    except pytest.skip.Exception as reason:
        return f"skipped: {reason}"
    finally:
        fabric.close()
    assert len(events(folder, "fault")) == len(shrinks)
    assert len(events(folder, "layout")) == 1 + len(shrinks) + [s.name for s in script].count(
        "recall"
    )
    assert len({event["transport"] for event in events(folder, "layout")}) == 1
    _check_losses(model, events(folder, "step"))
    facts = notes(folder, "facts")
    steps = [(line, [f for f in facts if f["step"] == index]) for index, line in enumerate(script)]
    return steps[len(_WARM_UP) :]


def last(facts: Facts, moment: str) -> float:
    """When the last worker got there. All read the same clock."""
    return max(fact[moment] for fact in facts if moment in fact)


def _train(job: ntp.Job, model: Llama, script: list[Line]) -> None:
    folder, fact, paces = job.run_dir, {}, [FORWARD_S * 0.6, BACKWARD_S * 0.8]
    if returning := (folder / "paces").exists():
        (folder / "ready").unlink(missing_ok=True)
        _await(folder / "recall").unlink()
    job.parallelize(model)
    optimizer = torch.optim.AdamW(model.parameters())
    _instrument(script, paces, fact)
    if returning:
        paces[:] = notes(folder, "paces")[-1]
        (folder / "ready").touch()
    data = [{"input_ids": _SAMPLE, "labels": _SAMPLE}]
    samples = 2 * max(line.batches for line in script) * 5 // 4 + 2
    for step in job.steps(data, optimizer, count=len(script), global_batch=samples, micro_batch=1):
        name = script[step.index].name
        if name == "recall":
            if job.worker == 0:
                (folder / "recall").touch()
            _await(folder / "ready")
        passes = []
        with step:
            for batch in step.batches:
                began = time.monotonic()
                loss = model(**batch).loss
                fact["last_pass"] = turned = time.monotonic()
                fact.setdefault("first_pass", turned)
                step.backward(loss)
                passes.append((turned - began, time.monotonic() - turned))
            fact["computed"] = time.monotonic()
        if step.committed:
            fact.update(step=step.index, worker=job.worker, passes=passes, done=time.monotonic())
            note(folder, "facts", fact)
        fact.clear()
        if name == "calibrate":
            _calibrate(job, step.index, paces, passes[:-1])


def _calibrate(job: ntp.Job, index: int, paces: list[float], passes: list[Any]) -> None:
    """A replica's own collectives are part of a pass, and the pace makes up the rest."""
    done = job.run_dir / f"calibrated-{index}"
    if job.worker == 0:
        took = [statistics.mean(times) for times in zip(*passes, strict=True)]
        aims = zip(paces, (FORWARD_S, BACKWARD_S), took, strict=True)
        note(job.run_dir, "paces", [max(0.01, pace + aim - s) for pace, aim, s in aims])
        done.touch()
    _await(done)
    paces[:] = notes(job.run_dir, "paces")[-1]


def _instrument(script: list[Line], paces: list[float], fact: dict[str, Any]) -> None:
    """Survivors keep a healthy worker's pace, so that their larger share does not count."""
    with torch.device("meta"):
        whole = Llama(SHAPE)
    blocks = [block for layer in whole.model.layers for block in (layer.self_attn, layer.mlp)]
    work = [0, *(sum(p.numel() for p in m.parameters()) for m in (*blocks, whole.lm_head))]

    def owing(backward: bool) -> Callable[..., None]:
        def owe(_: Any, pacer: Pacer, region: int) -> None:
            pacer._owed_s += paces[backward] * work[region] / sum(work)

        return owe

    def prepare(original: Any, job: ntp.Job, *arguments: Any) -> Any:
        line = script[job._runtime.member.progress.step]
        job.config.reshard.mode, fact["began"] = line.mode, time.monotonic()
        fact["mode"], work = line.mode, original(job, *arguments)
        fact["prepared"], count = time.monotonic(), line.batches
        assert len(work.batches) >= count
        held.clear()
        fact["stretches"] = []
        return replace(work, batches=work.batches[:count], sizes=work.sizes[:count])

    def transfer(original: Any, *arguments: Any) -> None:
        fact["moving"] = time.monotonic()
        original(*arguments)

    def squared_norm(original: Any, sync: GradientSync) -> torch.Tensor:
        result = original(sync)
        fact["summed"] = time.monotonic()
        legs = [leg for bucket in sync._buckets for leg in bucket._legs]
        fact["strays"] = sum(leg.outbox.nbytes for leg in legs)
        fact["reordered"] = sum(bucket.flat.nbytes for bucket in sync._buckets if bucket.reordered)
        return result

    def all_reduce(original: Any, *arguments: Any) -> Any:
        # So the next block's paced time starts before an edge's stages, as with a side stream.
        original(*arguments).wait()
        return SimpleNamespace(wait=lambda: None)

    def timed(key: str) -> Callable[..., None]:
        def call(original: Any, *arguments: Any) -> None:
            began = time.monotonic()
            original(*arguments)
            held[key] += time.monotonic() - began

        return call

    def pause(original: Any, pacer: Pacer) -> None:
        """A stretch between two of the replica's collectives: as it was, and with no transfer."""
        spent_s, owed_s = time.monotonic() - pacer._resumed, pacer._owed_s
        stretch = held["stalled"] + max(spent_s, owed_s), max(spent_s - held["beside"], owed_s)
        fact["stretches"].append((*stretch, held["stalled"]))
        held.clear()
        original(pacer)

    held: dict[str, float] = defaultdict(float)
    for kind in (Transfer, ThreadedTransfer):
        wrap(kind, "require", timed("stalled"))
        for name in ("prefetch", "pace", "flush"):
            wrap(kind, name, timed("beside"))
    wrap(Pacer, "stop_work", pause)
    wrap(Pacer, "all_reduce", all_reduce)
    wrap(Pacer, "before_forward", owing(backward=False))
    wrap(Pacer, "before_reducing", owing(backward=True))
    wrap(Meter, "read", lambda *_: (0.0, 0.0))  # or the controller would deal samples again
    wrap(ntp.Job, "_load", prepare)
    wrap(Transfer, "__init__", transfer)
    wrap(GradientSync, "squared_norm", squared_norm)


def wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _await(path: Path) -> Path:
    deadline = time.monotonic() + 600
    while not path.exists():
        assert time.monotonic() < deadline, f"{path.name} never came"
        time.sleep(0.05)
    return path


def _check_losses(model: Llama, steps: list[dict[str, Any]]) -> None:
    """All samples are the same one, so any layout and batch must train as one plain process."""
    optimizer = torch.optim.AdamW(model.parameters())
    for step in steps:
        loss = model(_SAMPLE[None], _SAMPLE[None]).loss
        assert abs(loss.item() - step["loss"]) < 1e-3, json.dumps(step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
