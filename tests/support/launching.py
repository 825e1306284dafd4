"""Runs real jobs: forked from the test process, which is quick, or by a command."""

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import ntp
from tests.support import forking, threads

ROOT = Path(__file__).resolve().parents[2]
LOOP = ROOT / "tests/scripts/loop.py"
TIMEOUT_S = int(os.environ.get("NTP_TEST_TIMEOUT_S", 240))  # for a job that hangs
# Autograd gives the stand-in device a thread only in a process where it has never run.
_STAND_IN = {"--strict", "tests.scripts.parity"}
_commands = []


@dataclass
class Run:
    code: int
    output: str
    dir: Path

    def events(self, *kinds):
        return read_events(self.dir, *kinds)

    @property
    def degrees(self):
        return [tuple(event["degrees"]) for event in self.events("layout")]

    @property
    def stage_degrees(self):
        return [tuple(map(tuple, event["stage_degrees"])) for event in self.events("layout")]

    def succeeded(self, faults=None):
        """With `faults`, that many must have fired."""
        assert self.code == 0, self.output
        assert "never fired" not in self.output
        assert "Traceback" not in self.output, self.output
        assert faults is None or len(self.events("fault")) == faults
        return self

    def refused(self, *words):
        """One message, no traceback, and the exit code of bad input."""
        assert self.code == 2, self.output
        assert self.output.count("ntp: error:") == 1, self.output
        assert "Traceback" not in self.output, self.output
        for word in words:
            assert word in self.output


def read_events(folder, *kinds):
    path = Path(folder, "events.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    likely = (line for line in lines if any(f'"{kind}"' in line for kind in kinds))
    return [event for event in map(json.loads, likely) if event["event"] in kinds]


def read_warnings(folder):
    """Their messages, less the advice on saving, which any job may earn on a slow machine."""
    messages = (event["message"] for event in read_events(folder, "warning"))
    return [message for message in messages if not message.startswith("saving takes")]


def inject(*faults):
    """Each is (worker, step, phase), a kill, or a dict of all its fields."""
    keys = ("worker", "step", "phase")
    full = [f if isinstance(f, dict) else {"kind": "kill", **dict(zip(keys, f))} for f in faults]  # noqa: B905
    items = ("{" + ", ".join(f"{key}: {value}" for key, value in f.items()) + "}" for f in full)
    return f"faults.inject=[{', '.join(items)}]"


def shape(replicas, tp, stages=1):
    staged = [f"layout.stages={stages}"] * (stages > 1)
    return [f"layout.replicas={replicas}", f"layout.tp={tp}", *staged]


@dataclass
class Launched:
    process: multiprocessing.Process
    log: Path
    dir: Path

    def wait(self):
        self.process.join(TIMEOUT_S)
        hung = self.process.is_alive()
        if hung:
            ask_for_stacks(self.process.pid)
        self.process.kill()
        assert not hung, self.log.read_text() + (self.dir / "events.jsonl").read_text()[-9000:]
        return Run(self.process.exitcode, self.log.read_text(), self.dir)


def launch(train, *overrides, setup=None, name="run", processes=False):
    """Workers are threads, unless the test needs `processes`, as a stand-in for a device does."""
    processes = processes or any(key.startswith("run.device=") for key in overrides)
    return begin(train, *overrides, setup=setup, name=name, processes=processes).wait()


def begin(train, *overrides, setup=None, name="run", processes=True):
    """`setup` runs in the launching process first."""
    folder, log = Path(name).resolve(), Path(f"{name}.log")

    def main():
        os.setsid()  # Linux shares the cores by session, so another test's job cannot starve this
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for number in (1, 2):
            os.dup2(descriptor, number)
        forking.leave_pytest()
        if setup is not None:
            setup()
        run = ntp.run if processes else threads.run
        run(train, [f"run.dir={folder}", "run.device=cpu", *overrides])

    forking.merge_pages()
    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    return Launched(process, log, folder)


def command_environment():
    paths = ROOT, ROOT / "tests/support/site", os.environ.get("PYTHONPATH")
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}


def _heed_signals():
    """A job ignores what its parent does, and the tests may run under `&` or nohup."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def start(*arguments, python=sys.executable, fresh=False):
    """A command of Python's runs in a fork of this process, unless it must be `fresh`."""
    fresh = fresh or not _STAND_IN.isdisjoint(arguments)
    process = (subprocess.Popen if fresh else forking.Popen)(
        [python, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=command_environment(),
        start_new_session=True,
        preexec_fn=_heed_signals,
    )
    _commands.append(process)
    return process


def end_leftovers():
    """A failed test's job may be endless, and would slow every later test."""
    for process in multiprocessing.active_children():
        kill_family(process.pid)
    while _commands:
        if (process := _commands.pop()).poll() is None:
            kill_family(process.pid)
            process.wait()


def kill_family(pid, last_words=lambda: None):
    """It and all that it started, at once. They may first be asked for `last_words`."""
    family = {pid, *descendants(pid)}
    last_words()
    family |= descendants(pid)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for member in family:
            with contextlib.suppress(ProcessLookupError):
                os.kill(member, number)


def ask_for_stacks(pid):
    for member in (*descendants(pid), pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(member, signal.SIGUSR2)
        time.sleep(0.2)


def finish(process, folder="run", timeout_s=TIMEOUT_S):
    try:
        output, _ = process.communicate(timeout=timeout_s)
    except subprocess.TimeoutExpired:
        kill_family(process.pid, lambda: ask_for_stacks(process.pid))
        raise AssertionError(f"it hung:\n{process.communicate(timeout=10)[0]}") from None
    return Run(process.returncode, output, Path(folder).resolve())


def command(*arguments, folder="run", fresh=False):
    return finish(start(*arguments, fresh=fresh), folder)


def torchrun(workers):
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={workers}", *local]


def wait_until(condition, what, timeout_s=120):
    deadline, pause_s = time.monotonic() + timeout_s, 0.005
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(pause_s := min(0.05, 1.2 * pause_s))
    return result


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def descendants(pid):
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
        except OSError:
            continue
    found = {pid}
    while more := {child for child, parent in parents.items() if parent in found} - found:
        found |= more
    return found - {pid}


def all_but_the_store(supervisor):
    """Its live descendants."""

    def is_store(pid):
        with contextlib.suppress(OSError):
            return any(
                "tcpstore" in x.read_text() for x in Path(f"/proc/{pid}/task").glob("*/comm")
            )

    return {pid for pid in descendants(supervisor) if alive(pid) and not is_store(pid)}


def fault(kind, worker, step, **more):
    return {"kind": kind, "worker": worker, "step": step, **more}


def restores(run):
    return [(e["restored"], e["step"]) for e in run.events("layout") if e["restored"]]


def saved_steps(folder="run"):
    return sorted(path.name for path in Path(folder, "checkpoints").glob("step-*"))
