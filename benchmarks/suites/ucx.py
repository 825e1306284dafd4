"""State transfer by UCX, beside collectives: a worker returns, and gets 1 GB from one source."""

import contextlib
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import ntp
from benchmarks.harness import scripted_job
from benchmarks.harness.common import Figure, events, note, notes, ratio, settings
from benchmarks.suites import overlap
from ntp.cli import operate
from ntp.comm.reads import ReadGroup
from ntp.job.generation import Generation
from ntp.recipe.llama import Llama, Shape
from ntp.state.transfer.reshard import Transfer
from ntp.state.transfer.threaded import ThreadedTransfer
from ntp.waiting import poll_until

SHAPE = Shape(vocab=4096, hidden=1024, layers=5, heads=16, kv_heads=4, channels=4096)
_RETURNS = 4
_PASSES, _PASS_S = 4, 0.5  # of an overlapped return's step, in which a device would compute
# For each: `reshard.transport`, and `UCX_TLS`.
_WAYS = {"collectives": ("collective", "all"), "UCX": ("ucx", "all"), "UCX on TCP": ("ucx", "tcp")}
_TIMES = "held_s", "cpu_s", "beside_s"
Returns = list[list[dict[str, float]]]  # for each, the source's facts and the reader's


def source(folder: Path) -> Iterator[Figure | str]:
    """The time that the source's training thread spends in the transfer's calls."""
    found = {way: [own for own, _ in _run(folder, way, "overlapped")] for way in _WAYS}
    for way, facts in found.items():
        held, cpu, beside = (statistics.mean(x[key] for x in facts) for key in _TIMES)
        yield (
            f"{way}: the source's training thread is held for {1000 * held:.0f} ms, and computes "
            f"for {1000 * cpu:.0f}; its transfer's thread computes for {1000 * beside:.0f}"
        )
        if way != "collectives":
            held_s = ([x["held_s"] for x in side] for side in (facts, found["collectives"]))
            name = f"the source's training thread, {way} over collectives"
            yield Figure(name, *ratio(*held_s), at_most=0.2, plot="ratio")


def blocking(folder: Path) -> Iterator[Figure | str]:
    """From when both ends can begin until both have finished."""
    found = {way: _run(folder, way, "blocking") for way in _WAYS}

    def since(moment: str, way: str) -> list[float]:
        return [max(x["ended"] for x in both) - max(x[moment] for x in both) for both in found[way]]

    for way in _WAYS:
        alone, whole = (statistics.mean(since(moment, way)) for moment in ("began", "entered"))
        yield f"{way}: {alone:.3f} s; {whole:.3f} s with its groups, connections and new tensors"
        if way != "collectives":
            times = since("began", way), since("began", "collectives")
            name = f"a blocking transfer of 1 GB, {way} over collectives"
            yield Figure(name, *ratio(*times), at_most=1, plot="ratio")


def hidden(folder: Path) -> Iterator[Figure | str]:
    """Over TCP, since UCX would otherwise go round the namespaces' limited links."""
    with mock.patch.dict(os.environ, UCX_TLS="tcp"):
        yield from overlap.transfer(folder, "reshard.transport=ucx", pairs=2)


def _run(folder: Path, way: str, mode: str) -> Returns:
    folder, (transport, transports) = folder / way, _WAYS[way]
    overrides = [
        *settings(folder, 2, 1),
        *(f"reshard.transport={transport}", f"reshard.mode={mode}", "stragglers.steps=0"),
        *("snapshot.every=0", "checkpoint.every=0", "audit.every=0", "loader.prefetch=0"),
    ]
    with mock.patch.dict(os.environ, UCX_TLS=transports):
        ntp.run(_train, overrides)
    moved = [event["moved_bytes"] for event in events(folder, "layout") if event["moved_bytes"]]
    assert len(moved) == _RETURNS and all(1e9 <= size < 1.05e9 for size in moved), moved
    facts = sorted(notes(folder, "facts"), key=lambda fact: (fact["step"], fact["worker"]))
    return [facts[index : index + 2] for index in range(0, len(facts), 2)]


def _train(job: ntp.Job) -> None:
    """Worker 1 is drained in each even step, and restored in each odd one."""
    with torch.device("meta"):
        model = Llama(SHAPE)
    job.parallelize(model, init=Llama.init_weights)
    optimizer, fact = torch.optim.AdamW(model.parameters(), fused=True), _instrument()
    data = [{"input_ids": x, "labels": x} for x in torch.randint(SHAPE.vocab, (8, 2))]
    paced = job.config.reshard.mode == "overlapped"
    count, batch = 2 * _RETURNS + 1, lambda index: 2 * (_PASSES if paced and index % 2 == 0 else 1)
    for step in job.steps(data, optimizer, count=count, global_batch=batch, micro_batch=1):
        with step:
            for samples in step.batches:
                began = time.monotonic()
                step.backward(model(**samples).loss)
                if paced and "began" in fact:
                    time.sleep(max(0, began + _PASS_S - time.monotonic()))
            if job.worker == 0 and step.index < count - 1:
                operate.request(job.run_dir, 1, drain=step.index % 2 == 0)
                assert poll_until(lambda: job._runtime.client.record.state != "run", 60)
        if "began" in fact:
            times = {key: fact[key] for key in _TIMES}
            note(job.run_dir, "facts", {**times, **fact, "step": step.index, "worker": job.worker})
        fact.clear()


def _instrument() -> Counter[str]:
    fact: Any = Counter()
    inside = []

    @contextlib.contextmanager
    def held() -> Iterator[None]:
        began, cpu = time.monotonic(), time.thread_time()
        inside.append(True)
        yield
        inside.pop()
        if not inside:
            fact.update(held_s=time.monotonic() - began, cpu_s=time.thread_time() - cpu)

    @contextlib.contextmanager
    def beside() -> Iterator[None]:
        cpu = time.thread_time()
        yield
        fact.update(beside_s=time.thread_time() - cpu)

    @contextlib.contextmanager
    def moment(before: str | None, after: str | None) -> Iterator[None]:
        if before:
            fact[before] = time.monotonic()
        yield
        if after:
            fact[after] = time.monotonic()

    calls = "__init__", "require", "prefetch", "pace", "flush", "release", "finish"
    for owner in (Transfer, ThreadedTransfer):
        for name in calls:
            _around(owner, name, held)
        _around(owner, "finish", lambda: moment(None, "ended"))
    for name in ("__init__", "close"):
        _around(ReadGroup, name, held)
    _around(ThreadedTransfer, "_work", beside)
    _around(Transfer, "__init__", lambda: moment("began", None))
    _around(Generation, "__init__", lambda: moment("entered", None))
    return fact


def _around(owner: type, name: str, context: Callable[[], Any]) -> None:
    def call(original: Any, *arguments: Any) -> Any:
        with context():
            return original(*arguments)

    scripted_job.wrap(owner, name, call)
