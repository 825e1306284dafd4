"""What the accounting and the sinks cost: in a step, in a long report, and in a refresh."""

import itertools
import json
import multiprocessing
import os
import random
import re
import statistics
import subprocess
import sys
import threading
import time
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any
from urllib.request import ProxyHandler, build_opener

import torch

import ntp
from benchmarks.harness.common import Figure, estimate, events, settings
from ntp.hardware.timer import Timer
from ntp.job import stopwatch
from ntp.recipe.llama import Llama, Shape

REPLICAS, TP = 16, 72
STEPS_BETWEEN_FAULTS = 1000
_open = build_opener(ProxyHandler({})).open


def measure(folder: Path) -> Iterator[Figure]:
    yield from _reports(folder)
    yield from _refresh(folder / "1000000")
    yield from _sinks(folder)


class _Writer:
    """A made-up log of 16 x 72 workers, with every field that a job writes."""

    def __init__(self, file: IO[str], step: int = 0) -> None:
        self._file, self._rng, self._step = file, random.Random(0), step
        self._now, self._degrees = 1.8e9 + 1.02 * step, [TP] * REPLICAS

    def write(self, kind: str, after: float, **fields: Any) -> None:
        self._now += after
        self._file.write(json.dumps({"event": kind, "time": self._now, **fields}) + "\n")

    def layout(self, generation: int, out: int | None) -> None:
        rows = (range(r * TP, (r + 1) * TP) for r in range(REPLICAS))
        seats = [[None if worker == out else worker for worker in row] for row in rows]
        self._degrees = [TP - row.count(None) for row in seats]
        reason = f"worker {out} lost (killed by SIGKILL)" if out is not None else "it returned"
        fields = {"generation": generation, "degrees": self._degrees, "step": self._step}
        fields |= {"moved_bytes": 10**10, "lost_steps": 0, "restored": None, "seats": seats}
        self.write("layout", 0.5, reason=reason if generation else "start", idle=[], **fields)

    def steps(self, count: int) -> None:
        draw = self._rng.random
        for self._step in range(self._step, self._step + count):  # noqa: B020
            spent = {"productive_s": round(1 + draw() / 50, 6), "recovery_s": 0.0}
            spent |= {f"{x}_s": round(draw() / 500, 6) for x in ("data", "checkpoint", "loop")}
            fields = {"step": self._step, "generation": 0, "degrees": self._degrees}
            fields |= {"loss": 2 + 60 / (10 + self._step**0.5) + draw() / 9, "grad_norm": draw()}
            fields |= {"tokens": 2**22, "samples": 512, "skipped": False, "received_bytes": 0}
            self.write("step", sum(spent.values()), **fields, duration_s=1 + draw() / 50, **spent)
        self._step += 1

    def run(self, count: int) -> None:
        self.write("start", 0, format=1, config={"layout": {"replicas": REPLICAS, "tp": TP}})
        self.layout(0, None)
        for fault in range(count // STEPS_BETWEEN_FAULTS):
            worker = self._rng.randrange(REPLICAS * TP)
            self.steps(STEPS_BETWEEN_FAULTS - 200)
            self.write("lost", 0.5, worker=worker, reason="killed by SIGKILL", silent_s=0)
            self.layout(2 * fault + 1, worker)
            self.steps(200)
            self.write("worker", 0, worker=worker)
            self.layout(2 * fault + 2, None)


def _ntp(*arguments: object) -> tuple[float, float]:
    """Seconds, and peak MB. A child's rusage would count this process's memory before the exec."""
    code = "from ntp.cli.main import main; import sys; main(); assert 'torch' not in sys.modules; "
    code += "print(open('/proc/self/status').read())"
    began = time.monotonic()
    output = subprocess.check_output([sys.executable, "-c", code, *map(str, arguments)], text=True)
    return time.monotonic() - began, int(re.findall(r"VmHWM:\s*(\d+)", output)[-1]) * 1024 / 1e6


def _reports(folder: Path) -> Iterator[Figure]:
    seconds = {}
    for count in (1000, 100_000, 1_000_000):
        (run := folder / str(count)).mkdir()
        with (run / "events.jsonl").open("w") as file:
            _Writer(file).run(count)
        seconds[count], peak = _ntp("report", run, "--html", run / "report.html")
    took, page = seconds[count], (run / "report.html").stat().st_size / 1e6
    log = (run / "events.jsonl").stat().st_size / 1e6
    yield Figure(f"seconds for the page of a million steps, in {log:.0f} MB", took, at_most=15)
    yield Figure("its peak memory, MB", peak, at_most=500)
    yield Figure("its size, MB", page, at_most=10)
    growth = (took - seconds[1000]) / 999_000 / ((seconds[100_000] - seconds[1000]) / 99_000)
    yield Figure("time for each step, at a million over that at 100,000", growth)
    yield Figure(
        "seconds for 1,000 steps as text, without torch", _ntp("report", folder / "1000")[0]
    )


def _refresh(run: Path) -> Iterator[Figure]:
    command = [sys.executable, "-m", "ntp", "dashboard", str(run), "--port=0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout is not None
            url, log = json.loads(server.stdout.readline())["url"], run / "events.jsonl"

            def read() -> int:
                return int(Path(f"/proc/{server.pid}/io").read_text().split()[1])

            _open(f"{url}view.json").read()
            times, size, before = [], log.stat().st_size, read()
            for turn in range(20):
                with log.open("a") as file:
                    _Writer(file, 10**6 + 10 * turn).steps(10)
                began = time.monotonic()
                sent = len(_open(f"{url}view.json").read())
                times.append(time.monotonic() - began)
            added, taken = (log.stat().st_size - size) / 20, (read() - before) / 20
        finally:
            server.kill()
    yield Figure(f"bytes that a refresh reads after a million steps, with {added:.0f} new", taken)
    yield Figure("kB that it sends", sent / 1e3)
    yield Figure("ms that it takes", 1000 * statistics.median(times))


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


def _sinks(folder: Path) -> Iterator[Figure]:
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
