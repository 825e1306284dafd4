"""What the controller makes of times, readings and links. There are no processes here."""

import itertools
import random

import pytest

from ntp.config.loading import resolve
from ntp.control.protocol import messages as m
from ntp.control.protocol.commits import witnesses
from ntp.errors import UsageError
from ntp.hardware.power import SimulatedPower
from ntp.layout import ranges
from ntp.layout.balance import balance
from ntp.layout.links import Links
from ntp.layout.planner import Planner
from tests.support.geometries import transformer
from tests.support.paced_workers import V100, PacedWorkers

A40 = [125, 150, 175, 200, 225], [0.365, 0.537, 0.726, 0.906, 0.941]  # from Zeus, like the V100's
ROOMY = "power.budget_ratio=1.3"


@pytest.mark.parametrize(
    "curve",
    [V100, ([100, 300], [100, 300]), A40],
    ids=["v100", "linear", "a40"],
)
def test_a_boost_settles_on_just_enough_and_ends_with_the_return(curve):
    fleet = PacedWorkers(ROOMY, curve=curve)
    fleet.run(3)
    fleet.lose(11)
    assert fleet.run(20) >= 0.99
    assert 0.99 <= fleet.run(150) <= 1
    ratios = [boost["ratio"] for boost in fleet.logged("boost")]
    turns = sum(
        (b - a) * (c - b) < 0 for a, b, c in zip(ratios, ratios[1:], ratios[2:], strict=False)
    )
    assert turns <= 1 and fleet.logged("boost")[-1]["step"] < 120
    fleet.watts = {
        worker: watts * 0.97 if watts > 150 else watts for worker, watts in fleet.watts.items()
    }
    assert fleet._time(fleet.controller.record, fleet.controller.record.layout.groups[1]) > 0.99
    fleet.enrol(11)
    assert fleet.run(1) == 1 and set(fleet.watts.values()) == {150}


def test_the_default_budget_is_the_lost_gpus_power_and_samples_make_up_the_rest():
    fleet = PacedWorkers(curve=([150, 300], [1, 1.1]))
    fleet.run(3)
    fleet.lose(11)
    fleet.run(30)
    assert sum(fleet.watts.values()) - 150 == pytest.approx(16 * 150)
    assert fleet.controller.record.layout.replicas[1].samples < 32


def test_a_boost_that_is_not_granted_changes_nothing_more():
    fleet = PacedWorkers(ROOMY)
    fleet.grants = False
    fleet.run(3)
    fleet.lose(11)
    assert fleet.run(60) >= 0.95 * 15 / 16
    assert (len(fleet.logged("boost")), len(fleet.logged("layout")), fleet.logged("power")) == (
        1,
        2,
        [],
    )


def test_budgets_stay_inside_their_domains_and_a_new_controller_asks_again():
    fleet = PacedWorkers(hosts=[0] * 4 + [4] * 4 + [8] * 8, nvlinks=["a"] * 8 + ["b"] * 8)
    for worker in (0, 9, 10):
        fleet.lose(worker)
    fleet.run(1)
    asked = {len(boost["workers"]): boost["ratio"] for boost in fleet.logged("boost")}
    assert asked == {7: pytest.approx(8 / 7), 6: 1.3} and not fleet.logged("warning")
    fleet.events.clear()
    fleet.take_over()
    fleet.tell(m.HostBeat(0, 4))
    assert {len(boost["workers"]) for boost in fleet.logged("boost")} == {6, 7}


def test_noise_moves_nothing_and_makes_no_boost_swing():
    fleet = PacedWorkers(ROOMY, noise=0.05)
    fleet.run(100)
    assert [event for event, _ in fleet.events] == ["layout"]
    fleet.lose(11)
    assert fleet.run(200) >= 0.99
    assert len(fleet.logged("boost")) <= 6 and len(fleet.logged("layout")) == 3


@pytest.mark.parametrize("noise", [0, 0.05])
def test_a_straggler_is_relieved_once_and_a_new_controller_remembers(noise):
    fleet = PacedWorkers(noise=noise)
    fleet.speeds[5] = 0.5
    assert fleet.run(8) == 0.5
    assert fleet.run(100) >= 0.95 * 15.5 / 16 and len(fleet.logged("layout")) == 2
    fleet.take_over()
    fleet.run(20)
    fleet.speeds[5] = 1
    assert fleet.run(40) == 1
    assert [event["speed"] < 1 for event in fleet.logged("straggler")] == [True, False]


def test_a_slow_spell_shorter_than_the_window_moves_nothing():
    fleet = PacedWorkers()
    for speed in (0.3, 1) * 6:
        fleet.speeds[5] = speed
        fleet.run(7)
    assert len(fleet.logged("layout")) == 1


def test_an_ailment_is_heeded_once_however_often_it_is_told():
    fleet = PacedWorkers()
    fleet.tell(xid := m.HealthReport(3, "GPU-3", "xid_79", "Xid 79", "evict", 10))
    fleet.tell(rows := m.HealthReport(9, "GPU-9", "row_remap_failed", "a row", "drain", 11))
    fleet.tell(m.Probed(3, 0, False))
    fleet.run(1)
    assert fleet.controller.record.layout.degrees == (7, 7)
    fleet.lives[3] += 1
    fleet.enrol(3)
    fleet.tell(m.Readmit(9, 1))
    fleet.run(1)
    fleet.take_over()
    fleet.tell(xid)
    fleet.tell(rows)
    assert fleet.run(1) == 1 and len(fleet.logged("lost")) == len(fleet.logged("drain")) == 1


