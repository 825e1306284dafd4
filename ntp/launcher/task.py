"""What srun or mpirun says in the environment of each process that it starts."""

import contextlib
import os
import re
import socket
import struct
from collections.abc import Mapping
from dataclasses import dataclass

Environment = Mapping[str, str]


@dataclass(frozen=True)
class Task:
    """One process of srun or mpirun. Unlike torchrun they give it no store, so tasks must meet."""

    launcher: str  # its name, for messages
    rank: int
    count: int | None  # of tasks in the launch, if the launcher says
    launch: str = ""  # tells this launch from every other; empty if the launcher has nothing such
    one_node: bool = False
    hosts: tuple[str, ...] = ()  # where task 0 probably is

    @staticmethod
    def detect(env: Environment = os.environ) -> "Task | None":
        """None unless there are other tasks. In an allocation, mpirun starts its daemons with srun.

        So the first launcher of this list that has left its mark is the one.
        """
        for read in (_open_mpi, _hydra, _srun, _other):
            if (task := read(env)) is not None:
                return None if task.count == 1 or (task.count, task.rank) == (None, 0) else task
        return None


def _open_mpi(env: Environment) -> Task | None:
    if "OMPI_COMM_WORLD_SIZE" not in env:
        return None
    count = int(env["OMPI_COMM_WORLD_SIZE"])
    ids = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports")
    # Up to version 4 it gives mpirun's own addresses: 123.0;tcp://10.0.0.1,10.1.0.1:4567
    own = re.search(r"tcp://([\d.,]+):", env.get("OMPI_MCA_orte_hnp_uri", ""))
    return Task(
        "mpirun",
        int(env["OMPI_COMM_WORLD_RANK"]),
        count,
        _joined(env, *ids),
        env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(count),
        (*_first_node(env.get("SLURM_JOB_NODELIST", "")), *(own[1].split(",") if own else ())),
    )


def _hydra(env: Environment) -> Task | None:
    """The mpirun of MPICH and Intel MPI. It names no launch, but a node's tasks share a daemon."""
    if "MPI_LOCALNRANKS" not in env or "PMI_SIZE" not in env:
        return None
    one_node, launch = env["MPI_LOCALNRANKS"] == env["PMI_SIZE"], ""
    if one_node and "PMI_FD" in env:
        with (
            contextlib.suppress(OSError),
            socket.fromfd(int(env["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as link,
        ):
            pid = struct.unpack("i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))[0]
            launch = str(pid or "")
    return Task("mpirun", int(env["PMI_RANK"]), int(env["PMI_SIZE"]), launch, one_node)


def _srun(env: Environment) -> Task | None:
    """A batch script has SLURM_PROCID and SLURM_NTASKS too, but is no step."""
    if "SLURM_STEP_NUM_TASKS" not in env or "SLURM_PROCID" not in env:
        return None
    rank, count = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
    # An interactive shell, as of `srun --pty bash`, gives each command a process group.
    typed = "SLURM_PTY_PORT" in env and env.get("SLURM_TASK_PID") != str(os.getpgrp())
    # A script that was submitted from inside a step inherits its variables, but for a few.
    on_first_node = re.match(r"\d*", env.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    inherited = env.get("SLURM_GTIDS") == "0" and on_first_node and on_first_node[0] != "1"
    return Task(
        "srun",
        rank,
        1 if rank == 0 and (typed or inherited) else count,
        _joined(env, "SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
        env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES")) == "1",
        _first_node(env.get("SLURM_STEP_NODELIST", "")),
    )


def _other(env: Environment) -> Task | None:
    for rank, count in (
        ("PMI_RANK", "PMI_SIZE"),
        ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
        ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ):
        if rank in env and count in env:
            return Task("the MPI launcher", int(env[rank]), int(env[count]))
    for rank in ("PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID"):
        if rank in env:
            return Task("the MPI launcher", int(env[rank]), None)
    return None


def _joined(env: Environment, *names: str) -> str:
    return " ".join(env[name] for name in names if name in env)


def _first_node(nodes: str) -> tuple[str, ...]:
    """Of a list such as rack[1-2]n[07,09-12],spare."""
    first = re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]
    return (first,) if first else ()
