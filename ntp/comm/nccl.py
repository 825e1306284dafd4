"""NCCL. This has never run on a GPU: the tests drive it through a stand-in with NCCL's rules.

- A wait only orders streams, and an aborted collective looks finished, with garbage in its output.
  So no result is trusted until the device has been read and nothing was aborted: see
  `Mesh.check_results`.
- torch's `Work` is never used. Asking one holds the GIL while CUDA may block, one counts as
  completed while its kernel spins, and waiting on a failed one aborts in line. Each communicator
  runs on a stream of ours instead, and an event follows each collective.
- Communicators do not block, so torch's calls poll, and give up at a timeout.
"""

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import Store

from ntp import private
from ntp.comm import environment
from ntp.comm.transport import Call, Collective, Transport

_FOLLOW_S = 0.1


class _NcclCollective(Collective):
    def __init__(self, event: Any, tensors: Sequence[Tensor]) -> None:
        self._event, self._ended = event, False
        self._tensors = tensors  # whose memory must not be reused until a stream has waited

    def wait_slice(self) -> bool:
        self._event.wait()  # in the current device's current stream
        self._tensors = ()
        return True

    def has_ended(self) -> bool:
        return self._ended

    def await_end(self) -> None:
        """Blocks, without the GIL, until the kernel ends or is aborted."""
        if not self._ended:
            self._event.synchronize()
            self._ended = True


class _Device:
    """What a device's communicators share: their streams, and the collectives not known to be over.

    A thread follows those, so that the others can tell how far the device is without asking it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self.module = device, torch.get_device_module(device)
        self.launched: deque[_NcclCollective] = deque()
        # torch deals streams from a pool of 32, in turn. Reusing ours keeps any two apart for good.
        self.idle_streams: list[Any] = []
        threading.Thread(target=self._follow, name="ntp-kernels", daemon=True).start()

    def take_stream(self) -> Any:
        try:
            return self.idle_streams.pop()
        except IndexError:
            return self.module.Stream(self._device, priority=-1)

    def _follow(self) -> None:
        with contextlib.suppress(RuntimeError):  # the device has failed, as its next user will see
            self.module.set_device(self._device)
            while True:
                time.sleep(_FOLLOW_S)
                for collective in list(self.launched):
                    collective.await_end()


_shared = functools.cache(_Device)


class NcclTransport(Transport):
    connects_lazily = True
    _stream: Any = None

    @staticmethod
    def configure(device: torch.device) -> None:
        environment.set_for_aborts()
        _shared(device)

    def connect(self, store: Store, rank: int, size: int) -> None:
        """Returns as soon as NCCL has begun to build it, in a thread of its own."""
        nccl: Any = getattr(dist, "ProcessGroupNCCL")  # noqa: B009 (absent from CPU builds)
        self._shared = _shared(self.device)
        self._shared.module.set_device(self.device)
        self._stream = self._shared.take_stream()
        options = nccl.Options()
        options.config.blocking = 0
        private.set_timeout(options, self.network.backstop)
        self.backend = nccl(store, rank, size, options)
        self.backend.eager_connect_single_device(self.device)

    def await_built(self) -> bool:
        # torch waits for the communicator before any collective, and NCCL drops an empty one.
        options = dist.AllreduceOptions()
        options.asyncOp = False
        try:
            with self._shared.module.stream(self._stream):
                self.backend.allreduce([torch.empty(0, device=self.device)], options)
        except dist.DistBackendError as error:
            if "NCCL timeout" not in str(error):
                raise
            return False  # only the wait has ended, and a large group may take longer
        return True

    def launch(self, call: Call, tensors: Sequence[Tensor]) -> Collective:
        module = self._shared.module
        module.set_device(self.device)  # a warm-up may come from a new thread, which is on GPU 0
        self._stream.wait_stream(module.current_stream(self.device))
        with module.stream(self._stream):
            call(self.backend, False)  # which makes torch use the current stream
        event = self._stream.record_event(module.Event(blocking=True))
        self._shared.launched.append(collective := _NcclCollective(event, tensors))
        return collective

    def failure(self) -> str | None:
        """Only a hint: torch may miss an error for good, and a dead peer causes none on NVLink."""
        backend = self.backend
        error = "SUCCESS" if backend is None else backend.get_error().name
        return None if error == "SUCCESS" else f"NCCL reported {error}"

    def abort(self) -> None:
        """Its kernels end at once. The call waits for all others on the device, and for peers."""
        backend, self.backend = self.backend, None
        if backend is not None:
            backend.abort()
            self._shared.idle_streams.append(self._stream)

    @staticmethod
    def catch_up(device: torch.device, but: int = 0) -> None:
        launched = _shared(device).launched
        while len(launched) > but:
            launched[0].await_end()
            launched.popleft()

    @staticmethod
    def drain(device: torch.device) -> None:
        torch.get_device_module(device).synchronize(device)
        NcclTransport.catch_up(device)
