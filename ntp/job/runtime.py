"""The commit protocol of `Member`, carried out with real tensors and groups."""

import functools
import os
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ntp.comm.mesh import Mesh
from ntp.comm.store import LOOPBACK
from ntp.comm.transport import Network
from ntp.config.settings import Config, Fault
from ntp.control.protocol import messages as m
from ntp.control.protocol.commits import witnesses
from ntp.control.protocol.due_work import DueWork
from ntp.control.protocol.member import Member, OnPass
from ntp.control.service.channel import Channel
from ntp.control.service.client import ControllerClient
from ntp.faults.injector import Injector, flip_bit
from ntp.hardware.device import memory_bytes
from ntp.hardware.timer import Timer
from ntp.job.checks import Checks
from ntp.job.flops import count_flops
from ntp.job.generation import Generation
from ntp.job.heartbeat import leave_evicted, start_heartbeat
from ntp.job.membership import Membership
from ntp.job.meter import Meter
from ntp.job.pace import Pace
from ntp.job.profiling import phase
from ntp.job.saving import Saver
from ntp.job.stopwatch import CHECKPOINT, EVALUATION, LOOP, RECOVERY, SAVING, Stopwatch
from ntp.job.vote import vote
from ntp.launcher.rendezvous import supervisor_pids
from ntp.launcher.spawn import Assignment
from ntp.state.live.holdings import Holdings
from ntp.state.live.optimizer import ShardedOptimizer
from ntp.state.storage.parts import UnreadableError
from ntp.state.transfer.reshard import Corrupt

_WORTH_A_LINE_S = 0.05


