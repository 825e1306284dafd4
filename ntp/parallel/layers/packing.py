"""Packed sequences: `position_ids` that start again mark documents, which must not see each other.

transformers builds such a mask only when it has neither an `attention_mask` nor a cache, and most
configs ask for a cache. It then attends across documents without a word.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ntp.errors import UsageError
from ntp.parallel.layers.projection import override

_CACHES = ("past_key_values", "cache", "cache_params")
_BOUNDS = ("cu_seq_lens_q", "seq_idx")  # which tell the kernels of recurrent layers


def keep_documents_apart(model: Any, packs: bool, warn: Callable[[str], None]) -> None:
    """`packs` is whether the model can. Where its call needs no help, the device is not read."""
    names = inspect.signature(model.forward).parameters
    takes_option = "use_cache" in names or any(x.kind is x.VAR_KEYWORD for x in names.values())

    @torch.compiler.disable
    def completed(args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        positions, mask = given.get("position_ids"), given.get("attention_mask")
        if not isinstance(positions, Tensor) or positions.dim() != 2:
            return kwargs
        padding = isinstance(mask, Tensor) and mask.dim() == 2
        if any(given.get(name) is not None for name in _CACHES):
            return kwargs
        asked = given.get("use_cache")
        caches = (
            getattr(model.config.get_text_config(), "use_cache", False) if asked is None else asked
        )
        own_mask = mask is not None and not padding
        if (packs and (own_mask or not (padding or caches))) or not _restarts(positions, given):
            return kwargs
        if not packs:
            _refuse(model, given, warn)
        elif padding or asked:
            what = "an attention_mask" if padding else "use_cache=True"
            warn(
                f"position_ids start again within a sequence, but with {what} transformers lets "
                "those documents attend to each other. Leave it out"
            )
        elif takes_option and "use_cache" not in list(names)[: len(args)]:
            return kwargs | {"use_cache": False}
        return kwargs

    def run(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if args[1:] or "position_ids" in kwargs:
            kwargs = completed(args, kwargs)
        return forward(*args, **kwargs)

    override(model, run, compiles=True)


def _restarts(positions: Tensor, given: dict[str, Any]) -> bool:
    """Padding may have any positions."""
    starts, mask = positions.diff(dim=-1) < 1, given.get("attention_mask")
    if isinstance(mask, Tensor) and mask.dim() == 2 and mask.shape[1] == positions.shape[1]:
        starts = starts & mask[:, 1:].bool() & mask[:, :-1].bool()
    return bool(starts.any())


def _refuse(model: Any, given: dict[str, Any], warn: Callable[[str], None]) -> None:
    what = f"In {type(model).__name__}, position_ids do not keep packed documents apart"
    if not any(given.get(name) is not None for name in _BOUNDS):
        raise UsageError(
            f"{what}: a token would depend on the documents before its own, as it does through a "
            "recurrent layer or a convolution. Give each sequence one document, or leave "
            "position_ids out to train on their concatenation."
        )
    warn(f"{what}. {' and '.join(_BOUNDS)} do so only if its layers' own kernels are installed")
