"""A simulated device's power: it takes requests and reads them back, and changes no hardware."""

import numpy as np

from ntp.config.settings import Config

_USUAL_W = 500.0
# The curve that the NTP paper assumes (arXiv:2504.06095): about 12% more speed for 20% more power.
_EXPONENT = 0.63


class SimulatedPower:
    def __init__(self, config: Config) -> None:
        self._curve = config.pace.curve
        self.usual_w = config.power.cap_w or (self._curve[-1][0] if self._curve else _USUAL_W)

    def limit_w(self, ratio: float) -> float:
        limit_w = self.usual_w * ratio
        return min(limit_w, self._curve[-1][0]) if self._curve else limit_w

    def speed(self, limit_w: float) -> float:
        """Against its speed at the usual limit."""
        if not self._curve:
            return (limit_w / self.usual_w) ** _EXPONENT
        watts, speeds = np.transpose(self._curve)
        now, usual = np.interp([limit_w, self.usual_w], watts, speeds)
        return float(now / usual)
