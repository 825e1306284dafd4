"""The fewest stages in which each model fits one GPU short, by `ntp plan`. Nothing is measured."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ntp.config.gpus import GPUS
from ntp.layout.grid import Grid
from ntp.sim.catalogue import MODELS
from ntp.sim.search import need_short, shallowest
from ntp.sim.sizing import Workload

NAMES = ("llama3-8b", "qwen2.5-32b", "llama3-70b", "llama3-405b")
COLUMNS = (("h100", 0), ("h100", 16), ("h200", 0), ("gb200", 0))  # a GPU, and LoRA's rank
SEQ_LEN = 8192


def measure(folder: Path) -> Iterator[str]:
    yield f"stages, and GB on the fullest GPU; bf16, AdamW, {SEQ_LEN} tokens, checkpointing"
    for name in NAMES:
        yield f"{name}: {'; '.join(_cell(name, *column) for column in COLUMNS)}"


def _cell(name: str, gpu: str, rank: int) -> str:
    model, label = replace(MODELS[name], lora=rank), gpu + " LoRA" * bool(rank)
    work = Workload(model, GPUS[gpu], seq_len=SEQ_LEN, checkpointing=True)
    for found in shallowest(work, Grid(2, work.gpu.domain), "keep", 1):
        return f"{label} {found.grid.stages} ({need_short(work, found, 'keep') / 1e9:.0f})"
    return f"{label} does not fit"
