"""What tells one model from another, beyond the shapes of its tensors. A resume compares it."""

import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from ntp import private
from ntp.layout.units import Space
from ntp.parallel.plans.families import from_transformers

STARTING_WEIGHTS = "the model that training began from"
STARTING_NAME = f"{STARTING_WEIGHTS}, by its name"
_BOOKKEEPING = re.compile(
    r"^_|name|version|^output_(att|hid)|return_dict|use_cache|architectures|dtype|quantiz|implementation"
    r"|label2id|problem_type|training|chunk_size|inference_mode|checkpointing"
)
_TUNABLE = re.compile(r"drop|token_id|initializer|loss|max_position|jitter|label|^output_")
_STRUCTURAL = re.compile(r"head|eps$|theta|window|lora_alpha|alpha_pattern|use_rslora")


def identify_model(
    module: nn.Module, root: nn.Module, spaces: Sequence[Space]
) -> tuple[dict[str, str], dict[str, str]]:
    """Before it is sharded. Returns what makes it another model, and what only trains otherwise."""
    structure = {f"the number of {x.name}": str(x.size) for x in spaces[1:] if not x.replicated}
    options: dict[str, str] = {}
    config: Any = getattr(root, "config", None)
    if hasattr(config, "to_diff_dict"):
        own = json.loads(config.to_json_string(use_diff=False))
        declared = {*dir(type(config)), *inspect.signature(type(config).__init__).parameters}
        for name, value in _flat(own):
            fixed = name.partition(".")[0] in declared and not _TUNABLE.search(name)
            (structure if fixed else options)[f"config.{name}"] = value
    holders = [(type(part).__name__, vars(part)) for part in root.modules() if _is_own(part)]
    for name, adapter in getattr(module, "peft_config", {}).items():
        patterns = str(sorted((getattr(adapter, "alpha_pattern", None) or {}).items()))
        holders.append((f"adapter {name}", vars(adapter) | {"alpha_pattern": patterns}))
    adapted: list[Any] = [part for part in root.modules() if hasattr(part, "reset_lora_parameters")]
    if active := {name for layer in adapted for name in layer.active_adapters}:
        structure["the active adapter"] = ", ".join(sorted(active))
    values: dict[str, set[str]] = {}
    for owner, attributes in holders:
        for name, value in _flat({k: v for k, v in attributes.items() if _is_scalar(v)}):
            values.setdefault(f"{owner}.{name}", set()).add(value)
    for name, found in values.items():
        fixed = bool(_STRUCTURAL.search(name.rpartition(".")[2]))
        (structure if fixed else options)[name] = ", ".join(sorted(found))
    kinds = {type(part).__name__ for part in root.modules() if _is_own(part)}
    return structure, options | {"the kinds of module": ", ".join(sorted(kinds))}


def _is_own(module: nn.Module) -> bool:
    """A library's module follows from a config, and its attributes differ between versions."""
    from_peft = type(module).__module__.startswith("peft.")
    return not (from_transformers(module) or from_peft) and private.unwrapped(module) is module


def _is_scalar(value: object) -> bool:
    return isinstance(value, int | float | str)


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if _BOOKKEEPING.search(name):
            continue
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield (
                prefix + name,
                str(float(value) if type(value) is int else value).removesuffix(".0"),
            )
