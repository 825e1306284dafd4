"""What ntp assumes of NIXL and UCX, on the real library, and how it sets them up."""

import importlib.util
import logging
import multiprocessing
import os
import random
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

from ntp.comm import nixl
from ntp.comm.ucx import Endpoint, UcxError
from ntp.comm.ucx_bytes import ByteLink
from ntp.control.service.assignment import Host
from ntp.errors import UsageError
from ntp.hardware.ucx_checks import chosen_way
from ntp.state.storage import remote
from ntp.state.storage.mapping import Mapping
from ntp.state.storage.parts import Parts, StoredPiece, UnreadableError, map_part
from tests.support.launching import launch, read_events, shape, wait_until
from tests.support.ucx import UCX, WAYS, both_ways, fork, in_a_fork, listeners, watch

CPU, SIZE = torch.device("cpu"), 8 << 20


def endpoint(name):
    return Endpoint(name, "127.0.0.1", CPU)


def settle(*endpoints):
    def is_over():
        for one in endpoints:
            one.poll()
        return not any(one.offered or one.wanted for one in endpoints)

    wait_until(is_over, "the messages", 30)


def stream(name, pipe, sends):
    """Messages one way until the peer is gone, and then says so and lives on."""
    own = endpoint(name)
    buffer = own.buffer(SIZE).fill_(7)
    pipe.send(own.metadata)
    peer, number, deadline = own.connect(pipe.recv()), 0, time.monotonic() + 30
    try:
        while time.monotonic() < deadline and not Path("end").exists():
            if not (own.offered or own.wanted):
                Path(f"{name}-{min(number, 3)}").touch()
                (own.offer if sends else own.fetch)((peer, number := number + 1), buffer)
            own.poll()
            time.sleep(0.0002)
    except UcxError:
        wait_until(Path("end").exists, "the end")
    own.close()


@pytest.mark.skipif(shutil.which("ss") is None, reason="needs iproute2")
def test_it_listens_on_loopback_alone_and_leaves_nothing_behind(monkeypatch):
    def usage():
        return [len(os.listdir(f"/proc/self/{what}")) for what in ("fd", "task")]

    def swap():
        a, b = endpoint("a"), endpoint("b")
        assert (a.connect(b.metadata), b.connect(a.metadata)) == ("b", "a")
        sent, received = a.buffer(5000).random_(), b.buffer(5000)
        a.offer(("b", 1), sent)
        b.fetch(("a", 1), received)
        if (child := os.fork()) == 0:  # as for a loader
            os._exit(int(sent.sum() == 0))
        assert os.waitpid(child, 0)[1] == 0
        settle(a, b)
        assert torch.equal(sent, received) and listeners([os.getpid()]) == ["127.0.0.1"] * 2
        a.close(), b.close()

    def main():
        logging.getLogger().addHandler(handler := logging.FileHandler("log", "w"))
        caught = Path("/proc/self/status").read_text().partition("SigCgt")[2].split()[1]
        swap()
        before = usage()
        for _ in range(3):
            swap()
        assert usage() == before and not listeners([os.getpid()])
        now = Path("/proc/self/status").read_text().partition("SigCgt")[2].split()[1]
        assert now[-8:] == caught[-8:] and handler.stream is not None

    monkeypatch.setenv("UCX_NET_DEVICES", "all")
    in_a_fork(main)


def test_nothing_arrives_from_a_frozen_source_once_the_endpoint_is_closed(monkeypatch):
    def main():
        pipe, far = multiprocessing.Pipe()
        source = fork(stream, "source", far, True)
        own = endpoint("reader")
        buffer = own.buffer(SIZE)
        own.connect(pipe.recv())
        pipe.send(own.metadata)
        own.fetch(("source", 1), buffer)
        settle(own)
        assert own.asks_of == {"source"} and buffer.min() == 7
        os.kill(source.pid, signal.SIGSTOP)
        os.waitpid(source.pid, os.WUNTRACED)
        own.fetch(("source", 2), buffer.zero_())
        own.poll()
        own.close()
        os.kill(source.pid, signal.SIGCONT)
        time.sleep(0.3)
        Path("end").touch()
        source.join(30)
        assert source.exitcode == 0 and not buffer.any()

    monkeypatch.setenv("UCX_TLS", "tcp")
    in_a_fork(main)


@pytest.mark.soak
@both_ways
@pytest.mark.parametrize("victim", ["source", "reader"])
def test_one_end_outlives_the_other_at_any_moment(victim, way, monkeypatch):
    """With UCX's emulated reads, a source that is behind when its reader dies is aborted."""
    monkeypatch.setenv("UCX_TLS", WAYS[way])
    for trial in range(10):
        os.mkdir(str(trial))
        os.chdir(str(trial))
        names = zip(("source", "reader"), multiprocessing.Pipe(), strict=True)
        ends = {name: fork(stream, name, pipe, name == "source") for name, pipe in names}
        wait_until(Path("reader-3").exists, "some messages")
        time.sleep(random.Random(trial).random() / 30)
        dying = ends.pop(victim)
        (survivor,) = ends.values()
        if trial % 2:
            os.kill(survivor.pid, signal.SIGSTOP)
            time.sleep(0.05)
        dying.kill(), dying.join()
        os.kill(survivor.pid, signal.SIGCONT)
        time.sleep(0.2)
        Path("end").touch()
        survivor.join(30)
        assert survivor.exitcode == 0
        os.chdir("..")


