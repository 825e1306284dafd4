"""A group of workers, and its collectives.

Every member issues a group's collectives in the same order, from its training thread. A collective
or a wait raises `Interrupted` once the generation is halted; its output is then garbage, and its
buffers may still be written to, so they are never used again.

Other threads only ask whether the group is busy, and abort it. Neither blocks them.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor
from torch.distributed import (
    AllreduceOptions,
    AllToAllOptions,
    BroadcastOptions,
    DistError,
    ReduceOptions,
    Store,
)

from ntp.comm.transport import Call, Collective, Transport

# How many collectives the host may be ahead of the device. A launch blocks when about 1,000 kernels
# are queued behind a stuck one, and its communicator cannot be aborted until it has timed out.
_AHEAD = 8


@dataclass(frozen=True, order=True)
class GroupKey:
    """`tensor` carries activations, `side` gradients and state, and `host` CPU tensors."""

    lane: str
    members: tuple[int, ...]


class Halt(Protocol):
    def check(self) -> None: ...

    def fail(self, reason: str) -> NoReturn: ...


class Pending:
    """A collective in flight."""

    def __init__(self, group: "Group", collective: Collective | None) -> None:
        self._group = group
        self._collective = collective

    def wait(self) -> None:
        if self._collective is not None:
            self._group.wait(self._collective)
            self._collective = None


class Movers(Protocol):
    """What a transfer needs of a group: a `Group` has it, and a `ReadGroup`."""

    members: tuple[int, ...]
    rank: int
    device: torch.device

    def all_to_all(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int]
    ) -> Pending: ...


class Group:
    """One communicator, whose collectives raise `Interrupted` once it is aborted."""

    def __init__(
        self, key: GroupKey, name: str, worker: int, transport: Transport, halt: Halt
    ) -> None:
        self.key = key
        self.name = name
        self.members = key.members
        self.rank = key.members.index(worker)
        self.size = len(key.members)
        self.transport, self.device = transport, transport.device
        self.built = self.size == 1
        self.issued = 0
        self.broken = False
        self.aborted = False
        self._halt = halt
        self._calls = 0  # to issue a collective, those of a lone member too
        self._issuing_since: float | None = None
        self._in_flight: deque[tuple[float, Collective]] = deque()
        self._in_transport = threading.Lock()  # no call to a communicator may overlap its abort
        self._abort_begun = threading.Lock()  # never released

    def __str__(self) -> str:
        return f"the {self.key.lane} group of workers {', '.join(map(str, self.members))}"

    def all_reduce(self, tensor: Tensor) -> Pending:
        """Sum in place. Every member gets the same bits."""
        small = tensor.nbytes <= self.transport.star_bytes
        if small and self.size > 2 and self.key.lane != "side":  # whose callers wait much later
            self.sum_to_first(tensor)
            return self.broadcast(tensor, self.members[0])
        return self.ring_all_reduce(tensor)

    def ring_all_reduce(self, tensor: Tensor) -> Pending:
        """The back end's own all-reduce."""

        def call(backend: Any, asynchronous: bool) -> Any:
            options = AllreduceOptions()
            options.asyncOp = asynchronous
            return backend.allreduce([tensor], options)

        return self._issue(call, tensor)

    def all_to_all(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int]
    ) -> Pending:
        """Send each member its run of the flat `input`. Runs may differ in length, or be empty."""
        if self.size == 1:
            output.copy_(input)
        return self._issue(_all_to_all(output, input, output_sizes, input_sizes), output, input)

    def broadcast(self, tensor: Tensor, source: int) -> Pending:
        return self._issue(_rooted("broadcast", tensor, self.members.index(source)), tensor)

    def reduce(self, tensor: Tensor, target: int) -> Pending:
        """Sum into that member's tensor. The others' are garbage afterwards."""
        return self._issue(_rooted("reduce", tensor, self.members.index(target)), tensor)

    def share_bytes(self, data: bytes, source: int) -> bytes:
        """`source`'s bytes, in every member of a host group."""
        sending = self.members[self.rank] == source
        size = torch.tensor([len(data)], device="cpu")
        pending = self.broadcast(size, source)
        if not sending:  # the source waits for nobody: its tensors live as long as the work does
            pending.wait()
        buffer = bytearray(data if sending else int(size))
        if buffer:
            pending = self.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source)
        if not sending:
            pending.wait()
        return data if sending else bytes(buffer)

    def sum_to_first(self, tensor: Tensor) -> None:
        """Leave the sum in the first member's tensor, with one message from each other member."""
        parts = torch.empty(self.size, *tensor.shape, dtype=tensor.dtype, device=tensor.device)
        outputs: Sequence[Tensor] = parts.unbind() if self.rank == 0 else []
        self._issue(lambda backend, _: backend.gather(outputs, tensor, 0)).wait()
        if self.rank == 0 and self.size > 1:
            torch.sum(parts, dim=0, out=tensor)

    def wait(self, collective: Collective) -> None:
        try:
            while not collective.wait_slice():
                self._halt.check()
        except RuntimeError as error:
            self._fail(error)

    def connect(self, store: Store) -> None:
        """This and the next two make the group ready for use, from a thread that may block."""
        with self._calling():
            self.transport.connect(store, self.rank, self.size)

    def await_built(self) -> None:
        while not self.built:
            with self._calling():
                self.built = self.transport.await_built()

    def warm_up(self) -> None:
        """The first all-to-all. It is a collective like any other, in the job's one order."""
        sent, received = torch.zeros(2, self.size, device=self.transport.device)
        call = _all_to_all(received, sent, [1] * self.size, [1] * self.size)
        with self._calling():
            first = self.transport.launch(call, (received, sent))
            self._in_flight.append((time.monotonic(), first))
        self.issued += 1
        first.wait_slice()

    @property
    def cold(self) -> bool:
        return self.size > 1 and self.transport.connects_lazily and not self.issued

    def state(self) -> tuple[int, float | None]:
        """A count that grows as collectives start and end, and when the oldest that may not have
        ended was issued."""
        since = self._issuing_since  # first: by the time it is cleared, its collective is listed
        busy = [began for began, one in list(self._in_flight) if not self._has_ended(one)]
        return 2 * self._calls - len(busy), busy[0] if busy else since

    def forget_ended(self) -> None:
        while self._in_flight and self._has_ended(self._in_flight[0][1]):
            self._in_flight.popleft()

    def forget_all(self) -> None:
        """Once the device is done with them. Each holds the thread-local state of its launch, whose
        hooks may lead back here, in a cycle that Python's collector cannot see."""
        self._in_flight = deque()

    def abort(self) -> None:
        """In a thread of its own, since one abort may wait for the kernels that another ends."""

        def run() -> None:
            with self._in_transport:  # the call in progress is the last
                pass
            with contextlib.suppress(RuntimeError):  # a failed device is found when it is drained
                self.transport.abort()

        self.aborted = True
        if self.size > 1 and self._abort_begun.acquire(blocking=False):
            threading.Thread(target=run, name="ntp-abort", daemon=True).start()

    def _issue(self, call: Call, *tensors: Tensor) -> Pending:
        self._calls += 1
        if self.size == 1:
            self._halt.check()
            return Pending(self, None)
        self.forget_ended()
        # Set before the check, so a halt either finds this group busy or is found here.
        began = self._issuing_since = time.monotonic()
        try:
            self._halt.check()
            self.transport.catch_up(self.transport.device, but=_AHEAD - 1)
            with self._calling():
                collective = self.transport.launch(call, tensors)
                self._in_flight.append((began, collective))
            self.issued += 1
        except RuntimeError as error:
            self._fail(error)
        finally:
            self._issuing_since = None
        return Pending(self, collective)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        with self._in_transport:
            if self.aborted:
                raise DistError("it was aborted")
            yield

    def _has_ended(self, collective: Collective) -> bool:
        try:
            return collective.has_ended()
        except RuntimeError:
            self.broken = True
            return True

    def _fail(self, error: RuntimeError) -> NoReturn:
        if is_own_trouble(error):
            raise error
        self.broken = True
        cause = str(error).partition("\n")[0]
        self._halt.fail(f"a collective failed in {self}: {cause}")


def is_own_trouble(error: BaseException | None) -> bool:
    """Any other error of a collective may be a peer's doing, whatever its type and text."""
    return isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError)


def _rooted(name: str, tensor: Tensor, root: int) -> Call:
    def call(backend: Any, asynchronous: bool) -> Any:
        options = ReduceOptions() if name == "reduce" else BroadcastOptions()
        options.rootRank, options.asyncOp = root, asynchronous
        return getattr(backend, name)([tensor], options)

    return call


def _all_to_all(output: Tensor, input: Tensor, *sizes: list[int]) -> Call:
    def call(backend: Any, asynchronous: bool) -> Any:
        options = AllToAllOptions()
        options.asyncOp = asynchronous
        return backend.alltoall_base(output, input, *sizes, options)

    return call
