"""Choosing a worker's device, and testing it."""

import torch

from ntp import private
from ntp.comm.mesh import TRANSPORTS
from ntp.config.rules import require_choice
from ntp.errors import UsageError

_PROBE_BYTES = 8 << 20
_STRIPES = 0x5555_5555_5555_5555


def choose_kind(setting: str, local_workers: int, share: bool) -> str:
    """Resolve `run.device`. Counting devices does not start CUDA, so a fork may follow."""
    require_choice("run.device", setting, ("auto", *TRANSPORTS))
    if setting not in ("auto", "cuda"):
        return setting
    gpus = torch.cuda.device_count()
    if setting == "auto" and gpus == 0:
        return "cpu"
    if gpus < (1 if share else local_workers):
        raise UsageError(
            f"This host runs {local_workers} workers but has {gpus} GPUs, and each worker needs "
            "its own. Lower layout.replicas, layout.stages or layout.tp, or set run.device=cpu."
        )
    return "cuda"


def open_device(kind: str, local_index: int, uuid: str = "") -> torch.device:
    """Select the worker's device: by `uuid` if known, since a lost GPU shifts CUDA's indices."""
    if kind == "cpu":
        return torch.device("cpu")
    device = torch.device(kind, _cuda_index(local_index, uuid) if kind == "cuda" else 0)
    torch.get_device_module(device).set_device(device)
    return device


def _cuda_index(local_index: int, uuid: str) -> int:
    """torch counts by NVML, which may list a GPU that CUDA cannot use, or miss one that it can."""
    by_nvml, by_cuda = torch.cuda.device_count(), private.count_cuda_devices()
    usable = range(min(by_nvml, by_cuda))
    if uuid:
        for index in usable:
            found = str(torch.cuda.get_device_properties(index).uuid)
            if found.removeprefix("GPU-") == uuid.removeprefix("GPU-"):
                return index
        raise torch.AcceleratorError(f"CUDA error: {uuid} is no longer there")
    index = local_index % max(1, by_nvml)  # by CUDA's count, it would take another worker's
    if index not in usable:
        raise torch.AcceleratorError(
            f"CUDA error: there is no GPU {index}: NVML lists {by_nvml}, and CUDA {by_cuda}"
        )
    return index


def memory_bytes(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    return int(torch.cuda.get_device_properties(device).total_memory)


def generator(device: torch.device) -> torch.Generator:
    """The default random stream of operations on the device."""
    if device.type == "cuda":
        torch.cuda.init()
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


def probe(device: torch.device) -> bool:
    """Whether the device's memory keeps what is written, and a known matrix product comes right."""
    size = _PROBE_BYTES
    if device.type == "cuda":
        size = max(size, torch.cuda.mem_get_info(device)[0] // 2)
    blocks = [
        torch.empty(_PROBE_BYTES // 8, dtype=torch.int64, device=device)
        for _ in range(size // _PROBE_BYTES)
    ]
    for pattern in (_STRIPES, ~_STRIPES):  # each bit both ways, and no two blocks alike
        for number, block in enumerate(blocks):
            block.fill_(pattern ^ number)
        wrong = [(block != pattern ^ number).any() for number, block in enumerate(blocks)]
        if torch.stack(wrong).any().cpu():
            return False
    left = torch.arange(64 * 64, dtype=torch.float32).remainder(7).view(64, 64)
    on_device = left.to(device)
    return torch.equal((on_device @ on_device.T).cpu(), left @ left.T)
