"""Counts failed attempts at a step. One that keeps failing on sound devices ends the job."""

from collections.abc import Iterable

Process = tuple[int, int]  # worker and incarnation


class RetryBudget:
    """The failed attempts at each step, kept while a restore takes the job back before it."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._step = 0
        self._failures: dict[int, list[list[Process]]] = {}
        self._probes: dict[Process, bool] = {}

    def probed(self, process: Process, passed: bool) -> None:
        self._probes.setdefault(process, passed)

    def failed(self, step: int, lost: Iterable[Process]) -> None:
        """An attempt at that step failed, with these losses."""
        if step > max(self._failures, default=step):
            for failures in self._failures.values():
                for process in (p for failure in failures for p in failure):
                    self._probes.pop(process, None)
            self._failures.clear()
        self._step = step
        self._failures.setdefault(step, []).append(list(lost))

    def unprobed(self) -> list[Process]:
        """The probes to wait for, because they decide whether the limit is reached."""
        unexplained = self._unexplained()
        if len(unexplained) < self._limit:
            return []
        return [p for failure in unexplained for p in failure if p not in self._probes]

    @property
    def exhausted(self) -> bool:
        return len(self._unexplained()) >= self._limit and not self.unprobed()

    def _unexplained(self) -> list[list[Process]]:
        failures = self._failures.get(self._step, [])
        return [f for f in failures if all(self._probes.get(p, True) for p in f)]
