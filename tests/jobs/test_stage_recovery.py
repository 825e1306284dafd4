"""Every way of recovering, with pipeline stages."""

import pytest
import torch
from safetensors.torch import load_file

from ntp.cli import operate
from ntp.control.protocol.messages import Preempted
from ntp.state.storage.export import export
from tests.support import clock, nccl_rules
from tests.support.launching import fault, inject, restores, shape, wait_until
from tests.support.nccl_rules import STRICT
from tests.support.parity import Case, llama

soak = pytest.mark.soak
PHASES = ["forward", "handover", "backward", "sync", "commit", "vote", "optimizer"]


def staged(layers=2, **options):
    return Case(llama(layers=layers), **{"global_batch": 4, "micro_batch": 1, **options})


@soak
@pytest.mark.parametrize("by_run", [False, True])
@pytest.mark.parametrize("stage", range(3))
def test_a_sigkill_in_each_phase(stage, by_run):
    victims = [6 * (index % 2) + 2 * stage + index // 2 % 2 for index in range(len(PHASES))]
    faults = [(victims[index], 3 * index, phase) for index, phase in enumerate(PHASES)]
    case = staged(3, steps=22, regrown_by=tuple(range(3, 22, 3)), processes=True, by_run=by_run)
    run = case.check(*shape(2, 2, 3), "recovery.stable_after_s=0", inject(*faults), faults=7)
    assert {sum(map(sum, degrees)) for degrees in run.stage_degrees[1::2]} == {11}
    assert not restores(run)


@pytest.mark.parametrize("by_run", [pytest.param(False, marks=soak), True])
def test_sigkills_in_a_handover_and_in_the_sync_under_nccl_rules(by_run):
    case = staged(steps=4, regrown_by=(3,), by_run=by_run)
    faults = inject((2, 1, "handover"), (5, 2, "sync"))
    run = case.check(*shape(2, 2, 2), *STRICT, faults, faults=2, setup=nccl_rules.install)
    assert [sum(map(sum, degrees)) for degrees in run.stage_degrees] == [8, 7, 6, 8]
    nccl_rules.assert_obeyed()


@soak
@pytest.mark.parametrize("phase", ["groups", "transfer"])
def test_a_second_kill_during_recovery(phase):
    case = staged(steps=4, regrown_by=(3,))
    faults = inject((2, 1, "forward"), (6, 1, phase))
    case.check(*shape(3, 2, 2), faults, "reshard.chunk_bytes=600", faults=2)


def test_one_replica_waits_for_its_only_worker_of_a_stage_and_goes_back_to_a_snapshot():
    run = staged(3, steps=3).check(
        *shape(1, 1, 3), inject((1, 2, "backward")), "recovery.rejoin_after_s=0", faults=1
    )
    assert [kind for kind, _ in restores(run)] == ["snapshot"]


def test_the_rest_of_a_parked_replica_stands_by():
    faults = inject((0, 1, "forward"), (3, 2, "backward"))
    run = staged(steps=4).check(*shape(2, 1, 2), faults, "snapshot.every=1", faults=2)
    assert [2, 1] in run.events("layout")[-1]["seats"]
    assert [kind for kind, _ in restores(run)] == ["snapshot"], "worker 1's copy was an old one"


def test_a_spare_that_built_the_first_stage_takes_a_seat_in_the_last():
    def build():
        model = llama(layers=2)()
        for index, layer in enumerate(model.model.layers):
            layer.register_buffer("note", torch.full((3,), 1.0 + index))
        return model

    def check_stage(job, step):
        assert job.stage == (1 if job.worker == 4 else job.worker % 2)

    case = Case(build, steps=3, global_batch=4, micro_batch=1, before_dump=check_stage)
    run = case.check(*shape(2, 1, 2), "layout.spares=1", inject((3, 1, "backward")), faults=1)
    assert {tuple(event["degrees"]) for event in run.events("step")} == {(1, 1)}


@pytest.mark.parametrize(
    ("worker", "phase"),
    [
        (1, "handover"),
        *(pytest.param(w, phase, marks=soak) for w in range(3) for phase in PHASES[::2]),
    ],
)
def test_a_stuck_worker_is_blamed_and_not_the_stages_that_wait(worker, phase):
    settings = [*shape(2, 1, 3), *clock.SETTINGS, inject(fault("hang", worker, 2, phase=phase))]
    run = staged(3, steps=4, global_batch=8).check(*settings, faults=1, setup=clock.install)
    lost = [(event["worker"], event["reason"]) for event in run.events("lost")]
    assert lost == [(worker, "stuck for 120 s")]


def test_the_audit_finds_a_flipped_bit_in_a_later_stage():
    flip = inject(fault("bitflip", 3, 1, phase="optimizer"))
    settings = [*shape(3, 1, 2), flip, "audit.every=1", "snapshot.every=1"]
    run = staged(steps=3).run(*settings).succeeded(1)
    assert [event["culprits"] for event in run.events("corruption")] == [[3]]
    staged(steps=3).compare(run)


@soak
def test_a_drain():
    def drain(job, step):
        if job.worker == 0 and step.index == 0:
            operate.request(job.run_dir, 6, drain=True)
            wait_until(lambda: job._runtime.client.record.state != "run", "the pause")

    run = staged(steps=4, after_step=drain).check(*shape(2, 2, 2), faults=0)
    assert run.stage_degrees[-1] == ((2, 2), (2, 1))


def test_a_preempted_job_saves_and_resumes():
    def preempt(job, step):
        if job.worker == 3 and step.index == 0:
            job._runtime.client.send(Preempted("a notice"))
            wait_until(lambda: job._runtime.client.record.state != "run", "the pause")

    run = staged(steps=4, after_step=preempt).run(*shape(2, 1, 2))
    saved = run.events("checkpoint")[-1]["step"]
    assert run.code == 75 and saved == len(run.events("step")) < 4
    assert staged(steps=4).check(*shape(2, 1, 2), faults=0).events("resume")[0]["step"] == saved


def test_a_checkpoint_loads_at_any_count_of_stages(tmp_path):
    for steps, layout in enumerate([(1, 2, 1), (2, 1, 3), (1, 2, 2)], 1):
        run = (case := staged(3, steps=steps)).run(*shape(*layout)).succeeded()
    assert [(e["step"], e["differences"][1:]) for e in run.events("resume")] == [(1, []), (2, [])]
    case.compare(run)
    export(run.dir, tmp_path / "weights", print)
    expected = torch.load(run.dir / "weights.pt")
    del expected["lm_head.weight"]
    torch.testing.assert_close(load_file(tmp_path / "weights/model.safetensors"), dict(expected))


def test_a_replica_is_parked_if_its_measured_activations_would_not_fit():
    def degrees(length):
        data = [dict.fromkeys(("input_ids", "labels"), torch.arange(length) % 67)]
        case = Case(llama(6, 6, layers=2), data, steps=2, global_batch=2, micro_batch=1)
        budget = [f"layout.memory_gib={1_000_000 / 2**30}", "reshard.chunk_bytes=4000"]
        run = case.run(*shape(2, 2, 2), inject((7, 1)), *budget, name=f"run-{length}")
        return run.succeeded(1).stage_degrees[-1]

    assert degrees(8) == ((2, 2), (2, 1)) and degrees(256) == ((2, 2), (0, 0))
