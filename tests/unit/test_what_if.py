"""What other policies would have lost, as the report estimates it and as worked out on paper."""

import pytest
from pytest import approx

from ntp.goodput.account import report
from ntp.goodput.outages import LaunchOutages, MeasuredCosts
from ntp.sim.what_if import estimate
from tests.support.logs import Log


def lost(outages, shape=(2, 1, 4, 8), restart_s=20, save_s=None, every=0):
    """In 1,000 steps of a second. Those under `drop` and under `restart`."""
    launch = LaunchOutages(0, shape, False, every, outages, span_s=1000, step_s=1, samples=8)
    costs = MeasuredCosts(between_s=0, stall_s=2, regrow_s=1, restart_s=restart_s, save_s=save_s)
    found = estimate([launch], costs)
    return found["drop"]["lost_s"], found["restart"]["lost_s"]


@pytest.mark.parametrize(
    ("case", "drop_s", "restart_s"),
    [
        ({"outages": [[5, 100, None]]}, 2 + 898 / 2, 20 + 880 / 2),
        ({"outages": [[5, 100, 300]]}, 2 + 198 / 2 + 1, 20 + 180 / 2 + 20),
        ({"outages": [[5, 100, 990]]}, 2 + 888 / 2 + 1, 20 + 880 / 2),
        ({"outages": [[5, 100, None], [6, 200, None]]}, 2 + 898 / 2, 20 + 880 / 2),
        ({"outages": [[5, 100, None]], "shape": (2, 1, 4, 9)}, 2, 20),
        ({"outages": [[1, 100, 300]], "shape": (1, 1, 4, 4)}, 200 + 20, 200 + 20),
        ({"outages": [[0, 100, None], [6, 200, None]], "shape": (2, 2, 2, 8)}, 452, 470),
    ],
    ids=[
        "for good",
        "worth a second restart",
        "back too late for one",
        "in a replica that is out anyway",
        "with a spare",
        "the only replica",
        "different stages of two replicas",
    ],
)
def test_each_policy(case, drop_s, restart_s):
    assert lost(**case) == approx((drop_s, restart_s), abs=1.5)


def test_a_restart_repeats_the_steps_since_a_save():
    """Young's interval is 100 steps, and the job's own 500."""
    _, restart_s = lost([[5, 200, None]], shape=(2, 1, 4, 9), save_s=5, every=500)
    assert restart_s == approx(1000 / 1.01 - (100 + 780 / 1.05), abs=2)


def test_of_a_log():
    log = Log().start(startup=20).steps(100).kill(4).steps(100, 1.2).bring_back(4).steps(100)
    found = report(log.dir, estimate)["estimate"]
    assert found["simulated"] and found["restart_s"] == approx(20)
    assert found["lost_s"] == approx(0.4 + 0.25 + 100 * 0.2 + 0.1)
    assert found["drop"]["lost_s"] == approx(120 / 2, abs=2)
    assert found["restart"]["saved_s"] == approx(20 + 100 / 2 + 20 - found["lost_s"], abs=2)
