"""Starts a job: the store, the controller and the workers, under torchrun or without it."""

import contextlib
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
from pathlib import Path

from torch.distributed import DistError, TCPStore

from ntp.comm.lookups import stop_reverse_lookups
from ntp.config.errors import UsageError
from ntp.config.settings import Config, RecoveryConfig
from ntp.control.channel import Address, Channel
from ntp.control.driver import Driver
from ntp.goodput.events import claim_run_dir
from ntp.hardware.device import choose_kind
from ntp.launcher.child import Child, disregard_notices, leave
from ntp.launcher.site import Torchrun
from ntp.launcher.slot import Slot
from ntp.launcher.spawn import Assignment, Spawner
from ntp.launcher.supervisor import Supervisor
from ntp.state import snapshots
from ntp.state.checkpoints import Checkpoints

_calls = itertools.count()
_FAREWELL_S = 10.0


def launch(settings: Callable[[], Config], main: Callable[[Config, Assignment], int]) -> int:
    """Run a job to its end, and return its exit code. Each child runs `main`."""
    call, launched = next(_calls), time.time()
    stop_reverse_lookups()
    if (assignment := Assignment.inherited()) is not None:
        if assignment.call == call:
            disregard_notices()
            leave(main(settings(), assignment))
        return 0  # an earlier job of the script, long over
    torchrun = Torchrun.detect()
    services: dict[str, Child] = {}
    with contextlib.ExitStack() as held, _store(torchrun, call, services) as channel:
        try:
            config = settings()
            return _run(config, main, torchrun, channel, services, held, call, launched)
        except UsageError as error:
            return _refuse(channel, error)


def _run(
    config: Config,
    main: Callable[[Config, Assignment], int],
    torchrun: Torchrun | None,
    channel: Channel,
    services: dict[str, Child],
    held: contextlib.ExitStack,
    call: int,
    launched: float,
) -> int:
    recovery = config.recovery
    if torchrun is None:
        workers = {worker: worker for worker in range(config.layout.workers)}
        local_workers = len(workers)
    else:
        torchrun.check_shape(config.layout)
        workers, local_workers = {torchrun.rank: torchrun.local_rank}, torchrun.local_world_size
    kind = choose_kind(config.run.device, local_workers)
    spawner = Spawner(lambda a: main(config, a), config.run.start, kind, recovery.probe_timeout_s)
    address = replace(channel.address, timeout_s=recovery.backstop_s)

    buffers = {
        worker: held.enter_context(snapshots.buffers(channel.store))
        for worker in (workers if config.snapshot_every else ())
    }

    if 0 in workers:
        try:
            run_dir = held.enter_context(claim_run_dir(config.run.dir))
            Checkpoints(run_dir).find()  # refuses a newer format
        except UsageError as error:
            channel.store.set("run_dir", f"!{error}")
            raise
        channel.store.set("run_dir", f"={run_dir}")
        services["controller"] = Child(lambda: _control(config, address, run_dir, kind, launched))
    answer = os.fsdecode(channel.store.get("run_dir"))
    if answer.startswith("!"):
        raise UsageError(answer[1:])

    # Every optimizer imports this at its first use. Here it is paid for once, not by each worker.
    importlib.import_module("torch._dynamo")
    gc.freeze()  # so that the workers' collections do not copy the pages they share
    loopback = local_workers == config.layout.workers
    base = Assignment(call, launched, address, answer[1:], kind, local_workers, loopback)
    slots = [
        Slot(
            replace(base, worker=worker, local_index=index, snapshots=buffers.get(worker, ())),
            spawner,
            channel,
            recovery,
        )
        for worker, index in workers.items()
    ]
    try:
        code = Supervisor(channel, services, config).run(slots)
    finally:
        gc.unfreeze()
    if code and torchrun is not None and torchrun.rank and not torchrun.local_rank:
        print("ntp: error: the job failed; the host of worker 0 shows why", file=sys.stderr)
    return code


def _control(config: Config, address: Address, run_dir: Path, kind: str, launched: float) -> int:
    channel, checkpoints = Channel(address), Checkpoints(run_dir)
    checkpoints.sweep()
    checkpoints.finish()
    try:
        Driver(config, channel, run_dir, checkpoints).run(kind, launched)
        channel.flush()
    except DistError:
        return 1  # the store is gone, and the supervisor says so
    return 0


def _refuse(channel: Channel, error: UsageError) -> int:
    """One supervisor speaks. The rest wait for it, as torchrun kills all once any has exited."""
    if channel.store.add("refusals", 1) == 1:
        print(f"ntp: error: {error}", file=sys.stderr, flush=True)
        channel.store.set("refused", "")
    channel.store.wait(["refused"])
    return 2


@contextlib.contextmanager
def _store(torchrun: Torchrun | None, call: int, services: dict[str, Child]) -> Iterator[Channel]:
    """Connect to the store, starting it if torchrun has not. Stops all services at the end."""
    host, port = ("127.0.0.1", 0) if torchrun is None else (torchrun.host, torchrun.port)
    if torchrun is None or (torchrun.rank == 0 and not torchrun.agent_store):
        local = torchrun is None or torchrun.local_world_size == torchrun.world_size
        with socket.create_server((host if local else "", port), backlog=4096) as listener:
            port = listener.getsockname()[1]
            services["store"] = Child(lambda: _serve(listener, host, port))
    # torchrun's store keeps the keys of earlier restarts.
    prefix = f"ntp/{0 if torchrun is None else torchrun.restarts}/{call}"
    try:
        channel = Channel(Address(host, port, prefix, RecoveryConfig.start_timeout_s))
        yield channel
        with contextlib.suppress(DistError):
            channel.store.add("farewells", 1)
            deadline = time.monotonic() + _FAREWELL_S
            while torchrun is not None and "store" in services and time.monotonic() < deadline:
                if channel.store.add("farewells", 0) == torchrun.world_size:
                    break
                time.sleep(0.02)
    finally:
        for child in services.values():
            child.abandon()


def _serve(listener: socket.socket, host: str, port: int) -> int:
    fd = listener.detach()
    _server = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=fd)
    threading.Event().wait()  # until the supervisor kills it
    return 0
