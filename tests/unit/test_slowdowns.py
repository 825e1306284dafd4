"""What an absent worker costs: slower steps by incident, and time out by worker."""

from pytest import approx

from tests.support.logs import Log


def slowdowns(log):
    found = log.report()
    each = [incident["slowdown_s"] for incident in found["incidents"]]
    assert sum(each) == approx(found["slowdown_s"])
    return each


def test_two_losses_share_the_steps_that_both_slow_and_a_return_has_none():
    log = Log().start().steps(9).kill(1).steps(10, 1.5).kill(4).steps(10, 2)
    log.bring_back(1).steps(4, 1.25).bring_back(4).steps(3)
    assert slowdowns(log) == approx([5 + 5, 5 + 1, 0, 0])


def test_an_outage_ends_when_another_takes_the_seat_or_with_its_launch():
    log = Log(spares=1).start().steps(9).kill(1).steps(4, 1.5)
    log.layout(0.1, "worker 6 took a seat", seats=[[0, 6, 2], [3, 4, 5]], degrees=[3, 3], idle=[])
    log.degrees = [3, 3]
    log.steps(3).lose(4)
    log.layout(0.1, "worker 4 lost", seats=[[0, 6, 2], [3, None, 5]], degrees=[3, 2], idle=[])
    log.steps(2, 1.5).start(60, step=log.index).steps(9, 2).kill(5).steps(3, 3)
    assert slowdowns(log) == approx([2, 0, 1, 0, 3])


def test_a_parked_replica_is_the_cost_of_the_loss_that_parked_it():
    log = Log().start().steps(9).lose(4)
    log.layout(0.1, "worker 4 lost", seats=[[0, 1, 2], [None] * 3], degrees=[3, 0], idle=[3, 5])
    assert slowdowns(log.steps(7, 2)) == approx([7])


def test_a_worker_that_is_ready_but_not_admitted_is_no_longer_out():
    log = Log().start().steps(3).kill(4, recovery=1).steps(2)
    log.write("worker", worker=4, incarnation=1).write("ready", worker=4).steps(50)
    assert [worker["out_s"] for worker in log.report()["workers"]] == approx([3])
