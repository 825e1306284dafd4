"""Initial values for peft's LoRA adapters, as their configs ask."""

from typing import Any

from ntp import private
from ntp.errors import UsageError
from ntp.parallel.model import ShardedModel
from ntp.parallel.weights import meta_loads

_DRAWN = (True, False, "gaussian")  # each of an adapter's tensors by itself
_KEEP_THE_BASE = (*_DRAWN, "orthogonal", "eva", "nora")


def check_adapters(model: ShardedModel, fills_base: bool, loaded: set[int]) -> None:
    """`loaded` has the ids of the tensors whose values the script has given."""
    for layer in _layers(model):
        for name, down in layer.lora_A.items():
            config = _configs(model)[name]
            kind, unset = config.init_lora_weights, down.weight.is_meta
            unset = unset and id(down.weight) not in loaded
            if (unset and kind not in _DRAWN) or (fills_base and kind not in _KEEP_THE_BASE):
                raise UsageError(
                    f"init_lora_weights={kind!r} needs whole, real weights. Load the base with "
                    "from_pretrained, and give job.parallelize no weights= or init=. Or use True."
                )
            unseen = not meta_loads.was_watched(down) and private.was_read_from_json(config)
            if unset and (unseen or private.was_loaded_by_transformers(down.weight)):
                raise UsageError(
                    f"The adapter {name!r} was loaded onto the meta device before ntp.run or by "
                    "load_adapter, which dropped its weights. Call PeftModel.from_pretrained "
                    "inside train."
                )


def reset_adapters(model: ShardedModel, layer: Any) -> None:
    for name in layer.lora_A:
        layer.lora_A[name].reset_parameters()
        layer.lora_B[name].reset_parameters()
        if (kind := _configs(model)[name].init_lora_weights) in _DRAWN:
            layer.reset_lora_parameters(name, kind)


def _layers(model: ShardedModel) -> list[Any]:
    return [module for module in model.module.modules() if hasattr(module, "reset_lora_parameters")]


def _configs(model: ShardedModel) -> dict[str, Any]:
    holders = (module for module in model.module.modules() if hasattr(module, "peft_config"))
    configs: Any = next(holders).peft_config
    return dict(configs)
