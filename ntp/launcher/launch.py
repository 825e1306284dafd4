"""Starts this process's part of a job, under torchrun or without it."""

import contextlib
import functools
import gc
import importlib
import itertools
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from torch.distributed import DistError, Store

from ntp.comm.lookups import stop_reverse_lookups
from ntp.comm.store import LOOPBACK, Address, await_listener, listen, own_address, serve
from ntp.config.errors import UsageError
from ntp.config.settings import Config, RecoveryConfig, split_address
from ntp.control.channel import Host
from ntp.control.driver import Opening
from ntp.hardware.device import choose_kind
from ntp.launcher.agent import run_agent
from ntp.launcher.child import Child, disregard_notices, leave
from ntp.launcher.entry import AlreadyRunError, Entry
from ntp.launcher.monitor import run_monitor
from ntp.launcher.sinks import Sinks
from ntp.launcher.site import Site, Torchrun
from ntp.launcher.slot import Slot
from ntp.launcher.spawn import Assignment, Spawner
from ntp.launcher.supervisor import Supervisor
from ntp.state import snapshots

Main = Callable[[Config, Assignment], int]
_calls = itertools.count()
_FAREWELL_S = 10.0
_LINGER_S = 1.0


def launch(settings: Callable[[], Config], main: Main) -> int:
    """Run a job to its end, and return its exit code. Each child runs `main`."""
    call, launched = next(_calls), time.time()
    stop_reverse_lookups()
    if (assignment := Assignment.inherited()) is not None:
        if assignment.call == call:
            disregard_notices()
            leave(main(settings(), assignment))
        return 0  # an earlier job of the script, long over
    torchrun = Torchrun.detect()
    try:
        with _home_store(torchrun, call) as (home, client), contextlib.ExitStack() as held:
            try:
                config = settings()
                site = Site.of(config, torchrun)
                store = _job_store(config, home)
                return _Launch(config, site, main, call, launched).run(store, held)
            except UsageError as error:
                return _refuse(client, error)
    except (DistError, ConnectionError) as error:
        cause = str(error).splitlines()[0]
        print(f"ntp: error: the job's store is gone, or out of reach: {cause}", file=sys.stderr)
        return 1


class _Launch:
    def __init__(self, config: Config, site: Site, main: Main, call: int, launched: float) -> None:
        self._config, self._site, self._call, self._launched = config, site, call, launched
        self._main = main

    def run(self, store: Address, held: contextlib.ExitStack) -> int:
        # What is slow comes before the entry, which must keep its pulse. What fails is said after.
        spawner: Spawner | UsageError
        try:
            spawner = self._prepare()
        except UsageError as error:
            spawner = error
        try:
            entry = Entry(store, self._call, self._config, speaks=0 in self._site.indices)
            try:
                return self._supervise(entry, spawner, held)
            except UsageError as error:
                entry.withdraw(error)
                raise
        except AlreadyRunError:
            return 0

    def _prepare(self) -> Spawner:
        config = self._config
        kind = choose_kind(config.run.device, self._site.count, config.run.share_gpus)
        timeout_s = config.recovery.probe_timeout_s
        spawner = Spawner(lambda a: self._main(config, a), config.run.start, kind, timeout_s)
        # Every optimizer imports this at its first use. Here it is paid for once, for all workers.
        importlib.import_module("torch._dynamo")
        return spawner

    def _supervise(
        self, entry: Entry, spawner: Spawner | UsageError, held: contextlib.ExitStack
    ) -> int:
        config, site, channel = self._config, self._site, entry.channel
        node, workers = config.cluster.node, config.layout.workers
        first = site.first if node is None else entry.node_offset(node, site.count)
        entry.take_seat(first + site.indices[0])
        site.check_fits(first, config)
        if isinstance(spawner, UsageError):
            raise spawner
        alone = site.count == workers
        host = Host(first, site.count, LOOPBACK if alone else own_address(channel.address))
        buffers = {
            index: held.enter_context(snapshots.buffers(channel.store, first + index))
            for index in (site.indices if config.snapshot_every else ())
        }
        for index in site.indices:  # an earlier launch may have had other GPUs
            channel.set_gpu(first + index, "")
        folder, facts = entry.open_folder(host, held)
        launched = min(self._launched, facts["time"])
        opening = Opening(facts["job"], launched, str(folder), spawner.device_kind)
        base = Assignment(self._call, channel.address, opening, host)

        def start_slots() -> list[Slot]:
            own = (
                replace(base, worker=first + i, snapshots=buffers.get(i, ())) for i in site.indices
            )
            return [Slot(assignment, spawner, channel, config.recovery) for assignment in own]

        def agent() -> int:
            return run_agent(config, channel.address, host, opening)

        def monitor() -> int:
            return run_monitor(config, channel.address, host)

        leads, watches = 0 in site.indices, config.uses_nvml(opening.device)
        supervisor = Supervisor(
            entry,
            host,
            config,
            agent if leads else None,
            monitor if leads and watches else None,
            Sinks(config, folder),
        )
        gc.freeze()  # so that the workers' collections do not copy the pages they share
        try:
            code = supervisor.run(start_slots)
        finally:
            gc.unfreeze()
        if code and node is None and first == 0 and not alone:
            time.sleep(_LINGER_S)  # torchrun's store ends with this host, and others must read why
        return code


