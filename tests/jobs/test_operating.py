"""Hangs, flapping, drains, and the other injected faults."""

import json
import os
import signal
from pathlib import Path

import pytest

import ntp
from ntp.cli import operate
from tests.support import clock
from tests.support.launching import (
    LOOP,
    alive,
    command,
    fault,
    finish,
    inject,
    launch,
    read_events,
    shape,
    start,
    wait_until,
)
from tests.support.parity import Case, adamw, llama, tokens


def losses(run):
    return [(event["worker"], event["reason"]) for event in run.events("lost")]


@pytest.mark.parametrize("phase", ["forward", "vote"])
def test_a_frozen_worker_is_evicted_and_does_nothing_when_it_wakes(phase):
    def wake_it(job, step):
        if job.worker == 0 and not step.committed and read_events("run", "lost"):
            pid = next(e["pid"] for e in read_events("run", "worker") if e["worker"] == 2)
            os.kill(pid, signal.SIGCONT)
            wait_until(lambda: not alive(pid), "the evicted worker to go")

    def never_kill():  # as when its supervisor cannot be reached
        from ntp.launcher import worker_process

        worker_process._STACK_DUMP_S = 999
        clock.install()

    case = Case(steps=5, after_step=wake_it, processes=True)
    frozen = inject(fault("freeze", 2, 2, phase=phase))
    run = case.check(*shape(2, 2), *clock.SETTINGS, frozen, faults=1, setup=never_kill)
    assert losses(run) == [(2, "silent for 120 s")]
    assert (run.dir / "stacks-2.0.txt").exists(), "it never woke"
    assert not (run.dir / "state-3-2").exists()


@pytest.mark.parametrize("phase", ["forward", "backward", "optimizer"])
def test_a_stuck_worker_is_blamed_and_not_those_who_wait(phase):
    stuck = inject(fault("hang", 4, 2, phase=phase))
    settings = [*shape(2, 3), *clock.SETTINGS, stuck, "sync.bucket_bytes=1"]
    run = Case(steps=4).check(*settings, faults=1, setup=clock.install)
    assert losses(run) == [(4, "stuck for 120 s")]
    assert "in _fire" in (run.dir / "stacks-4.0.txt").read_text()


def test_slow_first_steps_and_long_pauses_evict_nobody():
    def dawdle(job, step):
        if job.is_leader and step.committed and step.index == 1:
            clock.sleep(2 * clock.TIMEOUT_S, job.worker)

    slow = {"delay_s": 2 * clock.TIMEOUT_S}
    faults = [
        fault("slow", 1, 0, **slow),
        (3, 3, "forward"),
        fault("slow", 0, 5, phase="gather", **slow),
    ]
    faults.append(fault("slow", 2, 3, phase="commit", **slow))  # the first step after a reshard
    case = Case(steps=5, after_step=dawdle)
    run = case.check(*shape(2, 2), *clock.SETTINGS, inject(*faults), faults=4, setup=clock.install)
    assert losses(run) == [(3, "killed by SIGKILL")] and len(run.degrees) == 2


def test_calls_that_do_not_match_end_the_job_with_advice():
    def train(job):
        model = job.parallelize(llama()())
        for step in job.steps(tokens(), adamw(model)[0], count=3, global_batch=4, micro_batch=2):
            with step:
                for batch in step.batches if job.worker == 0 or step.index == 0 else ():
                    step.backward(model(**batch).loss)
                if job.worker == 1 and step.index:
                    clock.advance(2 * clock.TIMEOUT_S)

    run = launch(
        train, *shape(1, 2), *clock.SETTINGS, "recovery.max_attempts=2", setup=clock.install
    )
    assert run.code == 1 and "the tensor group of workers 0, 1" in run.output
    assert "same calls?" in run.output and losses(run) == []


