"""Kills at every point of the protocol. For each phase, at least one is a real SIGKILL."""

import contextlib
import multiprocessing
import os
import random
import signal
import time

import pytest
import torch

from tests.support.launching import alive, inject, launch, read_events, shape, wait_until
from tests.support.parity import Case, adamw, llama, own, tokens
from tests.support.sweeps import sweep


def test_a_kill_in_each_phase():
    """Each victim returns before the next falls. Worker 0, the leader, is among them."""
    phases = ["forward", "backward", "sync", "commit", "vote", "optimizer"]
    faults = [(worker, 3 * worker, phase) for worker, phase in enumerate(phases)]
    case = Case(steps=19, regrown_by=tuple(range(3, 19, 3)), processes=True)
    run = case.check(*shape(2, 3), inject(*faults), faults=6)
    assert run.degrees[1::2] == [(2, 3)] * 3 + [(3, 2)] * 3
    assert set(run.degrees[::2]) == {(3, 3)}


@pytest.mark.parametrize("phase", ["forward", "sync", "vote", "optimizer", "gather"])
def test_the_leader_is_killed_in_the_last_step(phase):
    case = Case(steps=2, processes=phase == "gather")
    run = case.check(*shape(2, 2), inject((0, 1, phase)), faults=1)
    assert run.degrees == [(2, 2), (1, 2)]


def test_a_kill_inside_the_vote_rolls_everyone_forward():
    """Worker 3 has the result and dies before passing it on: only replica 0 can finish."""

    def slow_news():
        # The controller must not halt replica 0 before it has had its chance to finish.
        from ntp.control.service.client import ControllerClient

        claim = ControllerClient.claim_fault

        def claim_late(self, *arguments):
            wait_until(lambda: os.path.exists("run/state-2-1"), "replica 0 to commit")
            return claim(self, *arguments)

        ControllerClient.claim_fault = claim_late

    def collective_after_every_try(job, step):
        job.full_state_dict()

    for name, after in (("plain", Case.after_step), ("chatty", collective_after_every_try)):
        os.mkdir(name)
        os.chdir(name)
        case = Case(steps=4, after_step=after)
        run = case.check(*shape(2, 3), inject((3, 2, "vote")), faults=1, setup=slow_news)
        recovery = run.events("layout")[1]
        assert (recovery["step"], recovery["rolled_forward"]) == (3, 2)
        assert tuple(run.events("step")[2]["degrees"]) == (3, 3)
        assert (run.dir / "state-2-4").exists() and (run.dir / "state-2-5").exists()
        os.chdir("..")


@pytest.mark.parametrize("mode", ["overlapped", pytest.param("blocking", marks=pytest.mark.soak)])
@pytest.mark.parametrize(
    "second",
    sweep([(5, "groups"), (6, "transfer"), (2, "transfer"), (7, "commit")], (2, "transfer")),
    ids=str,
)
def test_a_second_kill_during_recovery(second, mode):
    victim, phase = second
    case = Case(steps=5, regrown_by=(4,), processes=victim in (5, 6))
    faults = inject((4, 2, "forward"), (victim, 2, phase))
    # Worker 2 takes no part in that transfer unless it is the source, so give it a part.
    if victim == 2:
        faults = inject((6, 2, "forward"), (2, 2, phase))
    extra = [*shape(3, 4), "reshard.chunk_bytes=600", f"reshard.mode={mode}"]
    run = case.check(*extra, faults, faults=2)
    assert [sum(degrees) for degrees in run.degrees] == [12, 11, 10, 12]
    assert [sum(event["degrees"]) for event in run.events("step")] == [12, 12, 10, 10, 12]


def test_a_finished_transfer_counts_though_its_step_never_committed():
    """The source dies in the vote; by then its units are in the other replica, and only there."""
    faults = inject((4, 1, "forward"), (1, 1, "commit"))

    def after_the_transfer():
        from ntp.faults.injector import Injector
        from ntp.state.live.holdings import Holdings

        filled, reach = Holdings.filled, Injector.reach

        def note(self):
            filled(self)
            open(f"filled-{id(self)}", "w").close()

        def reach_late(self, phase):
            if phase == "commit" and self._step() == 1 and self._faults:
                wait_until(lambda: sum("filled" in n for n in os.listdir()) >= 3, "the receivers")
            reach(self, phase)

        Holdings.filled, Injector.reach = note, reach_late

    run = Case(steps=3).check(
        *shape(2, 3), faults, "snapshot.every=0", faults=2, setup=after_the_transfer
    )
    assert run.degrees == [(3, 3), (3, 2), (2, 2)]


