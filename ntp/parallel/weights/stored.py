"""The tensors in a saved model's files, read a slice at a time. FP8 ones get their scales."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ntp import private
from ntp.errors import UsageError
from ntp.parallel.weights.files import locate, settings_beside

UNQUANTIZE = (
    "If the model is quantized, name its unquantized version: ntp undoes only FP8 with plain "
    "scales."
)
_SCALES = ("_scale_inv", "_scale")  # both multiply, whatever the first one's name says
_USUAL_BLOCK = 128


@dataclass(frozen=True)
class _Place:
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it


class StoredTensors:
    """By name, less any part that a wrapper such as `torch.compile` added."""

    def __init__(self, weights: str | os.PathLike[str], quantization: object = None) -> None:
        self.name, self._quantization = weights, quantization
        self.places: dict[str, _Place] = {}
        self.files = locate(weights)
        for path in self.files:
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (not a dict)
                        view = file.get_slice(key)
                        place = _Place(path, key, tuple(view.get_shape()), view.get_dtype())
                        self.add(private.plain_name(key), place)
            except (OSError, SafetensorError) as error:
                raise UsageError(f"Cannot read {path}: {error}. Fetch or save it again.") from None

    def scale_of(self, name: str) -> str | None:
        if not self.places[name].dtype.startswith("F8"):
            return None
        return next((name + end for end in _SCALES if name + end in self.places), None)

    def read(
        self, name: str, like: Tensor, shape: tuple[int, ...], span: tuple[int, int, int] | None
    ) -> Tensor:
        """Its values, for a tensor of that kind and shape. `span` is as for `narrow`."""
        if name not in self.places:
            raise UsageError(f"{self.name} has no tensor {name}. Check the model's config.")
        place, scale = self.places[name], self.scale_of(name)
        if like.is_floating_point() and not place.dtype.startswith(("F", "BF")):
            raise UsageError(f"{name} is {place.dtype} in {place.path}. {UNQUANTIZE}")
        if place.shape != shape:
            raise UsageError(
                f"{name} has shape {list(place.shape)} in {place.path}, and {list(shape)} in the "
                "model. Check that the model's config is the one saved with the weights. To add "
                "tokens, resize the model once, save it, and name that copy."
            )
        values = self._slice(name, span)
        if scale is not None:
            return values.float() * self._factors(scale, shape, span)
        if place.dtype.startswith("F8") and like.element_size() > 1 and self._stated():
            raise UsageError(
                f"{name} is {place.dtype} in {place.path}, with no scale. {UNQUANTIZE}"
            )
        return values

    def add(self, name: str, place: _Place) -> None:
        known = self.places.setdefault(name, place)
        if known is not place:
            raise UsageError(
                f"{known.path} and {place.path} both have {place.key}. Name one file, or an index."
            )

    def _slice(self, name: str, span: tuple[int, int, int] | None) -> Tensor:
        """The file is opened each time, so that the mapped pages do not add up."""
        place = self.places[name]
        with safe_open(place.path, "pt") as file:
            if span is None:
                return file.get_tensor(place.key)
            dim, start, length = span
            return file.get_slice(place.key)[(slice(None),) * dim + (slice(start, start + length),)]

    def _factors(
        self, name: str, shape: tuple[int, ...], span: tuple[int, int, int] | None
    ) -> Tensor:
        """A scale for the whole tensor, for each row or for each block, spread over the span."""
        scale = self._slice(name, None)
        if scale.numel() == 1 or scale.shape == shape[:-1]:
            scale = scale.reshape(*scale.shape, *[1] * len(shape)).flatten(len(shape) - 1)
        stated = self._stated().get("weight_block_size") or (None, None)
        blocks = [None] * (len(shape) - 2) + list(stated)
        if not (scale.is_floating_point() and scale.dim() == len(shape) == len(blocks)):
            raise UsageError(f"{name} in {self.name} is no scale that ntp knows. {UNQUANTIZE}")
        scale = scale.float()
        for dim, (size, count) in enumerate(zip(shape, scale.shape, strict=True)):
            if count == 1:
                continue
            sizes = {blocks[dim]} if blocks[dim] and count != size else {_USUAL_BLOCK, size / count}
            fitting = [int(b) for b in sizes if b and b == int(b) and math.ceil(size / b) == count]
            if len(fitting) != 1:
                raise UsageError(
                    f"The blocks that {name} scales are of unknown size. Keep the model's "
                    "config.json, with its weight_block_size, beside the weights."
                )
            start, length = span[1:] if span is not None and span[0] == dim else (0, size)
            positions = torch.arange(start, start + length, device="cpu")
            scale = scale.index_select(dim, positions // fitting[0])
        return scale

    def _stated(self) -> Mapping[str, Any]:
        """The settings of the quantization: the files', or else the model's."""
        stated: Any = settings_beside(self.name, "config.json").get("quantization_config")
        stated = stated or self._quantization or {}
        return stated if isinstance(stated, Mapping) else vars(stated)
