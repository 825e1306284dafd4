"""A stand-in for `ProcessGroupNCCL`, under the real NCCL transport. Its bytes travel by gloo.

It follows the sources of NCCL 2.28 and torch 2.11, for a communicator that does not block. A
worker's kernels run one at a time, in launch order across all its groups. One whose peer is dead
spins until it is aborted, and then looks finished, with garbage in its output. So does one whose
peer has aborted, without spinning.

N1  An abort waits for every kernel on the device. `_group_start` groups nothing.
N2  A work counts as completed once its communicator has an error, though its kernel still spins.
N3  Asking a work or an event can block the process. Waiting on a failed work aborts in line.
N4  A failed all-to-all raises a plain `RuntimeError`.
N5  No call may overlap an abort. A launch polls while the device's queue is full, until a timeout.
    A call that waits for the communicator to be built holds the mutex that an abort needs.
N6  The first use of an algorithm waits for all members, unless NCCL_RUNTIME_CONNECT=0. That of an
    all-to-all always does.
N7  An abort is not safe with NVLS.
N8  Without cuMem host allocations, an abort waits until the other live members abort too.
N9  `get_error` may never show an error.

What would crash or hang a real worker is written down, for `assert_obeyed`.
"""

import contextlib
import functools
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.distributed import DistBackendError, FileStore, ProcessGroupGloo

from ntp.comm.mesh import TRANSPORTS
from ntp.comm.nccl import NcclTransport
from tests.support import stream_order, strict_device
from tests.support.launching import alive
from tests.support.order import assert_one_order
from tests.support.stream_order import violation

FOLDER = Path("nccl")  # through which the members of a communicator see each other
_POLL_S = 0.005
_TREE_BYTES = 1 << 10  # a smaller all-reduce takes one algorithm, and a larger one another


@dataclass
class Behaviour:
    build_s: float = 0.0  # for a communicator, once all its members have begun
    connect_s: float = 0.0  # at a first use
    abort_s: float = 0.0
    error_after_s: float | None = None  # from a dead peer to NCCL's error; over NVLink none comes
    hides_errors: bool = False  # N9
    cumem_host: bool = True  # N8
    on_call: Callable[[str], None] = lambda what: None  # "build", "connect", "launch" or "kernel"


behaviour = Behaviour()


class _Work:
    def __init__(self, group, event, tensors):
        self._group, self._event, self._stash = group, event, tensors

    def is_completed(self):
        with self._group.mutex:
            failed = self._group.failed
        return failed or self._event.query()

    def wait(self, timeout=None):
        self._event.wait()
        self._stash = None
        if self._group.failed:
            self._group.abort()
            raise DistBackendError("NCCL error: remote process exited")
        return True


@functools.cache
def _device_thread(pid):
    jobs = queue.SimpleQueue()

    def run():
        while True:
            jobs.get()()

    threading.Thread(target=run, daemon=True).start()
    return jobs


