"""Snapshots, checkpoints, and preemption."""

import os
import pickle
import re
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from ntp.state.storage import export as exporting
from ntp.state.storage import writing
from tests.support import clock, nccl_rules
from tests.support.launching import (
    LOOP,
    descendants,
    finish,
    inject,
    launch,
    read_events,
    restores,
    saved_steps,
    shape,
    start,
    torchrun,
    wait_until,
)
from tests.support.nccl_rules import STRICT
from tests.support.parity import Case, adamw, llama, tokens
from tests.support.sweeps import sweep
from tests.support.tiny import Tally


def scheduled(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-6)
    return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.5)


@pytest.mark.soak
def test_a_single_replica_goes_from_8_to_7_and_back():
    case = Case(llama(16, 4, head_dim=2), optimize=scheduled, micro_batch=6, regrown_by=(4,))
    run = case.check(*shape(1, 8), inject((3, 2, "commit")), faults=1)
    assert run.degrees == [(8,), (7,), (8,)]
    assert restores(run) == [("snapshot", 2)]
    assert [event["lost_steps"] for event in run.events("layout")] == [0, 0, 0]


@pytest.mark.parametrize("phase", sweep(["forward", "sync", "vote", "optimizer"], "sync", "vote"))
def test_a_single_replica_loses_at_most_one_step(phase):
    """The second kill comes just after the step that regrew, and the third in the last step."""
    case = Case(steps=8, micro_batch=6, regrown_by=(3, 7), shuffle=True, optimize=scheduled)
    faults = inject((0, 1, phase), (1, 4, phase), (2, 7, phase))
    run = case.check(*shape(1, 3), faults, faults=3)
    reached = 0
    for event in run.events("step", "layout"):
        assert event["event"] == "step" or event["lost_steps"] == reached - event["step"] <= 1
        reached = event["step"] + (event["event"] == "step")


def test_every_holder_of_a_unit_is_lost():
    faults, case = inject((1, 5, "forward"), (4, 5, "groups")), Case(steps=7, processes=True)
    run = case.check(*shape(2, 3), faults, "snapshot.every=3", faults=2)
    assert restores(run) == [("snapshot", 3)] and run.events("layout")[-1]["lost_steps"] == 2
    assert "restored from a snapshot, with 2 steps undone" in run.output
    assert "7 steps and" in run.output


def test_every_worker_is_lost_at_once():
    faults = inject(*((worker, 2, "optimizer") for worker in range(2)))
    case = Case(steps=4)
    run = case.check(*shape(1, 2), faults, "recovery.rejoin_after_s=0", faults=2)
    assert run.degrees == [(2,), (2,)] and restores(run)[0][0] == "snapshot"


def test_a_second_kill_after_a_restore():
    faults = inject((0, 2, "commit"), (1, 2, "groups"))
    run = Case(steps=4).check(*shape(1, 4), faults, faults=2)
    assert run.degrees == [(4,), (3,), (2,)]


def test_a_kill_after_the_loop_costs_no_step():
    run = Case(steps=3).check(*shape(1, 3), inject((0, 3, "gather")), faults=1)
    assert restores(run) == [("snapshot", 3)]


def test_a_restore_while_some_workers_close_the_loop_and_others_do_not():
    """Worker 0 is halted between steps, and worker 1 in the closing vote. Both must go back."""

    def linger(job, step):
        if (
            job.worker == 0
            and step.index == 2
            and len(job._runtime.member.record.layout.workers) == 3
        ):
            wait_until(lambda: job._runtime.mesh.halted, "the kill")
        if job.worker == 2 and step.index == 2:
            wait_until(lambda: Path("run/state-2-1").exists(), "worker 1")
            wait_until(lambda: read_events("run", "checkpoint"), "the checkpoint")
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)

    settings = ["snapshot.every=0", "checkpoint.every=2"]
    run = Case(steps=3, after_step=linger).check(*shape(1, 3), *settings, faults=0)
    assert restores(run) == [("checkpoint", 2)] and "all waited" not in run.output


