"""The checkpoints in a run's folder. One is a `.partial` folder until all its parts are durable.

Frozen weights are in `frozen/DIGEST.safetensors`. A checkpoint refers to such a file by an empty
`DIGEST.frozen` of its own, and the file goes when none does.
"""

import contextlib
import json
import math
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from ntp.control.protocol.messages import CHECKPOINT, Archive
from ntp.state.storage.parts import LocalPart, Parts, UnreadableError, check_format, format_of

_MANIFEST = "manifest.json"
_RETIRED = ".ntp-is-deleting-this"
_FROZEN_FILES = f"frozen/{'[0-9a-f]' * 24}.safetensors"
_UNFIT = (ArithmeticError, KeyError, RecursionError, TypeError, ValueError)


class Checkpoints:
    """Lists, seals and deletes a run's checkpoints. Each call asks `run_dir` where they are."""

    def __init__(self, run_dir: Path | Callable[[], Path]) -> None:
        self._run_dir = run_dir if callable(run_dir) else lambda: run_dir

    @property
    def root(self) -> Path:
        return self._run_dir() / "checkpoints"

    def folder(self, step: int) -> Path:
        return self.root / f"step-{step:08d}"

    def partial(self, archive: Archive) -> Path:
        return self.root / f"step-{archive.step:08d}.{archive.generation}.partial"

    def frozen(self, digest: str) -> Path:
        return self.root / "frozen" / f"{digest}.safetensors"

    def begin(self, archive: Archive, digest: str) -> Path:
        """Make the folder for a writer's part, which refers to those frozen weights, if any."""
        (folder := self.partial(archive)).mkdir(parents=True, exist_ok=True)
        if digest:
            (folder / f"{digest}.frozen").touch()
            self.frozen(digest).parent.mkdir(exist_ok=True)
        return folder

    def steps(self) -> list[int]:
        names = os.listdir(self.root) if self.root.is_dir() else []
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d{8,18}", name))

    def find(self) -> list[Archive]:
        """Oldest first. One with a damaged manifest is listed, and fails when it is read."""
        found = []
        for step in self.steps():
            cursor, path = -1, self.folder(step) / _MANIFEST
            with contextlib.suppress(OSError, UnreadableError, *_UNFIT):
                manifest = json.loads(path.read_bytes())
                check_format(manifest["format"], path)
                cursor = int(manifest["cursor"])
            found.append(Archive(CHECKPOINT, step, cursor))
        return found

    def open(self, archive: Archive, held: contextlib.ExitStack | None = None) -> Parts:
        """With `held`, its files stay readable if a running job deletes them."""
        try:
            folder = self.folder(archive.step)
            paths = [*sorted(folder.glob("*.safetensors")), *self._frozen_of(folder)]
        except OSError as error:
            raise UnreadableError(str(error)) from None
        parts = [LocalPart(path) if held is None else LocalPart.held(path, held) for path in paths]
        return Parts(parts, {"step": archive.step, "cursor": archive.cursor})

    def seal(self, archive: Archive, keep: int) -> None:
        """Make it a checkpoint. Only then are older ones retired, but for the newest `keep`."""
        partial, folder = self.partial(archive), self.folder(archive.step)
        if partial.exists() or archive.step not in self.steps():  # else another controller did
            frozen = self._frozen_of(partial)
            for path in (*frozen, *(path.parent for path in frozen[:1])):
                _sync(path)
            with (partial / _MANIFEST).open("w") as file:
                fields = {"step": archive.step, "cursor": archive.cursor}
                json.dump({"format": format_of(bool(frozen)), **fields}, file)
                file.flush()
                os.fsync(file.fileno())
            _sync(partial)
            if folder.exists():  # the job went back past it, since it could not be read
                shutil.rmtree(folder.with_suffix(".damaged"), ignore_errors=True)
                folder.rename(folder.with_suffix(".damaged"))
            partial.rename(folder)
        _sync(self.root)
        for step in [step for step in self.steps() if step <= archive.step][:-keep]:
            with contextlib.suppress(FileNotFoundError):  # another seal came first
                self.folder(step).rename(self.folder(step).with_suffix(_RETIRED))

    def discard(self, archive: Archive) -> None:
        shutil.rmtree(self.partial(archive), ignore_errors=True)

    def sweep(self, before: float = math.inf) -> None:
        """Delete retired checkpoints, unfinished ones of earlier steps, and unused frozen files."""
        for name in os.listdir(self.root) if self.root.is_dir() else ():
            unfinished = re.fullmatch(r"step-(\d{8,18})\.\d+\.partial", name)
            if name.endswith(_RETIRED) or (unfinished and int(unfinished[1]) < before):
                shutil.rmtree(self.root / name, ignore_errors=True)
        files = list(self.root.glob(_FROZEN_FILES))  # first: a writer refers, then writes
        # Twice, since a folder that is renamed during one pass may be missed by it.
        used = {path.stem for _ in range(2) for path in self.root.glob("*/*.frozen")}
        for path in files:
            if path.stem not in used:
                path.unlink(missing_ok=True)

    def _frozen_of(self, folder: Path) -> list[Path]:
        return [self.frozen(path.stem) for path in sorted(folder.glob("*.frozen"))]


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
