"""GPU types, by their makers' published figures. Bandwidths are for one GPU in one direction."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class GpuType:
    name: str
    memory_bytes: float
    peak_flops: float  # dense bf16
    power_w: float
    nvlink_bytes_per_s: float
    network_bytes_per_s: float  # in the usual system: one adapter for each GPU
    domain: int  # GPUs joined by NVLink
    node: int  # GPUs in a host


GPUS = {
    gpu.name: gpu
    for gpu in (
        GpuType("a100-40gb", 40 * 2**30, 312e12, 400, 300e9, 25e9, 8, 8),
        GpuType("a100", 80 * 2**30, 312e12, 400, 300e9, 25e9, 8, 8),
        GpuType("h100", 79.6 * 2**30, 989e12, 700, 450e9, 50e9, 8, 8),
        GpuType("h200", 140 * 2**30, 989e12, 700, 450e9, 50e9, 8, 8),
        GpuType("b200", 179 * 2**30, 2250e12, 1000, 900e9, 50e9, 8, 8),
        GpuType("b300", 268 * 2**30, 2250e12, 1100, 900e9, 100e9, 8, 8),
        GpuType("gb200", 185 * 2**30, 2500e12, 1200, 900e9, 50e9, 72, 4),
        GpuType("gb300", 278 * 2**30, 2500e12, 1400, 900e9, 100e9, 72, 4),
    )
}


def gpu_named(device_name: str | None) -> GpuType | None:
    """The type of a device that its driver calls, say, "NVIDIA H100 80GB HBM3".

    PCIe and NVL cards and MIG slices have lower peaks than the types here, and so match none.
    """
    words = set(re.split(r"[^a-z0-9]+", (device_name or "").lower()))
    if words & {"pcie", "nvl", "mig"}:
        return None
    if {"a100", "40gb"} <= words:
        return GPUS["a100-40gb"]
    return next((gpu for name, gpu in GPUS.items() if name in words), None)
