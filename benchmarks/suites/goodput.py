"""What the accounting and the sinks cost a step."""

import itertools
import multiprocessing
import os
import re
import statistics
import threading
import time
import timeit
from collections.abc import Iterator
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import torch

import ntp
from benchmarks.harness.common import Figure, estimate, events, settings
from ntp.hardware.timer import Timer
from ntp.job import stopwatch
from ntp.recipe.llama import Llama, Shape

_open = build_opener(ProxyHandler({})).open


def _train(job: ntp.Job) -> None:
    model = job.parallelize(Llama(Shape(50, 16, 1, 4, 2, 24)))
    optimizer = torch.optim.AdamW(model.parameters())
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (32, 8))]
    for step in job.steps(data, optimizer, count=100, global_batch=2, micro_batch=1):
        with step:
            for batch in step.batches:
                step.backward(model(**batch).loss)
            time.sleep(0.1)
        if job.is_leader and job.config.wandb.project:
            assert not job.goodput > 1


def _launch(overrides: list[str], said: Path) -> None:
    os.dup2(os.open(said, os.O_WRONLY), 2)
    ntp.run(_train, overrides)


def measure(folder: Path) -> Iterator[Figure]:
    """Short steps, where the same cost for each step is easier to see than in one of a second."""
    os.environ["WANDB_MODE"] = "offline"
    means: dict[bool, list[float]] = {False: [], True: []}
    for turn, on in enumerate((False, True, True, False) * 2):
        run, said = folder / f"job-{turn}", folder / f"job-{turn}.txt"
        overrides = settings(run, 2, 1) + ["wandb.project=benchmark", "prometheus.port=0"] * on
        said.touch()
        job = multiprocessing.get_context("fork").Process(target=_launch, args=(overrides, said))
        job.start()
        over = threading.Event()
        scraper = threading.Thread(target=_scrape, args=(said, over))
        scraper.start()
        job.join()
        over.set()
        scraper.join()
        assert job.exitcode == 0 and "warning" not in said.read_text(), said.read_text()
        assert bool(list(run.glob("wandb/offline-run-*"))) == on
        times = [step["time"] for step in events(run, "step")][30::10]  # once the sinks are up
        means[on] += [100 * (b - a) for a, b in itertools.pairwise(times)]
    added = [a - b for a, b in zip(means[True], means[False], strict=True)]
    name = "ms that all sinks add to a step (5 is 0.5% of a second)"
    yield Figure(name, *estimate(added, statistics.fmean), at_most=5)
    yield Figure("ms a step in the stopwatch, which is always on", _stopwatch_s() * 1e3)


def _scrape(said: Path, over: threading.Event) -> None:
    while not over.wait(1):
        if found := re.search(r"metrics are at (\S+)", said.read_text()):
            try:
                _open(found[1], timeout=5).read()
            except OSError:
                return


def _stopwatch_s() -> float:
    watch = stopwatch.Stopwatch(Timer(torch.device("cpu"), paced=False).mark)

    def step() -> None:
        for cause in (stopwatch.LOOP, stopwatch.STEP) * 2:
            watch.switch(cause)
        for cause in (stopwatch.DATA, stopwatch.CHECKPOINT) * 2:
            with watch.on(cause):
                pass
        watch.hear(watch.ballot())
        watch.lap(stopwatch.STEP)

    return timeit.timeit(step, number=10_000) / 10_000
