"""The settings for watching and boosting devices. docs/settings.md explains each."""

import itertools
import math
import re
import shlex
from dataclasses import dataclass, field
from typing import Any

from ntp.config.rules import at_least, checked, one_of, positive, require, require_choice
from ntp.config.verdicts import DEFAULTS, VERDICTS
from ntp.errors import UsageError


@dataclass
class HealthConfig:
    monitor: bool | None = None
    poll_s: float = positive(2.0)
    call_timeout_s: float = positive(10.0)
    verdicts: dict[str, str] = field(default_factory=dict)

    def validate(self) -> None:
        for reading, verdict in self.verdicts.items():
            if not (reading in DEFAULTS or re.fullmatch(r"xid_[1-9][0-9]{0,3}", reading)):
                known = ", ".join(name for name in DEFAULTS if not name[-1].isdigit())
                raise UsageError(
                    f"health.verdicts has no reading {reading}. Name an Xid, as in xid_79, or one "
                    f"of: {known}."
                )
            require_choice(f"health.verdicts.{reading}", verdict, VERDICTS)


@dataclass
class StragglersConfig:
    steps: int = checked(10, lambda steps: steps == 0 or steps >= 3, "0, or from 3")
    ratio: float = checked(1.25, lambda ratio: 1 < ratio < math.inf, "above 1")


@dataclass
class PowerConfig:
    driver: str = one_of("auto", "none", "log", "simulated", "nvml", "command", default="auto")
    command: str | None = checked(None, lambda command: bool(_words(command)), "a command line")
    cap_w: float | None = positive(None)
    max_ratio: float = at_least(1, 1.3)
    budget_ratio: float = at_least(1, 1.0)
    margin_c: float = at_least(0, 5.0)
    locked_mhz: int | None = positive(None)
    state_dir: str | None = None

    @property
    def is_real(self) -> bool:
        return self.driver in ("nvml", "command")

    def validate(self) -> None:
        if (self.driver == "command") != (self.command is not None):
            raise UsageError("power.driver=command and power.command go together: give both.")


@dataclass
class PaceConfig:
    sample_s: float | None = positive(None)
    curve: list[Any] = field(default_factory=list)  # as lists of floats, 150 would be refused

    def validate(self) -> None:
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
