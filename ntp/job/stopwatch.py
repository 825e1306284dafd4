"""What a worker's time goes to, from one vote to the next.

A worker that is held up makes the others wait, inside their step. So each vote also finds how the
worker that was held up longest spent that time. A vote only adds, so it takes a mean whose weights
are a high power of each worker's total: exact if one stands out or all are alike.
"""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

HOLD_UPS = DATA, CHECKPOINT, LOOP, RECOVERY = "data", "checkpoint", "loop", "recovery"
# What all workers do together, and in which they wait for each other.
STEP, EVALUATION, SAVING = "productive", "evaluation", "saving"
_POWER = 32


class Stopwatch:
    """Charges this worker's time to one cause after another."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        """`clock` times the hold-ups, and may stand still while this worker waits for a core."""
        self._clock, self.cause = clock, LOOP
        self.reset()

    def reset(self) -> None:
        self._began, self._since = time.monotonic(), self._clock()
        self._own: dict[str, float] = defaultdict(float)
        self._longest: list[float] | None = None

    def switch(self, cause: str) -> None:
        now = self._clock()
        self._own[self.cause] += max(0.0, now - self._since)
        self.cause, self._since = cause, now

    @contextlib.contextmanager
    def on(self, cause: str) -> Iterator[None]:
        before = self.cause
        self.switch(cause)
        try:
            yield
        finally:
            self.switch(before)

    def ballot(self) -> list[float]:
        own = self._hold_ups()
        weight = min(1e6, max(1e-6, sum(own))) ** _POWER
        return [weight, *(weight * seconds for seconds in own)]

    def hear(self, sums: Sequence[float]) -> None:
        """Take the sums of all workers' ballots."""
        if sums[0] > 0 and all(0 <= value < math.inf for value in sums):
            self._longest = [value / sums[0] for value in sums[1:]]

    def lap(self, shared: str) -> dict[str, float]:
        """The fields of a log's line. `shared` is the cause of the time when nobody was held up."""
        spent = dict(zip(HOLD_UPS, self._longest or self._hold_ups(), strict=True))
        together_s = max(0.0, time.monotonic() - self._began - sum(spent.values()))
        spent[shared] = spent.get(shared, 0.0) + together_s
        self.reset()
        return {f"{cause}_s": round(seconds, 6) for cause, seconds in spent.items()}

    def own_s(self, cause: str) -> float:
        return self._own[cause]

    def _hold_ups(self) -> list[float]:
        self.switch(self.cause)
        return [self._own[cause] for cause in HOLD_UPS]
