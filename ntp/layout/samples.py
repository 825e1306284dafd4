"""Which samples a step takes, and how many go to each replica."""

import hashlib
import heapq
from collections.abc import Sequence


def deal(global_batch: int, costs: Sequence[float | None], policy: str) -> list[int]:
    """Samples for each replica, given its time per sample (1 if healthy, None if parked).

    `keep` deals the whole batch so that the slowest replica ends soonest. `shrink` gives no replica
    more than its healthy part, nor more than it can finish in a healthy step's time.
    """
    if policy == "shrink":
        usual = deal(global_batch, [1.0] * len(costs), "keep")
        return [
            0 if cost is None else max(1, min(part, int(usual[0] / cost + 1e-9)))
            for part, cost in zip(usual, costs, strict=True)
        ]
    speed = sum(1 / cost for cost in costs if cost is not None)
    counts = [0 if cost is None else int(global_batch / speed / cost) for cost in costs]
    queue = [((counts[r] + 1) * cost, r) for r, cost in enumerate(costs) if cost is not None]
    heapq.heapify(queue)
    for _ in range(global_batch - sum(counts)):
        finish, replica = heapq.heappop(queue)
        counts[replica] += 1
        heapq.heappush(queue, (finish + finish / counts[replica], replica))
    return counts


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
