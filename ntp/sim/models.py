"""A model's spaces and memory from its sizes alone, as the runtime would find them in the model."""

from dataclasses import dataclass, replace

from ntp.layout.memory import Memory
from ntp.layout.units import Geometry, Space, block_size

# For each parameter under AdamW, bytes of weights, of all that a reshard moves, and of all that a
# worker keeps. Narrow weights have a float32 master copy; gradients and moments are float32.
DTYPES = {"float32": (4, 12, 16), "bfloat16": (2, 14, 18)}
_CHUNK_BYTES = 32 << 20


@dataclass(frozen=True)
class Model:
    vocab: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    channels: int
    tied: bool = False
    family: str = "llama"
    head_dim: int = 0  # 0 for hidden / heads
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    positions: int = 0  # that are learned
    experts: int = 0
    active_experts: int = 0
    expert_channels: int = 0
    shared_channels: int = 0
    dense_layers: int = 0  # before the first with experts

    def spaces(self, tp: int) -> tuple[Space, ...]:
        gpt2, hidden, dim = self.family == "gpt2", self.hidden, self._dim
        layer, attention = ("transformer.h", "attn") if gpt2 else ("model.layers", "self_attn")
        row = hidden * (1 if self.tied else 2)
        inputs = 1 if gpt2 else 2  # an MLP's input projections
        channel = hidden + inputs * (hidden + self.mlp_bias)
        head = dim * (hidden + self.qkv_bias)
        spaces = [
            Space("replicated", 1, self._replicated()),
            Space("vocabulary rows", self.vocab, row, block_size(self.vocab, tp)),
        ]

        def mlp(name: str, size: int) -> Space:
            return Space(f"{name} channels", size, channel, block_size(size, tp))

        for index in range(self.layers):
            name, heads = f"{layer}.{index}", len(spaces)
            spaces += [
                Space(f"{name}.{attention} heads", self.heads, head + dim * hidden),
                Space(f"{name}.{attention} KV heads", self.kv_heads, 2 * head, follows=heads),
            ]
            if not self.experts or index < self.dense_layers:
                spaces.append(mlp(f"{name}.mlp", self.channels))
                continue
            expert = 3 * hidden * self.expert_channels
            spaces.append(Space(f"{name}.mlp.experts experts", self.experts, expert))
            if self.shared_channels:
                spaces.append(mlp(f"{name}.mlp.shared_experts", self.shared_channels))
        return tuple(spaces)

    @property
    def params(self) -> int:
        return sum(space.size * space.item_params for space in self.spaces(1))

    def token_flops(self, seq_len: int) -> float:
        """Forward and backward: six for each weight that a token meets, and causal attention."""
        unused = (self.experts - self.active_experts) * 3 * self.hidden * self.expert_channels
        looked_up = (self.positions + (0 if self.tied else self.vocab)) * self.hidden
        met = self.params - unused * self._sparse_layers - looked_up
        return 6.0 * (met + self.layers * self.heads * self._dim * seq_len)

    def stage(self, stages: int) -> "Model":
        """A pipeline's largest stage, which has one of the vocabulary's two matrices."""
        if stages == 1:
            return self
        return replace(self, layers=-(-self.layers // stages), tied=True, dense_layers=0)

    def memory(self, geometry: Geometry, dtype: str, limit_bytes: float) -> Memory:
        weight, _, kept = DTYPES[dtype]
        replicated, *sharded = (space.item_params * kept for space in geometry.spaces)
        if self.family == "glm4_moe":  # each router has a bias that is not trained
            replicated += self._sparse_layers * self.experts * weight
        item_bytes = (replicated, *sharded)
        share_bytes = geometry.measure(geometry.home[0], item_bytes)
        buffers = 4 * min(_CHUNK_BYTES, share_bytes) + 2 * 4 * self._largest_tensor(geometry)
        return Memory(int(limit_bytes), item_bytes, buffers)

    @property
    def _dim(self) -> int:
        return self.head_dim or self.hidden // self.heads

    @property
    def _sparse_layers(self) -> int:
        return max(0, self.layers - self.dense_layers) if self.experts else 0

    def _replicated(self) -> int:
        norm = self.hidden * (2 if self.family == "gpt2" else 1)
        layer = norm * (4 if self.family == "gemma3_text" else 2) + 2 * self._dim * self.qk_norm
        layer += self.hidden * (self.output_bias + self.mlp_bias)
        routers = self._sparse_layers * self.experts * self.hidden
        return self.layers * layer + routers + norm + self.positions * self.hidden

    def _largest_tensor(self, geometry: Geometry) -> int:
        """In the first column."""
        counts = [geometry.item_count(s, units) for s, units in enumerate(geometry.home[0])]
        rows = [counts[1], self.positions, self.experts if self._sparse_layers else 0]
        for index, (space, count) in enumerate(zip(geometry.spaces, counts, strict=True)):
            if space.follows is not None:
                heads = counts[index - 1]
                fused = self.family in ("gpt2", "phi3")
                rows.append(self._dim * (heads + 2 * count if fused else heads))
            elif space.name.endswith("channels"):
                rows.append(count * (2 if self.family == "phi3" else 1))
            elif space.name.endswith("experts"):
                rows.append(count * 2 * self.expert_channels)
        return max(rows) * self.hidden