@pytest.mark.parametrize("victim", [3, 4], ids=["the joiner", "its source"])
def test_a_kill_while_growing_back(victim):
    case = Case(steps=6, regrown_by=(3, 5))
    faults = inject((3, 1, "forward"), (victim, 3, "transfer"))
    run = case.check(*shape(2, 3), faults, "reshard.chunk_bytes=600", faults=2)
    assert run.degrees == [(3, 3), (3, 2), (3, 3), (3, 2), (3, 3)]


def test_a_kill_in_a_call_between_the_yield_and_the_block():
    def peek(model, index):
        if index == 1 and hasattr(own, "job"):  # the reference has none
            own.job.full_state_dict()

    run = Case(steps=3, before_step=peek).check(*shape(2, 2), inject((3, 1, "gather")), faults=1)
    assert [sum(event["degrees"]) for event in run.events("step")] == [4, 3, 3]


def test_a_replica_is_parked_and_comes_back():
    case = Case(steps=6, regrown_by=(4,))
    run = case.check(*shape(2, 3), inject((1, 1)), "layout.min_tp=3", faults=1)
    assert run.degrees == [(3, 3), (0, 3), (3, 3)]
    assert len(run.events("worker")) == 7


def test_a_parked_worker_hands_over_the_last_copy():
    """Replica 1 is parked in the same recovery in which replica 0 loses units that it has."""
    faults = inject((4, 1, "forward"), (5, 1, "groups"), (2, 1, "groups"))
    case = Case(steps=3, after_step=lambda job, step: step.committed or job.full_state_dict())
    run = case.check(*shape(2, 4), faults, "layout.min_tp=3", "snapshot.every=0", faults=3)
    assert run.degrees[-1] == (3, 0)


def test_a_replica_that_no_longer_fits_is_parked():
    # A third of the model takes 114 kB, and a half 160 kB.
    budget = [f"layout.memory_gib={135_000 / 2**30}", "reshard.chunk_bytes=64"]
    run = Case(llama(6, 6, layers=2), steps=3).run(*shape(2, 3), inject((4, 1)), *budget)
    assert run.succeeded(1).degrees == [(3, 3), (3, 0)]


def test_a_worker_that_dies_before_the_first_step():
    class DiesEarly(Case):
        def train(self, job):
            if job.worker == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            super().train(job)

    assert DiesEarly(steps=2, processes=True).check(*shape(2, 2), faults=0).degrees == [(1, 2)]


def test_the_last_copy_ends_the_job_at_once(timed):
    run = Case().run(*shape(1, 3), inject((1, 2)), "snapshot.every=0")
    assert run.code == 1
    assert "worker 1 lost" in run.output and "last copy" in run.output
    assert not timed or run.events("end")[0]["time"] - run.events("fault")[0]["time"] < 3
    assert len(run.events("step")) == 2


def failing(error, who):
    def train(job):
        model = job.parallelize(llama()())
        for step in job.steps(tokens(), adamw(model)[0], count=4, global_batch=6, micro_batch=2):
            with step:
                for batch in step.batches:
                    loss = model(**batch).loss
                    if step.index == 2 and who(job):
                        raise type(error)(*error.args)
                    step.backward(loss)

    return train


@pytest.mark.parametrize(
    "error",
    [ZeroDivisionError("the user's bug"), torch.OutOfMemoryError("CUDA out of memory")],
    ids=lambda error: type(error).__name__,
)
@pytest.mark.parametrize("who", [lambda job: True, lambda job: job.worker == 3], ids=["all", "one"])
def test_an_exception_ends_the_job_once_with_its_traceback(error, who):
    run = launch(failing(error, who), *shape(2, 2))
    assert run.code == 1
    assert run.output.count("Traceback") == 1 and "raise type(error)" in run.output
    assert str(error) in run.output and "at step 2" in run.output
    assert run.events("lost") == []


def test_a_device_error_on_a_broken_device_is_a_lost_worker():
    fault = {"kind": "device_error", "worker": 1, "step": 1, "phase": "backward", "probe": "fail"}

    def await_probe(job, step):
        if step.index == 2:
            wait_until(lambda: read_events(job.run_dir, "probe"), "the probe")

    case = Case(steps=5, after_step=await_probe)
    settings = ["recovery.rejoin_after_s=0", "recovery.max_attempts=1"]
    run = case.check(*shape(2, 2), inject(fault), *settings, faults=1)
    assert run.degrees == [(2, 2), (1, 2)]
    assert {event["passed"] for event in run.events("probe")} == {False}  # however many it had
    assert "AcceleratorError" in run.events("lost")[0]["traceback"]
    assert len(run.events("worker")) == 4


