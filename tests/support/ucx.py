"""For tests of UCX. NIXL is loaded only in forks, as it crashes a process that exits in order."""

import multiprocessing
import os
import subprocess
import traceback
from pathlib import Path

import pytest

from ntp.comm.group import Group
from ntp.comm.reads import ReadGroup
from ntp.comm.ucx import Endpoint
from ntp.state.transfer.reshard import Transfer
from tests.support.launching import TIMEOUT_S

UCX = ["reshard.transport=ucx", "reshard.chunk_bytes=2000"]
# UCX_TLS. Over TCP a source writes what it is asked for.
WAYS = {"reads": "all", "tcp": "tcp"}
both_ways = pytest.mark.parametrize("way", WAYS)


def fork(function, *arguments):
    def main():
        try:
            function(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    return process


def in_a_fork(function, *arguments):
    process = fork(function, *arguments)
    process.join(TIMEOUT_S)
    assert process.exitcode == 0


def wrap(owner, name, wrapper):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: wrapper(original, *arguments))


def watch():
    """Notes how messages go, and refuses a transfer by collectives."""

    def request(original, endpoint, operation, *rest):
        Path(f"did-{operation.name}").touch()
        return original(endpoint, operation, *rest)

    def begin(original, transfer, holdings, group, *rest):
        assert not isinstance(group, Group)
        original(transfer, holdings, group, *rest)

    wrap(Endpoint, "_request", request)
    wrap(Transfer, "__init__", begin)


def at_message(role, count, action):
    """In the first "source" or "reader" to have that many messages under way: once in the job."""

    def exchange(original, group, output, input, *sizes):
        pending = original(group, output, input, *sizes)
        group.count = getattr(group, "count", 0) + bool(len(input if role == "source" else output))
        if group.count == count and group._generation and claim(group.members[group.rank]):
            group.endpoint.poll()
            action()
        return pending

    wrap(ReadGroup, "all_to_all", exchange)


def claim(worker):
    try:
        with open("struck", "x") as file:
            file.write(str(worker))
    except FileExistsError:
        return False
    return True


def struck():
    return int(Path("struck").read_text())


def listeners(pids, prefix=()):
    """The addresses on which those processes listen, by TCP or UDP."""
    lines = subprocess.check_output([*prefix, "ss", "-Hltunp"], text=True).splitlines()
    own = [line for line in lines if any(f"pid={pid}," in line for pid in pids)]
    return [line.split()[4].rpartition(":")[0] for line in own]


def on_the_stand_in():
    """UCX reads the host memory behind its tensors, at a moment that no stream knows of."""
    from tests.support import stream_order

    def place(endpoint, message):
        return getattr(message, "host", message).data_ptr(), len(message), 0

    def use(writes):
        def by_the_network(original, endpoint, key, message):
            if hasattr(message, "host"):
                tensors = ([], [message.host]) if writes else ([message.host], [])
                card.run("a peer's access", *tensors)
                card.synchronize()
            original(endpoint, key, message)

        return by_the_network

    card, Endpoint.place = stream_order.Stream(kind="network"), place
    wrap(Endpoint, "offer", use(writes=False))
    wrap(Endpoint, "fetch", use(writes=True))
