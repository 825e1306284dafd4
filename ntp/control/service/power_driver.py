"""Where the controller's boost requests go, by `power.driver`."""

from typing import Any

from ntp.config.settings import Config
from ntp.control.protocol.actions import Boost
from ntp.control.protocol.messages import Power
from ntp.control.service.channel import Channel
from ntp.hardware.power import SimulatedPower


class PowerDriver:
    def __init__(self, config: Config, channel: Channel, device: str) -> None:
        driver = config.power.driver
        if driver == "auto":
            driver = "log" if device == "cuda" else "simulated"
        self._driver, self._channel = driver, channel
        self._simulated = SimulatedPower(config)
        self._boosts: dict[int, tuple[float, float]] = {}
        channel.facts.set_boosts({})  # an earlier controller's, which this one asks for anew

    def request(self, boost: Boost) -> tuple[dict[str, Any] | None, Power | None]:
        """Returns the `boost` event's fields, and what a simulated device reads back at once."""
        if self._driver == "none":
            return None, None
        for worker in boost.workers:
            self._boosts[worker] = boost.ratio, boost.speed
        self._boosts = {worker: asked for worker, asked in self._boosts.items() if asked[0] > 1}
        if self._driver != "log":
            self._channel.facts.set_boosts(self._boosts)
        fields = {
            "workers": boost.workers,
            "reason": boost.reason,
            "requested_speed": boost.speed,
            "requested_ratio": boost.ratio,
            "driver": self._driver,
            "simulated": self._driver == "simulated",
        }
        if self._driver != "simulated":
            return fields, None
        usual_w, limit_w = self._simulated.usual_w, self._simulated.limit_w(boost.ratio)
        fields |= {"limit_w": limit_w, "speed": self._simulated.speed(limit_w)}
        return fields, Power(tuple((w, usual_w, limit_w) for w in boost.workers), simulated=True)
