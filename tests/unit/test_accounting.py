"""The figures of made-up runs, against sums worked out from their definitions."""

import json
from pathlib import Path

import pytest
from pytest import approx

from ntp.control.service.log_file import LogFile
from ntp.goodput.account import Account
from ntp.goodput.folder import RunFolder
from tests.support.logs import Log, causes


def test_a_shrink_a_repeated_step_and_a_full_restart():
    log = Log(1, 3).start().steps(4).kill(2, back=1).steps(3, seconds=1.5)
    log.start(after=30, step=5).steps(2).end()
    found = log.report()
    assert (found["steps"], found["tokens"], found["lost_steps"]) == (7, 35, 2)
    assert found["productive_s"] == approx(3 + 2 * 1.5 + 2)
    assert causes(found) == {
        **{"startup": 8, "recovery": 0.25, "repeated": 0.4 + 1 + 1.5},
        **{"downtime": 30, "shutdown": 0.5},
    }
    kill, restart = found["incidents"]
    assert (kill["lost_steps"], kill["moved_bytes"], kill["degrees"]) == (1, 1000, [2])
    assert (kill["lost_s"], kill["restored"]) == (approx(1.65), "snapshot")
    assert restart["cause"] == "the job vanished, then launched again"
    assert (restart["lost_steps"], restart["recover_s"]) == (1, approx(34))


def test_a_layout_that_a_new_controller_logs_again_undoes_its_steps_once():
    log = Log().start().steps(4).lose(1)
    fields = {"degrees": [1, 2], "reason": "lost", "moved_bytes": 0, "restored": "snapshot"}
    for _ in range(2):
        log.write("layout", 1, generation=1, step=1, lost_steps=3, **fields)
    found = log.report()
    assert found["lost_steps"] == found["incidents"][0]["lost_steps"] == 3


def test_productive_time_is_measured_and_the_unexplained_is_other():
    log = Log().start().steps(3, gap=2).steps(1, data_s=7, checkpoint_s=5, loop_s=3)
    found = log.write("interlude", 11, evaluation_s=11).end().report()
    assert found["productive_s"] == approx(4)
    assert causes(found) == {
        **{"startup": 4 + 2, "data": 7, "checkpoint": 5, "evaluation": 11, "loop": 3},
        **{"shutdown": 0.5, "other": 4},
    }


def test_lines_out_of_order_and_a_clock_that_goes_back():
    log = Log().start().steps(1).write("interlude", 6, evaluation_s=5)
    log.now -= 6
    log.steps(1)
    log.now += 5
    assert causes(log.steps(1).end().report()) == {"startup": 4, "evaluation": 5, "shutdown": 0.5}
    log = Log(name="skewed").start().steps(5)
    log.now -= 2
    assert log.steps(5).end().report()["productive_s"] == approx(8)


def test_two_freezes_in_one_incident():
    log = Log().start().steps(2).lose(1, silent_s=10).lose(4, after=1, silent_s=10)
    found = log.layout(0.5, "both lost").steps(1, gap=0.1, recovery_s=0.2).end().report()
    assert causes(found) == {
        **{"startup": 4, "repeated": 0.4, "detection": 20, "recovery": 1.8, "shutdown": 0.5}
    }
    (incident,) = found["incidents"]
    assert [incident[key] for key in ("detect_s", "recover_s", "lost_s")] == approx([20, 1.8, 22.2])


def test_an_injected_fault_is_dated_by_its_own_line():
    log = Log().start().steps(2).write("fault", 0.3, kind="kill", worker=1).kill(1, after=2)
    assert log.steps(1).end().report()["badput_s"]["detection"] == approx(2)


def test_the_loss_of_a_spare_costs_nothing():
    log = Log(spares=1).start().steps(2).write("lost", worker=6, reason="silent", silent_s=60)
    found = log.kill(0).steps(1).end().report()
    assert found["badput_s"]["detection"] == approx(0)


def test_a_deadlock_is_dated_from_when_the_step_was_due():
    log = Log().start().steps(2).write("halt", 100).layout(0.5, "all waited").steps(1).end()
    assert causes(log.report()) == {
        **{"startup": 4, "repeated": 1, "detection": 99, "recovery": 0.5, "shutdown": 0.5}
    }


