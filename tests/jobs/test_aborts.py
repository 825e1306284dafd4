"""A halt frees every survivor on the stand-in for NCCL, whatever it was doing."""

import functools
import multiprocessing
import os
import random
import signal
import threading
from pathlib import Path

import pytest
import torch
from torch.distributed import FileStore

from ntp.comm.group import GroupKey
from ntp.comm.mesh import Mesh
from ntp.comm.transport import Network
from ntp.errors import Interrupted
from tests.support import nccl_rules, stream_order, strict_device
from tests.support.launching import TIMEOUT_S, shape, wait_until
from tests.support.parity import Case, llama

TRIO, PAIR, IDLE = (
    GroupKey("tensor", (0, 1, 2)),
    GroupKey("side", (0, 1)),
    GroupKey("tensor", (0, 1)),
)
NEVER_S = 10 * TIMEOUT_S


def workers(survive, doom=None, timeout_s=NEVER_S, **behaviour):
    """Workers 0 and 1 run `survive`. Worker 2 runs `doom`, or dies once its group is formed."""

    def main(worker):
        os.environ["TORCH_NCCL_NONBLOCKING_TIMEOUT"] = str(timeout_s)
        nccl_rules.install(**behaviour)
        device, network = torch.device(strict_device.NAME, 0), Network(NEVER_S, "127.0.0.1")
        mesh = Mesh(worker, device, network, lambda: FileStore("store"))
        mesh.begin(0, ())
        if worker < 2:
            survive(mesh)
            meet(mesh, "done")
        elif doom is not None:
            doom(mesh)
        else:
            mesh.form([TRIO])
            mesh.check_results()
            meet(mesh, "formed", 3)
            die()
        os._exit(0)

    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=main, args=(worker,)) for worker in range(3)]
    for process in processes:
        process.start()
    wait_until(lambda: ended(processes), "the survivors to be freed")
    assert [process.exitcode for process in processes] == [0, 0, -signal.SIGKILL]
    nccl_rules.assert_obeyed()


def ended(processes):
    codes = [process.exitcode for process in processes]
    return None not in codes or 1 in codes


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def meet(mesh, name, count=2):
    Path(f"{name}-{mesh.worker}").touch()
    wait_until(lambda: len(list(Path().glob(f"{name}-*"))) == count, name)


def form(mesh):
    mesh.form([TRIO, PAIR, IDLE])
    mesh.check_results()
    meet(mesh, "formed", 3)


def halt_when(mesh, condition):
    def listen():
        wait_until(condition, "the moment to halt")
        mesh.pulse()
        mesh.halt(0)

    threading.Thread(target=listen, name="ntp-records", daemon=True).start()


def blocked():
    return threading.main_thread().ident in stream_order.blocked


def ones(mesh, size=4):
    return torch.ones(size, device=mesh.device)


def goes_on(mesh, keep=()):
    mesh.begin(1, keep)
    mesh.form([PAIR, IDLE])
    for key in (PAIR, IDLE):
        for size in (4, 1000):  # each of NCCL's algorithms
            mesh[key].all_reduce(total := ones(mesh, size)).wait()
            assert total.tolist() == [2] * size
    mesh.check_results()


@pytest.mark.parametrize("error", ["none", "hidden", "shown"])
def test_in_a_read_behind_a_tp_collective_with_buckets_queued_behind_it(error):
    def survive(mesh):
        form(mesh)
        idle, stuck = mesh[IDLE].name, mesh[TRIO].transport.backend
        with pytest.raises(Interrupted):
            halt_when(mesh, lambda: blocked() and (error == "none" or stuck.failed))
            mesh[TRIO].all_reduce(activations := ones(mesh)).wait()
            buckets = [mesh[PAIR].all_reduce(ones(mesh)) for _ in range(3)]
            for bucket in buckets:
                bucket.wait()
            assert activations.tolist() == [77] * 4
            mesh.check_results()
        assert list(mesh.quiesce()) == [idle]
        goes_on(mesh, [idle])

    workers(survive, error_after_s=None if error == "none" else 0, hides_errors=error == "hidden")


@pytest.mark.parametrize("key", [PAIR, TRIO], ids=["another group's", "its own"])
def test_in_a_launch_that_finds_the_queue_full_behind_a_stuck_kernel(key):
    """In the second case no abort is safe until the launch has timed out."""

    def survive(mesh):
        form(mesh)
        backend, stream_order.queue_depth = mesh[key].transport.backend, 3
        mesh[TRIO].all_reduce(activations := ones(mesh)).wait()
        for _ in range(3):
            activations.add_(1)
        if key is TRIO:
            os.environ["TORCH_NCCL_NONBLOCKING_TIMEOUT"] = "1"
        halt_when(mesh, lambda: backend._polling or mesh.halted)
        with pytest.raises(Interrupted):
            mesh[key].all_reduce(activations).wait()
            mesh.check()
        idle = {mesh[other].name for other in {IDLE, PAIR} - {key}}
        assert mesh.quiesce().keys() == idle
        os.environ["TORCH_NCCL_NONBLOCKING_TIMEOUT"] = str(NEVER_S)
        goes_on(mesh)

    workers(survive)


