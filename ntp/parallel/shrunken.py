"""A small copy of a transformers model, with the structure of the real one, to check a plan on.

All widths are divided by one number, so that sums and products of them still agree. Counts of
heads stay as they are. The layers end once each kind has been seen, and a vision tower is left out.
"""

import itertools
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ntp import private
from ntp.parallel.plans.changes import runs_on_cpu
from ntp.parallel.plans.families import Anatomy, bare, is_pretrained, own_parameters

VOCABULARY = 128
_MOST_PARAMETERS = 50_000_000
_CHANNELS, _WINDOW = 24, 8
_NARROWEST = 32  # below that, a latent or a norm of one or two numbers would be all rounding
_TOWERS = ("vision_config", "audio_config")

_OF_HEADS = re.compile(r"(head|rotary|rope|qk|key|value)_dim$|d_head$|head_size$|^kv_channels$")
_OF_MLPS = re.compile(r"intermediate|ffn_|n_inner|^dff$")
_WIDTHS = re.compile(
    r"hidden_size|^n_embd$|^d_model$|(?<!kernel)_dim$|^dim_model|rank$|_d_(state|ssm)$|state_size$"
    r"|embed(ding)?_size$|lru_width$"
)
_EXPERTS = re.compile(r"^(moe_)?(num|n)_(local_|routed_)?experts$|^zero_expert_num$")
_IDS = re.compile(r"token_(ids?|index)$")
_CHOSEN = re.compile(r"experts_per_tok|^moe_(top_?)?k$|^top_k_experts$")
_GROUPS = re.compile(r"^n_group$|^num_expert_groups?$|^moe_num_groups$")
_HIDDEN = re.compile(r"^(hidden_size|n_embd|d_model)$")
_HEADS = re.compile(r"^(num_attention_heads|num_heads|n_heads?|attention_heads)$")
_WINDOWS = re.compile(r"^(sliding_window|keep_window_size|index_topk)$|chunk_size$")


