"""The environment variables that NCCL, torch and UCX need for a survivor to live on.

docs/gpu.md and docs/ucx.md say why. NCCL reads them once in a process, at its first communicator.
"""

import os

# Set whatever the environment says. None removes the variable.
REQUIRED: dict[str, str | None] = {
    "NCCL_COMM_BLOCKING": None,  # it overrides a communicator's own mode
    "NCCL_NVLS_ENABLE": "0",  # NVLink SHARP does not survive an abort
    "NCCL_RUNTIME_CONNECT": "0",  # a launch that connects could wait for a dead peer
    # torch would otherwise abort by itself, or end the process, at the first error.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
}
# Set unless the environment has a value.
PREFERRED = {
    "NCCL_CUMEM_HOST_ENABLE": "1",  # or an abort waits for the node's other members to abort
    "NCCL_LAUNCH_ORDER_IMPLICIT": "1",  # communicators share the device, in one order everywhere
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": "60",  # after which a blocked launch gives up
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}
UCX_REQUIRED = {
    "UCX_PROTO_EMULATION_ENABLE": "n",  # an emulated read aborts its source if the reader dies
    "UCX_RMA_PPLN_ENABLE": "y",  # without that, the way to device memory by the host
    "UCX_TCP_CONN_NB": "y",  # or connecting to a host that is cut off blocks for minutes
    "UCX_DEBUG_SIGNO": "0",  # it would take SIGHUP
}
UCX_PREFERRED = {
    "UCX_TCP_BRIDGE_ENABLE": "y",  # the host's interface may be one
    "UCX_MEM_EVENTS": "n",  # no hooks in malloc and mmap: all buffers are registered by hand
    "UCX_ERROR_SIGNALS": "",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    # Both call a refused read, or a lost peer, an error.
    "UCX_LOG_LEVEL": "fatal",
    "NIXL_LOG_LEVEL": "FATAL",
}


def set_for_aborts() -> None:
    for name, value in {**PREFERRED, **os.environ, **REQUIRED}.items():
        if value is None:
            os.environ.pop(name, None)
        elif os.environ.get(name) != value:
            os.environ[name] = value


def set_for_sharing(worker: int, loopback: bool) -> None:
    """NCCL refuses two ranks on one GPU only within a host. So each worker claims to be a host of
    its own, and they talk over sockets."""
    os.environ.update(NCCL_HOSTID=f"ntp-worker-{worker}", NCCL_NET="Socket", NCCL_MNNVL_ENABLE="0")
    if loopback:
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"


def set_for_ucx(devices: list[str]) -> None:
    """Before UCX is loaded. It uses those network devices, and no others."""
    os.environ.update({**UCX_PREFERRED, **os.environ, **UCX_REQUIRED})
    os.environ["UCX_NET_DEVICES"] = ",".join(devices)
