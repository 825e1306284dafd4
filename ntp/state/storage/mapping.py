"""A file in memory that the device copies into directly. This has never run on a GPU.

The file is mapped once, with room to grow, and registered with the driver an *extent* at a time.
So a change of size registers only what is new, and no call holds the driver for long:

    | extent | extent | extent | extent, shorter | tail |       reserved addresses       |
    0                                                 size

The tail is left out, since a part's size changes by a few bytes at every step.
"""

import ctypes
import errno
import itertools
import mmap
import os
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ntp.hardware import pinning
from ntp.hardware.streams import sleeping_event
from ntp.state.checksum import checksum, flat_bytes

EXTENT_BYTES = 256 << 20
TAIL_BYTES = 64 << 10
_ROOM = 4  # times the size, in addresses

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class Mapping:
    """One such file, mapped and registered. It is for one thread at a time."""

    def __init__(self, fd: int, device: torch.device) -> None:
        self.fd, self._device = fd, device
        self.refusal: str | None = None  # why the driver would not register it: copies are slow
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._borders = [0]  # of the extents
        self.size = os.fstat(fd).st_size
        self.resize(self.size)

    def resize(self, size: int) -> None:
        """Raises `OSError` if there is no room, and then takes none."""
        if size > self.size:
            room = os.fstatvfs(self.fd)
            if room.f_blocks and size - self.size > (room.f_bavail + 1) * room.f_frsize:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            # Writing to a page that cannot be had would end the process.
            os.posix_fallocate(self.fd, self.size, size - self.size)
        self._unregister(beyond=size if size <= len(self._bytes) else 0)
        if size < self.size or not size:
            os.ftruncate(self.fd, size)
        self.size = size
        if size > len(self._bytes):
            self._map(_ROOM * size)
        end = (size - TAIL_BYTES) // mmap.PAGESIZE * mmap.PAGESIZE
        while self.refusal is None and (start := self._borders[-1]) < end - TAIL_BYTES:
            stop = min(start + EXTENT_BYTES, end)
            self.refusal = pinning.register(self._bytes[start:stop], self._device)
            if self.refusal is None:
                self._borders.append(stop)

    def fill(self, start: int, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[int]]:
        """Copy them in, end to end, on the current stream, and wait for that.

        Returns the bytes of each copy, and the checksums of the originals. The step's own read from
        the device queues behind these copies, so only two extents' worth are ever in flight.
        """
        flats = list(map(flat_bytes, tensors))
        on_device = [checksum(flat) for flat in flats if flat.device.type != "cpu"]
        places = list(itertools.accumulate(map(len, flats), initial=start))
        copies = [self._bytes[low:high] for low, high in itertools.pairwise(places)]
        borders = deque(border for border in self._borders if border > start)
        in_flight: deque[Any] = deque()
        for flat, low in zip(flats, places, strict=False):
            while borders and borders[0] < low + len(flat):  # a copy may not span two extents
                count = borders.popleft() - low
                self._bytes[low : low + count].copy_(flat[:count], non_blocking=True)
                flat, low = flat[count:], low + count
                in_flight.append(sleeping_event(self._device))
                if len(in_flight) > 1:
                    in_flight.popleft().synchronize()
            self._bytes[low : low + len(flat)].copy_(flat, non_blocking=True)
        sleeping_event(self._device).synchronize()
        read = iter(torch.cat(on_device).tolist() if on_device else ())
        return copies, [
            int(checksum(copy)) if flat.device.type == "cpu" else next(read)
            for flat, copy in zip(flats, copies, strict=True)
        ]

    def _unregister(self, beyond: int) -> None:
        while self._borders[-1] > beyond:
            stop = self._borders.pop()
            pinning.unregister(self._bytes[self._borders[-1] : stop], self._device)

    def _map(self, length: int) -> None:
        """Python's `mmap` refuses to reach past the end of a file."""
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc.mmap(None, length, access, mmap.MAP_SHARED, self.fd, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        if len(self._bytes):
            _libc.munmap(self._bytes.data_ptr(), len(self._bytes))
        memory = (ctypes.c_uint8 * length).from_address(address)
        self._bytes = torch.frombuffer(memory, dtype=torch.uint8)
