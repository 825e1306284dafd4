"""The runtime's settings. docs/settings.md explains each."""

import math
import signal
from dataclasses import dataclass, field, is_dataclass

from ntp.config.hardware import HealthConfig, PaceConfig, PowerConfig, StragglersConfig
from ntp.config.rules import (
    at_least,
    check_fields,
    checked,
    one_of,
    positive,
    require,
    require_choice,
    require_positive,
)
from ntp.config.sinks import PrometheusConfig, WandbConfig
from ntp.errors import UsageError

MAX_TP = 72
NOTICES = (signal.SIGTERM, signal.SIGUSR1)  # of preemption
FAULT_KINDS = (
    *("kill", "device_error", "freeze", "hang", "slow", "nonfinite"),
    *("lost_node", "bitflip", "bad_link", "throttle"),
)
STEP_PHASES = ("forward", "backward", "sync", "commit", "vote", "optimizer")
# These do not occur in every step, so they fire at the first chance from their step on.
OCCASIONAL_PHASES = ("groups", "transfer", "gather", "evaluate", "save", "handover", "refresh")


def split_address(key: str, text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    valid = host and port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 65536
    require(bool(valid), key, text, "host:port, as `ntp store` prints it")
    return host.strip("[]"), int(port)


@dataclass
class LayoutConfig:
    replicas: int = positive(2)
    tp: int = checked(2, lambda tp: 1 <= tp <= MAX_TP, f"from 1 to {MAX_TP}")
    min_tp: int | None = None
    spares: int = at_least(0, 0)
    memory_gib: float | None = positive(None)
    speeds: list[float] = field(default_factory=list)
    stages: int = positive(1)
    stage_layers: list[int] = field(default_factory=list)
    state_copies: int | None = positive(None)
    sequence_parallel: bool = False

    @property
    def workers(self) -> int:
        return self.replicas * self.stages * self.tp + self.spares

    @property
    def lowest_degree(self) -> int:
        return (self.tp + 1) // 2 if self.min_tp is None else self.min_tp

    def validate(self) -> None:
        within = 1 <= self.lowest_degree <= self.tp
        require(within, "layout.min_tp", self.min_tp, f"from 1 to layout.tp={self.tp}")
        each = len(self.speeds) in (0, self.workers) and all(0 < s < math.inf for s in self.speeds)
        require(each, "layout.speeds", self.speeds, f"{self.workers} numbers above 0, one a worker")
        layers = self.stage_layers
        each = len(layers) in (0, self.stages) and all(count > 0 for count in layers)
        wanted = f"one number above 0 for each stage, and layout.stages is {self.stages}"
        require(each, "layout.stage_layers", layers, wanted)


@dataclass
class ClusterConfig:
    store: str | None = None
    node: int | None = at_least(0, None)
    workers: int | None = positive(None)

    def validate(self) -> None:
        if self.store is not None:
            split_address("cluster.store", self.store)
        if self.node is not None and self.store is None:
            raise UsageError("cluster.node needs cluster.store, the host:port of `ntp store`.")
        if self.workers is not None:
            require(self.node is not None, "cluster.node", None, "given with cluster.workers")


@dataclass
class RunConfig:
    dir: str | None = None
    seed: int = checked(0, lambda seed: 0 <= seed < 2**63, "from 0 to 2**63 - 1")
    device: str = "auto"
    start: str = one_of("auto", "fork", "exec", default="auto")
    bind_cpus: bool = True
    share_gpus: bool = False

    def validate(self) -> None:
        require(self.dir != "", "run.dir", "''", "a folder, or null for a new one under runs/")


@dataclass
class BatchConfig:
    policy: str = one_of("keep", "shrink", default="keep")


@dataclass
class LoaderConfig:
    prefetch: int = at_least(0, 2)
    streams: int = positive(1)
    shuffle_window: int = positive(1000)


@dataclass
class SyncConfig:
    bucket_bytes: int = positive(25 << 20)
    bf16: bool = False


@dataclass
class ReshardConfig:
    mode: str = one_of("overlapped", "blocking", default="overlapped")
    chunk_bytes: int = positive(32 << 20)
    transport: str = one_of("collective", "ucx", default="collective")


@dataclass
class RecoveryConfig:
    rejoin_after_s: float | None = checked(5.0, lambda s: s >= 0, "0 or more, or null")
    hang_timeout_s: float = positive(120.0)
    slow_timeout_s: float | None = positive(None)
    host_timeout_s: float | None = positive(None)
    heartbeat_s: float | None = positive(None)
    start_timeout_s: float = positive(1800.0)
    probe_timeout_s: float = positive(60.0)
    max_attempts: int = positive(4)
    stable_after_s: float = checked(600.0, lambda s: s >= 0, "0 or more")
    quarantine_after: int = positive(5)

    @property
    def patience_s(self) -> float:
        return 30 * self.hang_timeout_s if self.slow_timeout_s is None else self.slow_timeout_s

    @property
    def host_s(self) -> float:
        usual = min(10.0, self.hang_timeout_s)
        return usual if self.host_timeout_s is None else self.host_timeout_s

    @property
    def host_beat_s(self) -> float:
        return min(1.0, self.host_s / 10)

    @property
    def store_s(self) -> float:
        """How long a supervisor waits for the store to answer."""
        return max(10.0, 3 * self.host_s)

    @property
    def beat_s(self) -> float:
        return min(5.0, self.hang_timeout_s / 10) if self.heartbeat_s is None else self.heartbeat_s

    @property
    def backstop_s(self) -> float:
        """A worker's own deadline, after which the controller should long have acted."""
        return self.patience_s + 2 * (self.hang_timeout_s + self.probe_timeout_s)

    def validate(self) -> None:
        hang = f"recovery.hang_timeout_s={self.hang_timeout_s:g}"
        patient = self.patience_s >= self.hang_timeout_s
        require(patient, "recovery.slow_timeout_s", self.slow_timeout_s, f"at least {hang}")
        prompt = self.host_s <= self.hang_timeout_s
        require(prompt, "recovery.host_timeout_s", self.host_timeout_s, f"at most {hang}")
        often = self.beat_s <= self.hang_timeout_s / 3
        require(often, "recovery.heartbeat_s", self.heartbeat_s, f"at most a third of {hang}")


@dataclass
class SnapshotConfig:
    every: int | None = at_least(0, None)


@dataclass
class CheckpointConfig:
    every: int = at_least(0, 500)
    keep: int = positive(2)


@dataclass
class ResumeConfig:
    settings: str = one_of("checkpoint", "script", default="checkpoint")


@dataclass
class AuditConfig:
    every: int = at_least(0, 10)


@dataclass
class PreemptionConfig:
    grace_s: float = positive(25.0)


@dataclass
class ProfileConfig:
    steps: list[int] = field(default_factory=list)
    workers: list[int] = field(default_factory=lambda: [0])


@dataclass
class Fault:
    kind: str = one_of(*FAULT_KINDS)
    worker: int | None = None
    step: int | None = at_least(0, None)
    time_s: float | None = at_least(0, None)
    rate: float | None = at_least(0, None)
    phase: str = one_of(*STEP_PHASES, *OCCASIONAL_PHASES, default="forward")
    times: int = positive(1)
    probe: str = one_of("pass", "fail", default="pass")
    delay_s: float = positive(1.0)
    peer: int | None = None
    speed: float = checked(0.5, lambda speed: 0 < speed <= 1, "above 0, and at most 1")

    def validate(self, key: str, workers: int) -> None:
        check_fields(self, key)
        if sum(trigger is not None for trigger in (self.step, self.time_s, self.rate)) != 1:
            raise UsageError(f"{key} needs one of step, time_s and rate, to say when it fires.")
        require((self.rate or 0) <= 1, f"{key}.rate", self.rate, "a chance a step, from 0 to 1")
        exists = self.rate is not None if self.worker is None else 0 <= self.worker < workers
        require(exists, f"{key}.worker", self.worker, f"a worker of this job, 0 to {workers - 1}")
        if self.phase == "save":  # which is in a thread of ntp's
            require_choice(f"{key}.kind", self.kind, ("kill", "freeze", "slow"))
        if self.kind == "nonfinite":
            require_choice(f"{key}.phase", self.phase, ("forward",))
        if self.peer is not None:
            require_choice(f"{key}.kind", self.kind, ("bad_link",))
            other = 0 <= self.peer < workers and self.peer != self.worker
            require(other, f"{key}.peer", self.peer, f"another worker, 0 to {workers - 1}")


@dataclass
class FaultsConfig:
    inject: list[Fault] = field(default_factory=list)


@dataclass
class Config:
    """All of the runtime's settings, grouped as in the overrides: `config.layout.tp = 8`."""

    layout: LayoutConfig = field(default_factory=LayoutConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    run: RunConfig = field(default_factory=RunConfig)
    batch: BatchConfig = field(default_factory=BatchConfig)
    loader: LoaderConfig = field(default_factory=LoaderConfig)
    sync: SyncConfig = field(default_factory=SyncConfig)
    reshard: ReshardConfig = field(default_factory=ReshardConfig)
    recovery: RecoveryConfig = field(default_factory=RecoveryConfig)
    snapshot: SnapshotConfig = field(default_factory=SnapshotConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    audit: AuditConfig = field(default_factory=AuditConfig)
    preemption: PreemptionConfig = field(default_factory=PreemptionConfig)
    health: HealthConfig = field(default_factory=HealthConfig)
    stragglers: StragglersConfig = field(default_factory=StragglersConfig)
    power: PowerConfig = field(default_factory=PowerConfig)
    pace: PaceConfig = field(default_factory=PaceConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    prometheus: PrometheusConfig = field(default_factory=PrometheusConfig)
    profile: ProfileConfig = field(default_factory=ProfileConfig)
    faults: FaultsConfig = field(default_factory=FaultsConfig)
    resume: ResumeConfig = field(default_factory=ResumeConfig)

    @property
    def snapshot_every(self) -> int:
        usual = 1 if self.layout.replicas == 1 else 10
        return usual if self.snapshot.every is None else self.snapshot.every

    def uses_nvml(self, device: str) -> bool:
        usual = device == "cuda" or self.power.is_real
        return usual if self.health.monitor is None else self.health.monitor

    def validate(self) -> None:
        for name, group in vars(self).items():
            if is_dataclass(group):
                check_fields(group, name)
            if hasattr(group, "validate"):
                group.validate()
        possible = self.health.monitor is not False or not self.power.is_real
        require(possible, "health.monitor", False, f"on for power.driver={self.power.driver}")
        profiled, last = self.profile.workers, self.layout.workers - 1
        exist = all(0 <= worker <= last for worker in profiled)
        require(exist, "profile.workers", profiled, f"from 0 to {last}")
        apart = not (self.run.share_gpus and self.power.is_real)
        require(apart, "run.share_gpus", True, f"off for power.driver={self.power.driver}")
        for index, fault in enumerate(self.faults.inject):
            fault.validate(key := f"faults.inject[{index}]", self.layout.workers)
            possible = fault.phase != "handover" or self.layout.stages > 1
            require(possible, f"{key}.phase", fault.phase, "another, unless layout.stages is set")


def check_batch(global_batch: int, micro_batch: int, replicas: int, prefix: str = "") -> None:
    require_positive(f"{prefix}micro_batch", micro_batch)
    if global_batch < replicas:
        raise UsageError(
            f"{prefix}global_batch={global_batch} cannot be dealt to layout.replicas={replicas}: "
            f"each needs a sample. Use a global batch of {replicas} or more, or fewer replicas."
        )
