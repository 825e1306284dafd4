"""The change to glibc's resolver is needed, and harms no other lookup.

Each case runs in network and mount namespaces of its own, whose only DNS server is the test's.
"""

import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.launching import ROOT

FILES = {
    "resolv.conf": "nameserver 127.0.0.1\n",
    "nsswitch.conf": "hosts: files dns\n",
    "hosts": "127.0.0.1 localhost\n",
}
# /run is hidden since a caching daemon's socket there would lead out of the namespace.
SETUP = "ip link set lo up && mount -t tmpfs none /run && " + " && ".join(
    f"mount --bind {name} /etc/{name}" for name in FILES
)
PROGRAM = """
import contextlib, json, os, socket, sys, threading
from concurrent.futures import ThreadPoolExecutor
from torch.distributed import TCPStore
from ntp.comm import lookups

server, queries = socket.socket(type=socket.SOCK_DGRAM), []
server.bind(("127.0.0.1", 53))

def answer():
    while True:
        query, client = server.recvfrom(512)
        queries.append(query)
        server.sendto(query[:2] + b"\\x81\\x83" + query[4:], client)  # no such name

def asks(action):
    before = len(queries)
    with contextlib.suppress(socket.gaierror):
        action()
    return len(queries) > before

def connect():
    store = TCPStore("127.0.0.2", 0, is_master=True, wait_for_workers=False)
    TCPStore("127.0.0.2", store.port)

def look_up():
    socket.getaddrinfo("name.test", 1)

def case(prepare):
    if os.fork():
        return os.wait()
    threading.Thread(target=answer, daemon=True).start()
    found = {"preparing": asks(prepare), "store": asks(connect), "own": asks(look_up)}
    found["thread"] = asks(lambda: ThreadPoolExecutor().submit(look_up).result())
    print(json.dumps(found), flush=True)
    os._exit(0)

def without_the_change():
    lookups._stop_queries_of_this_thread = lambda: None
    lookups.stop_reverse_lookups()

for prepare in (lambda: None, without_the_change, lookups.stop_reverse_lookups):
    case(prepare)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the resolver is not glibc's")
def test_only_the_stores_lookups_stop_and_only_with_the_change():
    for name, text in FILES.items():
        Path(name).write_text(text)
    isolated = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*isolated, SETUP]).returncode:
        pytest.skip("needs unshare, iproute2 and user namespaces")
    script = f'{SETUP} && cd "$0" && exec "$@"'
    output = subprocess.check_output([*isolated, script, ROOT, sys.executable, "-c", PROGRAM])
    plain, unchanged, ours = map(json.loads, output.splitlines())
    assert plain["store"] and unchanged["store"]
    assert ours == {"preparing": False, "store": False, "own": True, "thread": True}