def test_a_change_of_controller():
    log = Log().start().steps(2).write("controller", 10, term=1, silent_s=10)
    log.now -= 10
    assert causes(log.steps(12).report()) == {"startup": 4}  # the training went on meanwhile
    log.write("controller", 10.5, term=2, silent_s=10).now -= 5  # this time its host is gone too
    found = log.kill(0, after=0, silent_s=10).steps(1).end().report()
    assert causes(found) == {
        **{"startup": 4, "repeated": 0.5, "detection": 15, "recovery": 0.25, "shutdown": 0.5}
    }


def test_a_fatal_fault_and_the_restart_are_one_incident():
    log = Log().start().steps(9).lose(1, silent_s=3).end(0.1, 1, "the last copy is gone")
    assert not log.report()["incidents"][0]["recovered"]
    (incident,) = log.start(20, step=5).steps(1).end().report()["incidents"]
    assert incident["cause"] == "worker 1 lost (killed by SIGKILL), then launched again"
    assert [incident[key] for key in ("detect_s", "recover_s", "lost_s")] == approx([3, 24.1, 31.5])
    assert incident["lost_steps"] == 4 and incident["recovered"]


def test_a_preemption_loses_no_step():
    log = Log().start().steps(3).layout(0.1, "stopping").write("interlude", 2, checkpoint_s=2)
    found = log.end(0.4, 75, "preempted by SIGTERM; it resumes").start(60, step=3).steps(1).report()
    assert causes(found) == {"startup": 8, "checkpoint": 2, "downtime": 60, "shutdown": 0.5}
    assert [x["cause"] for x in found["incidents"]] == ["preempted by SIGTERM, then launched again"]


def test_a_job_that_never_trained():
    log = Log().write("start", format=1).lose(0).end(1, 2, "bad input")
    found = log.report()
    assert causes(found) == {"startup": 1.4} and not found["incidents"]
    assert (found["goodput"], found["effective_goodput"], found["mfu"]) == (0, None, None)


def test_a_growing_batch_leaves_the_healthy_rate_as_it_is():
    log = Log().start(startup=0).steps(20, tokens=100)
    for step in range(20, 25):
        log.write("step", 8, step=step, tokens=800, samples=8, degrees=log.degrees, productive_s=8)
    found = log.end(0).report()
    assert (found["effective_goodput"], found["healthy_tokens_per_s"]) == approx((1, 100))


@pytest.mark.parametrize("slowed", ["degraded", "straggler"])
def test_a_slowed_job_is_productive_and_short_of_tokens(slowed):
    log = Log().start(startup=0).steps(10, tokens=100)
    if slowed == "degraded":
        log.kill(1, recovery=0, after=0)
    else:
        log.write("straggler", worker=1, speed=0.5)
    found = log.steps(20, seconds=2, tokens=100).end(0).report()
    assert found["goodput"] == approx(1) and found["effective_goodput"] == approx(30 / 50)
    assert (found["tokens_per_s"], found["healthy_tokens_per_s"]) == approx((60, 100))
    assert found["gpu_hours_lost"] == approx(6 * 20 / 3600)


def test_each_shape_has_its_own_healthy_rate():
    log = Log(2, 4).start(startup=0).steps(10).end(0)
    log.replicas = 1
    found = log.start(startup=0, step=10).steps(10, seconds=2).end(0).report()
    assert found["effective_goodput"] == approx(1)
    assert found["gpu_hours"] == approx((8 * 10 + 4 * 20) / 3600)


@pytest.mark.parametrize(("gpu", "mfu"), [("NVIDIA H100 80GB HBM3", 0.4), ("A new one", None)])
def test_mfu_and_energy(gpu, mfu):
    log = Log(gpu=gpu).start(startup=0)
    log.write("model", token_flops=989e9, position_flops=989e9 / 1200).steps(5, tokens=1200)
    for workers in ([0, 1, 2], [3, 4, 5]):
        log.write("energy", workers=workers, joules=[10, 20, 30], power_w=[2, 4, 6], seconds=5)
    found = log.end(0).report()
    assert found["mfu"] == (mfu and approx(mfu)) and found["energy_j"] == 120


