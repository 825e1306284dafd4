"""The vote: the last collective of a step, over all workers, on the host.

    each group sums to its first worker -> those all-reduce -> each broadcasts to its group

Nobody can finish before everybody has entered, and a worker enters only with complete gradients
and transfers. So one finisher is proof that all can roll forward.
"""

from dataclasses import fields
from itertools import chain, islice
from typing import Any

import torch

from ntp.comm.group import Group
from ntp.control.protocol.messages import PRIME, Totals
from ntp.job.stopwatch import Stopwatch

_NUMBERS: dict[str, Any] = {x.name: x.type for x in fields(Totals) if x.type is not str}


class Vote:
    """One vote, in one worker. The constructor enters it, and `result` finishes it."""

    def __init__(
        self, own: Totals, own_s: float, stopwatch: Stopwatch, group: Group, firsts: Group | None
    ) -> None:
        self._stopwatch, self._group = stopwatch, group
        self._sections = {
            "hold-ups": stopwatch.ballot(),
            "numbers": [getattr(own, name) for name in _NUMBERS],
            "used": list(map(int, own.used)),
        }
        times = [own_s * (rank == group.rank) for rank in range(group.size)]
        values = [*chain(*self._sections.values()), *times]
        whole = torch.tensor(values, dtype=torch.float64, device="cpu")
        group.sum_to_first(whole)
        self._sums, self._times = whole.tensor_split([-group.size])
        if firsts is not None:
            firsts.all_reduce(self._sums).wait()

    def result(self) -> tuple[Totals, tuple[float, ...]]:
        """The totals; and, in a group's first worker, each member's `own_s`."""
        self._group.broadcast(self._sums, self._group.members[0]).wait()
        values = iter(self._sums.tolist())
        sums = {name: list(islice(values, len(own))) for name, own in self._sections.items()}
        self._stopwatch.hear(sums["hold-ups"])
        pairs = zip(_NUMBERS.items(), sums["numbers"], strict=True)
        totals = {name: kind(value) for (name, kind), value in pairs}
        totals["skew"] %= PRIME
        used = "".join("1" if count else "0" for count in sums["used"])
        return Totals(**totals, used=used), tuple(self._times.tolist())
