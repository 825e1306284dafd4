"""A parity case as a command, since no fork of the tests' process can use a GPU."""

import faulthandler
import signal
import sys
from dataclasses import replace

import torch

import ntp
from tests.support import nccl_rules, strict_device, ucx
from tests.support.parity import Case, llama, tokens

SMALL = {"global_batch": 4, "micro_batch": 4}  # few collectives, as they are slow on a shared card
CASES = {
    "return": Case(llama(6, 2), steps=5, regrown_by=(4,), **SMALL),
    "no return": Case(llama(6, 2), steps=3, **SMALL),
    "wide": Case(llama(6, 2, channels=1000), steps=4, **SMALL),
    "stages": Case(llama(6, 2, layers=2), steps=4, regrown_by=(3,), global_batch=4, micro_batch=1),
    "blocks": Case(llama(6, 2, layers=2), steps=4, regrown_by=(3,), **SMALL),
    "bf16": Case(llama(6, 2, head_dim=16, dtype=torch.bfloat16), steps=5, regrown_by=(4,), **SMALL),
}

CASES["step.run"] = replace(CASES["stages"], by_run=True)


def selectively(model, batch, step):
    with ntp.selective_recomputation():
        return model(**batch).loss


# Long enough for the head and the loss to go in chunks.
CASES["sequence"] = replace(CASES["step.run"], data=tokens(length=513), loss=selectively)

if __name__ == "__main__":
    faulthandler.register(signal.SIGUSR2)
    case, overrides = CASES[sys.argv[1]], sys.argv[2:]
    if f"run.device={strict_device.NAME}" in overrides:
        nccl_rules.install(threads=True)
        ucx.on_the_stand_in()
    rejoin = f"recovery.rejoin_after_s={0 if case.regrown_by else 'null'}"
    ntp.run(case.train, [rejoin, *overrides])
