"""The vote: the last collective of a step, over all workers, on the host.

    each group sums to its first worker -> those all-reduce -> each broadcasts to its group

Nobody can finish before everybody has entered, and a worker enters only with complete gradients
and transfers. So one finisher is proof that all can roll forward.

The sum has room for the figures that the vote before had. If any worker brings another, all learn
its name, and sum once more.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from itertools import chain, islice
from typing import Any

import torch

from ntp.comm.group import Group
from ntp.control.protocol.interfaces import Ballot
from ntp.control.protocol.messages import PRIME, Figure, Totals
from ntp.job.stopwatch import Stopwatch

_NUMBERS: dict[str, Any] = {x.name: x.type for x in fields(Totals) if x.type in (bool, int, float)}


class Vote:
    """One vote, in one worker. The constructor enters it, and `result` finishes it."""

    def __init__(
        self, ballot: Ballot, pause: bool, stopwatch: Stopwatch, group: Group, firsts: Group | None
    ) -> None:
        self._stopwatch, self._group, self._firsts = stopwatch, group, firsts
        own = self._own = ballot.totals
        self._new = {name for name, _, _ in own.figures} - set(ballot.expected)
        sections: dict[str, Sequence[float]] = {
            "hold-ups": stopwatch.ballot(),
            "numbers": [pause if name == "pause" else getattr(own, name) for name in _NUMBERS],
            "used": list(map(int, own.used)),
            "new": [len(self._new)],
        }
        self._sum = _Sum(sections, own.figures, ballot.expected, ballot.times[0], group, firsts)
        self._second = self._enter_second() if self._new else None

    def result(self) -> tuple[Totals, tuple[float, ...]]:
        """The totals; and, in a group's first worker, each member's own time."""
        sums, figures = self._sum.result()
        if any(sums["new"]):
            figures = figures + (self._second or self._enter_second()).result()[1]
        self._stopwatch.hear(sums["hold-ups"])
        pairs = zip(_NUMBERS.items(), sums["numbers"], strict=True)
        totals = {name: kind(value) for (name, kind), value in pairs}
        totals["skew"] %= PRIME
        used = "".join("1" if count else "0" for count in sums["used"])
        return Totals(**totals, used=used, figures=tuple(sorted(figures))), self._sum.times

    def _enter_second(self) -> "_Sum":
        self._sum.result()
        group, names = self._group, _union(self._group, self._new)
        names = names if self._firsts is None else _union(self._firsts, names)
        names = json.loads(group.share_bytes(json.dumps(names).encode(), group.members[0]))
        return _Sum({}, self._own.figures, names, 0.0, group, self._firsts)


class _Sum:
    """Over all workers. A figure counts once in a group, however many of its workers have it."""

    def __init__(
        self,
        sections: Mapping[str, Sequence[float]],
        figures: Sequence[Figure],
        names: Sequence[str],
        own_s: float,
        group: Group,
        firsts: Group | None,
    ) -> None:
        self._sections, self._names, self._group = sections, names, group
        self._shared = False
        own = {name: (total, weight, 1.0) for name, total, weight in figures}
        rows = (own.get(name, (0.0, 0.0, 0.0)) for name in names)
        times = [own_s * (rank == group.rank) for rank in range(group.size)]
        values = [*chain(*sections.values(), *rows), *times]
        whole = torch.tensor(values, dtype=torch.float64, device="cpu")
        group.sum_to_first(whole)
        self._sums, in_group = whole.tensor_split([-group.size])
        self.times = tuple(in_group.tolist())
        if names and not group.rank:
            table = self._sums[-3 * len(names) :].view(-1, 3)
            table /= table[:, 2:].clamp(min=1)
        if firsts is not None:
            firsts.all_reduce(self._sums).wait()

    def result(self) -> tuple[dict[str, list[float]], list[Figure]]:
        """The sections' sums, and the figures that any worker has."""
        if not self._shared:
            self._group.broadcast(self._sums, self._group.members[0]).wait()
            self._shared = True
        values = iter(self._sums.tolist())
        sums = {name: list(islice(values, len(own))) for name, own in self._sections.items()}
        rows = zip(self._names, values, values, values, strict=True)
        return sums, [(name, total, weight) for name, total, weight, groups in rows if groups]


def _union(group: Group, names: Iterable[str]) -> list[str]:
    """Of all members' names, in each."""
    line = json.dumps(sorted(names)).encode() + b"\n"
    sizes = torch.zeros(group.size, dtype=torch.int64, device="cpu")
    sizes[group.rank] = len(line)
    group.all_reduce(sizes).wait()
    text = bytearray(int(sizes[: group.rank].sum())) + line
    text += bytes(int(sizes.sum()) - len(text))
    group.all_reduce(torch.frombuffer(text, dtype=torch.uint8)).wait()
    return sorted({name for one in text.splitlines() for name in json.loads(one)})
