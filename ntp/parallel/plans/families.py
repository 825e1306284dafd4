"""Plans for the transformers architectures that need none from the user."""

import copy
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from ntp import private
from ntp.config.versions import refuse_older
from ntp.errors import UsageError
from ntp.parallel.plans.plan import MLP, Attention, Block, Experts, Layers, Plan, Vocabulary


def _grouped(module: Any, heads: int, kv_heads: int) -> None:
    module.num_key_value_groups = heads // kv_heads


def _phi3(module: Any, heads: int, kv_heads: int) -> None:
    _grouped(module, heads, kv_heads)
    module.num_key_value_heads = kv_heads
    module.config = copy.copy(module.config)  # the model's own must go on describing the whole
    module.config.num_attention_heads = heads


def _gpt2(module: Any, heads: int, kv_heads: int) -> None:
    module.num_heads, module.split_size = heads, heads * module.head_dim


def _decoder(model: Any, base: str) -> list[Block]:
    """Llama and its kin, whose layers are dense or have routed, and perhaps shared, experts."""
    blocks: list[Block] = []
    for index, layer in enumerate(model.base_model.layers):
        name = f"{base}layers.{index}"
        norms = [n for n in ("q_norm", "k_norm") if hasattr(layer.self_attn, n)]
        blocks.append(Attention(f"{name}.self_attn", shared=norms, resize=_grouped))
        if not hasattr(layer.mlp, "experts"):
            blocks.append(MLP(f"{name}.mlp"))
            continue
        blocks.append(Experts(f"{name}.mlp.experts"))
        if hasattr(layer.mlp, "shared_experts"):
            blocks.append(MLP(f"{name}.mlp.shared_experts"))
    return blocks


FAMILIES: dict[str, Callable[[Any, str], list[Block]]] = {
    **dict.fromkeys(
        ("llama", "mistral", "qwen2", "qwen3", "gemma3_text", "mixtral", "glm4_moe"), _decoder
    ),
    "phi3": lambda model, base: [
        Attention(f"{base}layers.*.self_attn", inputs="qkv_proj", resize=_phi3),
        MLP(f"{base}layers.*.mlp", inputs="gate_up_proj"),
    ],
    "gpt2": lambda model, base: [
        Attention(f"{base}h.*.attn", inputs="c_attn", output="c_proj", resize=_gpt2),
        MLP(f"{base}h.*.mlp", inputs="c_fc", output="c_proj"),
    ],
}


def from_transformers(thing: object) -> bool:
    return getattr(thing, "__module__", "").startswith("transformers.")


def refuse_old_transformers(model: nn.Module) -> None:
    """Only if the model has code from it."""
    kinds = {type(module) for module in model.modules()}
    if any(from_transformers(base) for kind in kinds for base in kind.__mro__):
        refuse_older(sys.modules["transformers"])


def unwrap(model: nn.Module) -> nn.Module:
    """The model that a plan's names refer to: the one inside torch's and peft's wrappers."""
    wrapper: Any = (model := private.unwrapped(model))
    if not (type(model).__module__.startswith("peft.") and hasattr(model, "get_base_model")):
        return model
    if wrapper.active_peft_config.peft_type != "LORA":
        raise UsageError(
            f"ntp cannot shard a {type(wrapper.active_peft_config).__name__} adapter: use LoRA."
        )
    return private.unwrapped(wrapper.get_base_model())


def plan_for(model: Any) -> Plan:
    if hasattr(model, "ntp_plan"):
        own: Plan = model.ntp_plan()
        return own
    family = getattr(getattr(model, "config", None), "model_type", None)
    body = private.unwrapped(getattr(model, "base_model", model))
    if family not in FAMILIES or not from_transformers(type(body)):
        raise UsageError(
            f"ntp has no plan for {type(model).__name__}. It knows these transformers models: "
            f"{', '.join(FAMILIES)}. For any other, describe its blocks with ntp.Attention, "
            "ntp.MLP, ntp.Experts and ntp.Vocabulary, try them with ntp.check_plan, and call "
            "job.parallelize(model, plan)."
        )
    if getattr(model.config, "add_cross_attention", False):
        raise UsageError("ntp cannot shard cross-attention: set add_cross_attention=False.")
    names = {module: private.plain_name(name) for name, module in model.named_modules()}
    base = f"{names[model.base_model]}.".lstrip(".")
    head = names.get(model.get_output_embeddings())
    vocabulary = Vocabulary(names[model.get_input_embeddings()], head=head)
    layers = Layers(f"{base}{'h' if family == 'gpt2' else 'layers'}.*")
    return [vocabulary, layers, *FAMILIES[family](model, base)]
