"""A job that is not run, the planner that it would have, and the memory that it would need."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from operator import sub

from ntp.config.gpus import GpuType
from ntp.config.settings import Config
from ntp.errors import UsageError
from ntp.layout.grid import Grid
from ntp.layout.keepers import deal_state
from ntp.layout.layout import Layout, Replica, StageGroup
from ntp.layout.links import Links
from ntp.layout.planner import Planner
from ntp.layout.schedule import held_passes
from ntp.layout.units import Geometry, Holding
from ntp.sim.activations import CountedActivations
from ntp.sim.models import DTYPES, KEPT, MOVED, WEIGHT, Model


@dataclass(frozen=True)
class Workload:
    """What is trained, and on which GPUs. With no `seq_len`, activations are left out."""

    model: Model
    gpu: GpuType
    dtype: str = "bfloat16"
    local_batch: int = 8
    seq_len: int | None = None
    micro_batch: int = 1
    checkpointing: bool = False
    state_copies: int | None = None
    sequence_parallel: bool = False
    selective_recomputation: bool = False

    @property
    def counted(self) -> str:
        if self.seq_len is None:
            return "weights, gradients and optimizer state"
        return "weights, gradients, optimizer state and activations"


def check_shape(work: Workload, tp: int, stages: int) -> None:
    gpu, layers = work.gpu, work.model.layers
    if tp > gpu.domain:
        raise UsageError(
            f"A TP group of {tp} does not fit a domain of {gpu.domain} {gpu.name} GPUs. "
            f"Give --tp {gpu.domain} or less, with --stages if the model needs more GPUs."
        )
    if stages > layers:
        raise UsageError(
            f"--stages {stages} is more than the model has layers, and each stage needs one. "
            f"Give --stages {layers} or less."
        )


def planner_for(work: Workload, config: Config) -> Planner:
    """For stage groups that are packed into the GPU's domains in order."""
    shape, gpu, model = config.layout, work.gpu, work.model
    check_shape(work, shape.tp, shape.stages)
    geometry = model.geometry(Grid(shape.replicas, shape.tp, shape.stages))
    memory = model.memory(geometry, work.dtype, gpu.memory_bytes, config.reshard.chunk_bytes)
    batch = work.local_batch * shape.replicas
    memory = replace(memory, activations=tuple(_activations(work, geometry, config)))
    used = gpu.domain // shape.tp * shape.tp
    domains = {worker: worker // used for worker in range(len(geometry.grid.seats))}
    links = Links(domains, {worker: f"domain {index}" for worker, index in domains.items()})
    rules = shape.lowest_degree, config.batch.policy, memory
    planner = Planner(geometry, batch, *rules, links=links, micro_batch=work.micro_batch)
    return replace(planner, state_copies=work.state_copies)


def survivors(planner: Planner, lost: Collection[int]) -> dict[int, Holding]:
    """What the other workers of a healthy job hold."""
    geometry, gone = planner.geometry, set(lost)
    seats = dict(enumerate(geometry.grid.seats))
    if planner.state_copies is None:
        held = geometry.built_by_each(seats)
    else:
        held = replace(planner, memory=None).layout(seats, {}).holdings(geometry)
    return {worker: held[worker] for worker in seats if worker not in gone}


def fullest_groups(planner: Planner, replicas: int) -> list[StageGroup]:
    """For each stage, the healthy group that keeps the most state among so many replicas."""
    geometry, copies, found = planner.geometry, planner.state_copies, []
    for index, stage in enumerate(geometry.stages):
        group = StageGroup(
            tuple(range(index * geometry.tp, (index + 1) * geometry.tp)), stage=index
        )
        if copies is not None and copies < replicas:
            groups = [group] * min(replicas, copies * len(stage.blocks) + 1)
            dealt = deal_state(geometry, groups, copies, {}, {})
            group = max(dealt, key=lambda x: sum(map(stage.blocks.__getitem__, x.keeps or ())))
        found.append(group)
    return found


def need_bytes(planner: Planner, lost: Collection[int] = (), replicas: int | None = None) -> int:
    """The fullest worker's peak: healthy, and with those workers out and no group parked.

    `replicas` share the optimizer state, if those are not the planner's.
    """
    geometry, grid = planner.geometry, planner.geometry.grid
    damage: dict[tuple[int, int], set[int]] = defaultdict(set)
    for replica, stage, column in (grid.seats[worker] for worker in lost):
        damage[stage, replica].add(column)
    # The kinds of damage of each stage are laid out in turn, in a job of one replica.
    kinds: list[set[frozenset[int]]] = [set() for _ in range(grid.stages)]
    gone_groups = [0] * grid.stages
    for (stage, _), columns in damage.items():
        if len(columns) < grid.tp:
            kinds[stage].add(frozenset(columns))
        else:
            gone_groups[stage] += 1
    fullest = fullest_groups(planner, (replicas or grid.replicas) - max(gone_groups))
    before = Layout((Replica(tuple(fullest)),)).holdings(geometry)
    alone, peak = replace(planner, min_tp=1, memory=None, state_copies=None), 0
    first = list(enumerate(grid.seats[: grid.stages * grid.tp]))
    for gone in ([()] * grid.stages, *zip_longest(*kinds, fillvalue=())):
        seats = {worker: seat for worker, seat in first if seat.column not in gone[seat.stage]}
        held = {worker: before[worker] for worker in seats}
        for group, like in zip(alone.layout(seats, held).groups, fullest, strict=True):
            peak = max(peak, planner.peak_bytes(replace(group, keeps=like.keeps), held))
    return peak


def _activations(
    work: Workload, geometry: Geometry, config: Config
) -> Iterator[CountedActivations]:
    if work.seq_len is None:
        return
    grid = geometry.grid
    # The most that one replica can be dealt.
    samples = work.local_batch * (grid.replicas if config.batch.policy == "keep" else 1)
    kept, moved = (work.model.item_bytes(grid, work.dtype, what) for what in (KEPT, MOVED))
    gradient_bytes = list(map(sub, kept, moved))
    for stage in range(grid.stages):
        yield CountedActivations(
            whole_bytes=_sync_bytes(geometry, stage, gradient_bytes, config.sync.bucket_bytes),
            model=work.model,
            geometry=geometry,
            stage=stage,
            size=DTYPES[work.dtype][WEIGHT],
            tokens=work.seq_len * min(work.micro_batch, samples),
            passes=held_passes(stage, grid.stages, -(-samples // work.micro_batch)),
            checkpointing=work.checkpointing,
            sequence_parallel=work.sequence_parallel,
            selective=work.selective_recomputation and not work.checkpointing,
        )


def _sync_bytes(geometry: Geometry, stage: int, item_bytes: list[int], bucket_bytes: int) -> int:
    """The owner of a unit with several holders takes a bucket from each other one, and answers."""
    tp, replicated, kv = geometry.tp, 0, 0
    for index in geometry.stages[stage].spaces:
        space = geometry.spaces[index]
        if geometry.is_replicated(index):
            replicated += item_bytes[index]
        elif space.follows is not None and space.size % tp:
            kv = -(-tp // space.size) * item_bytes[index]
    return 2 * max((tp - 1) * min(replicated, bucket_bytes), kv)
