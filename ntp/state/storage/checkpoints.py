"""The checkpoints in a run's folder. One is a `.partial` folder until all its parts are durable."""

import contextlib
import json
import math
import os
import re
import shutil
import threading
from pathlib import Path

from ntp.control.protocol.messages import CHECKPOINT, Archive
from ntp.state.storage.parts import FORMAT, LocalPart, Parts, UnreadableError, check_format

_MANIFEST = "manifest.json"
_RETIRED = ".ntp-is-deleting-this"


class Checkpoints:
    """Lists, seals and deletes a run's checkpoints."""

    def __init__(self, run_dir: Path) -> None:
        self.root = run_dir / "checkpoints"
        self._deleting: threading.Thread | None = None

    def folder(self, step: int) -> Path:
        return self.root / f"step-{step:08d}"

    def partial(self, archive: Archive) -> Path:
        return self.root / f"step-{archive.step:08d}.{archive.generation}.partial"

    def steps(self) -> list[int]:
        names = os.listdir(self.root) if self.root.is_dir() else []
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d{8,}", name))

    def find(self) -> list[Archive]:
        """Oldest first. One with a damaged manifest is listed, and fails when it is read."""
        found = []
        for step in self.steps():
            cursor, path = -1, self.folder(step) / _MANIFEST
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError, UnreadableError):
                manifest = json.loads(path.read_bytes())
                check_format(manifest["format"], path)
                cursor = int(manifest["cursor"])
            found.append(Archive(CHECKPOINT, step, cursor))
        return found

    def open(self, archive: Archive) -> Parts:
        paths = sorted(self.folder(archive.step).glob("*.safetensors"))
        return Parts(map(LocalPart, paths), {"step": archive.step, "cursor": archive.cursor})

    def seal(self, archive: Archive, keep: int) -> Path:
        """Make it a checkpoint. Only then do older ones go, but for the newest `keep`."""
        partial, folder = self.partial(archive), self.folder(archive.step)
        with (partial / _MANIFEST).open("w") as file:
            json.dump({"format": FORMAT, "step": archive.step, "cursor": archive.cursor}, file)
            file.flush()
            os.fsync(file.fileno())
        _sync(partial)
        if folder.exists():  # the job went back past it, since it could not be read
            shutil.rmtree(folder.with_suffix(".damaged"), ignore_errors=True)
            folder.rename(folder.with_suffix(".damaged"))
        partial.rename(folder)
        _sync(self.root)
        for step in [step for step in self.steps() if step <= archive.step][:-keep]:
            self.folder(step).rename(self.folder(step).with_suffix(_RETIRED))
        self.sweep(archive.step)
        return folder

    def discard(self, archive: Archive) -> None:
        self._delete([self.partial(archive)])

    def sweep(self, before: float = math.inf) -> None:
        """Delete retired checkpoints, and unfinished ones of earlier steps."""
        partials = self.root.glob("step-*.*.partial")
        unfinished = [path for path in partials if int(path.name[5:].partition(".")[0]) < before]
        self._delete([*unfinished, *self.root.glob(f"step-*{_RETIRED}")])

    def _delete(self, folders: list[Path]) -> None:
        """In the background, since it can be slow and the controller must not be."""
        self.finish()
        self._deleting = threading.Thread(target=_delete, args=(folders,), daemon=True)
        self._deleting.start()

    def finish(self) -> None:
        if self._deleting is not None:
            self._deleting.join()


def _delete(folders: list[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _sync(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
