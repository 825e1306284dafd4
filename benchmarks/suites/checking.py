"""The start-up check of a derived plan, for models at their full sizes on the meta device."""

import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.harness.common import Figure
from ntp.parallel.checked import checked_plan

FAMILIES = (
    *("qwen3_moe", "deepseek_v3", "gpt_oss", "llama4_text", "olmo2", "olmo3", "gemma2", "granite"),
    *("smollm3", "qwen3_next", "gemma3", "llava"),
)
TARGET_S = 5


def measure(folder: Path) -> Iterator[Figure | str]:
    import transformers

    slowest_read = 0.0
    for family in FAMILIES:
        config = transformers.AutoConfig.for_model(family)
        sees = config.get_text_config() is not config
        auto = (
            transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        )
        with torch.device("meta"):
            model = auto.from_config(config)
        times = []
        for _ in range(2):  # the first worker, and a replacement
            start = time.perf_counter()
            checked_plan(model, folder=folder)
            times.append(time.perf_counter() - start)
        slowest_read = max(slowest_read, times[1])
        yield Figure(f"seconds to check {family}", times[0], at_most=TARGET_S)
    yield f"a replacement, which reads the verdict, takes at most {slowest_read:.2f} s"
