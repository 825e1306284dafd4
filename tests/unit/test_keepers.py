"""Who keeps which block's optimizer state."""

import random
from collections import Counter

import pytest

from ntp.errors import NoLayoutError
from ntp.layout.grid import Grid
from ntp.layout.links import Links
from ntp.layout.memory import Memory
from ntp.layout.planner import Planner
from ntp.layout.units import OPTIMIZER, Geometry, Space


def geometry_of(replicas, tp=2, layers=20):
    """With Llama 70B's proportions."""
    spaces = [Space("replicated", 1, 1)]
    for _ in range(layers):
        spaces += [Space("heads", 8, 17), Space("kv", 2, 8, follows=len(spaces))]
        spaces.append(Space("channels", 28, 25))
    return Geometry([*spaces, Space("rows", 50, 21)], Grid(replicas, tp))


def laid_out(planner, held, out=()):
    seats = {w: seat for w, seat in enumerate(planner.geometry.grid.seats) if w not in out}
    held = {worker: holding for worker, holding in held.items() if worker not in out}
    layout = planner.layout(seats, held)
    return layout, planner.moves(layout, held) if held else ()


def loads(geometry, layout):
    return [sum(geometry.stages[0].blocks[block] for block in g.keeps) for g in layout.groups]


@pytest.mark.parametrize("seed", range(20))
def test_two_even_copies_on_two_hosts_through_losses_and_returns(seed):
    draw = random.Random(seed)
    replicas, per_host = draw.choice([(4, 1), (6, 2), (8, 2), (8, 4)])
    geometry = geometry_of(replicas)
    hosts = {worker: worker // (2 * per_host) for worker in range(2 * replicas)}
    planner = Planner(geometry, 64, links=Links(hosts), state_copies=2)
    layout, _ = laid_out(planner, {})
    for out in (draw.sample(range(2), 1), (0, 1), ()):
        layout, _ = laid_out(planner, layout.holdings(geometry), out)
        keepers = layout.keepers(0)
        assert keepers.keys() == geometry.stages[0].blocks.keys()
        for places in keepers.values():
            assert len(places) == len({hosts[layout.groups[x].workers[0]] for x in places}) == 2
        assert laid_out(planner, layout.holdings(geometry), out) == (layout, ())
    assert max(loads(geometry, layout)) <= 1.15 * sum(loads(geometry, layout)) / replicas


def test_a_loss_moves_only_the_lost_state():
    geometry = geometry_of(4)
    planner = Planner(geometry, 64, state_copies=2)
    before = laid_out(planner, {})[0].holdings(geometry)
    for out, most in (((2,), 1), ((2, 3), 1.5)):  # without a replica, the rest are evened out
        moved = Counter()
        for move in laid_out(planner, before, out)[1]:
            if OPTIMIZER in move.parts and geometry.is_dealt(move.space):
                moved[move.space] += geometry.item_count(move.space, move.units)
        lost = Counter()
        for worker in out:
            counts = enumerate(geometry.item_counts(before[worker].optimizer))
            lost.update({space: n for space, n in counts if n and geometry.is_dealt(space)})
        assert lost <= moved and moved.total() <= most * lost.total()


def test_a_damaged_group_with_no_room_keeps_less_and_still_trains():
    geometry = geometry_of(4)
    whole, state = ([size * params for params in geometry.item_params] for size in (18, 12))
    model = geometry.measure(geometry.home[0], geometry.item_params)

    def planner(per_parameter):
        memory = Memory(int(per_parameter * model), tuple(whole), 0, state_bytes=tuple(state))
        return Planner(geometry, 64, memory=memory, state_copies=2)

    assert all(group.keeps for group in laid_out(planner(13), {})[0].groups)
    layout, _ = laid_out(planner(15), {}, out=(0,))
    assert layout.degrees == (1, 2, 2, 2) and layout.groups[0].keeps == ()
    with pytest.raises(NoLayoutError, match="No replica fits"):
        laid_out(planner(11), {})
