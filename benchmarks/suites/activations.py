"""What sequence parallelism, selective recomputation and the chunked loss save, and what they cost.

Memory is read from the allocator's events, in one worker of a group whose collectives give zeros.
"""

import contextlib
import functools
import gc
import itertools
import subprocess
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import ntp
from benchmarks.harness.common import Figure, estimate
from benchmarks.harness.race import NTP, race
from benchmarks.harness.workload import LARGE, Workload
from ntp.hardware.heap import keep_freed_memory
from ntp.layout import bands, loss_chunks
from ntp.layout.grid import Grid
from ntp.parallel.model import ShardedModel
from ntp.recipe.llama import Llama, Shape
from tests.support.together import Lone

# Llama 70B at a sixteenth of its width, vocabulary and 8,192 tokens.
SHAPE, TOKENS = Shape(vocab=8016, hidden=512, layers=80, heads=64, kv_heads=8, channels=1792), 512
ROWS, LENGTH = 128 << 10, 8 << 10
STEP, INTERVALS = Workload(LARGE, replicas=1, tp=2, global_batch=4), 2
BANDED = Workload(Shape(256, 512, 2, 32, 8, 1792), replicas=1, global_batch=16, micro_batch=16)
# A gather's time over that of a layer's forward products, for Llama 70B at degree 8 on H100s:
# 117 MB at 450 GB/s, and 1.75 TFLOP at 60% of the peak.
COLLECTIVES = {"as NVLink": 0.09, "a quarter as fast": 0.36}


def saved(folder: Path) -> Iterator[Figure | str]:
    import transformers

    names = "vocab_size hidden_size num_hidden_layers num_attention_heads num_key_value_heads"
    sizes = dict(zip([*names.split(), "intermediate_size"], vars(SHAPE).values(), strict=False))
    config = transformers.LlamaConfig(**sizes, use_cache=False)
    kinds: dict[str, Callable[[], nn.Module]] = {
        "transformers' Llama in bf16": lambda: transformers.LlamaForCausalLM(config).bfloat16(),
        "the built-in one in fp32": lambda: Llama(SHAPE),
    }
    for kind, build in kinds.items():
        found = {}
        for split in (False, True):
            with torch.device("meta"):
                model = _sharded(build(), 8, sequence_parallel=split)
            found |= {(split, selective): _kept(model, selective) for selective in (False, True)}
        plain = found[False, False]
        yield f"{kind}: {plain / 2**20:.0f} MiB after a forward pass at degree 8"
        yield Figure(f"{kind}, with sequence parallelism", found[True, False] / plain, at_most=0.35)
        yield Figure(f"{kind}, with selective recomputation", found[False, True] / plain)
        yield Figure(f"{kind}, with both", found[True, True] / plain)


def head_memory(folder: Path) -> Iterator[Figure]:
    """All but the first are at a sixteenth of each size, which leaves the ratio as it is."""
    cases = [(512, 8, torch.float32, 1)]
    cases += itertools.product((4096, 8192), (1, 8), (torch.bfloat16,), (16,))
    for width, degree, dtype, scale in cases:
        one_pass = _head_pass(width, degree, dtype, scale)
        whole, chunked = (max(_live(functools.partial(one_pass, x))) for x in (False, True))
        name = f"peak in chunks at width {width}, degree {degree}, {str(dtype)[6:]}"
        yield Figure(name, chunked / whole, at_most=0.25)


def head_time(folder: Path) -> Iterator[Figure]:
    """The wide head has as few rows as two cores can time, at the full count of tokens."""
    keep_freed_memory()  # as in a worker
    for width, degree in ((512, 8), (4096, 64)):
        one_pass = _head_pass(width, degree, torch.float32, 1)
        pairs = [(one_pass(True), one_pass(False)) for _ in range(4)][1:]
        name = f"time in chunks at width {width}, degree {degree}, float32"
        yield Figure(name, *estimate(pairs, _ratio), at_most=1.05)


def step(folder: Path) -> Iterator[Figure | str]:
    whole = "with whole sequences"
    result = race(STEP, INTERVALS, folder, {whole: []}, ["layout.sequence_parallel=true"])
    yield f"{STEP.replicas} x {STEP.tp}, {result}"
    pairs = list(zip(result.times[NTP], result.times[whole], strict=True))
    name = "a step with sequence parallelism, over one without"
    yield Figure(name, *estimate(pairs, _ratio), at_most=1.03)


def overlap(folder: Path) -> Iterator[Figure | str]:
    for link, collective in COLLECTIVES.items():
        yield from _overlap(link, collective, folder / str(collective))


