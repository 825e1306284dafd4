"""A generation's reports, sorted into kinds as they arrive.

Nearly all workers of a large job say the same. So a decision reads one report of each kind, and
the job does not wait for passes over all of them.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator

from ntp.control.protocol.messages import Report
from ntp.layout.units import Holding


class Reports:
    """The latest report of each live member."""

    def __init__(self, reports: Iterable[Report] = ()) -> None:
        self.by_worker: dict[int, Report] = {}
        self.held: dict[int, Holding] = {}  # by those that hold other units than they built
        self._kinds: dict[Hashable, dict[int, Report]] = {}
        self._groups: Counter[tuple[str, int, int]] = Counter()
        for report in reports:
            self.add(report)

    def add(self, report: Report) -> None:
        worker = report.worker
        self.discard(worker)
        self.by_worker[worker] = self._kinds.setdefault(_kind(report), {})[worker] = report
        if report.held is not None:
            self.held[worker] = report.held
        for group in report.groups:
            self._groups[group] += 1

    def discard(self, worker: int) -> None:
        if (report := self.by_worker.pop(worker, None)) is None:
            return
        self.held.pop(worker, None)
        self._groups.subtract(report.groups)
        del self._kinds[kind := _kind(report)][worker]
        if not self._kinds[kind]:
            del self._kinds[kind]

    def distinct(self) -> list[Report]:
        """The first of each kind."""
        return [report for report, _ in self._by_kind()]

    def behind(self, votes: int) -> set[int]:
        """The workers that have passed fewer votes."""
        return {w for x, workers in self._by_kind() if x.progress.votes < votes for w in workers}

    def inside_a_step(self) -> Iterator[int]:
        return (w for x, workers in self._by_kind() if not x.at_boundary for w in workers)

    def intact_groups(self) -> tuple[str, ...]:
        """Those in which every member has completed the same collectives."""
        return tuple(name for (name, size, _), members in self._groups.items() if members == size)

    def _by_kind(self) -> Iterator[tuple[Report, Iterable[int]]]:
        return ((next(iter(alike.values())), alike) for alike in self._kinds.values())


def _kind(report: Report) -> Hashable:
    """Where the worker stands, and what went wrong. Only this is alike within a kind."""
    progress, last_step = report.progress, report.last_step and report.last_step.step
    trouble = bool(report.error), report.unreadable, report.alarm
    return progress.votes, progress.yields, last_step, report.at_boundary, trouble
