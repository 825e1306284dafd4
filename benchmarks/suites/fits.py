"""The fewest stages in which each model fits one GPU short, by `ntp plan`. Nothing is measured."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ntp.config.gpus import GPUS
from ntp.layout.grid import Grid
from ntp.sim.catalogue import MODELS
from ntp.sim.search import flag, need_short, shallowest
from ntp.sim.sizing import Workload

NAMES = ("llama3-8b", "qwen2.5-32b", "llama3-70b", "llama3-405b")
# A GPU, LoRA's rank, and whether split tokens and selective recomputation replace checkpointing.
COLUMNS = (("h100", 0, False), ("h100", 0, True), ("h100", 16, False))
COLUMNS += (("h200", 0, False), ("gb200", 0, False))
SEQ_LEN = 8192


def measure(folder: Path) -> Iterator[str]:
    yield f"stages, and GB on the fullest GPU; bf16, AdamW, {SEQ_LEN} tokens, checkpointing"
    for name in NAMES:
        yield f"{name}: {'; '.join(_cell(name, *column) for column in COLUMNS)}"


def _cell(name: str, gpu: str, rank: int, lean: bool) -> str:
    model, label = replace(MODELS[name], lora=rank), gpu + " LoRA" * bool(rank) + " lean" * lean
    work = Workload(model, GPUS[gpu], seq_len=SEQ_LEN, checkpointing=not lean)
    work = replace(work, sequence_parallel=lean, selective_recomputation=lean)
    for found in shallowest(work, Grid(2, work.gpu.domain), "keep", 1)[:1]:
        label += "".join(f" {flag(x)}" for x in found.savings if not getattr(work, x))
        return f"{label} {found.grid.stages} ({need_short(work, found, 'keep') / 1e9:.0f})"
    return f"{label} does not fit"
