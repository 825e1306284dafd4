"""Tiny models of families whose plans are derived and checked at start-up, and data for them."""

import torch
import transformers

from tests.support.parity import randomized, tokens

IMAGE = 66  # the token that stands for a patch
_COMMON = {
    **{"vocab_size": 67, "hidden_size": 20, "intermediate_size": 22, "num_hidden_layers": 2},
    **{"num_attention_heads": 10, "num_key_value_heads": 2, "head_dim": 4},
    **{"pad_token_id": 5, "bos_token_id": 1, "eos_token_id": 2},
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 6, "experts_implementation": "eager"}
_WINDOWS = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
TEXT = {
    "qwen3_moe": {"num_experts": 5, "mlp_only_layers": [0], **_EXPERTS},
    "deepseek_v3": {
        **{"num_attention_heads": 5, "num_key_value_heads": 5, "attention_bias": True},
        **{"q_lora_rank": 7, "kv_lora_rank": 6, "qk_rope_head_dim": 4, "qk_nope_head_dim": 2},
        **{"v_head_dim": 3, "first_k_dense_replace": 1},
        **{"n_routed_experts": 8, "n_group": 2, "topk_group": 1, **_EXPERTS},
    },
    "gpt_oss": {"num_local_experts": 5, "intermediate_size": 24, **_EXPERTS, **_WINDOWS},
    "llama4_text": {
        **{"num_local_experts": 5, "intermediate_size_mlp": 26, "interleave_moe_layer_step": 2},
        **{"attention_chunk_size": 4, "no_rope_layers": [1, 0]},
    },
    "olmo2": {"attention_bias": True},
    "olmo3": _WINDOWS,
    "gemma2": {**_WINDOWS, "attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "granite": {"logits_scaling": 3.0, "residual_multiplier": 0.5, "embedding_multiplier": 2.0},
    "smollm3": {"no_rope_layers": [1, 0]},
    "qwen3_next": {
        **{"layer_types": ["linear_attention", "full_attention"], "head_dim": 8},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
        **{"linear_key_head_dim": 4, "linear_value_head_dim": 6},
        **{"num_experts": 5, "shared_expert_intermediate_size": 9, **_EXPERTS},
    },
    "minicpm3": {
        "num_key_value_heads": 10,
        "q_lora_rank": 7,
        "kv_lora_rank": 6,
        "qk_rope_head_dim": 4,
    },
    "cohere": {"use_qk_norm": True, "hidden_size": 40},
}
_VISION = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
_VISION |= {"num_hidden_layers": 2, "image_size": 4, "patch_size": 2}
WITH_IMAGES = {
    "gemma3": {
        "text_config": _COMMON | _WINDOWS,
        "vision_config": _VISION | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
    },
    "llava": {"text_config": _COMMON, "vision_config": _VISION, "image_seq_length": 4},
}


def config(family, **changes):
    if family in WITH_IMAGES:
        options = {k: dict(x) if isinstance(x, dict) else x for k, x in WITH_IMAGES[family].items()}
        return transformers.AutoConfig.for_model(
            family, image_token_index=IMAGE, **options, **changes
        )
    return transformers.AutoConfig.for_model(family, **(_COMMON | TEXT.get(family, {}) | changes))


def builder(family, dtype=torch.float64, **changes):
    def build():
        return randomized(auto.from_config(config(family, **changes)), dtype)

    sees = family in WITH_IMAGES
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    build()  # imports its code before any fork
    return build


def samples(family):
    """With an image in each, at different places, for a model that takes them."""
    if family not in WITH_IMAGES:
        return tokens()
    data, random = tokens(vocab=IMAGE), torch.Generator().manual_seed(2)
    for index, sample in enumerate(data):
        patches = slice(index % 3, index % 3 + 4)
        sample["input_ids"][patches], sample["labels"][patches] = IMAGE, -100
        sample["pixel_values"] = torch.randn(3, 4, 4, generator=random, dtype=torch.float64)
        if family == "gemma3":
            sample["token_type_ids"] = (sample["input_ids"] == IMAGE).long()
    return data
