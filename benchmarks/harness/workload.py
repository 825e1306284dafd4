"""The job that every contender runs, and the marks by which all are timed."""

import functools
import json
import os
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.common import note
from ntp.recipe.llama import Llama, Shape

# Llama 3 8B's proportions of heads and channels: 3.9 and 41.5 million parameters.
BASE = Shape(vocab=1024, hidden=256, layers=4, heads=32, kv_heads=8, channels=896)
LARGE = Shape(vocab=3328, hidden=832, layers=4, heads=32, kv_heads=8, channels=2912)
LR, CLIP = 1e-4, 1.0
Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Workload:
    shape: Shape = BASE
    replicas: int = 2
    tp: int = 2
    stages: int = 1
    seq_len: int = 128
    global_batch: int = 8
    micro_batch: int = 4
    steps: int = 10**6
    short_steps: int = 0  # that warm up on a few tokens
    sample_s: float | None = None  # as `pace.sample_s`
    out_s: float = 0.0  # how long a killed worker's device stays out
    checkpoint_every: int = 500

    @property
    def workers(self) -> int:
        return self.replicas * self.stages * self.tp

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def loads(text: str) -> "Workload":
        fields = json.loads(text)
        return Workload(**fields | {"shape": Shape(**fields["shape"])})

    def model(self) -> Llama:
        torch.manual_seed(0)
        return Llama(self.shape)

    @functools.cached_property
    def dataset(self) -> list[Batch]:
        """Half of the vocabulary never occurs, so that the loss falls."""
        generator = torch.Generator().manual_seed(0)
        size = (64 * self.global_batch, self.seq_len)
        ids = 2 * torch.randint(self.shape.vocab // 2, size, generator=generator)
        short = self.short_steps * self.global_batch
        rows = [row[:4].clone() if index < short else row.clone() for index, row in enumerate(ids)]
        return [{"input_ids": row, "labels": row} for row in rows]

    def batches(self, step: int, replica: int) -> list[Batch]:
        """What ntp deals a healthy replica, without shuffling."""
        local = self.global_batch // self.replicas
        first = (step * self.global_batch + replica * local) % len(self.dataset)
        ids = torch.stack([row["input_ids"] for row in self.dataset[first : first + local]])
        return [{"input_ids": part, "labels": part} for part in ids.split(self.micro_batch)]


class Marks:
    """A worker's line for each step that it commits."""

    def __init__(self, folder: Path, worker: int, model: Llama) -> None:
        self._folder, self._worker = folder, worker
        model.model.layers[0].register_forward_hook(self._computed)
        self.begin()

    def begin(self) -> None:
        self._began, self._computing = time.monotonic(), None

    def commit(self, step: int, loss: float, samples: int, whole: bool, formed: float = 0) -> None:
        """`formed` is when the step's members were known, if that can be after it began."""
        mark = {"worker": self._worker, "pid": os.getpid(), "step": step, "loss": loss}
        mark |= {"samples": samples, "whole": whole, "time": time.monotonic(), "began": self._began}
        note(self._folder, "marks", mark | {"computing": max(self._computing or 0, formed)})

    def _computed(self, *_: Any) -> None:
        self._computing = self._computing or time.monotonic()


def check_losses(losses: dict[str, dict[int, float]]) -> float:
    """Each contender's loss by step. Returns the largest difference from the first's."""
    (first, reference), *others = losses.items()
    worst = 0.0
    for name, own in others:
        gaps = [abs(own[step] - reference[step]) for step in own.keys() & reference.keys()]
        gap = torch.tensor(gaps).max().item()  # which keeps a NaN
        if not gap < 1e-4:
            raise RuntimeError(f"{name} and {first} train differently: losses differ by {gap:.2g}")
        worst = max(worst, gap)
    return worst
