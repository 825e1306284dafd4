"""Which samples a step takes, and how many go to each replica."""

import hashlib
import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple


class ReplicaTime(NamedTuple):
    """How long a replica takes for its samples."""

    sample: float  # for each, in its slowest stage
    bubble: float = 0.0  # once in a step

    @staticmethod
    def of(stages: Sequence[float], micro_batch: int = 1) -> "ReplicaTime":
        """Under 1F1B, from each stage's time for a sample.

        The slowest stage works through all the samples. It idles while the others fill the pipeline
        and drain it, which takes each of them one micro-batch.
        """
        slowest = max(stages)
        return ReplicaTime(slowest, (sum(stages) - slowest) * micro_batch)

    def time(self, samples: int) -> float:
        return samples * self.sample + self.bubble if samples else 0.0

    def samples_by(self, time: float) -> int:
        return max(0, int((time - self.bubble) / self.sample + 1e-9))


ONE_STAGE = ReplicaTime(1.0)


def deal(
    global_batch: int,
    paces: Sequence[ReplicaTime | None],
    policy: str,
    healthy: ReplicaTime = ONE_STAGE,
) -> list[int]:
    """Samples for each replica, given its pace, or None if it is parked.

    `keep` deals the whole batch so that the slowest replica ends soonest. `shrink` gives no replica
    more than its healthy part, nor more than it can finish in a healthy step's time.
    """
    kinds = Counter(filter(None, paces))
    if policy == "shrink":
        part, extra = divmod(global_batch, len(paces))
        most = {pace: pace.samples_by(healthy.time(part + bool(extra))) for pace in kinds}
        return [
            0 if pace is None else max(1, min(part + (replica < extra), most[pace]))
            for replica, pace in enumerate(paces)
        ]
    least = least_samples(global_batch, kinds)
    counts = [0 if pace is None else least[pace] for pace in paces]
    ends = {pace: pace.time(count + 1) for pace, count in least.items()}
    queue = [(ends[pace], replica, pace) for replica, pace in enumerate(paces) if pace is not None]
    heapq.heapify(queue)
    for _ in range(global_batch - sum(counts)):
        _, replica, pace = queue[0]
        counts[replica] += 1
        heapq.heapreplace(queue, (pace.time(counts[replica] + 1), replica, pace))
    return counts


def deal_alike(batch: int, usual: Sequence[int], usual_batch: int, policy: str) -> list[int]:
    """Samples for each replica, where `deal` gave them `usual` of another global batch."""
    if batch == usual_batch:
        return list(usual)
    if policy == "keep" or batch < len(usual):
        return deal(batch, [ReplicaTime(1 / count) if count else None for count in usual], policy)
    parts, usual_parts = (deal(n, [ONE_STAGE] * len(usual), "keep") for n in (batch, usual_batch))
    sizes = zip(parts, usual, usual_parts, strict=True)
    return [max(1, part * count // healthy) if count else 0 for part, count, healthy in sizes]


def least_samples(global_batch: int, kinds: Mapping[ReplicaTime, int]) -> dict[ReplicaTime, int]:
    """What so many replicas of each pace get if all are to end at once, rounded down."""
    work, speed, end = float(global_batch), 0.0, math.inf
    for pace in sorted(kinds, key=attrgetter("bubble")):
        if pace.bubble < end:  # or the others end before it has filled its pipeline
            work += kinds[pace] * pace.bubble / pace.sample
            speed += kinds[pace] / pace.sample
            end = work / speed
    return {pace: max(0, int((end - pace.bubble) / pace.sample)) for pace in kinds}


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that depends on all the parts, alike in every process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def sample_order(size: int, start: int, count: int, *, seed: int | None) -> list[int]:
    """The dataset indices at positions `start` to `start + count` of a job's stream of samples.

    The stream passes over a dataset of `size` samples again and again: in order if `seed` is None,
    and otherwise in a new permutation each epoch. Step `i` of a job that keeps its global batch
    starts at position `i * global_batch`.
    """
    places = (divmod(position, size) for position in range(start, start + count))
    return [i if seed is None else _permute(i, size, seed, epoch) for epoch, i in places]


def _permute(index: int, size: int, seed: int, epoch: int) -> int:
    """A Feistel network, walked until it lands inside: a permutation that needs no table."""
    bits = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(4):
            left, right = right, left ^ (derive_seed(seed, epoch, turn, right) & mask)
        index = left << bits | right
        if index < size:
            return index
