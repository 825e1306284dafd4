"""Groups, with threads for workers."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from torch.distributed import HashStore

from ntp.comm.gloo import GlooTransport
from ntp.comm.group import GroupKey
from ntp.comm.mesh import Mesh
from ntp.comm.transport import Network
from ntp.errors import Interrupted
from tests.support.launching import launch, shape

CPU = torch.device("cpu")


def together(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [future.result(60) for future in [pool.submit(job) for job in jobs]]


def each(function, items):
    return together(*(lambda item=item: function(item) for item in items))


def meshes(count, timeout_s=30):
    store = HashStore()
    made = [Mesh(w, CPU, Network(timeout_s, "127.0.0.1"), lambda: store) for w in range(count)]
    for mesh in made:
        mesh.begin(0, ())
    return made


def pair_in(key):
    both = meshes(2)
    each(lambda mesh: mesh.form([key]), both)
    return both


def summed(mesh, key, size=3):
    tensor = torch.full((size,), 1.0 + mesh.worker)
    mesh[key].all_reduce(tensor).wait()
    return tensor.unique().tolist()


@pytest.fixture
def isolated():
    """Run the test's body in a child: gloo's threads must not be in the process that forks jobs."""
    return lambda body: launch(lambda job: body(), *shape(1, 1)).succeeded()


def test_a_timed_out_receive_closes_the_groups_sockets(isolated):
    """Pins the undocumented behaviour on which aborting gloo rests."""

    def body():
        store = HashStore()
        transports = [GlooTransport(CPU, Network(100, "127.0.0.1")) for _ in range(3)]
        each(lambda rank: transports[rank].connect(store, rank, 3), range(3))
        backends = [t.backend for t in transports[:2]]  # whose destructors would wait
        waiting = [backend.allreduce([torch.ones(1)]) for backend in backends]
        with pytest.raises(RuntimeError, match="timed out"):
            waiting[0].wait(timedelta(milliseconds=20))
        assert not waiting[0].is_completed()
        began = time.monotonic()
        for transport in transports[:2]:
            transport.abort()
        for work in waiting:
            with pytest.raises(RuntimeError):
                work.wait()
        assert time.monotonic() - began < 50, "only gloo's own timeout freed them"

    isolated(body)


def test_workers_with_different_histories_form_a_group_beside_an_idle_one(isolated):
    def body():
        a, b, c, _idle = workers = meshes(4)
        pair, trio = GroupKey("side", (0, 1)), GroupKey("tensor", (0, 1, 2))
        for generation in range(3):
            each(lambda mesh: (mesh.begin(generation, ()), mesh.form([pair])), (a, b))  # noqa: B023
        kept = a[pair]
        for mesh in workers[:3]:
            mesh.begin(3, [kept.name])
        each(lambda mesh: mesh.form([trio] if mesh is c else [trio, pair]), (a, b, c))
        assert a[pair] is kept
        for size in (3, 100_000):  # through one member, and round the ring
            assert each(lambda mesh: summed(mesh, trio, size), (a, b, c)) == [[6]] * 3  # noqa: B023
        assert each(lambda mesh: summed(mesh, pair), (a, b)) == [[3]] * 2

    isolated(body)


def test_a_halt_frees_waiters_and_spares_idle_groups(isolated):
    def body():
        a, b, c = meshes(3)
        pair, trio = GroupKey("tensor", (0, 1)), GroupKey("side", (0, 1, 2))
        each(lambda mesh: mesh.form([trio] if mesh is c else [trio, pair]), (a, b, c))
        each(lambda mesh: summed(mesh, pair), (a, b))
        pending = [mesh[trio].all_reduce(torch.ones(1 << 22)) for mesh in (a, b)]  # c never comes

        def freed(rank):
            threading.Timer(0.1, (a, b)[rank].halt, [0]).start()
            with pytest.raises(Interrupted):
                pending[rank].wait()
            return list((a, b)[rank].quiesce().values())

        assert each(freed, (0, 1)) == [[(2, 1)]] * 2
        with pytest.raises(Interrupted):
            summed(a, pair)

    isolated(body)


def test_a_halt_that_comes_after_the_report_aborts_nothing(isolated):
    def body():
        key = GroupKey("host", (0, 1))
        a, b = both = pair_in(key)
        a[key].share_bytes(b"sent", 0)  # which waits for nobody
        intact = a.quiesce()
        assert a[key].state()[1] is not None
        a.halt(0)
        assert not a[key].aborted
        assert b[key].share_bytes(b"", 0) == b"sent"
        assert b.quiesce() == intact
        each(lambda mesh: (mesh.begin(1, intact), mesh.form([key])), both)
        assert each(lambda mesh: (summed(mesh, key), mesh[key].issued), both) == [([3], 3)] * 2

    isolated(body)


def test_a_group_that_a_halt_is_about_to_abort_is_not_reported_intact(isolated):
    def body():
        key = GroupKey("host", (0, 1))
        a, _ = pair_in(key)
        group, abort = a[key], a[key].abort
        group.all_reduce(torch.ones(1))
        chosen, reported = threading.Event(), threading.Event()

        def report():
            assert chosen.wait(50)
            intact = a.quiesce()
            reported.set()
            return intact

        group.abort = lambda: (chosen.set(), reported.wait(0.2), abort())
        assert together(report, lambda: a.halt(0))[0] == {}
        assert group.aborted

    isolated(body)


def test_a_group_that_is_dropped_while_it_is_checked_has_not_failed(isolated):
    def body():
        key, alone = GroupKey("side", (0, 1)), GroupKey("side", (0,))
        a, _ = pair_in(key)
        checked, dropped, checked_again = (threading.Event() for _ in range(3))
        a[key].transport.failure = lambda: checked.set() or (dropped.wait(50) and None)
        assert checked.wait(50)
        a.form([alone])
        a[alone].transport.failure = checked_again.set
        dropped.set()
        while not checked_again.wait(0.05):
            assert a.error is None

    isolated(body)


def test_deadlines_name_who_was_waited_for(isolated):
    def body():
        a, b = meshes(2, timeout_s=1)
        key = GroupKey("side", (0, 1))
        with pytest.raises(Interrupted):
            a.form([key])
        assert a.error == "the side group of workers 0, 1 did not form in 1 s"
        each(lambda mesh: (mesh.begin(1, ()), mesh.form([key])), (a, b))
        with pytest.raises(Interrupted):
            summed(a, key)
        assert a.error == "waited 1 s for the side group of workers 0, 1"

    isolated(body)
