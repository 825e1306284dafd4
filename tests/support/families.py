"""Tiny stock transformers models, with head and expert counts that small degrees do not divide."""

import peft
import tokenizers
import torch
import transformers
from torch.utils.data import default_collate

from ntp.layout.grid import Grid
from ntp.parallel.model import ShardedModel
from ntp.parallel.weights.filling import source_for
from tests.support.parity import Case, randomized

_COMMON = {
    "vocab_size": 67,
    "hidden_size": 20,
    "intermediate_size": 22,
    "num_hidden_layers": 1,
    "num_attention_heads": 10,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "pad_token_id": 5,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "eager"}  # grouped_mm lacks float64
OPTIONS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 3},
    "qwen2": {},
    "qwen3": {"num_attention_heads": 2},
    "gemma3_text": {
        "num_hidden_layers": 2,
        "sliding_window": 3,
        "layer_types": ["sliding_attention", "full_attention"],
        "final_logit_softcapping": 2.0,
    },
    "phi3": {},
    "gpt2": {"n_inner": 22, "num_attention_heads": 5, "n_positions": 16}
    | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    "mixtral": {"num_local_experts": 5, **_EXPERTS},
    "glm4_moe": {
        "num_hidden_layers": 2,  # a dense one, and one with experts
        "n_routed_experts": 7,
        "moe_intermediate_size": 6,
        "first_k_dense_replace": 1,
        "use_qk_norm": True,
        "attention_bias": True,
        **_EXPERTS,
    },
}


def config(family, **changes):
    options = {**_COMMON, **OPTIONS[family], **changes}
    if family == "gpt2":
        for name in ("num_key_value_heads", "head_dim", "intermediate_size"):
            del options[name]
    return transformers.AutoConfig.for_model(family, **options)


def builder(family, dtype=torch.float64, **changes):
    def build():
        return randomized(transformers.AutoModelForCausalLM.from_config(settings), dtype)

    settings = config(family, **changes)
    build()  # imports its code before any fork
    return build


class SameMicroBatches(Case):
    """The load-balancing loss couples the samples of a micro-batch, so each has one."""

    def reference_loss(self, model, samples, index, run):
        batches = [default_collate([sample]) for sample in samples]
        counts = [(batch["labels"][:, 1:] != -100).sum() for batch in batches]
        losses = [model(**batch).loss * n for batch, n in zip(batches, counts, strict=True)]
        return sum(losses) / sum(counts)


def with_lora(model, targets="all-linear", **options):
    settings = peft.LoraConfig(r=3, target_modules=targets, task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(model, settings)


def on_meta(build):
    def built():
        with torch.device("meta"):
            return build()

    return built


def filled(build, tp=1, weights=None, init=None, plan=None, warn=print):
    """Each worker's model, merged back into one state dict."""
    merged = {}
    for worker in range(tp):
        model = ShardedModel(on_meta(build)(), plan, Grid(1, tp), torch.device("cpu"), warn=warn)
        share = model.geometry.built_by(worker).weights
        model.shard(share, source_for(model, share, weights, init, seed=0))
        for entry in model.entries:
            placement = entry.placement
            whole = merged.setdefault(entry.name, torch.full(placement.shape, torch.nan).double())
            placement.copy(whole, placement.whole, entry.tensor, placement.cut(share))
    return merged, model.module


def stock(family, **changes):
    settings = config(family, **changes)
    return lambda: transformers.AutoModelForCausalLM.from_config(settings)


def tokenizer():
    """Of the words w0 to w59, from the id 3 on."""
    words = ["<unk>", "<s>", "</s>", *(f"w{index}" for index in range(60))]
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
