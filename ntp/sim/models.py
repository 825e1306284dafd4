"""A model's spaces and memory from its sizes alone, as the runtime would find them in the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from operator import sub

from ntp.layout.cut import LOOKUP_COST, cut_layers, stage_work
from ntp.layout.grid import Grid
from ntp.layout.memory import Memory
from ntp.layout.units import Geometry, Space, block_size

# For each parameter under AdamW, bytes of weights, of all that a reshard moves, and of all that a
# worker keeps. Narrow weights have a float32 master copy; gradients and moments are float32.
DTYPES = {"float32": (4, 12, 16), "bfloat16": (2, 14, 18)}
WEIGHT, MOVED, KEPT = range(3)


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
    lora: int = 0  # the rank of float32 adapters on the layers' projections; all else is frozen
    beside: int = 0  # parameters outside the language model, which are not counted

    def spaces(self, tp: int, stages: int = 1) -> tuple[Space, ...]:
        last, (before, after), (embedding, head) = stages - 1, self._ends, self._row_params
        homes = [stage for stage, count in enumerate(self.cut(stages)[0]) for _ in range(count)]
        whole = [0] * last + [after]  # each stage's parameters that are not sharded
        rows = Space("vocabulary rows", self.vocab, embedding, block_size(self.vocab, tp))
        spaces = [Space("replicated", 1, before), rows]
        if not embedding:
            spaces.pop()
        elif not last:
            spaces[1] = replace(rows, item_params=embedding + head)
        elif self.tied:
            spaces[1] = replace(rows, stages=(0, last))
        for index, stage in enumerate(homes):
            whole[stage] += self._layer_replicated(index)
            spaces += [replace(x, stages=(stage,)) for x in self._layer(index, tp, len(spaces))]
        if not last:
            return Space("replicated", 1, spaces[0].item_params + whole[0]), *spaces[1:]
        spaces += [replace(rows, name="rows of the head", item_params=head, stages=(last,))] * bool(
            head
        )
        for stage, params in enumerate(whole):
            span = (stage,)
            spaces.append(Space(f"replicated in {span}", 1, params, stages=span, replicated=True))
        return tuple(spaces)

    def cut(self, stages: int) -> tuple[tuple[int, ...], tuple[float, ...]]:
        """Each stage's count of layers, and its work."""
        if stages == 1:
            return (self.layers,), (1.0,)
        rows = self.vocab * self.hidden
        return _cut(self._layer_costs, rows * LOOKUP_COST, rows + self._ends[1], stages)

    def geometry(self, grid: Grid) -> Geometry:
        return Geometry(self.spaces(grid.tp, grid.stages), grid, self.cut(grid.stages)[1])

    @cached_property
    def params(self) -> int:
        return sum(space.size * space.item_params for space in self.spaces(1))

    def token_flops(self, seq_len: int) -> float:
        """Forward and backward: six for each weight that a token meets, and causal attention."""
        met = sum(self._layer_costs) + self._norm + self.vocab * self.hidden
        return 6.0 * (met + self.layers * self.heads * self.dim * seq_len)

    def item_bytes(self, grid: Grid, dtype: str, what: int) -> tuple[int, ...]:
        """For each space, the `WEIGHT`, `MOVED` or `KEPT` bytes of one item."""
        spaces = self.spaces(grid.tp, grid.stages)
        if not self.lora:
            return tuple(space.item_params * DTYPES[dtype][what] for space in spaces)
        frozen = (x.item_params for x in replace(self, lora=0).spaces(grid.tp, grid.stages))
        return tuple(
            base * DTYPES[dtype][WEIGHT] + (space.item_params - base) * DTYPES["float32"][what]
            for space, base in zip(spaces, frozen, strict=True)
        )

    def memory(
        self, geometry: Geometry, dtype: str, limit_bytes: float, chunk_bytes: int = 32 << 20
    ) -> Memory:
        item_bytes = list(self.item_bytes(geometry.grid, dtype, KEPT))
        if self.family == "glm4_moe":  # each router has a bias that is not trained
            whole = {x.stages: index for index, x in enumerate(geometry.spaces) if x.replicated}
            for space in geometry.spaces:
                if space.name.endswith(" experts"):
                    item_bytes[whole.get(space.stages, 0)] += self.experts * DTYPES[dtype][WEIGHT]
        buffers = max(
            4 * min(chunk_bytes, geometry.measure(stage.home[0], item_bytes))
            + 2 * 4 * self.largest_tensor(geometry, stage.items[0])
            for stage in geometry.stages
        )
        moved, weights = (self.item_bytes(geometry.grid, dtype, what) for what in (MOVED, WEIGHT))
        state_bytes = tuple(map(sub, moved, weights))
        return Memory(int(limit_bytes), tuple(item_bytes), buffers, state_bytes=state_bytes)

    def largest_tensor(self, geometry: Geometry, counts: Sequence[int]) -> int:
        """Its elements, in a worker with those counts of each space's items."""
        rows = [self.positions]
        for index, (space, count) in enumerate(zip(geometry.spaces, counts, strict=True)):
            if space.follows is not None:
                heads = counts[index - 1]
                rows.append(self.dim * (heads + 2 * count if self.fused else heads))
            elif space.name.endswith("channels"):
                rows.append(count * (self.mlp_width if self.fused else 1))
            elif space.name.endswith("experts"):
                rows += [count * 2 * self.expert_channels, self.experts]
            elif "rows" in space.name:
                rows.append(count)
        return max(rows) * self.hidden

    @property
    def dim(self) -> int:
        return self.head_dim or self.hidden // self.heads

    @property
    def fused(self) -> bool:
        """Whether each block has a single input projection."""
        return self.family in ("gpt2", "phi3")

    @property
    def mlp_width(self) -> int:
        """The outputs of an MLP's input projections, for each channel."""
        return 1 if self.family == "gpt2" else 2

    def count_routes(self, held: int) -> int:
        """For how many of a token's experts a worker that holds so many keeps rows."""
        return self.active_experts

    @property
    def _ends(self) -> tuple[int, int]:
        """The replicated parameters outside the layers: those of every stage, and of the last."""
        return self.positions * self.hidden, self._norm

    @property
    def _row_params(self) -> tuple[int, int]:
        """For a row of the vocabulary: the embedding's, and those that only the head has."""
        return self.hidden, self.hidden * (not self.tied)

    @property
    def _norm(self) -> int:
        return self.hidden * (2 if self.family == "gpt2" else 1)

    @property
    def _expert(self) -> int:
        return 3 * self.hidden * self.expert_channels

    def _is_sparse(self, layer: int) -> bool:
        return self.experts > 0 and layer >= self.dense_layers

    def _layer(self, index: int, tp: int, first: int) -> list[Space]:
        """Its spaces, from the model's `first` on."""
        gpt2, hidden, dim, rank = self.family == "gpt2", self.hidden, self.dim, self.lora
        layers, attention = ("transformer.h", "attn") if gpt2 else ("model.layers", "self_attn")
        name = f"{layers}.{index}"
        channel = hidden + rank + self.mlp_width * (hidden + self.mlp_bias + rank)
        head = dim * (hidden + self.qkv_bias + rank)

        def mlp(name: str, size: int) -> Space:
            return Space(f"{name} channels", size, channel, block_size(size, tp))

        spaces = [
            Space(f"{name}.{attention} heads", self.heads, head + dim * (hidden + rank)),
            Space(f"{name}.{attention} KV heads", self.kv_heads, 2 * head, follows=first),
        ]
        if not self._is_sparse(index):
            return [*spaces, mlp(f"{name}.mlp", self.channels)]
        spaces.append(Space(f"{name}.mlp.experts experts", self.experts, self._expert))
        if self.shared_channels:
            spaces.append(mlp(f"{name}.mlp.shared_experts", self.shared_channels))
        return spaces

    @cached_property
    def _layer_costs(self) -> tuple[int, ...]:
        """The parameters that a token meets in each."""
        unused = (self.experts - self.active_experts) * self._expert
        return tuple(
            sum(space.size * space.item_params for space in self._layer(index, 1, 0))
            + self._layer_replicated(index)
            - unused * self._is_sparse(index)
            for index in range(self.layers)
        )

    def _layer_replicated(self, layer: int) -> int:
        sparse = self._is_sparse(layer)
        norms = self._norm * (4 if self.family == "gemma3_text" else 2)
        # Each adapter has one matrix on the side of its projection that is not split.
        mlp = (2 if self.fused else 3) * (not sparse or self.shared_channels > 0)
        adapters = self.lora * ((2 if self.fused else 4) + mlp)
        rows = self.output_bias + self.mlp_bias + sparse * self.experts + adapters
        return norms + 2 * self.dim * self.qk_norm + rows * self.hidden


@lru_cache(maxsize=256)
def _cut(
    costs: tuple[int, ...], before: float, after: float, stages: int
) -> tuple[tuple[int, ...], tuple[float, ...]]:
    counts = cut_layers(costs, before, after, stages)
    return tuple(counts), stage_work(costs, before, after, counts)