def _job_store(config: Config, home: Address) -> Address:
    address = replace(home, timeout_s=config.recovery.backstop_s)
    if config.cluster.store is None:
        return address
    host, port = split_address("cluster.store", config.cluster.store)
    try:
        await_listener(host, port, config.recovery.store_s)
    except ConnectionError as error:
        raise UsageError(
            f"Cannot reach cluster.store={config.cluster.store}: {error}. Start `ntp store` there "
            "first, with a --host that this node can reach."
        ) from None
    return replace(address, host=host, port=port)


def _refuse(home: Store, error: UsageError) -> int:
    """One supervisor of a torchrun speaks. The rest wait, as it kills all once any has exited."""
    key = f"refusals/{socket.gethostname()}/{os.getppid()}"
    if home.add(key, 1) == 1:
        print(f"ntp: error: {error}", file=sys.stderr, flush=True)
        home.set(f"{key}/said", "")
    home.wait([f"{key}/said"])
    return 2


@contextlib.contextmanager
def _home_store(torchrun: Torchrun | None, call: int) -> Iterator[tuple[Address, Store]]:
    """torchrun's store, or else one of our own; and a client for this launch's own keys."""
    with contextlib.ExitStack() as stack:
        if torchrun is None:
            host, (server, port) = LOOPBACK, _start_store(LOOPBACK, 0)
            stack.callback(server.abandon)
        elif torchrun.agent_store or torchrun.rank:
            host, port = torchrun.host, torchrun.port
            patience_s = _FAREWELL_S if torchrun.agent_store else RecoveryConfig.start_timeout_s
            await_listener(host, port, patience_s)
        else:
            host, port = torchrun.host, _lasting_store(torchrun)
        address = Address(host, port, "ntp", RecoveryConfig.start_timeout_s)
        restarts = 0 if torchrun is None else torchrun.restarts  # whose keys torchrun's store keeps
        client = replace(address, prefix=f"launch/{restarts}/{call}").connect()
        yield address, client
        if torchrun is not None and not torchrun.agent_store:
            _await_farewells(client, 0 if torchrun.rank else torchrun.world_size)


@functools.cache
def _lasting_store(torchrun: Torchrun) -> int:
    """It serves all of the script's jobs, as other ranks may connect for the next at any moment."""
    # A host's own name often stands for loopback there, and for its real address elsewhere.
    named = (
        torchrun.host == socket.gethostname() and torchrun.local_world_size < torchrun.world_size
    )
    return _start_store("" if named else torchrun.host, torchrun.port)[1]


def _start_store(host: str, port: int) -> tuple[Child, int]:
    with listen(host, port) as listener:
        return Child(lambda: _serve(listener)), listener.getsockname()[1]


def _await_farewells(client: Store, count: int) -> None:
    deadline = time.monotonic() + _FAREWELL_S
    with contextlib.suppress(DistError):
        # Unlike `add`, this does not wait for a host that may be gone.
        client.append("farewells", ".")  # type: ignore[attr-defined]
        while count and len(client.get("farewells")) < count and time.monotonic() < deadline:
            time.sleep(0.02)


def _serve(listener: socket.socket) -> int:
    _server = serve(listener)
    threading.Event().wait()  # until the supervisor kills it
    return 0