def test_older_weights_never_pass_for_the_final_ones():
    def train(job):
        model = job.parallelize(llama()())
        for step in job.steps(tokens(), adamw(model)[0], count=9, global_batch=2, micro_batch=2):
            with step:
                step.backward(model(**step.batches[0]).loss)
            if step.index == 2:
                break
        Path(f"left-{job.worker}").touch()
        wait_until(lambda: len([*Path().glob("left-*")]) == 3, "all to commit")
        if job.full_state_dict():
            Path("saved").touch()

    run = launch(train, *shape(1, 3), inject((1, 3, "gather")))
    assert run.code == 1 and "lost the last steps" in run.output and not Path("saved").exists()


def test_state_changes_once_a_step_when_an_evaluation_goes_back():
    def train(job):
        model, tally = job.parallelize(llama()()), Tally()
        options = {"count": 5, "global_batch": 2, "micro_batch": 2, "state": {"tally": tally}}
        for step in job.steps(tokens(), adamw(model)[0], **options):
            with step:
                step.backward(model(**step.batches[0]).loss)
            if step.committed:
                job.evaluate(lambda batch: model(**batch).loss, tokens(2), micro_batch=2)
                tally.seen[step.index] += 1
        assert tally.seen == dict.fromkeys(range(5), 1)

    run = launch(train, *shape(1, 3), inject((1, 3, "evaluate")), "recovery.rejoin_after_s=null")
    assert restores(run.succeeded(1)) == [("snapshot", 2)]


def test_a_failed_snapshot_does_not_cost_the_older_one():
    def fill_memory():
        from ntp.job import saving

        write = saving.map_part

        def failing(mapping, pieces, about):
            if about["step"] in (2, 3) and about["generation"] == 0:
                mapping.resize(0)
                mapping.resize(1 << 50)
            return write(mapping, pieces, about)

        saving.map_part = failing

    run = Case(steps=5).check(*shape(1, 2), inject((1, 3, "commit")), faults=1, setup=fill_memory)
    assert restores(run)[-1] == ("snapshot", 1) and "cannot take snapshots" in run.output


def test_a_slow_disk_evicts_nobody():
    slow = inject({"kind": "slow", "worker": 1, "step": 2, "phase": "save", "delay_s": 300})
    settings = [*shape(1, 2), "checkpoint.every=2", *clock.SETTINGS, slow]
    assert Case(steps=6).check(*settings, faults=1, setup=clock.install).events("lost") == []


def test_resuming_takes_the_checkpoints_parameter_groups():
    def split(model):
        groups = [{"params": [p for p in model.parameters() if p.dim() == n]} for n in (1, 2)]
        return torch.optim.AdamW(groups, lr=1), None

    Case(steps=2).run(*shape(1, 2)).succeeded()
    shutil.copytree("run/checkpoints/step-00000002", "run/checkpoints/step-00000002.old")
    Case(steps=4).compare(Case(steps=4, optimize=split).run(*shape(1, 2)).succeeded())
    assert "step-00000002.old" in saved_steps(), "the user's own copy was deleted"


@pytest.mark.soak
def test_the_checkpoint_rung_under_nccl_rules():
    def once_saved(job, step):
        if step.index == 2:
            wait_until(lambda: read_events(job.run_dir, "checkpoint"), "the checkpoint")

    settings = [*shape(1, 3), *STRICT, "snapshot.every=0", "checkpoint.every=2", inject((1, 3))]
    run = Case(steps=5, after_step=once_saved).check(*settings, faults=1, setup=nccl_rules.install)
    assert restores(run) == [("checkpoint", 2)]


def test_too_little_shared_memory_is_found_at_the_start():
    def tiny():
        shutil.disk_usage = lambda _: SimpleNamespace(free=1000)

    run = Case().run(*shape(1, 2), setup=tiny)
    run.refused("/dev/shm", "snapshot.every=0")
    assert run.events("step") == []


@pytest.mark.parametrize("later", sweep([(3, 2), (1, 5), (1, 1)], (3, 2)), ids=str)
def test_resuming_at_any_shape(later):
    """It is saved while degraded. Blocks of channels and rows differ with the degree."""
    options = {"build": llama(6, 2, channels=256), "optimize": scheduled, "shuffle": True}
    options["micro_batch"] = 6
    Case(steps=3, **options).run(*shape(2, 4), inject((5, 1))).succeeded(1)
    run = Case(steps=7, **options).check(*shape(*later), faults=1)
    assert restores(run) == [("checkpoint", 3)] and "resuming at step 3" in run.output
    assert saved_steps() == ["step-00000003", "step-00000007"]


