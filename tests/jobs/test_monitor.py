"""Real jobs on CPU workers, each watched and boosted as if it had a GPU."""

import os
import signal

from ntp.hardware.limits import state_dir
from tests.support.launching import begin, inject, read_events, read_warnings, shape, wait_until
from tests.support.parity import Case, llama

WATCHED = ["health.poll_s=0.1"]


def joules(folder):
    return sum(sum(event["joules"]) for event in read_events(folder, "energy"))


def test_xid_79_shrinks_and_boosts_and_the_return_undoes_both(make_gpus, monkeypatch):
    """Worker `w` has GPU `4 - w`, under a site's cap of 500 W. GPU 0 is another job's."""
    other, *gpus = make_gpus(5, limit_mw=500_000)
    gpus.reverse()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,3,2,1")

    def hardware(job, step):
        if job.worker == 0 and step.committed and step.index == 0:
            gpus[1].xid(43)
            gpus[1].xid(63)
            gpus[3].xid(79)
            gpus[3].set(all="!15")
            wait_until(lambda: job._runtime.mesh.halted, "the eviction")
        if job.worker == 0 and step.committed and step.index == 2:
            wait_until(lambda: read_events(job.run_dir, "power"), "the boost")
            wait_until(lambda: read_events(job.run_dir, "probe"), "the probe")
            assert [gpu.limit_w for gpu in gpus] == [500, 500, 650, 500]
            gpus[3].set(all=None)
            gpus[2].set(energy_mj=5_250_000)
        if job.worker == 0 and step.committed and step.index == 4:
            wait_until(lambda: len(read_events(job.run_dir, "power")) == 2, "the withdrawal")
            wait_until(lambda: joules(job.run_dir), "the energy")

    case = Case(steps=6, regrown_by=(4,), after_step=hardware)
    run = case.check(*shape(2, 2), *WATCHED, "power.driver=nvml", faults=0)
    assert run.degrees == [(2, 2), (2, 1), (2, 2)]
    assert run.events("layout")[1]["reason"] == "worker 3 lost (Xid 79)"
    health = {(e["uuid"], e["reading"], e["verdict"]) for e in run.events("health")}
    assert {x for x in health if x[1] != "unreachable"} == {
        (gpus[1].uuid, "xid_63", "warn"),
        (gpus[3].uuid, "xid_79", "evict"),
    }
    probes = [event["passed"] for event in run.events("probe")]
    assert not probes[0] and probes[-1]
    power = [
        (e["workers"], e["usual_w"], e["limit_w"], e["simulated"]) for e in run.events("power")
    ]
    assert power == [([2], [500], [650], False), ([2], [500], [500], False)]
    assert [gpu.calls() for gpu in (*gpus, other)] == [[], [], [650_000, 500_000], [], []]
    assert {event["gpu"] for event in run.events("worker")} == {"NVIDIA H100 80GB HBM3"}
    assert {(e["worker"], e["uuid"]) for e in run.events("gpu")} == {
        (worker, gpu.uuid) for worker, gpu in enumerate(gpus)
    }
    assert [event["worker"] for event in run.events("ready")] == [3]
    assert joules(run.dir) == 250


def test_blindness_evicts_nobody_and_an_ailing_gpu_is_drained_and_only_logs_a_boost(make_gpus):
    gpus = make_gpus(4, limit_mw=500_000)
    for index, gpu in enumerate(gpus):
        gpu.set(nvlink_group=index % 2, recovery=None)

    def hardware(job, step):
        def said(words):
            return lambda: any(words in e["message"] for e in read_events(job.run_dir, "warning"))

        if job.worker == 0 and step.index == 0:
            gpus[0].xid(13)
            gpus[1].set(all="block")
            gpus[2].set(all="!999")
            wait_until(said("NVML does not answer"), "the deadline")
            wait_until(lambda: read_events(job.run_dir, "health"), "the warning")
            gpus[3].set(remap_failed=1)
            wait_until(lambda: job._runtime.client.record.state == "pause", "the drain")

    case = Case(steps=4, after_step=hardware)
    settings = ["health.monitor=true", "health.call_timeout_s=2", "power.driver=log"]
    run = case.check(*shape(2, 2), *WATCHED, *settings, faults=0)
    assert run.degrees == [(2, 2), (2, 1)] and not run.events("lost", "power")
    assert run.events("drain")[0]["reason"] == "a memory row could not be remapped"
    assert run.events("boost")[0]["workers"] == [1], "replicas follow NVLink: 0 and 2, 1 and 3"
    assert not any(gpu.calls() for gpu in gpus)
    warnings = read_warnings(run.dir)
    assert len(warnings) == len(set(warnings)) == 2 and "RecoveryAction" in " ".join(warnings)


def test_sigkill_during_a_boost_brings_the_old_limits_back(make_gpus):
    gpus = make_gpus(2)
    case = Case(
        llama(),
        steps=10**6,
        before_dump=lambda job, step: step.index == 2 and signal.pause(),
    )
    settings = ["power.driver=nvml", "power.cap_w=500", "recovery.rejoin_after_s=null"]
    job = begin(case.train, *shape(1, 2), *WATCHED, *settings, inject((1, 1)))
    wait_until(lambda: [gpu.limit_w for gpu in gpus] == [650, 500], "the boost")
    os.kill(job.process.pid, signal.SIGKILL)
    wait_until(lambda: not list(state_dir(None).glob("*.json")), "the guardians")
    assert [gpu.limit_w for gpu in gpus] == [700, 700] and job.wait().code == -signal.SIGKILL


def test_without_a_driver_it_says_so_once(make_gpus, monkeypatch):
    monkeypatch.delenv("FAKE_NVML")
    run = Case(steps=2).check(*shape(1, 2), "power.driver=nvml", faults=0)
    (warning,) = read_warnings(run.dir)
    assert "cannot watch or boost its GPUs" in warning
