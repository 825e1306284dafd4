"""Jobs whose state moves by UCX, on the real library. Each is held against one process."""

import ctypes
import json
import os
import signal
import statistics
import threading
import time
from pathlib import Path

import pytest
import torch

from ntp.cli import operate
from ntp.comm.reads import ReadGroup
from ntp.comm.ucx import Endpoint, UcxError
from ntp.config.settings import STEP_PHASES
from ntp.faults.links import GarblingGroup
from ntp.state.transfer.chunks import Chunk
from tests.jobs.test_frozen import Distilling
from tests.numerics.test_state_copies import copies
from tests.numerics.test_whole_tensors import beside_adamw
from tests.support import nccl_rules, ucx
from tests.support.launching import fault, inject, restores, shape, wait_until
from tests.support.parity import Case, llama, own, tokens
from tests.support.ucx import UCX, WAYS, both_ways

soak = pytest.mark.soak
UNSAVED = ["snapshot.every=0", "checkpoint.every=0"]


def check(case, *settings, faults, way="reads", setup=lambda: None):
    def prepare():
        os.environ["UCX_TLS"] = WAYS[way]
        ucx.watch()
        setup()

    run = case.check(*UCX, *settings, faults=faults, setup=prepare)
    assert {event["transport"] for event in run.events("layout")} == {"ucx"}
    assert Path("did-NIXL_READ").exists() and (way == "reads" or Path("did-NIXL_WRITE").exists())
    assert faults or way == "tcp" or not Path("did-NIXL_WRITE").exists()
    assert "UCX  " not in run.output and "nixl" not in run.output, run.output
    return run


def lost(run):
    return [(event["worker"], event["reason"]) for event in run.events("lost")]


@both_ways
def test_a_shrink_a_kill_in_its_transfer_and_a_return(way):
    """Before the return's step the script clamps weights, which the joiner does not have yet."""

    def clamp(model, index):
        if index == 3:
            time.sleep(0.1)
            with torch.no_grad():
                model.model.layers[0].mlp.down_proj.weight.clamp_(-0.05, 0.05)

    case = Case(steps=4, regrown_by=(3,), before_step=clamp)
    faults = inject((3, 1, "forward"), (2, 1, "transfer"))
    run = check(case, *shape(2, 2), *UNSAVED, faults, faults=2, way=way)
    assert run.degrees == [(2, 2), (2, 1), (2, 0), (2, 2)]


def test_two_copies_of_the_state_and_whole_tensors_are_read_before_anything_changes_them():
    """Each chunk is packed late, so the refresh and the optimizer's trial would get there first."""

    def slowly():
        ucx.wrap(Chunk, "__init__", lambda pack, *rest: (time.sleep(0.003), pack(*rest))[1])

    case = Case(llama(layers=2), optimize=beside_adamw, steps=4, micro_batch=1, regrown_by=(3,))
    settings = [*shape(3, 2), "layout.state_copies=2", *UNSAVED, "audit.every=1"]
    run = check(case, *settings, inject((2, 1, "refresh")), faults=1, setup=slowly)
    assert run.degrees == [(2, 2, 2), (2, 1, 2), (2, 2, 2)] and not run.events("corruption")


@soak
@both_ways
@pytest.mark.parametrize("mode", ["overlapped", "blocking"])
@pytest.mark.parametrize("role", ["source", "reader"])
@pytest.mark.parametrize("phase", ["connect", "first weights", "later weights", "state", "done"])
def test_a_kill_in_each_phase_of_a_transfer(phase, role, mode, way):
    """Worker 4 reads worker 5's units from the other replicas, in some 30 messages."""

    def kill():
        os.kill(os.getpid(), signal.SIGKILL)

    def strike(group):
        worker = group.members[group.rank]
        if (worker == 4) == (role == "reader") and ucx.claim(worker):
            kill()

    def setup():
        if phase == "connect":
            ucx.wrap(ReadGroup, "_meet", lambda meet, x, *rest: (meet(x, *rest), strike(x)))
        elif phase == "done":
            ucx.wrap(ReadGroup, "run", lambda run, x, work: run(x, lambda: (work(), strike(x))))
        else:
            ucx.at_message(role, {"first weights": 1, "later weights": 4, "state": 14}[phase], kill)

    case = Case(steps=5, regrown_by=(4,), processes=True)
    settings = [*shape(3, 2), *UNSAVED, f"reshard.mode={mode}", inject((5, 1, "forward"))]
    run = check(case, *settings, faults=1, way=way, setup=setup)
    assert lost(run) == [(worker, "killed by SIGKILL") for worker in (5, ucx.struck())]
    assert [sum(degrees) for degrees in run.degrees] == [6, 5, 4, 6]


