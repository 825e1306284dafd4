"""The environment variables that NCCL and torch need for a survivor to live on.

docs/gpu.md says what each costs. NCCL reads them once in a process, at its first communicator.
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
