"""Telling a device's failure from a bug."""

import re

import torch

_DEVICE = re.compile(
    r"CUDA (driver )?error|CUDA kernel errors|CU(BLAS|DNN|SPARSE|FFT|SOLVER)_STATUS_\w+"
    r"|cuDNN error|Triton Error \[CUDA\]",
    re.IGNORECASE,
)
_MEMORY = re.compile(r"out of memory|ALLOC(ATION)?_FAILED", re.IGNORECASE)


def is_device_error(error: BaseException | None) -> bool:
    """Whether the error, or one that it was raised from, leaves the device's context unusable.

    Running out of memory does not: it would recur on any device.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, torch.OutOfMemoryError) or _MEMORY.search(str(error)):
            return False
        if isinstance(error, torch.AcceleratorError):
            return True
        if isinstance(error, RuntimeError) and _DEVICE.search(str(error)):
            return True
        error = error.__cause__
    return False
