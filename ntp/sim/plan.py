"""What the planner would do about some lost workers, and what that would cost."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ntp.config.gpus import GpuType
from ntp.config.settings import Config
from ntp.control.tuning.boosts import Boosts
from ntp.errors import NoLayoutError, StateLostError, UsageError
from ntp.hardware.power import SimulatedPower
from ntp.layout.layout import Layout, Move, Replica, StageGroup
from ntp.layout.links import NETWORK, NVLINK
from ntp.layout.planner import PARKED, Planner
from ntp.layout.schedule import bubble
from ntp.layout.units import Holding
from ntp.sim.models import MOVED, WEIGHT
from ntp.sim.search import advice
from ntp.sim.sizing import Workload, fullest_groups, need_bytes, planner_for, survivors

_UNBOUNDED = 1e6


def plan(work: Workload, config: Config, lost: Collection[int]) -> dict[str, Any]:
    """docs/planning.md describes the result."""
    planner, model, gpu = planner_for(work, config), work.model, work.gpu
    geometry, grid = planner.geometry, planner.geometry.grid
    if max(lost, default=0) >= len(grid.seats):
        raise UsageError(f"There is no worker {max(lost)}: the job has 0 to {len(grid.seats) - 1}.")
    held, roomy = survivors(planner, lost), replace(planner, memory=None)
    need, healthy_need = need_bytes(planner, lost), need_bytes(planner)
    fits = need <= gpu.memory_bytes
    try:
        layout = unbounded = _layout(roomy, held)
    except NoLayoutError as error:
        raise UsageError(f"The job would stop. {error}") from None
    if not fits:
        try:
            layout = _layout(planner, held)
        except NoLayoutError:
            layout = planner.parked()
    try:
        moves, restored = planner.moves(layout, held) if layout.groups else (), False
    except StateLostError:
        moves, restored = (), True
    weights, state = (model.item_bytes(grid, work.dtype, what) for what in (WEIGHT, MOVED))
    received: dict[int, int] = defaultdict(int)
    for move in moves:
        received[move.target] += move.size(geometry, state, weights)
    asked, boosted = _boosts(planner, config, layout)
    any_power = replace(config.power, max_ratio=_UNBOUNDED, budget_ratio=_UNBOUNDED)
    needed, level = _boosts(planner, replace(config, power=any_power), layout)
    # Packing may park other replicas when memory counts, so the causes are told apart by number.
    parked = [index for index, degree in enumerate(layout.degrees) if not degree]
    too_few = sorted(parked, key=unbounded.degrees.__getitem__)[: unbounded.degrees.count(0)]
    causes = dict.fromkeys(parked, "too little memory") | dict.fromkeys(too_few, "too few workers")

    def damaged(index: int) -> dict[str, Any]:
        replica = layout.replicas[index]
        groups = [group for group in replica.groups if len(group.workers) < grid.tp]
        return {
            "replica": index,
            "degree": replica.degree,
            "parked": causes.get(index),
            "samples": replica.samples,
            "cost": planner.cost(replica),
            "peak_bytes": max((planner.peak_bytes(x, held) for x in replica.groups), default=0),
            "power_to_hide": max((needed.get(x.workers, 1.0) for x in groups), default=None),
            "power_requested": max((asked.get(x.workers, 1.0) for x in groups), default=None),
            "workers": [
                _holder(planner, x, w, holding, received.get(w, 0))
                for x in groups
                for w, holding in zip(x.workers, x.holdings(geometry), strict=True)
            ],
        }

    usual = planner.global_batch / planner.healthy_pace.time(work.local_batch)
    whole = [replica if replica.degree == grid.tp else PARKED for replica in layout.replicas]

    def throughput(paced: Planner, replicas: Sequence[Replica] = layout.replicas) -> float:
        runs = any(replica.groups for replica in replicas)
        return paced.throughput(paced.dealt(replicas)) / usual if runs else 0.0

    return {
        "params": model.params,
        "gpu": gpu.name,
        "power_w": gpu.power_w,
        "limit_bytes": int(gpu.memory_bytes),
        "fits": fits,
        "need_bytes": need,
        "healthy_bytes": healthy_need,
        "advice": None if fits else advice(work, config, lost),
        "tp": grid.tp,
        "stage_layers": model.cut(grid.stages)[0],
        "bubble": bubble(grid.stages, -(-work.local_batch // work.micro_batch)),
        "lost": sorted(set(lost)),
        "degrees": layout.degrees,
        "stage_degrees": layout.stage_degrees,
        "samples": [replica.samples for replica in layout.replicas],
        "columns": [
            _holder(planner, group, column, holding, 0)
            for group in fullest_groups(planner, grid.replicas)
            for column, holding in enumerate(group.holdings(geometry))
        ],
        "damaged": [damaged(i) for i, degree in enumerate(layout.degrees) if degree < grid.tp],
        "restored": restored,
        "moved_bytes": sum(received.values()),
        "transfer_s": transfer_s(planner, gpu, moves, state, weights),
        "weights_s": transfer_s(planner, gpu, moves, weights, weights),
        "throughput": {
            "drop": throughput(planner, whole),
            "ntp": throughput(planner),
            "boost": throughput(boosted),
            "full_boost": throughput(level),
        },
    }


def transfer_s(
    planner: Planner,
    gpu: GpuType,
    moves: Sequence[Move],
    item_bytes: Sequence[int],
    weight_bytes: Sequence[int] = (),
) -> float:
    """The time of the busiest port. Each GPU sends and receives at once, on both of its links."""
    inside = replace(NVLINK, bytes_per_s=gpu.nvlink_bytes_per_s)
    outside = replace(NETWORK, bytes_per_s=gpu.network_bytes_per_s)
    busy_s: dict[tuple[str, int, str], float] = defaultdict(float)
    for move in moves:
        link = inside if planner.links.between(move.source, move.target) is NVLINK else outside
        seconds = link.seconds(move.size(planner.geometry, item_bytes, weight_bytes))
        busy_s["out", move.source, link.name] += seconds
        busy_s["in", move.target, link.name] += seconds
    return max(busy_s.values(), default=0.0)


def _layout(planner: Planner, held: Mapping[int, Holding]) -> Layout:
    return planner.layout({worker: planner.geometry.grid.seats[worker] for worker in held}, held)


def _holder(
    planner: Planner, group: StageGroup, worker: int, holding: Holding, received_bytes: int
) -> dict[str, Any]:
    geometry, memory, share = planner.geometry, planner.memory, holding.weights
    assert memory is not None
    stage, degree = group.stage, len(group.workers)
    activations = memory.activations[stage].of(geometry, share, degree) if memory.activations else 0
    own = [(geometry.spaces[i], share[i]) for i in sorted(geometry.stages[stage].spaces)]
    return {
        "worker": worker,
        "stage": stage,
        "params": geometry.measure(share, [space.item_params for space in geometry.spaces]),
        "memory_bytes": memory.of(geometry, holding) + activations,
        "activation_bytes": activations,
        "received_bytes": received_bytes,
        "holds": {space.name: space.items(units) for space, units in own},
    }


def _boosts(
    planner: Planner, config: Config, layout: Layout
) -> tuple[dict[tuple[int, ...], float], Planner]:
    """The power that the controller would ask for, and the planner with the costs that follow."""
    power = SimulatedPower(config)
    boosts = Boosts(config).follow(planner, layout, planner.links.nvlinks)
    costs = {x.workers: planner.estimate(x) for x in layout.groups}
    speeds = {boost.workers: power.speed(power.limit_w(boost.ratio)) for boost in boosts}
    paces = {x: max(1.0, round(costs[x] / speed, 9)) for x, speed in speeds.items()}
    return {boost.workers: boost.ratio for boost in boosts}, replace(planner, paces=paces)
