"""`ntp experiment`"""

import json
from pathlib import Path

import pytest

from ntp.cli.main import main
from tests.support.launching import read_events


def test_two_policies_meet_the_same_faults_from_a_spreadsheet(capsys):
    Path("faults.csv").write_bytes(b"\xef\xbb\xbfworker;start_s;duration_s\r\n3;5;2,5\r\n\r\n")
    settings = ["pace.sample_s=0.02", "checkpoint.every=4", "data.seq_len=8", "model.layers=1"]
    options = ["--trace", "faults.csv", "--compress", "5", "--seconds", "6", "--json"]
    main(["experiment", "out", *settings, *options, "--policies", "restart", "boost"])
    result = json.loads(capsys.readouterr().out)
    assert result == json.loads(Path("out/results.json").read_text())
    assert Path("out/results.png").read_bytes().startswith(b"\x89PNG")
    assert result["outages"] == [{"workers": [3], "start_s": 1, "duration_s": 0.5}]
    restart, boost = result["policies"].values()
    assert restart["tokens"] < boost["tokens"] and boost["effective_goodput"] > 0
    assert not read_events("out/restart", "lost", "boost")
    (lost,), (restore,) = (read_events("out/boost", kind) for kind in ("lost", "restore"))
    assert lost["worker"] == restore["worker"] == 3 and read_events("out/boost", "power")
    assert boost["began"] + 1 <= lost["time"] < restore["time"] >= boost["began"] + 1.5
    steps = [e for e in read_events("out/boost", "step") if 0 < e["time"] - boost["began"] <= 6]
    assert boost["tokens"] == sum(step["tokens"] for step in steps)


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
