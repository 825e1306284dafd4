"""How a supervisor finds its job in the store, and its own place in that job.

A store may outlive a job, and a job a host. So supervisors send heartbeats. One that finds a job
with heartbeats joins it; if the job has ended or is silent, it begins the next.
"""

import contextlib
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch.distributed import DistError

from ntp.comm.store import Address, is_loopback
from ntp.config.settings import Config
from ntp.control.protocol.messages import Record, Refused
from ntp.control.service.assignment import Host
from ntp.control.service.channel import ADDRESS_FILE, Channel
from ntp.control.service.facts import supervisor_key
from ntp.errors import UsageError
from ntp.goodput.folder import claim_run_dir, share_claim
from ntp.state.storage.checkpoints import Checkpoints
from ntp.terminal import say

_POLL_S = 0.05
_QUIET_S = 5.0  # after which a wait says what it is for
_SAME_LAUNCH_S = 60.0
_SHARED = (
    *("layout", "batch", "sync", "reshard", "snapshot", "checkpoint", "audit"),
    *("stragglers", "power", "pace", "resume"),
)


class AlreadyRunError(Exception):
    """This host was launched again, and the others are in a later job of the same script."""


class Rendezvous:
    """A supervisor's connection to its job: joins or founds it, and sends heartbeats."""

    def __init__(self, store: Address, call: int, config: Config, speaks: bool) -> None:
        self._config, self._speaks = config, speaks
        self._refusal: str | None = None  # with which the last job ended, just now
        self._token = f"{os.getpid()} {secrets.token_hex(8)}"
        self._patience_s = max(3.0, config.recovery.host_s)  # for a heartbeat
        self._worker: int | None = None  # the first worker that this process supervises
        self._find_job(store, call)

    def heartbeat(self) -> bool:
        """Send a heartbeat. False once a later launch of this host has taken its place."""
        store = self.channel.store
        if self._worker is not None:
            if store.get(supervisor_key(self._worker)).decode() != self._token:
                return False
            store.add(f"pulse/{self._worker}", 1)
        store.add("pulse", 1)
        return True

    def node_offset(self, node: int, count: int) -> int:
        """The workers of the nodes before this one, which need not all have the same number."""
        store = self.channel.store
        if (known := int(store.compare_set(f"nodes/{node}", "", str(count)))) != count:
            raise UsageError(
                f"The job in this store has {known} workers on cluster.node={node}, and this "
                f"launch has {count}. Launch the node as before, or use another store."
            )
        return sum(int(self._await(f"nodes/{n}", f"cluster.node={n}")) for n in range(node))

    def claim_worker(self, worker: int) -> None:
        store, key = self.channel.store, supervisor_key(worker)
        holder = store.compare_set(key, "", self._token).decode()
        if holder != self._token and not self._is_beating(f"pulse/{worker}", self.heartbeat):
            holder = store.compare_set(key, holder, self._token).decode()
        if holder != self._token:
            raise UsageError(
                f"Worker {worker} is already running in the job at {self.channel.address}. Give "
                "each node an index of its own, and each job a store of its own."
            )
        self._worker = worker

    def open_folder(self, host: Host, held: contextlib.ExitStack) -> tuple[Path, dict[str, Any]]:
        """The run's folder, and the job's id and start time, which worker 0's supervisor picks."""
        store, setting = self.channel.store, self._config.run.dir
        ours = {name: vars(getattr(self._config, name)) for name in _SHARED}
        ours["run"] = {"seed": self._config.run.seed}
        if self._worker == 0 and not store.check(["founding"]):
            with self._heartbeats():
                folder = held.enter_context(claim_run_dir(setting))
                Checkpoints(folder).find()  # refuses a newer format
            facts = {"job": secrets.token_hex(8), "time": time.time(), "dir": str(folder)}
            with contextlib.suppress(OSError):  # other hosts will say that they cannot see it
                text = json.dumps({**asdict(self.channel.address), "job": facts["job"]})
                (folder / ADDRESS_FILE).write_text(text)
            store.set("founding", json.dumps({**facts, "address": host.address, "settings": ours}))
            return folder, facts
        facts = json.loads(self._await("founding", "the host of worker 0"))
        _check_settings(facts["settings"], ours)
        if is_loopback(facts["address"]) != is_loopback(host.address):
            raise UsageError(
                f"Worker 0's host reaches the store from {facts['address']}, and this one from "
                f"{host.address}, so they cannot reach each other. Name the store by an address "
                "that is not loopback on any host, or set GLOO_SOCKET_IFNAME."
            )
        folder = Path(facts["dir"] if setting is None else setting).expanduser().resolve()
        if host.count < self._config.layout.workers:
            self._check_shared(folder, facts["job"])
        if self._worker == host.first:
            held.enter_context(share_claim(folder))
        return folder, facts

    def withdraw(self, error: UsageError) -> None:
        """Tell a job that would otherwise wait for this host."""
        with contextlib.suppress(DistError):
            self.channel.store.set("refused", str(time.time()))
            if self._worker == 0 and not self.channel.store.check(["founding"]):
                self.channel.overrule(Record(exit_code=2, reason=str(error)))
            elif self._worker is not None and self.channel.latest().exit_code is None:
                self.channel.send(Refused(f"On {socket.gethostname()}: {error}"))
                self.channel.flush()

    def _find_job(self, address: Address, call: int) -> None:
        """Sets `channel` to that of the running job, or of a new one."""
        deadline_s, ours = self._config.recovery.store_s, f"{call} {self._token}"
        root = address.connect(deadline_s)
        job = root.compare_set("job", "", f"0 {ours}").decode()

        def channel_of(number: int) -> Channel:
            return Channel(replace(address, prefix=f"{address.prefix}/{number}"), deadline_s)

        while True:
            number, its_call = map(int, job.split()[:2])
            self.channel: Channel = channel_of(number)

            def unchanged(job: str = job) -> bool:
                return self.channel.latest().exit_code is None and root.get("job").decode() == job

            if job.endswith(ours) or self._is_beating("pulse", unchanged):
                break
            job = root.compare_set("job", job, f"{number + 1} {ours}").decode()
            if job.endswith(ours):  # the last job's hosts may still be reading its keys
                for key in root.list_keys():
                    if key.lstrip("/").startswith(f"{number - 1}/"):
                        root.delete_key(key)
        if its_call > call:
            raise AlreadyRunError
        if its_call < call:
            raise UsageError("The other hosts are still in an earlier ntp.run of this script.")
        if number and (last := channel_of(number - 1)).store.check(["refused"]):
            recent = time.time() - float(last.store.get("refused")) < _SAME_LAUNCH_S
            if recent and (record := last.latest()).exit_code == 2:
                self._refusal = record.reason

    @contextlib.contextmanager
    def _heartbeats(self) -> Iterator[None]:
        """Send heartbeats from a thread, around work that a file system may hold up."""
        done = threading.Event()

        def keep() -> None:
            with contextlib.suppress(DistError):
                while not done.wait(_POLL_S):
                    self.heartbeat()

        thread = threading.Thread(target=keep, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _is_beating(self, key: str, worth_waiting: Callable[[], bool]) -> bool:
        store = self.channel.store
        first = store.add(key, 0)
        for _ in range(round(self._patience_s / _POLL_S)):
            if not worth_waiting():
                break
            if store.add(key, 0) != first:
                return True
            time.sleep(_POLL_S)
        return False

    def _await(self, key: str, whom: str) -> bytes:
        timeout_s = self._config.recovery.start_timeout_s
        began, silent = time.monotonic(), self._speaks
        while not self.channel.store.check([key]):
            self.heartbeat()
            if (record := self.channel.latest()).exit_code is not None:
                raise UsageError(record.reason)
            if self._refusal is not None and time.monotonic() - began > 3 * self._patience_s:
                raise UsageError(self._refusal)  # this host belongs to that launch, and came late
            if time.monotonic() - began > timeout_s:
                raise UsageError(
                    f"Waited recovery.start_timeout_s={timeout_s:g} for {whom}. Check that every "
                    "host was launched, with the same store."
                )
            if silent and time.monotonic() - began > _QUIET_S:
                say(f"waiting for {whom}")
                silent = False
            time.sleep(_POLL_S)
        return self.channel.store.get(key)

    def _check_shared(self, folder: Path, job: str) -> None:
        for _ in range(round(self._patience_s / _POLL_S)):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                os.listdir(folder)  # which makes NFS forget that the file was missing
                if json.loads((folder / ADDRESS_FILE).read_bytes())["job"] == job:
                    return
            self.heartbeat()
            time.sleep(_POLL_S)
        raise UsageError(
            f"run.dir must be shared storage, but this host does not see in {folder} what the "
            "host of worker 0 wrote to its own. Name a folder that every host mounts."
        )


def _check_settings(theirs: dict[str, dict[str, Any]], ours: dict[str, dict[str, Any]]) -> None:
    for group, values in ours.items():
        for name, value in values.items():
            if (known := theirs[group].get(name)) != value:
                raise UsageError(
                    f"The job has {group}.{name}={known}, and this host was given {value}. Launch "
                    "every host with the same settings."
                )
