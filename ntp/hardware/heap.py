"""Host memory for a worker that trains on a CPU."""

import ctypes
import os

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_LARGEST_IN_HEAP = 32 << 20  # glibc's limit


def keep_freed_memory() -> None:
    """As CUDA's allocator does. glibc would return the activations' pages after each backward pass,
    and the next forward pass would fault them in again. The user's own tuning of malloc stands."""
    libc = ctypes.CDLL(None)
    tuned = os.environ.keys() & {
        "MALLOC_TRIM_THRESHOLD_",
        "MALLOC_MMAP_THRESHOLD_",
        "GLIBC_TUNABLES",
    }
    if hasattr(libc, "mallopt") and not tuned and libc.mallopt(_MMAP_THRESHOLD, _LARGEST_IN_HEAP):
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
