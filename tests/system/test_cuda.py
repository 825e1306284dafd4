"""Real GPUs and real NCCL: `make gpu-test`. No setting of a card is changed.

Workers share the cards if there are too few. `make soak` runs the jobs on the stand-in instead. The
simplest tests come first, in case the time runs out.
"""

import json
from pathlib import Path

import pytest
import torch
from torch.utils.data import default_collate

from tests.scripts.parity import CASES
from tests.support import nccl_log, strict_device
from tests.support.launching import LOOP, command, finish, inject, shape, start

CUDA = ["run.dir=run", "run.device=cuda", "run.share_gpus=true"]
needs_a_gpu = pytest.mark.cuda(gpus=1)


@pytest.fixture(
    params=[
        pytest.param("cuda", marks=needs_a_gpu),
        pytest.param(strict_device.NAME, marks=pytest.mark.soak, id="gloo, which does not count"),
    ]
)
def train(request, _isolated, monkeypatch):
    def run(name, *overrides, faults):
        for variable, value in nccl_log.logging_to(Path()).items():
            monkeypatch.setenv(variable, value)
        settings = [*CUDA, f"run.device={request.param}", "layout.min_tp=1", "stragglers.steps=0"]
        job = start("-m", "tests.scripts.parity", name, *settings, *overrides)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # for the reference's autograd
        try:
            result = finish(job, timeout_s=150).succeeded(faults)
        finally:
            print(nccl_log.warnings(Path()))
        assert nccl_log.ran_on_nccl(Path()), "this did not run on NCCL, and does not count"
        return result

    return run


@needs_a_gpu
def test_the_doctor_sees_the_gpus():
    run = command("-m", "ntp", "doctor", "--json").succeeded()
    gpus = json.loads(run.output.splitlines()[-1])["gpus"]
    assert gpus and all(gpu["name"] and gpu["uuid"].startswith("GPU-") for gpu in gpus)


@needs_a_gpu
def test_one_worker_is_read_by_nvml_and_traced():
    settings = ["model.dtype=float64", "train.verify=true", "train.steps=40", "pace.sample_s=0.005"]
    settings += ["health.poll_s=0.05", "profile.steps=[5]"]
    run = command("-m", "ntp", "train", *CUDA, *shape(1, 1), *settings).succeeded()
    assert run.events("worker")[0]["gpu"]
    assert run.events("energy")[0]["power_w"][0] > 0
    assert not [event for event in run.events("health") if event["verdict"] != "warn"]
    assert "cannot watch" not in run.output
    trace = json.loads((run.dir / "trace-step5-worker0.json").read_text())
    assert "ntp.update" in {event["name"] for event in trace["traceEvents"]}


def test_a_single_replica_goes_back_to_its_snapshot(train):
    run = train("wide", *shape(1, 3), inject((1, 2, "sync")), "checkpoint.every=2", faults=1)
    assert run.events("layout")[-1]["restored"] == "snapshot"
    assert [event["step"] for event in run.events("checkpoint")] == [2, 4]
    assert "cannot register" not in run.output
    CASES["wide"].compare(run)


@pytest.mark.parametrize(
    "kills",
    [
        [(1, 1, "sync"), (5, 2, "commit")],
        [(3, 1, "backward"), (2, 2, "optimizer")],
        [(4, 1, "forward"), (3, 1, "transfer")],
        [(4, 1, "vote"), (0, 1, "groups")],
    ],
    ids=lambda kills: " and ".join(phase for _, _, phase in kills),
)
def test_two_kills_and_a_return(train, kills):
    run = train("return", *shape(2, 3), inject(*kills), "sync.bucket_bytes=20000", faults=2)
    lost = [(event["worker"], event["reason"]) for event in run.events("lost")]
    assert lost == [(worker, "killed by SIGKILL") for worker, _, _ in kills]
    assert run.degrees[-1] == (3, 3) and not any(e["restored"] for e in run.events("layout"))
    CASES["return"].compare(run)


