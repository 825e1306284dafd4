"""Checks of one setting's value. Rules that relate several are in each group's `validate`."""

import math
from collections.abc import Callable, Collection
from dataclasses import MISSING, field, fields
from typing import Any

from ntp.errors import UsageError

_RULE = "ntp_rule"


def require(holds: bool, key: str, value: object, expected: str) -> None:
    if not holds:
        raise UsageError(f"{key}={value} is not valid: it must be {expected}.")


def require_choice(key: str, value: str, choices: Collection[str]) -> None:
    require(value in choices, key, value, "one of " + ", ".join(choices))


def require_positive(key: str, value: float) -> None:
    require(0 < value < math.inf, key, value, "above 0")


def checked(default: Any, holds: Callable[[Any], bool], expected: str) -> Any:
    """A dataclass field with a rule, which `check_fields` applies to any value but None."""
    return field(default=default, metadata={_RULE: (holds, expected)})


def positive(default: float | None) -> Any:
    return checked(default, lambda value: 0 < value < math.inf, "above 0")


def at_least(least: int, default: float | None) -> Any:
    return checked(default, lambda value: least <= value < math.inf, f"{least} or more")


def one_of(*choices: str, default: Any = MISSING) -> Any:
    return checked(default, choices.__contains__, "one of " + ", ".join(choices))


def check_fields(group: Any, key: str) -> None:
    for setting in fields(group):
        if _RULE in setting.metadata and (value := getattr(group, setting.name)) is not None:
            holds, expected = setting.metadata[_RULE]
            require(holds(value), f"{key}.{setting.name}", value, expected)