class ProcessGroupNCCL:
    class Options:
        def __init__(self):
            self.config = SimpleNamespace(blocking=1)
            self._timeout = timedelta(minutes=10)

    def __init__(self, store, rank, size, options):
        assert options.config.blocking == 0, "a blocking communicator cannot be aborted"
        assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0", "torch would end the process"
        self.mutex = threading.RLock()
        self._store, self._rank, self._size = store, rank, size
        self._name = self._gloo = self._error_at = None
        self._built, self._aborted = threading.Event(), threading.Event()
        self._polling = False
        self._connected = {"tree", "ring"} if os.getenv("NCCL_RUNTIME_CONNECT") == "0" else set()
        self._count = itertools.count()
        self._stream = stream_order.Stream(kind="nccl")

    @property
    def failed(self):
        return self._error_at is not None and time.monotonic() >= self._error_at

    def eager_connect_single_device(self, device):
        """Returns once it has the communicator's id. A thread of NCCL's does the rest."""
        assert device.type == strict_device.NAME
        if self._rank == 0:
            self._store.set("0", os.urandom(8).hex())
        self._name = self._store.get("0").decode()
        threading.Thread(target=self._build, daemon=True).start()

    def get_error(self):
        shown = self.failed and not behaviour.hides_errors
        return SimpleNamespace(name="COMM_ERROR" if shown else "SUCCESS")

    def _group_start(self):
        pass

    def _group_end(self):
        pass

    def abort(self):
        if self._name is None:
            return  # there is no communicator yet, and one that comes is not aborted
        with self.mutex:
            if self._polling:
                violation("N5: an abort while a launch polls the communicator")
            if os.getenv("NCCL_NVLS_ENABLE") != "0":
                violation("N7: an abort with NVLS")
            self._aborted.set()
            self._mark("aborted")
            self._close_sockets()
            stream_order.await_all_kernels()
            while not (behaviour.cumem_host or self._built_by_all_and_left()):
                time.sleep(_POLL_S)
            time.sleep(behaviour.abort_s)

    def allreduce(self, tensors, options=None):
        (tensor,) = tensors
        algorithm = "tree" if tensor.nbytes < _TREE_BYTES else "ring"
        return self._launch(
            algorithm, tensor, tensor, options, lambda out, _: self._gloo.allreduce([out])
        )

    def broadcast(self, tensors, options):
        (tensor,), root = tensors, options.rootRank
        return self._launch(
            "ring", tensor, tensor, options, lambda out, _: self._gloo.broadcast(out, root)
        )

    def reduce(self, tensors, options):
        (tensor,), root = tensors, options.rootRank
        return self._launch(
            "ring", tensor, tensor, options, lambda out, _: self._gloo.reduce(out, root)
        )

    def alltoall_base(self, output, input, output_sizes, input_sizes, options=None):
        def exchange(*pair):
            return self._gloo.alltoall_base(*pair, output_sizes, input_sizes)

        try:
            return self._launch("p2p", output, input, options, exchange)
        except DistBackendError as error:
            raise RuntimeError(f"NCCL Error 6: {error}") from None

    def _build(self):
        self._mark("pid", os.getpid())
        behaviour.on_call("build")
        while not (self._all_marked("pid") or self._aborted.is_set()):
            time.sleep(_POLL_S)
        if self._aborted.wait(behaviour.build_s):
            return
        self._pids = [int(self._path("pid", rank).read_text()) for rank in range(self._size)]
        options = ProcessGroupGloo._Options()
        options._timeout = timedelta(minutes=10)
        options._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        with contextlib.suppress(RuntimeError):  # with a member gone, it is never built
            store = FileStore(str(self._path("store", "")))
            self._gloo = ProcessGroupGloo(store, self._rank, self._size, options)
            if log := os.getenv("NCCL_DEBUG_FILE"):
                with open(log.replace("%p", str(os.getpid())), "a") as file:
                    print(f"stand-in: nranks {self._size} by gloo - Init COMPLETE", file=file)
            self._built.set()
        if self._aborted.is_set():
            self._close_sockets()

    def _launch(self, algorithm, output, input, options, collective):
        for tensor in (output, input):
            if not (isinstance(tensor, strict_device.StrictTensor) and tensor.is_contiguous()):
                raise ValueError("Tensors must be on the device, and dense")
        stream_order.device_call()
        if self._aborted.is_set():
            violation("N5: a launch on a communicator whose abort has begun")
        with self.mutex:
            if self._aborted.is_set():
                raise DistBackendError("NCCL communicator was aborted")
            self._poll(self._built.is_set)
        if algorithm != "p2p" and not output.numel():
            return _Work(self, stream_order.Event(), ())  # NCCL launches nothing for it
        stream, waits = stream_order.current_stream(), options is None or options.asyncOp
        if waits:
            self._stream.wait_stream(stream)
            stream = self._stream
        self._polling = True
        try:
            behaviour.on_call("launch")
            self._connect(algorithm)
            full = stream_order.enqueue(stream.clock)
            self._poll(lambda: all(kernel.ended.is_set() for kernel in full))
        finally:
            self._polling = False
        number = next(self._count)
        with open(f"order-{os.getpid()}", "a") as order:
            order.write(f"{self._name}/{number}\n")
        stream.run("a collective", [input.host], [output.host])
        kernel = _Kernel(self, number, stream, output.host, input.host, collective)
        _device_thread(os.getpid()).put(kernel.run)
        return _Work(self, stream.record_event(), (output, input)) if waits else None

    def _connect(self, algorithm):
        if algorithm not in self._connected:
            if threading.current_thread() is threading.main_thread():
                violation(f"N6: the first {algorithm} collective, which no halt can interrupt")
            self._mark(algorithm)
            behaviour.on_call("connect")
            self._poll(lambda: self._all_marked(algorithm))
            time.sleep(behaviour.connect_s)
            self._connected.add(algorithm)

    def _poll(self, done):
        """As torch does while NCCL says "in progress". After an abort it says so for ever."""
        deadline = time.monotonic() + int(os.getenv("TORCH_NCCL_NONBLOCKING_TIMEOUT", "1800"))
        while self._aborted.is_set() or self.failed or not done():
            if self.failed and not self._aborted.is_set():
                raise DistBackendError("NCCL error in: remote process exited")
            if time.monotonic() > deadline:
                raise DistBackendError("NCCL timeout in: NCCLUtils.cpp")
            time.sleep(_POLL_S)

    def _close_sockets(self):
        for peer in range(self._size if self._gloo is not None else 0):
            if peer != self._rank:
                with contextlib.suppress(RuntimeError):
                    self._gloo.recv([torch.empty(1)], peer, 1).wait(timedelta(milliseconds=1))

    def _built_by_all_and_left(self):
        pids = enumerate(self._pids if self._built.is_set() else ())
        return all(self._path("aborted", rank).exists() or not alive(pid) for rank, pid in pids)

    def _path(self, what, rank):
        return FOLDER / f"{self._name}-{what}-{rank}"

    def _mark(self, what, text=""):
        FOLDER.mkdir(exist_ok=True)
        partial = self._path(f"partial {what}", self._rank)
        partial.write_text(str(text))
        partial.rename(self._path(what, self._rank))

    def _all_marked(self, what):
        return all(self._path(what, rank).exists() for rank in range(self._size))


