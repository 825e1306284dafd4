"""What each reading of a GPU leads to. `health.verdicts` overrides entries."""

IGNORE, WARN, DRAIN, EVICT = VERDICTS = ("ignore", "warn", "drain", "evict")

_XIDS = {
    # NVIDIA's catalog asks for a reset of the GPU, or a restart of its host.
    EVICT: (46, 48, 62, 64, 79, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158),
    # The program's own faults, which its worker reports; tests; and echoes of another Xid.
    IGNORE: (8, 11, 13, 25, 31, 32, 39, 40, 41, 43, 44, 45, 68, 69, 80, 106, 107, 137),
}
DEFAULTS = {
    **{f"xid_{code}": verdict for verdict, codes in _XIDS.items() for code in codes},
    # Early warnings, and those whose gravity only the driver's recovery action tells.
    "xid_other": WARN,
    "ecc_uncorrected": DRAIN,
    "row_remap_pending": WARN,
    "row_remap_failed": DRAIN,
    "recovery_reset": EVICT,
    "recovery_reboot": EVICT,
    "recovery_drain": DRAIN,
    "recovery_other": WARN,
    "hot": WARN,
    "thermal_slowdown": WARN,
    "hardware_slowdown": WARN,
    "nvlink_down": WARN,
    "pcie_degraded": WARN,
    "unreachable": WARN,
}


def verdict_for(reading: str, overrides: dict[str, str]) -> str:
    table = DEFAULTS | overrides
    return table.get(reading, table["xid_other"])
