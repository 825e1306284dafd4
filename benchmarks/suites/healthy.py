"""A healthy step against the static loop and DTensor, with every setting at its default."""

import os
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.baselines.dtensor import DTensorLoop
from benchmarks.baselines.static import StaticLoop
from benchmarks.harness.common import Figure
from benchmarks.harness.race import NTP, Loop, Race, race
from benchmarks.harness.workload import LARGE, Workload

FLOOR, DTENSOR = "the floor", "DTensor"
PEERS: dict[str, Loop] = {
    FLOOR: lambda model, load: StaticLoop(model, load.tp),
    DTENSOR: lambda model, load: DTensorLoop(model, load.tp),
}
# Each with its number of intervals, and its target against the floor.
CASES = [
    ("2 x 2", Workload(tp=2), 8, 1.02),
    ("2 x 4", Workload(tp=4), 5, 1.02),
    ("2 x 8", Workload(tp=8), 3, 1.08),
    ("2 x 2, ten times the model", Workload(LARGE), 3, 1.02),
    ("1 x 4", Workload(replicas=1, tp=4), 4, 1.02),
]


def measure(folder: Path) -> Iterator[Figure | str]:
    for index, (label, load, intervals, target) in enumerate(CASES):
        result = race(load, intervals, folder / str(index), PEERS)
        yield f"{label}, {result}"
        grows = load.shape != LARGE and load.replicas > 1
        plot = {"x": ("workers", load.workers), "plot": "ntp's step over a peer's"} if grows else {}
        for peer, most in ((FLOOR, target), (DTENSOR, 1.0)):
            name = f"against {peer}" + ("" if grows else f", {label}")
            yield Figure(name, *result.against(peer), at_most=most, **plot)
        yield result.by_kind_of_step(FLOOR)
        yield from own_cost(label, load, result, FLOOR)


def own_cost(label: str, load: Workload, result: Race, peer: str) -> Iterator[Figure | str]:
    """ntp's CPU time outside the passes and the update, beyond that peer's."""

    def extra_s(part: str) -> float:
        ours, theirs = (sum(w[part] for w in result.workers[name]) for name in (NTP, peer))
        return ours - theirs

    # The workers share the cores, so a second of CPU time holds the step up by its share of them.
    capacity_s = sum(result.times[peer]) * min(load.workers, len(os.sched_getaffinity(0)))
    parts = {
        "in the training thread": extra_s("own_s") / capacity_s,
        "in other threads": extra_s("threads_s") / capacity_s,
        "in other processes": result.helping_s / capacity_s,
        "for a checkpoint": result.saving_s / statistics.fmean(result.times[peer]),
    }
    yield Figure(f"own cost, timed directly, {label}", sum(parts.values()), at_most=0.02)
    yield "of which " + ", ".join(f"{share:.4f} {name}" for name, share in parts.items())
