"""Spare workers."""

import pytest

from ntp.cli import operate
from ntp.layout.grid import Grid
from ntp.layout.layout import Layout
from ntp.layout.planner import Planner
from ntp.layout.seats import Seating, first_order
from tests.support import nccl_rules
from tests.support.geometries import transformer
from tests.support.launching import inject, read_events, restores, shape, wait_until
from tests.support.nccl_rules import STRICT
from tests.support.parity import Case, llama


class Cluster:
    """Two replicas of degree 2, on hosts of the given sizes."""

    def __init__(self, *sizes):
        hosts = [sum(sizes[:index]) for index, size in enumerate(sizes) for _ in range(size)]
        domains = dict(enumerate(hosts))
        grid = Grid(2, 2)
        homes = dict(zip(first_order(grid, domains, len(hosts)), grid.seats, strict=True))
        self.seating = Seating(grid, homes, domains)
        self.planner = Planner(transformer(4, 2, 8, 8, 1, 2, 2), 4)
        self.everyone, self.layout = set(domains), Layout(())

    def without(self, *lost):
        seats = self.seating.fill(self.everyone - set(lost), self.layout)
        self.layout = self.planner.layout(seats, {})
        return [group.workers for group in self.layout.groups]


def test_a_spare_serves_its_own_domain_and_keeps_its_seat():
    cluster = Cluster(3, 3)
    assert cluster.without() == [(0, 1), (3, 4)]
    assert cluster.without(0) == [(1, 2), (3, 4)]
    assert cluster.layout.seats == {2: (0, 0, 0), 1: (0, 0, 1), 3: (1, 0, 0), 4: (1, 0, 1)}
    assert cluster.without(0, 1) == [(2,), (3, 4)], "worker 5 is in the other domain"
    assert cluster.without() == [(1, 2), (3, 4)], "worker 0 is now the spare"


def test_a_spare_host_takes_a_whole_replica_and_never_half_of_one():
    cluster = Cluster(2, 2, 2)
    assert cluster.without(0) == [(1,), (2, 3)]
    assert cluster.without(0, 1) == [(4, 5), (2, 3)]
    assert cluster.without() == [(4, 5), (2, 3)]
    assert cluster.without(1, 4) == [(5,), (2, 3)], "worker 0 is in another domain now"
    assert cluster.without(4) == [(0, 1), (2, 3)]


def test_no_step_runs_short_and_the_worker_that_returns_is_the_next_spare():
    def await_the_return(job, step):
        if job.worker == 0 and step.index == 2:
            wait_until(lambda: operate.status(job.run_dir)["workers"][4] == "spare", "the return")

    faults = inject((4, 1, "backward"), (2, 4, "vote"))
    settings = [*shape(2, 3), "layout.spares=1", "recovery.rejoin_after_s=0", faults]
    run = Case(llama(6, 2), after_step=await_the_return).check(*settings, faults=2)
    assert {tuple(event["degrees"]) for event in run.events("step")} == {(3, 3)}
    whole = [event for event in run.events("layout") if event["degrees"] == [3, 3]]
    assert [e["reason"] for e in whole] == ["start", "worker 6 stepped in", "worker 4 stepped in"]
    received = [event["received_bytes"] for event in run.events("step")]
    assert sum(received) == sum(event["moved_bytes"] for event in run.events("layout")) > 0


def test_calls_between_steps_and_a_second_fault_under_nccl_rules():
    case = Case(steps=3, after_step=lambda job, step: job.full_state_dict())
    settings = [*shape(2, 2), *STRICT, "layout.spares=2", inject((0, 1), (4, 1, "transfer"))]
    run = case.check(*settings, faults=2, setup=nccl_rules.install)
    assert {tuple(event["degrees"]) for event in run.events("step")} == {(2, 2)}
    nccl_rules.assert_obeyed()


@pytest.mark.parametrize("help", ["layout.spares=1", "recovery.rejoin_after_s=0.5"])
def test_a_lone_replica_that_fits_only_whole_is_made_whole(help):
    def needs_both():
        peak = Planner.peak_bytes
        Planner.peak_bytes = lambda self, group, held: (
            peak(self, group, held) + (len(group.workers) < 2 and bool(self.memory)) * 2**30
        )

    settings = [*shape(1, 2), "layout.memory_gib=1", help, inject((0, 2, "commit"))]
    run = Case(steps=4).check(*settings, faults=1, setup=needs_both)
    assert [event["degrees"] for event in run.events("step")] == [[2]] * 4
    assert restores(run)[-1] == ("snapshot", 2)


def test_a_drained_worker_hands_its_seat_to_a_spare():
    def operator(job, step):
        if job.worker == 1 and step.index == 1:
            operate.request(job.run_dir, 0, drain=True)
            wait_until(lambda: job._runtime.client.record.state == "pause", "the pause")

    settings = [*shape(1, 2), "layout.spares=1", "snapshot.every=0"]
    run = Case(steps=5, after_step=operator).check(*settings, faults=0)
    assert run.degrees == [(2,), (2,)] and len(read_events(run.dir, "step")) == 5
    assert run.events("layout")[1]["reason"] == "worker 2 stepped in, worker 0 drained"
