"""What transformers' or peft's `save_pretrained` would write of a model, for `ntp export`."""

import copy
import functools
import json
import re
import sys
from pathlib import Path
from typing import Any

from ntp.config import hub
from ntp.parallel.layers.experts import is_stock
from ntp.parallel.model import ShardedModel
from ntp.parallel.plans.families import TESTED, from_transformers, text_config


def export_plan(model: ShardedModel) -> dict[str, Any]:
    """The tensors' names and split dimensions, and the files beside them.

    `tensors` go to the folder itself. `more` has a second name of a tied one, and other adapters.
    """
    root: Any = model.root
    plan: dict[str, Any] = {"stem": "model", "files": {}, "tensors": {}, "more": []}
    saved = [("", entry.name, entry.name) for entry in model.entries]
    if configs := getattr(model.module, "peft_config", None):
        plan["stem"], saved = "adapter_model", adapter_tensors(model)
        for folder, name in _folders(model).items():
            settings = {**configs[name].to_dict(), "inference_mode": True}
            base = getattr(getattr(root, "config", None), "name_or_path", None) or None
            settings["base_model_name_or_path"] = settings["base_model_name_or_path"] or base
            text = json.dumps(settings, default=sorted, indent=2)
            plan["files"][f"{folder}adapter_config.json"] = text
    elif hasattr(getattr(root, "config", None), "to_json_string"):
        config: Any = copy.deepcopy(root.config)
        config.architectures, config.dtype = [type(root).__name__], model.entries[0].tensor.dtype
        plan["files"]["config.json"] = config.to_json_string()
        # Whether transformers may store its tensors in another form, as it does a model's experts.
        renames = from_transformers(type(root)) and config.model_type not in TESTED
        plan["stacked_experts"] = renames or any(map(is_stock, root.modules()))
        if getattr(root, "generation_config", None) is not None:
            plan["files"]["generation_config.json"] = root.generation_config.to_json_string()
    if (origin := model.origin or _base_folder(model)) and not _was_resized(model):
        plan["tokenizer"] = str(origin)
    dims = {e.name: e.placement.dim if e.placement.segments else None for e in model.entries}
    for folder, exported, name in saved:
        if folder or name in plan["tensors"]:
            plan["more"].append([folder, exported, name, dims[name]])
        else:
            plan["tensors"][name] = [exported, dims[name]]
    return plan


def adapter_tensors(model: ShardedModel) -> list[tuple[str, str, str]]:
    """The folder, the saved name and the entry's name of each tensor that peft would save."""
    module: Any = model.module
    if not getattr(module, "peft_config", None):
        return []
    state = model.state_dict()
    names = {id(entry.tensor): entry.name for entry in model.entries}
    prefix = "base_model.model." * (module is model.root)
    head = getattr(model.root, "get_output_embeddings", lambda: None)()
    embeddings = hasattr(head, "base_layer") or _was_resized(model)
    found = []
    for folder, adapter in _folders(model).items():
        saved = sys.modules["peft"].get_peft_model_state_dict(
            module, state, adapter, save_embedding_layers=embeddings
        )
        if not folder:  # whatever else has been trained, which peft would drop
            kept = set(map(id, saved.values()))
            base = (e for e in model.parameters if not re.search("lora_|modules_to_save", e.name))
            trained = (e for e in base if e.tensor.requires_grad and id(e.tensor) not in kept)
            saved |= {entry.name: entry.tensor for entry in trained}
        found += [(folder, prefix + name, names[id(tensor)]) for name, tensor in saved.items()]
    return found


def _folders(model: ShardedModel) -> dict[str, str]:
    """Each adapter's. The default one, or else the first active one, has no folder of its own."""
    module: Any = model.module
    names = list(module.peft_config)
    active = getattr(module, "active_adapter", None)
    main = next(name for name in ("default", active, *names) if name in names)
    return {"" if name == main else f"{name}/": name for name in names}


@functools.cache
def _base_folder(model: ShardedModel) -> Path | None:
    """Where the model's config came from, if that is on this host. The hub is asked nothing."""
    return hub.local_folder(getattr(getattr(model.root, "config", None), "name_or_path", ""))


@functools.cache
def _was_resized(model: ShardedModel) -> bool:
    """Whether its vocabulary is not that of the model that it was loaded from."""
    size = getattr(text_config(model.root), "vocab_size", None)
    if size is None or (folder := _base_folder(model)) is None:
        return False
    try:
        stored = json.loads((folder / "config.json").read_bytes())
        return (stored.get("text_config") or stored).get("vocab_size", size) != size
    except (OSError, ValueError, AttributeError):
        return True
