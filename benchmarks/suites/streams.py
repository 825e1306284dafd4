"""Streams of parquet files, by Hugging Face's `datasets`: waiting, memory and resuming."""

import functools
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ntp
from benchmarks.harness.common import (
    SEQ_LEN,
    SHAPE,
    Figure,
    estimate,
    note,
    notes,
    ratio,
    settings,
    status_bytes,
)
from ntp.recipe.llama import Llama, Shape

SHARD_ROWS, ROW_CHARS = 1500, 2000
BATCH, STEPS, RESUMES = 500, 8, 12


def corpus(folder: Path, shards: int, tokens: int) -> Any:
    """Random text, whose first bytes are a sample's ids."""
    import datasets
    import pyarrow as pa
    import pyarrow.parquet as pq

    paths = [str(folder / f"{shard:03d}.parquet") for shard in range(shards)]
    for shard, path in enumerate(paths):
        if not os.path.exists(path):
            rows = np.random.default_rng(shard).integers(97, 123, (SHARD_ROWS, ROW_CHARS), "uint8")
            pq.write_table(pa.table({"text": [row.tobytes().decode() for row in rows]}), path)

    def tokenize(row: dict[str, str]) -> dict[str, list[int]]:
        ids = list(row["text"][:tokens].encode())
        return {"input_ids": ids, "labels": ids}

    return datasets.IterableDataset.from_parquet(paths).map(tokenize, remove_columns=["text"])


def timed_steps(stream: Any, job: ntp.Job) -> None:
    model = job.parallelize(Llama(SHAPE))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    asked = time.perf_counter()
    for step in job.steps(stream, optimizer, count=21, global_batch=8, micro_batch=4):
        began = time.perf_counter()
        with step:
            step.run(lambda batch: model(**batch).loss)
        ended = time.perf_counter()
        # Those that read and receive. The others' waits also hold their lateness in the last step.
        if job.worker % job.config.layout.tp == 0 and step.index:
            note(job.run_dir, "waits", 100 * (began - asked) / (ended - asked))
        asked = time.perf_counter()


def waiting(folder: Path) -> Iterator[Figure]:
    stream = corpus(folder, 2, SEQ_LEN)
    for streams in (1, 2):
        run = folder / f"run-{streams}"
        options = [*settings(run, 2, 2), f"loader.streams={streams}", "checkpoint.every=0"]
        ntp.run(functools.partial(timed_steps, stream), options)
        mean = estimate(notes(run, "waits"), statistics.fmean)
        yield Figure(f"percent of a step between steps, loader.streams={streams}", *mean, at_most=1)


def long_steps(stream: Any, count: int, job: ntp.Job) -> None:
    """A tiny model, so that it is the stream that takes time and memory."""
    model = job.parallelize(Llama(Shape(128, 8, 1, 2, 2, 8)))
    optimizer = torch.optim.AdamW(model.parameters())
    began, peak = time.perf_counter(), 0
    for step in job.steps(stream, optimizer, count=count, global_batch=BATCH, micro_batch=BATCH):
        if began:
            note(job.run_dir, "starts", time.perf_counter() - began)
            began = 0
        with step:
            step.run(lambda batch: model(**batch).loss)
        family = [os.getpid()]
        for task in Path("/proc/self/task").glob("*/children"):
            family += map(int, task.read_text().split())
        peak = max(peak, sum(status_bytes(pid, "VmHWM") for pid in family))
    note(job.run_dir, "peaks", peak)


def resuming(folder: Path) -> Iterator[Figure]:
    """Each job trains through most of its corpus, and is then resumed for one step."""
    streams = {times: corpus(folder, 4 * times, 4) for times in (1, 10)}
    runs = {times: folder / f"run-{times}" for times in streams}
    for again in (False, *[True] * RESUMES):
        for times, stream in streams.items():
            train = functools.partial(long_steps, stream, times * STEPS + again)
            ntp.run(train, [*settings(runs[times], 1, 1), *["checkpoint.every=0"] * again])
    small, large = (notes(run, "peaks")[0] for run in runs.values())
    yield Figure("peak memory of a worker and its loaders, at ten times the corpus", large / small)
    near, far = (notes(run, "starts")[1:] for run in runs.values())
    yield Figure(f"seconds to resume at sample {STEPS * BATCH:,}", statistics.fmean(near))
    yield Figure("time to resume at ten times that, over it", *ratio(far, near), at_most=1)