def test_the_host_never_runs_far_enough_ahead_for_that():
    def survive(mesh):
        form(mesh)
        activations, stream_order.queue_depth = ones(mesh), 100
        halt_when(mesh, blocked)
        with pytest.raises(Interrupted):
            for _ in range(1000):
                mesh[TRIO].all_reduce(activations).wait()
        mesh.quiesce()
        goes_on(mesh)

    workers(survive)


@pytest.mark.parametrize("moment", ["build", "connect"])
def test_in_forming_a_group(moment):
    def doom(mesh):
        def on_call(what):
            if what == moment:
                wait_until(lambda: len(list(Path().glob("begun-*"))) == 2, "the others")
                Path("dying").touch()
                die()

        nccl_rules.behaviour.on_call = on_call
        mark = nccl_rules.ProcessGroupNCCL._mark  # its peers never hear from it
        nccl_rules.ProcessGroupNCCL._mark = lambda self, what, *text: (
            what == "p2p" or mark(self, what, *text)
        )
        mesh.form([TRIO])

    def survive(mesh):
        begun = Path(f"begun-{mesh.worker}")
        nccl_rules.behaviour.on_call = lambda what: what == moment and begun.touch()
        halt_when(mesh, Path("dying").exists)
        with pytest.raises(Interrupted):
            mesh.form([TRIO, PAIR])
        assert mesh.quiesce() == {}
        goes_on(mesh)

    workers(survive, doom)


def test_a_peers_error_in_an_all_to_all_is_not_this_devices():
    def survive(mesh):
        form(mesh)
        group, sizes = mesh[TRIO], [1, 1, 1]
        backend = group.transport.backend
        group.all_reduce(ones(mesh)).wait()
        wait_until(lambda: backend.failed, "NCCL's error")
        with pytest.raises(Interrupted):
            group.all_to_all(ones(mesh, 3), ones(mesh, 3), sizes, sizes)
        assert "NCCL Error 6" in mesh.error
        mesh.quiesce()
        goes_on(mesh)

    workers(survive, error_after_s=0, hides_errors=True)


def test_a_worker_reports_while_its_abort_waits_for_an_idle_peer():
    def survive(mesh):
        form(mesh)
        if mesh.worker == 0:
            mesh[PAIR].all_reduce(ones(mesh))  # which worker 1 never comes to
        mesh.halt(0)
        assert (mesh[IDLE].name in (intact := mesh.quiesce())) and len(intact) == 2 + mesh.worker
        meet(mesh, "reported")
        goes_on(mesh)

    workers(survive, cumem_host=False)


def test_a_generations_communicators_are_built_at_the_same_time():
    def survive(mesh):
        together = threading.Barrier(3)
        nccl_rules.behaviour.on_call = lambda what: what == "build" and together.wait()
        form(mesh)

    workers(survive)


def random_kills(seed):
    """A worker dies at one of its calls to NCCL, and another at one in the recovery or after it."""
    draw = random.Random(seed)
    victims = draw.choice([(a, b) for a in range(6) for b in range(6) if a % 3 != b % 3])
    counts = draw.randrange(40), draw.randrange(draw.choice([8, 40]))
    error_first = seed % 2

    def arm(job, step):
        if job.worker in victims and step.index == 0 and step.committed:
            turn = victims.index(job.worker)
            calls = iter(range(counts[turn]))

            def on_call(what):
                if job._runtime.member.record.generation >= turn and next(calls, None) is None:
                    die()

            nccl_rules.behaviour.on_call = on_call

    def setup():
        nccl_rules.install(
            error_after_s=0 if error_first else draw.choice([None, 0.1]),
            hides_errors=draw.random() < 0.3,
            cumem_host=draw.random() < 0.5,
        )
        if error_first:  # the controller's word comes late
            halt = Mesh.halt

            def late(mesh, generation, error=None):
                if error is None:
                    threading.Event().wait(0.3)
                halt(mesh, generation, error)

            Mesh.halt = late

    case = Case(llama(3, 1), steps=4, global_batch=4, after_step=arm)
    settings = [f"run.device={strict_device.NAME}", "sync.bucket_bytes=700", "layout.min_tp=1"]
    run = case.check(*shape(2, 3), *settings, "reshard.chunk_bytes=1500", faults=0, setup=setup)
    lost = [(event["worker"], event["reason"]) for event in run.events("lost")]
    assert lost == [(victim, "killed by SIGKILL") for victim in victims]
    nccl_rules.assert_obeyed()


@pytest.mark.parametrize(
    "seed", [0, *map(functools.partial(pytest.param, marks=pytest.mark.soak), range(1, 40))]
)
def test_kills_at_random_points(seed):
    random_kills(seed)
