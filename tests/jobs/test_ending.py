"""A job that ends saves what it has committed, and exit code 0 means that the result is there."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from ntp.state.storage.export import export
from tests.support.launching import (
    LOOP,
    all_but_the_store,
    descendants,
    finish,
    inject,
    launch,
    read_events,
    restores,
    saved_steps,
    shape,
    start,
    wait_until,
)
from tests.support.parity import Case, adamw, llama, own, tokens


def until_break(job, last, between=lambda model: None):
    model = job.parallelize(llama()())
    for step in job.steps(tokens(), adamw(model)[0], count=99, global_batch=4, micro_batch=4):
        with step:
            for batch in step.batches:
                step.backward(model(**batch).loss)
        if step.committed:
            between(model)
            if step.index == last:
                break
    return model


def test_leaving_the_loop_by_break_saves():
    def train(job):
        until_break(job, 6)
        if weights := job.full_state_dict():
            torch.save(weights, "weights.pt")

    launch(train, *shape(2, 2), "checkpoint.every=4").succeeded()
    assert export(Path("run"), Path("out"), pytest.fail)["step"] == 7
    exported = load_file("out/model.safetensors")
    weights = {name: x for name, x in torch.load("weights.pt").items() if name in exported}
    torch.testing.assert_close(exported, weights, rtol=0, atol=0)


def test_weights_that_the_script_changed_after_a_break_are_no_steps():
    def train(job):
        until_break(job, 1).lm_head.weight.data.zero_()

    run = launch(train, *shape(1, 2)).succeeded()
    assert "the script has changed the weights" in run.output and run.events("checkpoint") == []


def test_a_break_after_an_evaluation_that_went_back_is_no_success():
    def train(job):
        evaluate = lambda m: job.evaluate(lambda b: m(**b).loss, tokens(2), micro_batch=2)  # noqa: E731
        until_break(job, 2, evaluate)

    run = launch(train, *shape(1, 3), inject((1, 3, "evaluate")), "recovery.rejoin_after_s=null")
    assert restores(run) == [("snapshot", 2)]
    assert run.code == 1 and "lost the last steps" in run.output


@pytest.mark.parametrize("takes_weights", [False, True])
def test_a_break_after_a_try_that_did_not_commit_is_no_success(takes_weights):
    def train(job):
        model = job.parallelize(llama()())
        for step in job.steps(tokens(), adamw(model)[0], count=9, global_batch=2, micro_batch=2):
            with step:
                for batch in step.batches:
                    step.backward(model(**batch).loss)
            if step.index == 2:
                break
        if takes_weights and job.full_state_dict():
            Path("saved").touch()

    run = launch(train, *shape(2, 2), inject((1, 2)), "recovery.rejoin_after_s=null")
    assert run.code == 2 and "if step.committed" in run.output and run.events("fault")
    assert saved_steps() == ["step-00000002"] and not Path("saved").exists()
    Path("run.log").unlink()
    launch(train, *shape(2, 2)).succeeded(faults=None)
    assert saved_steps()[-1] == "step-00000003"


@pytest.mark.parametrize("place", ["forward", "between steps"])
@pytest.mark.parametrize("layout", [(1, 2), (2, 2)], ids=str)
def test_a_bug_ends_the_job_once_its_committed_steps_are_saved(place, layout):
    def check(here, index):
        if (here, own.worker, index) == (place, 1, 3):
            wait_until(lambda: len([*Path("run").glob("state-2-*")]) == 2 * layout[0], "the others")
            raise AssertionError("a bug")

    def loss(model, batch, index):
        check("forward", index)
        return model(**batch).loss

    buggy = Case(loss=loss, after_step=lambda job, step: check("between steps", step.index + 1))
    run = buggy.run(*shape(*layout))
    assert run.code == 1 and "AssertionError: a bug" in run.output
    assert saved_steps() == ["step-00000003"] and run.events("lost") == []
    Path("run.log").unlink()
    assert restores(Case().check(*shape(1, 3), faults=0)) == [("checkpoint", 3)]


@pytest.mark.parametrize(
    ("place", "code", "expected", "words"),
    [
        ("forward", 0, 2, ""),
        ("between steps", 0, 2, "others that have returned from train"),
        ("between steps", 3, 3, "called sys.exit(3)"),
        ("between steps", "it diverged", 1, "error: it diverged"),
    ],
)
def test_one_worker_calls_sys_exit(place, code, expected, words):
    def leave(here, index):
        if (here, own.worker, index) == (place, 0, 2):
            sys.exit(code)

    def loss(model, batch, index):
        leave("forward", index)
        return model(**batch).loss

    case = Case(loss=loss, after_step=lambda job, step: leave("between steps", step.index + 1))
    run = case.run(*shape(1, 2), "recovery.hang_timeout_s=9999")
    assert run.code == expected and words in run.output and "Traceback" not in run.output
    assert saved_steps() == ["step-00000002"]


def test_a_break_before_the_step_is_entered_is_no_mistake():
    class BreaksEarly(Case):
        def train(self, job):
            model = job.parallelize(self.build())
            options = {"count": 9, "global_batch": 2, "micro_batch": 2}
            for step in job.steps(self.data, adamw(model)[0], **options):
                if step.index == 2:
                    if job.worker:
                        wait_until(lambda: job._runtime.client.record.final_votes, "worker 0")
                    break
                with step:
                    self.backward(model, step.batches[0], step)

    BreaksEarly().run(*shape(1, 2)).succeeded()
    assert saved_steps() == ["step-00000002"]


def test_a_job_that_cannot_get_past_a_step_saves_those_before_it():
    faults = inject({"kind": "device_error", "worker": 1, "step": 2})
    run = Case().run(*shape(2, 2), faults, "recovery.max_attempts=1")
    assert run.code == 1 and saved_steps() == ["step-00000002"] and run.events("fault")


def test_another_worker_writes_the_weights_if_the_leader_dies_with_them():
    def train(job):
        until_break(job, 1)
        if job.full_state_dict():
            if job.worker == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            Path("written").write_text(str(job.worker))

    run = launch(train, *shape(2, 2), "recovery.rejoin_after_s=null", processes=True).succeeded()
    assert Path("written").read_text() != "0" and run.events("lost")[0]["worker"] == 0


def test_a_hang_up_saves_first():
    process = start(LOOP, "--forever", "run.dir=run", *shape(1, 2))
    wait_until(lambda: read_events("run", "step"), "a step")
    for pid in [process.pid, *descendants(process.pid)]:
        os.kill(pid, signal.SIGHUP)
    run = finish(process)
    assert run.code == 129 and run.events("lost") == [], run.output
    assert run.events("checkpoint")[-1]["step"] == run.events("step")[-1]["step"] + 1


def test_the_log_gets_its_end_when_the_grace_period_runs_out_with_no_controller():
    process = start(LOOP, "--forever", "run.dir=run", *shape(1, 1), "preemption.grace_s=0.1")
    wait_until(lambda: read_events("run", "step"), "a step")
    for pid in all_but_the_store(process.pid):
        os.kill(pid, signal.SIGSTOP)
    process.terminate()
    run = finish(process)
    assert run.code == 143 and "before the last steps were saved" in run.output
    assert [event["exit_code"] for event in run.events("end")] == [143]