@soak
@pytest.mark.parametrize("phase", ["groups", "transfer", *STEP_PHASES])
@pytest.mark.parametrize("victim", [3, 4], ids=["the joiner", "its source"])
def test_a_kill_in_each_phase_of_a_returns_step(victim, phase):
    case = Case(steps=6, regrown_by=(3, 5), processes=True)
    faults = inject((3, 1, "forward"), (victim, 3, phase))
    run = check(case, *shape(2, 3), *UNSAVED, faults, faults=2)
    assert [worker for worker, _ in lost(run)] == [3, victim] and run.degrees[-1] == (3, 3)


@soak
@both_ways
@pytest.mark.parametrize("role", ["source", "reader"])
@pytest.mark.parametrize("kind", ["freeze", "hang", "device error"])
def test_only_the_worker_that_stops_in_a_transfer_is_evicted(kind, role, way):
    def stop():
        if kind == "device error":
            raise torch.AcceleratorError("CUDA error: unspecified launch failure (injected)")
        os.kill(os.getpid(), signal.SIGSTOP) if kind == "freeze" else threading.Event().wait()

    settings = [*shape(3, 2), *UNSAVED, "recovery.hang_timeout_s=3", inject((5, 1, "forward"))]
    settings += ["recovery.slow_timeout_s=8"]  # for a hang in a layout's first step
    case = Case(steps=3, processes=True)
    run = check(case, *settings, faults=1, way=way, setup=lambda: ucx.at_message(role, 4, stop))
    assert [worker for worker, _ in lost(run)] == [5, ucx.struck()]
    assert run.events("lost")[1]["time"] - Path("struck").stat().st_mtime < 15


@soak
def test_a_bug_in_the_thread_ends_the_job_with_its_traceback():
    def setup():
        ucx.at_message("source", 2, lambda: 1 / 0)

    run = Case(steps=3).run(*UCX, *shape(2, 2), inject((3, 1, "forward")), setup=setup)
    assert run.code == 1 and "ZeroDivisionError" in run.output


@soak
def test_a_transfer_that_ucx_cannot_carry_goes_by_collectives():
    def setup():
        def connect(original, endpoint, metadata):
            if not Path("run/state-1-0").exists():
                raise UcxError("UCX failed with a peer: no route")
            return original(endpoint, metadata)

        ucx.wrap(Endpoint, "connect", connect)

    settings = [*UCX, *shape(2, 2), *UNSAVED, inject((3, 1, "forward"))]
    run = Case(steps=4, regrown_by=(3,)).check(*settings, faults=1, setup=setup)
    layouts = [(event["step"], event["transport"]) for event in run.events("layout")]
    assert layouts == [(0, "ucx"), (1, "ucx"), (1, "collective"), (3, "ucx")]
    assert run.output.count("repeated with collectives") == 1


@soak
def test_a_setting_that_keeps_ucx_from_starting_is_one_error(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "nonsense")
    Case(processes=True).run(*UCX, *shape(2, 2)).refused("UCX cannot start", "UCX_TLS")


@soak
@both_ways
def test_a_garbled_message_is_never_used(way):
    def spare_the_collectives():
        GarblingGroup._garbled = lambda group, pending, arrivals: pending

    faults = inject(fault("bad_link", 2, 1, peer=1), (3, 1, "commit"))
    run = check(Case(steps=3), *shape(2, 2), faults, faults=2, way=way, setup=spare_the_collectives)
    assert [1, 2] in run.events("corruption")[0]["links"]
    assert "failed a transfer's checksum" in run.output


@soak
@both_ways
def test_a_spare_takes_a_seat(way):
    settings = [*shape(2, 2), "layout.spares=1", *UNSAVED, inject((1, 1, "backward"))]
    run = check(Case(steps=3), *settings, faults=1, way=way)
    assert {tuple(event["degrees"]) for event in run.events("step")} == {(2, 2)}


