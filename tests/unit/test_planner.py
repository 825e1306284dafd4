"""Seeded property tests. A failure's test id is its seed."""

import itertools
import random

import pytest

from ntp.errors import StateLostError
from ntp.layout import ranges
from ntp.layout.grid import Grid
from ntp.layout.memory import Memory
from ntp.layout.planner import Planner
from ntp.layout.routes import exchanges, routed_spaces
from ntp.layout.samples import ReplicaTime, deal, sample_order
from ntp.layout.units import OPTIMIZER, PARTS, WEIGHTS, Geometry, Holding, Space, block_size
from tests.support.geometries import transformer


def generated(rng):
    kv_heads = rng.randint(1, 9)
    tp = rng.choice([rng.randint(1, 9), rng.randint(1, 72)])
    sizes = (kv_heads * rng.randint(1, 8), kv_heads, rng.randint(1, 3000), rng.randint(1, 3000))
    return transformer(*sizes, rng.randint(1, 3), rng.randint(2, 4), tp)


def as_set(units):
    return set(ranges.members(units))


def laid_out(planner, workers, held):
    return planner.layout({w: planner.geometry.grid.seats[w] for w in workers}, held)


def everyone(geometry):
    return {w: geometry.built_by(w) for w in range(len(geometry.grid.seats))}


def shares_of(geometry, layout):
    return {worker: holding.weights for worker, holding in layout.holdings(geometry).items()}


@pytest.mark.parametrize("seed", range(20))
def test_ranges_behave_as_sets(seed):
    rng = random.Random(seed)
    for _ in range(50):
        a, b = (ranges.merge((x, x + 1) for x in range(30) if rng.random() < 0.5) for _ in "ab")
        for operation, expected in (
            (ranges.union, as_set(a) | as_set(b)),
            (ranges.intersect, as_set(a) & as_set(b)),
            (ranges.subtract, as_set(a) - as_set(b)),
        ):
            assert operation(a, b) == ranges.merge((x, x + 1) for x in expected)
        n, stored = rng.randint(0, 20), list(ranges.members(a))
        assert [list(ranges.members(part)) for part in ranges.split(a, n)] == [
            stored[:n],
            stored[n:],
        ]
        runs = ranges.locate(a, ranges.intersect(a, b))
        assert [x for at, n in runs for x in stored[at : at + n]] == sorted(as_set(a) & as_set(b))


