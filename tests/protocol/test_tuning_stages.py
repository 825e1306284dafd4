"""Boosts, stragglers, packing and placement in jobs whose stages differ in their times."""

import random

import pytest

from ntp.control.controller.corruption import CorruptionFinder
from ntp.control.protocol import messages as m
from tests.support.paced_workers import PacedWorkers

ROOMY = "power.budget_ratio=1.3"


def test_a_group_in_a_quick_stage_is_boosted_to_its_own_pace_for_the_bubbles_sake():
    fleet = PacedWorkers(ROOMY, "batch.policy=shrink", work=(0.7, 1))
    fleet.run(3)
    fleet.lose(3)
    fleet.run(1)
    assert fleet.controller.record.layout.samples == 63
    assert fleet.run(40) >= 0.999
    record = fleet.controller.record
    assert record.layout.samples == 64
    assert 0.97 <= fleet._time(record, record.layout.group_of(0)) / 0.7 <= 1.005
    assert fleet.logged("boost")[0]["reason"] == "stage 0 of replica 0 runs at degree 7"
    fleet.enrol(3)
    assert fleet.run(10) == 1 and set(fleet.watts.values()) == {150}


def test_quick_stages_do_not_set_the_pace_for_a_slow_one():
    fleet = PacedWorkers(ROOMY, work=(0.5, 0.5, 1))
    fleet.run(3)
    fleet.lose(19)
    assert fleet.run(40) >= 0.99 and max(fleet.watts.values()) < 0.99 * 1.3 * 150


def test_samples_follow_the_measured_pace_of_a_quick_stage():
    misled, informed = PacedWorkers(work=(0.7, 1)), PacedWorkers(work=(1, 1))
    for fleet in (misled, informed):
        fleet.stage_s[0], fleet.grants = 1, False
        fleet.run(3)
        fleet.lose(3)
    assert misled.run(1) < misled.run(15) == informed.run(1)


def test_lone_workers_are_compared_only_within_their_stage():
    fleet = PacedWorkers("layout.replicas=3", "layout.tp=1", work=(0.3, 0.3, 1))
    fleet.run(20)
    assert not fleet.logged("straggler")
    fleet.speeds[3] = 0.5
    fleet.run(20)
    assert fleet.logged("straggler") == [{"worker": 3, "speed": 0.5}]


def test_a_straggler_in_a_quick_stage_is_relieved_and_not_drained():
    fleet = PacedWorkers(work=(0.7, 1))
    fleet.speeds[5] = 0.5
    fleet.run(20)
    record = fleet.controller.record
    assert fleet._time(record, record.layout.group_of(5)) < 1 and not fleet.logged("drain")


@pytest.mark.parametrize("seed", range(8))
def test_each_change_costs_at_most_two_layouts(seed):
    """One for the change itself, and one for the groups that stood by."""
    rng = random.Random(seed)
    fleet = PacedWorkers("layout.replicas=3", "layout.tp=3", "pace.sample_s=null", work=(1, 0.8))
    lost, drained = set(), set()
    for _ in range(10):
        before, worker = len(fleet.logged("layout")), rng.randrange(6, 18)
        if worker in lost:
            fleet.enrol(worker)
            lost.remove(worker)
        elif rng.random() < 0.7:
            fleet.lose(worker)
            lost.add(worker)
        else:
            fleet.tell((m.Readmit if worker in drained else m.Drain)(worker, 1))
            drained ^= {worker}
        fleet.run(3)
        record = fleet.controller.record
        assert len(fleet.logged("layout")) <= before + 2
        assert (record.state, record.proposal) == (m.RUN, None)
        sizes = [
            3 - len({*range(first, first + 3)} & (lost | drained)) for first in range(0, 18, 3)
        ]
        best = zip(*(sorted(sizes[stage::2]) for stage in (0, 1)), strict=True)
        running = [degrees for degrees in sorted(record.layout.stage_degrees) if any(degrees)]
        assert running == [degrees for degrees in best if min(degrees) >= 2]


def test_groups_go_inside_domains_and_hand_overs_across():
    fleet = PacedWorkers("layout.replicas=1", "layout.tp=4", nvlinks=["a", "b"] * 4, work=(1, 1))
    groups = [group.workers for group in fleet.controller.record.layout.groups]
    assert groups == [(0, 2, 4, 6), (1, 3, 5, 7)] and not fleet.logged("warning")
    fleet = PacedWorkers("layout.tp=4", hosts=[0] * 14 + [14] * 2, work=(1, 1))
    (warning,) = fleet.logged("warning")
    assert warning["message"].startswith("stage 1 of replica 1 must cross the network")


def test_a_tied_embeddings_copies_in_both_stages_count_towards_a_majority():
    layout = PacedWorkers("layout.tp=1", work=(1, 1)).controller.record.layout
    evidence = {
        w: m.Evidence(
            (("column 0 of (0, 1)", 9 if w == 3 else 7), (f"column 0 of ({w % 2},)", w % 2))
        )
        for w in range(4)
    }
    found = CorruptionFinder().diagnose(layout, evidence, copied=False)
    assert found.suspects == found.culprits == (3,)
