"""Goodput on paced devices, with a kill every 50 steps and each device out for 20.

A step here is the devices' pace, so all contenders meet the same faults at the same moments.
"""

import itertools
import random
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.baselines import torchft_loop
from benchmarks.harness.common import Figure, estimate, ratio
from benchmarks.harness.workload import Workload, check_losses
from benchmarks.suites.kill_trials import FORKED, NTP, TORCHFT, TUNED, History, trial
from ntp.recipe.llama import Shape

STEP_S, EVERY, OUT = 0.4, 50, 20
LOAD = Workload(
    Shape(vocab=128, hidden=128, layers=2, heads=32, kv_heads=8, channels=448),
    tp=4,
    seq_len=4,
    global_batch=32,
    micro_batch=32,
    sample_s=STEP_S / 16,
    out_s=OUT * STEP_S,
    checkpoint_every=5,  # Young's interval, for a save that costs a quarter of a step
)
KILLS = {NTP: 3, TUNED: 3, TORCHFT: 2, FORKED: 2}


def shares(history: History, moments: list[float]) -> list[float]:
    """From each moment to the next: the samples kept, over what the devices could have trained."""
    points = []
    for moment in moments:
        commits = [commit for commit in history.commits if commit.time <= moment]
        kept = {c.step: c.samples for c in commits if c.step <= commits[-1].step}
        points.append((commits[-1].time, sum(kept.values())))
    rate = LOAD.global_batch / STEP_S
    return [(b - a) / (end - start) / rate for (start, a), (end, b) in itertools.pairwise(points)]


def measure(folder: Path) -> Iterator[Figure | str]:
    goodputs, losses = {}, {}
    for name, kills in KILLS.items():
        if name in (TORCHFT, TUNED) and not torchft_loop.HOME.exists():
            yield f"{name} is left out: `make bench` installs it"
            continue
        rng = random.Random(0)
        with trial(name, LOAD, folder / name) as job:
            job.wait_whole(LOAD.checkpoint_every + 2)
            for _ in range(kills):
                time.sleep(rng.random() * STEP_S)
                job.kill(rng.randrange(LOAD.workers))
                time.sleep((EVERY - 0.5) * STEP_S)
                job.wait_whole(1)
            goodputs[name] = shares(job, [*job.kills, time.monotonic()])
        losses[name] = job.losses(exact=name not in (TORCHFT, TUNED))
        yield f"paced, {name}: a healthy step of {job.step_s(True):.3f} s, {STEP_S} s of it pace"
        yield Figure(name, *estimate(goodputs[name], statistics.fmean), plot="goodput", paced=True)
    yield f"losses within {check_losses(losses):.1g}"
    for name in [name for name in goodputs if name != NTP]:
        against = ratio(goodputs[NTP], goodputs[name])
        yield Figure(f"ntp's goodput over {name}'s", *against, at_least=1.0, paced=True)