@soak
@both_ways
def test_a_second_copy_of_the_state_is_rebuilt(way):
    case = Case(llama(layers=3), steps=4, micro_batch=1)
    settings = [*shape(3, 1), "layout.state_copies=2", *UNSAVED, inject((1, 1, "sync"))]
    run = check(case, *settings, faults=1, way=way)
    assert run.degrees[-1] == (1, 0, 1) and copies(run, 1) == {2}


@soak
@both_ways
def test_a_drained_worker_hands_over_the_only_copy(way):
    def drain(job, step):
        if job.worker == 0 and step.index == 0:
            operate.request(job.run_dir, 2, drain=True)
            wait_until(lambda: job._runtime.client.record.state != "run", "the pause")

    case = Case(llama(layers=3), steps=4, micro_batch=1, after_step=drain)
    run = check(case, *shape(3, 1), "layout.state_copies=1", *UNSAVED, faults=0, way=way)
    assert run.degrees[-1] == (1, 1, 0) and copies(run, 3) == {1}


@soak
@both_ways
def test_a_frozen_teacher_in_stages_with_an_average_that_is_evaluated_in_a_resize(way):
    def evaluate(model, index):
        if hasattr(own, "job"):
            own.job.evaluate(lambda x: model(**x).loss, tokens(2), micro_batch=1, ema=True)

    options = {"before_step": evaluate, "options": {"ema": 0.5}, "regrown_by": (3,)}
    faults = inject((1, 1, "handover"), (6, 1, "commit"))
    run = check(Distilling(steps=4, **options), *shape(2, 2, 2), faults, faults=2, way=way)
    assert run.degrees[-1] == (2, 2) and not restores(run)


@soak
@pytest.mark.parametrize("more", [[], ["layout.state_copies=2"]], ids=["all copies", "two"])
def test_streams_are_in_order_on_the_stand_in_for_a_gpu(more):
    def setup():
        nccl_rules.install()
        ucx.on_the_stand_in()

    case = Case(llama(6, 2, layers=2), steps=4, regrown_by=(3,))
    faults = inject((5, 1, "forward"), (4, 1, "transfer"))
    check(case, *shape(3, 2), *nccl_rules.STRICT, *more, faults, faults=2, setup=setup)
    nccl_rules.assert_obeyed()


def allocated_mb():
    """Not resident memory: each agent's thread takes the next arena, which keeps what it frees."""

    class Counts(ctypes.Structure):
        _fields_ = [("all", ctypes.c_size_t * 10)]

    (read := ctypes.CDLL(None).mallinfo2).restype = Counts
    counts = read().all
    return (counts[4] + counts[7]) / 1e6  # mapped, and in use in the arenas


@soak
@both_ways
def test_nothing_leaks_over_many_resizes(way):
    registered = set()

    def count():
        ucx.wrap(Endpoint, "buffer", lambda new, x, size: (registered.add(id(x)), new(x, size))[1])
        ucx.wrap(Endpoint, "close", lambda close, x: (close(x), registered.discard(id(x))))

    def drain_or_restore(job, step):
        if job.worker == 0 and step.committed:
            wait_until(
                lambda: not (registered or job._runtime._reads._thread.busy_s), "the release"
            )
            usage = [len(os.listdir(f"/proc/self/{what}")) for what in ("fd", "task")]
            usage += [len(Path("/proc/self/maps").read_text().splitlines())]
            usage += [allocated_mb()]
            with open("usage", "a") as file:
                print(json.dumps(usage), file=file)
            if step.index % 2 == 0 and step.index < 116:
                operate.request(job.run_dir, 1, drain=step.index % 4 == 0)
                wait_until(lambda: job._runtime.client.record.state != "run", "the pause")

    case = Case(steps=120, after_step=drain_or_restore, processes=True, tolerance=1e-9)
    run = check(case, *shape(2, 2), *UNSAVED, faults=0, way=way, setup=count)
    assert sum(bool(event["moved_bytes"]) for event in run.events("layout")) == 58
    for values in zip(*map(json.loads, Path("usage").read_text().splitlines()), strict=True):
        assert statistics.median(values[-30:]) <= 1.02 * statistics.median(values[30:60]) + 2
