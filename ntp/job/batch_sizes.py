"""The global batch of each step, which may follow a schedule, and each replica's part of it."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

from ntp.config.rules import require_positive
from ntp.config.settings import Config, check_batch
from ntp.errors import UsageError
from ntp.layout.layout import Layout
from ntp.layout.samples import deal_alike

_PROBES = 256  # steps at the start, and as many spread over the job


class BatchSizes:
    """A layout is planned for `largest`, and other sizes are dealt in the same proportions."""

    def __init__(
        self, global_batch: int | Callable[[int], int], count: int, micro_batch: int, config: Config
    ) -> None:
        self.count, self._policy = count, config.batch.policy
        self._function = global_batch if callable(global_batch) else None
        if callable(global_batch):
            spread = ((count - 1) * part // _PROBES for part in range(_PROBES + 1))
            steps = {0, *range(min(count, _PROBES)), *(max(0, step) for step in spread)}
            self.largest = max(map(self.at, sorted(steps)))
            self.described = f"a schedule that starts at {self.at(0)}"
        else:
            self.largest = whole("global_batch", global_batch)
            self.described = str(self.largest)
        check_batch(self.largest, micro_batch, config.layout.replicas)

    def at(self, step: int) -> int:
        if self._function is None:
            return self.largest
        size = whole(name := f"global_batch({step})", self._function(step))
        require_positive(name, size)
        return size

    def coming(self, step: int, most: int) -> list[int]:
        """That step's, and the next ones' as far as they can be told."""
        sizes = [self.at(step)]
        with contextlib.suppress(Exception):  # it comes again when its step does
            for later in range(step + 1, min(step + most, self.count)):
                sizes.append(self.at(later))
        return sizes

    def deal(self, layout: Layout, batch: int, most: int | None = None) -> list[int]:
        """Samples for each replica. `most` are left, where a stream ends."""
        usual = [replica.samples for replica in layout.replicas]
        counts = deal_alike(batch, usual, self.largest, self._policy)
        if most is not None and most < sum(counts):
            return deal_alike(most, usual, sum(usual), "keep")
        return counts


def whole(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise UsageError(f"{name}={value!r} is not valid: it must be a whole number.") from None
