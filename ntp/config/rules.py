"""Checks of one setting's value."""

import math
from collections.abc import Collection

from ntp.errors import UsageError


def require(holds: bool, key: str, value: object, expected: str) -> None:
    if not holds:
        raise UsageError(f"{key}={value} is not valid: it must be {expected}.")


def require_choice(key: str, value: str, choices: Collection[str]) -> None:
    require(value in choices, key, value, "one of " + ", ".join(choices))


def require_positive(key: str, value: float) -> None:
    require(0 < value < math.inf, key, value, "above 0")
