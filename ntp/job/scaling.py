"""What the summed gradients are multiplied by before the update."""

import math


def gradient_scale(squared_norm: float, weight: float, clip: float | None) -> float:
    """The mean's factor, and the clipping's. It is 0 for a step that is skipped."""
    norm = math.sqrt(squared_norm) / weight if weight else math.nan
    if not math.isfinite(norm):
        return 0.0
    return (1.0 if clip is None else min(1.0, clip / (norm + 1e-6))) / weight
