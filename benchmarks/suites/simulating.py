"""The simulator's speed, and its results in the set-up of the NTP paper (arXiv:2504.06095)."""

import bisect
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.harness.common import verdict
from ntp.outages.sources import DAY_S, LLAMA3_PER_GPU_DAY, Outage, at_rate
from ntp.sim.cluster import PRESETS
from ntp.sim.study import Study, rate_for, steady

SPAN_S, RUNS = 15 * DAY_S, 20
_MOST_SPARES = 256


def timed(*words: str) -> tuple[float, str]:
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "ntp", *words], capture_output=True, check=True)
    return time.perf_counter() - began, done.stdout.decode()


def measure(folder: Path) -> Iterator[str]:
    plans = ["llama3-8b --lose 11", "llama3-405b --gpu gb200 --lose 11"]
    plans += ["llama3-70b --gpu h200 --gpus 128 --seq-len 8192"]
    for words in ("--help", *(f"plan {words}" for words in plans)):
        yield f"ntp {words}: {timed(*words.split())[0]:.2f} s"
    for words in ("paper", "h100 --gpus 32768", "gb300-nvl72 --gpus 32832"):
        seconds, output = timed("simulate", *words.split(), "--json")
        result = json.loads(output)
        size = "{gpus:,} GPUs, {runs} runs of {days:g} days under 4 policies".format_map(result)
        yield f"ntp simulate {words} ({size}): {seconds:.1f} s, {verdict(seconds, 60)}"


def paper(folder: Path) -> Iterator[str]:
    yield "all simulated"
    study = Study(PRESETS["paper"], SPAN_S, RUNS)
    three, five = ([(0.78, days * DAY_S), (0.22, 3 * 3600)] for days in (3, 5))
    case = study.case(steady(rate_for(0.004, three), three))
    for policy, summary in case["policies"].items():
        losses = [
            "{:.2%} ({:.2%} to {:.2%})".format(
                *(1 - summary[key][x] for x in ("mean", "high", "low"))
            )
            for key in ("throughput", "effective_goodput")
        ]
        yield f"0.4% down, {policy}: throughput falls {losses[0]}; with all stalls {losses[1]}"

    wide = Study(replace(PRESETS["paper"], tp=64, stages=1, model="llama3-70b"), SPAN_S, RUNS)
    usable = wide.case(steady(rate_for(0.001, three), three))["policies"]["drop"]["throughput"]
    yield f"0.1% down, degree 64: {usable['mean']:.1%} of the GPUs are usable"

    for repairs in (three, five):
        name = f"from a healthy start, repairs of {repairs[0][1] / DAY_S:g} days"
        # Enough for any number of spare domains, so that each number meets the same faults.
        workers = study.workers(_MOST_SPARES)
        draws = [at_rate(workers, SPAN_S, LLAMA3_PER_GPU_DAY, repairs, seed=s) for s in range(RUNS)]
        share = statistics.fmean(_time_above(_among(d, study.workers()), 32.768) for d in draws)
        yield f"{name}: more than 0.1% are down {share:.0%} of the time"
        for policy in ("drop", "ntp", "boost"):
            needs = sorted(_spares_needed(study, policy, drawn) for drawn in draws)
            spread = f"median {statistics.median(needs):g}, {needs[0]} to {needs[-1]}"
            spread = f"over {_MOST_SPARES - 1}" if needs[0] == _MOST_SPARES else spread
            yield f"{name}: spare domains that hold the batch under {policy}: {spread}"


def _among(outages: list[Outage], workers: int) -> list[Outage]:
    return [outage for outage in outages if outage.workers[0] < workers]


def _spares_needed(study: Study, policy: str, outages: list[Outage]) -> int:
    def holds(count: int) -> bool:
        outcome = study.run(policy, _among(outages, study.workers(count)), count)
        return all(rate > 1 - 1e-6 for _, rate in outcome.rates)

    return bisect.bisect_left(range(_MOST_SPARES), True, key=holds)


def _time_above(outages: list[Outage], limit: float) -> float:
    starts, ends = sorted(o.start_s for o in outages), sorted(o.end_s for o in outages)
    moments = [SPAN_S * (i + 0.5) / 2000 for i in range(2000)]
    return statistics.fmean(
        bisect.bisect(starts, t) - bisect.bisect(ends, t) > limit for t in moments
    )
