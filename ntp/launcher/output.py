"""A stdout and a stderr that lose lines when they are closed or full, and never end a job."""

import contextlib
import functools
import io
import os
import sys
from collections.abc import Iterator
from typing import Any

from ntp.background import Background
from ntp.terminal import reopen_closed_streams

_STUCK_S = 2.0
_MOST_WRITES = 10_000


class _LossyFile(io.RawIOBase):
    def __init__(self, descriptor: int, name: object) -> None:
        self._descriptor, self.name = descriptor, name
        self.writes = Background("ntp-output", _MOST_WRITES)

    def write(self, data: Any) -> int:
        self.writes.submit(functools.partial(self._write, data := bytes(data)))
        self.writes.wait(_STUCK_S)
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def _write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(self._descriptor, data) :]


@contextlib.contextmanager
def lossy_output() -> Iterator[None]:
    """For this process and its forks. A stream that is not the real one, a notebook's, stays."""
    reopen_closed_streams()
    before = {}
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        stream = getattr(sys, name)
        with contextlib.suppress(OSError, ValueError):
            if type(stream) is io.TextIOWrapper and stream.fileno() == descriptor:
                file: Any = _LossyFile(descriptor, stream.name)
                before[name] = stream
                setattr(
                    sys, name, io.TextIOWrapper(file, stream.encoding, stream.errors, None, True)
                )
                stream.flush()
    try:
        yield
    finally:
        flush(drain=True)
        for name, stream in before.items():
            setattr(sys, name, stream)


def flush(drain: bool = False) -> None:
    """With `drain`, wait for the lines that are left, for as long as any are taken."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
        if drain and isinstance(file := getattr(stream, "buffer", None), _LossyFile):
            file.writes.drain(_STUCK_S)
