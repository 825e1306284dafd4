"""A real paced experiment, beside the simulator's prediction for the same faults.

The simulator's costs come from another, shorter experiment with one fault.
"""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness.common import OUT, events
from ntp.config.loading import load
from ntp.outages.sources import Outage
from ntp.recipe.settings import TrainConfig
from ntp.sim.models import Model
from ntp.sim.replay import replay
from ntp.sim.spec import Costs

_SAMPLES, _SAMPLE_S, _SPAN_S = 32, 0.0625, 60
_MODEL = {"vocab": 256, "hidden": 64, "layers": 1, "heads": 16, "kv_heads": 4, "channels": 224}
_SETTINGS = [
    *("layout.replicas=2", "layout.tp=4", "checkpoint.every=5", "power.budget_ratio=1.3"),
    *(
        f"pace.sample_s={_SAMPLE_S}",
        f"train.global_batch={_SAMPLES}",
        "data.seq_len=4",
        f"train.micro_batch={_SAMPLES}",
    ),
    *(f"model.{name}={size}" for name, size in _MODEL.items()),
]
_CALIBRATION = ["--outage", "6:1.5:3", "--seconds", "14", "--policies", "restart", "ntp"]
_FAULTS = ["--every-s", "20", "--out-s", "10", "--seconds", str(_SPAN_S)]


def measure(folder: Path) -> Iterator[str]:
    costs = _costs(folder / "calibration", _experiment(folder / "calibration", _CALIBRATION))
    yield ", ".join(f"{name} {value:.2f}" for name, value in vars(costs).items() if value)
    real = _experiment(folder / "real", _FAULTS)
    OUT.mkdir(parents=True, exist_ok=True)
    shutil.copy(folder / "real/results.png", OUT / "experiment.png")
    outages = [Outage(o["start_s"], o["duration_s"], tuple(o["workers"])) for o in real["outages"]]
    yield f"{len(outages)} outages in {_SPAN_S} s; the plot is {OUT}/experiment.png"
    config, spaces = load(TrainConfig, _SETTINGS, "train"), Model(**_MODEL).spaces(4)
    for policy, measured in real["policies"].items():
        simulated = replay(config, spaces, _SAMPLES, costs, outages, policy, span_s=_SPAN_S)
        for key in ("effective_goodput", "goodput"):
            gap = 100 * abs(measured[key] - getattr(simulated, key))
            yield (
                f"{policy}, {key}: paced {measured[key]:.1%}, simulated "
                f"{getattr(simulated, key):.1%}; target 3 points: {'met' if gap <= 3 else 'MISSED'}"
            )


def _experiment(folder: Path, options: list[str]) -> Any:
    command = [sys.executable, "-m", "ntp", "experiment", folder, *_SETTINGS, *options, "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def _costs(folder: Path, result: Any) -> Costs:
    step_s, (outage,) = result["healthy_step_s"], result["outages"]

    def stall_s(policy: str, since: float, generation: int) -> float:
        """From then until a layout's first step begins, were it as fast as its second."""
        steps = (s for s in events(folder / policy, "step") if s["time"] > since)
        first, second, *_ = (s["time"] for s in steps if s["generation"] == generation)
        return max(0.0, 2 * first - second - since)

    restart, ntp = (result["policies"][p]["began"] + outage["start_s"] for p in ("restart", "ntp"))
    last_short = max(s["time"] for s in events(folder / "ntp", "step") if s["generation"] == 1)
    return Costs(
        step_s=step_s,
        fixed_s=step_s - _SAMPLES / 2 * _SAMPLE_S,
        restart_s=stall_s("restart", restart, 0),
        stall_s=stall_s("ntp", ntp, 1),
        regrow_s=stall_s("ntp", last_short, 2),
        join_s=max(0.0, last_short - step_s / 2 - ntp - outage["duration_s"]),
    )