def test_each_unit_is_written_once_and_old_checkpoints_go():
    case = Case(llama(6, 2), steps=7)
    run = case.check(*shape(2, 4), "checkpoint.every=2", "checkpoint.keep=3", faults=0)
    assert [event["step"] for event in run.events("checkpoint")] == [2, 4, 6, 7]
    assert saved_steps() == ["step-00000004", "step-00000006", "step-00000007"]
    parts = [load_file(p) for p in Path("run/checkpoints/step-00000007").glob("*.safetensors")]
    stored = sum(v.numel() for part in parts for k, v in part.items() if k != "::description")
    assert stored == 3 * sum(parameter.numel() for parameter in case.build().parameters())


def test_bf16_weights_and_masters_keep_their_bits():
    def dumps(step):
        return [
            pickle.loads(Path(f"run/state-{step}-{w}").read_bytes())["tensors"] for w in range(3)
        ]

    build = llama(dtype=torch.bfloat16)
    Case(build, steps=4).run(*shape(1, 3)).succeeded()
    unbroken = dumps(3)
    shutil.rmtree("run")
    for steps, tp in ((2, 3), (2, 2), (4, 3)):
        Case(build, steps=steps).run(*shape(1, tp)).succeeded()
    for ours, theirs in zip(dumps(3), unbroken, strict=True):
        assert ours.keys() == theirs.keys() and any(key == "<master>" for _, key in ours)
        assert all(ours[key][2].tobytes() == theirs[key][2].tobytes() for key in ours)


def truncate(folder):
    part = folder / "part-00001.safetensors"
    part.write_bytes(part.read_bytes()[:-9])


def flip(offset):
    def damage(folder):
        data = bytearray((folder / "part-00000.safetensors").read_bytes())
        data[offset if offset < 0 else data.index(b"runs") + offset] ^= 1
        (folder / "part-00000.safetensors").write_bytes(data)

    return damage


DAMAGE = {
    "truncated": truncate,
    "a flipped value": flip(-2000),
    "a flipped header": flip(10),
    "a missing part": lambda folder: (folder / "part-00001.safetensors").unlink(),
    "a cursor out of range": lambda folder: (folder / "manifest.json").write_text(
        '{"format": 1, "step": 3, "cursor": 1e999}'
    ),
    "a bad manifest": lambda folder: (folder / "manifest.json").write_text("{"),
}


@pytest.mark.parametrize("damage", sweep(DAMAGE, "truncated", "a flipped value"))
def test_the_newest_whole_checkpoint_loads(damage):
    Case(steps=3).run(*shape(2, 2), "checkpoint.every=2").succeeded()
    DAMAGE[damage](Path("run/checkpoints/step-00000003"))
    if damage != "a flipped value":  # which may be in optimizer state, and an export reads none
        warnings = []
        assert exporting.export(Path("run"), Path("out"), warnings.append)["step"] == 2
        assert "step-00000003 is damaged" in warnings[0]
    run = Case(steps=3).check(*shape(1, 3), faults=0)
    assert restores(run) == [("checkpoint", 3), ("checkpoint", 2)]
    assert "the checkpoint of step 3 is damaged" in run.output
    assert saved_steps() == ["step-00000002", "step-00000003", "step-00000003.damaged"]


def test_a_job_never_starts_afresh_over_damaged_checkpoints():
    Case(steps=1).run(*shape(1, 2)).succeeded()
    truncate(Path("run/checkpoints/step-00000001"))
    run = Case(steps=2).run(*shape(1, 2))
    assert run.code == 1 and "no whole snapshot or checkpoint" in run.output


def test_a_kill_in_a_save_leaves_the_old_checkpoint_and_saves_again():
    def once_lost(job, step):
        if step.index == 4:
            wait_until(lambda: read_events(job.run_dir, "lost"), "the kill")

    settings = [*shape(2, 2), "checkpoint.every=2", "checkpoint.keep=1", inject((1, 4, "save"))]
    run = Case(steps=7, after_step=once_lost, processes=True).check(*settings, faults=1)
    assert [event["step"] for event in run.events("checkpoint")][:2] in ([2, 4], [2, 5])
    assert run.events("checkpoint")[1]["time"] > run.events("lost")[0]["time"]
    assert saved_steps() == ["step-00000007"]


