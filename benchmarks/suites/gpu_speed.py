"""Two parts of `make gpu-bench`: MFU beside a plain compiled loop, and the host's time for a layer.

On any device but CUDA they run tiny, and compile nothing to machine code.
"""

import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

import ntp
from benchmarks.harness.common import Figure, estimate, note, notes, ratio
from ntp.config.gpus import gpu_named
from ntp.recipe.llama import Llama, LlamaLayer, Shape

_8B, _70B = Shape(32_000, 4096, 32, 32, 8, 14_336), Shape(64, 8192, 4, 64, 8, 28_672)
_TINY = Shape(64, 128, 2, 64, 8, 448)
_MICRO_BATCHES, _WARM_UP, _STEPS, _DEGREE = 8, 3, 8, 8


def mfu(device: str, folder: Path) -> Iterator[Figure | str]:
    """Both have fp32 gradients and masters, a fused AdamW and compiled layers."""
    seconds = {}
    for name, loop in (("a plain loop", _plain), ("ntp", _ntp)):
        (place := folder / loop.__name__).mkdir()
        _in_a_process(loop, device, place)
        *ends, facts = notes(place, "ends")[_WARM_UP - 1 :]
        seconds[name] = [after - before for before, after in itertools.pairwise(ends)]
        rate = _MICRO_BATCHES * facts["length"] / statistics.fmean(seconds[name])
        gpu, size = gpu_named(facts["card"]), f"{facts['parameters'] / 1e9:.3g}B parameters"
        yield Figure(f"tokens a second, {name}, {size} on {facts['card']}", rate)
        if gpu is not None:
            yield Figure(f"MFU, {name}", rate * facts["flops"] / gpu.peak_flops)
    yield Figure("ntp's step over the plain compiled loop's", *ratio(*reversed(seconds.values())))


def issue(device: str, folder: Path) -> Iterator[Figure | str]:
    """At degree 1, so the host's time leaves out the launches of a layer's four collectives."""
    _in_a_process(_shard, device, folder)
    facts = notes(folder, "layer")[_WARM_UP:]
    what = "70B's shard at degree 8" if device == "cuda" else "a tiny model on the CPU"
    for part, name in (("issued", "the host to issue"), ("ran", "the device to run")):
        times = [1e3 * fact[part] for fact in facts]
        yield Figure(f"ms for {name} both passes of a layer of {what}", *estimate(times))


def _in_a_process(main: Callable[[str, Path], None], device: str, folder: Path) -> None:
    child = multiprocessing.get_context("fork").Process(target=main, args=(_real(device), folder))
    child.start()
    child.join()
    if child.exitcode:
        raise RuntimeError("A loop failed, as it says above.")


def _real(device: str) -> str:
    return "cuda" if device == "cuda" else "cpu"


def _largest(device: str) -> tuple[Llama, int]:
    """As many of Llama 8B's layers as fit with 18 bytes a parameter; and the sequences' length."""
    shape, length = _TINY, 16
    if device == "cuda":
        with torch.device("meta"):
            layer = sum(p.numel() for p in LlamaLayer(_8B).parameters())
        shape, length = _8B, 4096
        activations = 2 * length * (12 * shape.hidden + 4 * shape.channels)
        ends = 2 * 18 * shape.vocab * shape.hidden + 16 * length * shape.vocab
        room = 0.85 * torch.cuda.mem_get_info()[1] - ends
        shape = replace(shape, layers=min(shape.layers, int(room / (18 * layer + activations))))
    with torch.device(device):
        return Llama(shape), length


def _compile(model: Llama, device: str) -> None:
    for layer in model.model.layers:
        layer.compile(backend="inductor" if device == "cuda" else "eager")


def _describe(model: Llama, length: int, device: str, folder: Path) -> None:
    shape, count = model.model.shape, sum(p.numel() for p in model.parameters())
    flops = 6 * (count - shape.vocab * shape.hidden) + 12 * shape.layers * shape.hidden * length
    card = torch.cuda.get_device_name() if device == "cuda" else "the CPU (tiny)"
    note(folder, "ends", {"length": length, "parameters": count, "flops": flops, "card": card})


def _plain(device: str, folder: Path) -> None:
    model, length = _largest(device)
    _compile(model, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    ids = torch.randint(model.model.shape.vocab, (1, length), device=device)
    for _ in range(_STEPS):
        for _ in range(_MICRO_BATCHES):
            with torch.autocast(device, torch.bfloat16):
                loss = model(ids, ids).loss / _MICRO_BATCHES
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        note(folder, "ends", time.perf_counter())
    _describe(model, length, device, folder)


def _ntp(device: str, folder: Path) -> None:
    def train(job: ntp.Job) -> None:
        model, length = _largest(device)
        _compile(job.parallelize(model.bfloat16()), device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        data = list(torch.randint(model.model.shape.vocab, (64, length)))
        sizes = {"count": _STEPS, "global_batch": _MICRO_BATCHES, "micro_batch": 1}
        for step in job.steps(data, optimizer, clip=1.0, **sizes):
            with step:
                for ids in step.batches:
                    step.backward(model(ids, ids).loss)
            note(folder, "ends", time.perf_counter())
        _describe(model, length, device, folder)

    _alone(train, device, folder)


def _shard(device: str, folder: Path) -> None:
    shape, length = (_70B, 8192) if device == "cuda" else (_TINY, 16)

    def train(job: ntp.Job) -> None:
        with torch.device(device):
            model = Llama(replace(shape, channels=shape.channels // _DEGREE))
            for attention in (layer.self_attn for layer in model.model.layers):
                for name in ("q_proj", "k_proj", "v_proj"):
                    width = getattr(attention, name).out_features // _DEGREE
                    setattr(attention, name, nn.Linear(shape.hidden, width, bias=False))
                attention.o_proj = nn.Linear(shape.hidden // _DEGREE, shape.hidden, bias=False)
        optimizer = torch.optim.SGD(job.parallelize(model.bfloat16()).parameters(), lr=1e-4)
        data, wait = list(torch.randint(shape.vocab, (4, length))), torch.get_device_module(device)
        for step in job.steps(data, optimizer, count=4 * _STEPS, global_batch=1, micro_batch=1):
            with step:
                (ids,) = step.batches
                wait.synchronize()
                began = time.perf_counter()
                step.backward(model(ids, ids).loss)
                issued = time.perf_counter() - began
                wait.synchronize()
                ran = time.perf_counter() - began
            note(folder, "layer", {"issued": issued / shape.layers, "ran": ran / shape.layers})

    _alone(train, device, folder)


def _alone(train: Callable[[ntp.Job], None], device: str, folder: Path) -> None:
    one = ["layout.replicas=1", "layout.tp=1", f"run.dir={folder}/run", f"run.device={device}"]
    ntp.run(train, [*one, "snapshot.every=0", "checkpoint.every=0"])
