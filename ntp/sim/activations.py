"""What a worker's passes take beyond its weights and state, from what transformers' models save.

The private methods count bytes for one token, and their `part` is the worker's share of the tokens
between blocks. Attention is a fused kernel's, with no mask and no
dropout. The peak comes in the loss or in the backward pass of the stage's last layer, while the
most micro-batches are held. `benchmarks/suites/memory.py` holds it against real jobs.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ntp.layout.loss_chunks import count_chunks
from ntp.layout.memory import Activations
from ntp.layout.units import Geometry
from ntp.sim.models import Model

_WIDE = 4  # bytes of a float32
_INDICES = 64  # a token's id, its label, its position and the loss's own


@dataclass(frozen=True, kw_only=True)
class CountedActivations(Activations):
    """One stage's, for the planner. `whole_bytes` has the buffers of the gradient sync."""

    model: Model
    geometry: Geometry
    stage: int
    size: int  # bytes of one weight
    tokens: int  # in a micro-batch
    passes: int  # micro-batches that the stage holds at once
    checkpointing: bool
    sequence_parallel: bool = False
    selective: bool = False

    def of_items(self, counts: Sequence[int], degree: int) -> int:
        model, stages = self.model, self.geometry.grid.stages
        part = -(-self.tokens // degree) / self.tokens if self.sequence_parallel else 1.0
        layers, in_backward, rows = self._layers(counts, part)
        state = self.size * model.hidden * part  # between two layers
        kept = state * len(layers) if self.checkpointing else sum(layers)
        kept += _INDICES + 2 * model.dim * _WIDE  # and the rotary tables
        # A stage keeps what it was handed and what it handed on, until their backward pass.
        kept += state * ((self.stage > 0) + (self.stage < stages - 1))
        extra = in_backward + self.checkpointing * max(layers)
        if self.stage == stages - 1:
            extra = max(extra, self._head(rows, part))
        largest = model.largest_tensor(self.geometry, counts) * (not model.lora)
        # A weight's gradient may pass through a tensor of its own, and AdamW's update takes two.
        passes = round(self.tokens * (self.passes * kept + extra)) + self.size * largest
        tables = 8 * (model.vocab + rows)  # from token ids to the rows held, and back
        return self.whole_bytes + tables + max(passes, 2 * _WIDE * largest)

    def _layers(self, counts: Sequence[int], part: float) -> tuple[list[float], float, int]:
        """What each layer saves, the most that a backward pass adds, and the vocabulary's rows."""
        model, geometry, widest, rows = self.model, self.geometry, 0, 0
        attention: dict[str, float] = {}  # these two are by the name of the layer
        mlps: dict[str, float] = defaultdict(float)
        kv_spaces = {heads: space for space, (heads, _) in geometry.followers.items()}
        for index in sorted(geometry.stages[self.stage].spaces):
            space, count = geometry.spaces[index], counts[index]
            layer = _layer_of(space.name)
            if space.name.endswith(" heads") and space.follows is None:
                saved = self._attention(count, counts[kv_spaces.get(index, index)])
                attention[layer] = attention.get(layer, 0) + saved
            elif space.name.endswith(" channels"):
                mlps[layer] += self._mlp(count, part)
                widest = max(widest, count)
            elif space.name.endswith(" experts"):
                mlps[layer] += self._experts(model.count_routes(count), part)
                widest = max(widest, model.count_routes(count) * model.expert_channels)
            elif "rows" in space.name:
                rows = count
        # What stays replicated in the place of an attention is taken to save as a whole one does.
        whole = self._attention(model.heads, model.kv_heads)
        layers = [attention.get(x, whole) + mlps[x] for x in {**attention, **mlps}]
        layers += [whole] * (model.cut(geometry.grid.stages)[0][self.stage] - len(layers))
        entry = self._norms() * part + self._block_input(1 if model.fused else 3, part)
        return [entry + saved for saved in layers], self._backward(widest, part), rows

    def _norm(self, width: int) -> int:
        """Its input in float32, and the normalized one for the weight's gradient."""
        if self.model.family == "gpt2":
            return self.size * width + 2 * _WIDE
        normalized = _WIDE if self.model.family == "gemma3_text" else self.size
        return (_WIDE + normalized * (not (self.model.lora or self.selective))) * width + _WIDE

    def _norms(self) -> int:
        return self._norm(self.model.hidden) * (4 if self.model.family == "gemma3_text" else 2)

    def _input(self, width: int, projections: int = 1) -> int:
        """Of some projections. Each adapter saves its own float32 copy of a narrower one."""
        if not self.model.lora:
            return self.size * width
        copies = 1 if self.size == _WIDE else projections
        return _WIDE * (copies * width + projections * self.model.lora)

    def _block_input(self, projections: int, part: float) -> float:
        """A norm's output. If it is a product of two saved tensors, it can be recomputed."""
        model, adapters = self.model, self._input(0, projections)
        if self.selective and not model.lora and model.family != "gpt2":
            return 0
        if part < 1 and not self.checkpointing:  # it is gathered again
            return self.size * model.hidden * part + adapters
        return self._input(model.hidden, projections)

    def _attention(self, heads: int, kv_heads: int) -> int:
        model = self.model
        if kv_heads > 1 and heads * model.kv_heads != kv_heads * model.heads:
            kv_heads = heads  # groups may be unequal, and then each query head has its own copy
        saved = self.size * model.dim * 2 * (heads + kv_heads) + _WIDE * heads
        if model.family == "phi3":  # the values keep their projection's whole output alive
            saved += self.size * model.dim * (heads + kv_heads)
        if model.lora:  # otherwise the output projection saves what the kernel did
            saved += self._input(model.dim * heads * (self.size < _WIDE))
        if model.family in ("phi3", "glm4_moe"):  # the kernel's output is copied
            saved += self.size * model.dim * heads
        return saved + model.qk_norm * (heads + kv_heads) * self._norm(model.dim)

    def _mlp(self, channels: int, part: float) -> float:
        model = self.model
        inner = 4 if model.family == "gpt2" else 3  # GELU's terms; the gate, its SiLU and `up`
        inner -= self.selective and model.family != "gpt2"
        saved = self._block_input(1 if model.fused else 2, part) + inner * self.size * channels
        return saved + self._input(0 if self.selective else channels)

    def _experts(self, routes: int, part: float) -> float:
        """Under grouped_mm, every worker has rows for all of a token's routes."""
        model = self.model
        route = self.size * (3 * model.hidden + 4 * model.expert_channels) + _INDICES
        router = _WIDE * 2 * model.experts
        router += (_WIDE if model.family == "glm4_moe" else self.size) * model.hidden
        return routes * route + router * part

    def _backward(self, channels: int, part: float) -> float:
        """The gradients in an MLP; or, once that has freed what it saved, those in its norm."""
        model, size = self.model, _WIDE if self.model.lora else self.size
        in_mlp = 2 * size * (channels + model.hidden * max(1, model.active_experts))
        in_mlp += bool(model.lora) * 3 * _WIDE * model.hidden  # an adapter's output, scaled, added
        in_mlp += self.selective * size * (2 * channels + model.hidden)
        in_mlp += (part < 1) * 3 * self.size * model.hidden  # what is gathered, and its buffers
        in_norm = (4 * _WIDE + self.size) * model.hidden * part
        return max(in_mlp, in_norm - self._mlp(channels, part))

    def _head(self, rows: int, part: float) -> float:
        """A chunk's logits, and the loss's temporary in float32, after a copy of narrower ones.

        Beside them are the head's input, its gradient, and a chunk's or a sum's copy of each.
        """
        hidden = self.model.hidden
        logit = self.size + _WIDE * (1 if self.size == _WIDE else 2)
        logits = logit * rows / count_chunks(self.tokens, hidden)
        return self._norm(hidden) * part + 4 * self.size * hidden + logits


@functools.cache
def _layer_of(space: str) -> str:
    return re.sub(r"(\.\d+)\..*", r"\1", space)
