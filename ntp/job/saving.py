"""Takes snapshots and checkpoints, under the step whose starting state they hold.

State changes only after a vote, and a worker enters one only when its copies are made. So a passed
vote confirms a snapshot everywhere, and the other buffer is then free for the next. A checkpoint is
written only after that vote, which also carries the audit.
"""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any

import torch

from ntp.config.settings import Config
from ntp.control.protocol import messages as m
from ntp.control.protocol.due_work import DueWork
from ntp.control.service.assignment import Assignment
from ntp.control.service.channel import Channel
from ntp.faults.injector import Injector
from ntp.job.resuming import ScriptSetup
from ntp.layout.layout import Layout
from ntp.layout.units import REPLICATED, Holding
from ntp.parallel.saved_form import export_plan
from ntp.state.checksum import like
from ntp.state.live.holdings import Holdings
from ntp.state.storage import contents, frozen, snapshots
from ntp.state.storage.checkpoints import Checkpoints
from ntp.state.storage.mapping import Mapping
from ntp.state.storage.parts import FROZEN, STREAM_FORMAT, aligned, check_dtype, map_part
from ntp.state.storage.writing import StagedPart


class Saver:
    """Copies the state out under a step, and writes checkpoints once a vote has confirmed them."""

    def __init__(
        self,
        config: Config,
        assignment: Assignment,
        channel: Channel,
        holdings: Holdings,
        injector: Injector,
        setup: ScriptSetup,
    ) -> None:
        self._config, self._assignment, self._channel = config, assignment, channel
        self._optimizer, self._holdings, self._injector = holdings.optimizer, holdings, injector
        self._who, self._setup = assignment.who, setup
        self._checkpoints = Checkpoints(assignment.folder.path)
        self._copier = ThreadPoolExecutor(1, "ntp-copy")
        self._writer = ThreadPoolExecutor(1, "ntp-write")
        self._device = holdings.model.device
        self._module = torch.get_device_module(self._device)
        self._stream = self._module.Stream(priority=-1)  # its copies queue behind its checksums
        self._mappings: dict[int | None, Mapping] = {}
        self._planned: list[Callable[[], None]] = []
        self._copying: list[Future[None]] = []
        self._writing: Future[None] | None = None
        self._awaited_s = 0.0  # for that write
        self._staged: Callable[[], None] | None = None  # writes a checkpoint, or says why not
        self._snapshot_begun: m.Archive | None = None
        self._frozen_on_disk = -1, ""  # the generation of its latest part, and that one's digest
        self._warned: set[str] = set()
        self.failed = False  # to write the planned snapshot
        self.blocked = False  # on a copy or a disk, which is no sign of a hang
        for entry in holdings.model.entries:
            if config.snapshot_every or config.checkpoint.every:
                check_dtype(entry.name, entry.tensor)
        if config.snapshot_every and assignment.incarnation == 0:
            replicas = config.layout.replicas
            kept = min(config.layout.state_copies or replicas, replicas) / replicas
            snapshots.check_room(holdings.snapshot_bytes(kept) * assignment.host.count)
        with contextlib.suppress(OSError):  # the first snapshot reports it
            for slot in range(len(assignment.snapshots)):  # a replacement finds them full, and
                self._mapping(slot)  # registers them before the job waits for that

    def save_as_built(self) -> bool:
        """Before the first generation, so that no death in it loses a unit. True if that worked."""
        self._snapshot(m.AS_BUILT, self._optimizer.describe())
        self.wait()
        saved, self.failed = not self.failed, False
        return saved

    def plan(self, layout: Layout, due: DueWork) -> None:
        self.abandon()
        worker, describe = self._assignment.worker, functools.cache(self._optimizer.describe)
        if snapshot := due.snapshot:
            description = describe() if layout.group_of(worker).workers[0] == worker else None
            self._planned.append(lambda: self._snapshot(snapshot, description))
        if checkpoint := due.checkpoint:
            self._holdings.model.check_tensors()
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
            self._await(self._copying.pop(), None)
        if durable:
            self._await_disk(self._config.recovery.patience_s / 2)

    def confirm(self, unsaved: bool, announces: bool) -> None:
        """With `unsaved`, some worker has failed to take the snapshot."""
        if (snapshot := self._snapshot_begun) is not None:
            if unsaved:  # half a snapshot is of no use, and a returning worker needs the memory
                self._copy(functools.partial(self._release, snapshot.slot))
            elif announces:
                self._channel.facts.set_snapshot(snapshot)
        if self._staged is not None:
            self._staged()
        self.abandon()

    def abandon(self) -> None:
        self._planned, self._staged, self._snapshot_begun, self.failed = [], None, None, False

    def _await(self, work: Future[None], timeout_s: float | None) -> bool:
        self.blocked = True
        try:
            if done := bool(wait([work], timeout_s).done):
                work.result()
            return done
        finally:
            self.blocked = False

    def _await_disk(self, most_s: float) -> bool:
        """Returns whether no part is being written. Each is waited for only so long in all."""
        began = time.monotonic()
        done = self._writing is None or self._await(self._writing, max(0, most_s - self._awaited_s))
        self._awaited_s += time.monotonic() - began
        return done

    @functools.cached_property
    def _job(self) -> dict[str, Any]:
        return contents.identify(self._optimizer)

    def _about(self, archive: m.Archive, described: bool) -> dict[str, Any]:
        about = {"step": archive.step, "cursor": archive.cursor, "generation": archive.generation}
        if described and self._setup.cursors is not None:
            about["format"] = STREAM_FORMAT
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

    def _release(self, slot: int) -> None:
        with contextlib.suppress(OSError):
            self._mapping(slot).resize(0)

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
        changing, fixed = contents.pieces(self._holdings, self._holdings.stored, description)
        about, paths = self._about(archive, description is not None), self._assignment.snapshots
        self._snapshot_begun = archive

        def write() -> None:
            try:
                if digest := frozen.keep_in_memory(fixed, paths, archive.slot, self._mapping):
                    about[FROZEN] = digest
                map_part(mapping := self._mapping(archive.slot), changing, about)
                self._warn_if_unregistered(mapping)
            except OSError as error:
                self.failed = True
                self._warn("failed", m.Saved(*self._who, archive, error=_why(error)))

        self._copy(write)

    def _checkpoint(
        self, archive: m.Archive, share: Holding, description: bytes | None, writers: int
    ) -> None:
        def fail(why: str) -> None:
            failure = m.Saved(*self._who, archive, writers, error=why)
            self._staged = functools.partial(self._channel.send, failure)

        if not self._await_disk(self._config.recovery.hang_timeout_s):  # one is staged at a time
            return fail(f"the disk has yet to take worker {self._who[0]}'s part of the one before")
        changing, fixed = map(aligned, contents.pieces(self._holdings, share, description))
        about = self._about(archive, description is not None)
        if description is not None:
            model = self._holdings.model
            about |= {"export": export_plan(model.trained), "setup": self._setup.describe()}
            averages = self._optimizer.states.averages
            about["averaged"] = [e.name for e in model.parameters if e.tensor in averages]
            about |= {"structure": model.structure, "options": model.options}

        def stage() -> None:
            digest = frozen.digest_of(fixed)
            unwritten = [] if self._frozen_on_disk == (archive.generation, digest) else fixed
            live = aligned([*changing, *unwritten])
            try:
                mapping = self._mapping(None)
                mapping.resize(sum(piece.values.nbytes for piece in live))
            except OSError as error:
                return fail(_why(error))
            copies, sums = mapping.fill(0, [piece.values for piece in live])
            self._warn_if_unregistered(mapping)
            pairs = zip(live, copies, strict=True)
            staged = [replace(piece, values=like(copy, piece.values)) for piece, copy in pairs]
            part = StagedPart(staged, sums, about, digest, {piece.key for piece in unwritten})
            self._staged = functools.partial(self._begin_writing, archive, part, writers)

        self._copy(stage)

    def _begin_writing(self, archive: m.Archive, part: StagedPart, writers: int) -> None:
        def write() -> None:
            size, problem, self._frozen_on_disk = 0, None, (-1, "")
            try:
                reach = functools.partial(self._injector.reach, "save")
                size = part.write(self._checkpoints, archive, self._assignment.worker, reach)
                self._frozen_on_disk = archive.generation, part.digest
            except OSError as error:
                problem = _why(error)
            self._channel.send(m.Saved(*self._who, archive, writers, size, problem))

        self._writing, self._awaited_s = self._writer.submit(write), 0.0


def _why(error: OSError) -> str:
    return error.strerror or str(error) or type(error).__name__
