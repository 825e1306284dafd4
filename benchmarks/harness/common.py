"""What the benchmarks share."""

import json
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ntp.recipe.llama import Shape

# Llama 3 8B's proportions of heads and channels, at a width that two cores can train.
SHAPE = Shape(vocab=2048, hidden=512, layers=4, heads=32, kv_heads=8, channels=1792)
SEQ_LEN = 128
OUT = Path("runs/benchmarks")


def random_tokens(count: int = 256) -> list[dict[str, torch.Tensor]]:
    ids = torch.randint(SHAPE.vocab, (count, SEQ_LEN), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in ids]


def settings(folder: Path, replicas: int, tp: int, stages: int = 1) -> list[str]:
    layout = [f"layout.replicas={replicas}", f"layout.stages={stages}", f"layout.tp={tp}"]
    return [f"run.dir={folder}", "run.device=cpu", *layout]


def events(folder: Path, kind: str) -> list[dict[str, Any]]:
    path = folder / "events.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def note(folder: Path, name: str, value: Any) -> None:
    """A worker's result, for the benchmark's main process."""
    with (folder / name).open("a") as file:
        file.write(json.dumps(value) + "\n")


def notes(folder: Path, name: str) -> list[Any]:
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


@dataclass(frozen=True)
class Figure:
    """One result. Those of a benchmark that share a `plot` are drawn together.

    With `x`, they make one line for each `name`; without, one bar each.
    """

    name: str
    value: float
    interval: tuple[float, float] | None = None  # 95%
    at_most: float | None = None  # the target
    at_least: float | None = None
    plot: str = ""  # what the values are, as an axis would say
    x: tuple[str, float] | None = None  # as in ("workers", 16)
    paced: bool = False

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.value <= self.at_most
        return None if self.at_least is None else self.value >= self.at_least

    def __str__(self) -> str:
        text = (
            "paced, " * self.paced + self.name + (", {1:g} {0}".format(*self.x) if self.x else "")
        )
        text += f": {self.value:.4g}"
        if self.interval is not None:
            text += " (95% CI {:.4g} to {:.4g})".format(*self.interval)
        if self.met is not None:
            target = self.at_least if self.at_most is None else self.at_most
            text += f"; target {target:.4g}: {'met' if self.met else 'MISSED'}"
        return text


def estimate(
    values: Sequence[Any], statistic: Callable[[Any], float] = statistics.median
) -> tuple[float, tuple[float, float]]:
    """A `Figure`'s value, and its bootstrapped interval."""
    rng = random.Random(0)
    draws = sorted(statistic(rng.choices(values, k=len(values))) for _ in range(2000))
    return statistic(values), (draws[50], draws[-50])


def ratio(ours: list[float], theirs: list[float]) -> tuple[float, tuple[float, float]]:
    """Of the means, with its bootstrapped 95% interval."""
    rng, mean = random.Random(0), statistics.fmean
    draws = sorted(
        mean(rng.choices(ours, k=len(ours))) / mean(rng.choices(theirs, k=len(theirs)))
        for _ in range(2000)
    )
    return mean(ours) / mean(theirs), (draws[50], draws[-50])


def median_interval(values: Sequence[float]) -> str:
    """The median, with a bootstrapped 95% confidence interval."""
    median, (low, high) = estimate(values)
    return f"{median:.3f} (95% CI {low:.3f} to {high:.3f})"


def verdict(value: float, target: float) -> str:
    return f"target {target:g}: {'met' if value <= target else 'MISSED'}"


def status_bytes(pid: int | str, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:")), 0)
