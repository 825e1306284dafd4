"""How long a replica takes for its samples."""

import math
from collections.abc import Sequence

from ntp.layout.schedule import bubble


def replica_time(costs: Sequence[float], samples: int, micro_batch: int = 1) -> float:
    """Under 1F1B, from each stage's time for a sample.

    The slowest stage works through all the samples. It idles for the bubble, which is the time that
    the other stages take to fill the pipeline and to drain it.
    """
    if not samples:
        return 0.0
    slowest, stages = max(costs), len(costs)
    others = (sum(costs) - slowest) / max(1, stages - 1)
    return samples * (slowest + others * bubble(stages, math.ceil(samples / micro_batch)))
