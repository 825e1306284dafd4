"""Registering host memory, for a device to copy into directly. This has never run on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

_PORTABLE = 1


def register(memory: Tensor, device: torch.device) -> str | None:
    """Returns why the driver refused, if it did."""
    return _call(device, "cudaHostRegister", memory.data_ptr(), memory.nbytes, _PORTABLE)


def unregister(memory: Tensor, device: torch.device) -> None:
    if refusal := _call(device, "cudaHostUnregister", memory.data_ptr()):
        raise torch.AcceleratorError(f"CUDA error: {refusal}")


def _call(device: torch.device, name: str, *arguments: int) -> str | None:
    """Calls the CUDA runtime in a new thread, or the caller's next kernel would raise its error."""
    if device.type == "cpu":
        return None
    module = torch.get_device_module(device)

    def call() -> str | None:
        module.set_device(device)
        runtime = module.cudart()
        error = getattr(runtime, name)(*arguments)
        return runtime.cudaGetErrorString(error) if int(error) else None

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()
