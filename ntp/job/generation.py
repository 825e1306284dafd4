"""What a worker runs with under one layout: its groups, its gradient sync and its transfer."""

import functools
from collections.abc import Callable

from ntp.comm.group import Group, GroupKey
from ntp.comm.mesh import Mesh
from ntp.comm.reads import ReadGroup
from ntp.config.settings import Config
from ntp.control.protocol.messages import Record
from ntp.faults.injector import Injector
from ntp.job.handover import Handover
from ntp.job.membership import Membership
from ntp.parallel.gradients.sync import GradientSync
from ntp.state.live.edits import Edits
from ntp.state.live.fingerprints import Fingerprints
from ntp.state.live.holdings import Holdings
from ntp.state.transfer.refresh import Refresh
from ntp.state.transfer.reshard import REPLICATED_SECTION, Transfer, transfer_group
from ntp.state.transfer.threaded import ThreadedTransfer

# From a generation, its movers, and this worker's partners among them.
OpenReads = Callable[[int, tuple[int, ...], list[int]], ReadGroup]


class Generation:
    """Building one communicates, and raises `Interrupted` if the generation is halted meanwhile.

    A parked worker builds one too, to hand over any units that only it holds.
    """

    def __init__(
        self,
        record: Record,
        mesh: Mesh,
        holdings: Holdings,
        config: Config,
        injector: Injector,
        open_reads: OpenReads | None,
    ) -> None:
        model, worker, layout = holdings.model, mesh.worker, record.layout
        self._mesh = mesh
        self._holdings, self._layout = holdings, layout
        active = worker in layout.seats
        groups = Membership(model.geometry, layout, record.moves, worker, record.by_ucx)
        self._groups, reads = groups, None
        if record.by_ucx and groups.movers is not None:  # it connects while groups form
            assert open_reads is not None
            reads = open_reads(record.generation, groups.movers.members, groups.partners)
            mesh.read_with(reads)
        self.calls: dict[object, int] = {}  # how often each function of the script calls the model
        if active:
            self.seat, self.group = layout.seats[worker], layout.group_of(worker)
            self.shares = [self.group.share(model.geometry, one) for one in self.group.workers]
            self.sync = GradientSync(model, layout, groups.sync, mesh, config.sync)
            on_block = functools.partial(injector.reach, "refresh")
            self.new_refresh = functools.partial(
                Refresh, model, layout, groups.sync[0], mesh, on_block
            )
            self.refresh = self.new_refresh()
            self.refresh.begin(holdings.stale)
        injector.reach("groups")
        mesh.form(groups.keys)

        if active:
            holdings.rearrange(layout.holding(model.geometry, worker))
        if groups.receivers is not None:
            description = mesh[groups.receivers].share_bytes(
                holdings.optimizer.describe() if worker == groups.settings_source else b"",
                groups.settings_source,
            )
            if worker != groups.settings_source:
                holdings.optimizer.adopt(description, holdings.stored.optimizer)
        self.transfer: Transfer | None = None
        movers = transfer_group(record.moves).members
        staged = len({layout.seats[x].stage for x in movers if x in layout.seats}) > 1
        self.edits = Edits(holdings, layout, record.moves, overlaps=not staged)
        if groups.movers is not None:
            plan = record.moves, config.reshard.chunk_bytes, lambda: injector.reach("transfer")
            if reads is None:
                self.transfer = Transfer(holdings, mesh[groups.movers], *plan)
            else:
                self.transfer = ThreadedTransfer(holdings, reads, *plan)
            self.transfer.require(REPLICATED_SECTION)
            if staged or not active:  # one stage's passes wait for another's: no order suits both
                self.transfer.finish()
            elif self.refresh.due:  # a new keeper must have its weights before it hands them on
                self.transfer.require(len(model.regions) - 1)
            self.transfer.release()
        self._active = active

    @functools.cached_property
    def fingerprints(self) -> Fingerprints:
        return Fingerprints(self._holdings, self._layout, self._mesh.worker)

    @property
    def tensor_group(self) -> Group:
        return self._mesh[GroupKey("tensor", self.group.workers)]

    @property
    def host_group(self) -> Group:
        return self._mesh[GroupKey("host", self.group.workers)]

    @property
    def replica_group(self) -> Group:
        """All stages' workers, on the host."""
        return self._mesh[GroupKey("host", self._layout.replicas[self.seat.replica].workers)]

    def handovers(self) -> tuple[Handover | None, Handover | None]:
        """With the stage before, and with the one after."""

        def among(both: tuple[int, ...]) -> Handover | None:
            if not both:
                return None
            device, host = (self._mesh[GroupKey(lane, both)] for lane in ("tensor", "host"))
            others = [worker for worker in both if worker not in self.group.workers]
            splitting = self._holdings.model.context.splitting
            return Handover(device, host, self.tensor_group, others, splitting)

        return among(self._groups.before), among(self._groups.after)

    @property
    def firsts_group(self) -> Group | None:
        return None if self._groups.firsts is None else self._mesh[self._groups.firsts]

    def close(self) -> None:
        if self._active:
            self.sync.close()
            self.refresh.close()
