"""The test of the links, by the reads that `reshard.transport=ucx` would make."""

import contextlib
import ctypes
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed import Store

from ntp.comm.store import LOOPBACK
from ntp.comm.ucx import Endpoint, UcxError, pause_s
from ntp.hardware.ucx_checks import chosen_way

TIMEOUT_S = 60.0  # for any one wait


@contextlib.contextmanager
def protocol_log() -> Iterator[Path]:
    """Before UCX is loaded: the file in which each agent says, at its end, what it has used."""
    with tempfile.NamedTemporaryFile() as file:
        os.environ.update(UCX_PROTO_INFO="used", UCX_LOG_FILE=file.name)
        yield Path(file.name)


class PairOfReaders:
    """One of two workers that read each other. UCX's tables name no peer, so each has an agent."""

    def __init__(
        self, store: Store, worker: int, peer: int, device: torch.device, size: int, log: Path
    ) -> None:
        self._endpoint = Endpoint(f"worker {worker}", LOOPBACK, device)
        self._sent, self._received = self._endpoint.buffer(size), self._endpoint.buffer(size)
        self._device, self._log, self._logged = device, log, log.stat().st_size
        self._count = 0
        store.set(f"ucx/{worker}/{peer}", self._endpoint.metadata)  # type: ignore[arg-type]
        self._peer = self._endpoint.connect(store.get(f"ucx/{peer}/{worker}"))

    def buffers(self, size: int) -> tuple[Tensor, Tensor]:
        return self._received[:size].view(torch.int64), self._sent[:size].view(torch.int64)

    def swap(self, received: Tensor, sent: Tensor) -> None:
        """The device has finished with both."""
        endpoint, began = self._endpoint, time.monotonic()
        self._count += 1
        endpoint.offer((self._peer, self._count), sent.view(torch.uint8))
        endpoint.fetch((self._peer, self._count), received.view(torch.uint8))
        while endpoint.offered or endpoint.wanted:
            if time.monotonic() - began > TIMEOUT_S:
                raise UcxError(f"waited {TIMEOUT_S:g} s for {self._peer}")
            if not endpoint.poll():
                time.sleep(pause_s(began))

    def close(self) -> tuple[str, bool, bool]:
        """Returns the transport, whether it staged device memory, and whether it has reads."""
        self._endpoint.close()
        ctypes.CDLL(None).fflush(None)
        transport, by_the_host = chosen_way(self._log.read_text()[self._logged :])
        return transport, by_the_host and self._device.type != "cpu", not self._endpoint.asks_of
