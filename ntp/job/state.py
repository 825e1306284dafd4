"""A worker's training state, as the commit protocol acts on it. `State` describes each method."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ntp.comm.mesh import Mesh
from ntp.config.settings import Config
from ntp.control.protocol import messages as m
from ntp.control.protocol.commits import witnesses
from ntp.control.protocol.due_work import DueWork
from ntp.control.protocol.interfaces import Ballot, State
from ntp.control.service.client import ControllerClient
from ntp.errors import UsageError
from ntp.faults.injector import Injector
from ntp.job import agreement
from ntp.job.checks import Checks
from ntp.job.generation import Generation, OpenReads
from ntp.job.membership import Membership
from ntp.job.profiling import phase
from ntp.job.resuming import Restorer
from ntp.job.saving import Saver
from ntp.job.stopwatch import CHECKPOINT, EVALUATION, LOOP, RECOVERY, SAVING, Stopwatch
from ntp.job.vote import Vote
from ntp.job.whole_tensors import prepare_whole_tensors
from ntp.layout.units import Holding
from ntp.state.live.edits import EDITED_IN_TRANSFER
from ntp.state.live.holdings import Holdings
from ntp.state.storage.parts import UnreadableError
from ntp.state.transfer.averaged import averaged
from ntp.state.transfer.chunks import Corrupt
from ntp.state.transfer.refresh import CHANGED_LATE

_WORTH_A_LINE_S = 0.05


class TrainingState(State[Generation]):
    def __init__(
        self,
        config: Config,
        holdings: Holdings,
        saver: Saver,
        restorer: Restorer,
        mesh: Mesh,
        client: ControllerClient,
        stopwatch: Stopwatch,
        injector: Injector,
        clip: float | None,
        open_reads: OpenReads | None,
    ) -> None:
        self._open_reads = open_reads
        self.holdings, self.saver, self._restorer = holdings, saver, restorer
        self.model, self.optimizer = holdings.model, holdings.optimizer
        self._config, self._mesh, self._client = config, mesh, client
        self._stopwatch, self._injector, self._clip = stopwatch, injector, clip
        self._record = m.Record()
        self._generation: Generation | None = None
        self._unreadable = False  # the archive to restore could not be read
        self._objects: bytes | None = None  # the user's, as they were when the open step began
        self._digests: dict[str, float] = {}  # of those, for the next vote
        self.between_steps = False  # a step has committed, and the loop's body has yet to end

    def begin_step(self) -> None:
        """Note what a step changes before its vote: the user's objects, and the buffers."""
        self._objects, self.between_steps = self.optimizer.save_objects(), False
        self.holdings.buffers.remember()

    def keep_step(self) -> None:
        self._objects, self.between_steps = None, True

    def undo_unless_kept(self) -> None:
        objects, self._objects = self._objects, None
        if objects is not None:
            self.optimizer.clear_gradients()
            self.optimizer.load_objects(objects)
            self.holdings.buffers.roll_back()

    def take_up(self, record: m.Record) -> Generation:
        self.holdings.buffers.follow()
        self.holdings.note_update(record.progress.totals.used)
        with self._stopwatch.on(RECOVERY):
            if record.restore is not None and self._mesh.worker in record.layout.seats:
                try:
                    self._restorer.restore(record.restore, record)
                except UnreadableError as error:
                    self._unreadable = True
                    self._mesh.fail(str(error))
            self._generation = Generation(
                record, self._mesh, self.holdings, self._config, self._injector, self._open_reads
            )
        return self._generation

    def save(self, due: DueWork) -> None:
        assert self._generation is not None
        if self.optimizer.alike:
            unsure = self._record.saves_only and self.between_steps and self._record.restore is None
            self._digests = agreement.digest_sums(self.optimizer.digest_objects(), unsure)
        with self._stopwatch.on(CHECKPOINT):
            if self._objects is None:
                self.holdings.buffers.remember()
            self.saver.plan(self._record.layout, due)
            if self._generation.transfer is None:
                self.saver.start()

    def prepare(
        self,
        due: DueWork,
        progress: m.Progress,
        sums: Mapping[str, Tensor] | None = None,
        used: Iterable[bool] = (),
        corrupt: Corrupt | None = None,
        figures: Mapping[str, Tensor] | None = None,
    ) -> Ballot:
        """`sums` are named as in `Totals`. Here is a step's one read from the device."""
        generation, mesh, record = self._generation, self._mesh, self._record
        assert generation is not None
        self.holdings.buffers.follow()
        transfer, checks = generation.transfer, Checks([] if corrupt is None else [corrupt])
        generation.refresh.finish()
        if transfer is not None:
            with self._stopwatch.on(RECOVERY), phase("transfer"):
                transfer.finish()
            checks.transfers.append(transfer.corrupt)
        edits = generation.edits.counts()
        if used:  # only now, since a trial lends the parameters other tensors
            self.optimizer.examine()
            used = self.optimizer.with_filled(used)
        # Under a transfer too, since one failed checksum does not say which end is at fault.
        if due.audit or (self._config.audit.every and record.is_moving(progress)):
            with phase("audit"):
                checks.test_links(mesh, record.layout, progress.votes)
                if due.audit:
                    checks.compare_copies(generation.fingerprints)
        with phase("read"):
            is_step = bool(used)
            sums = sums or {"loss": torch.zeros((), dtype=torch.float64, device=mesh.device)}
            figures, late = figures or {}, generation.refresh.late_changes
            values, evidence, skew = checks.read([*edits, *sums.values(), *figures.values(), *late])
            (edited, bypassed), values = values[: len(edits)] or (0, 0), values[len(edits) :]
            numbers, rest = values[: len(sums)], iter(values[len(sums) :])
            named, late_changes = tuple(zip(figures, rest, rest, strict=False)), list(rest)
        mesh.check_results()
        if any(late_changes):
            raise UsageError(CHANGED_LATE)
        usual = is_step and not (due.audit or due.checkpoint) and math.isfinite(sum(numbers))
        if not (usual or evidence.garbled):
            generation.refresh.check_weights()  # or the audit would blame the device
        if transfer is not None and not evidence.bad_transfers:
            self.holdings.filled()
            generation.transfer = None
        with self._stopwatch.on(CHECKPOINT), phase("save"):
            if generation.transfer is None:
                self.saver.start()
            self.saver.wait()
        totals = m.Totals(
            **dict(zip(sums, numbers, strict=True)),  # type: ignore[arg-type]
            **self._digests,  # type: ignore[arg-type]
            received_bytes=0 if transfer is None else transfer.received_bytes,
            unsaved=self.saver.failed,
            garbled=evidence.garbled,
            skew=skew,
            watchers=bool(edits) or progress.totals.edits or progress.totals.bypasses_masters,
            editors=bool(edited) or progress.totals.edits,
            bypassers=bool(bypassed) or progress.totals.bypasses_masters,
            used="".join("1" if bit else "0" for bit in used),
            figures=named,
        )
        self.optimizer.updates, self.optimizer.always_compares = {}, bool(totals.bypassers)
        if used and self.optimizer.has_whole:
            with phase("update"):
                where = generation, record.layout, mesh
                prepare_whole_tensors(self.optimizer, *where, totals, self._clip)
        return Ballot(totals, evidence, expected=tuple(x[0] for x in progress.totals.figures))

    def averaged(self, wanted: bool) -> contextlib.AbstractContextManager[None]:
        """Inside a call between steps: the weights are their moving average, if that is wanted."""
        assert self._generation is not None
        self._generation.refresh.finish()
        if not wanted:
            return contextlib.nullcontext()
        return averaged(self.optimizer, self._generation.new_refresh)

    def tally(self, ballot: Ballot, pause: bool) -> m.Totals:
        assert self._generation is not None
        host, firsts = self._generation.host_group, self._generation.firsts_group
        _, whole_s = ballot.times
        with phase("vote"):
            vote = Vote(ballot, pause, self._stopwatch, host, firsts)
            if ballot.is_step:
                self._injector.reach("vote")
            totals, times = vote.result()
        if self.optimizer.alike and not totals.corrupt:
            agreement.check_objects(totals, self.optimizer.alike)
        if totals.edits and self._generation.edits.forbidden and not totals.corrupt:
            raise UsageError(EDITED_IN_TRANSFER)
        if whole_s and host.rank == 0:
            self._client.send(m.Timed(*self._client.who, self._record.generation, times, whole_s))
        return totals

    def settle(self, ballot: Ballot, totals: m.Totals) -> None:
        assert self._generation is not None
        self.holdings.settle()
        self._mesh.read_with(None)
        self._generation.edits.settle(ballot.is_step)
        self.holdings.note_update(totals.used)
        self._generation.refresh.begin(self.holdings.stale)
        self.saver.confirm(totals.unsaved, self._mesh.worker in witnesses(self._record.layout))
        self._digests = {}
        if not ballot.is_step:
            causes = {EVALUATION: EVALUATION, SAVING: CHECKPOINT}
            self._log_interlude(causes.get(self._stopwatch.cause, RECOVERY))

    def await_disk(self) -> None:
        self.saver.wait(durable=True)

    def build_ahead(self, record: m.Record, on_done: Callable[[dict[str, int]], None]) -> None:
        proposal, geometry, worker = record.proposal, self.model.geometry, self._mesh.worker
        assert proposal is not None
        by_ucx = self._config.reshard.transport == "ucx"  # even if this record's moves fell back
        now = Membership(geometry, record.layout, record.moves, worker, record.by_ucx).keys
        then = Membership(geometry, proposal.layout, proposal.moves, worker, by_ucx).keys
        self._mesh.build_ahead(f"{record.generation + 1}/{proposal.number}", then - now, on_done)

    def fill_report(self, report: m.Report) -> m.Report:
        if report.at_boundary and self._stopwatch.own_s(LOOP) > _WORTH_A_LINE_S:
            self._log_interlude(RECOVERY)  # the user's time, which is no part of the incident
        groups = self._mesh.quiesce()
        self.saver.wait()
        held = self.holdings.held
        return replace(
            report,
            held=None if held == self.model.geometry.built_by(report.worker) else held,
            item_bytes=self.holdings.item_bytes(),
            groups=tuple((name, *counts) for name, counts in groups.items()),
            unreadable=self._unreadable,
        )

    def drop_generation(self, successor: m.Record) -> None:
        if self._generation is not None:
            self._generation.close()
        self._record, self._generation, self._unreadable = successor, None, False
        self.saver.abandon()
        self._digests = {}
        if successor.saves_only:  # and so no open step will be left in the usual way
            self.undo_unless_kept()
        if (share := dict(successor.resets).get(self._mesh.worker)) is not None:
            self.holdings.reset(Holding.of(share))
        self._stopwatch.reset()

    def _log_interlude(self, cause: str) -> None:
        """Say how the time since the last vote was spent, since no step's line will."""
        spent, record = tuple(self._stopwatch.lap(cause).items()), self._record
        if self._mesh.worker == min(witnesses(record.layout), default=None):
            self._client.send(m.Interlude(*self._client.who, record.generation, time.time(), spent))
