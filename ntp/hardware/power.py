"""Power boosts. The only device that takes them is simulated: it changes no hardware."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Grant:
    """What a device read back after a request."""

    limit_w: float
    speed: float  # against its speed at the usual limit


class SimulatedPower:
    """A capped GPU that may draw `max_ratio` times its cap.

    Speed follows the curve assumed by the NTP paper (arXiv:2504.06095): about 12% for 20% more
    power. Measured curves are flatter near a card's maximum.
    """

    USUAL_W = 500.0
    EXPONENT = 0.63

    def __init__(self, max_ratio: float) -> None:
        self._max_ratio = max_ratio
        self.limits_w: dict[int, float] = {}  # of the boosted workers

    def request(self, worker: int, speed: float) -> Grant:
        """Set the lowest limit that gives `speed`, as far as allowed. Speed 1 withdraws a boost."""
        ratio = min(speed ** (1 / self.EXPONENT), self._max_ratio)
        if ratio > 1:
            self.limits_w[worker] = self.USUAL_W * ratio
        else:
            self.limits_w.pop(worker, None)
        limit_w = self.limits_w.get(worker, self.USUAL_W)
        return Grant(limit_w, (limit_w / self.USUAL_W) ** self.EXPONENT)
