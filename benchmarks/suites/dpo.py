"""All live tensor storage at the peak of a DPO step, in a real job, with and without whole logits.

That is both models' weights, gradients, AdamW's state and activations, in fp32.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import ntp
from benchmarks.harness.common import Figure, note, notes, settings
from benchmarks.suites.peak import LiveStorage
from ntp.layout import loss_chunks
from ntp.recipe.llama import Llama, Shape

ROWS = 128 << 10


class Preferences(NamedTuple):
    shape: Shape
    tp: int
    length: int  # of the chosen sequence, and of the rejected one
    scale: int = 1  # by which the width, the rows and the length are all cut, which keeps the ratio
    target: float | None = None


CASES = {
    "128K rows, 4 layers of width 128, 2 x 512 tokens, degree 2": Preferences(
        Shape(ROWS, 128, 4, 4, 2, 448), 2, 512, target=0.5
    ),
    "as Llama 3.2 1B, 2 x 2,048 tokens, degree 4": Preferences(
        Shape(ROWS // 16, 128, 16, 32, 8, 512), 4, 128, 16
    ),
    "as Llama 3 8B, 2 x 2,048 tokens, degree 8": Preferences(
        Shape(ROWS // 16, 256, 32, 32, 8, 896), 8, 128, 16
    ),
}


def train(case: Preferences, gather: bool, job: ntp.Job) -> None:
    def build(frozen: bool) -> Llama:
        with torch.device("meta"):
            model = Llama(case.shape)
        return job.parallelize(model, init=Llama.init_weights, gather_logits=gather, frozen=frozen)

    def loss(pair: Tensor) -> Tensor:
        ids = pair[0]
        before = ntp.token_log_probs(reference(ids), ids).sum(-1)
        chosen, rejected = ntp.token_log_probs(model(ids), ids).sum(-1) - before
        return -F.logsigmoid(0.1 * (chosen - rejected))

    loss_chunks.LEAST_TOKENS //= case.scale
    with LiveStorage() as storage:
        model, reference = build(frozen=False), build(frozen=True)
        optimizer = torch.optim.AdamW(model.parameters())
        data = list(torch.randint(case.shape.vocab, (2, 2, case.length)))
        for step in job.steps(data, optimizer, count=2, global_batch=1, micro_batch=1):
            storage.peak = storage.live
            with step:
                step.run(loss)
            peak = storage.peak  # of the second step, which begins with the optimizer's state
    note(job.run_dir, "peaks", {"bytes": peak})


def measure(folder: Path) -> Iterator[Figure | str]:
    quiet = ["snapshot.every=0", "checkpoint.every=0", "audit.every=0", "stragglers.steps=0"]
    for index, (name, case) in enumerate(CASES.items()):
        peaks = []
        for gather in (False, True):
            run = folder / f"{index}-{gather}"
            ntp.run(functools.partial(train, case, gather), [*settings(run, 1, case.tp), *quiet])
            peaks.append(max(fact["bytes"] for fact in notes(run, "peaks")))
        yield f"{name}: {peaks[0] / 2**20:.0f} MiB, and {peaks[1] / 2**20:.0f} with whole logits"
        yield Figure(
            f"peak over gather_logits=True, {name}", peaks[0] / peaks[1], at_most=case.target
        )
