"""A launch's own store: torchrun's, or one that its first process starts.

It is the job's store too, unless `cluster.store` names another.
"""

import contextlib
import functools
import os
import socket
import threading
from dataclasses import replace

from torch.distributed import DistError, HashStore, Store

from ntp.comm.store import LOOPBACK, Address, accepts, await_listener, listen, serve
from ntp.config.settings import RecoveryConfig
from ntp.errors import UsageError
from ntp.launcher.child import Child
from ntp.launcher.site import Launcher
from ntp.terminal import say
from ntp.waiting import poll_until

FAREWELL_S = 10.0


class LaunchStore:
    """For one call of `ntp.run`. A store that only this call needs ends with `held`."""

    def __init__(self, launcher: Launcher | None, call: int, held: contextlib.ExitStack) -> None:
        self._launcher = launcher
        host, port = (LOOPBACK, 0) if launcher is None else (launcher.host, launcher.port)
        if launcher is None:
            server, port = start_store(host, port)
            held.callback(server.abandon)
        elif launcher.agent_store:
            await_listener(host, port, FAREWELL_S)
        elif launcher.is_torchrun and launcher.rank:
            await_listener(host, port, RecoveryConfig.start_timeout_s)
        elif launcher.is_torchrun:
            port = _lasting_store(launcher)
        self.address = Address(host, port, "ntp", RecoveryConfig.start_timeout_s)
        restarts = 0 if launcher is None else launcher.restarts  # whose keys torchrun's store keeps
        own = replace(self.address, prefix=f"launch/{restarts}/{call}")
        if launcher is None or launcher.is_torchrun:
            self._client = own.connect()
        else:
            self._client = own.connect(3 * FAREWELL_S) if _is_up(own) else HashStore()

    def refuse(self, error: UsageError) -> int:
        """One supervisor prints the error. The rest wait, as any exit may get all killed."""
        key = "refusals"
        if self._launcher is not None and self._launcher.is_torchrun:  # each has its own output
            key += f"/{socket.gethostname()}/{os.getppid()}"
        speaks = True
        with contextlib.suppress(DistError):
            if self._client.add(key, 1) > 1:
                self._client.wait([f"{key}/said"])
                speaks = False
        if speaks:
            say(f"error: {error}")
            with contextlib.suppress(DistError):
                self._client.set(f"{key}/said", "")
        return 2

    def leave(self, exit_code: int) -> None:
        """The process that has the store leaves last."""
        launcher, client = self._launcher, self._client
        if launcher is None or launcher.agent_store:
            return
        if not launcher.is_torchrun and not _is_up(self.address):
            return  # torch's client would print a stack for each call
        if exit_code and not launcher.is_torchrun:
            # mpirun kills all once one has failed, and task 0 may still be finishing the sinks.
            with contextlib.suppress(DistError):
                if launcher.rank == 0:
                    client.set("finished", "")
                poll_until(lambda: client.check(["finished"]), FAREWELL_S)
        await_farewells(client, 0 if launcher.rank else launcher.world_size)


def start_store(host: str, port: int) -> tuple[Child, int]:
    with listen(host, port) as listener:
        return Child(lambda: _serve(listener)), listener.getsockname()[1]


def await_farewells(client: Store, count: int) -> None:
    """Say that this process needs the store no more, and wait until `count` have said so."""
    with contextlib.suppress(DistError):
        # Unlike `add`, this does not wait for a host that may be gone.
        client.append("farewells", ".")  # type: ignore[attr-defined]
        poll_until(lambda: not count or len(client.get("farewells")) >= count, FAREWELL_S)


def _is_up(address: Address) -> bool:
    """With `cluster.store` a script outlives task 0's node, and then each task is by itself."""
    return accepts(address.host, address.port, FAREWELL_S)


@functools.cache
def _lasting_store(launcher: Launcher) -> int:
    """It serves all of the script's jobs, as other ranks may connect for the next at any moment."""
    # A host's own name often stands for loopback there, and for its real address elsewhere.
    several_hosts = launcher.local_world_size < launcher.world_size
    named = several_hosts and launcher.host == socket.gethostname()
    return start_store("" if named else launcher.host, launcher.port)[1]


def _serve(listener: socket.socket) -> int:
    _server = serve(listener)
    threading.Event().wait()  # until the supervisor kills it
    return 0
