"""The script that `outside` strikes. It knows nothing of that."""

import os
import sys

import torch

import ntp
from tests.support.parity import llama, tokens

STEPS, BATCH = 120, 7
DATA, build = tokens(), llama(6, 2, layers=3)


def optimizer_for(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-6)


def train(job):
    model = job.parallelize(build())
    options = {"count": STEPS, "global_batch": BATCH, "micro_batch": 2, "clip": 0.5}
    for step in job.steps(DATA, optimizer_for(model), **options):
        with step:
            if step.index % 2:
                step.run(lambda batch: model(**batch).loss)
            for batch in () if step.index % 2 else step.batches:
                step.backward(model(**batch).loss)
        if step.committed and step.index % 25 == 0:
            job.evaluate(lambda batch: model(**batch).loss, DATA[:4], micro_batch=2)
        print(step.index, step.loss, flush=True)
    if weights := job.full_state_dict():
        torch.save(weights, f"weights-{os.getpid()}")
        os.rename(f"weights-{os.getpid()}", "weights.pt")


if __name__ == "__main__":
    ntp.run(train, sys.argv[1:])
