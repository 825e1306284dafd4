"""UCX between hosts, which are network namespaces. Only TCP crosses their links."""

import sys
from pathlib import Path

import pytest

from tests.support.endless import trains_at
from tests.support.launching import ROOT, fault, inject, read_events, shape, torchrun, wait_until
from tests.support.ucx import listeners
from tests.system.test_hosts import TIMEOUTS, outside_store, preempt_and_compare

pytestmark = pytest.mark.soak
SCRIPT = [ROOT / "tests/scripts/endless_by_ucx.py", "run.dir=run", "run.device=cpu", *TIMEOUTS]


@pytest.fixture
def node(network, monkeypatch):
    """By `ip netns exec`, since UCX finds interfaces in /sys."""
    monkeypatch.setenv("UCX_TLS", "tcp")

    def start(index, workers, *settings):
        command = [sys.executable, *torchrun(workers), *SCRIPT, *settings]
        return network.spawn(index, *command, f"cluster.node={index}")

    return start


@pytest.mark.parametrize("side", ["source", "reader"])
def test_a_host_is_cut_off_in_a_transfer_and_comes_back(network, node, side):
    """The fault holds that side after its first chunk, while the links are cut."""
    held = (0, 1) if side == "source" else (2,)
    holds = [fault("slow", worker, 0, phase="transfer", delay_s=2) for worker in held]
    settings = [*shape(3, 1), outside_store(network.build(3)), inject((2, 3, "commit"), *holds)]
    network.ip(0, "link add other type veth peer name far", "address add 10.78.0.1/24 dev other")
    network.ip(0, "link set other up", "link set far up")
    nodes = [node(index, 1, *settings, "recovery.rejoin_after_s=1") for index in range(3)]
    cut = wait_until(lambda: read_events("run", "fault")[1:], "the transfer")[0]["worker"]
    for other in {0, 1, 2} - {cut}:
        network.sever(cut, other)
    trains_at(*(int(index != cut) for index in range(3)))
    assert [event["workers"] for event in read_events("run", "partition")] == [[cut]]
    for other in {0, 1, 2} - {cut}:
        network.sever(cut, other, severed=False)
    trains_at(1, 1, 1)

    assert [event["worker"] for event in read_events("run", "lost")] == [2]
    assert not any(event["restored"] for event in read_events("run", "layout"))
    assert Path("did-NIXL_WRITE").exists()
    (pid,) = (event["pid"] for event in read_events("run", "worker") if event["worker"] == 0)
    assert set(listeners([pid], network.inside(0))) == {network.address(0)}
    preempt_and_compare(nodes[0])


def test_a_snapshot_comes_from_another_host_over_a_slow_link(network, node):
    settings = [*shape(1, 3), outside_store(network.build(2)), inject((2, 3, "commit"))]
    network.throttle(1, "8mbit")
    nodes = [node(i, 2 - i, *settings, "recovery.rejoin_after_s=null") for i in range(2)]
    trains_at(2)
    assert read_events("run", "layout")[1]["restored"] == "snapshot"
    assert not any(event["moved_bytes"] for event in read_events("run", "layout"))
    assert Path("did-NIXL_WRITE").exists()
    preempt_and_compare(nodes[0])
