"""What fits one domain less a GPU, by the planner. Nothing is measured, and nothing allocated."""

from collections.abc import Iterator
from pathlib import Path

import torch

from ntp.layout.grid import Grid
from ntp.layout.planner import Planner
from ntp.parallel.model import ShardedModel
from ntp.state.live.holdings import Holdings
from ntp.state.live.optimizer import ShardedOptimizer

# hidden, channels, layers, heads, vocabulary; each has 8 KV heads of size 128
MODELS = {
    "8B": (4096, 14_336, 32, 32, 128_256),
    "32B": (5120, 27_648, 64, 40, 152_064),
    "70B": (8192, 28_672, 80, 64, 128_256),
    "405B": (16_384, 53_248, 126, 128, 128_256),
}
DOMAINS = {"8 x 80 GB": (8, 80e9), "72 x 186 GB": (72, 186e9)}


def peak_bytes(sizes: tuple[int, ...], tp: int, lora: bool) -> int:
    import peft
    import transformers

    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    config = transformers.LlamaConfig(
        **dict(zip((*names, "vocab_size"), sizes, strict=True)), num_key_value_heads=8
    )
    with torch.device("meta"):
        module = transformers.LlamaForCausalLM(config)
        if lora:
            adapter = peft.LoraConfig(r=16, target_modules="all-linear")
            module = peft.get_peft_model(module.bfloat16(), adapter)
    model = ShardedModel(module, None, Grid(1, tp), torch.device("meta"))
    model.shard(model.geometry.home[0])
    optimizer = torch.optim.AdamW([{"params": []}])
    trainer = ShardedOptimizer(model, optimizer, None, {})
    trainer.states_per_element = 2  # AdamW's moments; a trial cannot run on the meta device
    planner = Planner(model.geometry, 1, memory=Holdings(trainer).memory(2**62, 32 << 20))
    held = {worker: model.geometry.built_by(worker) for worker in range(1, tp)}
    return planner.peak_bytes(
        planner.layout({w: model.geometry.grid.seats[w] for w in held}, held).groups[0], held
    )


def measure(folder: Path) -> Iterator[str]:
    yield "GB on the fullest GPU with one lost, before activations; full is fp32 with AdamW"
    for name, sizes in MODELS.items():
        cells = []
        for domain, (tp, limit) in DOMAINS.items():
            for kind in ("full", "LoRA"):
                peak = peak_bytes(sizes, tp, kind == "LoRA")
                cells.append(f"{domain} {kind} {peak / 1e9:.0f}{'' if peak <= limit else ' (no)'}")
        yield f"{name}: {'; '.join(cells)}"
