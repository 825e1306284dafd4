"""The settings for watching and boosting devices. docs/settings.md explains each."""

import itertools
import math
import shlex
from dataclasses import dataclass, field
from typing import Any

from ntp.config.rules import require, require_choice, require_positive
from ntp.config.verdicts import DEFAULTS, VERDICTS, is_reading
from ntp.errors import UsageError


@dataclass
class HealthConfig:
    monitor: bool | None = None
    poll_s: float = 2.0
    call_timeout_s: float = 10.0
    verdicts: dict[str, str] = field(default_factory=dict)

    def validate(self) -> None:
        require_positive("health.poll_s", self.poll_s)
        require_positive("health.call_timeout_s", self.call_timeout_s)
        for reading, verdict in self.verdicts.items():
            if not is_reading(reading):
                known = ", ".join(name for name in DEFAULTS if not name[-1].isdigit())
                raise UsageError(
                    f"health.verdicts has no reading {reading}. Name an Xid, as in xid_79, or one "
                    f"of: {known}."
                )
            require_choice(f"health.verdicts.{reading}", verdict, VERDICTS)


@dataclass
class StragglersConfig:
    steps: int = 10
    ratio: float = 1.25

    def validate(self) -> None:
        require(self.steps == 0 or self.steps >= 3, "stragglers.steps", self.steps, "0, or from 3")
        require(1 < self.ratio < math.inf, "stragglers.ratio", self.ratio, "above 1")


@dataclass
class PowerConfig:
    driver: str = "auto"
    command: str | None = None
    cap_w: float | None = None
    max_ratio: float = 1.3
    budget_ratio: float = 1.0
    margin_c: float = 5.0
    locked_mhz: int | None = None
    state_dir: str | None = None

    @property
    def is_real(self) -> bool:
        return self.driver in ("nvml", "command")

    def validate(self) -> None:
        drivers = ("auto", "none", "log", "simulated", "nvml", "command")
        require_choice("power.driver", self.driver, drivers)
        if (self.driver == "command") != (self.command is not None):
            raise UsageError("power.driver=command and power.command go together: give both.")
        if self.command is not None:
            require(bool(_words(self.command)), "power.command", self.command, "a command line")
        for name in ("max_ratio", "budget_ratio"):
            ratio = getattr(self, name)
            require(1 <= ratio < math.inf, f"power.{name}", ratio, "1 or more")
        for name in ("cap_w", "locked_mhz"):
            if getattr(self, name) is not None:
                require_positive(f"power.{name}", getattr(self, name))
        require(0 <= self.margin_c < math.inf, "power.margin_c", self.margin_c, "0 or more")


@dataclass
class PaceConfig:
    sample_s: float | None = None
    curve: list[Any] = field(default_factory=list)  # as lists of floats, 150 would be refused

    def validate(self) -> None:
        if self.sample_s is not None:
            require_positive("pace.sample_s", self.sample_s)
        pairs = all(map(_is_point, self.curve))
        rising = pairs and all(a[0] < b[0] for a, b in itertools.pairwise(self.curve))
        expected = "pairs of watts and speed, by rising watts, as in [[150, 0.76], [250, 1]]"
        require(rising and len(self.curve) != 1, "pace.curve", self.curve, expected)


def _is_point(point: object) -> bool:
    if not (isinstance(point, list | tuple) and len(point) == 2):
        return False
    return all(isinstance(x, int | float) and 0 < x < math.inf for x in point)


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:
        return []
