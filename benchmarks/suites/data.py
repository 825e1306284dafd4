"""Waiting for token files, and memory against the size of the corpus."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import ntp
from benchmarks.harness.common import SEQ_LEN, SHAPE, note, notes, settings, status_bytes, verdict
from ntp.recipe.llama import Llama
from ntp.recipe.tokens import TokenFile, pack


def train(job: ntp.Job) -> None:
    dataset, _ = pack([TokenFile.open(job.run_dir.parent / "10.bin", "uint16")], SEQ_LEN, 0)
    model = job.parallelize(Llama(SHAPE))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    asked = time.perf_counter()
    for step in job.steps(dataset, optimizer, count=31, global_batch=8, micro_batch=4):
        began = time.perf_counter()
        with step:
            for batch in step.batches:
                step.backward(model(**batch).loss)
        ended = time.perf_counter()
        # The worker that loads. The others' waits here also hold its lateness in the last step.
        if job.worker % job.config.layout.tp == 0 and step.index:
            note(job.run_dir, "waits", (began - asked) / (ended - asked))
        asked = time.perf_counter()


def peak_bytes(corpus: Path) -> int:
    """The sum of each process's peak resident memory, tokenizing included."""
    folder = corpus.with_name(f"run-{corpus.name}")
    overrides = [f"data.path={corpus}", f"data.cache_dir={corpus.parent}/cache", "model.vocab=2048"]
    command = [sys.executable, "-m", "ntp", "train", *settings(folder, 1, 2), *overrides]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peaks: dict[int, int] = {}
    deadline = time.monotonic() + 600
    while process.poll() is None and time.monotonic() < deadline:
        family = [process.pid]
        for pid in family:
            with contextlib.suppress(OSError):
                peaks[pid] = max(peaks.get(pid, 0), status_bytes(pid, "VmHWM"))
                family += map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
        time.sleep(0.05)
    process.kill()
    if process.wait():
        raise RuntimeError(f"{' '.join(command)} failed")
    return sum(sorted(peaks.values())[-5:])  # the launcher, two workers and their loaders


def measure(folder: Path) -> Iterator[str]:
    tokens = np.random.default_rng(0).integers(SHAPE.vocab, size=20_000_000, dtype="uint16")
    text = "".join(
        f"line {n} of a corpus that is only there for its size\n" for n in range(400_000)
    )
    for times in (1, 10):
        for name, block in ((f"{times}.bin", tokens.tobytes()), (f"{times}.txt", text.encode())):
            with (folder / name).open("wb") as file:
                file.writelines([block] * times)
    ntp.run(train, settings(folder / "waits", 2, 2))
    waits = [100 * wait for wait in notes(folder / "waits", "waits")]
    yield (
        f"percent of a step between steps, data included: mean {statistics.mean(waits):.2f}, "
        f"worst {max(waits):.2f}; {verdict(statistics.mean(waits), 1)}"
    )
    for kind in ("bin", "txt"):
        small, large = (folder / f"{times}.{kind}" for times in (1, 10))
        ratio = peak_bytes(large) / peak_bytes(small)
        sizes = " against ".join(f"{os.path.getsize(p) / 1e6:.0f}" for p in (large, small))
        yield f"peak memory with {sizes} MB of .{kind}: {ratio:.3f}; target: flat"
