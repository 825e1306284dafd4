"""Any model of transformers, for `ntp plan`: built on the meta device, and split by the runtime."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import nn

from ntp.errors import UsageError
from ntp.layout.grid import Grid
from ntp.layout.units import REPLICATED, Geometry, Space, block_size
from ntp.parallel.checked import checked_plan
from ntp.parallel.model import ShardedModel
from ntp.parallel.plans.derive import is_projection
from ntp.parallel.plans.families import Anatomy
from ntp.sim.models import Model


@dataclass(frozen=True)
class MeasuredLayer:
    """Each pair has a count of parameters, and what each unit of LoRA's rank adds to that."""

    spaces: tuple[tuple[Space, int], ...]  # `follows` counts from the layer's first
    replicated: tuple[int, int]


@dataclass(frozen=True)
class BuiltModel(Model):
    """Its spaces are the runtime's. The sizes that it inherits serve only for estimates."""

    measured: tuple[MeasuredLayer, ...] = ()
    ends: tuple[int, int] = (0, 0)
    row_params: tuple[int, int] = (0, 0)
    largest: tuple[tuple[str, int], ...] = ()  # by space, an item's most elements in one tensor
    dense_experts: bool = False  # each takes every token

    def count_routes(self, held: int) -> int:
        return held if self.dense_experts else self.active_experts

    def largest_tensor(self, geometry: Geometry, counts: Sequence[int]) -> int:
        pairs = zip(geometry.spaces, counts, strict=True)
        return max(count * self._largest.get(x.name, self._largest[""]) for x, count in pairs)

    @cached_property
    def _largest(self) -> dict[str, int]:
        return {"rows of the head": self.hidden, **dict(self.largest)}

    @property
    def _ends(self) -> tuple[int, int]:
        return self.ends

    @property
    def _row_params(self) -> tuple[int, int]:
        return self.row_params

    def _layer(self, index: int, tp: int, first: int) -> list[Space]:
        return [
            replace(
                space,
                item_params=space.item_params + self.lora * added,
                block=block_size(space.size, tp) if space.name.endswith(" channels") else 1,
                follows=None if space.follows is None else first + space.follows,
            )
            for space, added in self.measured[index].spaces
        ]

    def _layer_replicated(self, layer: int) -> int:
        params, added = self.measured[layer].replicated
        return params + self.lora * added

    @cached_property
    def _layer_costs(self) -> tuple[int, ...]:
        def met(space: Space) -> int:
            routed = space.name.endswith(" experts") and self.active_experts
            return space.item_params * (routed or space.size)

        return tuple(
            sum(map(met, self._layer(index, 1, 0))) + self._layer_replicated(index)
            for index in range(self.layers)
        )


def completed(given: dict[str, Any]) -> Any:
    """With every default filled in."""
    if given["model_type"] not in transformers.CONFIG_MAPPING:
        raise UsageError(
            f"its model_type is {given['model_type'][:40]}, which transformers "
            f"{transformers.__version__} does not know. Check it, or upgrade transformers."
        )
    try:
        return transformers.AutoConfig.for_model(**given)
    except Exception as error:
        raise UsageError(f"transformers refuses it: {_short(error)}") from None


