"""Messages that their receiver reads out of the sender's memory, with NIXL over UCX.

    sender                               receiver
    offer: it lies at this address  -->  reads it, by NVLink, RDMA or the kernel
                                    <--  taken: the buffer is free

TCP has no reads. UCX would emulate them, but then aborts the sender's process if the receiver dies
meanwhile. So emulation is off, and a receiver whose read is refused asks for the message instead:

                                    <--  ask: put it at this address
    writes it, and says: written    -->

Nothing in flight can be cancelled: bytes still arrive after NIXL has released a request. So only an
endpoint's own buffers are ever registered, and they outlive its agent, whose end closes every
connection. Notes are JSON and NIXL's own metadata; nothing is unpickled.
"""

import contextlib
import json
import mmap
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ntp.comm import nixl
from ntp.errors import UsageError

Key = tuple[str, int]  # a peer, and a message's number between the two
_IDLE_WAKE_US = 100_000  # of NIXL's progress thread, which traffic wakes at once


class UcxError(Exception):
    """A peer is gone, or out of reach."""


def pause_s(since: float) -> float:
    """Between two polls, if nothing has happened since then. NIXL has no wait that sleeps."""
    return min(0.005, max(0.0001, (time.monotonic() - since) / 8))


class Endpoint:
    """One NIXL agent, with its buffers and connections. It is for one thread at a time."""

    def __init__(self, name: str, address: str, device: torch.device) -> None:
        """It listens on the interface that has `address`. Its buffers are on `device`."""
        self._nixl, self._device = nixl.load(address), device
        module = self._nixl
        self._errors = tuple(x for key, x in vars(module).items() if key.endswith("Error"))
        self._memory = module.VRAM_SEG if device.type == "cuda" else module.DRAM_SEG
        config = module.nixlAgentConfig()
        config.useProgThread, config.useListenThread = True, False
        config.pthrDelay, config.captureTelemetry = _IDLE_WAKE_US, False
        try:
            self._agent = module.nixlAgent(name, config)
            self._agent.createBackend("UCX", {})
        except self._errors as error:
            raise UsageError(
                f"UCX cannot start: {error}. Check any UCX_TLS, and run again with "
                "UCX_LOG_LEVEL=warn for its reasons; or set reshard.transport=collective."
            ) from None
        self.metadata: bytes = self._agent.getLocalMD()  # how to reach it, and its buffers
        self.offered: dict[Key, Tensor] = {}  # and not yet taken
        self.wanted: dict[Key, Tensor] = {}  # and not yet here
        self.asks_of: set[str] = set()  # the peers that cannot be read
        self._buffers: list[Tensor] = []
        self._peers: dict[str, bytes] = {}  # their latest metadata
        self._places: dict[str, dict[Key, list[int]]] = {"offer": {}, "ask": {}}  # as peers gave
        self._asked: set[Key] = set()
        self._reading: dict[str, tuple[Key, Any]] = {}  # one request a peer
        self._writing: dict[Key, Any] = {}

    def connect(self, metadata: bytes) -> str:
        """Returns the peer's name."""
        with self._calling("a peer"):
            peer = self._agent.loadRemoteMD(metadata).decode()
        self._peers[peer] = max(metadata, self._peers.get(peer, b""), key=len)  # it only grows
        return peer

    def buffer(self, size: int) -> Tensor:
        """Registered bytes. Every message lies in such a buffer, at both ends."""
        size = max(1, size)
        if self._device.type == "cpu":  # in pages of its own, which RDMA may keep from a fork
            pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # a kernel without them
                pages.madvise(mmap.MADV_HUGEPAGE)  # a read pins every page
            buffer = torch.frombuffer(pages, dtype=torch.uint8)
        else:
            buffer = torch.empty(size, dtype=torch.uint8, device=self._device)
        try:
            places = self._nixl.nixlRegDList(self._memory, [(*self.place(buffer), "")])
            self._agent.registerMem(places, [])
        except self._errors as error:
            raise UsageError(
                f"UCX cannot register {size / 1e6:,.1f} MB on {self._device}: {error}. Raise "
                "`ulimit -l`, lower reshard.chunk_bytes, or set reshard.transport=collective."
            ) from None
        self._buffers.append(buffer)
        self.metadata = self._agent.getLocalMD()
        return buffer

    def place(self, message: Tensor) -> tuple[int, int, int]:
        return message.data_ptr(), len(message), self._device.index or 0

    def offer(self, key: Key, message: Tensor) -> None:
        """It must be complete in memory, and stay as it is while it is in `offered`."""
        self.offered[key] = message
        self._tell(key, "offer", message)

    def fetch(self, key: Key, into: Tensor) -> None:
        """Nothing else may use `into` while it is in `wanted`."""
        self.wanted[key] = into

    def poll(self) -> bool:
        """Advance all messages. Returns whether anything happened, or raises `UcxError`."""
        with self._calling("a peer"):
            notes = [
                (peer, x) for peer, many in self._agent.getNotifs({}, []).items() for x in many
            ]
        for peer, note in notes:
            self._hear(peer, note)
        before = len(self.offered), len(self.wanted), len(self.asks_of)
        for key in list(self.wanted):
            self._advance_fetch(key)
        for key in [key for key in self.offered if key in self._places["ask"]]:
            self._advance_write(key)
        return bool(notes) or before != (len(self.offered), len(self.wanted), len(self.asks_of))

    def close(self) -> None:
        """End all connections and registrations. The buffers live as long as this object does."""
        if self._agent is not None:
            for request in [*(x for _, x in self._reading.values()), *self._writing.values()]:
                with contextlib.suppress(*self._errors):
                    self._agent.releaseXferReq(request)
            self._agent = None

    def _hear(self, peer: str, note: bytes) -> None:
        text, _, metadata = note.partition(b"\n")
        kind, number, *place = json.loads(text)
        key = peer, number
        if metadata and metadata != self._peers.get(peer):
            self.connect(metadata)
        if kind == "taken":
            self.offered.pop(key, None)
        elif kind == "written":
            self.wanted.pop(key, None)
            self._asked.discard(key)
            self._places["offer"].pop(key, None)
        else:
            self._places[kind][key] = place

    def _advance_fetch(self, key: Key) -> None:
        peer, into = key[0], self.wanted[key]
        if peer not in self.asks_of:
            try:
                self._advance_read(key)
            except self._errors:  # NIXL drops the peer, whether it is gone or cannot be read
                self._forget(peer)
                self.connect(self._peers[peer])
                self.asks_of.add(peer)
        if peer in self.asks_of and key not in self._asked:
            self._asked.add(key)
            self._tell(key, "ask", into)

    def _advance_read(self, key: Key) -> None:
        peer, offers = key[0], self._places["offer"]
        if peer not in self._reading and key in offers:
            request = self._request(self._nixl.NIXL_READ, key, self.wanted[key], offers.pop(key))
            self._reading[peer] = key, request
            self._agent.postXferReq(request, "")
        reading, request = self._reading.get(peer, (None, None))
        if reading == key and self._agent.getXferStatus(request) == self._nixl.NIXL_SUCCESS:
            del self._reading[peer], self.wanted[key]
            self._agent.releaseXferReq(request)
            self._tell(key, "taken")

    def _advance_write(self, key: Key) -> None:
        with self._calling(key[0]):
            if key not in self._writing:
                place = self._places["ask"][key]
                request = self._request(self._nixl.NIXL_WRITE, key, self.offered[key], place)
                self._writing[key] = request
                self._agent.postXferReq(request, "")
            if self._agent.getXferStatus(self._writing[key]) == self._nixl.NIXL_SUCCESS:
                self._agent.releaseXferReq(self._writing.pop(key))
                del self.offered[key], self._places["ask"][key]
                self._tell(key, "written")

    def _forget(self, peer: str) -> None:
        """Any writes in flight keep the old connection until they end."""
        if peer in self._reading:
            with contextlib.suppress(*self._errors):
                self._agent.releaseXferReq(self._reading.pop(peer)[1])
        with contextlib.suppress(*self._errors):
            self._agent.invalidateRemoteMD(peer)

    def _request(self, operation: Any, key: Key, own: Tensor, place: list[int]) -> Any:
        if place[1] != len(own):
            raise UcxError(f"{key[0]} has a message of {place[1]} bytes, for one of {len(own)}")
        ends = (self._nixl.nixlXferDList(self._memory, [x]) for x in (self.place(own), (*place,)))
        return self._agent.createXferReq(operation, *ends, key[0], "", [])

    def _tell(self, key: Key, kind: str, message: Tensor | None = None) -> None:
        place, metadata = ((), b"") if message is None else (self.place(message), self.metadata)
        note = json.dumps([kind, key[1], *place]).encode() + b"\n" + metadata
        with self._calling(key[0]):
            self._agent.genNotif(key[0], note, [])

    @contextlib.contextmanager
    def _calling(self, peer: str) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            raise UcxError(f"UCX failed with {peer}: {error}") from None
