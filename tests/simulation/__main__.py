"""`make simulate`: `python -m tests.simulation [COUNT [FIRST_SEED]]`, on all cores."""

import multiprocessing
import sys
from collections import Counter

from tests.simulation import simulate


def attempt(seed):
    try:
        return simulate(seed) + (simulate(seed, few_copies=True) if seed % 4 == 0 else Counter())
    except Exception as error:
        return Counter({f"FAILED seed {seed}: {error!r:.200}": 1, "failures": 1})


if __name__ == "__main__":
    count, first = [*map(int, sys.argv[1:]), *(100_000, 0)[len(sys.argv) - 1 :]]
    seen = Counter()
    with multiprocessing.Pool() as pool:
        for reached in pool.imap_unordered(attempt, range(first, first + count), 50):
            seen.update(name for name, times in reached.items() if times)
    for name, runs in sorted(seen.items()):
        print(f"{runs:7} {name}")
    sys.exit(seen["failures"] > 0)
