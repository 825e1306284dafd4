"""A run's folder and its `events.jsonl`. docs/events.md has the format."""

import contextlib
import fcntl
import json
import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ntp.config.errors import UsageError

FORMAT = 1
FILE_NAME = "events.jsonl"
Event = dict[str, Any]


@contextlib.contextmanager
def claim_run_dir(setting: str | None) -> Iterator[Path]:
    """Lock the folder's log against other jobs. New lines follow any of an earlier job."""
    with contextlib.ExitStack() as stack:
        try:
            folder = _new_folder() if setting is None else Path(setting).expanduser()
            folder.mkdir(parents=True, exist_ok=True)
            log = stack.enter_context((folder / FILE_NAME).open("a+b", buffering=0))
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"Another job is running in run.dir={setting}. Stop it, or name another folder."
            ) from None
        except OSError as error:
            raise UsageError(
                f"Cannot write to run.dir={setting or 'runs/'}: {error.strerror}. Name another one."
            ) from None
        if size := log.seek(0, os.SEEK_END):
            _check_format(os.pread(log.fileno(), 1 << 20, 0), folder / FILE_NAME)
            if os.pread(log.fileno(), 1, size - 1) != b"\n":
                log.write(b"\n")  # the earlier job was cut off in a line
        yield folder.resolve()


def is_claimed(run_dir: Path) -> bool:
    """Whether a job is running in the folder."""
    with (run_dir / FILE_NAME).open("rb") as log:
        try:
            fcntl.flock(log, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _check_format(start: bytes, path: Path) -> None:
    found = re.search(rb'"event": *"start".*?"format": *(\d+)', start)
    if found is None:
        raise UsageError(f"{path} is not ntp's, and ntp will not add to it. Name another run.dir.")
    if int(found[1]) > FORMAT:
        raise UsageError(
            f"{path} has event format {int(found[1])}, and this ntp writes {FORMAT}. Upgrade ntp."
        )


def _new_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    Path("runs").mkdir(exist_ok=True)
    attempt = 1
    while True:
        folder = Path("runs", stamp if attempt == 1 else f"{stamp}-{attempt}")
        try:
            folder.mkdir()
        except FileExistsError:
            attempt += 1
        else:
            return folder


class EventLog:
    """The log's one writer. Each line is written whole, as soon as it is known."""

    def __init__(self, run_dir: Path) -> None:
        self._file = (run_dir / FILE_NAME).open("ab", buffering=0)

    def write(self, event: Event) -> None:
        self._file.write(json.dumps(_strict(event), allow_nan=False).encode() + b"\n")


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, and many readers refuse them."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return value
