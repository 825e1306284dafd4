"""What the benchmarks share."""

import json
import random
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ntp.recipe.llama import Shape

# Llama 3 8B's proportions of heads and channels, at a width that two cores can train.
SHAPE = Shape(vocab=2048, hidden=512, layers=4, heads=32, kv_heads=8, channels=1792)
SEQ_LEN = 128


def random_tokens(count: int = 256) -> list[dict[str, torch.Tensor]]:
    ids = torch.randint(SHAPE.vocab, (count, SEQ_LEN), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in ids]


def settings(folder: Path, replicas: int, tp: int) -> list[str]:
    return [f"run.dir={folder}", "run.device=cpu", f"layout.replicas={replicas}", f"layout.tp={tp}"]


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


def median_interval(values: Sequence[float]) -> str:
    """The median, with a bootstrapped 95% confidence interval."""
    rng = random.Random(0)
    medians = sorted(statistics.median(rng.choices(values, k=len(values))) for _ in range(2000))
    return f"{statistics.median(values):.3f} (95% CI {medians[50]:.3f} to {medians[-50]:.3f})"


def verdict(value: float, target: float) -> str:
    return f"target {target:g}: {'met' if value <= target else 'MISSED'}"


def status_bytes(pid: int | str, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:")), 0)
