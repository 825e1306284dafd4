"""Which way UCX chose, from the tables that it prints under `UCX_PROTO_INFO=used`."""

import re

from ntp.hardware.findings import Finding

_ROW = re.compile(r"\|\s*(\d+)\s*\|\s*[\w.]+\s*\|([^|]+)\|([^|]+)\|\s*$")
_BY_THE_HOST = re.compile(
    r"\b(tcp|sysv|posix|cma|cuda_copy|frag host|copy-in|copy-out|emulation)\b"
)


def chosen_way(printed: str) -> tuple[str, bool]:
    """The transport of the largest messages, and whether their bytes pass through host memory."""
    rows, is_data = [], False
    for line in printed.splitlines():
        if " by ucp_" in line:
            is_data = "ucp_get" in line or "ucp_put" in line
        elif is_data and (row := _ROW.search(line)) and int(row[1]):
            rows.append((row[2].strip(), row[3].strip()))
    if not rows:
        return "an unknown transport", False
    protocol, transport = rows[-1]
    return transport, bool(_BY_THE_HOST.search(f"{protocol} {transport}"))


def staged(pairs: str) -> Finding:
    return Finding(
        "ucx_staged",
        f"UCX would stage device memory through the host, from worker {pairs}.",
        "Let the GPUs reach each other (nvidia-smi topo -p2p r), keep cuda_ipc in any UCX_TLS, and "
        "turn off expandable_segments in PYTORCH_CUDA_ALLOC_CONF. Or keep "
        "reshard.transport=collective.",
    )


def failed(problem: str) -> Finding:
    remedy = (
        "Run again with UCX_LOG_LEVEL=warn. Until it passes, keep reshard.transport=collective."
    )
    return Finding("bad_ucx", problem, remedy)
