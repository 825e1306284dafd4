"""Seeded properties of layouts with stages. A failure's test id is its seed."""

import itertools
import random
from dataclasses import replace

import pytest

from ntp.errors import NoLayoutError, StateLostError
from ntp.layout import ranges
from ntp.layout.grid import Grid, Seat
from ntp.layout.layout import Layout, Replica
from ntp.layout.planner import Planner
from ntp.layout.seats import Seating
from ntp.state.storage.contents import duty
from tests.support.geometries import transformer
from tests.unit.test_planner import check_layout, check_routes, everyone, laid_out


def damaged_job(rng, most_replicas):
    """A planner, and the holdings of those who are left after single losses and whole groups'."""
    replicas, stages, tp = rng.randint(2, most_replicas), rng.randint(2, 3), rng.randint(1, 4)
    work = [rng.choice([1, rng.uniform(0.5, 1)]) for _ in range(stages)]
    geometry = transformer(12, rng.choice([1, 3]), 60, 50, 1, replicas, tp, 12, stages, work)
    held, sound = everyone(geometry), [rng.randrange(replicas) for _ in range(stages)]
    gone = {x for x in itertools.product(range(replicas), range(stages)) if rng.random() < 0.15}
    for worker, seat in enumerate(geometry.grid.seats):
        if seat.replica != sound[seat.stage] and (seat[:2] in gone or rng.random() < 0.25):
            del held[worker]
    return Planner(geometry, rng.randint(replicas, 60), rng.randint(1, tp)), held


def all_chainings(planner, held):
    """Every way to chain the groups that may run. Each is planned as if it had no rival."""
    seats, usable = planner.geometry.grid.seats, {}
    for (_, stage), members in itertools.groupby(held, key=lambda worker: seats[worker][:2]):
        if len(own := list(members)) >= planner.min_tp:
            others = [w for w, seat in enumerate(seats) if seat.stage != stage]
            usable.setdefault(stage, []).append(
                laid_out(planner, own + others, held).group_of(own[0])
            )
    count = min(map(len, usable.values()))
    first, *rest = (usable[stage] for stage in sorted(usable))
    orders = itertools.combinations(first, count), *(itertools.permutations(x, count) for x in rest)
    for choice in itertools.product(*orders):
        yield planner.dealt([Replica(chain) for chain in zip(*choice, strict=True)])


@pytest.mark.parametrize("seed", range(40))
def test_packing_is_as_good_as_brute_force(seed):
    planner, held = damaged_job(random.Random(seed), most_replicas=4)
    planner = replace(planner, micro_batch=0)  # packing does not weigh the bubble
    layout, rivals = laid_out(planner, held, held), list(all_chainings(planner, held))

    def damaged(layout):
        return sum(0 < degree < planner.geometry.tp for degree in layout.degrees)

    assert planner.throughput(layout) == pytest.approx(max(map(planner.throughput, rivals)))
    assert damaged(layout) == min(map(damaged, rivals))


@pytest.mark.parametrize("seed", range(40))
def test_a_history_with_stages(seed):
    rng = random.Random(seed)
    planner, held = damaged_job(rng, most_replicas=5)
    geometry, live = planner.geometry, set(held)
    for _ in range(4):
        try:
            layout = laid_out(planner, live, held)
            moves = planner.moves(layout, held)
        except StateLostError:
            assert held.keys() != live, "it lost a copy that the first losses had spared"
            break
        check_layout(geometry, layout)
        for span in set(geometry.spans):
            check_routes(geometry, layout, span)
        duties = [duty(geometry, layout, worker).weights for worker in layout.workers]
        for space, parts in zip(geometry.spaces, zip(*duties, strict=True), strict=True):
            assert sorted(x for p in parts for x in ranges.members(p)) == list(range(space.units))
        assert layout.places == {w: geometry.grid.seats[w] for w in layout.workers}
        for target in {move.target for move in moves}:
            mates = [
                w for w, at in enumerate(geometry.grid.seats) if at[:2] == layout.places[target][:2]
            ]
            untouched = all(held.get(w) == geometry.built_by(w) and w in live for w in mates)
            assert not untouched, "chaining moved state"
        held = layout.holdings(geometry)
        assert laid_out(planner, live, held).holdings(geometry) == held, "it would pause again"
        live ^= {rng.randrange(len(geometry.grid.seats))}
        held = {worker: holding for worker, holding in held.items() if worker in live}
    whole = laid_out(planner, everyone(geometry), held)
    assert whole.holdings(geometry) == everyone(geometry) and whole.seats == whole.places


def test_sound_groups_stay_in_their_replicas():
    geometry = transformer(12, 3, 60, 50, 1, 6, 4, stages=3)
    held = {w: has for w, has in everyone(geometry).items() if w not in (13, 54)}
    layout = laid_out(Planner(geometry, 60), held, held)
    assert sorted(layout.stage_degrees) == [(3, 3, 4), *[(4, 4, 4)] * 5]
    assert sum(group.origin is not None for group in layout.groups) == 2


def test_a_stage_with_no_worker_is_named():
    geometry = transformer(12, 3, 60, 50, 1, 2, 1, stages=3)
    with pytest.raises(NoLayoutError, match="left to train stage 1"):
        laid_out(Planner(geometry, 8), [0, 2, 3, 5], everyone(geometry))


def test_spares_go_to_the_stages_that_need_them_most():
    def taken(grid, lost, spares):
        workers = range(len(grid.seats) + spares)
        seating = Seating(grid, dict(enumerate(grid.seats)), dict.fromkeys(workers, 0))
        seats = seating.fill(set(workers) - lost, Layout())
        return [seats[worker] for worker in workers[-spares:]]

    assert taken(Grid(3, 1, 2), {0, 3, 5}, 1) == [Seat(1, 1, 0)], "it makes a second replica"
    assert taken(Grid(1, 2, 3), {0, 1, 2, 3, 4}, 2) == [Seat(0, 0, 0), Seat(0, 1, 0)]


@pytest.mark.parametrize("stages", [1, 2])
def test_a_stage_with_nobody_takes_spares_of_another_domain_until_more_owners_are_back(stages):
    geometry = transformer(12, 3, 60, 50, 1, 1, 3, stages=stages)
    grid, planner = geometry.grid, Planner(geometry, 8)
    domains = {w: w // 3 for w in range(3 * stages)} | {10: "a", 11: "b", 12: "b"}
    seating, layout = Seating(grid, dict(enumerate(grid.seats)), domains), Layout()
    for lost, first in [({0, 1, 2}, (11, 12)), ({2}, (11, 12)), (set(), (0, 1, 2))]:
        layout = planner.layout(seating.fill(domains.keys() - lost, layout), {})
        assert layout.groups[0].workers == first


def test_a_spare_leaves_its_domain_only_if_no_group_of_the_stage_is_there():
    grid, domains = Grid(2, 2), {0: "a", 1: "a", 2: "b", 3: "b", 4: "b", 5: "c"}
    seating = Seating(grid, dict(enumerate(grid.seats)), domains)
    assert seating.fill({4, 5}, Layout()) == {4: Seat(1, 0, 0)}
    assert seating.fill({5}, Layout()) == {5: Seat(0, 0, 0)}
