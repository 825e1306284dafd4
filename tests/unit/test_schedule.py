"""The cut into stages and the order of their passes, as pure values."""

import graphlib
import itertools
import random

import pytest

from ntp.errors import UsageError
from ntp.layout.cut import cut_layers, stage_work
from ntp.layout.grid import Grid
from ntp.layout.schedule import Schedule, bubble, bubble_warning, held_passes


def operations(schedule, program):
    """One stage's, for a script that makes `program[i]` forward passes before its loss `i`."""
    first, last = schedule.stage == 0, schedule.stage == schedule.stages - 1
    passes = taken = done = weights = 0
    for queued, calls in enumerate(program):
        for number in range(passes, passes := passes + calls):
            yield from [("forward", schedule.stage - 1, number)] * (not first)
            yield "F", number
            while not last and taken < schedule.gradients_taken(queued):
                yield "back", schedule.stage, taken
                taken += 1
            yield from [("forward", schedule.stage, number)] * (not last)
        due = schedule.backward_passes(queued + 1)
        for index in range(done, due if queued + 1 < len(program) else len(program)):
            if not last and taken == index:
                yield "back", schedule.stage, index
                taken += 1
            yield "B", index
            yield from [("W", index)] * (not schedule.split)
            yield from [("back", schedule.stage - 1, index)] * (not first)
            done += 1
            while schedule.split and weights < schedule.weight_passes(done):
                yield "W", weights
                weights += 1
    yield from (("W", index) for index in range(weights, done) if schedule.split)


def ends(stages, program, count, split):
    """When each operation ends, if F, B and W each take 1. Raises if they wait in a circle."""
    before = {}
    for stage in range(stages):
        own = operations(Schedule(stage, stages, count, split), program)
        named = [x if len(x) == 3 else (*x, stage, "work") for x in own]
        for earlier, later in itertools.pairwise([None, *named]):
            before.setdefault(later, []).append((stage, earlier))
    assert all(len(before[x]) == 2 for x in before if len(x) == 3), "nobody takes a hand-over"
    graph = {x: [earlier for _, earlier in waits if earlier] for x, waits in before.items()}
    clocks, found = [0] * stages, {}
    for x in graphlib.TopologicalSorter(graph).static_order():
        if len(x) == 4:
            clocks[x[2]] += 1
            found[x] = clocks[x[2]]
        else:  # the sender goes on
            sender, receiver = (x[1], x[1] + 1) if x[0] == "forward" else (x[1] + 1, x[1])
            clocks[receiver] = max(clocks[receiver], clocks[sender])
    return found


def test_no_script_deadlocks_if_each_hand_over_waits_for_both_sides():
    for seed in range(300):
        draw = random.Random(seed)
        stages, count = draw.randint(1, 8), draw.randint(0, 12)
        program = [draw.choice([1, 1, 1, 0, 2, 3]) for _ in range(count - draw.choice([0, 0, 2]))]
        found = ends(stages, program, count, split=draw.random() < 0.5)
        assert len(found) == stages * (sum(program) + 2 * len(program)), seed


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(("stages", "count"), [(2, 2), (2, 7), (4, 16), (8, 8), (8, 33)])
def test_the_idle_time_is_the_bubble(stages, count, split):
    span = max(ends(stages, [1] * count, count, split).values())
    assert span / (3 * count) - 1 == pytest.approx(bubble(stages, count, split))


def test_a_stage_holds_at_most_as_many_micro_batches_as_there_are_stages():
    for stage, count in itertools.product(range(4), (1, 3, 16)):
        kinds = [x[0] for x in operations(Schedule(stage, 4, count), [1] * count)]
        held = itertools.accumulate((kind == "F") - (kind == "B") for kind in kinds)
        assert max(held) == held_passes(stage, 4, count) <= 4


def test_the_cut_is_the_best_there_is():
    for seed in range(200):
        draw = random.Random(seed)
        costs = [draw.choice([10, 10, 25]) for _ in range(draw.randint(1, 9))]
        outer, stages = (draw.randint(0, 5), draw.randint(0, 40)), draw.randint(1, len(costs))
        cuts = itertools.combinations(range(1, len(costs)), stages - 1)
        best = min(
            max(
                sum(costs[a:b]) + outer[0] * (a == 0) + outer[1] * (b == len(costs))
                for a, b in itertools.pairwise((0, *cut, len(costs)))
            )
            for cut in cuts
        )
        counts = cut_layers(costs, *outer, stages)
        assert min(counts) > 0 and max(stage_work(costs, *outer, counts)) == best, seed


def test_llama_70b_gives_its_last_stage_fewer_layers_only_if_that_helps():
    assert cut_layers([856] * 80, 66, 1051, 4) == [20, 20, 21, 19]
    assert cut_layers([856] * 80, 66, 400, 4) == [20, 20, 20, 20]


def test_bad_cuts():
    assert cut_layers([1] * 5, 0, 0, 2, [4, 1]) == [4, 1]
    with pytest.raises(UsageError, match="only 2 layers"):
        cut_layers([1, 1], 0, 0, 3)
    with pytest.raises(UsageError, match="adds up to 4, but the model has 5"):
        cut_layers([1] * 5, 0, 0, 2, [3, 1])


def test_too_few_micro_batches_get_a_warning():
    assert "2 micro-batches a replica, the pipeline's bubble is 60%" in bubble_warning(
        Grid(2, 8, 4), 8, 2
    )
    assert not bubble_warning(Grid(2, 8, 4), 32, 1) and not bubble_warning(Grid(2, 8), 2, 1)
