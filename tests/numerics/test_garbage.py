"""What a fault leaves behind must be freed at once: a device's allocator never runs Python's
collector, so tensors in a cycle would take the memory that the next try needs."""

import gc

import pytest
import torch

from ntp.comm.group import Group
from tests.support import families
from tests.support.launching import inject, shape
from tests.support.parity import Case, llama, own

SOAK = pytest.mark.soak
COPIES = *shape(3, 2), "layout.state_copies=2", "layout.sequence_parallel=true"
PHASES = "forward", "backward", "sync", "vote", "optimizer", "evaluate", "gather"


def look_for_cycles(job, step):
    if step.index < 1:
        gc.collect()
        return gc.disable()
    if step.index == 2 and step.committed:
        job.evaluate(lambda batch: own.model(**batch).loss, Case().data[:6], micro_batch=1)
        job.full_state_dict()
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    gc.set_debug(0)
    held = {type(x).__name__ for x in gc.garbage if issubclass(type(x), torch.Tensor | Group)}
    gc.garbage.clear()
    assert not held


@pytest.mark.parametrize(
    ("settings", "by_run", "phase"),
    [
        (shape(1, 2, 2), True, "backward"),
        *(
            pytest.param(settings, by_run, phase, marks=SOAK)
            for settings, by_run in ((shape(2, 2, 2), False), (shape(2, 2), False), (COPIES, True))
            for phase in PHASES
        ),
    ],
)
def test_no_tensor_or_group_is_left_in_a_cycle(settings, by_run, phase):
    case = Case(llama(layers=2), steps=4, micro_batch=1, by_run=by_run, processes=True)
    case.after_step = look_for_cycles
    fault = {"kind": "kill", "worker": 1, "phase": phase, "step": 2 + (phase in PHASES[-2:])}
    case.run(*settings, "snapshot.every=1", inject(fault)).succeeded(faults=1)


def checkpointed():
    model = families.builder("llama", use_cache=False)()
    model.gradient_checkpointing_enable()
    return model


@SOAK
@pytest.mark.parametrize(
    ("phase", "transport"),
    [("groups", "collective"), ("transfer", "collective"), ("transfer", "ucx")],
)
def test_nor_by_a_second_fault_in_a_model_of_transformers(phase, transport):
    case = Case(checkpointed, steps=4, micro_batch=1, processes=True, after_step=look_for_cycles)
    faults = [
        {"kind": "kill", "worker": 1, "phase": "backward", "step": 2},
        {"kind": "kill", "worker": 2, "phase": phase, "step": 2},
    ]
    settings = f"reshard.transport={transport}", "reshard.chunk_bytes=4096"
    case.run(*shape(2, 3), *settings, inject(*faults)).succeeded(faults=2)