def shrunken(anatomy: Anatomy, most: int) -> nn.Module:
    """Up to `most` times narrower, and initialised. It has none of the script's changes."""
    root = anatomy.root
    kind = next(
        (x for x in type(root).__mro__ if x.__module__.startswith("transformers.models.")),
        type(root),
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        with torch.device("meta"):
            small = Anatomy(kind(_shrunken_config(anatomy, most)))
        _drop_towers(small)
        del small.layers[max(_count_layers(small.layers), _count_needed(anatomy)) :]
        if (count := sum(x.numel() for x in small.root.parameters())) > _MOST_PARAMETERS:
            raise ValueError(f"its sizes have unknown names, so {count:,} parameters are left")
        return _filled(small.root)


def text_ids(model: Any) -> torch.Tensor:
    """Two sequences for such a copy, with no token that stands for an image."""
    rows = min(len(model.get_input_embeddings().weight), model.config.get_text_config().vocab_size)
    special = {
        x
        for key, value in _leaves(model.config.to_dict())
        if _IDS.search(key)
        for x in _numbers(value)
    }
    plain = [x for x in range(rows if rows < VOCABULARY else VOCABULARY - 8) if x not in special]
    return torch.tensor([plain[7 * place % len(plain)] for place in range(24)], device="cpu").view(
        2, -1
    )


def _shrunken_config(anatomy: Anatomy, most: int) -> Any:
    config = anatomy.root.config
    whole, text = config.to_dict(), config.get_text_config()
    values = (
        whole if text is config else next(whole[k] for k, v in vars(config).items() if v is text)
    )
    vocabulary, rope = values.get("vocab_size") or 0, values.get("rope_parameters")
    for module in anatomy.body.modules():
        if isinstance(rope, dict) and isinstance(
            section := vars(module).get("mrope_section"), list
        ):
            rope.setdefault("mrope_section", section)  # a default that is in the code alone
    _shrink(values, _divisor(values, most), vocabulary)
    if vocabulary > VOCABULARY:
        _renumber(whole, vocabulary, {})
    whole.pop("quantization_config", None)
    small = type(config).from_dict(
        whole, attn_implementation="eager", experts_implementation="eager"
    )
    if runs_on_cpu(text):
        private.set_attention(small.get_text_config(), private.attention_in(text) or "eager")
    return small


def _divisor(values: Mapping[str, Any], most: int) -> int:
    """The largest that leaves each head, and its rotary part, an even size."""
    sizes = [x for key, value in _leaves(values) if _OF_HEADS.search(key) for x in _numbers(value)]
    hidden, rotated = _named(values, _HIDDEN), _numbers(values.get("head_dim"))
    if not rotated:
        pairs = itertools.product(hidden, _named(values, _HEADS))
        rotated = [width // heads for width, heads in pairs if heads and not width % heads]
    parts = [x for key, x in _leaves(values) if key == "partial_rotary_factor" and x]

    def fits(divisor: int) -> bool:
        rotary = [int(size // divisor * part) for size in rotated for part in parts]
        whole = not any(size % (2 * divisor) for size in (*sizes, *rotated))
        whole = whole and not any(x % divisor or x < _NARROWEST * divisor for x in hidden)
        return whole and all(size and not size % 2 for size in rotary)

    return next((x for x in range(most, 1, -1) if fits(x)), 1)


def _named(values: Mapping[str, Any], pattern: re.Pattern[str]) -> list[int]:
    return [x for key, value in values.items() if pattern.search(str(key)) for x in _numbers(value)]


def _shrink(values: dict[str, Any], divisor: int, vocabulary: int) -> None:
    def small(key: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [small(key, item) for item in value]
        if isinstance(value, dict):
            _shrink(value, divisor, vocabulary)
        if type(value) is not int or value < 1:
            return value
        if "vocab" in key and "divisible" not in key and min(value, vocabulary) > VOCABULARY:
            return VOCABULARY + 8 * ((value > vocabulary) - (value < vocabulary))
        if _OF_MLPS.search(key):
            return min(value, _CHANNELS)
        if _OF_HEADS.search(key) or _WIDTHS.search(key):
            return value if value < divisor else value // divisor
        if _EXPERTS.search(key):
            groups = max(_named(values, _GROUPS), default=1) or 1
            chosen = max(_named(values, _CHOSEN), default=1)
            each = math.ceil((chosen + 1) / (values.get("topk_group") or 1))
            return min(value, groups * max(each, 2 if groups > 1 else 5))
        return min(value, _WINDOW) if _WINDOWS.search(key) else value

    for key, value in values.items():
        if key in ("short_factor", "long_factor") and value:  # one for each rotary frequency
            values[key] = value[::divisor]
        elif key == "mrope_section" and value:
            ends = [sum(value[:place]) // divisor for place in range(len(value) + 1)]
            values[key] = [stop - start for start, stop in itertools.pairwise(ends)]
        elif key not in _TOWERS:
            values[key] = small(str(key), value)


def _renumber(values: dict[str, Any], vocabulary: int, ids: dict[int, int]) -> None:
    """Special tokens stay distinct, and inside or outside the vocabulary."""

    def renumbered(old: Any) -> Any:
        if isinstance(old, list):
            return list(map(renumbered, old))
        if type(old) is not int or old < 0:
            return old
        return ids.setdefault(old, len(ids) % 32 + VOCABULARY * (old >= vocabulary))

    for key, value in values.items():
        if isinstance(value, dict):
            _renumber(value, vocabulary, ids)
        elif _IDS.search(str(key)):
            values[key] = renumbered(value)


def _leaves(values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    own = [(str(key), x) for key, x in values.items()]
    nested = (x for key, x in values.items() if isinstance(x, dict) and key not in _TOWERS)
    return own + [leaf for inner in nested for leaf in _leaves(inner)]


def _numbers(value: Any) -> list[int]:
    return [x for x in (value if isinstance(value, list | tuple) else [value]) if type(x) is int]


def _drop_towers(small: Anatomy) -> None:
    """And whatever else lies beside the language model. No text reaches those."""
    above = [x for x in small.root.modules() if small.body in x.modules() and x is not small.body]
    nested = small.root.config is not small.body.config and hasattr(
        small.root.config, "text_config"
    )
    for parent in list(small.root.modules()):
        for name, child in parent.named_children():
            beside = nested and parent in above and re.search("project|connect|vis|audio", name)
            if (is_pretrained(child) or beside) and small.layers not in child.modules():
                setattr(parent, name, nn.Module())


def _count_layers(layers: nn.ModuleList) -> int:
    """How many it takes to have one of each kind, and at least two."""
    first: dict[str, int] = {}
    for index, layer in enumerate(layers):
        shapes = [(name, tuple(x.shape)) for name, x in layer.named_parameters()]
        flags = [
            (type(part), [x for x in vars(part).items() if isinstance(x[1], bool | str | None)])
            for part in layer.modules()
        ]
        first.setdefault(repr((shapes, flags)), index)
    return max(2, max(first.values(), default=0) + 1)


def _count_needed(real: Anatomy) -> int:
    """How many layers it takes to have each kind of the real model's blocks."""
    places = {x: index for index, layer in enumerate(real.layers) for x in layer.modules()}
    return 1 + max(places.get(next(iter(x.blocks.values())), 0) for x in real.kinds.values())


def _filled(model: Any) -> nn.Module:
    """Tied tensors stay tied."""
    real: dict[int, torch.Tensor] = {}
    places = [
        (module, name, tensor)
        for module in model.modules()
        for named in (module.named_parameters, module.named_buffers)
        for name, tensor in named(recurse=False)
    ]
    for module, name, tensor in places:
        zeros = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
        made = (
            nn.Parameter(zeros, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else zeros
        )
        setattr(module, name, real.setdefault(id(tensor), made))
    with torch.device("cpu"):
        model.initialize_weights()
    filled: nn.Module = model
    return filled


def counterparts(real: nn.Module, small: nn.Module) -> dict[nn.Module, nn.Module]:
    """The copy's module for each real one that it has, with the same parameters or class."""
    real, found = bare(real), dict[nn.Module, nn.Module]()
    for name, child in real.named_children():
        twin, names = getattr(small, name, None), own_parameters(child)
        if isinstance(twin, nn.Module) and (names or type(bare(child)) is type(twin)):
            found |= counterparts(child, twin)
    return found | ({real: small} if own_parameters(real) == own_parameters(small) else {})
