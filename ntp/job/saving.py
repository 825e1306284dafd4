"""Takes snapshots and checkpoints, under the step whose starting state they hold.

State changes only after a vote, and a worker enters one only when its copies are made. So a passed
vote confirms a snapshot everywhere, and the other buffer is then free for the next. A checkpoint is
written only after that vote, which also carries the audit.
"""

import contextlib
import errno
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ntp.config.settings import Config
from ntp.control.protocol import messages as m
from ntp.control.protocol.due_work import DueWork
from ntp.control.service.assignment import Assignment
from ntp.control.service.channel import Channel
from ntp.faults.injector import Injector
from ntp.layout.layout import Layout
from ntp.layout.units import REPLICATED, Holding
from ntp.state.checksum import checksum, flat_bytes, like
from ntp.state.live.holdings import Holdings
from ntp.state.storage import contents, remote, snapshots
from ntp.state.storage.checkpoints import Checkpoints
from ntp.state.storage.mapping import Mapping
from ntp.state.storage.parts import (
    LocalPart,
    Parts,
    StoredPiece,
    aligned,
    check_dtype,
    map_part,
    write_part,
)


class Saver:
    """Copies the state out under a step, and writes checkpoints once a vote has confirmed them."""

    def __init__(
        self,
        config: Config,
        assignment: Assignment,
        channel: Channel,
        holdings: Holdings,
        injector: Injector,
    ) -> None:
        self._config, self._assignment, self._channel = config, assignment, channel
        self._optimizer, self._holdings, self._injector = holdings.optimizer, holdings, injector
        self._who = assignment.who
        self._checkpoints = Checkpoints(Path(assignment.job_start.dir))
        self._copier = ThreadPoolExecutor(1, "ntp-copy")
        self._writer = ThreadPoolExecutor(1, "ntp-write")
        self._device = holdings.model.device
        self._module = torch.get_device_module(self._device)
        self._stream = self._module.Stream(priority=-1)  # its copies queue behind its checksums
        self._mappings: dict[int | None, Mapping] = {}
        self._planned: list[Callable[[], None]] = []
        self._copying: list[Future[None]] = []
        self._writing: Future[None] | None = None
        self._staged: Callable[[], None] | None = None  # writes a checkpoint
        self._warned: set[str] = set()
        self.failed = False  # to write the planned snapshot
        self.blocked = False  # on a copy or a disk, which is no sign of a hang
        for entry in holdings.model.entries:
            if config.snapshot_every or config.checkpoint.every:
                check_dtype(entry.name, entry.tensor)
        if config.snapshot_every and assignment.incarnation == 0:
            snapshots.check_room(holdings.state_bytes() * assignment.host.count)
        self._map_buffers()

    def plan(self, layout: Layout, due: DueWork) -> None:
        self.abandon()
        worker, describe = self._assignment.worker, functools.cache(self._optimizer.describe)
        if snapshot := due.snapshot:
            description = describe() if layout.group_of(worker).workers[0] == worker else None
            self._planned.append(lambda: self._snapshot(snapshot, description))
        if checkpoint := due.checkpoint:
            share = contents.duty(self._holdings.model.geometry, layout, worker)
            text, writers = describe() if share.weights[REPLICATED] else None, len(layout.seats)
            self._planned.append(lambda: self._checkpoint(checkpoint, share, text, writers))

    def start(self) -> None:
        """Begin the planned copies. This worker must hold all of its share by now."""
        while self._planned:
            self._planned.pop(0)()

    def wait(self, durable: bool = False) -> None:
        """Wait until the live tensors may change; with `durable`, until the files are written."""
        while self._copying:
            self._await(self._copying.pop())
        if durable:
            self._await(self._writing)

    def confirm(self) -> None:
        if self._staged is not None:
            self._writing = self._writer.submit(self._staged)
        self.abandon()

    def abandon(self) -> None:
        self._planned, self._staged, self.failed = [], None, False

    def restore(self, archive: m.Archive, record: m.Record) -> None:
        if archive.kind == m.SNAPSHOT:
            parts, where = self._open_snapshot(archive, record), "The snapshot"
        else:
            parts = self._checkpoints.open(archive)
            where = str(self._checkpoints.folder(archive.step))
        wanted = record.layout.holding(self._holdings.model.geometry, self._assignment.worker)
        contents.restore(self._holdings, wanted, parts, where)

    def _open_snapshot(self, archive: m.Archive, record: m.Record) -> Parts:
        """The nearest copy is read, so that the audit which follows compares independent ones."""
        worker, barred = self._assignment.worker, dict(record.barred)
        own, job = self._assignment.host, self._assignment.job_start.job
        peers = set(record.layout.group_of(worker).workers)
        hosts = [h for h in self._channel.facts.hosts() if h.first not in (own.first, *record.away)]
        hosts.sort(key=lambda host: peers.isdisjoint(host.workers))
        near = sorted(
            own.workers, key=lambda w: (barred.get(w) == m.QUARANTINED, w != worker, w not in peers)
        )
        local = map(LocalPart, snapshots.paths(self._channel.store, near, archive.slot))
        timeout_s = self._config.recovery.host_s
        far = (part for h in hosts for part in remote.parts_of(h, job, archive.slot, timeout_s))
        identity = {"step": archive.step, "generation": archive.generation}
        return Parts(local, identity, far)

    def _await(self, work: Future[None] | None) -> None:
        self.blocked = True
        try:
            if work is not None:
                work.result()
        finally:
            self.blocked = False

    @functools.cached_property
    def _job(self) -> dict[str, Any]:
        return contents.identify(self._optimizer)

    def _about(self, archive: m.Archive, described: bool) -> dict[str, Any]:
        about = {"step": archive.step, "cursor": archive.cursor, "generation": archive.generation}
        return {**about, **({"job": self._job} if described else {})}

    def _copy(self, job: Callable[[], None]) -> None:
        """Runs in the copier's thread and stream, after the last update."""
        self._stream.wait_stream(self._module.current_stream(self._device))

        def run() -> None:
            self._module.set_device(self._device)
            with self._module.stream(self._stream):
                job()

        self._copying.append(self._copier.submit(run))

    def _mapping(self, slot: int | None) -> Mapping:
        """A snapshot's buffer, or with None the one in which checkpoints wait for the disk."""
        if slot not in self._mappings:
            if slot is None:
                fd = os.memfd_create("ntp-checkpoint")
            else:
                fd = os.open(self._assignment.snapshots[slot], os.O_RDWR)
            self._mappings[slot] = Mapping(fd, self._device)
        return self._mappings[slot]

    def _map_buffers(self) -> None:
        """A replacement finds them full, and registers them before the job waits for that."""
        with contextlib.suppress(OSError):  # the first snapshot reports it
            for slot in range(len(self._assignment.snapshots)):
                self._mapping(slot)

    def _warn(self, kind: str, message: m.Message) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            self._channel.send(message)

    def _warn_if_unregistered(self, mapping: Mapping) -> None:
        if mapping.refusal is not None and self._who[0] == self._assignment.host.first:
            warning = (
                f"the host of worker {self._who[0]} saves slowly, as the driver cannot register "
                f"its memory ({mapping.refusal}). Raise `ulimit -l`, or give the container IPC_LOCK"
            )
            self._warn("unregistered", m.Remark(warning))

    def _snapshot(self, archive: m.Archive, description: bytes | None) -> None:
        pieces = list(contents.pieces(self._holdings, self._holdings.stored, description))
        about = self._about(archive, description is not None)

        def write() -> None:
            try:
                map_part(mapping := self._mapping(archive.slot), pieces, about)
                self._warn_if_unregistered(mapping)
            except OSError as error:
                self.failed = True
                self._warn("failed", m.Saved(*self._who, archive, error=error.strerror))

        self._copy(write)

    def _checkpoint(
        self, archive: m.Archive, share: Holding, description: bytes | None, writers: int
    ) -> None:
        self._await(self._writing)  # one is staged at a time
        live = aligned(contents.pieces(self._holdings, share, description))
        about = self._about(archive, description is not None)
        if description is not None:
            about["export"] = contents.export_plan(self._optimizer)

        def stage() -> None:
            try:
                mapping = self._mapping(None)
                mapping.resize(sum(piece.values.nbytes for piece in live))
            except OSError as error:
                failure = m.Saved(*self._who, archive, writers, error=error.strerror)
                self._staged = functools.partial(self._channel.send, failure)
                return
            copies, sums = mapping.fill(0, [piece.values for piece in live])
            self._warn_if_unregistered(mapping)
            staged = [
                replace(piece, values=like(copy, piece.values))
                for piece, copy in zip(live, copies, strict=True)
            ]
            self._staged = functools.partial(self._write, archive, staged, sums, about, writers)

        self._copy(stage)

    def _write(
        self,
        archive: m.Archive,
        pieces: list[StoredPiece],
        sums: list[int],
        about: dict[str, Any],
        writers: int,
    ) -> None:
        folder, worker = self._checkpoints.partial(archive), self._assignment.worker
        size, problem = 0, None
        try:
            if [int(checksum(flat_bytes(piece.values))) for piece in pieces] != sums:
                garbled = f"worker {worker}'s part was garbled on its way from the device"
                raise OSError(errno.EIO, garbled)
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / f"part-{worker:05d}.safetensors").open("wb") as file:
                size = write_part(file.fileno(), pieces, about)
                self._injector.reach("save")
                os.fsync(file.fileno())
        except OSError as error:
            problem = error.strerror
        self._channel.send(m.Saved(*self._who, archive, writers, size, problem))
