"""The contenders that survive a kill, and the record of one job's commits and kills."""

import contextlib
import itertools
import json
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import ntp
from benchmarks.baselines import torchft_loop
from benchmarks.harness import sandbox
from benchmarks.harness.common import note, settings
from benchmarks.harness.workload import CLIP, LR, Marks, Workload
from ntp.launcher.child import Child

NTP, RESTART, FORKED = "ntp", "torchrun", "torchrun by fork"
TORCHFT, TUNED = "torchft", "tuned torchft"


def _ntp(load: Workload, folder: Path) -> None:
    model = load.model()

    def train(job: ntp.Job) -> None:
        optimizer = torch.optim.AdamW(job.parallelize(model).parameters(), lr=LR)
        marks = Marks(folder, job.worker, model)
        sizes = {"global_batch": load.global_batch, "micro_batch": load.micro_batch}
        options = {"count": load.steps, "clip": CLIP, "shuffle": False}
        for step in job.steps(load.dataset, optimizer, **sizes, **options):
            marks.begin()
            with step:
                for batch in step.batches:
                    step.backward(model(**batch).loss)
            if step.committed:
                marks.commit(step.index, step.loss, load.global_batch, min(job.degrees) == load.tp)

    overrides = [f"recovery.rejoin_after_s={load.out_s}", "recovery.stable_after_s=0"]
    overrides += [f"pace.sample_s={load.sample_s or 'null'}", "power.driver=none"]
    ntp.run(train, [*settings(folder / "run", load.replicas, load.tp), *overrides])


def _torchrun(load: Workload, folder: Path, *options: str) -> None:
    sandbox.tune_worker()
    script = Path(__file__).parents[1] / "baselines/restart.py"
    os.environ["PYTHONPATH"] = str(script.parents[1])
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={load.workers}"]
    command += ["--standalone", "--max-restarts=1000", "--monitor-interval=0.01", *options]
    os.execv(sys.executable, [*command, str(script), load.dumps(), str(folder)])


CONTENDERS: dict[str, Callable[[Workload, Path], None]] = {
    NTP: _ntp,
    RESTART: _torchrun,
    FORKED: lambda load, folder: _torchrun(load, folder, "--run-path", "--start-method=fork"),
    TORCHFT: lambda load, folder: torchft_loop.launch(load, folder, torchft_loop.Timeouts()),
    TUNED: lambda load, folder: torchft_loop.launch(load, folder, torchft_loop.TUNED),
}


@dataclass(frozen=True)
class Commit:
    """One step, from the marks of its workers. Each moment is that of the last to reach it."""

    step: int
    began: float
    computing: float
    time: float
    loss: float
    samples: int
    whole: bool
    pids: frozenset[int]


class History:
    def __init__(self, marks: list[dict[str, Any]], kills: list[float]) -> None:
        self.marks, self.kills = marks, kills

    @property
    def commits(self) -> list[Commit]:
        """In order. A step that a restart takes again is there twice."""
        tries: list[list[dict[str, Any]]] = []
        latest: dict[int, list[dict[str, Any]]] = {}
        for mark in self.marks:
            marks = latest.get(mark["step"])
            if marks is None or mark["began"] > marks[0]["time"]:
                tries.append(marks := [])
                latest[mark["step"]] = marks
            marks.append(mark)
        return [
            Commit(
                marks[0]["step"],
                *(max(mark[key] for mark in marks) for key in ("began", "computing", "time")),
                statistics.fmean(mark["loss"] for mark in marks),
                marks[0]["samples"],
                marks[0]["whole"],
                frozenset(mark["pid"] for mark in marks),
            )
            for marks in tries
        ]

    def step_s(self, whole: bool) -> float:
        """An ordinary step, with all workers or with some out."""
        pairs = itertools.pairwise(self.commits)
        return statistics.median(b.time - a.time for a, b in pairs if a.whole == b.whole == whole)

    def resumed(self, kill: float) -> Commit | None:
        """The first commit that owes nothing to the victim."""
        commits = self.commits
        pids = set().union(*(commit.pids for commit in commits if commit.time < kill))
        later = (commit for commit in commits if commit.computing > kill)
        return next((c for c in later if not c.whole or c.pids - pids), None)

    def losses(self, exact: bool) -> dict[int, float]:
        """Where a kill changes the training, of the steps before the first one only."""
        end = self.commits[-1].began if exact or not self.kills else self.kills[0]
        clear = [c for c in self.commits if c.time < end and not self._torn(c)]
        return {commit.step: commit.loss for commit in clear}

    def _torn(self, commit: Commit) -> bool:
        """A kill may have come between its workers' marks."""
        return any(commit.began < kill < commit.time + 0.1 for kill in self.kills)


class Trial(History):
    """A running job."""

    def __init__(self, job: Child, folder: Path) -> None:
        super().__init__([], [])
        self._job, self._folder, self._read = job, folder, 0

    def wait(self, done: Callable[[], object], what: str) -> None:
        sandbox.until(self._job, lambda: self._refresh() and done(), what, poll_s=0.25)

    def wait_whole(self, steps: int) -> None:
        """For that many steps in a row with all workers, since the last kill's effects."""

        def done() -> bool:
            first = self.resumed(self.kills[-1]) if self.kills else self.commits[0]
            last = [c for c in self.commits if first and c.time >= first.time][-steps - 1 :]
            return len(last) > steps and all(commit.whole for commit in last)

        self.wait(done, "it had all its workers")

    def kill(self, worker: int) -> None:
        pid = next(mark["pid"] for mark in reversed(self.marks) if mark["worker"] == worker)
        self.kills.append(time.monotonic())
        os.kill(pid, signal.SIGKILL)
        note(self._folder, "kills", {"worker": worker, "time": self.kills[-1]})

    def _refresh(self) -> bool:
        with contextlib.suppress(FileNotFoundError), (self._folder / "marks").open() as file:
            file.seek(self._read)
            for line in file.read().split("\n")[:-1]:
                self.marks.append(json.loads(line))
                self._read += len(line) + 1
        return bool(self.marks)


@contextlib.contextmanager
def trial(name: str, load: Workload, folder: Path) -> Iterator[Trial]:
    with sandbox.running(lambda: CONTENDERS[name](load, folder), folder) as job:
        yield Trial(job, folder)
