"""The ways to start a job, and the ways that it can be made to stop."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.launching import (
    LOOP,
    ROOT,
    alive,
    command,
    descendants,
    finish,
    inject,
    read_events,
    shape,
    start,
    torchrun,
    wait_until,
)
from tests.support.sweeps import sweep

KILL = [inject((0, 2, "backward")), "recovery.rejoin_after_s=0", "--regrow"]


@pytest.mark.parametrize("name", sweep(["python", "torchrun", "exec"], "exec"))
def test_the_same_script_under_python_and_torchrun(name):
    ways = {
        "python": ([LOOP], [(2, 2), (1, 2), (2, 2)]),
        "torchrun": ([*torchrun(4), LOOP], [(2, 2), (1, 2), (2, 2)]),
        "exec": ([LOOP, "run.start=exec"], [(2,), (1,), (2,)]),
    }
    plain = command(LOOP, "run.dir=plain", *shape(1, 1), folder="plain").succeeded()
    way, degrees = ways[name]
    run = command(*way, f"run.dir={name}", *shape(len(degrees[0]), 2), *KILL, folder=name)
    assert run.succeeded(1).degrees == degrees
    started = run.events("worker")
    assert sorted(e["worker"] for e in started) == [0, *range(sum(degrees[0]))], "one restart"
    returned = set(map(int, re.findall(r"returned in (\d+)", run.output)))
    assert len(returned) == (4 if name == "torchrun" else 1)
    assert returned.isdisjoint(event["pid"] for event in started)
    weights = [torch.load(folder / "weights.pt") for folder in (run.dir, plain.dir)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-3)


def test_torchrun_with_the_wrong_worker_count_says_so_once():
    run = command(*torchrun(2), "-m", "ntp", "train", "run.dir=run", *shape(2, 2))
    assert run.code != 0
    assert run.output.count("needs 4 workers, but torchrun started 2") == 1
    assert not run.dir.exists()


def running(*arguments, replicas=2):
    process = start(*arguments, "run.dir=run", *shape(replicas, 2), "recovery.rejoin_after_s=null")
    wait_until(lambda: read_events("run", "step") or process.poll() is not None, "a step")
    return process, descendants(process.pid)


def assert_gone(pids):
    wait_until(lambda: not any(map(alive, pids)), "every process to end")


@pytest.mark.parametrize("way", [[], torchrun(2)], ids=["python", "torchrun"])
def test_ctrl_c_leaves_no_process(way):
    process, family = running(*way, LOOP, "--forever", "--children", replicas=1)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal sends it
    run = finish(process)
    assert run.code == 130 or (way and run.code)
    assert run.events("end")[0]["reason"] == "stopped by SIGINT"
    assert way or "Traceback" not in run.output
    assert_gone(family)


def test_killed_processes_take_their_children_with_them():
    shared_before = set(os.listdir("/dev/shm"))
    process, family = running(LOOP, "--forever", "--children")
    victim = read_events("run", "worker")[0]["pid"]
    children = descendants(victim)
    assert len(children) == 3  # ntp's loader, the user's, and a command
    os.kill(victim, signal.SIGKILL)
    assert_gone(children)
    wait_until(lambda: sum(read_events("run", "step")[-1]["degrees"]) == 3, "the recovery")
    process.kill()
    finish(process)
    assert_gone(family)
    # Another test's job may have a file there for a moment.
    wait_until(lambda: set(os.listdir("/dev/shm")) <= shared_before, "/dev/shm to be as before")


def test_the_job_outlives_its_controller_and_ends_with_its_store():
    process, family = running(LOOP, "--forever")
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    os.kill(int(children[1]), signal.SIGKILL)
    wait_until(lambda: read_events("run", "controller"), "a new controller")
    os.kill(read_events("run", "worker")[0]["pid"], signal.SIGKILL)
    wait_until(lambda: sum(read_events("run", "step")[-1]["degrees"]) == 3, "the recovery")
    os.kill(int(children[0]), signal.SIGKILL)
    run = finish(process)
    assert run.code == 1 and "store at 127.0.0.1" in run.output and "Traceback" not in run.output
    assert_gone(family)


def test_importing_and_help_need_no_torch():
    code = "import sys, ntp, ntp.cli.main; ntp.Config(); assert 'torch' not in sys.modules"
    assert command("-c", code, fresh=True).code == 0
    assert "key=value" in command("-m", "ntp", "train", "--help", fresh=True).output
    settings = json.loads(command("-m", "ntp", "train", "--json", "model=small").output)
    assert settings["model"]["hidden"] == 512


def test_a_wheel_trains_outside_the_checkout():
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target=site"]
    subprocess.run(
        [*pip, "--no-compile", "--disable-pip-version-check", ROOT], check=True, capture_output=True
    )
    code = (
        "import sys; sys.path.insert(0, 'site'); sys.modules['transformers'] = None\n"
        "import ntp.cli.main, ntp.config.loading as loading\n"
        "assert loading.config_dir().parent.parent.name == 'site'\n"
        "ntp.cli.main.main()"
    )
    arguments = ["train", "optim=sgd", "train.steps=2", "data.seq_len=8", *shape(1, 2)]
    command("-c", code, *arguments, fresh=True).succeeded()
    command("-m", "ntp", *arguments).succeeded()  # which must choose another folder
    assert [len(read_events(folder, "step")) for folder in Path("runs").iterdir()] == [2, 2]


def test_the_demo(monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    shorter = ["train.steps=46", "data.seq_len=16", "model.layers=1", "recovery.rejoin_after_s=0"]
    run = finish(start(ROOT / "launch/demo.sh", "run.dir=run", *shorter, python="bash")).succeeded(
        1
    )
    assert run.degrees == [(8, 8), (8, 7), (8, 8)]
    steps = run.events("step")
    assert steps[-1]["loss"] < steps[0]["loss"] - 2

    def pattern(line):
        return re.sub(
            r"(\\ )+", r" +", re.sub(r"\d[\d,]*(\\\.\d+)?(e\\-\d+)?", r"\\S+", re.escape(line))
        )

    shown = (ROOT / "README.md").read_text().split("```text\n")[1].split("```")[0].splitlines()
    assert any("lost" in line for line in shown) and any("goodput" in line for line in shown)
    for line in shown:
        if line != "..." and "runs/" not in line:
            assert re.search(pattern(line), run.output), f"the README has drifted: {line}"
