"""`ntp experiment`"""

import json
import subprocess
import time
from pathlib import Path

import pytest

from ntp.cli.main import main
from ntp.experiment import trial
from tests.support import forking
from tests.support.launching import read_events


class StepClock:
    """The `time` module, but its monotonic clock moves on only when a job has logged a step."""

    time, sleep = time.time, time.sleep

    def __init__(self, step_s):
        self._step_s, self._now, self._steps = step_s, 0, 0

    def monotonic(self):
        steps = sum(len(read_events(run, "step")) for run in Path("out").glob("*/"))
        self._now += self._step_s * (steps > self._steps)
        self._steps = steps
        return self._now


def test_two_policies_meet_the_same_faults_from_a_spreadsheet(capsys, monkeypatch, timed):
    """Untimed, a run is 12 steps that count for 10.5 s each, however long they take."""
    unit_s = 4 if timed else 21  # long enough for a fresh launch to import torch
    if not timed:
        monkeypatch.setattr(trial, "time", StepClock(unit_s / 2))
        monkeypatch.setattr(subprocess, "Popen", forking.Popen)
    row = f"3;{5 * unit_s};{2.5 * unit_s}".replace(".", ",")
    Path("faults.csv").write_bytes(f"\ufeffworker;start_s;duration_s\r\n{row}\r\n\r\n".encode())
    settings = ["pace.sample_s=0.02", "checkpoint.every=4", "data.seq_len=8", "model.layers=1"]
    options = ["--trace", "faults.csv", "--compress", "5", "--seconds", str(6 * unit_s), "--json"]
    main(["experiment", "out", *settings, *options, "--policies", "restart", "boost"])
    result = json.loads(capsys.readouterr().out)
    assert result == json.loads(Path("out/results.json").read_text())
    assert Path("out/results.png").read_bytes().startswith(b"\x89PNG")
    assert result["outages"] == [{"workers": [3], "start_s": unit_s, "duration_s": unit_s / 2}]
    restart, boost = result["policies"].values()
    assert (restart["launches"], boost["launches"]) == (2, 1) and boost["effective_goodput"] > 0
    assert not read_events("out/restart", "lost", "boost")
    (lost,), (restore,) = (read_events("out/boost", kind) for kind in ("lost", "restore"))
    assert lost["worker"] == restore["worker"] == 3 and read_events("out/boost", "power")
    assert boost["began"] < lost["time"] < restore["time"]
    steps = read_events("out/boost", "step")
    counted = [step for step in steps if 0 < step["time"] - boost["began"] <= 6 * unit_s]
    assert boost["tokens"] == sum(step["tokens"] for step in counted)
    if timed:
        assert restart["tokens"] < boost["tokens"]
        assert lost["time"] >= boost["began"] + unit_s
        assert restore["time"] >= boost["began"] + 1.5 * unit_s


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--outage 4:1", "a worker from 0 to 3"),
        ("--outage 1:70", "before --seconds=60"),
        ("--outage 1:2:nan", "WORKER:START_S:OUT_S"),
        ("--outage 1:2 --out-s 3", "--out-s goes with --every-s"),
        ("--every-s 1e9", "No fault falls"),
        ("--trace none.csv", "Cannot read the trace"),
        ("run.dir=x --every-s 5", "cannot take run.dir"),
        ("layout.tp=0 --every-s 5", "layout.tp=0"),
        ("--every-s 5", "not empty"),
    ],
)
def test_bad_input_starts_nothing(capsys, arguments, words):
    Path("out/mine").mkdir(parents=True)
    with pytest.raises(SystemExit, match="2"):
        main(["experiment", "out", *arguments.split()])
    assert words in capsys.readouterr().err and len(list(Path("out").iterdir())) == 1
