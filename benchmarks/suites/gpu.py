"""`make gpu-bench`: what only a GPU can show. It changes no setting of a card.

`python -m benchmarks.suites.gpu PART DEVICE FOLDER` measures one part. On any device but CUDA it
runs tiny, to check its own code. A process that has touched CUDA cannot fork, so `mlp` is last.
"""

import functools
import itertools
import multiprocessing
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from torch.utils.data import default_collate

import ntp
from benchmarks.harness.common import Figure, estimate, note, notes, ratio
from benchmarks.suites import gpu_speed, regrouping
from ntp.hardware.health import sample
from ntp.hardware.identity import nvml_gpus
from ntp.layout.balance import balance
from ntp.layout.grid import Grid
from ntp.layout.units import Geometry, Space, block_size
from ntp.recipe.llama import Llama, Shape
from tests.support import nccl_log, nccl_rules, strict_device

_BILLION, _TINY = Shape(32_000, 2048, 16, 32, 8, 8192), Shape(256, 128, 2, 4, 2, 448)
_GLOBAL_BATCH, _MICRO_BATCH = 32, 4
_WARM_UP, _STEPS = 3, 10  # the first two snapshots also allocate their buffers
_PLAIN, _HEALTHY, _SAVING = "a plain loop", "a healthy step", "a step with a snapshot"


def steps(device: str, folder: Path) -> Iterator[Figure | str]:
    """Each loop has a process of its own, twice, in an order that cancels a drift."""
    device, seconds = _real(device), defaultdict(list)
    order = [_PLAIN, _HEALTHY, _SAVING]
    for turn, name in enumerate([*order, *reversed(order)]):
        (place := folder / str(turn)).mkdir()
        loop = multiprocessing.get_context("fork").Process(target=_loop, args=(name, device, place))
        loop.start()
        loop.join()
        if loop.exitcode == 0:
            ends = notes(place, "ends")[_WARM_UP - 1 :]
            seconds[name] += [b - a for a, b in itertools.pairwise(ends)]
            yield f"{name}: {(ends[-1] - ends[0]) / (len(ends) - 1):.3f} s{_where(device)}"
    for name, target in ((_HEALTHY, 1.02), (_SAVING, 1.03)):
        if seconds[name] and seconds[_PLAIN]:
            text = f"{name} in bf16, over a plain loop's{_where(device) or ', at 1B parameters'}"
            yield Figure(text, *ratio(seconds[name], seconds[_PLAIN]), at_most=target)
    if sum(map(len, seconds.values())) < 2 * len(order) * (_STEPS - _WARM_UP):
        raise RuntimeError("A loop failed, as it says above.")


def _loop(name: str, device: str, folder: Path) -> None:
    shape, length = (_BILLION, 2048) if device == "cuda" else (_TINY, 16)
    data = [{"input_ids": x, "labels": x} for x in torch.randint(shape.vocab, (64, length))]

    def build() -> Llama:
        with torch.device(device):
            return Llama(shape).bfloat16()

    def train(job: ntp.Job) -> None:
        model = job.parallelize(build())
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        sizes = {"count": _STEPS, "global_batch": _GLOBAL_BATCH, "micro_batch": _MICRO_BATCH}
        for step in job.steps(data, optimizer, clip=1.0, **sizes):
            with step:
                for batch in step.batches:
                    step.backward(model(**batch).loss)
            note(folder, "ends", time.perf_counter())

    if name != _PLAIN:
        one = ["layout.replicas=1", "layout.tp=1", f"run.dir={folder}/run", f"run.device={device}"]
        return ntp.run(
            train, [*one, f"snapshot.every={int(name == _SAVING)}", "checkpoint.every=0"]
        )
    model, count = build(), _GLOBAL_BATCH // _MICRO_BATCH
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    batch = {key: x.to(device) for key, x in default_collate(data[:_MICRO_BATCH]).items()}
    for _ in range(_STEPS):
        for _ in range(count):
            (loss := model(**batch).loss / count).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        note(folder, "ends", time.perf_counter())