def test_replicas_go_inside_domains_or_the_cost_is_told():
    mixed = PacedWorkers(nvlinks=["a", "b"] * 8)
    assert mixed.controller.record.layout.groups[0].workers == tuple(range(0, 16, 2))
    assert not mixed.logged("warning")
    (warning,) = PacedWorkers(hosts=[0] * 12 + [12] * 4, nvlinks=["a"] * 12 + ["b"] * 4).logged(
        "warning"
    )
    assert "replica 1 must cross the network" in warning["message"]
    assert "10 ms there, and 0.28 ms over NVLink" in warning["message"]


def test_sources_are_the_cheapest_and_share_the_load():
    geometry = transformer(64, 8, 28672, 1024, 2, 4, 8)
    held = {worker: geometry.built_by(worker) for worker in range(32) if worker != 3}

    def sources(links):
        planner = Planner(geometry, 64, links=links)
        return {
            x.source
            for x in planner.moves(
                planner.layout({w: geometry.grid.seats[w] for w in held}, held), held
            )
        }

    hosts = {worker: worker // 4 for worker in range(32)}
    assert sources(Links(hosts)) == {11, 19, 27}
    assert sources(Links(hosts, dict.fromkeys([*range(8), *range(16, 24)], "rack"))) == {19}


@pytest.mark.parametrize("seed", range(40))
def test_weighted_shares_cover_each_unit_once_and_finish_soonest(seed):
    draw = random.Random(seed)
    tp = draw.randint(2, 9)
    geometry = transformer(draw.choice([4, 12, 28]), 2, draw.randint(1, 300), 67, 2, 1, tp)
    columns, held = sorted(draw.sample(range(tp), draw.randint(1, tp))), list(geometry.home)
    for _ in range(3):
        speeds = [draw.choice([1, 1, 0.7, 0.5, 0.1]) for _ in columns]
        shares = balance(geometry, columns, [held[column] for column in columns], speeds)
        assert balance(geometry, columns, shares, speeds) == shares, "it would move for nothing"
        for space, _ in geometry.dealt:
            units = [list(ranges.members(share[space])) for share in shares]
            assert sorted(itertools.chain(*units)) == list(range(geometry.spaces[space].units))
            pairs = list(zip(map(len, units), speeds, strict=True))
            assert max(n / s for n, s in pairs) <= min((n + 1) / s for n, s in pairs) + 1e-9
        for column, share in zip(columns, shares, strict=True):
            held[column] = share


def test_half_a_replica_that_recovers_does_not_make_the_rest_look_slow():
    fleet = PacedWorkers()
    for speed in (0.5, 1):
        fleet.speeds |= dict.fromkeys(range(4), speed)
        throughput = fleet.run(40)
    assert throughput == 1 and {e["worker"] for e in fleet.logged("straggler")} == {0, 1, 2, 3}


def test_a_slower_kind_of_replica_is_not_the_pace_to_keep():
    fleet = PacedWorkers(ROOMY, f"layout.speeds={[1] * 8 + [0.6] * 8}")
    fleet.speeds |= dict.fromkeys(range(8, 16), 0.6)
    before = fleet.run(3)
    fleet.lose(3)
    assert fleet.run(30) >= 0.99 * before


def test_a_new_controller_keeps_a_racks_budget_and_notices_a_boost_that_ends():
    fleet = PacedWorkers(hosts=[w // 4 * 4 for w in range(16)], nvlinks=["a"] * 8 + ["b"] * 8)
    fleet.lose(0)
    boosted = fleet.run(20)
    fleet.take_over()
    assert fleet.run(20) == boosted > 0.96
    fleet.grants = False
    fleet.take_over()
    assert fleet.run(20) >= 0.95 * 15 / 16


def test_a_drained_worker_that_has_handed_over_may_die_for_free():
    fleet = PacedWorkers()
    fleet.tell(m.Drain(3, 1))
    fleet.run(1)
    result = m.StepResult(0, 0, 1, (7, 8), 0, 0, 0, 0, False, 0, 0)
    for worker in witnesses(fleet.controller.record.layout):
        fleet.tell(m.Committed(worker, 0, result))
    fleet.lose(3)
    assert fleet.controller.record.state == m.RUN


def test_a_curve_may_have_whole_numbers_and_must_rise():
    device = SimulatedPower(resolve(["pace.curve=[[100,.5],[200,1]]", "power.cap_w=150"]))
    assert (device.limit_w(2), device.speed(200)) == (200, pytest.approx(4 / 3))
    for bad in ("[[200,1],[100,.5]]", "[1,2]", "[[100,a],[200,1]]", "[[100,1]]"):
        with pytest.raises(UsageError, match="pairs of watts and speed"):
            resolve([f"pace.curve={bad}"])


def test_a_straggler_does_not_set_the_pace_for_a_boost():
    fleet = PacedWorkers(ROOMY)
    fleet.run(10)
    fleet.lose(13)
    fleet.run(10)
    fleet.speeds[2] = 0.05
    assert fleet.run(80) >= 0.99 and fleet.controller.record.layout.degrees == (7, 7)


def test_the_controller_logs_that_saving_is_costly():
    fleet = PacedWorkers("checkpoint.every=1")
    for step in range(9):
        result = m.StepResult(step, 0, 0, (8, 8), 0, 0, 0, 0, False, 2, 0, 1, checkpoint_s=1)
        fleet.tell(m.Committed(0, 0, result, None))
    (warning,) = fleet.logged("warning")
    assert "checkpoint.every=19 " in warning["message"]
