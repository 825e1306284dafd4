"""A short test between this host's workers, on the groups that a job would use."""

import contextlib
import functools
import itertools
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from ntp.comm.group import Group, GroupKey
from ntp.comm.lookups import stop_reverse_lookups
from ntp.comm.mesh import Mesh
from ntp.comm.store import LOOPBACK, Address
from ntp.comm.transport import Network
from ntp.comm.ucx import UcxError
from ntp.errors import Interrupted, UsageError
from ntp.hardware.device import open_device
from ntp.launcher.child import Child
from ntp.launcher.launch_store import start_store
from ntp.launcher.ucx_check import TIMEOUT_S, PairOfReaders, protocol_log
from ntp.waiting import poll_until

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


@dataclass(frozen=True)
class MeasuredReads(MeasuredLinks):
    transport: str  # in UCX's words
    staged: bool  # device memory went through the host's
    one_sided: bool  # or else the source had to write


def check_links(kind: str, workers: int, ucx: bool = False) -> list[MeasuredLinks]:
    """Each pair in turn, both ways at once. Raises `ConnectionError` if a worker fails."""
    stop_reverse_lookups()
    server, port = start_store(LOOPBACK, 0)
    address, children = Address(LOOPBACK, port, "links", TIMEOUT_S), list[Child]()

    def is_over() -> bool:
        codes = [child.poll() for child in children]
        return any(codes) or None not in codes

    try:
        for worker in range(workers):
            work = functools.partial(_work, address, kind, worker, workers, ucx)
            children.append(Child(work))
        poll_until(is_over, TIMEOUT_S * workers)
        for worker, child in sorted(enumerate(children), key=lambda x: not x[1].exit_code):
            if child.poll() != 0:
                how = "did not finish" if child.exit_code is None else child.fate
                why = address.connect().compare_set(f"why/{worker}", "", "").decode()
                raise ConnectionError(why or f"worker {worker} {how}")
        texts = address.connect().multi_get([f"measured/{worker}" for worker in range(workers)])
        measured = MeasuredReads if ucx else MeasuredLinks
        return [measured(**fields) for text in texts for fields in json.loads(text)]
    finally:
        for child in (server, *children):
            child.abandon()


def _work(address: Address, kind: str, worker: int, workers: int, ucx: bool) -> int:
    torch.set_num_threads(1)
    device, store = open_device(kind, worker), address.connect()
    key = GroupKey("host" if ucx else "side", tuple(range(workers)))
    mesh = Mesh(worker, device, Network(TIMEOUT_S, LOOPBACK), address.connect)
    mesh.begin(0, ())
    results = []
    try:
        mesh.form([key])
        with protocol_log() if ucx else contextlib.nullcontext() as log:
            for a, b in itertools.combinations(range(workers), 2):
                peer, pair = {a: b, b: a}.get(worker), None
                if log is not None and peer is not None:
                    pair = PairOfReaders(store, worker, peer, device, _LARGE_BYTES[kind], log)
                results += _measure(mesh[key], device, peer, pair, ucx)
    except Interrupted:
        raise ConnectionError(mesh.error) from None
    except (UcxError, UsageError) as error:
        store.set(f"why/{worker}", str(error).rstrip("."))
        return 1
    store.set(f"measured/{worker}", json.dumps(list(map(asdict, results))))
    return 0


def _measure(
    group: Group, device: torch.device, peer: int | None, pair: PairOfReaders | None, ucx: bool
) -> list[MeasuredLinks]:
    """All members call it for each pair. One with no peer sends nothing."""

    def exchange(size: int) -> tuple[float, bool]:
        if pair is not None:
            return _exchange(group, peer, *pair.buffers(size), pair.swap)
        sizes = [size // 8 * (rank == peer) for rank in range(group.size)]
        received, sent = torch.empty(2, sum(sizes), dtype=torch.int64, device=device)

        def swap(received: Tensor, sent: Tensor) -> None:
            if not ucx:
                group.all_to_all(received, sent, sizes, sizes).wait()

        return _exchange(group, peer, received, sent, swap)

    (latency_s, small), (seconds, large) = exchange(8), exchange(_LARGE_BYTES[device.type])
    _meet(group)  # so that nobody leaves early
    if peer is None:
        return []
    found = peer, group.rank, latency_s, _LARGE_BYTES[device.type] / seconds, small and large
    return [MeasuredLinks(*found) if pair is None else MeasuredReads(*found, *pair.close())]


def _exchange(
    group: Group,
    peer: int | None,
    received: Tensor,
    sent: Tensor,
    swap: Callable[[Tensor, Tensor], None],
) -> tuple[float, bool]:
    """The median time, and whether every word came right."""
    words, seconds, intact = torch.arange(len(sent), device=sent.device), [], True
    for turn in range(_ROUNDS):
        sent.copy_((words + turn * group.size + group.rank) * _MIXER)
        sent[:1].cpu()
        _meet(group)
        began = time.perf_counter()
        swap(received, sent)
        received[:1].cpu()
        seconds.append(time.perf_counter() - began)
        intact &= torch.equal(received, (words + turn * group.size + (peer or 0)) * _MIXER)
    return statistics.median(seconds), intact


def _meet(group: Group) -> None:
    group.all_reduce(arrived := torch.zeros(1, device=group.device)).wait()
    arrived.cpu()
