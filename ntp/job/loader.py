"""Loads batches ahead, in a child process whose random streams are not the model's.

If the child dies or raises, the worker loads that batch itself. So an error of the dataset's comes
with its own traceback, and a child that the kernel killed costs nothing but a new one.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn, Protocol

import torch

from ntp import forks
from ntp.comm.mesh import Mesh
from ntp.config.settings import NOTICES

Serve = Callable[[bytes], bytes]


class Helper(Protocol):
    """Answers requests in order."""

    def ask(self, request: bytes) -> Future[bytes]: ...

    def close(self) -> None: ...


class Helpers:
    """Starts a worker's helpers: child processes, or with no `prefetch` plain calls."""

    def __init__(self, prefetch: int, mesh: Mesh, warn: Callable[[str], None]) -> None:
        self.prefetch, self.warn, self.worker, self._mesh = prefetch, warn, mesh.worker, mesh
        self._inherited = set(_sockets().values()) if prefetch else set()

    def start(self, serve: Serve) -> Helper:
        return ForkedHelper(serve, self._inherited) if self.prefetch else InlineHelper(serve)

    def result(self, answer: Future[bytes]) -> bytes | None:
        """None if the helper died. If it hangs, the controller finds this worker stuck."""
        while not (answer.done() or wait([answer], timeout=0.02).done):
            self._mesh.check()
        return None if answer.exception() else answer.result()


class Loader:
    def __init__(self, load: Serve, helpers: Helpers) -> None:
        """It forks now, while the worker is small: any may come to be its replica's first."""
        self._load, self._helpers = load, helpers
        self._ahead: dict[bytes, Future[bytes]] = {}
        self._helper = helpers.start(self._try_to_load)

    def take(self, requests: Sequence[bytes]) -> bytes:
        """The answer to the first. The others are expected next."""
        if not self._helpers.prefetch:
            return self._load(requests[0])
        for request in self._ahead.keys() - requests:
            self._ahead.pop(request).cancel()
        for request in requests:
            if request not in self._ahead:
                self._ahead[request] = self._helper.ask(request)
        if answer := self._helpers.result(self._ahead[requests[0]]):
            return answer
        data = self._load(requests[0])
        how = "raised an error that did not come again"
        if answer is None:
            how = "died, and was started again"
            self._ahead.clear()
            self._helper.close()
            self._helper = self._helpers.start(self._try_to_load)
        self._helpers.warn(f"the loader of worker {self._helpers.worker} {how}")
        return data

    def _try_to_load(self, request: bytes) -> bytes:
        """Empty if the dataset raised."""
        with contextlib.suppress(Exception):
            return self._load(request)
        return b""


class InlineHelper(Helper):
    def __init__(self, serve: Serve) -> None:
        self._serve = serve

    def ask(self, request: bytes) -> Future[bytes]:
        answer: Future[bytes] = Future()
        answer.set_result(self._serve(request))
        return answer

    def close(self) -> None:
        pass


class ForkedHelper(Helper):
    """A child process. Of the worker's sockets it keeps only those that are `inherited`."""

    def __init__(self, serve: Serve, inherited: set[str]) -> None:
        self._asker = ThreadPoolExecutor(1, "ntp-load")
        self._pipe, far_end = multiprocessing.Pipe()
        self._pid = forks.fork()
        if not self._pid:
            _serve(serve, far_end, inherited)
        far_end.close()

    def ask(self, request: bytes) -> Future[bytes]:
        return self._asker.submit(self._exchange, request)

    def close(self) -> None:
        if pid := self._pid:
            self._pid = 0
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            self._asker.submit(self._pipe.close)
            self._asker.submit(os.waitpid, pid, 0)
            self._asker.shutdown(wait=False)

    def _exchange(self, request: bytes) -> bytes:
        self._pipe.send_bytes(request)
        return self._pipe.recv_bytes()


def _serve(serve: Serve, pipe: Connection, inherited: set[str]) -> NoReturn:
    try:
        gc.freeze()
        for number in (*NOTICES, signal.SIGHUP):  # the last step needs its batch
            signal.signal(number, signal.SIG_IGN)
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor, name in _sockets().items():  # or an aborted group would stay open
            if name not in inherited and descriptor != pipe.fileno():
                os.dup2(nothing, descriptor)
        torch.set_num_threads(1)
        while True:
            pipe.send_bytes(serve(pipe.recv_bytes()))
    finally:
        os._exit(0)


def _sockets() -> dict[int, str]:
    found = {}
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            found[int(path.name)] = os.readlink(path)
    return {descriptor: name for descriptor, name in found.items() if name.startswith("socket:")}
