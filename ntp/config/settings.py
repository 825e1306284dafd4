"""The runtime's settings. docs/settings.md explains each."""

import math
from dataclasses import dataclass, field

from ntp.config.hardware import HealthConfig, PaceConfig, PowerConfig, StragglersConfig
from ntp.config.rules import require, require_choice, require_positive
from ntp.config.sinks import PrometheusConfig, WandbConfig
from ntp.errors import UsageError

MAX_TP = 72
FAULT_KINDS = (
    *("kill", "device_error", "freeze", "hang", "slow", "nonfinite"),
    *("lost_node", "bitflip", "bad_link", "throttle"),
)
STEP_PHASES = ("forward", "backward", "sync", "commit", "vote", "optimizer")
# These do not occur in every step, so they fire at the first chance from their step on.
OCCASIONAL_PHASES = ("groups", "transfer", "gather", "evaluate", "save")


def split_address(key: str, text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    valid = host and port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 65536
    require(bool(valid), key, text, "host:port, as `ntp store` prints it")
    return host.strip("[]"), int(port)


@dataclass
class LayoutConfig:
    replicas: int = 2
    tp: int = 2
    min_tp: int | None = None
    spares: int = 0
    memory_gib: float | None = None
    speeds: list[float] = field(default_factory=list)

    @property
    def workers(self) -> int:
        return self.replicas * self.tp + self.spares

    @property
    def lowest_degree(self) -> int:
        return (self.tp + 1) // 2 if self.min_tp is None else self.min_tp

    def validate(self) -> None:
        require_positive("layout.replicas", self.replicas)
        require(1 <= self.tp <= MAX_TP, "layout.tp", self.tp, f"from 1 to {MAX_TP}")
        within = 1 <= self.lowest_degree <= self.tp
        require(within, "layout.min_tp", self.min_tp, f"from 1 to layout.tp={self.tp}")
        require(self.spares >= 0, "layout.spares", self.spares, "0 or more")
        if self.memory_gib is not None:
            require_positive("layout.memory_gib", self.memory_gib)
        each = len(self.speeds) in (0, self.workers) and all(0 < s < math.inf for s in self.speeds)
        require(each, "layout.speeds", self.speeds, f"{self.workers} numbers above 0, one a worker")


@dataclass
class ClusterConfig:
    store: str | None = None
    node: int | None = None
    workers: int | None = None

    def validate(self) -> None:
        if self.store is not None:
            split_address("cluster.store", self.store)
        require((self.node or 0) >= 0, "cluster.node", self.node, "0 or more")
        if self.node is not None and self.store is None:
            raise UsageError("cluster.node needs cluster.store, the host:port of `ntp store`.")
        if self.workers is not None:
            require_positive("cluster.workers", self.workers)
            require(self.node is not None, "cluster.node", None, "given with cluster.workers")


@dataclass
class RunConfig:
    dir: str | None = None
    seed: int = 0
    device: str = "auto"
    start: str = "auto"
    bind_cpus: bool = True
    share_gpus: bool = False

    def validate(self) -> None:
        require(self.dir != "", "run.dir", "''", "a folder, or null for a new one under runs/")
        require(0 <= self.seed < 2**63, "run.seed", self.seed, "from 0 to 2**63 - 1")
        require_choice("run.start", self.start, ("auto", "fork", "exec"))


@dataclass
class BatchConfig:
    policy: str = "keep"

    def validate(self) -> None:
        require_choice("batch.policy", self.policy, ("keep", "shrink"))


@dataclass
class LoaderConfig:
    prefetch: int = 2

    def validate(self) -> None:
        require(self.prefetch >= 0, "loader.prefetch", self.prefetch, "0 or more")


@dataclass
class SyncConfig:
    bucket_bytes: int = 25 << 20

    def validate(self) -> None:
        require_positive("sync.bucket_bytes", self.bucket_bytes)


@dataclass
class ReshardConfig:
    mode: str = "overlapped"
    chunk_bytes: int = 32 << 20

    def validate(self) -> None:
        require_choice("reshard.mode", self.mode, ("overlapped", "blocking"))
        require_positive("reshard.chunk_bytes", self.chunk_bytes)


@dataclass
class RecoveryConfig:
    rejoin_after_s: float | None = 5.0
    hang_timeout_s: float = 120.0
    slow_timeout_s: float | None = None
    host_timeout_s: float | None = None
    heartbeat_s: float | None = None
    start_timeout_s: float = 1800.0
    probe_timeout_s: float = 60.0
    max_attempts: int = 4
    stable_after_s: float = 600.0
    quarantine_after: int = 5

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
        wait, hang = self.rejoin_after_s, f"recovery.hang_timeout_s={self.hang_timeout_s:g}"
        require(wait is None or wait >= 0, "recovery.rejoin_after_s", wait, "0 or more, or null")
        require(
            self.stable_after_s >= 0, "recovery.stable_after_s", self.stable_after_s, "0 or more"
        )
        for name, value in vars(self).items():
            if name not in ("rejoin_after_s", "stable_after_s") and value is not None:
                require_positive(f"recovery.{name}", value)
        patient = self.patience_s >= self.hang_timeout_s
        require(patient, "recovery.slow_timeout_s", self.slow_timeout_s, f"at least {hang}")
        prompt = self.host_s <= self.hang_timeout_s
        require(prompt, "recovery.host_timeout_s", self.host_timeout_s, f"at most {hang}")
        often = self.beat_s <= self.hang_timeout_s / 3
        require(often, "recovery.heartbeat_s", self.heartbeat_s, f"at most a third of {hang}")


@dataclass
class SnapshotConfig:
    every: int | None = None

    def validate(self) -> None:
        require((self.every or 0) >= 0, "snapshot.every", self.every, "0 or more")


@dataclass
class CheckpointConfig:
    every: int = 500
    keep: int = 2

    def validate(self) -> None:
        require(self.every >= 0, "checkpoint.every", self.every, "0 or more")
        require_positive("checkpoint.keep", self.keep)


@dataclass
class AuditConfig:
    every: int = 10

    def validate(self) -> None:
        require(self.every >= 0, "audit.every", self.every, "0 or more")


@dataclass
class PreemptionConfig:
    grace_s: float = 25.0

    def validate(self) -> None:
        require_positive("preemption.grace_s", self.grace_s)


@dataclass
class ProfileConfig:
    steps: list[int] = field(default_factory=list)
    workers: list[int] = field(default_factory=lambda: [0])


@dataclass
class Fault:
    kind: str
    worker: int | None = None
    step: int | None = None
    time_s: float | None = None
    rate: float | None = None
    phase: str = "forward"
    times: int = 1
    probe: str = "pass"
    delay_s: float = 1.0
    peer: int | None = None
    speed: float = 0.5

    def validate(self, key: str, workers: int) -> None:
        require_choice(f"{key}.kind", self.kind, FAULT_KINDS)
        triggers = {name: getattr(self, name) for name in ("step", "time_s", "rate")}
        given = {name: value for name, value in triggers.items() if value is not None}
        if len(given) != 1:
            raise UsageError(f"{key} needs one of step, time_s and rate, to say when it fires.")
        for name, value in given.items():
            require(0 <= value < math.inf, f"{key}.{name}", value, "0 or more")
        require((self.rate or 0) <= 1, f"{key}.rate", self.rate, "a chance a step, from 0 to 1")
        exists = self.rate is not None if self.worker is None else 0 <= self.worker < workers
        require(exists, f"{key}.worker", self.worker, f"a worker of this job, 0 to {workers - 1}")
        require_choice(f"{key}.phase", self.phase, STEP_PHASES + OCCASIONAL_PHASES)
        if self.phase == "save":  # which is in a thread of ntp's
            require_choice(f"{key}.kind", self.kind, ("kill", "freeze", "slow"))
        if self.kind == "nonfinite":
            require_choice(f"{key}.phase", self.phase, ("forward",))
        if self.peer is not None:
            require_choice(f"{key}.kind", self.kind, ("bad_link",))
            other = 0 <= self.peer < workers and self.peer != self.worker
            require(other, f"{key}.peer", self.peer, f"another worker, 0 to {workers - 1}")
        require_positive(f"{key}.times", self.times)
        require_positive(f"{key}.delay_s", self.delay_s)
        require(0 < self.speed <= 1, f"{key}.speed", self.speed, "above 0, and at most 1")
        require_choice(f"{key}.probe", self.probe, ("pass", "fail"))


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

    @property
    def snapshot_every(self) -> int:
        usual = 1 if self.layout.replicas == 1 else 10
        return usual if self.snapshot.every is None else self.snapshot.every

    def uses_nvml(self, device: str) -> bool:
        usual = device == "cuda" or self.power.is_real
        return usual if self.health.monitor is None else self.health.monitor

    def validate(self) -> None:
        for group in vars(self).values():
            if hasattr(group, "validate"):
                group.validate()
        possible = self.health.monitor is not False or not self.power.is_real
        require(possible, "health.monitor", False, f"on for power.driver={self.power.driver}")
        exist = all(0 <= worker < self.layout.workers for worker in self.profile.workers)
        require(
            exist, "profile.workers", self.profile.workers, f"from 0 to {self.layout.workers - 1}"
        )
        apart = not (self.run.share_gpus and self.power.is_real)
        require(apart, "run.share_gpus", True, f"off for power.driver={self.power.driver}")
        for index, fault in enumerate(self.faults.inject):
            fault.validate(f"faults.inject[{index}]", self.layout.workers)


def check_batch(global_batch: int, micro_batch: int, replicas: int, prefix: str = "") -> None:
    require_positive(f"{prefix}micro_batch", micro_batch)
    if global_batch < replicas:
        raise UsageError(
            f"{prefix}global_batch={global_batch} cannot be dealt to layout.replicas={replicas}: "
            f"each needs a sample. Use a global batch of {replicas} or more, or fewer replicas."
        )