def test_a_boost_counts_once_it_is_read_back():
    log = Log().start().steps(2).kill(1)
    log.write("boost", workers=[0, 2], requested_speed=1.5, driver="nvml", reason="").steps(2)
    assert log.report()["incidents"][0]["boost"]["power_ratio"] is None
    log.write("power", workers=[0, 2], usual_w=[500, 500], limit_w=[600, 600])
    assert log.report()["incidents"][0]["boost"] == {
        **{"workers": [0, 2], "requested_speed": 1.5, "power_ratio": 1.2},
        **{"driver": "nvml", "simulated": False},
    }


def test_the_states_of_workers():
    log = Log(spares=1).start()
    account = Account(log.path)

    def states():
        account.read()
        return account.workers.unusual()

    log.layout(0, "replanned", idle=[6])
    assert states() == {6: "idle"}
    log.kill(1).boost([0, 2]).write("straggler", worker=4, speed=0.7)
    assert states() == {0: "boosted", 1: "lost", 2: "boosted", 4: "slow", 6: "idle"}
    log.boost([0, 2], 500).write("straggler", worker=4, speed=1).write("worker", worker=1)
    assert states() == {1: "joining", 6: "idle"}
    log.write("drain", worker=5).layout(0, "drained", seats=[[0, 6, 2], [3, 4, None]], idle=[1, 5])
    assert states() == {1: "idle", 5: "drained"} and account.workers.seating.worker_at(1) == 6
    assert account.workers.counts()["healthy"] == 5


def test_a_log_with_only_the_documented_minimum():
    log = Log().write("worker", worker=0, pid=1)
    layout = {"degrees": [2, 2], "moved_bytes": 0, "lost_steps": 0}
    log.write("layout", 2, generation=0, reason="start", **layout)
    for step in (0, 1, 2, 2, 3):
        log.write("step", 1, step=step, loss=1, grad_norm=1, tokens=5, degrees=[2, 2])
    found = log.report()
    assert found["tokens"] == 20 and found["badput_s"]["repeated"] == approx(1)
    assert not found["corrupt_lines"]


def test_a_restart_in_a_log_with_only_the_documented_minimum():
    log = Log()
    for launch in range(2):
        log.write("worker", 100 * launch, worker=0, pid=1 + launch)
        log.write(
            "layout", 2, generation=0, reason="start", degrees=[1], moved_bytes=0, lost_steps=0
        )
        for step in range(10 * launch, 10 * launch + 10):
            log.write("step", 1, step=step, loss=1, grad_norm=1, tokens=5, degrees=[1])
    found = log.report()
    assert (found["launches"], found["tokens"], found["badput_s"]["downtime"]) == (2, 100, 100)


def test_each_launch_has_its_own_healthy_rate_or_borrows_one():
    log = Log(2, 4).start(startup=1)
    log.tp = 2
    log.start(startup=0).steps(10, tokens=1000)
    found = log.start(startup=0, step=10).steps(3, seconds=4, tokens=4000).report()
    assert found["effective_goodput"] == approx(22_000 / (2000 + 22_000))


def test_a_scripts_exception_is_no_failure_of_hardware():
    log = Log().start().steps(3).lose(1, reason="it raised an exception").lose(2).end(code=1)
    assert [worker["worker"] for worker in log.report()["workers"]] == [2]


def test_workers_that_are_in_reach_again_stand_by_as_spares():
    log = Log(2, 2, spares=2).start().steps(3).write("partition", workers=[2, 3])
    log.groups[1] = [4, 5]
    log.layout(1, "cut off", idle=[]).steps(10).write("reconnected", workers=[2, 3]).steps(100)
    assert [(x["state"], x["out_s"]) for x in log.report()["workers"]] == [("idle", approx(11))] * 2


def test_a_rotated_log_keeps_who_is_drained_or_quarantined():
    log = Log(2, 4).start().kill(1).write("probe", worker=1, quarantined=True)
    log.write("drain", worker=2).write("drain", worker=5).write("restore", worker=5).kill(2)
    writer = LogFile(RunFolder("next", "next"), lambda: None, print)
    for line in log.path.read_text().splitlines():
        writer.remember(json.loads(line))
    Path("next").mkdir(exist_ok=True)
    writer.write({"event": "warning", "time": log.now, "message": ""})
    writer.tasks.drain(60)
    (account := Account(Path("next/events.jsonl"))).update()
    assert account.workers.unusual() == {1: "quarantined", 2: "drained"}
