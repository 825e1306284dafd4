"""A short test between this host's workers, on the groups that a job would use."""

import functools
import itertools
import json
import statistics
import time
from dataclasses import asdict, dataclass

import torch

from ntp.comm.group import Group, GroupKey
from ntp.comm.lookups import stop_reverse_lookups
from ntp.comm.mesh import Mesh
from ntp.comm.store import LOOPBACK, Address
from ntp.comm.transport import Network
from ntp.errors import Interrupted
from ntp.hardware.device import open_device
from ntp.launcher.child import Child
from ntp.launcher.launch_store import start_store
from ntp.waiting import poll_until

_TIMEOUT_S = 60.0  # for any one wait
_ROUNDS = 9
_LARGE_BYTES = {"cpu": 4 << 20, "cuda": 256 << 20}
_MIXER = -0x61C8864680B583EB


@dataclass(frozen=True)
class MeasuredLinks:
    source: int
    target: int
    latency_s: float
    bytes_per_s: float
    intact: bool


def check_links(kind: str, workers: int) -> list[MeasuredLinks]:
    """Each pair in turn, both ways at once. Raises `ConnectionError` if a worker fails."""
    stop_reverse_lookups()
    server, port = start_store(LOOPBACK, 0)
    address, children = Address(LOOPBACK, port, "links", _TIMEOUT_S), list[Child]()

    def is_over() -> bool:
        codes = [child.poll() for child in children]
        return any(codes) or None not in codes

    try:
        for worker in range(workers):
            children.append(Child(functools.partial(_work, address, kind, worker, workers)))
        poll_until(is_over, _TIMEOUT_S * workers)
        for worker, child in sorted(enumerate(children), key=lambda x: not x[1].exit_code):
            if child.poll() != 0:
                how = "did not finish" if child.exit_code is None else child.fate
                raise ConnectionError(f"worker {worker} {how}")
        texts = address.connect().multi_get([f"measured/{worker}" for worker in range(workers)])
        return [MeasuredLinks(**fields) for text in texts for fields in json.loads(text)]
    finally:
        for child in (server, *children):
            child.abandon()


def _work(address: Address, kind: str, worker: int, workers: int) -> int:
    torch.set_num_threads(1)
    device, key = open_device(kind, worker), GroupKey("side", tuple(range(workers)))
    mesh = Mesh(worker, device, Network(_TIMEOUT_S, LOOPBACK), address.connect)
    mesh.begin(0, ())
    results = []
    try:
        mesh.form([key])
        for a, b in itertools.combinations(range(workers), 2):
            peer = {a: b, b: a}.get(worker)
            latency_s, small = _exchange(mesh[key], device, peer, 8)
            seconds, large = _exchange(mesh[key], device, peer, _LARGE_BYTES[kind])
            if peer is not None:
                rate = _LARGE_BYTES[kind] / seconds
                results.append(
                    asdict(MeasuredLinks(peer, worker, latency_s, rate, small and large))
                )
        mesh[key].all_reduce(torch.zeros(1, device=device)).wait()  # so that nobody leaves early
        torch.zeros(1, device=device).cpu()
    except Interrupted:
        raise ConnectionError(mesh.error) from None
    store = address.connect()
    store.set(f"measured/{worker}", json.dumps(results))
    store.add("done", 1)
    return 0


def _exchange(
    group: Group, device: torch.device, peer: int | None, size: int
) -> tuple[float, bool]:
    """The median time, and whether every word came right. A member with no peer sends none."""
    sizes = [size // 8 * (rank == peer) for rank in range(group.size)]
    words = torch.arange(sum(sizes), device=device)
    received, seconds, intact = torch.empty_like(words), [], True
    for turn in range(_ROUNDS):
        sent = (words + turn * group.size + group.rank) * _MIXER
        group.all_reduce(start := torch.zeros(1, device=device)).wait()
        start.cpu()
        began = time.perf_counter()
        group.all_to_all(received, sent, sizes, sizes).wait()
        received[:1].cpu()
        seconds.append(time.perf_counter() - began)
        intact &= torch.equal(received, (words + turn * group.size + (peer or 0)) * _MIXER)
    return statistics.median(seconds), intact