def check_layout(geometry, layout):
    for members in layout.groups:
        shares = [members.share(geometry, worker) for worker in members.workers]
        for index, space in enumerate(geometry.spaces):
            held = [as_set(share[index]) for share in shares]
            if members.stage not in geometry.spans[index]:
                assert not any(held)
            elif geometry.is_dealt(index):
                assert sorted(itertools.chain(*held)) == list(range(space.units))
                assert max(map(len, held)) - min(map(len, held)) <= 1
            elif space.follows is not None:
                group = geometry.spaces[space.follows].size // space.size
                assert held == [{h // group for h in as_set(s[space.follows])} for s in shares]


def check_routes(geometry, layout, span=(0,)):
    """Every holder's gradient reaches one place where the unit is summed."""
    shares, columns = shares_of(geometry, layout), layout.columns(span, geometry.tp)
    holders = sorted(itertools.chain(*columns))
    for worker in random.Random(0).sample(holders, min(len(holders), 4)):
        mine = exchanges(geometry, layout, worker, span)
        for exchange in mine:
            other = random.Random(worker).choice(exchange.members)
            assert exchange in exchanges(geometry, layout, other, span), "members disagree"
        sent = [route for e in mine for route in e.routes if route.source == worker]
        owned = geometry.owned[layout.seats[worker].column]
        assert all(geometry.spans[route.space] == span for route in sent)
        for space, units in enumerate(shares[worker]):
            if geometry.spans[space] != span:
                continue
            parts = [owned[space], *(route.units for route in sent if route.space == space)]
            assert sorted(x for part in parts for x in ranges.members(part)) == sorted(
                as_set(units)
            )
        for route in sent:
            assert route.space in routed_spaces(geometry, layout, span)
            assert as_set(route.units) <= as_set(shares[route.target][route.space])
            for column, _ in geometry.by_owner(route.space, route.units):
                assert route.target in columns[column] or not columns[column]


@pytest.mark.parametrize("seed", range(120))
def test_a_history_of_losses_and_returns(seed):
    rng = random.Random(seed)
    geometry = generated(rng)
    planner = Planner(geometry, global_batch=rng.randint(geometry.grid.replicas, 99))
    held = everyone(geometry)
    live, total = set(held), len(held)
    for _ in range(6):
        worker = rng.choice([rng.randrange(total), min(set(range(total)) - live, default=0)])
        if len(live) == 1 and worker in live:
            continue
        live ^= {worker}
        lost = held.pop(worker, None)
        layout = laid_out(planner, live, held)
        shares = shares_of(geometry, layout)
        try:
            moves = planner.moves(layout, held)
        except StateLostError:
            remaining = [
                set().union(*(as_set(s.weights[i]) for s in held.values()))
                for i in range(len(geometry.spaces))
            ]
            assert any(len(r) < s.units for r, s in zip(remaining, geometry.spaces, strict=True))
            return
        check_layout(geometry, layout)
        check_routes(geometry, layout)
        assert layout.samples == planner.global_batch

        arrived = {}
        for move in moves:
            assert move.target // geometry.tp == worker // geometry.tp
            assert as_set(move.units) <= as_set(held[move.source].weights[move.space])
            arrived.setdefault((move.target, move.space), []).extend(ranges.members(move.units))
        groups = layout.replicas[worker // geometry.tp].groups
        for w in (w for group in groups for w in group.workers):
            for space, units in enumerate(shares[w]):
                had = as_set(held.get(w, geometry.empty).weights[space])
                assert sorted(arrived.get((w, space), [])) == sorted(as_set(units) - had)
                assert as_set(geometry.built_by(w).weights[space]) <= as_set(units)
        if lost is not None and groups:
            for space in filter(
                geometry.is_dealt, range(len(geometry.spaces))
            ):  # the least possible
                moved = [x for (_, s), units in arrived.items() if s == space for x in units]
                assert sorted(moved) == sorted(as_set(lost.weights[space]))
        held = layout.holdings(geometry)
    assert laid_out(planner, range(total), held).holdings(geometry) == everyone(geometry)


@pytest.mark.parametrize("tp", range(1, 73))
def test_every_degree_of_a_70b_model_has_even_memory(tp):
    geometry = transformer(64, 8, 28_672, 128_256, 80, 1, tp, hidden=8192)
    per_item = [geometry.is_dealt(i) * space.item_params for i, space in enumerate(geometry.spaces)]
    for workers in (range(tp), range(tp - 1 or 1)):
        layout = laid_out(Planner(geometry, 8), workers, everyone(geometry))
        loads = [geometry.measure(s, per_item) for s in shares_of(geometry, layout).values()]
        assert max(loads) <= 1.02 * sum(loads) / len(loads)


def test_blocks_suit_tensor_cores_where_sizes_allow():
    assert [block_size(n, 8) for n in (14_336, 11_008, 50_257, 128_256)] == [64] * 4
    assert block_size(172, 8) < 8


def test_sources_are_spread_over_the_replicas():
    geometry = transformer(64, 8, 2048, 4096, 2, 8, 8)
    held = everyone(geometry)
    del held[11]
    planner = Planner(geometry, 64)
    moves = planner.moves(laid_out(planner, held, held), held)
    assert len({move.source for move in moves if geometry.is_dealt(move.space)}) == 7


@pytest.mark.parametrize("seed", range(60))
def test_dealing_minimises_the_slowest_replica(seed):
    rng = random.Random(seed)
    stages, micro_batch = rng.choice([1, 1, 2, 8]), rng.randint(1, 2)
    healthy = ReplicaTime.of([1.0] * stages, micro_batch)
    slow = (
        ReplicaTime.of([rng.uniform(1, 3) for _ in range(stages)], micro_batch) for _ in range(3)
    )
    paces = [healthy, *[rng.choice([healthy, None, x]) for x in slow][: rng.randint(0, 3)]]
    batch = rng.randint(len(paces), 14)

    def time(counts):
        return max(
            (pace or ReplicaTime(1e9)).time(n) for n, pace in zip(counts, paces, strict=True)
        )

    splits = itertools.product(range(batch + 1), repeat=len(paces))
    kept = deal(batch, paces, "keep")
    assert sum(kept) == batch
    assert time(kept) == pytest.approx(min(time(s) for s in splits if sum(s) == batch))

    usual = deal(batch, [healthy] * len(paces), "keep")
    shrunk, step = deal(batch, paces, "shrink", healthy), healthy.time(max(usual))
    for part, count, pace in zip(usual, shrunk, paces, strict=True):
        assert count == {None: 0, healthy: part}.get(pace, count) <= part
        assert count <= 1 or pace.time(count) <= step + 1e-6
        assert count in (0, part) or pace.time(count + 1) > step


def test_the_examples_of_the_two_policies():
    paces = [ReplicaTime(1.0)] * 127 + [ReplicaTime(8 / 7)]
    assert sorted(deal(1024, paces, "keep")) == [7] + [8] * 126 + [9]
    assert deal(1024, paces, "shrink") == [8] * 127 + [7]


@pytest.mark.parametrize(
    ("policy", "micro_batch", "samples"),
    [("keep", 1, [10, 14]), ("keep", 4, [9, 15]), ("shrink", 1, [8, 12]), ("shrink", 4, [6, 12])],
)
def test_a_replica_that_fills_its_pipeline_slowly_gets_fewer_samples(policy, micro_batch, samples):
    """Each of its 4 stages takes 4/3 as long. With no bubble it would get 10, or 9."""
    heads = (Space("heads", 12, 100, stages=(stage,)) for stage in range(4))
    geometry = Geometry((Space("replicated", 1, 0), *heads), Grid(2, 4, 4))
    held = {w: has for w, has in everyone(geometry).items() if w not in (0, 4, 8, 12)}
    layout = laid_out(Planner(geometry, 24, 1, policy, micro_batch=micro_batch), held, held)
    assert [replica.samples for replica in layout.replicas] == samples


@pytest.mark.parametrize("size", [1, 2, 3, 17, 64, 1000])
def test_each_epoch_is_a_permutation(size):
    stream = sample_order(size, 0, 3 * size, seed=5)
    assert all(sorted(stream[at : at + size]) == list(range(size)) for at in (0, size, 2 * size))
    assert sample_order(size, size + 1, size, seed=5) == stream[size + 1 : 2 * size + 1]
    assert sample_order(size, size - 1, 2, seed=None) == [size - 1, 0]


def test_the_order_of_samples_is_pinned():
    assert sample_order(10**12, 0, 2, seed=0) + sample_order(7, 5, 4, seed=1) == [
        991940702714,
        519635428258,
        3,
        4,
        1,
        0,
    ]


def test_weights_and_optimizer_state_each_come_from_who_has_them():
    geometry = transformer(4, 4, 64, 64, 1, 3, 2)
    held, planner = everyone(geometry), Planner(geometry, 6)
    held[0] = Holding(geometry.home[0], geometry.nothing)
    held[2] = Holding(geometry.nothing, geometry.home[0])
    del held[4]
    moves = planner.moves(laid_out(planner, range(6), held), held)
    sharded = {(x.source, x.target, x.parts) for x in moves if geometry.is_dealt(x.space)}
    weights, optimizer = (WEIGHTS,), (OPTIMIZER,)
    assert sharded == {(0, 2, weights), (0, 4, weights), (2, 0, optimizer), (2, 4, optimizer)}
    held[2] = held[0]
    with pytest.raises(StateLostError, match="last copy"):
        planner.moves(laid_out(planner, range(6), held), held)


def test_a_replica_is_as_weak_as_its_weakest_stage_and_units_stay_in_their_stage():
    geometry = transformer(8, 8, 256, 256, 1, 2, 4, stages=2)
    held, planner = everyone(geometry), Planner(geometry, 14)
    del held[13]
    layout = laid_out(planner, held, held)
    assert layout.degrees == (4, 3) and [r.samples for r in layout.replicas] == [8, 6]
    assert layout.seats[14] == (1, 1, 2) and layout.group_of(14).workers == (12, 14, 15)
    assert layout.columns((1,), 4) == [(4, 12), (5,), (6, 14), (7, 15)]
    assert {(x.source, x.parts) for x in planner.moves(layout, held)} == {(5, PARTS)}
    assert laid_out(planner, range(12), held).degrees == (4, 0), "a stage is missing"


def test_parking():
    geometry = transformer(8, 8, 256, 256, 1, 3, 4)
    held, planner = everyone(geometry), Planner(geometry, 12, min_tp=3)
    assert laid_out(planner, [0, 1, 2, 4, 5, 8, 9, 10, 11], held).degrees == (3, 0, 4)
    assert laid_out(planner, [0, 4, 5, 8], held).degrees == (0, 2, 0), "the last one goes on"


def test_the_memory_check_counts_the_transfer():
    geometry = transformer(12, 12, 768, 768, 1, 2, 4)
    per_item = tuple(space.item_params for space in geometry.spaces)
    held, survivors = everyone(geometry), [0, 1, 2, 3, 4, 5, 6]
    third = shares_of(geometry, laid_out(Planner(geometry, 8), survivors, held))[4]
    need = geometry.measure(third, per_item)

    def degrees(limit, workers=survivors):
        planner = Planner(geometry, 8, memory=Memory(limit, per_item, 1000))
        return laid_out(planner, workers, held).degrees

    assert degrees(need + 1000) == (4, 3)
    assert degrees(need + 999) == (4, 0)
    with pytest.raises(StateLostError, match="fits in memory"):
        degrees(need + 999, [0, 1, 2])
