"""A network namespace for each worker: fast links inside a domain, and a slow one between them."""

import ctypes
import multiprocessing
import os
import subprocess
from collections.abc import Callable
from pathlib import Path

import ntp
from tests.support.network import SWITCH, Network

_CLONE_NEWNET, _CLONE_NEWNS = 0x40000000, 0x20000
_MTU, _PAYLOAD = 9000, 8948 / 9014  # of a frame, after its headers
_TIMEOUT_S = 900


class Fabric(Network):
    def wire(self, domains: int, size: int, bytes_per_s: float) -> None:
        """Each slow link carries that much payload each way. The fast ones have no limit."""
        self._hosts = domains * size
        self.build(self._hosts)
        rate = f"rate {8 * bytes_per_s / _PAYLOAD:.0f}bit burst 10kb latency 2s"
        self.ip(SWITCH, "link add br1 type bridge", "link set br1 up")
        for host in range(self._hosts):
            pair = f"link add near{host} type veth peer name eth1 netns {self._names[host]}"
            self.ip(SWITCH, pair, f"link set near{host} master br1 up")
            self.ip(host, "link set eth1 up")
            for place, card in ((host, "eth0"), (SWITCH, f"port{host}")):
                self.ip(place, f"link set {card} mtu {_MTU}")
                limit = f"tc -n {self._names[place]} qdisc add dev {card} root tbf {rate}"
                subprocess.run(limit.split(), check=True)
            for peer in (peer for peer in range(self._hosts) if peer != host):
                card = "eth1" if peer // size == host // size else "eth0"
                # A GPU's fabric sends at its full rate at once, with no probing and no slow start.
                tcp = f"src {self.address(host)} congctl reno initcwnd 64 initrwnd 64"
                self.ip(host, f"route add {self.address(peer)} dev {card} {tcp} table 7")
                # UCX goes only where its own card has the best route.
                self.ip(host, f"route add {self.address(peer)} dev eth0")
            self.ip(host, "rule add lookup 7")

    def run(self, train: Callable[[ntp.Job], None], settings: list[str], log: Path) -> None:
        """As under torchrun with one worker a node, but forked, which saves an import in each."""

        def node(host: int) -> None:
            with open(f"/run/netns/{self._names[host]}") as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), "cannot enter the namespace")
            if ctypes.CDLL(None).unshare(_CLONE_NEWNS) == 0:  # UCX finds interfaces in /sys
                mounts = "mount --make-rslave / && mount -t sysfs sysfs /sys"
                subprocess.run(mounts, shell=True, check=True)
            for stream in (1, 2):
                os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
            os.environ.update(RANK=str(host), WORLD_SIZE=str(self._hosts), LOCAL_RANK="0")
            os.environ.update(
                LOCAL_WORLD_SIZE="1", MASTER_ADDR=self.address(0), MASTER_PORT="29500"
            )
            ntp.run(train, settings)

        fork = multiprocessing.get_context("fork")
        nodes = [fork.Process(target=node, args=(host,)) for host in range(self._hosts)]
        try:
            for process in nodes:
                process.start()
            for process in nodes:
                process.join(_TIMEOUT_S)
                assert process.exitcode == 0, log.read_text()
        finally:
            for process in (process for process in nodes if process.is_alive()):
                process.kill()
