"""gloo, made abortable. Its own `abort()` does nothing."""

import contextlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroupGloo, Store, Work

from ntp import private
from ntp.comm.transport import Call, Collective, Transport

_SLICE = timedelta(milliseconds=20)
_UNUSED_TAG = 0x6E7470


class _GlooCollective(Collective):
    def __init__(self, work: Work) -> None:
        self._work = work

    def wait_slice(self) -> bool:
        # Closing the sockets does not free a half-read message, hence slices.
        try:
            self._work.wait(_SLICE)
        except RuntimeError:
            return self.has_ended()  # it ended just after the slice, or this raises its real error
        return True

    def has_ended(self) -> bool:
        return self._work.is_completed() and self._work.wait()


class GlooTransport(Transport):
    star_bytes = 256 << 10  # its ring takes 2n rounds, however little there is to send

    @staticmethod
    def configure(device: torch.device) -> None:
        """It needs no settings."""

    def connect(self, store: Store, rank: int, size: int) -> None:
        gloo: Any = ProcessGroupGloo
        timeout = timedelta(seconds=self.network.connect_s)
        address = self.network.address
        options = timeout if address is None else private.gloo_options(timeout, address)
        backend = gloo(store, rank, size, options)
        backend.set_timeout(self.network.backstop)
        self.backend = backend

    def await_built(self) -> bool:
        return True

    def launch(self, call: Call, tensors: Sequence[Tensor]) -> Collective:
        return _GlooCollective(call(self.backend, True))

    def failure(self) -> str | None:
        return None

    def abort(self) -> None:
        # A receive that times out closes all of its group's sockets. That is undocumented, and
        # tests/unit/test_comm.py pins it. A peer that is gone refuses the receive, so try each.
        backend, self.backend = self.backend, None
        for peer in range(0 if backend is None else backend.size()):
            if peer != backend.rank():
                with contextlib.suppress(RuntimeError):
                    work = backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                    work.wait(timedelta(milliseconds=1))

    @staticmethod
    def catch_up(device: torch.device, but: int = 0) -> None:
        """A wait holds the host, which is therefore never ahead."""

    @staticmethod
    def drain(device: torch.device) -> None:
        """A stuck operation keeps its tensors alive, and no buffer outlives its generation."""
