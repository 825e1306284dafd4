"""What the planner would do about some lost workers, and what that would cost."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from ntp.config.gpus import GpuType
from ntp.config.settings import Config
from ntp.control.tuning.boosts import Boosts
from ntp.errors import NoLayoutError, StateLostError, UsageError
from ntp.hardware.power import SimulatedPower
from ntp.layout.grid import Grid
from ntp.layout.layout import Layout, Move, Replica, StageGroup
from ntp.layout.links import NETWORK, NVLINK, Links
from ntp.layout.planner import PARKED, Planner
from ntp.layout.units import Geometry, Share
from ntp.sim.models import DTYPES, Model

_UNBOUNDED = 1e6


def planner_for(
    model: Model, gpu: GpuType, config: Config, global_batch: int, dtype: str
) -> Planner:
    """For replicas that are packed into the GPU's domains. Refuses a model that does not fit."""
    shape = config.layout
    if shape.tp > gpu.domain:
        raise UsageError(
            f"A replica of {shape.tp} does not fit a domain of {gpu.domain} {gpu.name} GPUs. "
            "Lower --tp, or choose another --gpu."
        )
    geometry = Geometry(model.spaces(shape.tp), Grid(shape.replicas, shape.tp))
    memory = model.memory(geometry, dtype, gpu.memory_bytes)
    fullest = max(geometry.measure(home, memory.item_bytes) for home in geometry.home)
    if fullest > memory.limit_bytes:
        raise UsageError(
            f"The model does not fit: at degree {shape.tp} a GPU would need {fullest / 1e9:.0f} GB "
            f"for weights, gradients and optimizer state, and {gpu.name} has "
            f"{memory.limit_bytes / 1e9:.0f} GB. Raise --tp, or choose a larger --gpu."
        )
    used = gpu.domain // shape.tp * shape.tp
    domains = {worker: worker // used for worker in range(shape.replicas * shape.tp)}
    links = Links(domains, {worker: f"domain {index}" for worker, index in domains.items()})
    policy = config.batch.policy
    return Planner(geometry, global_batch, shape.lowest_degree, policy, memory, links=links)


def plan(
    model: Model, gpu: GpuType, config: Config, global_batch: int, dtype: str, lost: Collection[int]
) -> dict[str, Any]:
    """docs/planning.md describes the result."""
    planner = planner_for(model, gpu, config, global_batch, dtype)
    geometry, workers = planner.geometry, range(config.layout.replicas * config.layout.tp)
    if max(lost, default=0) >= len(workers):
        raise UsageError(f"There is no worker {max(lost)}: the job has 0 to {len(workers) - 1}.")
    seats = dict(enumerate(geometry.grid.seats))
    healthy = planner.layout(seats, {worker: geometry.built_by(worker) for worker in workers})
    gone = set(lost)
    held = {w: holding for w, holding in healthy.holdings(geometry).items() if w not in gone}
    try:
        layout = planner.layout({worker: seats[worker] for worker in held}, held)
    except NoLayoutError as error:
        raise UsageError(f"The job would stop. {str(error).split(' Raise ')[0]}") from None
    try:
        moves, restored = planner.moves(layout, held), False
    except StateLostError:
        moves, restored = (), True
    weight, state, _ = DTYPES[dtype]
    received: dict[int, int] = defaultdict(int)
    for move in moves:
        received[move.target] += _params(geometry, move) * state
    asked, boosted = _boosts(planner, config, layout)
    any_power = replace(config.power, max_ratio=_UNBOUNDED, budget_ratio=_UNBOUNDED)
    needed, _ = _boosts(planner, replace(config, power=any_power), layout)

    def holder(worker: int, share: Share, received_bytes: int) -> dict[str, Any]:
        assert planner.memory is not None
        spaces = zip(geometry.spaces, share, strict=True)
        return {
            "worker": worker,
            "params": geometry.measure(share, [space.item_params for space in geometry.spaces]),
            "memory_bytes": geometry.measure(share, planner.memory.item_bytes),
            "received_bytes": received_bytes,
            "holds": {space.name: space.items(units) for space, units in spaces},
        }

    def damaged(index: int) -> dict[str, Any]:
        replica = layout.replicas[index]
        (group,) = replica.groups or (StageGroup(()),)
        left = [w for w in healthy.replicas[index].groups[0].workers if w not in gone]
        why = "too few workers" if len(left) < planner.min_tp else "too little memory"
        return {
            "replica": index,
            "degree": replica.degree,
            "parked": None if group.workers else why,
            "samples": replica.samples,
            "cost": planner.cost(replica),
            "peak_bytes": planner.peak_bytes(group, held) if group.workers else 0,
            "power_to_hide": needed.get(group.workers, 1.0) if group.workers else None,
            "power_requested": asked.get(group.workers, 1.0) if group.workers else None,
            "workers": [
                holder(w, group.share(geometry, w), received.get(w, 0)) for w in group.workers
            ],
        }

    usual = planner.throughput(healthy)
    whole = [replica if replica.degree == geometry.tp else PARKED for replica in layout.replicas]
    level = replace(planner, paces=dict.fromkeys(needed, 1.0))

    def throughput(paced: Planner, replicas: Sequence[Replica] = layout.replicas) -> float:
        runs = any(replica.groups for replica in replicas)
        return paced.throughput(paced.dealt(replicas)) / usual if runs else 0.0

    return {
        "params": model.params,
        "gpu": gpu.name,
        "power_w": gpu.power_w,
        "limit_bytes": int(gpu.memory_bytes),
        "lost": sorted(gone),
        "degrees": layout.degrees,
        "samples": [replica.samples for replica in layout.replicas],
        "columns": [holder(c, home, 0) for c, home in enumerate(geometry.home)],
        "damaged": [damaged(i) for i, degree in enumerate(layout.degrees) if degree < geometry.tp],
        "restored": restored,
        "moved_bytes": sum(received.values()),
        "transfer_s": transfer_s(planner, gpu, moves, state),
        "weights_s": transfer_s(planner, gpu, moves, weight),
        "throughput": {
            "drop": throughput(planner, whole),
            "ntp": throughput(planner),
            "boost": throughput(boosted),
            "full_boost": throughput(level),
        },
    }


def transfer_s(planner: Planner, gpu: GpuType, moves: Sequence[Move], param_bytes: int) -> float:
    """The time of the busiest port. Each GPU sends and receives at once, on both of its links."""
    inside = replace(NVLINK, bytes_per_s=gpu.nvlink_bytes_per_s)
    outside = replace(NETWORK, bytes_per_s=gpu.network_bytes_per_s)
    busy_s: dict[tuple[str, int, str], float] = defaultdict(float)
    for move in moves:
        link = inside if planner.links.between(move.source, move.target) is NVLINK else outside
        seconds = link.seconds(_params(planner.geometry, move) * param_bytes)
        busy_s["out", move.source, link.name] += seconds
        busy_s["in", move.target, link.name] += seconds
    return max(busy_s.values(), default=0.0)


def _params(geometry: Geometry, move: Move) -> int:
    return geometry.item_count(move.space, move.units) * geometry.spaces[move.space].item_params


def _boosts(
    planner: Planner, config: Config, layout: Layout
) -> tuple[dict[tuple[int, ...], float], Planner]:
    """The power that the controller would ask for, and the planner with the costs that follow."""
    power = SimulatedPower(config)
    boosts = Boosts(config).follow(planner, layout, planner.links.nvlinks)
    paces = {b.workers: max(1.0, b.speed / power.speed(power.limit_w(b.ratio))) for b in boosts}
    return {boost.workers: boost.ratio for boost in boosts}, replace(planner, paces=paces)