def measure(config: Any) -> BuiltModel:
    root, text = _on_meta(config), config.get_text_config()
    plan, anatomy = checked_plan(root), Anatomy(root)
    stages = 1 if getattr(plan, "no_layers", "") else min(2, len(anatomy.layers))
    model = ShardedModel(root, plan, Grid(1, 1, stages), torch.device("meta"), gather_logits=True)
    layers = [layer.module for layer in model.layers] or [anatomy.layers]
    places = {id(x): index for index, layer in enumerate(layers) for x in layer.parameters()}
    adapted = {id(x.weight) for layer in layers for x in layer.modules() if is_projection(x)}
    head = root.get_output_embeddings() or nn.Module()
    counted = {id(x) for part in (anatomy.body, head) for x in part.parameters()}

    spaces, added = model.geometry.spaces, Counter[int]()
    own: dict[int, set[int]] = defaultdict(set)  # each layer's spaces
    whole = [[0, 0] for _ in layers]
    ends, beside, largest = [0, 0], 0, Counter({"": 0})
    for entry in model.parameters:
        placement, layer = entry.placement, places.get(id(entry.tensor))
        size, adapts = math.prod(placement.shape), id(entry.tensor) in adapted
        if text is not config and id(entry.tensor) not in counted:
            beside += size
        elif placement.segments:
            across, widths = size // placement.shape[placement.dim], Counter[int]()
            for segment in placement.segments:
                widths[segment.index] += segment.width
            for index, width in widths.items():
                largest[spaces[index].name] = max(largest[spaces[index].name], width * across)
                added[index] += width * adapts
            if layer is not None:
                own[layer].update(widths)
                whole[layer][1] += across * adapts
        else:
            largest[""] = max(largest[""], size)
            everywhere = stages > 1 and placement.space == REPLICATED
            if layer is None or everywhere:
                ends[not everywhere] += size
            else:
                whole[layer][0] += size
                whole[layer][1] += sum(placement.shape) * adapts

    def measured(layer: int) -> MeasuredLayer:
        order = sorted(own[layer])
        follows = {i: order.index(x) for i in order if (x := spaces[i].follows) is not None}
        found = ((replace(spaces[i], follows=follows.get(i)), added[i]) for i in order)
        return MeasuredLayer(tuple(found), (whole[layer][0], whole[layer][1]))

    rows = {space.name: space.item_params for space in spaces}
    embedding = root.get_input_embeddings().weight
    return BuiltModel(
        *(len(embedding), embedding.shape[1], len(layers)),
        **_typical_sizes(model, text),
        tied=getattr(head, "weight", None) is embedding,
        family=text.model_type,
        beside=beside,
        measured=tuple(map(measured, range(len(layers)))),
        ends=(ends[0], ends[1]),
        row_params=(rows.get("vocabulary rows", 0), rows.get("rows of the head", 0)),
        largest=tuple(largest.items()),
        dense_experts=bool(model.rewritten),
    )


def _typical_sizes(model: ShardedModel, text: Any) -> dict[str, Any]:
    """Those of a Llama or a Mixtral like it, for the activations and the speed."""
    spaces, hidden = model.geometry.spaces, model.root.get_input_embeddings().weight.shape[1]  # type: ignore[operator]

    def most(ending: str) -> Space:
        found = (x for x in spaces if x.name.endswith(ending) and x.follows is None)
        return max(found, key=lambda space: space.size, default=Space("", 0, 0))

    heads, experts = most(" heads"), most(" experts")
    kv = (x.size for x in spaces if x.follows is not None and spaces[x.follows] is heads)
    segments = (x for entry in model.parameters for x in entry.placement.segments)
    chosen = getattr(text, "num_experts_per_tok", None)
    return {
        "heads": heads.size or 1,
        "kv_heads": next(kv, heads.size or 1),
        "head_dim": [hidden, *(x.width for x in segments if x.space is heads and x.width > 1)][-1],
        "channels": most(" channels").size,
        "qk_norm": any(".q_norm." in entry.name for entry in model.parameters),
        "experts": experts.size,
        "active_experts": (chosen if isinstance(chosen, int) else experts.size)
        * bool(experts.size),
        "expert_channels": experts.item_params // (3 * hidden),
    }


def _on_meta(config: Any) -> Any:
    """The language model alone, if the rest needs a library that is not installed."""
    text = config.get_text_config()
    ways = [(transformers.AutoModelForImageTextToText, config)] * (text is not config)
    errors = []
    for auto, settings in (
        *ways,
        *((transformers.AutoModelForCausalLM, x) for x in (config, text)),
    ):
        try:
            with torch.device("meta"):
                return auto.from_config(settings)
        except Exception as error:
            errors.append(error)
    raise UsageError(f"transformers builds no causal language model of it: {_short(errors[0])}")


def _short(error: Exception) -> str:
    return " ".join(str(error).split())[:200]