def regroup(device: str, folder: Path) -> Iterator[Figure]:
    def setup() -> None:
        os.chdir(folder)
        os.environ.update(nccl_log.logging_to(folder))
        if device == strict_device.NAME:
            nccl_rules.install()

    settings = f"run.device={device}", "run.share_gpus=true"
    try:
        found = regrouping.strike(folder, 3, *settings, setup=setup)
    finally:
        print(nccl_log.warnings(folder))
    if device == "cuda" and not nccl_log.ran_on_nccl(folder):
        raise RuntimeError("NCCL logged no communicator, so this does not count.")
    workers = regrouping.REPLICAS * regrouping.TP
    where = (
        _where(device) or f", {workers} workers on {min(workers, torch.cuda.device_count())} GPUs"
    )
    for name, times in found.items():
        yield Figure(f"{name} in seconds{where}", *estimate(times, fmean))


def nvml(device: str, folder: Path) -> Iterator[str]:
    if not (gpus := nvml_gpus(10)) and device == "cuda":
        raise RuntimeError("NVML lists no GPU.")
    for gpu in gpus:
        began, readings = time.perf_counter(), asdict(sample(gpu))
        yield f"{gpu.read('Name')}, read in {time.perf_counter() - began:.3f} s: {readings}"


def mlp(device: str, folder: Path) -> Iterator[Figure]:
    models = {"8B": (4096, 14_336), "70B": (8192, 28_672)}
    for name, sizes in (models if device == "cuda" else {"tiny": (128, 3584)}).items():
        yield _uneven_mlp(name, *sizes, _real(device))


PARTS = {
    "steps": steps,
    "mfu": gpu_speed.mfu,
    "issue": gpu_speed.issue,
    "regrouping": regroup,
    "nvml": nvml,
    "mlp": mlp,
}


def measure(folder: Path) -> Iterator[Figure | str]:
    for name, part in PARTS.items():
        (folder / name).mkdir()
        yield from part("cuda" if torch.cuda.device_count() else "cpu", folder / name)


def _real(device: str) -> str:
    return "cuda" if device == "cuda" else "cpu"


def _where(device: str) -> str:
    return "" if device == "cuda" else " (tiny, on the CPU)"


def _uneven_mlp(name: str, hidden: int, channels: int, device: str) -> Figure:
    """The planner's largest shard at degree 7, against 8/7 of one at degree 8."""
    spaces = Space("replicated", 1, 0), Space("channels", channels, 1, block_size(channels, 8))
    geometry = Geometry(spaces, Grid(1, 8))
    shrunk = balance(geometry, range(7), geometry.home[:7])
    widths = [
        max(geometry.item_count(1, x[1]) for x in shares) for shares in (shrunk, geometry.home)
    ]
    passes = [_mlp(hidden, width, 8192 if device == "cuda" else 128, device) for width in widths]
    times = [[_seconds(one, device) for one in passes] for _ in range(35)][5:]
    ratios = [seven / (eight * 8 / 7) for seven, eight in times]
    return Figure(
        f"{name}'s MLP in bf16, {widths[0]} channels against {widths[1]}{_where(device)}",
        *estimate(ratios),
        at_most=1.05,
    )


def _mlp(hidden: int, width: int, tokens: int, device: str) -> Callable[[], object]:
    make = functools.partial(torch.randn, device=device, dtype=torch.bfloat16, requires_grad=True)
    tensors = x, gate, up, down = (
        make(tokens, hidden),
        make(width, hidden),
        make(width, hidden),
        make(hidden, width),
    )

    def both_passes() -> object:
        y = F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)
        return torch.autograd.grad(y, tensors, x.detach())

    return both_passes


def _seconds(work: Callable[[], object], device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    began = time.perf_counter()
    for _ in range(5):
        work()
    wait()
    return time.perf_counter() - began


if __name__ == "__main__":
    name, device, place = sys.argv[1:]
    for result in PARTS[name](device, Path(place)):
        print(f"{name}: {result}", flush=True)
        fields = {**asdict(result), "met": result.met} if isinstance(result, Figure) else result
        note(Path(place), "figures", fields)
