"""Jobs on several hosts, which are network namespaces, under real torchrun."""

import json
from pathlib import Path

import pytest

from tests.support.endless import compare, trains_at
from tests.support.launching import (
    ROOT,
    TIMEOUT_S,
    inject,
    read_events,
    shape,
    torchrun,
    wait_until,
)
from tests.support.network import SWITCH

SCRIPT = [ROOT / "tests/scripts/endless.py", "run.dir=run", "run.device=cpu"]
TIMEOUTS = ["recovery.hang_timeout_s=6", "recovery.host_timeout_s=4"]
TORCHRUN = ["-m", "torch.distributed.run"]


def outside_store(network):
    where = ["--host", network.address(SWITCH), "--port=0", "--json"]
    store = network.start(SWITCH, "-m", "ntp", "store", *where)
    wait_until(lambda: "}" in store.output, "the store")
    return f"cluster.store={json.loads(store.output)['address']}"


def commits(worker):
    return [int(line) for line in Path(f"commits-{worker}").read_text().split()]


def preempt_and_compare(node):
    ended = len(read_events("run", "end"))
    node.popen.terminate()
    assert wait_until(lambda: read_events("run", "end")[ended:], "the end")[0]["exit_code"] == 75
    compare()


def test_with_an_outside_store_node_0_dies_and_returns_and_a_partition_heals(network):
    settings = [*SCRIPT, *TIMEOUTS, *shape(3, 1), outside_store(network.build(3))]
    settings.append(inject({"kind": "lost_node", "worker": 0, "step": 3}))

    def node(index):
        return network.start(index, *torchrun(1), *settings, f"cluster.node={index}")

    nodes = [node(index) for index in range(3)]
    trains_at(0, 1, 1)
    assert [event["kind"] for event in read_events("run", "fault")] == ["lost_node"]
    assert read_events("run", "controller")[0]["host"] in (1, 2)
    assert nodes[0].popen.wait(TIMEOUT_S) != 0
    nodes[0] = node(0)
    trains_at(1, 1, 1)

    for other in (0, 2):  # all three still reach the store
        network.sever(1, other)
    trains_at(1, 0, 1)
    before = commits(1)
    trains_at(1, 0, 1)
    assert commits(1) == before and read_events("run", "partition")[0]["workers"] == [1]
    for other in (0, 2):
        network.sever(1, other, severed=False)
    trains_at(1, 1, 1)

    assert sorted(event["worker"] for event in read_events("run", "worker")) == [0, 0, 1, 2]
    assert len(read_events("run", "start")) == 1
    assert not any(event["lost_steps"] for event in read_events("run", "layout"))
    preempt_and_compare(nodes[2])


@pytest.mark.soak
def test_a_replica_that_spans_hosts_with_a_slow_link_a_kill_and_a_host_cut_off(network):
    settings = [*SCRIPT, *TIMEOUTS, *shape(1, 3), outside_store(network.build(2))]
    settings += [inject((2, 3, "commit")), "checkpoint.every=5", "recovery.rejoin_after_s=null"]
    network.throttle(1, "8mbit")
    first = network.start(0, *torchrun(2), *settings, "cluster.node=0")
    second = network.start(1, *torchrun(1), *settings, "cluster.node=1")
    trains_at(2)
    assert read_events("run", "layout")[1]["restored"] == "snapshot", "from the other host"
    restore = network.start(1, "-m", "ntp", "restore", "run", "2")
    assert restore.popen.wait(TIMEOUT_S) == 0, restore.output
    trains_at(3)
    wait_until(lambda: read_events("run", "checkpoint"), "a checkpoint")
    assert len(read_events("run", "lost")) == 1 and not read_events("run", "corruption")

    network.plug(0, False)  # the larger side, and the controller's, but it cannot reach the store
    trains_at(1)
    assert read_events("run", "layout")[-1]["restored"] == "checkpoint"
    before = commits(0)
    assert first.popen.wait(TIMEOUT_S) != 0 and "is gone, or out of reach" in first.output
    assert commits(0) == before
    preempt_and_compare(second)


@pytest.mark.soak
def test_with_a_stage_on_each_host_two_lost_hosts_park_one_replica(network):
    settings = [*SCRIPT, *TIMEOUTS, *shape(2, 2, 2), outside_store(network.build(4))]

    def node(index):
        return network.start(index, *torchrun(2), *settings, f"cluster.node={index}")

    def seats():
        return [row for row in read_events("run", "layout")[-1]["seats"] if row[0] is not None]

    nodes = [node(index) for index in range(4)]
    trains_at(2, 2)
    nodes[1].kill()
    trains_at(0, 2)
    nodes[1] = node(1)
    trains_at(2, 2)
    for index in (0, 3):
        nodes[index].kill()
    wait_until(lambda: seats() == [[4, 5, 2, 3]], "a replica of the two hosts that are left")
    nodes[0], nodes[3] = node(0), node(3)
    trains_at(2, 2)
    assert seats() == [[0, 1, 2, 3], [4, 5, 6, 7]] and len(read_events("run", "start")) == 1
    assert not any(event["restored"] for event in read_events("run", "layout"))
    preempt_and_compare(nodes[2])


@pytest.mark.soak
def test_with_static_rendezvous_a_node_rejoins_and_node_0_ends_the_job_resumably(network):
    network.build(2)
    rendezvous = ["--nnodes=2", f"--master-addr={network.address(0)}", "--master-port=29500"]
    settings = [*SCRIPT, *TIMEOUTS, *shape(2, 1), "checkpoint.every=5"]

    def node(index):
        return network.start(index, *TORCHRUN, *rendezvous, f"--node-rank={index}", *settings)

    nodes = [node(0), node(1)]
    trains_at(1, 1)
    nodes[1].kill()
    trains_at(1, 0)
    nodes[1] = node(1)
    trains_at(1, 1)
    assert len(read_events("run", "start")) == 1

    network.plug(0, False)
    nodes[0].kill()
    wait_until(lambda: "rejoin or to resume" in nodes[1].output, "node 1 to give up", 30)
    assert nodes[1].popen.wait(30) != 0
    network.plug(0, True)
    nodes = [node(0), node(1)]
    wait_until(lambda: "resuming at step" in nodes[0].output, "the resumption")
    trains_at(1, 1)
    preempt_and_compare(nodes[0])


@pytest.mark.soak
def test_with_c10d_rendezvous_torchrun_restarts_everyone_and_the_job_resumes(network, monkeypatch):
    # Otherwise torchrun never tells a node that comes later where the shared store is.
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    network.build(2)
    rendezvous = ["--nnodes=2", "--max-restarts=2", "--rdzv-backend=c10d"]
    rendezvous += [f"--rdzv-endpoint={network.address(0)}:29400"]

    def node(index):
        conf = f"--rdzv-conf=is_host={int(index == 0)},keep_alive_interval=2,last_call_timeout=1"
        own = [conf, f"--local-addr={network.address(index)}"]
        return network.start(index, *TORCHRUN, *rendezvous, *own, *SCRIPT, *TIMEOUTS, *shape(2, 1))

    nodes = [node(0), node(1)]
    trains_at(1, 1)
    nodes[1].kill()
    trains_at(1, 0)
    nodes[1] = node(1)
    wait_until(lambda: len(read_events("run", "start")) == 2, "the restart")
    trains_at(1, 1)
    assert not any(event["lost_steps"] for event in read_events("run", "layout"))
    preempt_and_compare(nodes[0])
