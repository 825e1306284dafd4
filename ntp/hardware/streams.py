"""Streams beside the one that computes. This has never run on a GPU.

A CPU has none: there the same calls run the work at once, and a wait for a collective holds the
host. Two rules keep tensors safe with no `record_stream`, which would delay their reuse:

- Side work starts after all that the compute stream was given so far. So what it allocates may be
  read by the compute stream after a `join`, and freed at any time.
- What the compute stream allocated, and side work uses, lives until a `join`, or until the device
  has been waited for after a fault.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch


class SideStream:
    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        # Its kernels are short and hold up collectives, so they go ahead of the compute stream's.
        self._stream = self._module.Stream(priority=-1)

    def follow(self) -> None:
        """Its later work starts after all that the compute stream was given so far."""
        self._stream.wait_stream(self._module.current_stream(self._device))

    @contextlib.contextmanager
    def entered(self, follow: bool = True) -> Iterator[None]:
        """Operations in here, collectives and waits for them included, go to this stream."""
        if follow:
            self.follow()
        with self._module.stream(self._stream):
            yield

    def mark(self) -> Any:
        """An event after all that this stream was given so far."""
        event = self._module.Event()
        event.record(self._stream)
        return event

    def join(self, mark: Any = None) -> None:
        """Make the compute stream wait for that mark, or for everything. The host goes on."""
        self._module.current_stream(self._device).wait_event(self.mark() if mark is None else mark)


def sleeping_event(device: torch.device) -> Any:
    """After all that the current stream was given so far. Waiting for it does not spin."""
    module = torch.get_device_module(device)
    event = module.Event() if device.type == "cpu" else module.Event(blocking=True)
    event.record(module.current_stream(device))
    return event


@functools.cache
def side_stream(device: torch.device, purpose: str) -> SideStream:
    """One for each purpose and for good, since freed memory is cached for its own stream alone."""
    return SideStream(device)
