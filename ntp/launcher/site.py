"""Which workers this process supervises, and where the store is."""

import os
from dataclasses import dataclass

from ntp.config.errors import UsageError
from ntp.config.settings import LayoutConfig


@dataclass(frozen=True)
class Torchrun:
    """What torchrun told this process, which supervises the one worker `rank`."""

    rank: int
    local_rank: int
    world_size: int
    local_world_size: int
    host: str
    port: int
    restarts: int
    agent_store: bool  # if not, rank 0 must start the store at that address

    @staticmethod
    def detect() -> "Torchrun | None":
        env = os.environ
        if not all(name in env for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
            return None
        return Torchrun(
            rank=int(env["RANK"]),
            local_rank=int(env.get("LOCAL_RANK", env["RANK"])),
            world_size=int(env["WORLD_SIZE"]),
            local_world_size=int(env.get("LOCAL_WORLD_SIZE", env["WORLD_SIZE"])),
            host=env["MASTER_ADDR"],
            port=int(env["MASTER_PORT"]),
            restarts=int(env.get("TORCHELASTIC_RESTART_COUNT", 0)),
            agent_store=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        )

    def check_shape(self, layout: LayoutConfig) -> None:
        if layout.workers == self.world_size:
            return
        tp, rest = divmod(self.world_size, layout.replicas)
        other = f"layout.replicas=1 layout.tp={self.world_size}" if rest else f"layout.tp={tp}"
        raise UsageError(
            f"layout.replicas={layout.replicas} x layout.tp={layout.tp} needs {layout.workers} "
            f"workers, but torchrun started {self.world_size}; start {layout.workers}, or set "
            f"{other}."
        )
