"""The movers of a generation as a group whose all-to-all is made of UCX reads.

It needs no communicator, and no place in the job's order of collectives, so it runs in a thread of
its own. Each group has a new `Endpoint`, made ahead of need, and ends it: so no registration,
connection or late byte passes from one transfer to the next.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Collection
from typing import Protocol

import torch
from torch import Tensor
from torch.distributed import DistError, Store

from ntp.background import Background
from ntp.comm import nixl
from ntp.comm.builder import STORE_PREFIX
from ntp.comm.group import Pending
from ntp.comm.ucx import Endpoint, Key, UcxError, pause_s
from ntp.errors import Interrupted

_SLICE_S = 0.02


class Haltable(Protocol):
    def check(self) -> None: ...

    def halt(self, generation: int, error: str | None = None) -> None: ...


class Reads:
    """What a worker keeps between transfers: the thread that calls UCX, and the next endpoint."""

    def __init__(
        self,
        worker: int,
        device: torch.device,
        address: str,
        timeout_s: float,
        connect: Callable[[], Store],
    ) -> None:
        self.worker, self.device, self.timeout_s = worker, device, timeout_s
        self._address, self._connect = address, connect
        self._thread = Background("ntp-reads", most_tasks=1 << 30)
        self._store: Store | None = None
        self._next: Endpoint | Exception | None = None
        nixl.load(address)
        self.submit(self.prepare)

    def submit(self, task: Callable[[], None]) -> None:
        def run() -> None:
            torch.get_device_module(self.device).set_device(self.device)
            task()

        self._thread.submit(run)

    def await_ready(self) -> None:
        """Before the first generation. Raises whatever keeps UCX from starting."""
        self._thread.drain(self.timeout_s)
        if isinstance(self._next, Exception):
            raise self._next

    def prepare(self) -> None:
        """This and the next belong to the thread."""
        try:
            self._store = self._store or self._connect()
            self._next = Endpoint(f"worker {self.worker}", self._address, self.device)
        except Exception as error:
            self._next = error

    def take(self) -> tuple[Endpoint, Store]:
        endpoint, self._next = self._next, None
        if isinstance(endpoint, Exception):
            raise endpoint
        assert endpoint is not None and self._store is not None
        return endpoint, self._store


class ReadGroup:
    """`run`, `wait_until`, `nudge`, `stop` and `close` belong to the training thread, `state` to
    any, and the rest to the work that is run."""

    def __init__(
        self,
        reads: Reads,
        halt: Haltable,
        generation: int,
        members: tuple[int, ...],
        partners: Collection[int],
    ) -> None:
        """It begins to connect to `partners`, the members that it has messages for or from."""
        self.members, self.rank, self.device = members, members.index(reads.worker), reads.device
        self._reads, self._halt, self._generation = reads, halt, generation
        self._endpoint: Endpoint | None = None
        self._issued = self._events = 0
        self._awaited: str | None = None  # by the thread
        self._holds_up = False  # the training thread
        self._stopped = self._closed = self._failed = False
        self._error: Exception | None = None  # that is no peer's doing
        self._wake, self._news, self._at_rest = (threading.Event() for _ in range(3))
        self._at_rest.set()
        reads.submit(lambda: self._attempt(lambda: self._meet(partners)))

    def run(self, work: Callable[[], None]) -> None:
        """In the thread, which then sees to the messages that peers have yet to take."""

        def task() -> None:
            self._attempt(work)
            self._at_rest.set()
            self.announce()
            since = time.monotonic()
            with contextlib.suppress(UcxError):  # their receivers find that out
                while not (self._failed or self._closed) and self.endpoint.offered:
                    since = time.monotonic() if self.endpoint.poll() else since
                    self._pause(since)

        self._at_rest.clear()
        self._reads.submit(task)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """For something that the work announces. Its own waits have the deadlines."""
        self._holds_up = True
        try:
            while not condition():
                self._halt.check()
                self._news.wait(_SLICE_S)
                self._news.clear()
        finally:
            self._holds_up = False

    def nudge(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        """Returns once the work has ended, or been given up. Raises its error, if it is its own."""
        self._stopped = True
        self._wake.set()
        self._at_rest.wait()  # or the worker is evicted, as with a device that does not drain
        error, self._error = self._error, None
        if error is not None:
            raise error

    def close(self) -> None:
        """Once no peer needs its messages: after a vote, or a verdict."""

        def release() -> None:
            if self._endpoint is not None:
                self._endpoint.close()
            self._endpoint = None
            self._reads.prepare()

        self._stopped = self._closed = True
        self._wake.set()
        self._reads.submit(release)

    def state(self) -> tuple[int, str | None]:
        """A count that grows as messages move, and whom the training thread waits for."""
        return self._events, self._awaited if self._holds_up else None

    @property
    def endpoint(self) -> Endpoint:
        assert self._endpoint is not None
        return self._endpoint

    def announce(self) -> None:
        self._events += 1
        self._news.set()

    def idle_until(self, condition: Callable[[], bool]) -> None:
        """For the training thread, which nudges. It may take as long as it likes."""
        self._await(condition, None)

    def buffer(self, size: int) -> Tensor:
        return self.endpoint.buffer(size)

    def await_free(self, buffer: Tensor) -> None:
        """Until all that was offered out of it has been taken."""
        offered, low = self.endpoint.offered, self.endpoint.place(buffer)[0]

        def inside() -> list[Key]:
            places = ((key, self.endpoint.place(message)[0]) for key, message in offered.items())
            return [key for key, start in places if low <= start < low + len(buffer)]

        self._await(lambda: not inside(), lambda: f"{inside()[0][0]} to read, by UCX")

    def all_to_all(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int]
    ) -> Pending:
        """As a `Group`'s, within buffers of its own. Its wait is only for `output`."""
        self._issued += 1
        if len(output) or len(input):  # a peer, or a network card, knows of no stream
            module = torch.get_device_module(self.device)
            event = module.Event() if self.device.type == "cpu" else module.Event(blocking=True)
            event.record(module.current_stream(self.device))
            event.synchronize()
        keys = [(f"worker {member}", self._issued) for member in self.members]
        runs = zip(keys, output.split(output_sizes), input.split(input_sizes), strict=True)
        for key, into, message in runs:
            if len(message):
                self.endpoint.offer(key, message)
            if len(into):
                self.endpoint.fetch(key, into)

        def lacking() -> list[Key]:
            return [key for key in keys if key in self.endpoint.wanted]

        return _Reading(
            lambda: self._await(lambda: not lacking(), lambda: f"{lacking()[0][0]}'s state, by UCX")
        )

    def _meet(self, partners: Collection[int]) -> None:
        self._endpoint, store = self._reads.take()
        prefix = f"{STORE_PREFIX}/{self._generation}/ucx"
        store.set(f"{prefix}/{self._reads.worker}", self._endpoint.metadata)  # type: ignore[arg-type]
        for partner in partners:
            key, whom = f"{prefix}/{partner}", f"worker {partner} to connect, by UCX"
            self._await(lambda: store.check([key]), lambda: whom)  # noqa: B023
            self._endpoint.connect(store.get(key))

    def _attempt(self, work: Callable[[], None]) -> None:
        if self._failed:
            return
        try:
            return work()
        except Interrupted:
            pass
        except (UcxError, DistError) as error:
            self._halt.halt(self._generation, str(error).partition("\n")[0])
        except Exception as error:
            self._error = error
            self._halt.halt(self._generation, f"its transfer raised {type(error).__name__}")
        self._failed = True
        if self._endpoint is not None:
            self._endpoint.close()  # before the device is drained; its buffers are freed after

    def _await(self, condition: Callable[[], bool], whom: Callable[[], str] | None) -> None:
        since, timeout_s = time.monotonic(), self._reads.timeout_s
        try:
            while True:
                self._halt.check()
                if self._stopped:
                    raise Interrupted
                if self.endpoint.poll():
                    since, self._events = time.monotonic(), self._events + 1
                if condition():
                    return
                if whom is not None:
                    self._awaited = whom()
                    if time.monotonic() - since > timeout_s:
                        raise UcxError(f"waited {timeout_s:g} s for {self._awaited}")
                self._pause(since)
        finally:
            self._awaited = None

    def _pause(self, since: float) -> None:
        if self._wake.wait(pause_s(since)):
            self._wake.clear()


class _Reading(Pending):
    def __init__(self, wait: Callable[[], None]) -> None:
        self._wait = wait

    def wait(self) -> None:
        self._wait()
