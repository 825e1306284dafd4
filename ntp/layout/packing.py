"""Chains stage groups into replicas, with the weakest together.

    before   replica 0   7 8 8     after   7 7 8
             replica 1   8 7 8             8 8 8

A replica runs at its slowest stage's pace. The groups of one stage hold the same weights, so they
can swap replicas with no state moved. Chaining each stage's slowest, then each one's second
slowest and so on, damages the fewest replicas and gives the best paces, whatever the stages' own
costs are. It does not weigh the bubble, by which another chain can fit a sample more into a step.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain, repeat

Weakness = tuple[float, ...]  # orders the groups of a stage, the strongest first


def pack(
    stages: Sequence[Mapping[int, Weakness]], lacking: Sequence[Mapping[int, bool]], most: int
) -> dict[int, list[int]]:
    """For each of at most `most` replicas that can run, the origin of each stage's group.

    `stages` has the usable groups by origin, and `lacking` whether each must first fetch its state.
    A group stays in its own replica wherever another would do no better.
    """
    count = min(most, *map(len, stages))
    usable = Counter(chain.from_iterable(stages))
    kept = []
    for groups, lacks in zip(stages, lacking, strict=True):
        order = sorted([(weakness, lacks[r], -usable[r], r) for r, weakness in groups.items()])
        kept.append({origin: weakness for weakness, _, _, origin in order[:count]})
    present = Counter(chain.from_iterable(kept))
    running = sorted(sorted(present), key=present.__getitem__, reverse=True)[:count]
    own = zip(*[map(groups.get, running, repeat(())) for groups in kept], strict=True)
    weakest_first = map(partial(sorted, reverse=True), own)
    running = [replica for _, replica in sorted(zip(weakest_first, running, strict=True))]
    chains: dict[int, list[int]] = {replica: [] for replica in sorted(running)}
    for groups in kept:
        wanted = dict(zip(running, groups.values(), strict=True))
        loose = defaultdict(list)
        for origin, weakness in groups.items():
            if wanted.get(origin) != weakness:
                loose[weakness].append(origin)
        for replica, weakness in wanted.items():
            stays = groups.get(replica) == weakness
            chains[replica].append(replica if stays else loose[weakness].pop())
    return chains
