"""Puts a worker's parts together. It decides nothing itself."""

import contextlib
import faulthandler
import functools
import os
import time

import torch

from ntp import private
from ntp.comm.group import Group
from ntp.comm.mesh import Mesh
from ntp.comm.reads import ReadGroup, Reads
from ntp.comm.store import LOOPBACK
from ntp.comm.transport import Network
from ntp.config.settings import Config, Fault
from ntp.control.protocol import messages as m
from ntp.control.protocol.member import Member
from ntp.control.service.assignment import Assignment
from ntp.control.service.channel import Channel
from ntp.control.service.client import ControllerClient
from ntp.errors import UsageError
from ntp.faults.injector import Injector
from ntp.faults.links import GarblingGroup, GarblingReadGroup
from ntp.hardware.device import memory_bytes
from ntp.hardware.timer import Timer
from ntp.job import injection
from ntp.job.activations import ActivationWatch
from ntp.job.flops import count_flops
from ntp.job.generation import Generation
from ntp.job.pace import Pace
from ntp.job.resuming import Restorer, ScriptSetup
from ntp.job.saving import Saver
from ntp.job.state import TrainingState
from ntp.job.stopwatch import Stopwatch
from ntp.layout.memory import Activations
from ntp.layout.units import WEIGHTS
from ntp.state.live.holdings import Holdings
from ntp.state.live.optimizer import ShardedOptimizer


class Runtime:
    """`member` follows the commit protocol, over `client` and `mesh`, and acts on `state`."""

    def __init__(
        self,
        config: Config,
        assignment: Assignment,
        channel: Channel,
        device: torch.device,
        nvlink: str,
    ) -> None:
        self.config, self.folder = config, assignment.folder
        self._warned: set[str] = set()
        self._assignment, self._nvlink = assignment, nvlink
        who, worker, recovery = assignment.who, assignment.worker, config.recovery
        address: str | None = assignment.host.address
        if address != LOOPBACK and os.environ.get("GLOO_SOCKET_IFNAME"):
            address = None
        network = Network(recovery.backstop_s, address, recovery.hang_timeout_s)
        kinds, paced = {fault.kind for fault in config.faults.inject}, config.pace.sample_s
        self._bad_peers: set[int | None] = set()
        group = functools.partial(GarblingGroup, self._bad_peers) if "bad_link" in kinds else Group
        self.mesh = Mesh(worker, device, network, assignment.address.connect, group)
        self._reads, self._open_reads = None, None
        if config.reshard.transport == "ucx":
            where = assignment.host.address, recovery.backstop_s, assignment.address.connect
            self._reads = Reads(worker, device, *where)
            garbling = functools.partial(GarblingReadGroup, self._bad_peers)
            reading = garbling if "bad_link" in kinds else ReadGroup
            self._open_reads = functools.partial(reading, self._reads, self.mesh)
        self.client = ControllerClient(channel, who)
        self.member: Member[Generation] = Member(config, who, self.client, self.mesh)
        self.timer = Timer(device, paced=paced is not None)
        on_cpu = device.type == "cpu"
        self.stopwatch = Stopwatch(Timer(device, paced=False).mark if on_cpu else time.monotonic)
        self.pace = Pace(config, channel.facts, worker) if paced or "throttle" in kinds else None
        self.injector = Injector(
            config,
            worker,
            assignment.job_start.time,
            lambda: self.member.progress.step,
            self.client.claim_fault,
            self._damage,
        )
        private.on_clipping_nothing(self._refuse_clipping)
        self.client.listen(self._hear)
        self.client.beat(recovery.beat_s, self._pulse)

    def join(self, optimizer: ShardedOptimizer, shape: m.JobShape, setup: ScriptSetup) -> None:
        """At `job.steps`. Returns when this worker is a member of a generation."""
        config, assignment, holdings = self.config, self._assignment, Holdings(optimizer)
        channel = self.client.channel
        saver = Saver(config, assignment, channel, holdings, self.injector, setup)
        restorer = Restorer(config, assignment, channel, holdings, setup)
        self.state = TrainingState(
            config,
            holdings,
            saver,
            restorer,
            self.mesh,
            self.client,
            self.stopwatch,
            self.injector,
            setup.clip,
            self._open_reads,
        )
        if self._reads is not None:
            self._reads.await_ready()
        first = config.snapshot_every > 0 and channel.latest().generation < 0
        gib = config.layout.memory_gib
        limit = memory_bytes(self.mesh.device) if gib is None else int(gib * 2**30)
        self.activations = (
            None if limit is None else ActivationWatch(holdings.model, self._measured)
        )
        ready = m.Ready(
            *assignment.who,
            shape,
            holdings.digests(holdings.model.geometry.grid.default_seat(assignment.worker).column),
            holdings.item_bytes(),
            None if limit is None else holdings.memory(limit, config.reshard.chunk_bytes),
            assignment.host.first,
            self._nvlink,
            count_flops(holdings.model),
            first and saver.save_as_built(),
            optimizer.settings_digest,
            holdings.item_bytes((WEIGHTS,)),
        )
        self.member.enrol(self.state, ready)

    def warn(self, message: str) -> None:
        """Of what all workers find alike: the leader logs it, once."""
        if self.member.is_leader and message not in self._warned:
            self._warned.add(message)
            self.client.send(m.Remark(message))

    def _measured(self, stage: int, activations: Activations) -> None:
        self.client.send(m.Measured(*self._assignment.who, stage, activations))

    def _hear(self, record: m.Record) -> None:
        if (who := self._assignment.who) in record.evicted:  # so none of the user's code may run
            name = "stacks-{}.{}.txt".format(*who)
            with contextlib.suppress(OSError), (self.folder.path() / name).open("w") as file:
                faulthandler.dump_traceback(file, all_threads=True)
            os._exit(1)
        self.member.hear(record)

    def _pulse(self) -> tuple[int, str | None, bool]:
        """The fields of a `Beat`."""
        member, (events, group) = self.member, self.mesh.pulse()
        steady = member.stepping and member.progress.step > member.record.progress.step
        steady = (steady and not self.state.saver.blocked) or self.mesh.draining
        return hash((events, member.progress.votes)), self.client.awaited or group, steady

    def _refuse_clipping(self) -> None:
        """A `clip_grad_norm_` left over from a plain loop finds no gradient, and says nothing."""
        if self.member.stepping:
            raise UsageError("Remove clip_grad_norm_, and pass clip= to job.steps.")

    def _damage(self, fault: Fault) -> None:
        """The injected faults that need more than a signal or a sleep."""
        if fault.kind == "bitflip":
            injection.flip_weight(self.state.model)
        elif fault.kind == "throttle" and self.pace is not None:
            self.pace.throttle = fault.speed
        elif fault.kind == "bad_link":
            self._bad_peers.add(fault.peer)
        else:
            injection.kill_host(self.client.channel.facts.supervisor_pids(self._assignment.host))
