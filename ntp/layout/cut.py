"""Where the layers are cut into pipeline stages."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

from ntp.errors import UsageError

LOOKUP_COST = 1 / 16  # of an embedding's parameter against a multiplied one: its dense gradient


def cut_layers(
    costs: Sequence[float], before: float, after: float, stages: int, given: Sequence[int] = ()
) -> list[int]:
    """How many layers each stage takes: `given`, or so that the slowest stage is fastest.

    The first stage also has the cost `before` the layers, and the last that `after` them. Of equal
    cuts the most even wins, and then the one with fewer layers early, where more passes are held.
    """
    if stages > len(costs):
        raise UsageError(
            f"layout.stages={stages}, but this model has only {len(costs)} "
            f"layer{'s' * (len(costs) != 1)}, and each stage needs one. Lower layout.stages."
        )
    if given and sum(given) != len(costs):
        raise UsageError(
            f"layout.stage_layers={list(given)} adds up to {sum(given)}, but the model has "
            f"{len(costs)} layers. Correct it, or leave it out for a cut that is balanced by cost."
        )
    if given:
        return list(given)
    sums = _running_sums(costs, before, after)
    limit = _best(sums, stages, max)[0]
    _, ends = _best(sums, stages, lambda so_far, cost: so_far + cost**2, limit)
    return [stop - start for start, stop in pairwise((0, *ends))]


def stage_work(
    costs: Sequence[float], before: float, after: float, counts: Sequence[int]
) -> tuple[float, ...]:
    sums = _running_sums(costs, before, after)
    return tuple(sums[b] - sums[a] for a, b in pairwise(accumulate(counts, initial=0)))


def _running_sums(costs: Sequence[float], before: float, after: float) -> list[int]:
    """In whole numbers, so that equal cuts compare equal."""
    sums = [0, *accumulate(map(round, costs), initial=round(before))]
    return [0, *sums[2:-1], sums[-1] + round(after)]


def _best(
    sums: list[int], stages: int, add: Callable[[int, int], int], limit: float = math.inf
) -> tuple[int, tuple[int, ...]]:
    """The least score of any cut with no stage over `limit`, and where its stages end."""
    best: dict[int, tuple[int, tuple[int, ...]]] = {0: (0, ())}
    for _ in range(stages):
        options = {
            stop: [
                (add(score, sums[stop] - sums[start]), (*ends, stop))
                for start, (score, ends) in best.items()
                if start < stop and sums[stop] - sums[start] <= limit
            ]
            for stop in range(1, len(sums))
        }
        best = {stop: min(found) for stop, found in options.items() if found}
    return best[len(sums) - 1]
