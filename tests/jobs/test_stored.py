"""Runs that each released format wrote must go on opening. Add folders, and never rewrite one.

Each has four steps of tests/scripts/stored.py at 2 x 2, with a kill, and in losses.json the losses
of seven steps of one worker without a fault. From format 2 on, it had `--frozen`. The one with two
layers is resumed on two stages. Format 3 had `--stream` too, and loader.shuffle_window=3.
"""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from ntp.state.storage.export import export
from tests.support.launching import ROOT, command, shape


@pytest.mark.parametrize("stored", sorted(ROOT.glob("tests/stored/*")), ids=lambda path: path.name)
def test_a_stored_run_is_reported_exported_and_resumed(stored):
    shutil.copytree(stored, "run")
    report = json.loads(command("-m", "ntp", "report", "run", "--json").succeeded().output)
    assert (report["steps"], report["tokens"], len(report["incidents"])) == (4, 112, 1)
    assert export(Path("run"), Path("weights"), print)["step"] == 4
    assert load_file("weights/model.safetensors")["lm_head.weight"].shape == (20, 8)

    flags = {"format-1": [], "format-1-two-layers": ["--layers"]}.get(stored.name, ["--frozen"])
    flags += ["--stream"] * (stored.name == "format-3")
    layout = shape(1, 1, 2) if "--layers" in flags else shape(1, 2)
    run = command(ROOT / "tests/scripts/stored.py", 7, *flags, "run.dir=run", *layout).succeeded()
    assert "resuming at step 4" in run.output and run.events("resume")[0]["step"] == 4
    assert ("loaded the stream's state" in run.output) == ("--stream" in flags)
    assert "replay" not in run.output
    expected = json.loads((stored / "losses.json").read_text())
    assert [event["loss"] for event in run.events("step")] == pytest.approx(expected, abs=1e-6)