def _overlap(link: str, collective: float, folder: Path) -> Iterator[Figure | str]:
    """Real products, on a link that is limited to their pace. The peer has the bands turned off."""
    whole, shape, tokens = "in one piece", BANDED.shape, BANDED.micro_batch * BANDED.seq_len
    x, weight = torch.ones(tokens, shape.hidden), torch.ones(shape.hidden, shape.channels)
    product_s = min(timeit.repeat(lambda: x @ weight, number=1, repeat=10))
    layer_s = product_s * (3 + 2.5 * shape.hidden / shape.channels) / BANDED.tp
    rate = x.nbytes / (collective * layer_s)  # loopback carries both directions

    def set_up(name: str) -> None:
        limit = f"tc qdisc add dev lo root tbf rate {8 * rate:.0f}bit burst 256kb latency 2s"
        subprocess.run(limit.split(), check=True)
        bands.MOST_BANDS = 1 if name == whole else bands.MOST_BANDS

    split = ["layout.sequence_parallel=true", "snapshot.every=0"]
    result = race(BANDED, INTERVALS, folder, {whole: split}, split, set_up)
    yield f"a link of {rate / 2e6:.0f} MB/s each way, {result}"
    pairs = list(zip(result.times[NTP], result.times[whole], strict=True))
    yield Figure(
        f"a step in bands over one without, {link}", *estimate(pairs, _ratio), at_most=1, paced=True
    )


def _ratio(pairs: list[tuple[float, float]]) -> float:
    return sum(ours for ours, _ in pairs) / sum(other for _, other in pairs)


def _sharded(module: nn.Module, degree: int, plan: Any = None, **options: Any) -> ShardedModel:
    def noise(entry: Any, cut: Any) -> Tensor:
        shape = entry.placement.shape_of(cut)
        return torch.randn(shape, device="cpu").mul(0.02).to(entry.tensor.dtype)

    for owner in module.modules():
        for name, buffer in owner.named_buffers(recurse=False):
            setattr(owner, name, torch.ones_like(buffer, device="cpu"))
    model = ShardedModel(module, plan, Grid(1, degree), torch.device("cpu"), **options)
    with torch.device("cpu"):
        model.shard(model.geometry.built_by(degree - 1).weights, noise)
    return model


def _live(work: Callable[[], Any]) -> list[int]:
    """The bytes allocated since `work` began, after each change. Its result outlives the last."""
    gc.collect()  # or an earlier run's garbage would be freed in this one, and count against it
    with torch.profiler.profile(profile_memory=True) as profiler:
        result = work()
        gc.collect()
    del result
    events = [x for x in profiler.profiler.kineto_results.events() if x.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return list(itertools.accumulate(event.nbytes() for event in events))


def _kept(model: ShardedModel, selective: bool) -> int:
    ids = torch.randint(SHAPE.vocab, (1, TOKENS))
    scope = ntp.selective_recomputation() if selective else contextlib.nullcontext()
    with model.context.bound(Lone(7, 8)), scope:
        return _live(lambda: model.module(input_ids=ids, labels=ids).loss)[-1]


class Head(nn.Module):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(rows, width), nn.Linear(width, rows, bias=False)
        self.loss_function = ntp.causal_lm_loss

    def forward(self, hidden: Tensor, labels: Tensor) -> Tensor:
        return self.loss_function(self.head(hidden), labels)


class Bucket:
    """Takes the head's gradient as the gradient sync does, into memory that is there already."""

    def __init__(self, weight: Tensor) -> None:
        self.sum = torch.zeros(weight.shape)
        weight.register_post_accumulate_grad_hook(self._accumulate)

    def takes(self, weight: Tensor) -> bool:
        return True

    def add_product(self, weight: Tensor, left: Tensor, right: Tensor) -> None:
        same = left.dtype == self.sum.dtype
        self.sum.addmm_(left, right) if same else self.sum.add_(left @ right)

    def _accumulate(self, weight: Tensor) -> None:
        if weight.grad is not None:
            self.sum.add_(weight.grad)
            weight.grad = None


def _head_pass(width: int, degree: int, dtype: torch.dtype, scale: int) -> Any:
    """A function that runs the head and the loss, forward and backward, and returns the seconds."""
    rows, tokens, width = ROWS // scale, LENGTH // scale, width // scale
    with torch.device("meta"):
        module = Head(rows, width).to(dtype)
    model = _sharded(module, degree, [ntp.Vocabulary("embedding", head="head")])
    bucket, labels = Bucket(module.head.weight), torch.randint(rows, (1, tokens))
    hidden = torch.randn(1, tokens, width, dtype=dtype)

    def one_pass(in_chunks: bool) -> float:
        least = loss_chunks.LEAST_TOKENS // scale if in_chunks else tokens
        began = time.perf_counter()
        with (
            mock.patch.object(loss_chunks, "LEAST_TOKENS", least),
            model.context.bound(Lone(degree - 1, degree)),
        ):
            loss = module(hidden.detach().requires_grad_(), labels)
            with model.context.products.into(bucket):
                loss.backward()
        return time.perf_counter() - began

    return one_pass
