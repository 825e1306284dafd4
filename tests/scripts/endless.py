"""Trains until it is preempted, slowly enough to leave the cores to whatever else is starting."""

import sys
import time

import ntp
from tests.support.parity import adamw, llama, tokens


def train(job):
    model = job.parallelize(llama(layers=2)())
    options = {"count": 10**6, "global_batch": 6, "micro_batch": 6, "clip": 0.5}
    for step in job.steps(tokens(), adamw(model)[0], **options):
        with step:
            for batch in step.batches:
                step.backward(model(**batch).loss)
        if step.committed:
            with open(f"commits-{job.worker}", "a") as file:
                file.write(f"{step.index}\n")
        time.sleep(0.1)


if __name__ == "__main__":
    ntp.run(train, sys.argv[1:])
