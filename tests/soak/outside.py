"""Jobs of several shapes, struck from outside: `python -m tests.soak.outside [SEED [FAULTS]]`.

Any process but a supervisor or the store may be killed or stopped, at any moment from launch to
exit. The disk of run.dir is slow, stuck or full for a while, and most jobs lose their stdout.
"""

import contextlib
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import torch
from safetensors.torch import load_file

from ntp.state.storage.export import export
from tests.soak import job
from tests.soak.reference import distance, one_process
from tests.support import launching
from tests.support.launching import descendants, read_events, shape, torchrun
from tests.support.parity import LONG_TOLERANCE

SHAPES = [
    ([], shape(2, 3)),
    ([], shape(1, 3)),
    ([], [*shape(2, 2), "layout.spares=1", "prometheus.port=0"]),
    (torchrun(4), shape(2, 2)),
    ([], [*shape(3, 2), "reshard.mode=blocking"]),
    ([], shape(3, 1)),
    ([], shape(2, 2, 2)),
    ([], shape(1, 2, 2)),
    ([], [*shape(2, 1, 3), "layout.spares=1"]),
    ([], [*shape(3, 2), "layout.state_copies=2"]),
    ([], [*shape(3, 2), "layout.sequence_parallel=true", "layout.state_copies=2"]),
    ([], [*shape(2, 2, 2), "layout.sequence_parallel=true"]),
]
RECOVERY = ["rejoin_after_s=0.1", "stable_after_s=0", "hang_timeout_s=6", "max_attempts=50"]
SETTINGS = ["run.dir=run", "run.device=cpu", "checkpoint.every=15"]
SETTINGS += [f"recovery.{setting}" for setting in (*RECOVERY, "slow_timeout_s=20")]
STRIKES = {"kill": 80, "kill several": 5, "stop": 7, "freeze": 1, "disk": 7}
DISKS = ("sound", "slow", "stuck", "full")  # as bad_disk.c counts them
MEAN_GAP_S, MOST_STRIKES, HANG_S = 0.25, 60, 180


class Striker:
    """One launch, and all that is done to it."""

    def __init__(self, draw, launcher, settings, library):
        self._draw, self._nested = draw, bool(launcher)
        self.struck, self.hurt, self._timers = Counter(), set(), []
        self._disk, self._disk_timer = os.open("disk", os.O_RDWR | os.O_CREAT), None
        self._set_disk("sound")
        paths = {"BAD_DISK": os.path.abspath("run"), "BAD_DISK_STATE": os.path.abspath("disk")}
        self._output = open("output", "ab")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, *launcher, job.__file__, *SETTINGS, *settings],
            stdout=subprocess.PIPE,
            stderr=self._output,
            env={**launching.command_environment(), **paths, "LD_PRELOAD": str(library)},
        )

    def run(self):
        """Returns once the launch has exited."""
        deadline = time.monotonic() + HANG_S
        launching.wait_until(Path("run/lock").exists, "the launch")  # its store is up by then
        launching.wait_until(self._targets, "a process")
        if self._draw.random() < 0.8:
            self._later(self._draw.uniform(0, 2), self._process.stdout.close)
        while self._process.poll() is None:
            if time.monotonic() > deadline:
                launching.kill_family(self._process.pid)
                raise AssertionError(f"the job in {Path.cwd()} hung")
            time.sleep(self._draw.expovariate(1 / MEAN_GAP_S))
            if self.struck.total() < MOST_STRIKES:
                self._strike(*self._draw.choices(list(STRIKES), STRIKES.values()))
        for timer in self._timers:
            timer.cancel()
            timer.join()
        self._process.stdout.close()
        self._output.close()
        os.close(self._disk)

    def _strike(self, kind):
        if kind == "disk":
            if not (self._disk_timer and self._disk_timer.is_alive()):
                self._set_disk(state := self._draw.choice(DISKS[1:]))
                seconds = self._draw.choice([0.5, 2, 8])
                self._disk_timer = self._later(seconds, self._set_disk, "sound")
                self.struck[f"a {state} disk"] += 1
            return
        targets = sorted(self._targets())
        count = self._draw.randint(2, 12) if kind == "kill several" else 1
        for pid in self._draw.sample(targets, min(count, len(targets))):
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                self.hurt |= {pid, _parent(pid)} if kind == "freeze" else {pid}
                os.kill(pid, signal.SIGKILL if kind.startswith("kill") else signal.SIGSTOP)
                if kind in ("stop", "freeze"):
                    self._later(self._draw.random() if kind == "stop" else 25, self._wake, pid)
        self.struck[kind] += bool(targets)

    def _targets(self):
        found = launching.all_but_the_store(self._process.pid)
        with contextlib.suppress(OSError):
            return {p for p in found if not self._nested or _parent(p) != self._process.pid}
        return set()

    def _wake(self, pid):
        if pid in descendants(self._process.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)

    def _set_disk(self, state):
        os.pwrite(self._disk, bytes([DISKS.index(state)]), 0)

    def _later(self, seconds, work, *arguments):
        self._timers.append(timer := threading.Timer(seconds, work, arguments))
        timer.start()
        return timer

    exit_code = property(lambda self: self._process.returncode)


def _parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def one_job(draw, launcher, settings, library, expected):
    """Returns what it met. Only a disk that refuses the last checkpoint may cost a launch."""
    met, hurt = Counter(), set()
    while True:
        Path("run/lock").unlink(missing_ok=True)
        (striker := Striker(draw, launcher, settings, library)).run()
        met, hurt = met + striker.struck, hurt | striker.hurt
        if striker.exit_code == 0:
            break
        error = Path("output").read_text().rpartition("ntp: error:")[2]
        full = striker.struck["a full disk"] and "No space left" in error.partition("\n")[0]
        assert full, f"the job in {Path.cwd()} failed: {error}"
        met["ended by a full disk, and resumed"] += 1
    assert export(Path("run"), Path("out"), print)["step"] == job.STEPS
    for weights in (torch.load("weights.pt"), load_file("out/model.safetensors")):
        assert distance(weights, expected) <= LONG_TOLERANCE, f"wrong weights in {Path.cwd()}"
    pids = {}
    for event in read_events("run", "worker", "lost"):
        who = event["worker"], event["incarnation"]
        if event["event"] == "worker":
            pids[who] = event["pid"]
        else:
            assert pids.get(who, 0) in {0, *hurt}, f"in {Path.cwd()}, nothing struck {event}"
    return met, distance(torch.load("weights.pt"), expected)


def main(seed=0, faults=1000):
    root, draw = Path(tempfile.mkdtemp(prefix="ntp-soak-")), random.Random(seed)
    library, source = root / "bad_disk.so", Path(__file__).with_name("bad_disk.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    expected, met, worst = one_process(job.build, job.STEPS, 0), Counter(), 0
    for index, (launcher, settings) in enumerate(itertools.cycle(SHAPES), 1):
        (folder := root / str(index)).mkdir()
        with contextlib.chdir(folder):
            more, gap = one_job(draw, launcher, settings, library, expected)
        shutil.rmtree(folder)
        met, worst = met + more, max(worst, gap)
        count = met.total() - met["ended by a full disk, and resumed"]
        print(f"{count} faults in {index} jobs; the weights are off by {worst:.1e}", flush=True)
        if count >= faults and index >= len(SHAPES):
            break
    print(", ".join(f"{name}: {times}" for name, times in met.most_common()))
    shutil.rmtree(root)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
