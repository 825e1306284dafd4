"""A worker's peak memory while it fills a model from the meta device."""

import functools
import multiprocessing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import ntp
from benchmarks.harness.common import note, notes, settings, status_bytes, verdict

TP = 4


def build(hidden: int = 1024) -> Any:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=16_000,
        hidden_size=hidden,
        intermediate_size=hidden * 7 // 2,
        num_hidden_layers=16,
        num_attention_heads=16,
        num_key_value_heads=4,
    )
    return transformers.LlamaForCausalLM(config)


def train(source: dict[str, Any], job: ntp.Job) -> None:
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    idle = status_bytes("self", "VmRSS")
    with torch.device("meta"):
        model = build()
    job.parallelize(model, **source)
    note(job.run_dir, "peaks", status_bytes("self", "VmHWM") - idle)


def measure(folder: Path) -> Iterator[str]:
    with torch.device("meta"):
        sizes = [parameter.nbytes for parameter in build().parameters()]
    share, largest = sum(sizes) / TP, max(sizes)
    weights = folder / "weights"
    saver = multiprocessing.get_context("fork").Process(
        target=lambda: build().save_pretrained(weights, max_shard_size="400MB")
    )
    saver.start()
    saver.join()
    for name, value in (("weights", weights), ("init", True)):
        ntp.run(functools.partial(train, {name: value}), settings(folder / f"by-{name}", 1, TP))
        ratio = (max(notes(folder / f"by-{name}", "peaks")) - largest) / share
        yield (
            f"peak with {name}=, less the largest tensor, over a share of {share / 1e6:.0f} MB: "
            f"{ratio:.2f}; {verdict(ratio, 1.3)}"
        )
