"""Loads batches ahead, in a child process whose random streams are not the model's.

If the child dies or raises, the worker loads that batch itself. So an error of the dataset's comes
with its own traceback, and a child that the kernel killed costs nothing but a new one.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch

from ntp.comm.mesh import Mesh
from ntp.config.settings import NOTICES
from ntp.job.data import Samples


class Loader:
    def __init__(
        self, samples: Samples, prefetch: int, mesh: Mesh, warn: Callable[[str], None]
    ) -> None:
        self._samples, self._prefetch, self._mesh, self._warn = samples, prefetch, mesh, warn
        self._ahead: dict[tuple[int, int], Future[bytes]] = {}
        if prefetch:  # now, while the worker is small: any may come to be its replica's first
            self._asker = ThreadPoolExecutor(1, "ntp-load")
            self._inherited = set(_sockets().values())
            self._fork()

    def take(self, start: int, count: int, stride: int, steps_left: int) -> bytes:
        """Later steps are expected to take `count` samples too, each `stride` further on."""
        if not self._prefetch:
            return self._samples.load(start, count)
        depth = min(1 + self._prefetch, steps_left)
        wanted = [(start + step * stride, count) for step in range(depth)]
        for key in self._ahead.keys() - wanted:
            self._ahead.pop(key).cancel()
        for key in wanted:
            if key not in self._ahead:
                self._ahead[key] = self._asker.submit(_ask, self._pipe, key)
        future = self._ahead[start, count]  # if it hangs, the controller finds this worker stuck
        while not wait([future], timeout=0.02).done:
            self._mesh.check()
        if future.exception() is None and (data := future.result()):
            return data
        data = self._samples.load(start, count)
        how = "raised an error that did not come again"
        if future.exception() is not None:
            how = "died, and was started again"
            wait(self._ahead.values())
            self._ahead.clear()
            self._pipe.close()
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._pid, 0)
            self._fork()
        self._warn(f"the loader of worker {self._mesh.worker} {how}")
        return data

    def _fork(self) -> None:
        self._pipe, far_end = multiprocessing.Pipe()
        if not (pid := os.fork()):
            self._serve(far_end)
        self._pid = pid
        far_end.close()

    def _serve(self, pipe: Connection) -> NoReturn:
        try:
            gc.freeze()
            for number in (*NOTICES, signal.SIGHUP):  # the last step needs its batch
                signal.signal(number, signal.SIG_IGN)
            nothing = os.open(os.devnull, os.O_RDWR)
            for descriptor, name in _sockets().items():  # or an aborted group would stay open
                if name not in self._inherited and descriptor != pipe.fileno():
                    os.dup2(nothing, descriptor)
            torch.set_num_threads(1)
            while True:
                (start, count), data = map(int, pipe.recv_bytes().split()), b""
                with contextlib.suppress(Exception):
                    data = self._samples.load(start, count)
                pipe.send_bytes(data)
        finally:
            os._exit(0)


def _ask(pipe: Any, key: tuple[int, int]) -> bytes:
    """Empty if the dataset raised."""
    pipe.send_bytes(b"%d %d" % key)
    data: bytes = pipe.recv_bytes()
    return data


def _sockets() -> dict[int, str]:
    found = {}
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            found[int(path.name)] = os.readlink(path)
    return {descriptor: name for descriptor, name in found.items() if name.startswith("socket:")}
