"""The folders that `ntp train` writes in `run.dir`: each appears whole, and over no input."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from ntp import UsageError

MODEL_FOLDER = "model"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def check(run_dir: Path, name: str, inputs: Mapping[Path, str]) -> None:
    """Refuse to replace that folder if it holds an input, or no run has made it."""
    folder = (run_dir / name).resolve()
    for path, key in inputs.items():
        files = [path, *path.iterdir()] if path.is_dir() else [path]
        if any(file.resolve().is_relative_to(folder) for file in files):
            raise UsageError(
                f"{key} is read from {run_dir / name}, which this job would write over. Name "
                "another run.dir."
            )
    used = folder.is_file() or any(folder.glob("*"))
    if used and not _has_run(run_dir):
        raise UsageError(
            f"{run_dir / name} is no run's, and this job would write over it. Name another run.dir."
        )


def _has_run(run_dir: Path) -> bool:
    with contextlib.suppress(OSError), (run_dir / "events.jsonl").open("rb") as log:
        if log.readline(64).startswith(b'{"event": "start"'):
            return True
    return any(run_dir.glob("checkpoints/step-*/manifest.json"))


def replace(folder: Path, write: Callable[[Path], object]) -> None:
    """Files that the user has added stay. Weights of an earlier save do not."""
    folder = folder.resolve()
    new, old = (folder.with_name(f".{folder.name}.{age}") for age in ("new", "old"))
    if old.exists() and not folder.exists():  # a writer died between the two renames
        old.rename(folder)
    for leftover in (new, old):
        shutil.rmtree(leftover, ignore_errors=True)
    new.mkdir()
    try:
        write(new)
        for path in filter(Path.is_file, new.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        if folder.exists():
            written = set(os.listdir(new))

            def superseded(parent: str, names: list[str]) -> list[str]:
                stale = [name for name in names if name in written or _WEIGHTS.fullmatch(name)]
                return stale if Path(parent) == folder else []

            shutil.copytree(folder, new, symlinks=True, ignore=superseded, dirs_exist_ok=True)
            folder.rename(old)
        new.rename(folder)
    finally:
        shutil.rmtree(new, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)