@pytest.mark.parametrize("way", ["reads", pytest.param("tcp", marks=pytest.mark.soak)])
def test_a_snapshot_on_another_host_is_read_and_a_damaged_one_is_not(way, monkeypatch):
    def main():
        watch()
        values, paths = torch.arange(1.3e6).view(-1, 100), [Path("damaged"), Path("sound")]
        for path in paths:
            with path.open("w+b") as file:
                piece = StoredPiece("rows", values, 0, [(0, len(values))])
                map_part(Mapping(file.fileno(), CPU), [piece], {})
        with paths[0].open("r+b") as file:
            file.seek(-500, os.SEEK_END)
            file.write(b"wrong")
        host = Host(
            0, 2, "127.0.0.1", remote.serve_parts("127.0.0.1", "job", lambda _: paths, True)
        )
        client = remote.PartClient(host, "job", 0, 60, "127.0.0.1")
        parts = client.parts()
        for start, count in ((3, 12_000), (0, 1)):
            Parts(parts, {}).read("rows", into := torch.zeros(count, 100), 0, [(start, count)])
            assert torch.equal(into, values[start : start + count])
        with pytest.raises(UnreadableError, match="no sound copy"):
            Parts(parts[:1], {}).whole("rows")
        assert Path("did-NIXL_READ").exists() and Path("did-NIXL_WRITE").exists() == (way == "tcp")

        for method in "connect", "receive":  # in the host, and in the reader
            with mock.patch.object(ByteLink, method, side_effect=UcxError) as failing:
                parts = remote.PartClient(host, "job", 0, 60, "127.0.0.1").parts()
                assert torch.equal(Parts(parts[1:], {}).whole("rows"), values) and failing.called

    monkeypatch.setenv("UCX_TLS", WAYS[way])
    in_a_fork(main)


@pytest.mark.parametrize(
    ("setting", "ports"),
    [
        ("all", ["mlx5_0:1", "mlx5_1:1"]),
        ("mlx5_1:1,ib0", ["mlx5_1:1"]),
        ("^mlx5_1", ["mlx5_0:1"]),
        ("eth9", []),
    ],
)
def test_between_hosts_it_has_one_interface_and_the_rdma_ports(setting, ports, monkeypatch):
    for name in ("mlx5_0", "mlx5_1"):
        Path("rdma", name, "ports/1").mkdir(parents=True)
    assert nixl._interface("127.0.0.1") == "lo"
    with pytest.raises(UsageError, match="GLOO_SOCKET_IFNAME"):
        nixl._interface("192.0.2.77")
    monkeypatch.setattr(nixl, "_RDMA_DEVICES", Path("rdma"))
    monkeypatch.setattr(nixl, "_interface", lambda address: "eth3")
    monkeypatch.setenv("UCX_NET_DEVICES", setting)
    assert nixl._devices("192.0.2.77") == ["eth3", *ports] and nixl._devices("::1") == ["lo"]


def test_without_the_package_no_worker_starts():
    def hide():
        find = importlib.util.find_spec
        importlib.util.find_spec = lambda name, *rest: None if "nixl" in name else find(name, *rest)

    run = launch(lambda job: Path("started").touch(), *shape(2, 2), *UCX, setup=hide)
    run.refused("nixl-cu", "pip install 'ntp[ucx]'", "reshard.transport=collective")
    assert not Path("started").exists() and not read_events(run.dir, "worker")


@pytest.mark.parametrize(
    ("protocol", "transport", "staged"),
    [
        ("zero-copy", "cuda_ipc/cuda", False),
        ("zero-copy", "50% on rc_mlx5/mlx5_0:1 and 50% on rc_mlx5/mlx5_1:1", False),
        ("cuda_copy, fenced write to remote, frag host, cuda_copy", "rc_mlx5/mlx5_0:1", True),
        ("rendezvous zero-copy", "tcp/lo", True),
    ],
)
def test_the_way_is_read_from_ucxs_tables(protocol, transport, staged):
    """The rows for GPUs are made up, in the form of those that it prints for a CPU."""
    printed = f"""
    [1.2] [vm:7:0]   | remote memory read by ucp_get*(multi) into cuda/GPU0 from cuda/dev[0] |
    [1.2] [vm:7:0]   | Count | Range  | Description | Config     |
    [1.2] [vm:7:0]   |     9 | 0..64  | copy-out    | sysv/memory |
    [1.2] [vm:7:0]   |     9 | 65..inf | {protocol} | {transport} |
    [1.2] [vm:7:0]   | active message by ucp_am_send* with egr flag from host memory |
    [1.2] [vm:7:0]   |    36 | 0..inf | copy-in     | posix/memory |
    """
    assert chosen_way(printed) == (transport, staged)
