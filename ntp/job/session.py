"""A worker's side of the commit protocol.

- Every call that all workers make ends with a vote, and its effect is applied only by `on_pass`.
- A halted worker reports what it finished and what it holds. Then it obeys only the verdict: if
  that is one vote ahead, it runs `on_pass` in the old layout; otherwise the call is repeated.
- The new layout is taken up later, by `adopt`, at the start of the next such call.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ntp.comm.mesh import Mesh
from ntp.comm.transport import Network
from ntp.config.errors import Interrupted, InvariantError
from ntp.config.settings import Config
from ntp.control import messages as m
from ntp.control.channel import Channel
from ntp.control.commits import witnesses
from ntp.control.explain import LEFT_ALONE
from ntp.control.link import JobEnded, Link
from ntp.faults.injector import Injector
from ntp.hardware.device import memory_bytes
from ntp.job.generation import Generation
from ntp.job.heartbeat import leave_evicted, start_heartbeat
from ntp.job.saving import Saver
from ntp.job.vote import vote
from ntp.launcher.spawn import Assignment
from ntp.state.holdings import Holdings
from ntp.state.parts import UnreadableError
from ntp.state.trainer import Trainer

OnPass = Callable[[m.Totals], None]


class Session:
    def __init__(
        self, config: Config, assignment: Assignment, channel: Channel, device: torch.device
    ) -> None:
        self.config = config
        self.worker = assignment.worker
        self._assignment = assignment
        self._who = (assignment.worker, assignment.incarnation)
        recovery = config.recovery
        network = Network(recovery.backstop_s, assignment.loopback, recovery.hang_timeout_s)
        self.mesh = Mesh(self.worker, device, network, assignment.address.connect)
        self._call_votes: int | None = None  # the count when the present call began
        self._link = Link(channel, self._hear)
        claim = functools.partial(self._link.claim_fault, config.faults.inject, *self._who)
        self.injector = Injector(config, self.worker, assignment.launched, claim)
        self.record = m.Record()  # the one obeyed; the link may have a later one
        self.progress = m.Progress()
        self.active = False
        self.is_leader = self._who == (0, 0)
        self.recovering_s = 0.0  # in total
        self._generation: Generation | None = None
        self._on_pass: OnPass | None = None
        self._last_step: m.StepResult | None = None
        self._unreadable = False
        start_heartbeat(channel, self._who, recovery.beat_s, self._pulse)

    def join(self, trainer: Trainer, shape: m.JobShape) -> None:
        self.trainer, self.holdings = trainer, Holdings(trainer)
        self.saver = Saver(
            self.config, self._assignment, self._link.channel, trainer, self.holdings, self.injector
        )
        gib = self.config.layout.memory_gib
        limit = memory_bytes(self.mesh.device) if gib is None else int(gib * 2**30)
        chunk_bytes = self.config.reshard.chunk_bytes
        memory = None if limit is None else self.holdings.memory(limit, chunk_bytes)
        digests = self.holdings.digests(trainer.model.geometry.column_of(self.worker))
        self._link.channel.send(
            m.Ready(*self._who, shape, digests, self.holdings.item_bytes(), memory)
        )
        self._obey(self._link.wait(lambda r: self._who in r.members, None, "a place"))

    def await_turn(self, steps_remain: bool) -> None:
        """Between steps: return when this worker is in a generation that may run."""
        while True:
            if not self.active:
                self._stand_by(at_boundary=True)
            elif self.mesh.halted or (steps_remain and self._pause_due):
                self.recover(at_boundary=steps_remain)
            else:
                return

    def adopt(self, overlap: bool = False) -> Generation:
        """Take up the present layout, if that is still to do. May raise `Interrupted`.

        Without `overlap` the transfer is complete on return, and the old copies are freed.
        """
        self.mesh.check()
        if self._generation is None:
            self.is_leader = self.record.leader == self.worker
            if self.active and self.record.restore is not None:
                self._restore(self.record.restore)
            self._generation = Generation(
                self.record, self.mesh, self.trainer, self.holdings, self.config, self.injector
            )
        unsettled = self.record.moves and self.progress.votes == self.record.progress.votes
        if self.active and unsettled and not overlap:
            self.needs_all()
            self.vote(lambda _: None)
        return self._generation

    def save_if_due(self, final: bool = False) -> None:
        assert self._generation is not None
        self.saver.plan(self.record, self.progress, final)
        if self._generation.transfer is None:
            self.saver.start()
        if final:
            self.saver.wait(durable=True)

    def needs_all(self) -> None:
        """From here to the next vote, it is a mistake for any worker to have left `train`."""
        self._call_votes = self.progress.votes
        self._check_company(self._link.record)

    def runs(self, generation: Generation) -> bool:
        return generation is self._generation

    @torch.inference_mode(False)  # a reshard makes tensors that later steps update
    def call(self, work: Callable[[Generation, OnPass], None], on_pass: OnPass) -> bool:
        """Repeat `work` through faults until its vote passes. False if this worker is parked."""
        passed = False

        def note(totals: m.Totals) -> None:
            nonlocal passed
            passed = True
            on_pass(totals)

        while not passed:
            try:
                generation = self.adopt()
                if not self.active:
                    return False
                self.needs_all()
                work(generation, note)
            except Interrupted:
                if not self.active:
                    return False
                self.recover()
        return True

    def vote(
        self,
        on_pass: OnPass,
        sums: Sequence[Tensor] = (),
        used: Sequence[bool] = (),
        corrupt: Tensor | None = None,
    ) -> None:
        """`sums` are the leading fields of `Totals`: a step's one read from the device."""
        generation = self._generation
        assert generation is not None
        transfer, received_bytes = generation.transfer, 0
        zero = torch.zeros((), dtype=torch.float64, device=self.mesh.device)
        corrupt = zero if corrupt is None else corrupt
        if transfer is not None:
            transfer.finish()
            corrupt, received_bytes = corrupt + transfer.corrupt, transfer.received_bytes
        values = [corrupt, *sums, *[zero] * (4 - len(sums))]
        bad, *numbers = torch.stack([value.to(torch.float64) for value in values]).tolist()
        self.mesh.settle()
        if bad:
            self.mesh.fail(f"{bad:.0f} transferred messages failed their checksums")
        if transfer is not None:
            self.holdings.filled()
            generation.transfer = None
            self.saver.start()
        self.saver.wait()
        squared_norm, loss, weight, tokens = numbers
        pause = self._link.record.state == m.PAUSE
        bits = "".join("1" if bit else "0" for bit in used)
        ballot = m.Totals(
            squared_norm, loss, weight, tokens, received_bytes, pause, self.saver.failed, bits
        )
        self.injector.reach("commit")
        self._on_pass = on_pass
        cast = functools.partial(self.injector.reach, "vote")
        self._pass(vote(ballot, generation.host_group, generation.firsts_group, cast))

    def committed(self, result: m.StepResult) -> None:
        self._last_step = result
        step, cursor = result.step + 1, self.progress.cursor + result.samples
        self.progress = replace(self.progress, step=step, cursor=cursor)
        self.injector.step, self.injector.stepping = step, False
        if self.worker in witnesses(self.record.layout):
            self._link.channel.send(m.Committed(*self._who, result, self.progress.snapshot))

    def recover(self, at_boundary: bool = False) -> None:
        began, self._call_votes = time.monotonic(), None
        groups = self.mesh.quiesce()
        self.saver.wait()
        geometry, held = self.holdings.model.geometry, self.holdings.held
        self._link.channel.send(
            m.Report(
                *self._who,
                generation=self.record.generation,
                progress=self.progress,
                held=None if held == geometry.home_of(self.worker) else held,
                at_boundary=at_boundary,
                item_bytes=self.holdings.item_bytes(),
                groups=tuple((name, *counts) for name, counts in groups.items()),
                error=self.mesh.error,
                last_step=self._last_step,
                snapshot=self.saver.snapshot,
                unreadable=self._unreadable,
            )
        )
        # A parked worker reports at once, but a pause comes only at the end of a step.
        timeout_s = 2 * self.config.recovery.backstop_s if self.active else None
        left = self.record.generation
        record = self._link.wait(lambda r: r.generation > left, timeout_s, "a verdict")
        self.recovering_s += time.monotonic() - began
        if self._who not in record.members:
            raise JobEnded  # evicted
        if self.active and record.progress.votes > self.progress.votes:
            self._pass(record.progress.totals)
        self._obey(record)

    def finish(self) -> None:
        """`train` has returned. Others may still need this worker's word on the last vote."""
        if self.record.generation >= 0:
            self.saver.wait(durable=True)
        self._link.channel.send(m.Finished(*self._who, self.progress.votes, self._last_step))
        if self.record.generation < 0:
            self._link.wait(lambda _: False, None, "the end")
        while True:
            self._stand_by(at_boundary=False)

    @property
    def _pause_due(self) -> bool:
        """A vote of this generation has agreed to pause."""
        return self.progress.totals.pause and self.progress.votes > self.record.progress.votes

    def _restore(self, archive: m.Archive) -> None:
        geometry = self.holdings.model.geometry
        replica = self.record.layout.replicas[geometry.replica_of(self.worker)]
        try:
            self.saver.restore(archive, replica.share(geometry, self.worker))
        except UnreadableError as error:
            self._unreadable = True
            self.mesh.fail(str(error))

    def _stand_by(self, at_boundary: bool) -> None:
        if not self.active:
            with contextlib.suppress(Interrupted):
                self.adopt()
        if self.mesh.error is None:
            self._link.wait(lambda r: r.state != m.RUN or self._is_later(r), None, "news")
        if self._is_later(self._link.record):
            raise JobEnded  # evicted
        self.recover(at_boundary)

    def _is_later(self, record: m.Record) -> bool:
        return record.generation > self.record.generation

    def _pass(self, totals: m.Totals) -> None:
        on_pass, self._on_pass, self._call_votes = self._on_pass, None, None
        if on_pass is None:
            raise InvariantError(f"vote {self.progress.votes} passed without worker {self.worker}")
        self.holdings.settle()
        progress = self.saver.passed(self.progress, totals)
        self.progress = replace(progress, votes=progress.votes + 1, totals=totals)
        on_pass(totals)

    def _obey(self, record: m.Record) -> None:
        if self._generation is not None:
            self._generation.close()
        self._generation = self._on_pass = self._last_step = None
        self._unreadable = False
        self.saver.abandon()
        yields = self.progress.yields if self.active else record.progress.yields
        self.record, self.progress = record, replace(record.progress, yields=yields)
        self.active = self.worker in record.layout.workers
        self.injector.step = record.progress.step
        if (held := dict(record.resets).get(self.worker)) is not None:
            self.holdings.reset(held)
        self.mesh.begin(record.generation, record.keep)

    def _pulse(self) -> tuple[object, str | None, bool]:
        events, group = self.mesh.pulse()
        steady = self.injector.stepping and self.progress.step > self.record.progress.step
        steady = steady and not self.saver.blocked
        return (events, self.progress.votes), self._link.awaited or group, steady

    def _hear(self, record: m.Record) -> None:
        """Runs in the link's thread."""
        if self._who in record.evicted:
            leave_evicted(self._assignment.run_dir, self._who)
        if record.state == m.HALT:
            self.mesh.halt(record.generation)
        self._check_company(record)

    def _check_company(self, record: m.Record) -> None:
        votes = self._call_votes
        if votes is not None and record.final_votes is not None and votes >= record.final_votes:
            self._link.channel.send(m.Failed(LEFT_ALONE, 2))
