"""The read-only checks of `ntp doctor`: what would slow a job down, and the remedies."""

import itertools
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ntp.hardware.health import SUSTAINED, Health, sample
from ntp.hardware.nvml import Gpu
from ntp.hardware.topology import Topology, spans

_NEAR = ("PIX", "PXB")
_LEAST_SHARED_BYTES = 1 << 30
_CAP_SYS_ADMIN = 21
_P2P_READ = 0
_PEER_MEMORY_MODULES = ("nvidia_peermem", "nv_peer_mem")
_REPAIR = "Check its cooling and power, and reset it. Replace it if this comes back."


@dataclass(frozen=True)
class Finding:
    name: str
    problem: str
    remedy: str


def in_map(topology: Topology) -> Iterator[Finding]:
    gpus, domains = topology.gpus, topology.nvlink_domains
    if len(domains) > 1:
        size = min(map(len, domains))
        advice = f"at {size} or below" if size > 1 else "as low as memory allows"
        yield Finding(
            "no_nvlink",
            "NVLink does not join all the GPUs, so a TP group over all of them would run on PCIe.",
            f"Keep layout.tp {advice}, and use more replicas or layout.stages.",
        )
    for domain in domains:
        widths = {gpus[a].links[b] for a, b in itertools.combinations(domain, 2)}
        if not topology.all_linked(domain):
            problem = f"Some pairs of {_gpus(domain)} have no NVLink of their own."
            remedy = "Expect a degraded group to be slower than planned, or lower layout.tp."
            yield Finding("partial_nvlink", problem, remedy)
        elif len(domain) > 4 and len(widths) > 1:  # which takes switches, and those are even
            problem = f"{_gpus(domain)} have unequal NVLinks: {', '.join(sorted(widths))}."
            remedy = "Look for links that are down with `nvidia-smi nvlink -s`, and reset that GPU."
            yield Finding("uneven_nvlink", problem, remedy)
    for group in topology.groups(*_NEAR):
        if len(group) > 1:
            problem = f"{_gpus(group)} share a PCIe switch, and so its one link to the CPU."
            remedy = "Keep them in one TP group. If snapshots are slow, raise snapshot.every."
            yield Finding("shared_switch", problem, remedy)
    if len(gpus) > 1 and (lost := [i for i, gpu in gpus.items() if gpu.cpus in (None, "N/A")]):
        problem = f"It is not known which CPUs are near {_gpus(lost)}, so workers cannot be bound."
        remedy = "Enable NUMA in the firmware, or pass the host's topology to the virtual machine."
        yield Finding("numa_unknown", problem, remedy)
    if not topology.nics:
        problem = "There is no RDMA device, so traffic between hosts goes over TCP."
        remedy = "On several hosts, load the NICs' drivers, and give containers /dev/infiniband."
        yield Finding("no_rdma", problem, remedy)
    elif far := [i for i, gpu in gpus.items() if set(gpu.nics.values()) == {"SYS"}]:
        yield Finding(
            "far_nic",
            f"No NIC is shown near {_gpus(far)}, so GPUDirect RDMA may be slow or off.",
            "Move a NIC to a slot beside them. If a virtual machine hides the real map, give NCCL "
            "the vendor's in NCCL_TOPO_FILE.",
        )


