"""Bytes of any length between two processes, by UCX reads of one small buffer in host memory."""

import itertools
import time

import numpy
import torch

from ntp.comm.ucx import Endpoint, UcxError, pause_s

_BUFFER_BYTES = 2 << 20


class ByteLink:
    """One end. The two swap `metadata`, and agree on each length, by other means."""

    def __init__(self, name: str, address: str, timeout_s: float) -> None:
        """The deadline is for each buffer's worth, so a slow link is only slow."""
        self._endpoint, self._timeout_s = Endpoint(name, address, torch.device("cpu")), timeout_s
        self._buffer, self._numbers = self._endpoint.buffer(_BUFFER_BYTES), itertools.count()
        self.metadata, self.peer = self._endpoint.metadata, ""

    def connect(self, metadata: bytes) -> None:
        self.peer = self.peer or self._endpoint.connect(metadata)

    def send(self, data: bytes) -> None:
        """Returns once the peer has read it all."""
        for start in range(0, len(data), _BUFFER_BYTES):
            message = self._buffer[: len(data) - start]
            message.numpy()[:] = numpy.frombuffer(data, numpy.uint8, len(message), start)
            self._endpoint.offer((self.peer, next(self._numbers)), message)
            self._await()

    def receive(self, size: int) -> bytes:
        parts = []
        for start in range(0, size, _BUFFER_BYTES):
            message = self._buffer[: size - start]
            self._endpoint.fetch((self.peer, next(self._numbers)), message)
            self._await()
            parts.append(message.numpy().tobytes())
        return b"".join(parts)

    def close(self) -> None:
        self._endpoint.close()

    def _await(self) -> None:
        began, endpoint = time.monotonic(), self._endpoint
        while True:
            endpoint.poll()
            if not (endpoint.offered or endpoint.wanted):
                return
            if time.monotonic() - began > self._timeout_s:
                raise UcxError(f"waited {self._timeout_s:g} s for {self.peer}, by UCX")
            time.sleep(pause_s(began))
