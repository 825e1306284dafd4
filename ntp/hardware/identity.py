"""Which GPU a worker has, and where that is."""

import contextlib
import os
import socket
from dataclasses import dataclass

import torch

from ntp.errors import UsageError
from ntp.hardware.nvml import Gpu, NvmlError, open_gpus, visible
from ntp.hardware.topology import nvlink_domain


@dataclass(frozen=True)
class Identity:
    uuid: str
    domain: str  # the same for GPUs that share NVLink; empty if it has none
    cpus: list[int]


def nvml_gpus(timeout_s: float) -> list[Gpu]:
    """This host's GPUs. Empty if NVML does not work, which the host's monitor reports."""
    try:
        return open_gpus(timeout_s)
    except NvmlError:
        return []


def visible_names(timeout_s: float) -> list[str]:
    """For the GPUs that this process sees, names that mean the same in every process.

    Where a cgroup hides the rest, each process knows its own as number 0.
    """
    uuids = [gpu.uuid for gpu in visible(nvml_gpus(timeout_s))]
    if len(uuids) >= (count := torch.cuda.device_count()):
        return uuids
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    entries = range(count) if listed is None else listed.split(",")[:count]
    return [f"{socket.gethostname()}/{entry}" for entry in entries]


def product_name(gpus: list[Gpu], local_index: int) -> str | None:
    return next((gpu.read("Name") for gpu in visible(gpus)[local_index:]), None)


def identify(gpus: list[Gpu], device: torch.device, local_index: int) -> Identity | None:
    """The worker's GPU, by CUDA's UUID as NVML's order may differ. None if NVML cannot say."""
    named = visible(gpus)[local_index:]
    if gpus and device.type == "cuda":
        uuid = str(torch.cuda.get_device_properties(device).uuid).removeprefix("GPU-")
        named = [gpu for gpu in gpus if gpu.uuid == f"GPU-{uuid}"]
    if not named:
        return None
    gpu = named[0]
    if (gpu.read("MigMode") or [0])[0]:
        raise UsageError(
            f"{gpu.uuid} is in MIG mode, whose slices cannot reach each other. Turn MIG off, or "
            "leave that GPU out of CUDA_VISIBLE_DEVICES."
        )
    peers = [peer.uuid for peer in nvlink_domain(gpu, gpus)]
    return Identity(gpu.uuid, gpu.fabric() or (min(peers) if len(peers) > 1 else ""), gpu.cpus())


def bind(cpus: list[int]) -> None:
    """Keep every thread of this process on those CPUs, as far as it is allowed them."""
    if near := os.sched_getaffinity(0) & set(cpus):
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(int(thread), near)
