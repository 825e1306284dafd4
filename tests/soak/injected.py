"""Hundreds of faults in one job: `python -m tests.soak.injected [SEED [STAGES [STATE_COPIES]]]`.

An odd seed turns sequence parallelism on, and a seed from 100 up moves state by UCX.
"""

import contextlib
import json
import os
import signal
import statistics
import sys
import tempfile
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import torch

import ntp
from tests.soak.job import BATCH, DATA, optimizer_for
from tests.soak.reference import distance, one_process
from tests.support.launching import Run, inject, shape
from tests.support.parity import LONG_TOLERANCE, llama

STEPS, SPARED = 1500, 0
RATES = {
    ("kill", "forward"): 0.03,
    ("kill", "backward"): 0.03,
    ("kill", "handover"): 0.02,
    ("kill", "refresh"): 0.02,
    ("kill", "sync"): 0.02,
    ("kill", "vote"): 0.03,
    ("kill", "optimizer"): 0.02,
    ("kill", "groups"): 0.15,
    ("kill", "transfer"): 0.15,
    ("kill", "gather"): 0.1,
    ("kill", "save"): 0.2,
    ("device_error", "backward"): 0.02,
    ("freeze", "sync"): 0.004,
    ("slow", "commit"): 0.01,
}


def kill_the_controller():
    """Of the launcher's children, it is the one that writes the log."""
    launcher = os.getppid()
    for pid in Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split():
        with contextlib.suppress(OSError):
            if any(fd.resolve().name == "events.jsonl" for fd in Path(f"/proc/{pid}/fd").iterdir()):
                os.kill(int(pid), signal.SIGKILL)


def train(job):
    if job.worker == SPARED:  # it lives through everything, so its leaks would add up
        job._runtime.injector._faults.clear()
    model = job.parallelize(llama(6, 2, layers=2)())
    options = {"count": STEPS, "global_batch": BATCH, "micro_batch": 4, "clip": 0.5}
    for step in job.steps(DATA, optimizer_for(model), **options):
        with step:
            for batch in step.batches:
                step.backward(model(**batch).loss)
        if step.committed and step.index % 20 == 0:
            job.full_state_dict()
        if step.committed and job.worker == SPARED:
            if step.index % 97 == 96:
                kill_the_controller()
            usage = {
                "threads": len(os.listdir("/proc/self/task")),
                "descriptors": len(os.listdir("/proc/self/fd")),
                "store keys": job._runtime.client.channel.store.num_keys(),
                "memory (MB)": int(Path("/proc/self/statm").read_text().split()[1]) // 256,
            }
            with (job.run_dir / "usage").open("a") as file:
                file.write(json.dumps(usage) + "\n")
    if weights := job.full_state_dict():
        torch.save(weights, job.run_dir / "weights.pt")


def main(seed=0, stages=1, state_copies=None):
    folder = Path(tempfile.mkdtemp(prefix="ntp-soak-"))
    faults = [
        {"kind": kind, "phase": phase, "rate": rate, "delay_s": 0.2}
        for (kind, phase), rate in RATES.items()
        if (phase != "handover" or stages > 1) and (phase != "refresh" or state_copies)
    ]
    recovery = ["rejoin_after_s=0.2", "stable_after_s=0", "hang_timeout_s=3", "max_attempts=20"]
    settings = [f"run.dir={folder}", f"run.seed={seed}", "run.device=cpu", "checkpoint.every=25"]
    settings += ["layout.spares=1", f"layout.sequence_parallel={bool(seed % 2)}"]
    settings += ["reshard.transport=ucx", "reshard.chunk_bytes=8000"] * (seed >= 100)
    if state_copies:
        settings += [*shape(state_copies + 1, 2, stages), f"layout.state_copies={state_copies}"]
    else:
        settings += shape(2, 4 - stages, stages)
    ntp.run(train, [*settings, inject(*faults), *(f"recovery.{s}" for s in recovery)])

    run = Run(0, "", folder)
    fired, restores = run.events("fault"), [e for e in run.events("layout") if e["restored"]]
    print(f"{len(run.events('controller'))} controllers were killed and replaced")
    gap = distance(
        torch.load(folder / "weights.pt"), one_process(llama(6, 2, layers=2), STEPS, seed)
    )
    print(f"{len(fired)} faults and {len(restores)} restores; the weights are off by {gap:.1e}")
    usage = [json.loads(line) for line in (folder / "usage").read_text().splitlines()]
    quarter, grown = len(usage) // 4, []
    for name in usage[0]:
        values = [sample[name] for sample in usage]
        early, late = map(statistics.median, (values[quarter : 2 * quarter], values[-quarter:]))
        print(f"{name}: {early:g} in the second quarter, {late:g} in the last")
        grown += [name] * (late > 1.1 * early + 4)
    assert len(fired) >= 200 and gap <= LONG_TOLERANCE and not grown, grown


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
