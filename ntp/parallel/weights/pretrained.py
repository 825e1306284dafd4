"""Matches a saved model's tensors to a model's, and reads a worker's units of each."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ntp import private
from ntp.errors import UsageError
from ntp.layout import ranges
from ntp.parallel.model import ShardedModel
from ntp.parallel.plans.families import from_transformers, is_pretrained
from ntp.parallel.plans.placement import Cut
from ntp.parallel.plans.registry import Entry
from ntp.parallel.weights.conversions import Conversions
from ntp.parallel.weights.files import settings_beside
from ntp.parallel.weights.stored import UNQUANTIZE, StoredTensors

# transformers stacks a layer's experts in memory, and stores each by itself, under older names.
_EXPERT_PARTS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "up_proj": [("up_proj",)],
    "down_proj": [("down_proj",), ("w2",)],
}
_OF_PEFT = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
# Buffers that older versions stored, and the scales of quantized activations.
_NO_WEIGHTS = (
    r"inv_freq$|attn\.(masked_)?bias$|position_ids$|\.(input|activation|[kv]+)_scale(_ub)?$"
)


class Pretrained:
    """The files that `weights=` names. Whatever of them the model would not get is reported."""

    def __init__(self, weights: str | os.PathLike[str], model: ShardedModel) -> None:
        self._model, root = model, model.root
        quantization = getattr(getattr(root, "config", None), "quantization_config", None)
        self._stored = StoredTensors(weights, quantization)
        self._prefix = f"{getattr(root, 'base_model_prefix', '')}."
        self._names: dict[int, list[str]] = {}
        for name, tensor in root.state_dict(keep_vars=True).items():
            self._names.setdefault(id(tensor), []).append(name)
        own = set(self._spellings(name for names in self._names.values() for name in names))
        self._conversions = Conversions(root if is_pretrained(root) else None, self._stored, own)
        self._check_unused()
        self._check_layers()
        names_a_file = os.path.isfile(os.path.expanduser(weights))
        has_adapter = getattr(model.module, "peft_config", None)
        if not (names_a_file or has_adapter) and settings_beside(weights, "adapter_config.json"):
            raise UsageError(
                f"{weights} has an adapter beside its weights, which from_pretrained would apply. "
                "Load it with PeftModel.from_pretrained, or merge it and save the result. For the "
                "base alone, name its safetensors file or index."
            )

    def has(self, entry: Entry) -> bool:
        return bool(self._keys(entry) or self._expert_keys(entry) or self._converted(entry))

    def missing(self, entry: Entry) -> UsageError:
        return UsageError(
            f"{self._stored.name} has no tensor {self._names[id(entry.tensor)][0]}. Check that "
            "the weights are this model's. To fill what they lack, build it on the meta device "
            "and pass init= too."
        )

    def read(self, entry: Entry, cut: Cut) -> Tensor:
        if (target := self._converted(entry)) and not self._expert_keys(entry):
            whole = self._conversions.read(target, entry.tensor, entry.placement.shape)
            return entry.placement.extract(whole, entry.placement.whole, cut)
        if keys := self._keys(entry):
            shard, *others = (self._read(key, entry, cut) for key in keys)
            if not all(torch.equal(shard, other) for other in others):
                raise UsageError(
                    f"{' and '.join(keys)} differ in {self._stored.name}, and are one tensor in "
                    "the model. Untie them: set tie_word_embeddings=False in its config."
                )
            return shard
        shard = torch.empty(entry.placement.shape_of(cut), dtype=entry.tensor.dtype, device="cpu")
        patterns = self._expert_keys(entry)
        for expert, into in zip(ranges.members(cut[0]), shard, strict=True):
            for pattern, part in zip(patterns, into.chunk(len(patterns)), strict=True):
                part.copy_(self._stored.read(pattern.format(expert), part, tuple(part.shape), None))
        return shard

    def configure(self) -> None:
        """Give a transformers model the settings that `from_pretrained` would have."""
        root: Any = self._model.root
        self._model.origin = self._stored.files[0].parent.absolute()
        vars(getattr(root, "config", self)).pop("quantization_config", None)
        present = getattr(root, "generation_config", None)
        if hasattr(present, "from_model_config"):
            kind: Any = type(present)
            if stored := settings_beside(self._stored.name, "generation_config.json"):
                default = kind.from_model_config(root.config).to_dict()
                own = {
                    k: v for k, v in root.generation_config.to_dict().items() if v != default.get(k)
                }
                root.generation_config = kind.from_dict(stored | own)

    def _read(self, key: str, entry: Entry, cut: Cut) -> Tensor:
        placement, stored = entry.placement, self._stored
        shard = torch.empty(placement.shape_of(cut), dtype=entry.tensor.dtype, device="cpu")
        if not placement.segments:
            return shard.copy_(stored.read(key, shard, placement.shape, None))
        for at, start, length in placement.runs(cut, placement.whole):
            values = stored.read(key, shard, placement.shape, (placement.dim, start, length))
            shard.narrow(placement.dim, at, length).copy_(values)
        return shard

    def _check_unused(self) -> None:
        """One that belongs in a layer of the model is refused. A whole layer or head is not."""
        model, stored, used = self._model, self._stored, set[str]()
        for entry in model.entries:
            experts = range(entry.placement.shape[0]) if entry.placement.segments else ()
            used.update(self._keys(entry), self._conversions.sources(self._converted(entry)))
            used.update(p.format(expert) for p in self._expert_keys(entry) for expert in experts)
        used &= stored.places.keys()
        if not used:
            raise UsageError(
                f"No tensor of {stored.name} is this model's: it has names like "
                f"{next(iter(stored.places), 'none at all')}. Name the model's own weights."
            )
        used |= {scale for key in used if (scale := stored.scale_of(key))}
        used.update(self._spellings(name for name, _ in model.root.named_buffers()))
        ignored = re.compile("|".join([_NO_WEIGHTS, *private.keys_to_ignore(model.root)]))
        unused = [key for key in stored.places if key not in used and not ignored.search(key)]
        owners = [name.rpartition(".")[0] for names in self._names.values() for name in names]
        inside = [*owners, *(layer.name for layer in model.layers)]
        prefixes = tuple(self._spellings(f"{name}." for name in inside if name))
        for key in unused:
            if key.startswith(prefixes):
                raise UsageError(
                    f"{stored.name} has {key}, and the model has no place for it. Check that the "
                    f"model's config is the one saved with the weights. {UNQUANTIZE}"
                )
        if unused:
            model.context.warn(f"the model does not use {listed(unused)} of {stored.name}")

    def _check_layers(self) -> None:
        """Tensors are matched by name, and a layer of transformers' knows its first place."""
        for layer in self._model.layers:
            parts: list[Any] = [
                p for p in layer.module.modules() if from_transformers(p) and _has_index(p)
            ]
            # Like parts of one layer, such as two attentions, are numbered one after another.
            counts = Counter(map(type, parts))
            built = {str(part.layer_idx // counts[type(part)]) for part in parts}
            own = set(layer.name.split("."))
            if built - own and {str(part.layer_idx) for part in parts} - own:
                raise UsageError(
                    f"{layer.name} was built as layer {min(built)}, and would get another layer's "
                    "weights. Prune or reorder a model from from_pretrained, and save it once."
                )

    def _spellings(self, names: Iterable[str]) -> list[str]:
        plain = (_OF_PEFT.sub("", private.plain_name(name)) for name in names)
        return [
            prefixed
            for name in plain
            for prefixed in (name, name.removeprefix(self._prefix), self._prefix + name)
        ]

    def _keys(self, entry: Entry) -> list[str]:
        """Several, if the files have each name of a tied tensor."""
        spellings = dict.fromkeys(self._spellings(self._names[id(entry.tensor)]))
        return [name for name in spellings if name in self._stored.places]

    def _converted(self, entry: Entry) -> str:
        """Its name, if transformers computes it from stored tensors."""
        spellings = self._spellings(self._names[id(entry.tensor)])
        return next(filter(self._conversions.sources, spellings), "")

    def _expert_keys(self, entry: Entry) -> list[str]:
        """Patterns for the stored tensors that make up one expert of a stacked parameter."""
        names = self._names[id(entry.tensor)] if entry.placement.segments else ()
        for name in self._spellings(names):
            module, _, stacked = name.rpartition(".")
            for parts in _EXPERT_PARTS.get(stacked, ()):
                patterns = [f"{module}.{{}}.{part}.weight" for part in parts]
                if patterns[0].format(0) in self._stored.places:
                    return patterns
        return []


def _has_index(module: object) -> bool:
    return isinstance(getattr(module, "layer_idx", None), int)


def listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
