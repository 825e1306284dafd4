"""How much each incident slowed the steps that followed it.

A step's time beyond a healthy one's is shared equally among the seats that are empty in it. A
seat's share goes to the incident that emptied it, until any worker takes that seat.
"""

from collections import defaultdict
from functools import cache

from ntp.goodput.ledger import Ledger
from ntp.goodput.rates import Rates, excess_s
from ntp.goodput.workers import WorkerStates

_Sums = tuple[float, float]  # seconds and samples


class Slowdowns:
    """Keeps running sums for one empty seat, so that a step costs the same however many are."""

    def __init__(self, ledger: Ledger, workers: WorkerStates, rates: Rates) -> None:
        self._ledger, self._workers, self._rates = ledger, workers, rates
        self._launch, self._empty = workers.launch, 0
        self._sums: _Sums = 0.0, 0.0
        # By the worker that left it: the incident's number and launch, and the sums then.
        self._open: dict[int, tuple[tuple[int, int], _Sums]] = {}
        self._closed: dict[tuple[int, int], _Sums] = {}

    def add_steps(self, samples: list[float], seconds: list[float]) -> None:
        if self._empty:
            count = sum(max(1, count) for count in samples)
            self._sums = _plus(self._sums, (sum(seconds), count), 1 / self._empty)

    def add(self, kind: str) -> None:
        """Call this after the ledger and the worker states have been given such an event."""
        ledger, workers, seating = self._ledger, self._workers, self._workers.seating
        if workers.launch != self._launch:
            self._launch, self._closed, self._open = workers.launch, self._by_incident(), {}
        if kind not in ("start", "layout"):
            return
        seats = workers.replicas * workers.stages * workers.tp
        self._empty = 0 if workers.whole else max(1, seats - len(seating.seated))
        for worker in {*workers.reseated, *map(seating.worker_at, workers.moved)}:
            left = worker not in seating.seated and seating.place_of(worker) < seats
            if left and worker not in self._open and ledger.open is not None:
                self._open[worker] = (len(ledger.incidents) - 1, ledger.launches), self._sums
            elif not left and worker in self._open:
                self._charge(self._closed, *self._open.pop(worker))

    def seconds(self, count: int) -> list[float]:
        """For each of that many incidents. 0 until a healthy step has been timed."""
        found, healthy_step = defaultdict[int, float](float), cache(self._rates.healthy_step)
        for (incident, launch), sums in self._by_incident().items():
            found[incident] += excess_s(*sums, healthy_step(launch))
        return [found[incident] for incident in range(count)]

    def _by_incident(self) -> dict[tuple[int, int], _Sums]:
        sums = dict(self._closed)
        for key, since in self._open.values():
            self._charge(sums, key, since)
        return sums

    def _charge(
        self, sums: dict[tuple[int, int], _Sums], key: tuple[int, int], since: _Sums
    ) -> None:
        sums[key] = _plus(sums.get(key, (0.0, 0.0)), _plus(self._sums, since, -1))


def _plus(sums: _Sums, more: _Sums, factor: float = 1.0) -> _Sums:
    return sums[0] + factor * more[0], sums[1] + factor * more[1]
