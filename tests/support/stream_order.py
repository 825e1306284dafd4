"""Streams for the strict device. Work still runs at once, but its order on a GPU is checked.

Each stream has a vector clock, and each storage remembers who used which of its bytes. It is an
error to use bytes that another stream wrote, or to write those that it read, with no event or read
by the host between the two. So is freeing memory that another stream may still be using, since
CUDA's allocator gives it at once to the next tensor of the stream that allocated it.

Only a collective's kernel takes time. An operation behind one waits for its output. If the kernel
is stuck, that is garbage, and the host runs ahead as it does on a GPU: until it reads from the
device, or the launch queue is full.
"""

import contextlib
import threading

import torch

queue_depth = 1024  # launches that fit behind a stuck kernel
violations = "violations"  # the file in which all processes list the rules that they broke
_FREEING_THREADS = "ntp-records", "ntp-heartbeat", "ntp-deadlines"  # which must never block

_local = threading.local()
_lock = threading.RLock()
_streams = []
_host = {}  # the clock of what the host has waited for
joins = []  # the side streams that the compute stream waited for
kernels = []  # that have not ended, in launch order
blocked = set()  # the threads that wait for the device


class StreamOrderError(AssertionError):
    pass


def violation(rule):
    with open(violations, "a") as file:
        file.write(f"{rule}, in the thread {threading.current_thread().name}\n")


def device_call():
    if threading.current_thread().name in _FREEING_THREADS:
        violation("N3: a call to the device, which may block")


def set_device(device):
    _local.device = device


def _on_current_device():
    """In a new thread that is GPU 0, whatever the worker's is."""
    if threading.current_thread().name.startswith("ntp-") and not hasattr(_local, "device"):
        violation("a use of the current device, which was never set")


class Kernel:
    """A collective's, as the latest operation of its stream."""

    def __init__(self, stream):
        self.stream, self.tick = stream, stream.clock[stream]
        self.written = threading.Event()  # its output is there, or garbage is
        self.ended = threading.Event()
        self.queued = 0  # launches behind it since it is stuck
        stream.kind = "nccl"
        kernels.append(self)

    @property
    def stuck(self):
        return self.written.is_set() and not self.ended.is_set()

    def end(self):
        kernels.remove(self)
        self.ended.set()
        self.written.set()


def _ahead_of(clock):
    return [kernel for kernel in list(kernels) if clock.get(kernel.stream, 0) >= kernel.tick]


def _await_kernels(chosen):
    device_call()
    blocked.add(threading.get_ident())
    for kernel in chosen:
        kernel.ended.wait()
    blocked.discard(threading.get_ident())


def await_all_kernels():
    """As freeing device memory does."""
    for kernel in list(kernels):
        kernel.ended.wait()


def enqueue(clock):
    """Count a launch. Returns the stuck kernels that it finds a full queue behind."""
    stuck = [kernel for kernel in _ahead_of(clock) if kernel.stuck]
    for kernel in stuck:
        kernel.queued += 1
    return [kernel for kernel in stuck if kernel.queued > queue_depth]


def _merge(clock, other):
    with _lock:
        for stream, tick in other.items():
            clock[stream] = max(tick, clock.get(stream, 0))


class Stream:
    def __init__(self, device=None, priority=0, kind="side"):
        self.kind, self.clock, self.freed = kind, {self: 0}, []
        self.copies = []  # to the host, which has yet to wait for them
        _streams.append(self)

    def wait_event(self, event):
        if self is compute and event.stream.kind == "side":
            joins.append(event.stream)
        _merge(self.clock, event.clock)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        self.record_event().synchronize()

    def admit(self):
        """Before an operation."""
        if kernels:
            for kernel in _ahead_of(self.clock):
                kernel.written.wait()
            if full := enqueue(self.clock):
                _await_kernels(full)

    def run(self, what, read, written):
        """An operation on those host tensors."""
        with _lock:
            while self.freed:
                for other, uses in self.freed.pop().items():
                    if self._unordered(other, max(uses.values())):
                        raise StreamOrderError(f"memory freed in use by a {other.kind} stream")
            self.clock[self] += 1
            for tensors, writes in ((read, False), (written, True)):
                for tensor in tensors:
                    if tensor.numel():
                        self._use(what, tensor, writes)

    def copy_later(self, to, source):
        self.admit()
        self.run("a copy to the host", [source], [])
        self.copies.append((self.clock[self], to, source.clone()))
        return to

    def _use(self, what, tensor, writes):
        storage, size = tensor.untyped_storage(), tensor.element_size()
        if not hasattr(storage, "history"):
            storage.history = _History(self)
        start = tensor.storage_offset() * size
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        stop = start + (last + 1) * size
        for other, uses in storage.history.uses.items():
            for (low, high, wrote), tick in uses.items() if other is not self else ():
                clash = (writes or wrote) and low < stop and start < high
                if clash and self._unordered(other, tick):
                    raise StreamOrderError(
                        f"{what} on a {self.kind} stream races with a {other.kind} stream"
                    )
        storage.history.uses.setdefault(self, {})[start, stop, writes] = self.clock[self]

    def _unordered(self, other, tick):
        return tick > self.clock.get(other, 0) and tick > _host.get(other, 0)


class Event:
    def __init__(self, blocking=False, **_):
        self.stream, self.clock, self._blocking = compute, {}, blocking

    def record(self, stream=None):
        device_call()
        with _lock:
            self.stream = stream or current_stream()
            self.clock = dict(self.stream.clock)

    def wait(self, stream=None):
        _on_current_device()
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        _await_kernels(_ahead_of(self.clock))
        with _lock:
            while self.stream.copies and self.stream.copies[0][0] <= self.clock[self.stream]:
                torch.Tensor.copy_(*self.stream.copies.pop(0)[1:])
        # ntp sleeps on a collective's event only to learn of progress, whenever it likes. That
        # must not hide a race.
        if not (self._blocking and self.stream.kind == "nccl"):
            _merge(_host, self.clock)

    def query(self):
        device_call()
        if blocked and any(kernel.stuck for kernel in list(kernels)):
            violation("N3: a query, with the GIL held, while another thread waits for the device")
            _await_kernels(list(kernels))
        return not _ahead_of(self.clock)


class _History:
    """It goes when its storage does."""

    def __init__(self, owner):
        self._owner, self.uses = owner, {}

    def __del__(self):
        if len(self.uses) > 1:
            self._owner.freed.append(self.uses)


compute = Stream(kind="compute")


def current_stream(device=None):
    return getattr(_local, "stream", compute)


@contextlib.contextmanager
def stream(chosen):
    _on_current_device()
    before, _local.stream = current_stream(), chosen
    try:
        yield
    finally:
        _local.stream = before


def synchronize():
    for each in list(_streams):
        each.synchronize()
