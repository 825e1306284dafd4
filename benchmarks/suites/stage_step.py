"""A healthy step on stages against `torch.distributed.pipelining`'s 1F1B, with ntp's defaults."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.baselines.pipelining import PipelinedLoop
from benchmarks.harness.common import Figure
from benchmarks.harness.race import race
from benchmarks.harness.workload import LARGE, Workload
from benchmarks.suites.healthy import own_cost

PEER = "pipelining"
LOAD, INTERVALS = Workload(LARGE, replicas=2, stages=2, tp=2, micro_batch=1), 3


def measure(folder: Path) -> Iterator[Figure | str]:
    same_cut = f"layout.stage_layers={[LOAD.shape.layers // LOAD.stages] * LOAD.stages}"
    result = race(LOAD, INTERVALS, folder, {PEER: PipelinedLoop}, [same_cut])
    label = f"{LOAD.replicas} x {LOAD.stages} x {LOAD.tp}"
    yield f"{label}, {len(LOAD.batches(0, 0))} micro-batches, {result}"
    yield Figure(f"a step, against {PEER}'s 1F1B", *result.against(PEER), at_most=1.03)
    yield result.by_kind_of_step(PEER)
    yield from own_cost(label, LOAD, result, PEER)
