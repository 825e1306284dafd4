"""Takes snapshots and checkpoints, under the step whose starting state they hold.

State changes only after a vote, and a worker enters one only when its copies are made. So a passed
vote confirms a snapshot everywhere, and the other buffer is then free for the next.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ntp.config.settings import Config
from ntp.control import messages as m
from ntp.control.channel import Channel
from ntp.faults.injector import Injector
from ntp.launcher.spawn import Assignment
from ntp.layout.units import REPLICATED, Share
from ntp.state import contents, snapshots
from ntp.state.checkpoints import Checkpoints
from ntp.state.holdings import Holdings
from ntp.state.parts import Piece, write_part
from ntp.state.trainer import Trainer


class Saver:
    def __init__(
        self,
        config: Config,
        assignment: Assignment,
        channel: Channel,
        trainer: Trainer,
        holdings: Holdings,
        injector: Injector,
    ) -> None:
        self._config, self._assignment, self._channel = config, assignment, channel
        self._trainer, self._holdings, self._injector = trainer, holdings, injector
        self._who = (assignment.worker, assignment.incarnation)
        self._checkpoints = Checkpoints(Path(assignment.run_dir))
        self._copier = ThreadPoolExecutor(1, "ntp-copy")
        self._writer = ThreadPoolExecutor(1, "ntp-write")
        device = trainer.model.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._planned: list[Callable[[], None]] = []
        self._copying: list[Future[None]] = []
        self._writing: Future[None] | None = None
        self._changes: dict[str, Any] = {}  # to the progress, if the next vote passes
        self._warned = False
        self.failed = False  # to write the planned snapshot
        self.blocked = False  # on a copy or a disk, which is no sign of a hang
        self.snapshot: m.Archive | None = None  # the latest begun
        if config.snapshot_every and assignment.incarnation == 0:
            snapshots.check_room(holdings.state_bytes() * assignment.local_workers)

    def plan(self, record: m.Record, progress: m.Progress, final: bool = False) -> None:
        """At the start of a step, or at the end of the loop. All workers decide alike."""
        self.abandon()
        step, last, worker = progress.step, progress.snapshot, self._assignment.worker
        geometry = self._holdings.model.geometry
        describe = functools.cache(self._trainer.describe)
        every = self._config.snapshot_every
        if every and (last is None or step - last.step >= (1 if final else every)):
            slot = 0 if last is None else 1 - last.slot
            archive = m.Archive(m.SNAPSHOT, step, progress.cursor, record.generation, slot)
            self.snapshot = self._changes["snapshot"] = archive
            first = record.layout.replicas[geometry.replica_of(worker)].workers[0] == worker
            description = describe() if first else None
            self._planned.append(lambda: self._snapshot(archive, description))
        every, saved = self._config.checkpoint.every, progress.saved_step
        if (every and step // every > saved // every) or (
            final and step > saved and (every or record.stop)
        ):
            self._changes["saved_step"] = step
            checkpoint = m.Archive(m.CHECKPOINT, step, progress.cursor, record.generation)
            share = contents.duty(geometry, record.layout, worker)
            text = describe() if share[REPLICATED] else None
            writers = len(record.layout.workers)
            self._planned.append(lambda: self._checkpoint(checkpoint, share, text, writers))

    def start(self) -> None:
        """Once this worker holds all of its share."""
        while self._planned:
            self._planned.pop(0)()

    def wait(self, durable: bool = False) -> None:
        """Until the live tensors may change; with `durable`, until the files are written too."""
        while self._copying:
            self._await(self._copying.pop())
        if durable:
            self._await(self._writing)

    def passed(self, progress: m.Progress, totals: m.Totals) -> m.Progress:
        changes, self._changes = self._changes, {}
        if totals.unsaved:  # the older snapshot is still the only whole one
            changes.pop("snapshot", None)
        return replace(progress, **changes)

    def abandon(self) -> None:
        self._planned, self._changes, self.failed = [], {}, False

    def restore(self, archive: m.Archive, share: Share) -> None:
        if archive.kind == m.SNAPSHOT:
            parts, where = snapshots.open_snapshot(self._channel.store, archive), "The snapshot"
        else:
            parts = self._checkpoints.open(archive)
            where = str(self._checkpoints.folder(archive.step))
        contents.restore(self._trainer, self._holdings, share, parts, where)

    def _await(self, work: Future[None] | None) -> None:
        self.blocked = True
        try:
            if work is not None:
                work.result()
        finally:
            self.blocked = False

    @functools.cached_property
    def _job(self) -> dict[str, Any]:
        return contents.identify(self._trainer)

    def _about(self, archive: m.Archive, described: bool) -> dict[str, Any]:
        about = {"step": archive.step, "cursor": archive.cursor, "generation": archive.generation}
        return {**about, **({"job": self._job} if described else {})}

    def _copy(self, job: Callable[[], None]) -> None:
        """On a GPU, on a stream of its own that follows the update."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream())

        def run() -> None:
            with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
                job()

        self._copying.append(self._copier.submit(run))

    def _snapshot(self, archive: m.Archive, description: bytes | None) -> None:
        pieces = list(contents.pieces(self._holdings, self._holdings.model.share, description))
        about = self._about(archive, description is not None)

        def write() -> None:
            try:
                with open(self._assignment.snapshots[archive.slot], "r+b", buffering=0) as file:
                    write_part(file.fileno(), pieces, about, checksums=False)
            except OSError as error:
                self.failed = True
                if not self._warned:
                    self._warned = True
                    self._channel.send(m.Saved(*self._who, archive, error=error.strerror))

        self._copy(write)

    def _checkpoint(
        self, archive: m.Archive, share: Share, description: bytes | None, writers: int
    ) -> None:
        self._await(self._writing)  # one is staged at a time
        live = list(contents.pieces(self._holdings, share, description))
        about = self._about(archive, description is not None)
        if description is not None:
            about["export"] = contents.export_plan(self._trainer)

        def stage() -> None:
            staged = [replace(p, values=p.values.to("cpu", copy=True)) for p in live]
            self._writing = self._writer.submit(self._write, archive, staged, about, writers)

        self._copy(stage)

    def _write(
        self, archive: m.Archive, pieces: list[Piece], about: dict[str, Any], writers: int
    ) -> None:
        folder, size, problem = self._checkpoints.partial(archive), 0, None
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / f"part-{self._assignment.worker:05d}.safetensors").open("wb") as file:
                size = write_part(file.fileno(), pieces, about, checksums=True)
                self._injector.reach("save")
                os.fsync(file.fileno())
        except OSError as error:
            problem = error.strerror
        self._channel.send(m.Saved(*self._who, archive, writers, size, problem))
