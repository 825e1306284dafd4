"""A host's agent: sends heartbeats, checks links to other hosts, and may run the controller.

The controller keeps a lease, a counter in the store. When that stands still for
`recovery.host_timeout_s`, every stand-by tries to take the record over, and one succeeds.
"""

import contextlib
import functools
import threading
import time
import traceback
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from torch.distributed import DistError

from ntp.comm.store import Address, accepts
from ntp.config.settings import Config
from ntp.control.protocol import messages as m
from ntp.control.service.assignment import Host, JobStart
from ntp.control.service.channel import Channel, DeposedError
from ntp.control.service.clock import Silence
from ntp.control.service.driver import TICK_S, Driver
from ntp.goodput.folder import RunFolder
from ntp.state.storage import snapshots
from ntp.state.storage.checkpoints import Checkpoints
from ntp.state.storage.remote import serve_parts
from ntp.terminal import say

_PROBES_AT_ONCE = 128
_RING_EVERY_S = 60.0
BUG, NO_STORAGE = 1, 2  # exit codes


def agent_key(host: Host) -> str:
    """A counter that grows while the agent runs."""
    return f"agents/{host.first}"


def run_agent(
    config: Config, address: Address, host: Host, job_start: JobStart, folder: RunFolder
) -> int:
    """If it returns 0, the supervisor starts another agent if the job goes on."""
    with contextlib.suppress(DistError):  # the supervisor finds that out for itself
        return _Agent(config, Channel(address), host, job_start).run(folder)
    return 0


class _Agent:
    def __init__(self, config: Config, channel: Channel, host: Host, job_start: JobStart) -> None:
        self._config, self._channel, self._host, self._job_start = config, channel, host, job_start
        self._beat_s = config.recovery.host_beat_s
        self._answer = m.HostBeat(host.first, host.count)
        self._checking_links = threading.Lock()
        self._exit_code: int | None = None
        self._silent_s = 0.0  # the controller's, as last seen
        if host.count < config.layout.workers:
            paths = functools.partial(snapshots.paths, channel.store, host.workers)
            port = serve_parts(
                host.address, job_start.job, paths, config.reshard.transport == "ucx"
            )
            channel.facts.announce(replace(host, port=port))

    def run(self, folder: RunFolder) -> int:
        controller_channel = Channel(self._channel.address)
        record = self._stand_by(controller_channel)
        if record is None:
            return 0
        checkpoints = Checkpoints(folder.path)
        driver = Driver(self._config, controller_channel, checkpoints, self._job_start, folder)
        driving = threading.Thread(target=self._drive, args=(driver, record), daemon=True)
        driving.start()
        stuck, next_beat, next_ring = Silence(2 * TICK_S), 0.0, 0.0
        while self._exit_code is None and self._channel.latest().term <= record.term:
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + self._beat_s
                self._beat()
            if time.monotonic() >= next_ring:
                next_ring = time.monotonic() + _RING_EVERY_S
                self._channel.ring()
            if stuck.after(driver.handled) < self._config.recovery.hang_timeout_s:
                self._channel.store.add("lease", 1)
            self._channel.send(m.Tick())
            driving.join(min(TICK_S, self._beat_s))
        return self._exit_code or 0

    def _stand_by(self, controller_channel: Channel) -> m.Record | None:
        """Returns the record with which this agent became the controller, or None at the end."""
        store, lease = self._channel.store, Silence(2 * self._beat_s)
        while (record := self._channel.latest()).exit_code is None:
            self._beat()
            silent_s = self._silent_s = lease.after((record.term, store.add("lease", 0)))
            # If the controller was on this host, it was this agent's predecessor.
            if record.controller == self._host.first or silent_s >= self._config.recovery.host_s:
                previous = record if store.check(["record"]) else None
                with contextlib.suppress(DeposedError):
                    return controller_channel.seize(previous, self._host.first)
            time.sleep(self._beat_s)
        return None

    def _drive(self, driver: Driver, record: m.Record) -> None:
        try:
            with contextlib.suppress(DeposedError, DistError):
                driver.run(record, self._silent_s)
            self._exit_code = 0
        except OSError as error:
            say(f"error: the controller cannot use run.dir: {error}")
            self._exit_code = NO_STORAGE
        except Exception:
            traceback.print_exc()
            self._exit_code = BUG

    def _beat(self) -> None:
        record, answer = self._channel.latest(), self._answer
        self._channel.store.add(agent_key(self._host), 1)
        self._channel.send(answer)
        asked = record.link_check > answer.link_check
        healing = answer.unreachable and any(why == m.CUT_OFF for _, why in record.barred)
        if (asked or healing) and self._checking_links.acquire(blocking=False):
            hosts = self._channel.facts.hosts()
            hosts = [host for host in hosts if asked or host.first in answer.unreachable]
            arguments = record.link_check, hosts
            threading.Thread(target=self._link_check, args=arguments, daemon=True).start()

    def _link_check(self, number: int, hosts: Collection[Host]) -> None:
        def is_unreachable(host: Host) -> bool:
            reached = accepts(host.address, host.port, self._config.recovery.host_s / 2)
            return not reached and host.first != self._host.first

        try:
            with ThreadPoolExecutor(_PROBES_AT_ONCE) as pool:
                results = zip(hosts, pool.map(is_unreachable, hosts), strict=True)
                unreachable = tuple(host.first for host, missed in results if missed)
            self._answer = replace(self._answer, link_check=number, unreachable=unreachable)
        finally:
            self._checking_links.release()
