"""From a kill until the survivors compute again, against a restart and torchft.

The stall ends when the last of them has been through the first layer, in the try that commits. The
delay is from the kill to that commit, less an ordinary step of those workers: it also counts what
recovery does under the step, and spares torchft the wait that it hides there.
"""

import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.baselines import torchft_loop
from benchmarks.harness.common import Figure, estimate, ratio
from benchmarks.harness.workload import Workload, check_losses
from benchmarks.suites.kill_trials import FORKED, NTP, RESTART, TORCHFT, TUNED, History, trial

# A short step, since torchft's survivors go on with a doomed one until its gradient sync.
SHORT = Workload(seq_len=32, global_batch=4, micro_batch=2, checkpoint_every=5)
# Each with its jobs, in order, and how many kills each gets.
OTHERS = [(RESTART, 1), (FORKED, 1), (TORCHFT, 1)]
CASES = [
    ("2 x 2", SHORT, [(NTP, 10), (RESTART, 2)]),
    ("2 x 4", replace(SHORT, tp=4), [(NTP, 5), *OTHERS]),
]
IN_TURN = [(NTP, 10), (TUNED, 10), (TUNED, 10), (NTP, 10)]
TARGETS = {RESTART: 1 / 20, TUNED: 1.0}


def strike(name: str, load: Workload, kills: int, seed: int, folder: Path) -> History:
    """A worker stays out for a few steps, and for a restart not at all."""
    rng, few_s = random.Random(seed), 0.2 * load.tp + 0.2
    out_s = {RESTART: 0.0, FORKED: 0.0, TORCHFT: 5 + few_s}.get(name, few_s)
    with trial(name, replace(load, out_s=out_s), folder) as job:
        job.wait_whole(load.checkpoint_every + 3 if not out_s else 3)
        for _ in range(kills):
            time.sleep(rng.random() * job.step_s(whole=True))
            job.kill(rng.randrange(load.workers))
            job.wait_whole(1)
    return job


def compare(
    label: str, load: Workload, jobs: list[tuple[str, int]], folder: Path
) -> Iterator[Figure | str]:
    found: dict[str, dict[str, list[float]]] = {"stall": {}, "delay": {}}
    losses, steps = {}, {}
    for index, (name, kills) in enumerate(jobs):
        if name in (TORCHFT, TUNED) and not torchft_loop.HOME.exists():
            yield f"{name} is left out: `make bench` installs it"
            continue
        history = strike(name, load, kills, len(found["stall"].get(name, ())), folder / str(index))
        losses[name] = history.losses(exact=name not in (TORCHFT, TUNED))
        steps[name] = history.step_s(whole=True)
        for kill in history.kills:
            commit = history.resumed(kill)
            delay_s = commit.time - kill - history.step_s(commit.whole)
            found["stall"].setdefault(name, []).append(commit.computing - kill)
            found["delay"].setdefault(name, []).append(delay_s)
    usual = ", ".join(f"{name} {seconds:.3f} s" for name, seconds in steps.items())
    yield f"{label}, a healthy step: {usual}; losses within {check_losses(losses):.1g}"
    for kind, times in found.items():
        for name, values in times.items():
            where = {"plot": f"{kind} in seconds", "x": ("workers", load.workers)}
            yield Figure(f"{name}'s {kind}", *estimate(values, statistics.fmean), **where)
        for name in [name for name in times if name != NTP]:
            text = f"ntp's {kind} over {name}'s, {label}"
            yield Figure(text, *ratio(times[NTP], times[name]), at_most=TARGETS.get(name))


def measure(folder: Path) -> Iterator[Figure | str]:
    for index, (label, load, jobs) in enumerate(CASES):
        yield from compare(label, load, jobs, folder / str(index))


def delay(folder: Path) -> Iterator[Figure | str]:
    """Against the closest peer, with enough kills to tell the two apart."""
    for index, (label, load, _) in enumerate(CASES):
        yield from compare(label, load, IN_TURN, folder / str(index))
