"""A cluster to simulate, and the presets."""

from dataclasses import dataclass, replace

from ntp.config.gpus import GPUS
from ntp.config.hardware import PowerConfig
from ntp.config.settings import MAX_TP, BatchConfig, Config, LayoutConfig
from ntp.errors import UsageError
from ntp.layout.layout import StageGroup
from ntp.sim.catalogue import find_model
from ntp.sim.models import DTYPES
from ntp.sim.plan import planner_for
from ntp.sim.spec import Costs, JobSpec

MAX_GPUS = 1 << 20
_MFU = 0.4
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
            layout=LayoutConfig(2, self.tp),
            batch=BatchConfig(self.batch_policy),
            power=PowerConfig(max_ratio=self.power, budget_ratio=self.power),
        )
        planner = planner_for(model.stage(self.stages), gpu, pair, 2, self.dtype)
        # A lost shard leaves one GPU of another domain, whether for survivors or for a spare.
        params = max(planner.loads(StageGroup(tuple(range(self.tp)))))
        move_s = params * DTYPES[self.dtype][1] / gpu.network_bytes_per_s
        flops = model.token_flops(self.seq_len) * self.seq_len * self.local_batch
        stall_s = _DETECT_S + _REGROUP_S + move_s if self.stall_s is None else self.stall_s
        costs = Costs(
            step_s=self.step_s or flops / (self.tp * self.stages * gpu.peak_flops * _MFU),
            restart_s=self.restart_s,
            stall_s=stall_s,
            regrow_s=min(stall_s, _REGROUP_S + move_s),
            save_s=self.save_s,
        )
        layout = LayoutConfig(self.replicas, self.tp, spares=self.spares * self.replicas)
        config, batch = replace(pair, layout=layout), self.local_batch * self.replicas
        return JobSpec(config, planner.geometry.spaces, batch, costs, planner.memory, self.stages)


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
