"""Layouts that still fit when a GPU is lost: the fastest of N GPUs, and the nearest to a given one.

A layout is named only after the planner has laid it out short, so following the advice never
leads to more advice.
"""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from ntp.config.settings import BatchConfig, Config, LayoutConfig
from ntp.errors import UsageError
from ntp.layout.grid import Grid
from ntp.layout.samples import ReplicaTime
from ntp.sim.models import DTYPES, WEIGHT
from ntp.sim.sizing import Workload, need_bytes, planner_for

RESERVE = 0.05  # of a GPU's memory, for the CUDA context, NCCL and the allocator; assumed
MFU = 0.4  # assumed
MOST_STAGES = 64
_MOST_FOUND = 5
SELECTIVE_COST = 0.02  # of a pass's products; assumed
# The ways to save activations, as fields of a `Workload`, and the sets of them that are tried.
SAVINGS = ("sequence_parallel", "selective_recomputation", "checkpointing")
_TRIED = ((), SAVINGS[:1], SAVINGS[:2], SAVINGS[2:], SAVINGS[::2])


@dataclass(frozen=True)
class Candidate:
    grid: Grid
    savings: tuple[str, ...]
    state_copies: int | None = None


def search(
    work: Workload,
    gpus: int,
    policy: str = "keep",
    tp: int | None = None,
    stages: int | None = None,
    replicas: int | None = None,
) -> list[dict[str, Any]]:
    """The fastest layouts of just so many GPUs, with any of the three sizes fixed."""
    domain = work.gpu.domain
    degrees = [n for n in range(2, domain + 1) if domain % n == 0 or n.bit_count() == 1]
    depths = range(1, min(work.model.layers, MOST_STAGES) + 1)
    grids = [
        Grid(gpus // (degree * depth), degree, depth)
        for degree in ([tp] if tp else degrees)
        for depth in ([stages] if stages else depths)
        if degree > 1 and gpus % (degree * depth) == 0
        if replicas in (None, gpus // (degree * depth))
    ]
    if not grids:
        raise UsageError(
            f"No layout has just {gpus:,} GPUs: that must be replicas x stages x a degree of 2 or "
            f"more, such as {domain}. Change --gpus, or any --tp, --stages and --replicas."
        )
    candidates = [
        Candidate(grid, choice, copies)
        for grid in grids
        for choice in _savings(work)
        for copies in dict.fromkeys([work.state_copies, work.state_copies or 2])
        if _may_fit(replace(work, state_copies=copies), grid)
        if copies == work.state_copies or grid.replicas > 2
    ]
    speeds = {candidate: _speed(work, candidate) for candidate in candidates}
    found: dict[Grid, tuple[Candidate, int]] = {}
    for candidate in sorted(speeds, key=lambda candidate: -speeds[candidate]):
        wanted = len(found) < _MOST_FOUND and candidate.grid not in found
        if wanted and (need := need_short(work, candidate, policy)):
            found[candidate.grid] = candidate, need
    fastest = max((speeds[candidate] for candidate, _ in found.values()), default=1.0)
    return [
        {
            "replicas": grid.replicas,
            "stages": grid.stages,
            "tp": grid.tp,
            **{name: name in candidate.savings for name in SAVINGS},
            "state_copies": candidate.state_copies,
            "need_bytes": need,
            "speed": speeds[candidate] / fastest,
        }
        for grid, (candidate, need) in found.items()
    ]


def advice(work: Workload, config: Config, lost: Collection[int] = ()) -> str:
    """For a job that does not fit: the flags with which it does, as many GPUs short."""
    shape, domain = config.layout, work.gpu.domain
    damage = Counter(worker // domain for worker in lost).values()
    short = max((count for count in damage if count < domain), default=1)

    def flags(found: Candidate) -> str:
        words = [f"--tp {domain}"] * (domain != shape.tp)
        words += [f"--stages {found.grid.stages}"] * (found.grid.stages != shape.stages)
        return " ".join(words + [flag(name) for name in found.savings if not getattr(work, name)])

    nearest = shallowest(
        work, Grid(shape.replicas, domain, shape.stages), config.batch.policy, short
    )
    if named := ", or with ".join(filter(None, map(flags, reversed(nearest)))):
        return f"It fits {'one GPU' if short == 1 else f'{short} GPUs'} short with {named}."
    return _hopeless(work, short)


def none_found(work: Workload, gpus: int, policy: str) -> str:
    """Why `search` found nothing, and a count of GPUs for which it does."""
    domain = work.gpu.domain
    found = shallowest(work, Grid(1, domain), policy, 1)
    cause = f"No such layout of {gpus:,} {work.gpu.name} GPUs fits one GPU short."
    if not found:
        return f"{cause} {_hopeless(work, 1)}"
    stages, savings = found[-1].grid.stages, map(flag, found[-1].savings)
    flags = " ".join([f"--gpus {stages * domain} --stages {stages} --tp {domain}", *savings])
    return f"{cause} One does with {flags}."


def too_large(work: Workload, config: Config, need: int) -> str:
    shape = config.layout
    where = f"at degree {shape.tp}" + f" in {shape.stages} stages" * (shape.stages > 1)
    return (
        f"The model does not fit: {where} a GPU would need {need / 1e9:.0f} GB for {work.counted}, "
        f"and {work.gpu.name} has {work.gpu.memory_bytes / 1e9:.0f} GB."
    )


def shallowest(work: Workload, start: Grid, policy: str, short: int) -> list[Candidate]:
    """The fewest stages that fit, by doubling; then likewise with each saving, if it is fewer."""
    deepest = max(start.stages, min(work.model.layers, MOST_STAGES))
    doubled = (2**n for n in range(deepest.bit_length()) if 2**n > start.stages)
    grids = [replace(start, stages=n) for n in dict.fromkeys([start.stages, *doubled, deepest])]
    found: dict[Grid, Candidate] = {}
    for choice in _savings(work):
        roomy = (grid for grid in grids if _may_fit(work, grid))
        candidates = (Candidate(grid, choice, work.state_copies) for grid in roomy)
        if fitting := next((x for x in candidates if need_short(work, x, policy, short)), None):
            found.setdefault(fitting.grid, fitting)
            grids = grids[: grids.index(fitting.grid)]
    return list(found.values())


def _hopeless(work: Workload, short: int) -> str:
    ways = ["lose fewer GPUs"] * (short > 1)
    ways += ["lower --seq-len or --micro-batch"] * (work.seq_len is not None)
    ways += ["choose a --gpu with more memory"]
    return f"No degree or count of stages helps: {', or '.join(ways)}."


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _savings(work: Workload) -> list[tuple[str, ...]]:
    """The choices that are open, from the least. Checkpointing leaves nothing to select."""
    tried = _TRIED[:1] if work.seq_len is None else _TRIED
    choices = (tuple(x for x in SAVINGS if x in more or getattr(work, x)) for more in tried)
    given = tuple(name for name in SAVINGS if getattr(work, name))
    return [x for x in dict.fromkeys(choices) if x == given or not set(SAVINGS[1:]) <= set(x)]


def _may_fit(work: Workload, grid: Grid) -> bool:
    """Whether an even split of the state would, which is far quicker to tell."""
    weight, moved, kept = DTYPES[work.dtype]
    spared = (moved - weight) * max(0, 1 - (work.state_copies or grid.replicas) / grid.replicas)
    state_bytes = work.model.params * (weight if work.model.lora else kept - spared)
    return state_bytes <= work.gpu.memory_bytes * grid.tp * grid.stages


def need_short(work: Workload, candidate: Candidate, policy: str, short: int = 1) -> int | None:
    """The peak with the first or the last workers of any group out, if it leaves the reserve."""
    grid = candidate.grid
    # One replica that takes all the samples which any replica could be dealt.
    samples = work.local_batch * (grid.replicas if policy == "keep" else 1)
    work = replace(work, local_batch=samples, state_copies=candidate.state_copies)
    savings: dict[str, Any] = dict.fromkeys(candidate.savings, True)
    work = replace(work, **savings)
    config = Config(layout=LayoutConfig(1, grid.tp, stages=grid.stages), batch=BatchConfig(policy))
    planner, need = planner_for(work, config), 0
    for columns in (range(0), range(short), range(grid.tp - short, grid.tp)):
        lost = [w for w, seat in enumerate(planner.geometry.grid.seats) if seat.column in columns]
        need = max(need, need_bytes(planner, lost, grid.replicas))
        if need > (1 - RESERVE) * work.gpu.memory_bytes:
            return None
    return need


def _speed(work: Workload, candidate: Candidate) -> float:
    """A healthy job's tokens a second, from its products, its TP sums and its bubble."""
    grid, model, gpu = candidate.grid, work.model, work.gpu
    # A backward pass has two products for each of the forward pass's, or one for a frozen weight.
    split, selective, checkpointing = (name in candidate.savings for name in SAVINGS)
    products = (2 if model.lora else 3) * (1 + SELECTIVE_COST * selective) + checkpointing
    flops = model.token_flops(work.seq_len or 0) * products / 3
    uneven = math.ceil(model.heads / grid.tp) * grid.tp / model.heads
    attention = 2 * model.dim * (model.heads + model.kv_heads)
    weight = attention / (attention + (model.mlp_width + 1) * model.channels)
    compute_s = flops * (1 + weight * (uneven - 1)) / (grid.tp * gpu.peak_flops * MFU)
    # Each of a layer's two blocks is summed once in each pass, over a ring.
    ring_bytes = 2 * (grid.tp - 1) / grid.tp * model.hidden * DTYPES[work.dtype][WEIGHT]
    # A gather is half of that, and comes again if the block's input was not recomputed.
    layer_s = 2 * (2 + (checkpointing or split / 2)) * ring_bytes / gpu.nvlink_bytes_per_s
    counts, shares = model.cut(grid.stages)
    costs = [compute_s * x / sum(shares) + layer_s * n for n, x in zip(counts, shares, strict=True)]
    time_s = ReplicaTime.of(costs, min(work.micro_batch, work.local_batch)).time(work.local_batch)
    return grid.replicas * work.local_batch / time_s
