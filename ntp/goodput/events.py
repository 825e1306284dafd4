"""A run's folder and its `events.jsonl`. docs/events.md has the format."""

import json
import math
import time
from pathlib import Path
from typing import Any

from ntp.config.errors import UsageError

FORMAT = 1
FILE_NAME = "events.jsonl"
Event = dict[str, Any]


def create_run_dir(setting: str | None) -> Path:
    """Claim the folder by creating an empty log in it. An existing run is never touched."""
    try:
        folder = _new_folder() if setting is None else Path(setting).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            (folder / FILE_NAME).touch(exist_ok=False)
        except FileExistsError:
            raise UsageError(
                f"run.dir={setting} already holds a run, which ntp will not overwrite. Name "
                "another folder, or leave run.dir out to get a new one under runs/."
            ) from None
    except OSError as error:
        raise UsageError(
            f"Cannot write to run.dir={setting or 'runs/'}: {error.strerror}. Name another folder."
        ) from None
    return folder.resolve()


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
