"""The benchmarks' contenders, and how their marks are read."""

import threading
import time

import pytest
import torch.distributed as dist

from benchmarks.baselines.fsdp import FsdpLoop
from benchmarks.harness.costs import _python_threads_s
from benchmarks.harness.workload import Workload, check_losses
from benchmarks.suites import healthy
from benchmarks.suites.churn import LOAD, STEP_S, shares
from benchmarks.suites.kill_trials import History
from ntp.launcher.child import Child
from ntp.recipe.llama import Shape


def marks(*steps):
    """Each is a step, when it commits, its workers' pids, and whether that is all of them."""
    return [
        {"worker": worker, "pid": pid, "step": step, "loss": 1 / (step + 1), "whole": whole}
        | {"samples": LOAD.global_batch // (2 - whole), "time": at + worker / 100}
        | {"began": at - 0.9, "computing": at - 0.5 + worker / 100}
        for step, at, pids, whole in steps
        for worker, pid in enumerate(pids)
    ]


def test_a_step_that_the_victim_finished_is_not_the_recovery():
    steps = [(0, 1, (7, 8), True), (1, 2, (7, 8), True), (2, 5, (7,), False), (3, 6, (7,), False)]
    history = History(marks(*steps), [1.95])
    assert (history.resumed(1.95).step, history.resumed(1.95).computing) == (2, 4.5)
    assert history.step_s(whole=False) == 1
    assert list(history.losses(exact=False)) == [0]


def test_steps_that_a_restart_repeats_count_once():
    before = [(step, step + 1, (7, 8), True) for step in range(4)]
    after = [(step, step + 8, (9, 10), True) for step in range(2, 6)]
    history = History(marks(*before, *after), [4.5])
    assert [commit.step for commit in history.commits] == [0, 1, 2, 3, 2, 3, 4, 5]
    assert history.resumed(4.5).time == 10.01
    assert shares(history, [4.5, 14]) == [pytest.approx(2 * STEP_S / 9)]


def test_a_contender_that_trains_differently_is_refused():
    assert check_losses({"a": {0: 2.0, 1: 1.0}, "b": {1: 1.0, 2: 0.5}}) == 0
    for loss in (1.001, float("nan")):
        with pytest.raises(RuntimeError, match="train differently"):
            check_losses({"a": {0: 2.0, 1: 1.0}, "b": {0: 2.0, 1: loss}})


def test_a_forked_workers_own_time_is_not_taken_from_its_threads():
    def spin(seconds):
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            pass

    def main():
        before_s, thread = _python_threads_s(), threading.Thread(target=spin, args=(0.05,))
        thread.start()
        thread.join()
        spin(0.15)
        return int(not 0.04 < _python_threads_s() - before_s < 0.14)

    assert Child(main).wait(60) == 0


def test_the_peers_still_fit_the_built_in_model():
    def main():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        load = Workload(Shape(256, 16, 1, 2, 2, 8), replicas=1, tp=1, seq_len=4, global_batch=4)
        batches = load.batches(0, 0)
        wanted = load.model()(**batches[0]).loss.item()
        for peer in (*healthy.PEERS.values(), FsdpLoop):
            assert peer(load.model(), load).step(batches) == pytest.approx(wanted)
        return 0

    assert Child(main).wait(120) == 0
