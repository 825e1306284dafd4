"""GPUs behind fake_nvml.c, with a real H100's readings from NVIDIA/k8s-test-infra (Apache-2.0)."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pynvml
import pytest

from tests.support.launching import wait_until

H100 = {
    "name": "NVIDIA H100 80GB HBM3",
    **{"least_mw": 200_000, "most_mw": 700_000, "limit_mw": 700_000, "power_mw": 68_570},
    **{"degrees": 29, "margin": 58, "reasons": 1, "busy": 100, "most_mhz": 1980, "mhz": 0},
    **{"pcie_gen": 5, "pcie_lanes": 16, "pcie_most_lanes": 16, "nvlinks": 18, "mig": 0},
    **{"uncorrected": 0, "other_errors": 7, "remap_pending": 0, "remap_failed": 0, "recovery": 0},
    **{"cluster": 0, "clique": 0, "nvlink_group": 0, "p2p_group": 0, "numa": 1, "cpus": 2**62 - 1},
    **{"energy_mj": 5_000_000, "event_types": 0xC01C, "may_set": 1},
}


def build(folder):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler, for the fake NVML")
    library, source = folder / "libnvidia-ml.so.1", Path(__file__).with_suffix(".c")
    subprocess.run(
        ["cc", "-Wall", "-Werror", "-shared", "-fPIC", "-o", library, source], check=True
    )
    return library


class FakeGpu:
    def __init__(self, folder, index, readings):
        self.folder, self.uuid = (
            folder / str(index),
            f"GPU-{index + 1:08x}-0000-0000-0000-000000000000",
        )
        self.folder.mkdir(parents=True)
        self.set(**{"uuid": self.uuid, "pci_bus": 0x53 + index, **H100, **readings})

    def set(self, **readings):
        """None makes one unsupported."""
        for name, value in readings.items():
            if value is None:
                (self.folder / name).unlink(missing_ok=True)
            else:
                (self.folder / "new").write_text(str(value))
                (self.folder / "new").rename(self.folder / name)

    def xid(self, code):
        wait_until((self.folder / "xids").exists, "the monitor to listen")
        with (self.folder / "xids").open("a") as file:
            file.write(f"{code}\n")

    @property
    def limit_w(self):
        return int((self.folder / "limit_mw").read_text()) / 1000

    def calls(self, name="limit_mw"):
        path = self.folder / "calls"
        lines = map(str.split, path.read_text().splitlines() if path.exists() else ())
        return [int(value) for called, value in lines if called == name]


def install(library, folder, monkeypatch):
    """Returns a function that makes the GPUs. No process of the test can reach a real driver."""
    monkeypatch.setenv("FAKE_NVML", str(folder / "nvml"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(library)))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return lambda count, **readings: [FakeGpu(folder / "nvml", i, readings) for i in range(count)]
