"""Which steps may be logged.

A worker can finish a vote alone and die, and then the step is repeated. So a step is logged once a
second witness, a later step or a verdict confirms it.
"""

from collections.abc import Iterable

from ntp.control.protocol.messages import StepResult
from ntp.layout.layout import Layout


def witnesses(layout: Layout) -> set[int]:
    """The workers that report each commit: two, however large the job is, if any trains."""
    groups = layout.groups
    return {groups[0].workers[0], groups[-1].workers[-1]} if groups else set()


class Commits:
    """Holds the reported steps back until they are confirmed, and returns them in order."""

    def __init__(self, next_step: int) -> None:
        self.next = next_step  # the step to log next; a restore sets it back
        self._pending: dict[int, tuple[int, StepResult]] = {}
        self._rejected: dict[int, StepResult] = {}  # by this generation's verdict

    def witnessed(self, worker: int, result: StepResult, alone: bool) -> list[StepResult]:
        if result.step < self.next:
            return []
        first, _ = self._pending.setdefault(result.step, (worker, result))
        if worker < first:  # one worker's lines leave no gap between them
            self._pending[result.step] = worker, result
        return self._release(result.step + (alone or first != worker))

    def decided(self, step: int, known: Iterable[StepResult | None]) -> list[StepResult]:
        """A verdict: the steps before `step` stand, and no other does."""
        for result in known:
            if result is not None and result.step >= self.next:
                self._pending.setdefault(result.step, (-1, result))
        confirmed = self._release(step)
        self._rejected |= {index: result for index, (_, result) in self._pending.items()}
        self._pending.clear()
        return confirmed

    def resumed_at(self, step: int) -> list[StepResult]:
        """If all who trained are lost, a snapshot may have steps that no survivor knew of."""
        rejected, self._rejected = self._rejected, {}
        return [rejected[index] for index in sorted(rejected) if self.next <= index < step]

    def _release(self, stop: int) -> list[StepResult]:
        self.next = max(self.next, stop)
        return [self._pending.pop(step)[1] for step in sorted(self._pending) if step < stop]
