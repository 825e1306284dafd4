"""`ntp doctor`'s checks for versions and settings that keep NCCL from aborting after a fault."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from ntp.comm.environment import PREFERRED, REQUIRED
from ntp.hardware.findings import Finding, text_of

_OLDEST_NCCL = (2, 26)  # which has NCCL_LAUNCH_ORDER_IMPLICIT
_OLDEST_DRIVER = 535  # CUDA 12.2, which has cuMem host allocations
_GET_MEMPOLICY = {"x86_64": 239, "aarch64": 236}
_SLOW_ABORTS = (
    "An abort then waits until the node's other members abort too, so recovery is slower."
)


def in_nccl(root: Path) -> Iterator[Finding]:
    if (version := nccl_version()) < _OLDEST_NCCL:
        has = f"NCCL {'.'.join(map(str, version))}" if version else "no NCCL"
        problem = f"This torch has {has}. Before 2.26, two communicators on one GPU can deadlock."
        remedy = "Install a CUDA build of torch, and do not preload an older NCCL."
        yield Finding("old_nccl", problem, remedy)
    driver = re.search(r" (\d{3,})\.\d+", text_of(root / "proc/driver/nvidia/version"))
    if driver and int(driver[1]) < _OLDEST_DRIVER:
        problem = f"Driver {driver[1]} has no cuMem host allocations. {_SLOW_ABORTS}"
        remedy = f"Install driver {_OLDEST_DRIVER} or later."
        yield Finding("no_cumem_host", problem, remedy)
    if not may_read_memory_policy():
        yield Finding(
            "no_cumem_host",
            f"get_mempolicy is refused, so NCCL makes no cuMem host allocations. {_SLOW_ABORTS}",
            "Give the container SYS_NICE. In a virtual machine, turn NUMA on.",
        )
    yield from _in_settings(_configured(root))


def nccl_version() -> tuple[int, ...]:
    return tuple(torch.cuda.nccl.version()[:3]) if torch.distributed.is_nccl_available() else ()


def may_read_memory_policy() -> bool:
    number, nulls = _GET_MEMPOLICY.get(platform.machine()), [ctypes.c_long(0)] * 5
    return number is None or ctypes.CDLL(None).syscall(ctypes.c_long(number), *nulls) == 0


def _configured(root: Path) -> dict[str, tuple[str, Path]]:
    """NCCL's own files, which give a value to what the environment leaves unset."""
    own = Path(os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"))
    return {
        name: (value.strip(), path)
        for path in (root / "etc/nccl.conf", own)
        for name, value in re.findall(r"^(\w+)=(.*)", text_of(path), re.MULTILINE)
    }


def _in_settings(files: dict[str, tuple[str, Path]]) -> Iterator[Finding]:
    def given(name: str) -> tuple[str, object]:
        if name in os.environ:
            return os.environ[name], "the environment"
        return files.get(name, ("", None))

    def harmful(name: str, value: str, where: object, effect: str) -> Finding:
        return Finding("nccl_setting", f"{name}={value} {effect}", f"Remove it from {where}.")

    where: object
    value, where = files.get("NCCL_COMM_BLOCKING", ("0", Path()))
    if value != "0":
        effect = "lets a dead peer hang its group for good."
        yield harmful("NCCL_COMM_BLOCKING", value, where, effect)
    value, where = given("NCCL_ALGO")
    if "nvls" in value.lower() and "^" not in value:
        yield harmful("NCCL_ALGO", value, where, "asks for NVLS, which ntp must turn off.")
    value, where = given("NCCL_CUMEM_ENABLE")
    if value == "0":
        yield harmful("NCCL_CUMEM_ENABLE", value, where, f"turns cuMem off. {_SLOW_ABORTS}")
    for name, wanted in PREFERRED.items():
        if (value := os.environ.get(name, wanted)) != wanted:
            effect = f"is kept, but a recovery counts on {wanted}."
            yield harmful(name, value, "the environment", effect)
    for name, needed in REQUIRED.items():
        if name in os.environ and os.environ[name] != (needed or "0"):
            effect = "is overruled in ntp's workers, which could not survive a fault with it."
            yield harmful(name, os.environ[name], "the environment", effect)