def test_a_flapping_worker_waits_longer_each_time_and_is_then_quarantined():
    flap = inject({"kind": "kill", "worker": 3, "rate": 1})
    settings = [flap, "recovery.rejoin_after_s=0.2", "recovery.quarantine_after=3"]
    process = start(LOOP, "--forever", "run.dir=run", *shape(2, 2), *settings)
    try:
        wait_until(lambda: len(read_events("run", "probe")) == 3, "three losses")
        assert [event["quarantined"] for event in read_events("run", "probe")] == [0, 0, 1]
        wait_until(lambda: operate.status(Path("run"))["workers"][3] == "quarantined", "the status")
        assert len(read_events("run", "fault")) == 3 and len(read_events("run", "worker")) == 6
        # A death may be logged late, but a start is logged before that worker trains.
        first, second, third = (e["time"] for e in read_events("run", "worker") if e["worker"] == 3)
        assert second - first >= 0.2 and third - second >= 1
        operate.request(Path("run"), 3, drain=False)
        wait_until(lambda: len(read_events("run", "lost")) > 3, "its return, and its next failure")
    finally:
        process.terminate()
    assert "worker 3 keeps failing" in finish(process).output


def test_a_drain_wastes_no_step_even_with_one_replica():
    def operator(job, step):
        if job.worker == 1 and step.index in (1, 3):
            operate.request(job.run_dir, 0, drain=step.index == 1)
            wait_until(lambda: job._runtime.client.record.state == "pause", "the pause")
        assert step.committed

    case = Case(steps=7, after_step=operator)
    run = case.check(*shape(1, 3), "snapshot.every=0", faults=0)
    assert [event["degrees"] for event in run.events("step")] == [[3]] * 3 + [[2]] * 2 + [[3]] * 2
    assert [e["reason"] for e in run.events("layout")][1:] == [
        "worker 0 drained",
        "worker 0 returned",
    ]
    assert len(run.events("worker")) == 3


def test_a_job_with_only_a_drained_worker_left_waits_for_the_others():
    def operator(job, step):
        if job.worker == 0 and step.index == 0:
            operate.request(job.run_dir, 1, drain=True)
            wait_until(lambda: job._runtime.client.record.state == "pause", "the pause")

    settings = [*shape(1, 2), inject((0, 4, "commit")), "recovery.rejoin_after_s=0"]
    assert Case(after_step=operator).check(*settings, faults=1).degrees == [(2,), (1,), (1,)]


def test_the_commands_on_a_running_job():
    def ntp_command(*arguments):
        return command("-m", "ntp", *arguments)

    process = start(LOOP, "--forever", "run.dir=run", *shape(1, 2))
    try:
        wait_until(lambda: read_events("run", "step"), "a step")
        assert ntp_command("drain", "run", "1").code == 0
        wait_until(lambda: "drained" in operate.status(Path("run"))["workers"], "the drain")
        assert ntp_command("status", "run").output.endswith("degrees 1\ntraining: 0\ndrained: 1\n")
        for worker, words in ((0, "cannot be drained"), (2, "0 to 1")):
            with pytest.raises(ntp.UsageError, match=words):
                operate.request(Path("run"), worker, drain=True)
        assert json.loads(ntp_command("restore", "run", "1", "--json").output)["worker"] == 1
        wait_until(lambda: operate.status(Path("run"))["degrees"] == [2], "the return")
    finally:
        process.terminate()
    assert finish(process).code == 75
    assert operate.describe(operate.status(Path("run"))).startswith(
        "not running; it ended with code 75: preempted"
    )
    with pytest.raises(ntp.UsageError, match="No job is running"):
        operate.request(Path("run"), 0, drain=True)


def test_faults_by_time_and_by_seeded_rate():
    faults = [
        {"kind": "nonfinite", "rate": 0.3},
        {"kind": "slow", "worker": 1, "time_s": 0, "times": 2, "delay_s": 0.01},
    ]

    def fired(name, seed):
        case = Case(steps=12)
        run = case.run(*shape(2, 2), inject(*faults), f"run.seed={seed}", name=name)
        events = run.succeeded().events("fault")
        assert [e["step"] for e in events if e["kind"] == "slow"] == [0, 1]
        poisoned = [(e["step"], e["worker"]) for e in events if e["kind"] == "nonfinite"]
        assert [e["step"] for e in run.events("step") if e["skipped"]] == [s for s, _ in poisoned]
        return poisoned

    assert fired("a", 0) == fired("b", 0) != fired("c", 1) != []
