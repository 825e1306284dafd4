"""Test hosts: network namespaces on a bridge that is in a namespace of its own, the switch."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import forking
from tests.support.launching import command_environment, kill_family

SWITCH = 200  # as a host's number
CLONE_NEWNET = 0x40000000


class Process:
    def __init__(self, command, log, **options):
        self.log = Path(log)
        options["env"] = command_environment()
        with self.log.open("w") as file:
            self.popen = forking.Popen(command, stdout=file, stderr=file, **options)

    @property
    def output(self):
        return self.log.read_text()

    def kill(self):
        if self.popen.poll() is None:
            kill_family(self.popen.pid)
        self.popen.wait()


class Network:
    def __init__(self):
        self._names, self.processes = {}, []

    def build(self, hosts):
        if shutil.which("ip") is None:
            pytest.skip("test hosts need iproute2")
        try:
            self._add(SWITCH)
            self.ip(SWITCH, "link add br0 type bridge")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.strip()}")
        self.ip(SWITCH, f"address add {self.address(SWITCH)}/24 dev br0", "link set br0 up")
        for host in range(hosts):
            self._add(host)
            pair = f"link add port{host} type veth peer name eth0 netns {self._names[host]}"
            self.ip(SWITCH, pair, f"link set port{host} master br0 up")
            self.ip(host, f"address add {self.address(host)}/24 dev eth0", "link set eth0 up")
        return self

    def close(self):
        for process in self.processes:
            process.kill()
        for name in self._names.values():
            subprocess.run(["ip", "netns", "delete", name], check=True)

    @staticmethod
    def address(host):
        return f"10.77.0.{host + 1}"

    def start(self, host, *arguments):
        """A command of Python's, in a fork of this process."""
        return self._launch(
            host, [sys.executable, *arguments], preexec_fn=lambda: self._enter(host)
        )

    def spawn(self, host, *command):
        return self._launch(host, [*self.inside(host), *command])

    def _enter(self, host):
        with open(f"/var/run/netns/{self._names[host]}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), f"cannot enter host {host}")

    def _launch(self, host, command, **options):
        log = f"host-{host}.{len(self.processes)}.log"
        self.processes.append(Process([*map(str, command)], log, **options))
        return self.processes[-1]

    def inside(self, host):
        return ["ip", "netns", "exec", self._names[host]]

    def plug(self, host, plugged):
        """Unplugged, it vanishes without a word."""
        self.ip(SWITCH, f"link set port{host} {'master br0' if plugged else 'nomaster'}")

    def sever(self, a, b, severed=True):
        """Packets between the two go to a card that does not exist."""
        for host, other in ((a, b), (b, a)):
            entry = f"{self.address(other)} dev eth0"
            nowhere = f"replace {entry} lladdr 02:00:00:00:00:01 nud permanent"
            self.ip(host, f"neighbour {nowhere if severed else f'delete {entry}'}")

    def throttle(self, host, rate):
        limit = f"qdisc add dev eth0 root tbf rate {rate} burst 16kb latency 2s"
        subprocess.run(["tc", "-n", self._names[host], *limit.split()], check=True)

    def ip(self, host, *commands):
        for command in commands:
            _run("ip", "-n", self._names[host], *command.split())

    def _add(self, host):
        name = f"ntp-test-{os.getpid()}-{host}"
        _run("ip", "netns", "add", name)
        self._names[host] = name
        self.ip(host, "link set lo up")


def _run(*command):
    subprocess.run(command, check=True, capture_output=True, text=True)
