"""A cluster to simulate, and the presets."""

from dataclasses import dataclass, replace

from ntp.config.gpus import GPUS
from ntp.config.hardware import PowerConfig
from ntp.config.settings import MAX_TP, BatchConfig, Config, LayoutConfig
from ntp.errors import UsageError
from ntp.layout.samples import ReplicaTime
from ntp.sim.catalogue import find_model
from ntp.sim.models import MOVED
from ntp.sim.search import MFU, advice, too_large
from ntp.sim.sizing import Workload, need_bytes, planner_for
from ntp.sim.spec import Costs, JobSpec

MAX_GPUS = 1 << 20
_DETECT_S, _REGROUP_S = 10.0, 10.0  # assumed, since nothing has been timed on GPUs


@dataclass(frozen=True)
class Cluster:
    """Each field is a flag of `ntp simulate`."""

    gpu: str
    model: str
    gpus: int
    tp: int
    spares: int = 0
    stages: int = 1
    dtype: str = "bfloat16"
    local_batch: int = 8
    seq_len: int = 8192
    batch_policy: str = "shrink"
    power: float = 1.3
    step_s: float | None = None
    stall_s: float | None = None
    restart_s: float = 390.0  # measured on 8,192 GPUs by TrainMover
    save_s: float = 5.0
    checkpoint_every: int | None = None

    @property
    def domain(self) -> int:
        return self.tp + self.spares

    @property
    def replicas(self) -> int:
        return self.gpus // (self.domain * self.stages)

    def validate(self) -> None:
        within("--tp", self.tp, 1, MAX_TP)
        within("--spares", self.spares, 0, MAX_TP)
        within("--stages", self.stages, 1, find_model(self.model).layers)
        if self.domain > GPUS[self.gpu].domain:
            raise UsageError(
                f"--tp {self.tp} and --spares {self.spares} need a domain of {self.domain}, and "
                f"{self.gpu} has {GPUS[self.gpu].domain}. Lower them, or choose another --gpu."
            )
        within("--gpus", self.gpus, self.domain * self.stages, MAX_GPUS)
        within("--local-batch", self.local_batch, 1, 1 << 16)
        within("--seq-len", self.seq_len, 1, 1 << 24)
        within("--power", self.power, 1, 10)
        within("--step-s", self.step_s, 1e-3, 1e6)
        within("--checkpoint-every", self.checkpoint_every, 0, 10**9)
        for name in ("stall", "restart", "save"):
            within(f"--{name}-s", getattr(self, f"{name}_s"), 0, 1e6)

    def job(self) -> JobSpec:
        self.validate()
        gpu, model = GPUS[self.gpu], find_model(self.model)
        pair = Config(
            layout=LayoutConfig(2, self.tp, stages=self.stages),
            batch=BatchConfig(self.batch_policy),
            power=PowerConfig(max_ratio=self.power, budget_ratio=self.power),
        )
        work = Workload(model, gpu, self.dtype, self.local_batch)
        planner = planner_for(work, pair)
        if (need := need_bytes(planner)) > gpu.memory_bytes:
            raise UsageError(f"{too_large(work, pair, need)} {advice(work, pair)}")
        geometry = planner.geometry
        # A lost shard leaves one GPU of another domain, whether for survivors or for a spare.
        moved = model.item_bytes(geometry.grid, self.dtype, MOVED)
        shard = max(geometry.measure(home, moved) for x in geometry.stages for home in x.home)
        move_s = shard / gpu.network_bytes_per_s
        sample_s = model.token_flops(self.seq_len) * self.seq_len / (self.tp * gpu.peak_flops * MFU)
        step_s = (
            sample_s * ReplicaTime.of(geometry.work).time(self.local_batch) / sum(geometry.work)
        )
        stall_s = _DETECT_S + _REGROUP_S + move_s if self.stall_s is None else self.stall_s
        costs = Costs(
            step_s=self.step_s or step_s,
            restart_s=self.restart_s,
            stall_s=stall_s,
            regrow_s=min(stall_s, _REGROUP_S + move_s),
            save_s=self.save_s,
        )
        spares = self.spares * self.replicas * self.stages
        layout = LayoutConfig(self.replicas, self.tp, spares=spares, stages=self.stages)
        config, batch = replace(pair, layout=layout), self.local_batch * self.replicas
        return JobSpec(config, geometry.spaces, batch, costs, planner.memory, tuple(geometry.work))


def within(flag: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:
        raise UsageError(f"{flag} {value} is not valid: it must be from {least:,} to {most:,.10g}.")


PRESETS = {
    "a100": Cluster("a100", "llama3-8b", 2048, 8),
    "h100": Cluster("h100", "llama3-8b", 2048, 8),
    "h200": Cluster("h200", "qwen2.5-32b", 2048, 8),
    "b200": Cluster("b200", "qwen2.5-32b", 2048, 8),
    "gb200-nvl72": Cluster("gb200", "llama3-405b", 128 * 72, 72),
    "gb300-nvl72": Cluster("gb300", "llama3-405b", 128 * 72, 72),
    "paper": Cluster("gb200", "paper-480b", 32_768, 32, stages=8, seq_len=16_384),
}