def test_a_full_disk_costs_a_checkpoint_and_fails_the_job_only_if_that_was_its_last():
    def fill_disk():
        fsync = os.fsync

        def failing(fd):
            if "step-00000004" in os.readlink(f"/proc/self/fd/{fd}"):
                raise OSError(28, os.strerror(28))
            fsync(fd)

        os.fsync = failing

    settings = [*shape(1, 2), "checkpoint.every=2", "checkpoint.keep=1"]
    run = Case(steps=4).run(*settings, setup=fill_disk)
    assert run.code == 1 and "The last checkpoint, of step 4, was not saved: No space" in run.output
    assert saved_steps() == ["step-00000002"] and (run.dir / "weights.pt").exists()
    run = Case(steps=5).check(*settings, faults=0, setup=fill_disk)
    assert run.output.count("step 4 was not saved: No space left") > 1
    assert saved_steps() == ["step-00000005"]


def test_training_and_a_reshard_go_on_during_a_save():
    def slow_disk():
        write = writing.write_part

        def late(fd, pieces, about):
            if about["step"] == 3:
                wait_until(lambda: len(read_events("run", "step")) == 5, "two more steps")
            return write(fd, pieces, about)

        writing.write_part = late

    case = Case(steps=5, regrown_by=(4,))
    case.check(*shape(2, 3), "checkpoint.every=3", inject((4, 1)), faults=1, setup=slow_disk)
    shutil.rmtree("run/checkpoints/step-00000005")
    for path in Path("run").glob("state-[34]-*"):
        path.unlink()
    assert restores(Case(steps=5).check(*shape(1, 2), faults=1)) == [("checkpoint", 3)]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"build": llama(channels=24)}, "mlp.gate_proj.weight is ['float64', [22, 16]] there"),
        ({"build": llama(layers=2)}, "layers.1.input_layernorm.weight"),
        ({"optimize": lambda m: (torch.optim.SGD(m.parameters()), None)}, "optimizer is AdamW"),
    ],
    ids=["shape", "layers", "optimizer"],
)
def test_a_different_job_in_the_same_folder_is_refused_by_name(changes, words):
    Case(steps=1).run(*shape(1, 2)).succeeded()
    Path("run.log").unlink()
    Case(steps=2, **changes).run(*shape(1, 2)).refused(words)
    assert saved_steps() == ["step-00000001"]


@pytest.mark.parametrize("name", ["events.jsonl", "checkpoints/step-00000001/manifest.json"])
def test_a_newer_format_is_refused_by_name(name):
    Case(steps=1).run(*shape(1, 1)).succeeded()
    path = Path("run", name)
    path.write_text(re.sub(r'"format": \d', '"format": 9', path.read_text()))
    Path("run.log").unlink()
    Case(steps=2).run(*shape(1, 1)).refused("format 9", path.name)


@pytest.mark.parametrize(
    ("way", "number", "everyone"),
    [([], signal.SIGUSR1, False), ([], signal.SIGTERM, True), (torchrun(2), signal.SIGTERM, False)],
    ids=["the launcher", "every process", "torchrun"],
)
def test_preemption(way, number, everyone):
    process = start(*way, LOOP, "--forever", "run.dir=run", *shape(1 if way else 2, 2))
    wait_until(lambda: read_events("run", "step"), "a step")
    Case().run(*shape(1, 1)).refused("Another job is running")
    for pid in [process.pid, *(descendants(process.pid) if everyone else ())]:
        os.kill(pid, number)
    run = finish(process)
    assert run.events("end")[0]["exit_code"] == 75 and (way or run.code == 75), run.output
    assert run.events("lost") == [] and not (run.dir / "weights.pt").exists()
    assert [e["step"] for e in run.events("checkpoint")][-1] == run.events("step")[-1]["step"] + 1
    assert f"preempted by {number.name}; the same run.dir resumes" in run.output


def test_the_grace_period_is_kept_when_a_worker_is_stuck():
    process = start(LOOP, "--forever", "run.dir=run", *shape(1, 2), "preemption.grace_s=1")
    wait_until(lambda: read_events("run", "step"), "a step")
    os.kill(read_events("run", "worker")[0]["pid"], signal.SIGSTOP)
    process.terminate()
    run = finish(process)
    assert run.code == 75 and "were not saved" in run.output
