"""Runs that each released format wrote must go on opening. Add folders, and never rewrite one.

Each has four steps of tests/scripts/stored.py with a kill, and in losses.json the losses of seven
steps of one worker without a fault. They ran at 2 x 2, and the one in stages at 3 x 2 x 2
with layout.state_copies=2. Format 3 had loader.shuffle_window=3.
"""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from ntp.state.storage.export import export
from tests.support.launching import ROOT, command, shape

FLAGS = {
    "format-1": [],
    "format-1-two-layers": ["--layers"],
    "format-2": ["--frozen"],
    "format-2-stages": ["--frozen", "--layers"],
    "format-3": ["--frozen", "--stream"],
}


@pytest.mark.parametrize("stored", sorted(ROOT.glob("tests/stored/format-*")), ids=lambda x: x.name)
def test_a_stored_run_is_reported_exported_and_resumed(stored):
    shutil.copytree(stored, "run")
    report = json.loads(command("-m", "ntp", "report", "run", "--json").succeeded().output)
    assert (report["steps"], report["tokens"], len(report["incidents"])) == (4, 112, 1)
    assert export(Path("run"), Path("weights"), print)["step"] == 4
    assert load_file("weights/model.safetensors")["lm_head.weight"].shape == (20, 8)

    flags = FLAGS[stored.name]
    layout = shape(1, 1, 2) if "--layers" in flags else shape(1, 2)
    run = command(ROOT / "tests/scripts/stored.py", 7, *flags, "run.dir=run", *layout).succeeded()
    assert "resuming at step 4" in run.output and run.events("resume")[0]["step"] == 4
    assert ("loaded the stream's state" in run.output) == ("--stream" in flags)
    assert "replay" not in run.output
    expected = json.loads((stored / "losses.json").read_text())
    assert [event["loss"] for event in run.events("step")] == pytest.approx(expected, abs=1e-6)
