"""The built-in trainer's settings, beside the runtime's."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from ntp.config.rules import at_least, checked, one_of, positive, require
from ntp.config.settings import Config, LayoutConfig, check_batch
from ntp.errors import UsageError


def _fraction(default: float) -> Any:
    return checked(default, lambda part: 0 <= part < 1, "from 0 to below 1")


def check_stages(layout: LayoutConfig, layers: int, model: str) -> None:
    """What `job.parallelize` would refuse in the workers, for a model with that many layers."""
    has = f"{model} has {layers} layer{'s' * (layers != 1)}"
    if layout.stages > layers:
        raise UsageError(
            f"layout.stages={layout.stages}, but {has}, and each stage needs one. Set "
            f"layout.stages to {layers} or less."
        )
    if layout.stage_layers and (total := sum(layout.stage_layers)) != layers:
        raise UsageError(
            f"layout.stage_layers={layout.stage_layers} adds up to {total}, but {has}. Correct it, "
            "or leave it out for a cut that is balanced by cost."
        )


@dataclass
class ModelConfig:
    name: str | None = None  # a Hugging Face folder or hub name, in place of the built-in Llama
    pretrained: bool = True
    attention: str | None = None  # transformers' attn_implementation
    hidden: int = positive(64)
    layers: int = positive(2)
    heads: int = positive(8)
    kv_heads: int = positive(8)
    channels: int = positive(224)
    vocab: int | None = positive(None)
    tied: bool = False
    bias: bool = False
    dtype: str = one_of("float32", "bfloat16", "float64", default="float32")
    autocast: bool = False
    checkpointing: bool = False
    selective_recomputation: bool = False

    def validate(self) -> None:
        even = self.hidden % (2 * self.heads) == 0
        require(even, "model.hidden", self.hidden, f"an even multiple of model.heads={self.heads}")
        grouped = self.heads % self.kv_heads == 0
        require(grouped, "model.kv_heads", self.kv_heads, f"a divisor of model.heads={self.heads}")
        fits = not self.autocast or self.dtype == "float32"
        require(fits, "model.dtype", self.dtype, "float32 with model.autocast=true")
        chosen = self.name is not None or self.attention in (None, "sdpa")
        require(chosen, "model.attention", self.attention, "sdpa or null without model.name")
        one = not (self.checkpointing and self.selective_recomputation)
        wanted = "false with model.checkpointing=true, which recomputes everything"
        require(one, "model.selective_recomputation", self.selective_recomputation, wanted)


@dataclass
class DataConfig:
    path: str | None = None
    field: str = "text"
    tokenizer: str | None = None
    token_dtype: str = one_of("uint8", "uint16", "uint32", "int32", "int64", default="uint16")
    seq_len: int = at_least(2, 64)
    validation: float = _fraction(0.0)
    cache_dir: str | None = None
    weights: list[float] = dataclasses.field(default_factory=list)  # for the entries of `path`
    position_ids: bool = False

    def validate(self) -> None:
        sound = all(0 <= weight < math.inf for weight in self.weights) and any(self.weights)
        require(sound or not self.weights, "data.weights", self.weights, "0 or more, and not all 0")


@dataclass
class OptimConfig:
    name: str = one_of("adamw", "sgd", default="adamw")
    lr: float = at_least(0, 3e-3)
    weight_decay: float = at_least(0, 0.1)
    beta1: float = _fraction(0.9)  # SGD's momentum
    beta2: float = _fraction(0.95)
    warmup_steps: int = at_least(0, 10)
    final_lr_ratio: float = at_least(0, 0.1)
    clip: float | None = positive(1.0)


@dataclass
class LoopConfig:
    steps: int = positive(100)
    global_batch: int = 16
    micro_batch: int = 16
    log_every: int = positive(10)
    eval_every: int = positive(100)
    save: bool = True
    verify: bool = False
    epochs: float | None = positive(None)  # either takes the place of `steps`
    tokens: float | None = positive(None)
    first_batch: int = positive(1)
    ramp_steps: int = at_least(0, 0)

    def validate(self) -> None:
        one = self.epochs is None or self.tokens is None
        require(one, "train.tokens", self.tokens, f"null with train.epochs={self.epochs}")
        used = self.ramp_steps > 0 or self.first_batch == 1
        require(used, "train.ramp_steps", 0, f"above 0 with train.first_batch={self.first_batch}")


@dataclass
class TrainConfig(Config):
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    train: LoopConfig = field(default_factory=LoopConfig)

    def validate(self) -> None:
        super().validate()
        loop = self.train
        check_batch(loop.global_batch, loop.micro_batch, self.layout.replicas, "train.")
        if self.model.name is None:
            check_stages(self.layout, self.model.layers, "the built-in Llama (model.layers)")
        if loop.epochs is None and loop.tokens is None:
            self.check_faults()
        if loop.verify:
            policy, dtype, name = self.batch.policy, self.model.dtype, self.model.name
            require(policy == "keep", "batch.policy", policy, "keep with train.verify=true")
            require(dtype == "float64", "model.dtype", dtype, "float64 with train.verify=true")
            require(name is None, "model.name", name, "null with train.verify=true")

    def check_faults(self) -> None:
        """Once the count of steps is known."""
        for index, fault in enumerate(self.faults.inject):
            key, steps = f"faults.inject[{index}].step", self.train.steps
            require((fault.step or 0) < steps, key, fault.step, f"below train.steps={steps}")
