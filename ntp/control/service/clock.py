"""Time as a watcher should count it."""

import time


class Clock:
    """Stands still while this process does, or a suspended job would wake to find all peers late.

    It must be read at least every `longest_s` to keep time.
    """

    def __init__(self, longest_s: float) -> None:
        self._longest_s = longest_s
        self._now, self._real = 0.0, time.monotonic()

    def now(self) -> float:
        real = time.monotonic()
        self._now += min(real - self._real, self._longest_s)
        self._real = real
        return self._now


class Silence:
    """For how long a value, read again and again, has not changed."""

    def __init__(self, longest_s: float) -> None:
        self._clock = Clock(longest_s)
        self._value: object = None
        self._since = 0.0

    def after(self, value: object) -> float:
        now = self._clock.now()
        if value != self._value:
            self._value, self._since = value, now
        return now - self._since
