"""What runs `make gpu-demo` and its like: time limits, failures, and the choice of a shape."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from gpu import demo
from gpu.__main__ import run_tests
from gpu.runner import Outcome, Runner
from tests.support import nccl_log
from tests.support.launching import ROOT, Run, alive, wait_until

STUBBORN = """
import signal, subprocess, time
signal.signal(signal.SIGINT, lambda *_: exit(print("last words")))
print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
time.sleep(600)
"""


def test_a_target_goes_on_after_a_failure_and_leaves_nothing_running(monkeypatch):
    runner, wait = Runner("demo", Path("out"), 1000), subprocess.Popen.wait
    runner.facts["summary"] = ""

    def out_of_time(process, timeout=None):
        monkeypatch.undo()
        wait_until(lambda: log.read_text().split()[-1].isdigit(), "its child")
        return wait(process, 0)

    log = Path("out/demo.log").resolve()
    runner.folder = log.parent
    runner.record("first", runner.python(["-c", "exit(3)"], 100).problem)
    monkeypatch.setattr(subprocess.Popen, "wait", out_of_time)
    runner.record("second", (hung := runner.python(["-c", STUBBORN], 100)).problem)
    runner.record("third", runner.python(["-c", ""], 100).problem)
    assert runner.finish() == 1
    results = json.loads(log.with_suffix(".json").read_text())["results"]
    assert [str(result["problem"])[:11] for result in results] == [
        "exit code 3",
        "stopped aft",
        "None",
    ]
    wait_until(lambda: not alive(int(hung.output.split()[0])), "the child's end")
    assert "last words" in log.read_text()


class Cards:
    """A runner whose jobs take no time, but say that they do."""

    def __init__(self, start_s, step_s):
        self.start_s, self.step_s, self.left_s, self.results = start_s, step_s, 430, {}

    def say(self, *_):
        pass

    def record(self, name, problem, **fields):
        self.results[name] = problem

    def train(self, runner, folder, device, tp, settings, limit_s, aloud=True):
        values = dict(setting.split("=", 1) for setting in settings)
        steps, start_s = int(values["train.steps"]), self.start_s[tp]
        step_s = max(self.step_s[tp], 8 * float(values.get("pace.sample_s", 0)))
        seconds = start_s * (3 if "faults.inject" in values else 1) + (steps - 1) * step_s
        lines = [{"event": "step", "duration_s": step_s}] * steps
        back = [tp, tp - 1, tp][: 3 if steps * 0.75 * step_s > start_s else 2]
        lines += [{"event": "layout", "degrees": [tp, degree]} for degree in back]
        (folder / "events.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        (folder / "nccl-1.log").write_text(f"comm 0x1 rank 0 nranks {tp} cudaDev 0 - Init COMPLETE")
        self.left_s -= min(seconds, limit_s)
        return Outcome(0 if seconds <= limit_s else None, "", seconds), Run(0, "", folder)


@pytest.mark.parametrize(
    ("start_s", "step_s", "tp"),
    [
        ((15, 18, 25), (0.02, 0.02, 0.03), 8),
        ((15, 25, 50), (0.5, 3, 20), 4),
        ((20, 40, 80), (2, 30, 200), 2),
    ],
    ids=["a card each", "one card", "one slow card"],
)
def test_the_demo_takes_the_largest_shape_that_fits(monkeypatch, start_s, step_s, tp):
    cards = Cards(*(dict(zip(demo.DEGREES, x, strict=True)) for x in (start_s, step_s)))
    cards.folder = Path()
    monkeypatch.setattr(demo, "_train", cards.train)
    demo.run(cards, "cuda")
    ((name, problem),) = cards.results.items()
    assert f"degree {tp} " in name and problem is None and cards.left_s > 0


def test_only_a_communicator_of_several_ranks_is_proof_of_nccl():
    line = "NCCL INFO ncclCommInitRankConfig comm 0x1 rank 0 nranks {} cudaDev 0 - Init {}\n"
    Path("nccl-1.log").write_text(line.format(1, "COMPLETE") + line.format(3, "START"))
    assert not nccl_log.ran_on_nccl(Path())
    Path("nccl-2.log").write_text(line.format(3, "COMPLETE"))
    assert nccl_log.ran_on_nccl(Path())


@pytest.mark.soak
def test_without_a_gpu_nothing_passes():
    command = [sys.executable, "-m", "gpu", "test", str(Path("out").resolve())]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2 and "finds no GPU" in done.stdout


@pytest.mark.soak
def test_gpus_are_counted_in_each_of_pytests_processes_and_some_test_must_run(monkeypatch):
    Path("cards.py").write_text(
        "import os, torch\n"
        "torch.cuda.device_count = lambda: int(os.environ.get('CUDA_VISIBLE_DEVICES') != '')\n"
    )
    Path("test_cards.py").write_text(
        "import os, pytest\n"
        "@pytest.mark.cuda(gpus=1)\n"
        "def test_one(): assert os.environ['CUDA_VISIBLE_DEVICES'] == '0'\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{Path.cwd()}:{ROOT}")
    monkeypatch.setenv("PYTEST_PLUGINS", "cards,tests.conftest")
    for name in ("CUDA_VISIBLE_DEVICES", "NTP_TESTS_VISIBLE_DEVICES"):
        monkeypatch.delenv(name)
    runner = Runner("test", Path("out"), 1000)
    run_tests(runner, "cuda", Path("test_cards.py").resolve())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run_tests(runner, "cuda", Path("test_cards.py").resolve())
    results = json.loads(Path("out/test.json").read_text())["results"]
    assert [result["problem"] for result in results] == [None, None, "every test was skipped"]
