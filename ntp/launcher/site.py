"""Which workers this process supervises, and where the store is."""

import math
import os
from dataclasses import dataclass

from ntp.config.settings import Config, LayoutConfig
from ntp.errors import UsageError


@dataclass(frozen=True)
class Launcher:
    """What the launcher told this process: from torchrun's variables, or `task_rendezvous`."""

    name: str
    rank: int  # counted through the nodes in order
    local_rank: int
    world_size: int
    local_world_size: int
    host: str
    port: int
    restarts: int = 0
    agent_store: bool = False  # if not, rank 0 has the store at that address
    # The rest is not known under torchrun.
    node: int | None = None
    nodes: int | None = None
    gpu: int | None = None  # its own, among those that it sees
    bound: bool = False  # the node's tasks see different GPUs
    siblings: tuple[int, ...] = ()  # the process ids of the node's other tasks

    @property
    def is_torchrun(self) -> bool:
        """Or anything else that sets its variables."""
        return self.node is None

    @staticmethod
    def of_torchrun() -> "Launcher | None":
        env = os.environ
        if not all(name in env for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
            return None
        return Launcher(
            name="torchrun",
            rank=int(env["RANK"]),
            local_rank=int(env.get("LOCAL_RANK", env["RANK"])),
            world_size=int(env["WORLD_SIZE"]),
            local_world_size=int(env.get("LOCAL_WORLD_SIZE", env["WORLD_SIZE"])),
            host=env["MASTER_ADDR"],
            port=int(env["MASTER_PORT"]),
            restarts=int(env.get("TORCHELASTIC_RESTART_COUNT", 0)),
            agent_store=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        )


@dataclass(frozen=True)
class Site:
    """This host's workers."""

    first: int  # unless `node` decides it
    count: int
    indices: range  # of those that this process supervises
    node: int | None = None  # with `cluster.store`
    gpu: int | None = None  # of this process's one worker, if that need not be its index

    @staticmethod
    def of(config: Config, launcher: Launcher | None) -> "Site":
        layout, cluster = config.layout, config.cluster
        node, whole = cluster.node, cluster.node is None  # whether this launch is all of the job
        if whole and cluster.store is not None:
            if launcher is None or launcher.is_torchrun:
                raise UsageError(
                    "cluster.store needs cluster.node, this node's index from 0, unless one srun "
                    "or mpirun starts all the nodes."
                )
            node = launcher.node
        if launcher is None:
            if node and cluster.workers is None:
                raise UsageError(
                    f"cluster.node={node} needs to know how many workers this node has. Set "
                    "cluster.workers=N, or use torchrun --standalone --nproc-per-node N."
                )
            count = cluster.workers or layout.workers
            return Site(0, count, range(count), node)
        if cluster.workers is not None:
            raise UsageError(
                "With cluster.workers one process runs a node's workers, but this one was started "
                f"by {launcher.name} as one of a job's. Leave out either."
            )
        index, count, tasks = launcher.local_rank, launcher.local_world_size, launcher.world_size
        if launcher.is_torchrun and not whole and count != tasks:
            raise UsageError(
                "With cluster.store each node has a torchrun of its own, but this one spans "
                "several. Use torchrun --standalone, or leave cluster.store out."
            )
        if launcher.nodes == tasks < layout.workers and node in (None, launcher.node):
            count, rest = divmod(layout.workers, tasks)
            if rest:
                raise UsageError(
                    f"{_needs(layout)}, which the {tasks} nodes of {launcher.name} cannot share "
                    "evenly. Start a task for each worker, or change the layout or the nodes."
                )
            return Site(launcher.rank * count, count, range(count), node)
        if whole and tasks != layout.workers:
            raise _wrong_count(layout, launcher)
        return Site(launcher.rank - index, count, range(index, index + 1), node, launcher.gpu)

    def check_fits(self, first: int, config: Config) -> None:
        if first + self.count > config.layout.workers:
            raise UsageError(
                f"{_needs(config.layout)}, but the nodes up to cluster.node={self.node} "
                f"have {first + self.count}. Start fewer, or raise layout.spares."
            )


def _needs(layout: LayoutConfig) -> str:
    spares = f" + layout.spares={layout.spares}" if layout.spares else ""
    stages = f" x layout.stages={layout.stages}" if layout.stages > 1 else ""
    shape = f"layout.replicas={layout.replicas}{stages} x layout.tp={layout.tp}{spares}"
    return f"{shape} needs {layout.workers} workers"


def _wrong_count(layout: LayoutConfig, launcher: Launcher) -> UsageError:
    started = launcher.world_size
    seats = started - layout.spares
    tp, rest = divmod(seats, layout.replicas * layout.stages)
    other = f"layout.tp={tp}"
    if rest:
        stages = math.gcd(seats, layout.stages)
        fewer = f" layout.stages={stages}" * (stages != layout.stages)
        other = f"layout.replicas=1{fewer} layout.tp={seats // stages}"
    other = other if seats > 0 else "fewer layout.spares"
    tasks = "" if launcher.is_torchrun else " tasks or one a node"
    return UsageError(
        f"{_needs(layout)}, but {launcher.name} started {started}; start {layout.workers}{tasks}, "
        f"or set {other}."
    )
