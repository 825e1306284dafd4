"""Reads single units of tensors from safetensors files."""

import functools
import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ntp.config import hub
from ntp.errors import UsageError
from ntp.layout import ranges
from ntp.parallel.plans.placement import Cut
from ntp.parallel.plans.registry import Entry

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
# transformers stacks a layer's experts in memory, and stores each by itself, under older names.
_EXPERT_PARTS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "down_proj": [("down_proj",), ("w2",)],
}
_MOE_NAMES = (".mlp.", ".block_sparse_moe.")


def locate(weights: str | os.PathLike[str]) -> list[Path]:
    """The safetensors files of a folder, a hub name, an index or a single file."""
    path = Path(weights).expanduser()
    if not path.exists():
        path = _download(str(weights))
    if path.is_dir():
        found = [path / name for name in (_INDEX, _SINGLE) if (path / name).exists()]
        files = found[:1] or sorted(path.glob("*.safetensors"))
        if not files:
            raise UsageError(
                f"{weights} has no safetensors files. ntp loads no pickles: convert the weights "
                "by loading them once and calling save_pretrained."
            )
        if files[0].name != _INDEX:
            return files
        path = files[0]
    return [path.parent / part for part in _parts(path)] if path.suffix == ".json" else [path]


def _parts(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise UsageError(f"{index} is not a safetensors index: it needs a weight_map.") from None


def _download(name: str) -> Path:
    """The hub is asked for no file of a commit that is in the cache."""
    if (parts := hub.split(name)) is None:
        raise UsageError(f"The weights {name} do not exist: name a folder, a file or a hub model.")
    repository, commit = parts[0], hub.ask(*parts)
    with hub.library(name) as library:
        fetch = functools.partial(library.hf_hub_download, repository, revision=commit)
        single = library.try_to_load_from_cache(repository, _SINGLE, revision=commit)
        if isinstance(single, str):
            return Path(single)
        try:
            index = Path(fetch(_INDEX))
        except library.errors.EntryNotFoundError:
            return Path(fetch(_SINGLE))
        # Only what the index names: a repository may hold the weights twice.
        if missing := [part for part in _parts(index) if not (index.parent / part).exists()]:
            library.snapshot_download(repository, revision=commit, allow_patterns=missing)
        return index


class Pretrained:
    def __init__(self, weights: str | os.PathLike[str], root: nn.Module) -> None:
        self._weights = weights
        self._stored: dict[str, tuple[Path, tuple[int, ...]]] = {}
        for path in locate(weights):
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (not a dict)
                        self._stored[key] = path, tuple(file.get_slice(key).get_shape())
            except (OSError, SafetensorError) as error:
                raise UsageError(f"Cannot read {path}: {error}. Fetch or save it again.") from None
        self._prefix = f"{getattr(root, 'base_model_prefix', '')}."
        self._names: dict[int, list[str]] = {}
        for name, tensor in root.state_dict(keep_vars=True).items():
            self._names.setdefault(id(tensor), []).append(name.replace(".base_layer.", "."))

    def has(self, entry: Entry) -> bool:
        return bool(self._key(entry) or self._expert_keys(entry))

    def missing(self, entry: Entry) -> UsageError:
        name = self._names[id(entry.tensor)][0]
        return UsageError(
            f"{self._weights} has no tensor {name}. Check that the weights are this model's. To "
            "fill what they lack, build it on the meta device and pass init= too."
        )

    def read(self, entry: Entry, cut: Cut) -> Tensor:
        placement = entry.placement
        shard = torch.empty(placement.shape_of(cut), dtype=entry.tensor.dtype, device="cpu")
        if key := self._key(entry):
            with self._open(key, placement.shape) as file:
                if not placement.segments:
                    shard.copy_(file.get_tensor(key))
                for at, start, length in placement.runs(cut, placement.whole):
                    index = (slice(None),) * placement.dim + (slice(start, start + length),)
                    shard.narrow(placement.dim, at, length).copy_(file.get_slice(key)[index])
            return shard
        patterns = self._expert_keys(entry)
        for expert, into in zip(ranges.members(cut[0]), shard, strict=True):
            for pattern, part in zip(patterns, into.chunk(len(patterns)), strict=True):
                with self._open(pattern.format(expert), tuple(part.shape)) as file:
                    part.copy_(file.get_tensor(pattern.format(expert)))
        return shard

    def _open(self, key: str, shape: tuple[int, ...]) -> Any:
        """Opened for each tensor, so that the mapped pages do not add up."""
        if key not in self._stored:
            raise UsageError(f"{self._weights} has no tensor {key}. Check the model's config.")
        path, stored = self._stored[key]
        if stored != shape:
            raise UsageError(
                f"{key} has shape {list(stored)} in {path}, and {list(shape)} in the model. Check "
                "that the model's config is the one saved with the weights."
            )
        return safe_open(path, "pt")

    def _spellings(self, entry: Entry) -> list[str]:
        return [
            prefixed
            for name in self._names[id(entry.tensor)]
            for renamed in (name, name.replace(*_MOE_NAMES))
            for prefixed in (renamed, renamed.removeprefix(self._prefix), self._prefix + renamed)
        ]

    def _key(self, entry: Entry) -> str | None:
        return next((name for name in self._spellings(entry) if name in self._stored), None)

    def _expert_keys(self, entry: Entry) -> list[str]:
        """Patterns for the stored tensors that make up one expert of a stacked parameter."""
        for name in self._spellings(entry) if entry.placement.segments else ():
            module, _, stacked = name.rpartition(".")
            for parts in _EXPERT_PARTS.get(stacked, ()):
                patterns = [f"{module}.{{}}.{part}.weight" for part in parts]
                if patterns[0].format(0) in self._stored:
                    return patterns
        return []
