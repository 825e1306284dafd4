"""Every step of a run, and the figures that the page plots against time."""

import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress, repeat
from operator import contains
from typing import Any

from ntp.goodput.columns import REAL, SECONDS, WHOLE, Columns
from ntp.goodput.events import Event
from ntp.goodput.ledger import Ledger
from ntp.goodput.reader import finite
from ntp.goodput.workers import IDLE, TRAINING, WorkerStates

MOST_NAMES = 24  # of the script's figures, and of its evaluations'


class Curves:
    """Times are in seconds from the first launch. NaN stands for no value."""

    def __init__(self, ledger: Ledger, workers: WorkerStates) -> None:
        self._ledger, self._workers, self._launch = ledger, workers, workers.launch
        whole, real = dict.fromkeys(("step", "tokens"), WHOLE), {"loss": REAL, "grad_norm": REAL}
        self.steps = Columns(at=SECONDS, seconds=SECONDS, **whole, **real)
        self.skipped, self.undone = Columns(row=WHOLE), Columns(first=WHOLE, stop=WHOLE)
        self.metrics: dict[str, Columns] = {}
        self.evaluations: dict[str, Columns] = {}
        self.unplotted = False  # whether there were more names
        # Step functions of time, which have no value while the job is down.
        self.out, self.boost_w, self.power_w = (Columns(at=SECONDS, value=REAL) for _ in range(3))
        self._standing = array("q")  # the rows of the steps that stand
        self._rows = self._undone = 0
        self._reported: set[int] = set()  # the hosts that the latest power has a new reading of

    def add_steps(self, events: Sequence[Event], times: list[float], seconds: list[float]) -> None:
        ledger, first = self._ledger, self._rows
        if ledger.undone != self._undone:
            self._undo(ledger.steps - len(events))
        self._rows += len(events)
        rows, began = range(first, self._rows), ledger.began or 0.0
        self._standing.extend(rows)
        self.steps.extend(
            [time - began for time in times],
            seconds,
            *(list(_each(events, name)) for name in ("step", "tokens")),
            *(_reals(_each(events, name)) for name in ("loss", "grad_norm")),
        )
        if any(_each(events, "skipped")):
            self.skipped.extend(
                [first + at for at, x in enumerate(events) if x.get("skipped") is True]
            )
        figures = [x if isinstance(x, dict) else {} for x in _each(events, "metrics")]
        for name in dict.fromkeys(chain.from_iterable(figures)):
            if (table := self._named(self.metrics, name)) is not None:
                has = list(map(contains, figures, repeat(name)))
                table.extend(list(compress(rows, has)), _reals(compress(_each(figures, name), has)))

    def add(self, event: Event, at: float) -> None:
        """Any other event."""
        kind, ledger, workers = event["event"], self._ledger, self._workers
        if ledger.undone != self._undone:
            self._undo(ledger.steps)
        if workers.launch != self._launch or kind == "end":
            self._launch, self._reported = workers.launch, set()
            for level in (self.out, self.boost_w, self.power_w):
                if len(level):
                    _set(level, ledger.stopped_at - (ledger.began or 0.0), math.nan)
        if kind == "evaluation" and self._rows:
            self._evaluation(event, at)
        if ledger.ending is not None:
            return
        if kind == "energy":
            self._power(event, at)
        elif (workers.changed or kind == "power") and (workers.seating.seated or kind == "layout"):
            counts = workers.counts()
            _set(self.out, at, workers.size - sum(counts[state] for state in (*TRAINING, IDLE)))
            _set(self.boost_w, at, workers.boost_w)

    def _evaluation(self, event: Event, at: float) -> None:
        for name, value in event["metrics"].items():
            name += " (average of the weights)" * bool(event.get("ema"))
            if (table := self._named(self.evaluations, name)) is not None:
                table.add(
                    self._standing[-1] if self._standing else self._rows - 1, *_reals([value])
                )

    def _power(self, event: Event, at: float) -> None:
        """One value for each round of the hosts' readings."""
        host = min(event["workers"], default=0)
        if not self._workers.draw_w:
            return
        if host in self._reported or not self._reported:
            self._reported = set()
            self.power_w.add(max([at, *self.power_w.columns["at"][-1:]]), 0.0)
        self._reported.add(host)
        self.power_w.columns["value"][-1] = self._workers.power_w

    def _named(self, tables: dict[str, Columns], name: str) -> Columns | None:
        if name not in tables and len(tables) < MOST_NAMES:
            tables[name] = Columns(row=WHOLE, value=REAL)
        self.unplotted |= name not in tables
        return tables.get(name)

    def _undo(self, kept: int) -> None:
        self._undone = self._ledger.undone
        if kept < len(self._standing):
            self.undone.add(self._standing[kept], self._rows)
            del self._standing[kept:]


def _each(events: Iterable[Event], name: str) -> Iterator[Any]:
    return map(dict.get, events, repeat(name))


def _reals(values: Iterable[Any]) -> list[float]:
    return [x if type(x) is float else math.nan if finite(x) is None else x for x in values]


def _set(level: Columns, at: float, value: float) -> None:
    if not len(level) or level.columns["value"][-1] != value:
        level.add(max([at, *level.columns["at"][-1:]]), value)
