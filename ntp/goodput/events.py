"""A run's `events.jsonl`. docs/events.md has the format."""

import contextlib
import itertools
import json
import math
import os
import re
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ntp.errors import UsageError

FORMAT = 1
FILE_NAME = "events.jsonl"
Event = dict[str, Any]
_LONGEST_LINE = 1 << 20


def prepare_log(run_dir: Path) -> None:
    """Create the log, or end an earlier job's last line, so that a new job can append."""
    with (run_dir / FILE_NAME).open("a+b", buffering=0) as log:
        size = log.seek(0, os.SEEK_END)
        if size and os.pread(log.fileno(), 1, size - 1) != b"\n":
            log.write(b"\n")  # the earlier job was cut off in a line


def take_over_log(run_dir: Path, term: int, check_term: Callable[[], None]) -> None:
    """Put a copy in the log's place, so that an earlier writer that wakes writes to nothing.

    If there is no room for a copy, the log stays where it is.
    """
    path, copy = run_dir / FILE_NAME, run_dir / f"{FILE_NAME}.{term}"
    try:
        for earlier in range(term):  # so that it cannot be put in place either
            (run_dir / f"{FILE_NAME}.{earlier}").unlink(missing_ok=True)
        shutil.copy(path, copy)
        with copy.open("r+b") as new:
            start = new.seek(max(0, new.seek(0, os.SEEK_END) - _LONGEST_LINE))
            new.truncate(start + new.read().rfind(b"\n") + 1)
            os.fsync(new.fileno())
        check_term()
        copy.rename(path)
    except OSError:
        check_term()
    finally:
        with contextlib.suppress(OSError):
            copy.unlink()


def read_log(run_dir: Path, last_steps: int | None = None) -> Iterator[Event]:
    """With `last_steps`, only that many of each run of steps are parsed, which is much faster."""
    steps: deque[bytes] = deque(maxlen=last_steps)
    with (run_dir / FILE_NAME).open("rb") as log:
        for line in itertools.chain(log, [b""]):
            if last_steps and line.startswith(b'{"event": "step"'):
                steps.append(line)
                continue
            for text in (*steps, line):
                with contextlib.suppress(ValueError):  # cut off by a full disk
                    yield json.loads(text)
            steps.clear()


def last_event(run_dir: Path) -> Event:
    """Empty if the log's last line is not a whole event."""
    with (run_dir / FILE_NAME).open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LONGEST_LINE))
        with contextlib.suppress(ValueError, TypeError):
            return dict(json.loads(log.read().rstrip().rpartition(b"\n")[2]))
    return {}


def last_end(run_dir: Path) -> Event:
    """The latest launch's `end`, which a late reading may follow. Empty if it has none."""
    with (run_dir / FILE_NAME).open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LONGEST_LINE))
        for line in reversed(log.readlines()):
            with contextlib.suppress(ValueError, TypeError, KeyError):
                if (event := json.loads(line))["event"] in ("end", "start", "worker", "layout"):
                    return dict(event) if event["event"] == "end" else {}
    return {}


def last_step(run_dir: Path) -> int:
    """The index of the latest step that stands; -1 if there is none, or no log."""
    index = -1
    with contextlib.suppress(OSError, LookupError, TypeError, ValueError, RecursionError):
        for event in read_log(run_dir, last_steps=1):
            if event["event"] in ("step", "layout"):
                index = int(event["step"]) - (event["event"] == "layout")
    return index


def check_log(run_dir: Path) -> None:
    """Refuse a log that a job must not add to."""
    path = run_dir / FILE_NAME
    if not (path.exists() and path.stat().st_size):
        return
    with path.open("rb") as log:
        start = log.read(_LONGEST_LINE)
    found = re.search(rb'"event": *"start".*?"format": *(\d+)', start)
    if found is None and not re.search(rb'{"event": "\w+", "time": \d', start):  # as if rotated
        raise UsageError(f"{path} is not ntp's, and ntp will not add to it. Name another run.dir.")
    if found and int(found[1]) > FORMAT:
        raise UsageError(
            f"{path} has event format {int(found[1])}, and this ntp writes {FORMAT}. Upgrade ntp."
        )


class EventLog:
    """The log's one writer. Each line is written whole, as soon as it is known."""

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / FILE_NAME
        self._file = self._path.open("ab", buffering=0)
        self.size = self._file.tell()
        self._torn = False  # its last line, by a full disk

    def write(self, event: Event) -> None:
        line = b"\n" * self._torn + json.dumps(_strict(event), allow_nan=False).encode() + b"\n"
        while line:
            count = self._file.write(line)
            self._torn, line = line[count - 1 : count] != b"\n", line[count:]
            self.size += count

    def was_rotated(self) -> bool:
        """Whether the file has been emptied, moved, replaced or deleted."""
        own = os.fstat(self._file.fileno())
        try:
            return own.st_size < self.size or not os.path.samestat(own, self._path.stat())
        except FileNotFoundError:
            return True

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, and many readers refuse them."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return value
