"""What a worker's passes take beyond its weights and state, from what transformers' models save.

The private methods count bytes for one token. Attention is a fused kernel's, with no mask and no
dropout. The peak comes in the loss or in the backward pass of the stage's last layer, while the
most micro-batches are held. `benchmarks/suites/memory.py` holds it against real jobs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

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

    def of_items(self, counts: Sequence[int]) -> int:
        model, stages = self.model, self.geometry.grid.stages
        layers, in_backward, rows = self._layers(counts)
        state = self.size * model.hidden  # between two layers
        kept = state * len(layers) if self.checkpointing else sum(layers)
        kept += _INDICES + 2 * model.dim * _WIDE  # and the rotary tables
        # A stage keeps what it was handed and what it handed on, until their backward pass.
        kept += state * ((self.stage > 0) + (self.stage < stages - 1))
        extra = in_backward + self.checkpointing * max(layers)
        if self.stage == stages - 1:
            extra = max(extra, self._head(rows))
        largest = model.largest_tensor(self.geometry, counts) * (not model.lora)
        # A weight's gradient may pass through a tensor of its own, and AdamW's update takes two.
        passes = self.tokens * (self.passes * kept + extra) + self.size * largest
        tables = 8 * (model.vocab + rows)  # from token ids to the rows held, and back
        return self.whole_bytes + tables + max(passes, 2 * _WIDE * largest)

    def _layers(self, counts: Sequence[int]) -> tuple[list[int], int, int]:
        """What each layer saves, the most that a backward pass adds, and the vocabulary's rows."""
        model, layers, widest, rows = self.model, [], 0, 0
        for index in sorted(self.geometry.stages[self.stage].spaces):
            space, count = self.geometry.spaces[index], counts[index]
            if space.follows is not None:
                layers.append(self._norms() + self._attention(counts[space.follows], count))
            elif space.name.endswith(" channels"):
                layers[-1] += self._mlp(count)
                widest = max(widest, count)
            elif space.name.endswith(" experts"):
                layers[-1] += self._experts()
                widest = max(widest, model.active_experts * model.expert_channels)
            elif "rows" in space.name:
                rows = count
        return layers, self._backward(widest), rows

    def _norm(self, width: int) -> int:
        """Its input in float32, and the normalized one for the weight's gradient."""
        if self.model.family == "gpt2":
            return self.size * width + 2 * _WIDE
        normalized = _WIDE if self.model.family == "gemma3_text" else self.size
        return (_WIDE + normalized * (not self.model.lora)) * width + _WIDE

    def _norms(self) -> int:
        return self._norm(self.model.hidden) * (4 if self.model.family == "gemma3_text" else 2)

    def _input(self, width: int, projections: int = 1) -> int:
        """Of some projections. Each adapter saves its own float32 copy of a narrower one."""
        if not self.model.lora:
            return self.size * width
        copies = 1 if self.size == _WIDE else projections
        return _WIDE * (copies * width + projections * self.model.lora)

    def _attention(self, heads: int, kv_heads: int) -> int:
        model = self.model
        if kv_heads > 1 and heads * model.kv_heads != kv_heads * model.heads:
            kv_heads = heads  # groups may be unequal, and then each query head has its own copy
        saved = self._input(model.hidden, 1 if model.fused else 3)
        saved += self.size * model.dim * 2 * (heads + kv_heads) + _WIDE * heads
        if model.family == "phi3":  # the values keep their projection's whole output alive
            saved += self.size * model.dim * (heads + kv_heads)
        if model.lora:  # otherwise the output projection saves what the kernel did
            saved += self._input(model.dim * heads * (self.size < _WIDE))
        if model.family in ("phi3", "glm4_moe"):  # the kernel's output is copied
            saved += self.size * model.dim * heads
        return saved + model.qk_norm * (heads + kv_heads) * self._norm(model.dim)

    def _mlp(self, channels: int) -> int:
        model = self.model
        inner = 4 if model.family == "gpt2" else 3  # GELU's terms; the gate, its SiLU and `up`
        saved = self._input(model.hidden, 1 if model.fused else 2)
        return saved + inner * self.size * channels + self._input(channels)

    def _experts(self) -> int:
        """Under grouped_mm, every worker has rows for all of a token's routes."""
        model = self.model
        route = self.size * (3 * model.hidden + 4 * model.expert_channels) + _INDICES
        router = _WIDE * 2 * model.experts
        router += (_WIDE if model.family == "glm4_moe" else self.size) * model.hidden
        return model.active_experts * route + router

    def _backward(self, channels: int) -> int:
        """The gradients in an MLP; or, once that has freed what it saved, those in its norm."""
        model, size = self.model, _WIDE if self.model.lora else self.size
        in_mlp = 2 * size * (channels + model.hidden * max(1, model.active_experts))
        return max(in_mlp, (4 * _WIDE + self.size) * model.hidden - self._mlp(channels))

    def _head(self, rows: int) -> int:
        """The logits, and the loss's temporary in float32, after a copy of narrower ones."""
        hidden = self.model.hidden
        logit = self.size + _WIDE * (1 if self.size == _WIDE else 2)
        return self._norm(hidden) + 2 * self.size * hidden + logit * rows
