"""The declarative form that says how a model is split. docs/plans.md is the guide.

A block's `module` is its name in `named_modules()`, where `*` stands for one level. The other names
are relative to it. The block's output must be a sum over its units.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True)
class Attention:
    """Split by query heads. A KV head goes to each worker that has one of its query heads."""

    module: str
    _: KW_ONLY
    # The query, key and value projections; or one name, if their outputs are concatenated in one;
    # or none, if `per_head` has them all.
    inputs: str | Sequence[str] = ("q_proj", "k_proj", "v_proj")
    output: str = "o_proj"
    head_dim: int | str = "head_dim"  # as `output` takes a head; or the attribute that holds that
    heads: int | str | None = None  # their count or its attribute, in place of `head_dim`
    shared: Sequence[str] = ()  # submodules and parameters that all heads use
    # Submodules and parameters with an equal part for each query head, as a gate or sinks have. A
    # mapping also gives the sizes, or their attributes, of the stretches that one concatenates.
    per_head: Sequence[str] | Mapping[str, Sequence[int | str]] = ()
    per_kv_head: Sequence[str] = ()  # the same for each KV head, but for projections
    full_norms: Sequence[str] = ()  # RMS norms across all heads: the queries', then the keys'
    # Called with (module, heads, kv_heads) whenever a worker's counts change, to set whatever the
    # forward code reads. Both are 1 or more, and kv_heads divides heads.
    resize: Callable[[Any, int, int], None] | None = None


@dataclass(frozen=True)
class MLP:
    """Split by channels. An input projection may concatenate several, as a fused gate and up."""

    module: str
    _: KW_ONLY
    inputs: str | Sequence[str] = ("gate_proj", "up_proj")
    output: str = "down_proj"
    shared: Sequence[str] = ()


@dataclass(frozen=True)
class Experts:
    """Split by experts: the first dimension of each of the module's parameters.

    It is called as `module(hidden, expert_ids, weights)` and returns the weighted sum. The router
    is outside it. An id equal to the module's count of experts must be skipped.
    """

    module: str
    _: KW_ONLY
    resize: Callable[[Any, int], None] | None = None  # called with (module, experts)


@dataclass(frozen=True)
class DenseExperts(Experts):
    """Llama 4's: each expert takes every token, scaled by its score from the `router` beside it."""


@dataclass(frozen=True)
class Vocabulary:
    """Split by rows: the token embedding and, if there is one, the output head."""

    embedding: str
    _: KW_ONLY
    head: str | None = None


@dataclass(frozen=True)
class Layers:
    """The modules that the hidden state passes through, one after another. It splits nothing.

    Each takes that state as its first tensor, and returns the next as its first.
    """

    module: str


Block = Attention | MLP | Experts | Vocabulary
Plan = Sequence[Block | Layers]
