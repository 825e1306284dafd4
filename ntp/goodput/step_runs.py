"""A run of steps with nothing between them, as columns. Nearly all of a long log is such runs."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from ntp.goodput.events import Event
from ntp.goodput.reader import number

SPENT = ("data", "checkpoint", "evaluation", "loop", "recovery")
_MOST_TOKENS = 2**63


class StepRun:
    """Raises unless the steps are plain: in order, and with valid figures in every field.

    Others are taken one by one, to the same effect, and so that a corrupt line is named.
    """

    def __init__(self, events: Sequence[Event]) -> None:
        self.events, first = events, events[0]
        self.times = self._numbers("time", None)
        self.seconds = self._numbers(
            "productive_s" if "productive_s" in first else "duration_s", None
        )
        self.tokens, self.samples = self._numbers("tokens", None), self._numbers("samples", 0)
        self.spent = {cause: sum(self._numbers(f"{cause}_s", 0.0)) for cause in SPENT}
        self.indices = range(first["step"], first["step"] + len(events))
        skipped = self.column("skipped")
        self.skipped = [at for at, x in enumerate(skipped) if x is True] if any(skipped) else []
        if not (
            self.column("step") == list(self.indices)
            and self.times == sorted(self.times)
            and isinstance(sum(self.tokens), int)
            and max(self.tokens) < _MOST_TOKENS
            and len(set(map(len, events))) == 1
        ):
            raise ValueError("not plain")

    def column(self, name: str, default: object = None) -> list[Any]:
        if name not in self.events[0]:
            return [default] * len(self.events)
        return list(map(itemgetter(name), self.events))

    def _numbers(self, name: str, default: object) -> list[Any]:
        values = self.column(name, default)
        number(sum(values))
        if min(values) < 0:
            raise ValueError("not plain")
        return values
