"""Models by name, and from a Hugging Face config.json.

The commonest families are read from their sizes, which is quick and needs neither torch nor
transformers. Any other config, and one that leaves a size out, goes to `ntp.sim.built`.
"""

import contextlib
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ntp.errors import UsageError
from ntp.sim.models import Model

MODELS = {
    "tiny": Model(256, 64, 2, 8, 8, 224),
    "small": Model(256, 512, 4, 8, 8, 1536),
    "1b": Model(256, 2048, 16, 32, 8, 8192),
    "llama3-8b": Model(128_256, 4096, 32, 32, 8, 14_336),
    "qwen2.5-32b": Model(152_064, 5120, 64, 40, 8, 27_648, family="qwen2", qkv_bias=True),
    "llama3-70b": Model(128_256, 8192, 80, 64, 8, 28_672),
    "llama3-405b": Model(128_256, 16_384, 126, 128, 8, 53_248),
    # The NTP paper's width, depth and heads. The channels are chosen to make up its 480B.
    "paper-480b": Model(128_256, 20_480, 100, 128, 128, 49_920),
}
MAX_BYTES, MAX_LAYERS, MAX_EXPERTS, MAX_SIZE = 1 << 20, 512, 1 << 16, 1 << 24

# What each family means by a key that is left out, where that is not what Llama means.
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8},
    "qwen2": {"num_key_value_heads": 32},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
    "gemma3_text": {"num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True},
    "mixtral": {"num_key_value_heads": 8},
    "glm4_moe": {"num_key_value_heads": 8, "first_k_dense_replace": 1, "n_shared_experts": 1},
    "phi3": {},
    "gpt2": {"tie_word_embeddings": True, "n_positions": 1024},
}


def find_model(name: str) -> Model:
    """A preset, a config.json, or a folder that has one."""
    if name.lower() in MODELS:
        return MODELS[name.lower()]
    try:
        path = Path(name).expanduser()
        with (path / "config.json" if path.is_dir() else path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, RuntimeError) as error:
        raise UsageError(
            f"The model {name} is no preset, and has no config.json to read "
            f"({getattr(error, 'strerror', error)}). Give the path of one, or one of: "
            f"{', '.join(MODELS)}."
        ) from None
    try:
        if len(data) > MAX_BYTES:
            raise UsageError(f"it is larger than {MAX_BYTES >> 20} MiB. Give the config.json.")
        return from_config(json.loads(data))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read the model {name}: it is not valid JSON ({error}).") from None
    except UsageError as error:
        raise UsageError(f"Cannot read the model {name}: {error}") from None


def from_config(given: Any) -> Model:
    family = given.get("model_type") if isinstance(given, dict) else None
    if not isinstance(family, str):
        raise UsageError(f"its model_type is {str(family)[:40]}. Give a model's config.json.")
    if family in _DEFAULTS:
        with contextlib.suppress(_SizeLeftOut):
            return _from_sizes(given)
    _check_counts(given)
    try:
        from ntp.sim import built

        config = built.completed(given)
    except ImportError:
        raise UsageError(
            f"its defaults and its structure, as a {family[:40]}, come from transformers. Run pip "
            'install ".[transformers]" in the checkout.'
        ) from None
    text = config.get_text_config()
    if text.model_type not in _DEFAULTS:
        return built.measure(config)
    if text is config:
        return _from_sizes(config.to_dict())
    whole = built.measure(config)
    return replace(_from_sizes(text.to_dict()), tied=whole.tied, beside=whole.beside)


class _SizeLeftOut(UsageError):
    """transformers has a default for it."""


def _check_counts(config: dict[str, Any]) -> None:
    """Before transformers makes a list or a module for each."""
    for key, value in config.items():
        most = MAX_LAYERS if re.search("layers?$|^depth$", key) else MAX_EXPERTS
        if isinstance(value, dict):
            _check_counts(value)
        elif type(value) is int and re.search("layers?$|^depth$|experts$", key) and value > most:
            raise UsageError(f"{key[:40]} is {value}: it must be a whole number, 1 to {most:,}.")


def _from_sizes(given: dict[str, Any]) -> Model:
    family = given["model_type"]
    config = {**_DEFAULTS[family], **given}

    def size(key: str, default: int | None = None, least: int = 1, most: int = MAX_SIZE) -> int:
        if (value := config.get(key)) is None and default is not None:
            return default
        if key not in config:
            raise _SizeLeftOut(f"{key} is missing.")
        if type(value) is not int or not least <= value <= most:
            found = repr(value)[:40]
            raise UsageError(f"{key} is {found}: it must be a whole number, {least} to {most:,}.")
        return value

    def flag(key: str, *families: str) -> bool:
        if (value := config.get(key)) not in (None, True, False):
            raise UsageError(f"{key} is {repr(value)[:40]}: it must be true or false.")
        return bool(value) and family in (families or _DEFAULTS)

    gpt2 = family == "gpt2"
    hidden = size("n_embd" if gpt2 else "hidden_size")
    heads = size("n_head" if gpt2 else "num_attention_heads", most=hidden)
    kv_heads = heads if gpt2 else size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise UsageError(f"its {heads} heads are no multiple of num_key_value_heads={kv_heads}.")
    channels = size("n_inner", 4 * hidden) if gpt2 else size("intermediate_size")
    experts: dict[str, Any] = {}
    if family == "mixtral":
        experts = {"experts": size("num_local_experts"), "expert_channels": channels}
    if family == "glm4_moe":
        width = size("moe_intermediate_size")
        experts = {
            "experts": size("n_routed_experts"),
            "expert_channels": width,
            "shared_channels": width * size("n_shared_experts", least=0),
            "dense_layers": size("first_k_dense_replace", least=0),
        }
    biased = gpt2 or flag("attention_bias", "llama", "qwen3", "gemma3_text")
    return Model(
        size("vocab_size"),
        hidden,
        size("n_layer" if gpt2 else "num_hidden_layers", most=MAX_LAYERS),
        heads,
        kv_heads,
        channels,
        flag("tie_word_embeddings"),
        family,
        head_dim=0 if gpt2 else size("head_dim", 0),
        qkv_bias=biased or family == "qwen2" or flag("attention_bias", "glm4_moe"),
        output_bias=biased,
        mlp_bias=gpt2 or flag("mlp_bias", "llama"),
        qk_norm=family in ("qwen3", "gemma3_text") or flag("use_qk_norm", "glm4_moe"),
        positions=size("n_positions") if gpt2 else 0,
        active_experts=size("num_experts_per_tok", most=experts["experts"]) if experts else 0,
        **experts,
    )
