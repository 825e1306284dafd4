"""`python -m benchmarks [name ...]`"""

import argparse
import os
import platform
import tempfile
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import torch

from benchmarks.harness import results
from benchmarks.harness.common import OUT
from benchmarks.suites import (
    activations,
    checking,
    churn,
    data,
    dpo,
    fits,
    goodput,
    gpu,
    healthy,
    loading,
    memory,
    muon,
    noise,
    overlap,
    paced,
    peak,
    planning,
    policies,
    recovery,
    regrouping,
    reports,
    saving,
    simulating,
    stage_kills,
    stage_memory,
    stage_paced,
    stage_step,
    stall,
    state_copies,
    streams,
    ucx,
)

BENCHMARKS = {
    "healthy": healthy.measure,
    "stall": stall.measure,
    "delay": stall.delay,
    "muon": muon.measure,
    "churn": churn.measure,
    "recovery": recovery.measure,
    "regrouping": regrouping.measure,
    "saving": saving.measure,
    "loading": loading.measure,
    "plan-check": checking.measure,
    "data": data.measure,
    "stream-wait": streams.waiting,
    "stream-resume": streams.resuming,
    "fits": fits.measure,
    "memory": memory.measure,
    "goodput": goodput.measure,
    "reports": reports.measure,
    "lost": paced.lost,
    "boosted": paced.boosted,
    "budget": paced.budget,
    "paper": paced.paper,
    "straggler": paced.straggler,
    "resharding": overlap.resharding,
    "transfer": overlap.transfer,
    "ucx-source": ucx.source,
    "ucx-blocking": ucx.blocking,
    "ucx-hidden": ucx.hidden,
    "peak": peak.measure,
    "stage-step": stage_step.measure,
    "stage-idle": stage_paced.idle,
    "stage-lost": stage_paced.lost,
    "stage-kills": stage_kills.measure,
    "stage-memory": stage_memory.measure,
    "state-bytes": state_copies.sizes,
    "state-step": state_copies.step,
    "state-kills": state_copies.kills,
    "saved": activations.saved,
    "head-memory": activations.head_memory,
    "head-time": activations.head_time,
    "dpo-memory": dpo.measure,
    "sequence-step": activations.step,
    "sequence-overlap": activations.overlap,
    "noise": noise.measure,
    "planning": planning.measure,
    "policies": policies.measure,
    "simulating": simulating.measure,
    "cluster": simulating.paper,
    "gpu": gpu.measure,  # last, as it touches CUDA
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; default all")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - BENCHMARKS.keys():
        parser.error(f"unknown benchmark {unknown.pop()}: choose from {', '.join(BENCHMARKS)}")
    machine = f"torch {torch.__version__} on {os.cpu_count()} {platform.machine()} cores"
    print(f"{machine}; results go to {OUT}")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            found = []
            for result in BENCHMARKS[name](Path(folder)):
                print(f"{name}: {result}", flush=True)
                found.append(result)
        results.write(OUT, name, machine, found)


if __name__ == "__main__":
    main()
