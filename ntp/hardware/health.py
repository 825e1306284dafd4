"""From one GPU's readings to what is wrong with it. Most of what looks like a fault is not one.

Counts and links are held against that GPU's own at the start. Clocks, heat and the PCIe link change
for good reasons, so they count only if they stay wrong, and the link only under load.
"""

from collections import Counter
from dataclasses import dataclass

import pynvml

from ntp.hardware.nvml import Gpu, NvmlError

SUSTAINED = 5  # polls in a row
HARDWARE_SLOWDOWN, THERMAL_SLOWDOWN = 0x8 | 0x40 | 0x80, 0x20
_RECOVERY_FIELD = 230
_RECOVERY = {1: "reset", 6: "reset", 2: "reboot", 7: "reboot", 3: "drain", 4: "drain"}
_LOADED = 50  # percent
GONE = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED, pynvml.NVML_ERROR_UNKNOWN)


@dataclass(frozen=True)
class Sample:
    """One poll's readings of a GPU, with None for those that it does not give."""

    reachable: bool = True
    uncorrected: int | None = None
    remap_pending: bool = False
    remap_failed: bool = False
    recovery: int | None = None
    margin_c: int | None = None
    reasons: int | None = None
    power_w: float | None = None
    energy_j: float | None = None  # since the driver was loaded
    nvlinks: int | None = None
    pcie: tuple[int, int] | None = None  # generation and lanes, under load


def sample(gpu: Gpu) -> Sample:
    try:
        busy = gpu.call("GetUtilizationRates").gpu >= _LOADED
    except NvmlError as error:
        if error.code in GONE:
            return Sample(reachable=False)
        gpu.on_read_error("UtilizationRates", error)
        busy = False
    *_, pending, failed = gpu.read("RemappedRows") or (0, 0)
    pcie = gpu.read("CurrPcieLinkGeneration"), gpu.read("CurrPcieLinkWidth")
    links, power_mw = gpu.nvlinks(), gpu.read("PowerUsage")
    energy_mj = gpu.read("TotalEnergyConsumption")
    return Sample(
        uncorrected=gpu.read("TotalEccErrors", 1, 0),  # since the driver was loaded
        remap_pending=bool(pending),
        remap_failed=bool(failed),
        recovery=gpu.field("RecoveryAction", _RECOVERY_FIELD),
        margin_c=gpu.margin_c(),
        reasons=gpu.read("CurrentClocksEventReasons"),
        power_w=None if power_mw is None else power_mw / 1000,
        energy_j=None if energy_mj is None else energy_mj / 1000,
        nvlinks=None if links is None else len(links),
        pcie=pcie if busy and None not in pcie else None,
    )


class Health:
    """Judges one GPU's successive samples."""

    def __init__(self) -> None:
        self._uncorrected: int | None = None
        self._nvlinks = 0
        self._pcie = (0, 0)
        self._polls: Counter[str] = Counter()

    def findings(self, now: Sample) -> dict[str, str]:
        """Each reading that is wrong, by its name in the table of verdicts, with the details."""
        found, doubts = {}, {}
        if not now.reachable:
            doubts["unreachable"] = "NVML cannot reach it"
        if now.uncorrected is not None:
            if self._uncorrected is not None and now.uncorrected > self._uncorrected:
                found["ecc_uncorrected"] = f"{now.uncorrected - self._uncorrected} new ECC errors"
            self._uncorrected = now.uncorrected
        if now.remap_pending:
            found["row_remap_pending"] = "a memory row will be remapped at its next reset"
        if now.remap_failed:
            found["row_remap_failed"] = "a memory row could not be remapped"
        if now.recovery:
            action = _RECOVERY.get(now.recovery, "other")
            found[f"recovery_{action}"] = f"the driver asks for recovery action {now.recovery}"
        if now.margin_c is not None and now.margin_c <= 0:
            doubts["hot"] = f"{-now.margin_c} C past its slowdown threshold"
        if (now.reasons or 0) & HARDWARE_SLOWDOWN:
            doubts["hardware_slowdown"] = f"its clocks are cut, for reasons {now.reasons:#x}"
        if (now.reasons or 0) & THERMAL_SLOWDOWN:
            doubts["thermal_slowdown"] = "its clocks are lowered for heat"
        if now.nvlinks is not None:
            self._nvlinks = max(self._nvlinks, now.nvlinks)
            if now.nvlinks < self._nvlinks:
                doubts["nvlink_down"] = f"{now.nvlinks} of its {self._nvlinks} NVLinks are up"
        if now.pcie is not None:
            best = self._pcie = max(self._pcie[0], now.pcie[0]), max(self._pcie[1], now.pcie[1])
            if now.pcie != best:
                shapes = "PCIe runs at gen {} x{} under load, down from gen {} x{}"
                doubts["pcie_degraded"] = shapes.format(*now.pcie, *best)
        self._polls = Counter({name: self._polls[name] + 1 for name in doubts})
        return found | {name: why for name, why in doubts.items() if self._polls[name] >= SUSTAINED}
