"""The two kinds of model that `ntp train` takes: the built-in Llama, and a Hugging Face one."""

import contextlib
import copy
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import ntp
from ntp import UsageError
from ntp.recipe.corpus import Tokenizer
from ntp.recipe.llama import Llama, Shape
from ntp.recipe.settings import TrainConfig, check_stages
from ntp.recipe.sources import Sources


class BuiltIn:
    """The built-in Llama, at the sizes in the settings."""

    def __init__(self, config: TrainConfig, sources: Sources) -> None:
        self._settings = config.model
        name = config.data.tokenizer
        self.tokenizer = Tokenizer() if name is None else _tokenizer(sources, name)
        self.vocab = config.model.vocab or self.tokenizer.size
        self.forward_options: dict[str, Any] = {}

    def build(self) -> Llama:
        s = self._settings
        sizes = (self.vocab, s.hidden, s.layers, s.heads, s.kv_heads, s.channels)
        model = Llama(Shape(*sizes, tied=s.tied, bias=s.bias), s.checkpointing)
        return model.to(getattr(torch, s.dtype))

    def parallelize(self, job: ntp.Job, whole: bool) -> Llama:
        """With `whole`, every worker builds the very model that a plain process would."""
        if whole:
            return job.parallelize(self.build())
        with torch.device("meta"):
            model = self.build()
        return job.parallelize(model, init=Llama.init_weights)

    def save(self, model: Any, weights: dict[str, Tensor], folder: Path) -> None:
        from safetensors.torch import save_file

        if self._settings.tied:
            weights = {name: value for name, value in weights.items() if name != "lm_head.weight"}
        save_file(weights, folder / "model.safetensors")
        if self.tokenizer.inner is not None:
            self.tokenizer.inner.save_pretrained(folder)


class HuggingFace:
    """A transformers model. Its constructor fetches and imports all that the workers need."""

    def __init__(self, config: TrainConfig, sources: Sources) -> None:
        self._settings, self._sources = config.model, sources
        self._name = os.path.expanduser(config.model.name or "")
        library = _transformers("model.name")
        self._config = sources.load(library.AutoConfig, self._name, "model.name")
        self.forward_options: dict[str, Any] = {"use_cache": False}
        self.vocab: int = self._config.get_text_config().vocab_size
        limit = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        if limit is not None and config.data.seq_len > limit:
            raise UsageError(
                f"data.seq_len={config.data.seq_len} is more than the {limit} positions of "
                f"{self._name}. Lower it."
            )
        if layers := getattr(self._config.get_text_config(), "num_hidden_layers", None):
            check_stages(config.layout, layers, self._name)
        self._tokenizer_name = config.data.tokenizer or self._name
        self._tokenizer: Tokenizer | None = None
        if config.data.tokenizer is not None:
            self._tokenizer = _tokenizer(sources, self._tokenizer_name)
        try:
            self.build()
        except ValueError:
            raise UsageError(f"model.name={self._name} is no causal language model.") from None

    @property
    def tokenizer(self) -> Tokenizer:
        """Loaded on demand, since files of token ids need none."""
        if self._tokenizer is None:
            self._tokenizer = _tokenizer(self._sources, self._tokenizer_name)
        return self._tokenizer

    def build(self, attention: str | None = None) -> Any:
        """A vision-language model is built whole, so that it is saved whole. Only text trains."""
        library, dtype = _transformers("model.name"), getattr(torch, self._settings.dtype)
        sees = type(self._config) in library.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        sees = sees and self._config.get_text_config() is not self._config
        auto = library.AutoModelForImageTextToText if sees else library.AutoModelForCausalLM
        chosen = {"text_config": attention} if sees else attention
        options = {"attn_implementation": chosen} if attention else {}
        with torch.device("meta"):
            model = auto.from_config(copy.deepcopy(self._config), dtype=dtype, **options)
        if sees:
            text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
            for parameter in set(model.parameters()) - text:
                parameter.requires_grad_(False)
        return model

    def parallelize(self, job: ntp.Job, whole: bool) -> Any:
        attention = self._settings.attention
        if job.device.type == "cpu" and re.search("flash|flex", attention or ""):
            raise UsageError(f"model.attention={attention} trains only on GPUs. Use sdpa or eager.")
        try:
            model = self.build(attention).train()
        except (ImportError, ValueError) as error:
            raise UsageError(f"model.attention={attention} cannot be used: {error}") from None
        if self._settings.checkpointing:
            model.gradient_checkpointing_enable()
        if self._settings.pretrained:
            return job.parallelize(model, weights=self._name)
        return job.parallelize(model, init=True)

    def save(self, model: Any, weights: dict[str, Tensor], folder: Path) -> None:
        model.save_pretrained(folder, state_dict=weights)
        with contextlib.suppress(UsageError):  # a model that is trained on token ids may have none
            self.tokenizer.inner.save_pretrained(folder)


def _transformers(key: str) -> Any:
    try:
        import transformers
    except ImportError:
        raise UsageError(
            f'{key} needs transformers: run pip install ".[transformers]" in the checkout.'
        ) from None
    return transformers


def _tokenizer(sources: Sources, name: str) -> Tokenizer:
    key = "data.tokenizer"
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")  # the workers never use it
    inner = sources.load(_transformers(key).AutoTokenizer, name, key)
    if len(inner) <= len(inner.all_special_ids):  # what transformers makes of missing files
        raise UsageError(f"{name} has no tokenizer. Name one in {key}.")
    return Tokenizer(inner)
