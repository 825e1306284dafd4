"""Host memory for a worker that trains on a CPU."""

import ctypes
import os

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_LARGEST_IN_HEAP = 32 << 20  # glibc's limit
_MALLOC_SETTINGS = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"}


def keep_freed_memory() -> None:
    """Make malloc cache freed memory, as CUDA's allocator does, unless the user has tuned it.

    Otherwise each forward pass would fault in the pages that the last backward pass returned.
    """
    libc = ctypes.CDLL(None)
    tuned = os.environ.keys() & _MALLOC_SETTINGS
    if hasattr(libc, "mallopt") and not tuned and libc.mallopt(_MMAP_THRESHOLD, _LARGEST_IN_HEAP):
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