class _Kernel(stream_order.Kernel):
    def __init__(self, group, number, stream, output, input, collective):
        self._group, self._output, self._input = group, output, input
        self._collective, self._stuck = collective, group._path("stuck", number)
        with _spoiling:
            super().__init__(stream)
            if any(kernel.stuck for kernel in list(stream_order.kernels)):
                self._spoil()

    def run(self):
        group, result = self._group, self._output.clone()
        behaviour.on_call("kernel")
        if self._completes(result):
            if not self.written.is_set():
                self._output.copy_(result)
        else:
            with _spoiling:
                for kernel in list(stream_order.kernels):
                    kernel._spoil()
            released = False  # a peer's sockets close before it is seen to be dead
            while all(map(alive, group._pids)) and not released:
                released = group._aborted.wait(_POLL_S) or self._peer_aborted()
            if not all(map(alive, group._pids)):
                if behaviour.error_after_s is not None and group._error_at is None:
                    group._error_at = time.monotonic() + behaviour.error_after_s
                group._aborted.wait()
        self._output = self._input = None
        self.end()

    def _completes(self, result):
        group = self._group
        with contextlib.suppress(RuntimeError):
            work = None if group._aborted.is_set() else self._collective(result, self._input)
            while not group._aborted.is_set():
                with contextlib.suppress(RuntimeError):
                    work.wait(timedelta(milliseconds=20))
                if work.is_completed():
                    return work.wait()
                if self._stuck.exists() or not all(map(alive, group._pids)):
                    break
        return False

    def _peer_aborted(self):
        return any(self._group._path("aborted", rank).exists() for rank in range(self._group._size))

    def _spoil(self):
        """It is stuck, or behind one that is; and so its peers' kernels are."""
        if not self.written.is_set() and (output := self._output) is not None:
            output.fill_(77)  # finite, so that nothing downstream notices by itself
            self._stuck.touch()
            Path("garbage").touch()
            self.written.set()


_spoiling = threading.Lock()


def install(threads=False, **changes):
    """Autograd gives the device a thread, as it does a GPU, only if it has not run before."""
    strict_device.install()
    torch.autograd.set_multithreading_enabled(threads)
    torch.distributed.ProcessGroupNCCL = ProcessGroupNCCL
    TRANSPORTS[strict_device.NAME] = NcclTransport
    vars(behaviour).update(changes)


def assert_obeyed():
    """No rule was broken, and the workers' orders have no cycle, on which NCCL could deadlock."""
    broken = Path(stream_order.violations)
    assert not broken.exists(), "\n".join(dict.fromkeys(broken.read_text().splitlines()))
    assert_one_order("order-*")


STRICT = [f"run.device={strict_device.NAME}", "sync.bucket_bytes=700", "reshard.chunk_bytes=1500"]