def test_a_device_error_on_a_sound_device_lets_it_return():
    fault = {"kind": "device_error", "worker": 2, "step": 1}
    run = Case(steps=4, regrown_by=(3,)).check(*shape(2, 2), inject(fault), faults=1)
    assert run.degrees == [(2, 2), (2, 1), (2, 2)]


@pytest.mark.parametrize(
    ("who", "words"),
    [(lambda job: job.is_leader, "failed 4 times"), (lambda job: True, "device error")],
    ids=["one at a time", "all"],
)
@pytest.mark.parametrize("mode", sweep(["overlapped", "blocking"], "overlapped"))
def test_a_device_error_on_every_try_is_one_failure(who, words, mode):
    error = torch.AcceleratorError("CUDA error: device-side assert triggered")
    settings = ["recovery.rejoin_after_s=null", f"reshard.mode={mode}"]
    run = launch(failing(error, who), *shape(3, 3), *settings)
    assert run.code == 1
    assert run.output.count("ntp: error:") == run.output.count("Traceback") == 1
    assert words in run.output and "device-side assert" in run.output
    assert {event["step"] for event in run.events("step")} == {0, 1}  # a restore may repeat them


def test_a_device_error_in_all_ends_the_job_though_they_come_back():
    error = torch.AcceleratorError("CUDA error: device-side assert triggered")
    run = launch(failing(error, lambda job: True), *shape(2, 2), "recovery.rejoin_after_s=0")
    assert run.code == 1 and run.output.count("Traceback") == 1
    assert "Step 2 failed 4 times" in run.output and "device-side assert" in run.output


def test_a_corrupted_transfer_is_never_used():
    def corrupt_once():
        from ntp.comm.group import Group

        all_to_all = Group.all_to_all

        def flipping(self, output, input, *sizes):
            if input.dtype == torch.uint8 and len(input) and not os.path.exists("flipped"):
                open("flipped", "w").close()
                input[6] ^= 16  # in an exponent, where rounding cannot hide it
            return all_to_all(self, output, input, *sizes)

        Group.all_to_all = flipping

    run = Case(steps=3).check(*shape(2, 2), inject((3, 1)), faults=1, setup=corrupt_once)
    assert "checksum" in run.events("layout")[2]["reason"]
    assert [event["kind"] for event in run.events("corruption")] == ["transfer"], "it was used"


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(int(os.environ.get("NTP_CHAOS_SEEDS", 1))))
def test_kills_at_random_moments(seed):
    """From outside, often in bursts. One replica is spared at a time, so a copy always remains."""
    rng, over = random.Random(seed), multiprocessing.Event()

    def strike():
        while not over.wait(rng.uniform(0, 0.3)):
            steps, layouts = read_events("run", "step"), read_events("run", "layout")
            if not steps or steps[-1]["generation"] < layouts[-1]["generation"]:
                continue
            whole = [replica for replica, degree in enumerate(steps[-1]["degrees"]) if degree == 3]
            if steps[-1]["step"] > case.steps - 10:
                return
            pids = {event["worker"]: event["pid"] for event in read_events("run", "worker")}
            spared = rng.choice(whole)
            victims = [pid for worker, pid in pids.items() if worker // 3 != spared and alive(pid)]
            for pid in rng.sample(victims, min(len(victims), rng.randint(1, 3))):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                time.sleep(rng.uniform(0, 0.05))
            struck = time.time()
            while not over.wait(0.05) and read_events("run", "step")[-1]["time"] < struck + 0.2:
                pass

    def gather_often(job, step):
        if step.committed and step.index % 3 == 0:
            job.full_state_dict()

    case = Case(steps=50, global_batch=7, after_step=gather_often, processes=True)
    striker = multiprocessing.get_context("fork").Process(target=strike)
    striker.start()
    try:
        settings = ["recovery.rejoin_after_s=0.1", "recovery.max_attempts=99"]
        settings.append("recovery.stable_after_s=0")
        run = case.check(*shape(3, 3), *settings, "sync.bucket_bytes=2000", faults=0)
    finally:
        over.set()
        striker.join()
    assert striker.exitcode == 0 and len(run.events("lost")) >= 5
