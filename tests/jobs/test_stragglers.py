"""Slow workers, and workers of unequal speed."""

import pytest

from tests.support import nccl_rules
from tests.support.launching import inject, shape
from tests.support.nccl_rules import STRICT
from tests.support.parity import Case, llama


@pytest.mark.soak
def test_unequal_workers_train_alike_through_a_kill_under_nccl_rules():
    """Worker 1 keeps part of its home, worker 4 none of its heads, and both still sum them."""
    case = Case(llama(6, 2), steps=5, regrown_by=(4,))
    speeds = "layout.speeds=[2,1,2,2,0.2,2]"
    settings = [*shape(2, 3), *STRICT, speeds, "audit.every=1", inject((2, 2, "backward"))]
    run = case.check(*settings, faults=1, setup=nccl_rules.install)
    assert run.degrees == [(3, 3), (2, 3), (3, 3)]
    assert run.events("layout")[0]["moved_bytes"] > 0
    nccl_rules.assert_obeyed()


def throttled(steps, sample_s, *throttles):
    """Each is a worker, a step, and its speed from then on."""
    faults = [{"kind": "throttle", "worker": w, "step": at, "speed": x} for w, at, x in throttles]
    case = Case(llama(12, 3, channels=48), steps=steps, global_batch=2)
    case.processes = True
    settings = [*shape(1, 3), f"pace.sample_s={sample_s}", "stragglers.steps=3", inject(*faults)]
    run = case.check(*settings, faults=len(faults))
    assert all(event["moved_bytes"] for event in run.events("layout")[1:])
    return run


@pytest.mark.soak
def test_a_slow_worker_is_relieved_and_gets_its_units_back():
    """The pace must dwarf the host's own time, which does not shrink with a worker's share."""
    run = throttled(13, 0.6, (1, 0, 0.5), (1, 7, 1))
    slow, well = run.events("straggler")
    assert (slow["worker"], well["worker"]) == (1, 1)
    assert 0.4 <= slow["speed"] <= 0.6 and well["speed"] == 1
    assert run.degrees == [(3,), (3,), (3,)]


@pytest.mark.soak
def test_a_crawler_is_drained():
    run = throttled(7, 0.09, (2, 0, 0.08))
    assert [event["worker"] for event in run.events("straggler")] == [2]
    assert run.degrees == [(3,), (2,)]
    assert "of its peers' speed" in run.events("drain")[0]["reason"]
