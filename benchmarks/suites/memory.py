"""The memory that `ntp plan` gives, over the peak of live tensors in real jobs on CPUs.

Models have 8 layers at a thirty-second of Llama 3 8B's width and sequence. A job of two replicas
loses a worker; one of a single replica stays healthy. CUDA's peak has never been measured.
"""

import functools
import json
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import ntp
from benchmarks.harness.common import Figure, events, note, notes, settings
from benchmarks.suites.peak import LiveStorage
from ntp.config.gpus import GPUS
from ntp.config.settings import Config, LayoutConfig
from ntp.layout.grid import Grid
from ntp.recipe.llama import Llama, Shape
from ntp.sim.catalogue import from_config
from ntp.sim.sizing import Workload, need_bytes, planner_for

SIZES = {
    **{"vocab_size": 2048, "hidden_size": 128, "intermediate_size": 448, "head_dim": 16},
    **{"num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 4},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3": {},
    "gemma3_text": {},
    "phi3": {},
    "gpt2": {"n_inner": 448} | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    "mixtral": {"num_local_experts": 12, "num_experts_per_tok": 2, "intermediate_size": 128},
    "glm4_moe": {"n_routed_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}
SEQ_LEN, MICRO_BATCH, RANK, KILLED_AT = 256, 2, 4, 2
PAIR = Grid(1, 2)
CHUNK_BYTES = 32 << 10  # the default chunk and bucket, scaled as the tensors are


@dataclass(frozen=True)
class Case:
    family: str = "llama"
    dtype: str = "bfloat16"
    checkpointing: bool = False
    lora: bool = False
    grid: Grid = PAIR
    built_in: bool = False
    split: bool = False
    selective: bool = False

    def __str__(self) -> str:
        words = ["built-in"] * self.built_in + [self.family, self.dtype]
        words += ["checkpointing"] * self.checkpointing + ["LoRA"] * self.lora
        words += ["sequence parallelism"] * self.split + ["selective"] * self.selective
        grid = self.grid
        return ", ".join([*words, f"{grid.replicas} x {grid.stages} x {grid.tp}"])


CASES = [
    Case(grid=Grid(2, 4)),
    Case(checkpointing=True, lora=True, grid=Grid(2, 4)),
    Case(grid=Grid(2, 2, stages=2)),
    Case(checkpointing=True, grid=Grid(1, 2, stages=4)),
    Case(split=True, grid=Grid(2, 4)),
    Case(split=True, selective=True, grid=Grid(1, 4, stages=2)),
    Case(split=True, checkpointing=True),
    Case(selective=True),
    Case(checkpointing=True),
    Case(lora=True),
    *(Case(dtype="float32", checkpointing=x, lora=y) for y in (False, True) for x in (False, True)),
    *(Case(dtype="float32", checkpointing=x, built_in=True) for x in (False, True)),
    *map(Case, FAMILIES),
]


def measure(folder: Path) -> Iterator[Figure]:
    ratios = []
    for index, case in enumerate(CASES):
        for when, ratio in _ratios(case, folder / str(index)).items():
            ratios.append(ratio)
            yield Figure(f"{case}, {when}", ratio, plot="the plan's memory over the measured peak")
    yield Figure("the lowest", min(ratios), at_least=1)
    yield Figure("the highest", max(ratios), at_most=1.1)


def _ratios(case: Case, folder: Path) -> dict[str, float]:
    """For the fullest worker, in a healthy step and from the loss on."""
    _build(case)  # imports its code before any fork
    grid, lost = case.grid, [1] * (case.grid.replicas > 1)
    quiet = ["snapshot.every=0", "checkpoint.every=0", "stragglers.steps=0", "power.driver=none"]
    sizes = [f"reshard.chunk_bytes={CHUNK_BYTES}", f"sync.bucket_bytes={CHUNK_BYTES}"]
    shape = [*settings(folder, grid.replicas, grid.tp), f"layout.stages={grid.stages}"]
    shape.append(f"layout.sequence_parallel={case.split}")
    kills = [f"faults.inject=[{{kind: kill, worker: {w}, step: {KILLED_AT}}}]" for w in lost]
    stays_out = "recovery.rejoin_after_s=null"
    ntp.run(functools.partial(_train, case), [*shape, *quiet, *sizes, *kills, stays_out])

    model = replace(from_config(json.loads(_config(case).to_json_string())), lora=RANK * case.lora)
    passes = SEQ_LEN, MICRO_BATCH, case.checkpointing
    work = Workload(model, GPUS["h100"], case.dtype, _samples(case), *passes)
    work = replace(work, sequence_parallel=case.split, selective_recomputation=case.selective)
    config = Config(layout=LayoutConfig(grid.replicas, grid.tp, stages=grid.stages))
    config.reshard.chunk_bytes = config.sync.bucket_bytes = CHUNK_BYTES
    planner, peaks = planner_for(work, config), notes(folder, "peaks")
    ratios = {"healthy": need_bytes(planner) / max(x for step, x in peaks if step < KILLED_AT)}
    if lost:
        assert min(events(folder, "step")[-1]["degrees"]) == grid.tp - 1, "no worker was lost"
        ratios["one short"] = need_bytes(planner, lost) / max(x for _, x in peaks)
    return ratios


def _samples(case: Case) -> int:
    """For a replica: enough to fill its pipeline, even when it is damaged."""
    return MICRO_BATCH * (case.grid.stages + 1)


def _config(case: Case) -> Any:
    import transformers

    sizes = SIZES | FAMILIES.get(case.family, {})
    if case.family == "gpt2":
        sizes = {k: x for k, x in sizes.items() if k not in ("num_key_value_heads", "head_dim")}
    return transformers.AutoConfig.for_model(case.family, **sizes, use_cache=False)


def _build(case: Case) -> torch.nn.Module:
    import peft
    import transformers

    if case.built_in:
        model = from_config({"model_type": "llama", **SIZES})
        sizes = model.vocab, model.hidden, model.layers, model.heads, model.kv_heads, model.channels
        return Llama(Shape(*sizes), case.checkpointing)
    dtype = getattr(torch, case.dtype)
    module = transformers.AutoModelForCausalLM.from_config(_config(case), dtype=dtype)
    if case.checkpointing:
        module.gradient_checkpointing_enable()
    if case.lora:
        module = peft.get_peft_model(module, peft.LoraConfig(r=RANK, target_modules="all-linear"))
    return module


def _train(case: Case, job: ntp.Job) -> None:
    replicas, ids = case.grid.replicas, torch.randint(SIZES["vocab_size"], (32, SEQ_LEN))
    data = [{"input_ids": row, "labels": row} for row in ids.numpy()]
    with LiveStorage() as storage:
        model = job.parallelize(_build(case))
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
        batch = {"global_batch": replicas * _samples(case), "micro_batch": MICRO_BATCH}
        for step in job.steps(data, optimizer, count=KILLED_AT + (replicas > 1), **batch):
            if step.index == 0:
                storage.peak = storage.live  # the whole model has gone
            with step:
                for inputs in step.batches:
                    with ntp.selective_recomputation() if case.selective else nullcontext():
                        loss = model(**inputs).loss
                    step.backward(loss)
            if step.committed:
                note(job.run_dir, "peaks", (step.index, storage.peak))