def in_gpus(gpus: list[Gpu], root: Path) -> Iterator[Finding]:
    for gpu in gpus:
        yield from _in_gpu(gpu)
    pairs = itertools.combinations(gpus, 2)
    if cut := [(a.index, b.index) for a, b in pairs if a.read("P2PStatus", b.handle, _P2P_READ)]:
        yield Finding(
            "no_p2p",
            f"{len(cut)} pairs of GPUs, such as {cut[0][0]} and {cut[0][1]}, have no peer-to-peer "
            "access, so their traffic goes through host memory.",
            "Turn off PCIe ACS and the IOMMU, if you may. GeForce cards never have it.",
        )
    limits = {g.index: (g.read("EnforcedPowerLimit"), g.read("PowerManagementLimit")) for g in gpus}
    tops = {g.index: (g.read("PowerManagementLimitConstraints") or [None])[-1] for g in gpus}
    if held := [i for i, (now, set_) in limits.items() if now and set_ and now < set_]:
        problem = f"No headroom to boost {_gpus(held)}: an outside cap holds the power limit down."
        remedy = "Ask the site to lift that cap, and to set the limit through NVML instead."
        yield Finding("no_headroom", problem, remedy)
    if full := [i for i, (now, _) in limits.items() if now and now >= (tops[i] or now + 1)]:
        yield Finding(
            "no_headroom",
            f"No headroom to boost {_gpus(full)}: the power limit is at its maximum.",
            "Samples are dealt to make up for a loss. For a boost, run capped: set power.cap_w.",
        )
    capabilities = re.search(r"CapEff:\s*(\w+)", text_of(root / "proc/self/status"))
    if gpus and not (capabilities and int(capabilities[1], 16) >> _CAP_SYS_ADMIN & 1):
        problem = "This user may not change power limits."
        remedy = "Run as root, with SYS_ADMIN in a container, or name a helper in power.command."
        yield Finding("no_right_to_boost", problem, remedy)
    modules = any((root / "sys/module" / name).exists() for name in _PEER_MEMORY_MODULES)
    dma_buf = "Open Kernel Module" in text_of(root / "proc/driver/nvidia/version")
    if gpus and any(root.glob("sys/class/infiniband/*")) and not (modules or dma_buf):
        problem = "There is no GPUDirect RDMA, so traffic between hosts goes through host memory."
        remedy = "Run `modprobe nvidia-peermem`, or use NVIDIA's open kernel modules."
        yield Finding("no_gpudirect", problem, remedy)


def in_host(root: Path) -> Iterator[Finding]:
    folder = root / "dev/shm"
    if (free := shutil.disk_usage(folder).free if folder.is_dir() else 0) < _LEAST_SHARED_BYTES:
        yield Finding(
            "small_shared_memory",
            f"/dev/shm has {free >> 20} MiB free. NCCL needs it, and snapshots need twice the "
            "weights and optimizer state of this host's workers.",
            "Give it more: docker run --shm-size, or a Memory emptyDir in Kubernetes.",
        )


def _in_gpu(gpu: Gpu) -> Iterator[Finding]:
    name = f"GPU {gpu.index}"
    lanes, most = gpu.read("CurrPcieLinkWidth"), gpu.read("MaxPcieLinkWidth")
    if lanes and most and lanes < most:
        yield Finding(
            "narrow_pcie",
            f"{name} has {lanes} of its {most} PCIe lanes.",
            "Look again under load, as an idle link may narrow. If it stays so, reseat the card, "
            "or change its riser or slot.",
        )
    if (cpus := gpu.cpus()) and os.sched_getaffinity(0).isdisjoint(cpus):
        problem = f"This process may use none of the CPUs near {name}, which are {spans(cpus)}."
        remedy = "Give the job those CPUs: srun --gres-flags=enforce-binding, or a wider cpuset."
        yield Finding("wrong_numa", problem, remedy)
    if (gpu.read("MigMode") or [0])[0]:
        yield Finding("mig", f"{name} is in MIG mode, which ntp refuses.", "Turn MIG off.")
    health = Health()
    for reading, detail in [health.findings(sample(gpu)) for _ in range(SUSTAINED)][-1].items():
        yield Finding(reading, f"{name}: {detail}.", _REPAIR)


def lost(index: int) -> Finding:
    return Finding("unreachable", f"GPU {index}: NVML cannot reach it.", _REPAIR)


def _gpus(indices: list[int]) -> str:
    return f"GPU{'s' * (len(indices) > 1)} {spans(sorted(indices))}"


def text_of(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
