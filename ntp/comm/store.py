"""Serving and reaching a torch.distributed store."""

import fcntl
import ipaddress
import os
import socket
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

from torch.distributed import DistNetworkError, PrefixStore, Store, TCPStore

from ntp.errors import UsageError
from ntp.waiting import call_within

LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    prefix: str
    timeout_s: float  # for a key to be set

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def connect(self, deadline_s: float | None = None) -> Store:
        """With a deadline, every call has it, even if the store's host vanishes without a word."""

        def connect() -> Store:
            client = TCPStore(self.host, self.port, timeout=timedelta(seconds=self.timeout_s))
            return PrefixStore(self.prefix, client)

        if deadline_s is None:
            return connect()
        return cast(Store, _Bounded(_within(deadline_s, connect), deadline_s))


class _Bounded:
    """torch's client waits for an answer for ever. No thread is left between calls, for a fork."""

    def __init__(self, store: Store, deadline_s: float) -> None:
        self._store, self._deadline_s = store, deadline_s

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._store, name)
        return lambda *arguments: _within(self._deadline_s, lambda: method(*arguments))


def _within(deadline_s: float, call: Callable[[], Any]) -> Any:
    future = call_within(deadline_s, call, "ntp-store")
    if not future.done():
        raise DistNetworkError(f"no answer in {deadline_s:g} s")
    return future.result()


def accepts(host: str, port: int, timeout_s: float) -> bool:
    """Whether something listens there, and can be reached."""
    try:
        socket.create_connection((host, port), timeout_s).close()
    except OSError:
        return False
    return True


def await_listener(host: str, port: int, patience_s: float) -> None:
    """Or raise `ConnectionError`. torch's client would try for longer, and fill the terminal."""
    deadline = time.monotonic() + patience_s
    while True:
        try:
            return socket.create_connection((host, port), patience_s).close()
        except (OSError, UnicodeError) as error:
            if time.monotonic() > deadline:
                raise ConnectionError(getattr(error, "strerror", None) or str(error)) from None
        time.sleep(0.1)


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=4096)


def serve(listener: socket.socket) -> TCPStore:
    """It serves for as long as the result is kept."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)  # where its own client connects
    fd = listener.detach()
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=fd)


def own_address(store: Address) -> str:
    """Where other hosts reach this one: on `GLOO_SOCKET_IFNAME`, or else the way to the store."""
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        request = struct.pack("256s", names.partition(",")[0].encode()[:15])
        try:
            with socket.socket() as handle:
                return socket.inet_ntoa(fcntl.ioctl(handle, _SIOCGIFADDR, request)[20:24])
        except OSError as error:
            if names.partition(",")[0] not in dict(socket.if_nameindex()).values():
                raise UsageError(
                    f"GLOO_SOCKET_IFNAME={names} is not an interface of this host. Correct it, or "
                    "unset it to use the interface that leads to the store."
                ) from error
    with socket.create_connection((store.host, store.port), store.timeout_s) as connection:
        return str(connection.getsockname()[0])


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
