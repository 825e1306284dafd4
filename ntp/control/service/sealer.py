"""Seals and deletes checkpoints for the controller, each in a thread that may wait for ever."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Protocol

from torch.distributed import DistError

from ntp.control.protocol import messages as m
from ntp.control.protocol.actions import Seal
from ntp.control.service.channel import Channel, DeposedError

_TURN_S = 3.0  # seals keep their order, unless one is stuck


class CheckpointStore(Protocol):
    """The run's checkpoints."""

    def find(self) -> list[m.Archive]: ...

    def seal(self, archive: m.Archive, keep: int) -> None: ...

    def discard(self, archive: m.Archive) -> None: ...

    def sweep(self, before: float = ...) -> None: ...


class Sealer:
    """A `Sealed` in the controller's inbox answers each `Seal`."""

    def __init__(
        self, checkpoints: CheckpointStore, channel: Channel, term: int, keep: int
    ) -> None:
        self._checkpoints, self._channel, self._term, self._keep = checkpoints, channel, term, keep
        self._sealing: set[m.Archive] = set()
        self._threads: list[threading.Thread] = []
        self._latest: threading.Event | None = None  # set when the latest seal has been answered

    def known(self, starting: bool) -> list[m.Archive]:
        """The checkpoints there are. Only a job that is `starting` asks the disk."""
        if starting:
            with contextlib.suppress(OSError):
                self._checkpoints.sweep()  # any unfinished one is an earlier job's
            self._channel.facts.set_checkpoints(self._checkpoints.find())
        return self._channel.facts.checkpoints() or []

    def seal(self, seal: Seal) -> None:
        self._sealing.add(seal.archive)
        earlier, self._latest = self._latest, threading.Event()
        self._start(functools.partial(self._seal, seal, earlier, self._latest))

    def discard(self, archive: m.Archive) -> None:
        self._start(lambda: self._checkpoints.discard(archive))

    def finish(self, timeout_s: float) -> None:
        """At the job's end: delete what will never be whole."""
        self._start(lambda: self._sweep(float("inf")))
        for thread in self._threads[::-1]:
            thread.join(timeout_s)
            timeout_s *= not thread.is_alive()

    def _seal(self, seal: Seal, earlier: threading.Event | None, done: threading.Event) -> None:
        problem = None
        if earlier is not None:
            earlier.wait(_TURN_S)
        try:
            self._checkpoints.seal(seal.archive, self._keep)
            self._channel.facts.set_checkpoints(self._checkpoints.find())
        except OSError as error:
            problem = error.strerror or str(error)
        self._sealing.discard(seal.archive)
        self._channel.latest()
        self._channel.send(m.Sealed(seal.archive, seal.size, problem))
        done.set()
        if problem is None:
            self._sweep(seal.archive.step)

    def _sweep(self, before: float) -> None:
        self._checkpoints.sweep(min([before, *(archive.step for archive in self._sealing.copy())]))

    def _start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            with contextlib.suppress(DeposedError, DistError, OSError):
                self._channel.check_term(self._term)
                work()

        self._threads = [thread for thread in self._threads if thread.is_alive()]
        self._threads.append(threading.Thread(target=run, name="ntp-seal", daemon=True))
        self._threads[-1].start()
