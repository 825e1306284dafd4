"""Packed sequences: `position_ids` that start again mark documents, which must not see each other.

transformers lets them, without a word, in three cases: with a cache, which most configs ask for;
with an `attention_mask`; and under FlashAttention in a batch of several sequences.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ntp import private
from ntp.errors import UsageError
from ntp.parallel.layers.projection import override

_CACHES = ("past_key_values", "cache", "cache_params")
_BOUNDS = ("cu_seq_lens_q", "seq_idx")  # which tell kernels where the documents are


class Packing:
    """Completes a transformers model's arguments. Where they need no help, nothing is read."""

    def __init__(self, model: Any, packs: bool, warn: Callable[[str], None]) -> None:
        """`packs` is whether the model can keep documents apart at all."""
        self._model, self._packs, self._warn = model, packs, warn
        self._names = list(inspect.signature(model.forward).parameters)
        override(model, self._run, compiles=True)

    def _run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if args[1:] or "position_ids" in kwargs:
            kwargs = kwargs | self._missing(args, kwargs)
        return forward(*args, **kwargs)

    @torch.compiler.disable
    def _missing(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        named = (*zip(self._names, args, strict=False), *kwargs.items())
        given = {name: value for name, value in named if value is not None}
        positions, mask = given.get("position_ids"), given.get("attention_mask")
        if not isinstance(positions, Tensor) or positions.dim() != 2 or given.keys() & _CACHES:
            return {}
        config, bounded = self._model.config.get_text_config(), given.keys() & _BOUNDS
        padding = mask if isinstance(mask, Tensor) and mask.dim() == 2 else None
        flash = "flash" in str(private.attention_in(config))
        caches = given.get("use_cache", getattr(config, "use_cache", False)) and not flash
        in_doubt = padding is not None or (mask is None and (caches or (flash and not bounded)))
        if (self._packs and not in_doubt) or not _starts_again(positions, padding):
            return {}

        if not self._packs:
            self._refuse(bool(bounded))
        elif padding is not None or (caches and "use_cache" in given):
            what = "use_cache=True" if padding is None else "an attention_mask"
            self._warn(
                f"position_ids start again within a sequence, but with {what} transformers lets "
                "those documents attend to each other. Leave it out"
            )
        elif flash:
            return _bounds(positions, given)
        elif "use_cache" not in self._names[: len(args)]:
            return {"use_cache": False}
        return {}

    def _refuse(self, bounded: bool) -> None:
        what = f"In {type(self._model).__name__}, position_ids do not keep packed documents apart"
        if not bounded:
            raise UsageError(
                f"{what}: a token would depend on the documents before its own, as it does "
                "through a recurrent layer or a convolution. Give each sequence one document, or "
                "leave position_ids out to train on their concatenation."
            )
        self._warn(f"{what}. {' and '.join(_BOUNDS)} do so only with its layers' own kernels")


def _starts_again(positions: Tensor, padding: Tensor | None) -> bool:
    """Padding may have any positions. This reads from the device, as transformers' masks do."""
    starts = positions.diff(dim=-1) < 1
    if padding is not None and padding.shape[1] == positions.shape[1]:
        starts = starts & padding[:, 1:].bool() & padding[:, :-1].bool()
    return bool(starts.any())


def _bounds(positions: Tensor, given: dict[str, Any]) -> dict[str, Any]:
    """Of the documents in the flattened batch, as FlashAttention takes them."""
    rows = len(given.get("input_ids", given.get("inputs_embeds", positions)))
    if any(name.startswith("pixel_values") for name in given):  # the tower would get them too
        if rows == 1:
            return {}
        raise UsageError(
            "With FlashAttention and images, packed documents are kept apart only in a batch of "
            "one sequence. Use micro_batch=1, or another attention."
        )
    starts = F.pad(positions.expand(rows, -1).diff(dim=-1) != 1, (1, 0), value=True).flatten()
    ends = F.pad(starts.nonzero()[:, 0], (0, 1), value=len(starts)).int()
    longest = int(ends.diff().max())
    return {
        "cu_seq_lens_q": ends,
        "cu_seq_lens_k": ends,
        "max_length_q": longest,
        "max_length_k": longest,
    }
