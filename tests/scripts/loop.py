"""A user's own script. Flags choose misbehaviour; the other arguments are overrides."""

import os
import subprocess
import sys

import torch

import ntp
from ntp.recipe.llama import Llama, Shape
from tests.support import nccl_rules
from tests.support.parity import await_gate, await_returns

flags = {argument for argument in sys.argv[1:] if argument.startswith("--")}


def train(job):
    model = job.parallelize(Llama(Shape(50, 16, 1, 4, 2, 24)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (32, 8))]
    if "--children" in flags:
        subprocess.Popen(["sleep", "600"])
        loader = iter(torch.utils.data.DataLoader(data, num_workers=1))
        next(loader)
    count = 10**6 if "--forever" in flags else 6
    if "--regrow" in flags:
        await_gate(job)
    for step in job.steps(data, optimizer, count=count, global_batch=4, micro_batch=2):
        with step:
            for batch in step.batches:
                step.backward(model(**batch).loss)
            if "--regrow" in flags and step.index == 3:
                await_returns(job)
    weights = job.full_state_dict()
    if job.is_leader:
        torch.save(weights, job.run_dir / "weights.pt")


if __name__ == "__main__":
    if "--touch-cuda" in flags:
        torch.ones(1, device="cuda")
    if "--strict" in flags:
        nccl_rules.install(threads=True)
    ntp.run(train, [argument for argument in sys.argv[1:] if argument not in flags])
    print(f"returned in {os.getpid()}\n", end="")