@pytest.mark.parametrize(
    ("name", "kills"),
    [
        ("stages", [(2, 1, "handover"), (5, 2, "sync")]),
        ("step.run", [(0, 1, "backward"), (7, 2, "commit")]),
    ],
    ids=["the loop", "step.run"],
)
def test_two_stages_through_two_kills_and_a_return(train, name, kills):
    run = train(name, *shape(2, 2, 2), inject(*kills), "sync.bucket_bytes=20000", faults=2)
    assert [sum(map(sum, degrees)) for degrees in run.stage_degrees] == [8, 7, 6, 8]
    CASES[name].compare(run)


def test_two_copies_of_the_state_through_two_kills_and_a_return(train):
    kills = inject((1, 1, "refresh"), (4, 2, "sync"))
    settings = ["layout.state_copies=2", "snapshot.every=0", "audit.every=1", kills]
    run = train("blocks", *shape(3, 2), *settings, faults=2)
    assert run.degrees[-1] == (2, 2, 2) and not any(e["restored"] for e in run.events("layout"))
    CASES["blocks"].compare(run)


def test_split_tokens_chunks_and_recomputation_through_two_kills_and_a_return(train):
    kills = inject((2, 1, "forward"), (5, 2, "backward"))
    run = train("sequence", *shape(2, 2, 2), "layout.sequence_parallel=true", kills, faults=2)
    assert [sum(map(sum, degrees)) for degrees in run.stage_degrees] == [8, 7, 6, 8]
    CASES["sequence"].compare(run)


@pytest.mark.parametrize("victim", [1, 3], ids=["a source", "a reader"])
def test_by_ucx_through_a_kill_in_the_transfer_and_a_return(train, victim):
    settings = ["reshard.transport=ucx", "reshard.chunk_bytes=20000", "snapshot.every=1"]
    kills = inject((4, 1, "commit"), (victim, 1, "transfer"))
    run = train("return", *shape(2, 3), *settings, kills, faults=2)
    assert [event["worker"] for event in run.events("lost")] == [4, victim]
    assert run.degrees[-1] == (3, 3) and not run.events("corruption")
    assert {event["transport"] for event in run.events("layout")} == {"ucx"}
    CASES["return"].compare(run)


def test_a_frozen_worker_is_evicted(train):
    freeze = {"kind": "freeze", "worker": 2, "step": 1, "phase": "backward"}
    run = train("no return", *shape(2, 2), inject(freeze), "recovery.hang_timeout_s=15", faults=1)
    assert [event["worker"] for event in run.events("lost")] == [2]
    assert run.degrees == [(2, 2), (2, 1)]
    CASES["no return"].compare(run)


def test_bf16_through_a_device_error_and_a_return(train):
    """The audit holds all copies to the same bits. The reference is float64."""
    error = {"kind": "device_error", "worker": 3, "step": 1, "phase": "backward"}
    run = train("bf16", *shape(2, 2), inject(error), "audit.every=1", faults=1)
    assert run.degrees == [(2, 2), (2, 1), (2, 2)]
    assert run.events("probe")[0]["passed"] and not run.events("corruption")
    assert all(event["simulated"] for event in run.events("power"))
    torch.manual_seed(0)
    case = CASES["bf16"]
    model = case.build().double()
    optimizer, _ = case.optimize(model)
    for index, event in zip(range(case.steps), run.events("step"), strict=True):
        loss = model(**default_collate(case.data[4 * index : 4 * index + 4])).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), case.clip)
        assert event["loss"] == pytest.approx(loss.item(), rel=2**-7)  # bf16's own precision
        assert event["grad_norm"] == pytest.approx(norm.item(), rel=2**-5)
        optimizer.step()
        optimizer.zero_grad()


@needs_a_gpu
def test_cuda_touched_before_the_launch():
    run = command(LOOP, "--touch-cuda", *CUDA, *shape(1, 1))
    assert len(run.succeeded().events("step")) == 6


@pytest.mark.cuda(gpus=2)
def test_the_links_between_gpus():
    output = command("-m", "ntp", "doctor", "--links", "2").succeeded().output
    print(output)
    assert output.count("bytes right") == 4 and output.count("by UCX over") == 2
