"""Times a step's first micro-batch.

    own work | wait for the group | own work | wait | ...

A straggler shows in its own work. The group's pace is the whole, less waits for other replicas
and other stages. Passes that a stage runs between that micro-batch's two are left out.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from ntp.hardware.timer import Timer
from ntp.parallel.layers.tokens import Reducer, Waitable


class WatchedGroup:
    """Wraps a group, and is told when the worker stops computing for it and when it resumes."""

    def __init__(self, group: Reducer) -> None:
        self.rank, self.size = group.rank, group.size
        self._group, self._in_flight = group, 0

    def all_reduce(self, tensor: Tensor) -> Waitable:
        self._issuing()
        return _Then(self._group.all_reduce(tensor), self._arrived)

    def all_to_all(self, *arguments: Any) -> Waitable:
        self._issuing()
        return _Then(self._group.all_to_all(*arguments), self._arrived)

    def all_to_all_ahead(self, *arguments: Any) -> Waitable:
        """The worker computes on, until it waits for this one."""
        issue = getattr(self._group, "all_to_all_ahead", self._group.all_to_all)
        return _Then(issue(*arguments), self._arrived, first=self._issuing)

    def stop_work(self) -> None:
        raise NotImplementedError

    def resume_work(self) -> None:
        raise NotImplementedError

    def _issuing(self) -> None:
        if not self._in_flight:
            self.stop_work()
        self._in_flight += 1

    def _arrived(self) -> None:
        self._in_flight -= 1
        if not self._in_flight:
            self.resume_work()


class _Then:
    def __init__(
        self, pending: Waitable, callback: Callable[[], None], first: Callable[[], Any] = tuple
    ) -> None:
        self._pending, self._callback, self._first = pending, callback, first

    def wait(self) -> None:
        self._first()
        self._pending.wait()
        self._callback()


class Meter(WatchedGroup):
    """Wraps the TP group, and tells a worker's own work from its waits for that group."""

    def __init__(self, group: Reducer, timer: Timer) -> None:
        super().__init__(group)
        self._timer, self._samples = timer, 0  # of the micro-batch, once it has ended
        self._on = False
        self._work: list[Any] = []  # starts and stops
        self._whole: list[Any] = []
        self.switch(on=True)

    def stop_work(self) -> None:
        self._mark(self._work)

    resume_work = stop_work

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Around what may wait for another replica."""
        self._mark(self._whole)
        yield
        self._mark(self._whole)

    @contextlib.contextmanager
    def away(self) -> Iterator[None]:
        """Around what may wait for another stage."""
        on = self._on
        self.switch(on=False)
        yield
        self.switch(on)

    def switch(self, on: bool) -> None:
        if on != self._on and not self._samples:
            self._on = on
            self._work.append(mark := self._timer.mark())
            self._whole.append(mark)

    def end_micro_batch(self, samples: int) -> None:
        self.switch(on=False)
        self._samples = self._samples or samples

    def read(self) -> tuple[float, float]:
        """The own work and the whole, in seconds a sample, once the device has been waited for."""
        if not self._samples:
            return 0.0, 0.0

        def total(marks: list[Any]) -> float:
            return sum(map(self._timer.seconds, marks[::2], marks[1::2])) / self._samples

        return total(self._work), total(self._whole)

    def _mark(self, marks: list[Any]) -> None:
        if self._on:
            marks.append(self._timer.mark())
