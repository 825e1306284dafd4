"""Finds the files of a saved model: in a folder, or on the hub."""

import functools
import json
import os
from pathlib import Path
from typing import Any

from ntp.config import hub
from ntp.errors import UsageError

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"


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


def settings_beside(weights: str | os.PathLike[str], name: str) -> dict[str, Any]:
    """The JSON file of that name that was saved with the weights. Empty if there is none."""
    path = Path(weights).expanduser()
    if (parts := hub.split(path)) is None:
        path = (path if path.is_dir() else path.parent) / name
    else:
        commit = hub.ask(*parts)
        with hub.library(str(weights)) as library:
            cached = library.try_to_load_from_cache(parts[0], name, revision=commit)
            if not isinstance(cached, str | None):  # the hub has said that there is none
                return {}
            try:
                path = Path(cached or library.hf_hub_download(parts[0], name, revision=commit))
            except library.errors.EntryNotFoundError:
                return {}
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"Cannot read {path}: {error}. Fetch or save it again.") from None