class Runtime(Member[Generation]):
    def __init__(
        self,
        config: Config,
        assignment: Assignment,
        channel: Channel,
        device: torch.device,
        nvlink: str,
    ) -> None:
        who, recovery = (assignment.worker, assignment.incarnation), config.recovery
        address: str | None = assignment.host.address
        if address != LOOPBACK and os.environ.get("GLOO_SOCKET_IFNAME"):
            address = None
        network = Network(recovery.backstop_s, address, recovery.hang_timeout_s)
        self.mesh = Mesh(assignment.worker, device, network, assignment.address.connect)
        self._link = ControllerClient(channel)
        super().__init__(config, who, self._link, self.mesh)
        self._assignment, self._nvlink = assignment, nvlink
        self.run_dir = assignment.job_start.dir
        self.pace = Pace(config, channel, self.worker, device)
        claim = functools.partial(self._link.claim_fault, who)
        self.injector = Injector(
            config, self.worker, assignment.job_start.time, claim, self._damage
        )
        on_cpu = device.type == "cpu"
        self.stopwatch = Stopwatch(Timer(device, paced=False).mark if on_cpu else time.monotonic)
        self.recovering_s = 0.0  # in total
        self.stepping = False  # inside `with step:`, until it commits
        self._link.listen(self.hear)
        start_heartbeat(channel, who, recovery.beat_s, self._pulse)

    def join(self, trainer: ShardedOptimizer, shape: m.JobShape) -> None:
        self.trainer, self.holdings = trainer, Holdings(trainer)
        self.saver = Saver(
            self.config, self._assignment, self._link.channel, trainer, self.holdings, self.injector
        )
        gib = self.config.layout.memory_gib
        limit = memory_bytes(self.mesh.device) if gib is None else int(gib * 2**30)
        chunk_bytes = self.config.reshard.chunk_bytes
        memory = None if limit is None else self.holdings.memory(limit, chunk_bytes)
        digests = self.holdings.digests(trainer.model.geometry.column_of(self.worker))
        sizes, host = self.holdings.item_bytes(), self._assignment.host.first
        flops = count_flops(trainer.model)
        self.enrol(m.Ready(*self._who, shape, digests, sizes, memory, host, self._nvlink, flops))

    def goodput(self) -> float:
        return self._link.channel.goodput()

    def vote(
        self,
        on_pass: OnPass,
        sums: Sequence[Tensor] = (),
        used: Sequence[bool] = (),
        corrupt: Corrupt | None = None,
        meter: Meter | None = None,
    ) -> None:
        """`sums` are the leading fields of `Totals`. Here is a step's one read from the device."""
        generation = self._generation
        assert generation is not None
        transfer, received_bytes = generation.transfer, 0
        checks = Checks([] if corrupt is None else [corrupt])
        if transfer is not None:
            with self.stopwatch.on(RECOVERY), phase("transfer"):
                transfer.finish()
            checks.transfers.append(transfer.corrupt)
            received_bytes = transfer.received_bytes
        # Under a transfer too, since one failed checksum does not say which end is at fault.
        if self._due.audit or (self.config.audit.every and self._moving):
            with phase("audit"):
                checks.test_links(self.mesh, self.record.layout, self.progress.votes)
        if self._due.audit:
            with phase("audit"):
                checks.compare_copies(generation.fingerprints)
        zero = torch.zeros((), dtype=torch.float64, device=self.mesh.device)
        with phase("read"):
            numbers, evidence, skew = checks.read([*sums, *[zero] * (4 - len(sums))])
        self.mesh.settle()
        if transfer is not None and not evidence.bad_transfers:
            self.holdings.filled()
            generation.transfer = None
        with self.stopwatch.on(CHECKPOINT), phase("save"):
            if generation.transfer is None:
                self.saver.start()
            self.saver.wait()
        squared_norm, loss, weight, tokens = numbers
        ballot = m.Totals(
            *(squared_norm, loss, weight, tokens, received_bytes),
            unsaved=self.saver.failed,
            garbled=evidence.garbled,
            skew=skew,
            used="".join("1" if bit else "0" for bit in used),
        )

        def tally(pause: bool) -> m.Totals:
            cast = functools.partial(self.reach, "vote")
            groups = generation.host_group, generation.firsts_group
            own_s, whole_s = (0.0, 0.0) if meter is None else meter.read()
            with phase("vote"):
                totals, times = vote(
                    replace(ballot, pause=pause), own_s, self.stopwatch, *groups, cast
                )
            settled = self.progress.step > self.record.progress.step  # past a layout's first step
            if whole_s and settled and groups[0].rank == 0:
                self._link.send(m.Timed(*self._who, self.record.generation, tuple(times), whole_s))
            return totals

        self.reach("commit")
        self._cast(on_pass, evidence, tally)

    def reach(self, phase: str) -> None:
        """A moment of a step at which a fault may be injected."""
        if self.stepping:
            self.injector.reach(phase)

    def committed(self, result: m.StepResult) -> None:
        super().committed(result)
        self.injector.step, self.stepping = self.progress.step, False

    def hear(self, record: m.Record) -> None:
        if self._who in record.evicted:
            leave_evicted(self._assignment.job_start.dir, self._who)
        super().hear(record)

    def _pass(self, totals: m.Totals) -> None:
        step = self.progress.step
        super()._pass(totals)
        if self.progress.step == step:
            cause = {EVALUATION: EVALUATION, SAVING: CHECKPOINT}.get(self.stopwatch.cause, RECOVERY)
            self._log_interlude(self.stopwatch.lap(cause))

    def _log_interlude(self, spent: dict[str, float]) -> None:
        if self.active and self.worker == min(witnesses(self.record.layout)):
            generation = self.record.generation
            self._link.send(m.Interlude(*self._who, generation, time.time(), tuple(spent.items())))

    def _obey(self, record: m.Record) -> None:
        super()._obey(record)
        self.stopwatch.reset()

    def _close_loop(self, count: int) -> bool:
        with self.stopwatch.on(SAVING):
            return super()._close_loop(count)

    def _take_up(self) -> Generation:
        with self.stopwatch.on(RECOVERY):
            return self._form()

    def _form(self) -> Generation:
        if self.active and self.record.restore is not None:
            try:
                self.saver.restore(self.record.restore, self.record)
            except UnreadableError as error:
                self._unreadable = True
                self.mesh.fail(str(error))
        return Generation(
            self.record, self.mesh, self.trainer, self.holdings, self.config, self.injector
        )

    def _prepare(self, record: m.Record, on_done: Callable[[dict[str, int]], None]) -> None:
        proposal, geometry = record.proposal, self.holdings.model.geometry
        assert proposal is not None
        now, then = (
            Membership(geometry, x.layout, x.moves, self.worker).keys for x in (record, proposal)
        )
        self.mesh.prepare(f"{record.generation + 1}/{proposal.number}", then - now, on_done)

    def _let_go(self, successor: m.Record) -> None:
        if self._generation is not None:
            self._generation.close()
        self.saver.abandon()
        self.injector.step = successor.progress.step
        if (held := dict(successor.resets).get(self.worker)) is not None:
            self.holdings.reset(held)

    def _await_verdict(self, report: m.Report) -> m.Record:
        began = time.monotonic()
        if report.at_boundary and self.stopwatch.own_s(LOOP) > _WORTH_A_LINE_S:
            self._log_interlude(self.stopwatch.lap(RECOVERY))  # which is no part of the incident
        groups = self.mesh.quiesce()
        self.saver.wait()
        geometry, held = self.holdings.model.geometry, self.holdings.held
        record = super()._await_verdict(
            replace(
                report,
                held=None if held == geometry.home_of(self.worker) else held,
                item_bytes=self.holdings.item_bytes(),
                groups=tuple((name, *counts) for name, counts in groups.items()),
            )
        )
        self.recovering_s += time.monotonic() - began
        return record

    def _save(self, due: DueWork) -> None:
        assert self._generation is not None
        with self.stopwatch.on(CHECKPOINT):
            self.saver.plan(self.record.layout, due)
            if self._generation.transfer is None:
                self.saver.start()

    def _settle(self) -> None:
        self.holdings.settle()
        self.saver.confirm()

    def _await_disk(self) -> None:
        self.saver.wait(durable=True)

    def _pulse(self) -> tuple[object, str | None, bool]:
        events, group = self.mesh.pulse()
        steady = self.stepping and self.progress.step > self.record.progress.step
        steady = (steady and not self.saver.blocked) or self.mesh.draining
        return (events, self.progress.votes), self._link.awaited or group, steady

    def _damage(self, fault: Fault) -> None:
        """The injected faults that need more than this process."""
        if fault.kind == "bitflip":
            sharded = [e.tensor for e in self.trainer.model.parameters if e.placement.segments]
            flip_bit(max(sharded or self.trainer.model.root.parameters(), key=Tensor.numel).data)
        elif fault.kind == "throttle":
            self.pace.throttle = fault.speed
        elif fault.kind == "bad_link":
            self.mesh.garble = functools.partial(self.injector.garble, fault.peer)
        else:
            pids = supervisor_pids(self._link.channel, self._assignment.host).values()
            for pid in sorted(pids, key=os.getppid().__eq__):  # its own last, which ends this one
                os.kill(pid, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
