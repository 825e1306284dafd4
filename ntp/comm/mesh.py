"""All of one worker's groups: forming them, halting them, and keeping what a halt left intact.

The training thread may be blocked anywhere: in a launch, in a read from the device, or holding a
lock of CUDA's. So `halt` and `pulse`, which come from other threads, ask the device nothing, and
take no lock that is held across such a call. They read `_groups`, which is replaced and never
changed in place.
"""

import hashlib
import threading
import time
from collections.abc import Callable, Collection, Iterable
from typing import NoReturn

import torch
from torch.distributed import Store

from ntp.comm.builder import Builder
from ntp.comm.gloo import GlooTransport
from ntp.comm.group import Group, GroupKey, is_own_trouble
from ntp.comm.nccl import NcclTransport
from ntp.comm.reads import ReadGroup
from ntp.comm.transport import Network, Transport
from ntp.errors import Interrupted, InvariantError

TRANSPORTS: dict[str, type[Transport]] = {"cpu": GlooTransport, "cuda": NcclTransport}
_POLL_S = 0.02


class Mesh:
    """One worker's groups, by key.

    `build_ahead` and `drop_prepared` belong to the thread that hears the controller, `halt` and
    `pulse` to any, and the rest to the training thread.
    """

    def __init__(
        self,
        worker: int,
        device: torch.device,
        network: Network,
        connect: Callable[[], Store],
        make_group: Callable[..., Group] = Group,
    ) -> None:
        self.worker = worker
        self.device = device
        self.generation = -1
        self._network, self._connect, self._make_group = network, connect, make_group
        self._halts: dict[int, str | None] = {}  # by generation: this worker's reason, if any
        self._groups: dict[GroupKey, Group] = {}
        self._reported = -1  # the last generation whose intact groups `quiesce` has named
        self._aborting = threading.Lock()
        self._reading: ReadGroup | None = None
        self._draining = False
        self._builder: Builder | None = None
        self._prepared: dict[str, Group] = {}  # by name
        self._preparer: Builder | None = None
        self._transport = TRANSPORTS[device.type]
        self._transport.configure(device)
        threading.Thread(target=self._watch, name="ntp-deadlines", daemon=True).start()

    def __getitem__(self, key: GroupKey) -> Group:
        if key not in self._groups:
            self.check()  # the halt may have come before it was formed
        return self._groups[key]

    def device_groups(self, among: Collection[int]) -> list[Group]:
        self.check()
        groups = [group for key, group in self._groups.items() if key.lane != "host"]
        return [group for group in groups if all(worker in among for worker in group.members)]

    @property
    def halted(self) -> bool:
        return self.generation in self._halts

    @property
    def error(self) -> str | None:
        """Why this worker halted the generation, if it did."""
        return self._halts.get(self.generation)

    @property
    def draining(self) -> bool:
        """Waiting for the device after a halt. That needs no peer, so a sound one is quick."""
        return self._draining and self.halted

    def check(self) -> None:
        if self.generation in self._halts:
            raise Interrupted

    def fail(self, reason: str) -> NoReturn:
        self.halt(self.generation, reason)
        raise Interrupted

    def halt(self, generation: int, error: str | None = None) -> None:
        """Stop issuing in that generation, and abort every group that is not known to be idle.

        After `quiesce` it aborts none, since the verdict may keep any that was reported intact.
        """
        self._halts.setdefault(generation, error)
        with self._aborting:
            if generation == self.generation != self._reported:
                for group in self._groups.values():
                    if group.state()[1] is not None or group.broken:
                        group.abort()

    def check_results(self) -> None:
        """Raise unless every result so far is real. Call after waiting for the device."""
        self._transport.catch_up(self.device)
        for group in self._groups.values():
            group.forget_ended()
        if failure := self._failure():
            self.fail(failure)
        self.check()

    def pulse(self) -> tuple[int, str | None]:
        """A count that grows as collectives start and end, and the group most waited for."""
        states = [(group, *group.state()) for group in self._groups.values()]
        busy = [(since, str(g)) for g, _, since in states if since is not None and not g.aborted]
        if (builder := self._builder) is not None:
            busy.append((0, f"{builder.current} to form"))
        moved, source = (0, None) if (reading := self._reading) is None else reading.state()
        return moved + sum(count for _, count, _ in states), min(busy)[1] if busy else source

    def quiesce(self) -> dict[str, tuple[int, int]]:
        """Wait until the device is idle. Returns each intact group's size and count of collectives.

        An abort ends its kernels at once, and the rest of it is not waited for: that takes long,
        and may need the other members to abort too, which an idle one does only after the verdict.
        """
        self._draining = True
        if self._reading is not None:
            self._reading.stop()
        self._transport.drain(self.device)
        self._draining = False
        with self._aborting:
            self._reported = self.generation
        self._keep(lambda g: not (g.aborted or g.broken or g.transport.failure()))
        return {g.name: (g.size, g.issued) for g in self._groups.values() if g.size > 1}

    def begin(self, generation: int, keep: Collection[str]) -> None:
        """Enter a generation, with only the groups that all their members found intact."""
        self.read_with(None)
        self._keep(lambda group: group.name in keep)
        prepared = [self._prepared.pop(name) for name in list(self._prepared) if name in keep]
        self._groups = {**self._groups, **{group.key: group for group in prepared}}
        self.generation = generation
        for earlier in [halted for halted in list(self._halts) if halted < generation]:
            del self._halts[earlier]

    def form(self, keys: Iterable[GroupKey]) -> None:
        """Have exactly these groups."""
        wanted = sorted(set(keys))
        self._keep(lambda group: group.key in wanted)
        self.check()
        groups = [self._groups.get(k) or self._unconnected(k, f"{self.generation}") for k in wanted]
        builder = self._builder = Builder(groups, self._connect, warm_in=self.generation)
        try:
            deadline = time.monotonic() + self._network.timeout_s
            while not builder.done.wait(_POLL_S):
                self.check()
                if time.monotonic() > deadline:
                    self.fail(f"{builder.current} did not form in {self._network.timeout_s:g} s")
            if builder.error is not None:
                if is_own_trouble(builder.error):
                    raise builder.error
                self.fail(f"{builder.current} could not form: {builder.error}")
            self._groups = {group.key: group for group in groups}
            self.check()  # a halt may have missed them, with their warm-ups in flight
        except BaseException:
            builder.abandon()
            raise
        finally:
            self._builder = None

    def read_with(self, group: ReadGroup | None) -> None:
        """Have this one, of this generation, in place of any other."""
        before, self._reading = self._reading, group
        if before is not None:
            before.close()

    def build_ahead(
        self, prefix: str, keys: Iterable[GroupKey], on_done: Callable[[dict[str, int]], None]
    ) -> None:
        """Build groups for a later generation, beside the training. `begin` takes them by name.

        `prefix` starts with that generation. `on_done` gets the size of each that was built.
        """
        groups = [self._unconnected(key, prefix) for key in sorted(set(keys)) if key.members[1:]]
        self._prepared.update((group.name, group) for group in groups)

        def report() -> None:
            on_done(
                {group.name: group.size for group in groups if group.built and not group.aborted}
            )

        self._preparer = Builder(groups, self._connect, on_done=report)

    def drop_prepared(self, keep: Collection[str]) -> None:
        for name in [name for name in list(self._prepared) if name not in keep]:
            self._prepared.pop(name).abort()
        if self._preparer is not None and not self._preparer.done.is_set():
            self._preparer.abandon()  # it has reported nothing, so none of its groups is kept
        self._preparer = None

    def _unconnected(self, key: GroupKey, prefix: str) -> Group:
        if self.worker not in key.members:
            raise InvariantError(f"worker {self.worker} is not a member of {key}")
        device = torch.device("cpu") if key.lane == "host" else self.device
        digest = hashlib.blake2b(repr(key.members).encode(), digest_size=8).hexdigest()
        name = f"{prefix}/{key.lane}/{digest}"
        transport = TRANSPORTS[device.type](device, self._network)
        return self._make_group(key, name, self.worker, transport, self)

    def _keep(self, wanted: Callable[[Group], bool]) -> None:
        before = self._groups
        self._groups = {key: group for key, group in before.items() if wanted(group)}
        for key in before.keys() - self._groups.keys():
            before[key].abort()
            before[key].forget_all()

    def _failure(self) -> str | None:
        for group in self._groups.values():
            _, since = group.state()
            if failure := group.transport.failure():
                return f"{failure} in {group}"
            if group.broken or group.aborted:
                return f"a collective failed in {group}"
            if since is not None and time.monotonic() - since > self._network.timeout_s:
                return f"waited {self._network.timeout_s:g} s for {group}"
        return None

    def _watch(self) -> None:
        """Deadlines live here, since on a GPU the training thread may be blocked in any read."""
        while True:
            time.sleep(min(1.0, self._network.timeout_s / 4))
            generation, groups = self.generation, self._groups
            failure = None if generation in self._halts else self._failure()
            if failure and groups is self._groups:  # one that was just dropped is aborted too
                self.halt(generation, failure)
