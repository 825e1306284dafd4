"""Finds and loads NVIDIA's NIXL, whose wheels bundle UCX, and tells UCX where it may listen.

Only its compiled module is loaded. The package around that reconfigures Python's logging, which
closes the script's handlers, and makes each agent's progress thread spin.
"""

import fcntl
import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import ipaddress
import os
import socket
import struct
import sys
import threading
from pathlib import Path
from typing import Any

import torch

from ntp.comm.environment import set_for_ucx
from ntp.errors import UsageError

_OLDEST = 1, 5
_SIOCGIFADDR = 0x8915
_RDMA_DEVICES = Path("/sys/class/infiniband")
_ADVICE = "Run `pip install 'ntp[ucx]'` on every host, or set reshard.transport=collective."
_loading = threading.Lock()


def find() -> importlib.machinery.ModuleSpec:
    """The compiled module for this torch's CUDA, or a `UsageError`. It loads nothing."""
    majors = [torch.version.cuda.partition(".")[0]] if torch.version.cuda else ["13", "12"]
    for package in (f"nixl_cu{major}" for major in majors):
        if (found := importlib.util.find_spec(package)) is None:
            continue
        version = importlib.metadata.version(package)
        folders = found.submodule_search_locations
        spec = importlib.machinery.PathFinder.find_spec(f"{package}._bindings", folders)
        if spec is None or tuple(map(int, version.split(".")[:2])) < _OLDEST:
            needed = "{}.{} or later".format(*_OLDEST)
            raise UsageError(f"UCX needs NIXL {needed}, and this host has {version}. {_ADVICE}")
        return spec
    raise UsageError(f"UCX needs the package nixl-cu{majors[0]}, which is not installed. {_ADVICE}")


def load(address: str) -> Any:
    """The module. Its agents will listen only on the interface that has `address`.

    The first call sets the environment, so it belongs to the main thread.
    """
    with _loading:
        return _load(address)


@functools.cache
def _load(address: str) -> Any:
    spec = find()
    set_for_ucx(_devices(address))
    if spec.name not in sys.modules:
        assert spec.loader is not None
        try:
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        except ImportError as error:
            raise UsageError(f"NIXL does not load: {error}. {_ADVICE}") from None
        sys.modules[spec.name] = module
    return sys.modules[spec.name]


def _devices(address: str) -> list[str]:
    """That interface, and between hosts the RDMA ports: those of `UCX_NET_DEVICES`, or all."""
    if ipaddress.ip_address(address).is_loopback:
        return ["lo"]
    ports = [f"{port.parts[-3]}:{port.name}" for port in sorted(_RDMA_DEVICES.glob("*/ports/*"))]
    if (setting := os.environ.get("UCX_NET_DEVICES") or "all") != "all":
        named, negated = set(setting.removeprefix("^").split(",")), setting.startswith("^")
        ports = [x for x in ports if named.isdisjoint((x, x.partition(":")[0])) == negated]
    return [_interface(address), *ports]


def _interface(address: str) -> str:
    wanted = ipaddress.ip_address(address.partition("%")[0])
    if wanted.version == 6:
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            if int(line.split()[0], 16) == int(wanted):
                return line.split()[-1]
    with socket.socket() as handle:
        for _, name in socket.if_nameindex():
            try:
                reply = fcntl.ioctl(handle, _SIOCGIFADDR, struct.pack("256s", name.encode()))
            except OSError:  # it has no address
                continue
            if reply[20:24] == wanted.packed:
                return name
    raise UsageError(
        f"UCX listens on an interface's first address, and this host's, {address}, is none of "
        "those. Set GLOO_SOCKET_IFNAME to an interface that the other hosts reach."
    )
