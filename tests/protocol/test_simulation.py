"""Seeded runs of the controller and the commit protocol. `make simulate` runs 100,000."""

from collections import Counter
from dataclasses import replace

import pytest

from ntp.control.controller import next_generation
from ntp.control.controller.proposals import Proposals
from ntp.control.controller.restore_points import RestorePoints
from ntp.control.controller.roster import Roster
from ntp.control.protocol.outbox import Outbox
from ntp.errors import InvariantError
from tests.simulation import simulate

SEEDS = range(500)


def test_the_invariants_hold_and_the_job_ends():
    seen = sum(map(simulate, SEEDS), Counter())
    assert seen["finished"] + seen["a save after a bug"] > 0.9 * len(SEEDS)
    for rare in (
        *("a roll forward", "a regrouping", "a corruption", "a partition"),
        *("a restore from a snapshot", "a restore from a checkpoint", "a prepared group was used"),
        *("a takeover in run", "a takeover in pause", "a takeover in halt"),
        *("an evicted worker woke", "a deposed controller woke", "a parked worker handed over"),
        *("a save after a bug", "a save after a break", "another leader got the weights"),
        *("all were parked", "a chained group"),
    ):
        assert seen[rare], f"no run reached {rare}"


def test_they_hold_with_few_copies_of_the_optimizer_state(monkeypatch):
    seen = sum((simulate(seed, few_copies=True) for seed in range(60)), Counter())
    assert seen["state in only some replicas"] and seen["a parked worker handed over"]
    assert seen["finished"] and seen["a roll forward"]
    sound = next_generation._sound_copies

    def free_one_early(now, untrusted):
        return sound(now, untrusted | set(sorted(now.roster.members)[:1]))

    monkeypatch.setattr(next_generation, "_sound_copies", free_one_early)
    with pytest.raises(AssertionError, match="a live copy was given up"):
        for seed in range(60):
            simulate(seed, few_copies=True)


def the_slowest_decides(record, reports):
    progress = min((r.progress for r in reports), key=lambda p: p.votes, default=record.progress)
    return replace(progress, yields=max([0, *(r.progress.yields for r in reports)]))


def only_readdress(self, term):
    self._term = term


def trust_every_snapshot(self, snapshots):
    pass


def hear_the_dead(self, message):
    return False


def keep_whatever_was_built(self, successor):
    prepared, self._prepared = self._prepared.values(), {}
    return tuple({name for one in prepared for name, _ in one.groups})


BUGS = [
    (Proposals, "take_built", keep_whatever_was_built),
    (next_generation, "verdict", the_slowest_decides),
    (Outbox, "follow", only_readdress),
    (RestorePoints, "distrust", trust_every_snapshot),
    (Roster, "is_void", hear_the_dead),
]


@pytest.mark.parametrize(("owner", "name", "bug"), BUGS, ids=[bug.__name__ for *_, bug in BUGS])
def test_a_planted_bug_is_caught(owner, name, bug, monkeypatch):
    """On the seeds that pass without it."""
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises((AssertionError, InvariantError)):
        for seed in SEEDS:
            simulate(seed)


def test_a_controller_without_a_fence_is_caught():
    with pytest.raises(AssertionError, match="a deposed controller wrote"):
        for seed in SEEDS:
            simulate(seed, fenced=False)
