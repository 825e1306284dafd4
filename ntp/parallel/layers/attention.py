"""Attention, split by query heads. The same serves latent and linear attention.

    q_proj   [head 0][head 1][head 2][head 3]      `per_head` tensors are cut alike
    k_proj   [     KV 0     ][     KV 1     ]      a KV head goes with each of its query heads

Kernels take only equal groups. A worker with heads 0 to 2 therefore gives each its own copy of K
and V: it *picks* KV heads 0, 0 and 1 from the two that it stores.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ntp.errors import UsageError
from ntp.layout import ranges
from ntp.layout.units import Geometry, Share
from ntp.parallel.layers.blocks import ColumnRowBlock, Forward, Segments
from ntp.parallel.layers.full_norm import FullNorm
from ntp.parallel.layers.projection import override
from ntp.parallel.layers.region import Context
from ntp.parallel.plans import plan
from ntp.parallel.plans.derive import is_projection
from ntp.parallel.plans.registry import Registry, parameters_of


@dataclass(frozen=True)
class _ByHead:
    """A parameter that is split by heads, and that the block's code reads by itself."""

    owner: nn.Module
    name: str
    width: int  # of a head, in its first dimension
    by_kv: bool


class ShardedAttention(ColumnRowBlock):
    def __init__(
        self, registry: Registry, name: str, module: nn.Module, spec: plan.Attention
    ) -> None:
        parts = dict(module.named_modules())
        more = [part for part in spec.per_head if is_projection(parts.get(part))]
        super().__init__(registry, name, module, spec, more)
        self._name, self._spec = name, spec
        sizes = [column.outputs for column in self.columns[: len(self.columns) - len(more)]]
        self._dim, self._count, self._kv_count = self._measure(sizes)
        self._heads = self._kv = registry.space(f"{name} heads", self._count)
        if sizes:
            self._kv = registry.space(f"{name} KV heads", self._kv_count, follows=self._heads)
        self._inputs = len(sizes)
        self._picks: list[Tensor | None] = []
        self._kv_pick: Tensor | None = None

        row = [(self._heads, self._dim)]
        columns: list[Segments] = [[*row, *[(self._kv, self._dim)] * 2]] * (len(sizes) == 1)
        if len(sizes) == 3:
            named = zip(spec.inputs, sizes, (False, True, True), strict=True)
            columns = [self._segments(*one) for one in named]
        further = zip(more, self.columns[len(sizes) :], strict=True)
        columns += [self._segments(part, column.outputs, False) for part, column in further]
        self.claim(registry, columns, row)

        others = [part for part in spec.per_head if part not in more]
        self._by_head = self._claim_parts(registry, [*others, *spec.full_norms[:1]], False)
        self._by_head += self._claim_parts(
            registry, [*spec.per_kv_head, *spec.full_norms[1:]], True
        )
        self._norms = [FullNorm(f"{name}.{part}", parts[part]) for part in spec.full_norms]
        self._explain_leftovers(registry)

    def _measure(self, sizes: list[int]) -> tuple[int, int, int]:
        """The size of a head as the output projection takes it, and both counts of heads."""
        spec, total = self._spec, self.row.inputs
        if spec.heads is None:
            dim = self._number(spec.head_dim, "head_dim")
        else:
            dim = total // max(1, self._number(spec.heads, "heads"))
        values = (sizes[0] - total) / 2 if len(sizes) == 1 else [total, *sizes][-1]
        fits = len(sizes) in (0, 1, 3) and self.columns and min(dim, values) > 0
        if not fits or values % dim or total % values:
            raise UsageError(
                f"{self._name} has input projections with {sizes} outputs and an output projection "
                f"with {total} inputs, which are not whole query, key and value heads of size "
                f"{dim}. Check the plan's inputs, output and head_dim."
            )
        return dim, total // dim, int(values) // dim

    def _number(self, given: int | str, what: str) -> int:
        if isinstance(given, str) and not hasattr(self.module, given):
            raise UsageError(
                f"{self._name} has no attribute {given}: give ntp.Attention the {what}."
            )
        number: int = getattr(self.module, given) if isinstance(given, str) else given
        return number

    def _segments(self, part: str, size: int, by_kv: bool) -> Segments:
        space, count = (self._kv, self._kv_count) if by_kv else (self._heads, self._count)
        stated = self._spec.per_head
        given = stated.get(part, ()) if isinstance(stated, Mapping) else ()
        sizes = [self._number(one, f"sizes in {part}") for one in given] or [size]
        if sum(sizes) != size or any(one % count or not one for one in sizes):
            raise UsageError(
                f"{self._name}.{part} has a size of {size}, which is no equal part for each of "
                f"{count} {'KV ' * by_kv}heads. If all heads use the whole of it, name it in "
                "`shared`."
            )
        return [(space, one // count) for one in sizes]

    def _claim_parts(self, registry: Registry, parts: Sequence[str], by_kv: bool) -> list[_ByHead]:
        places = {
            id(tensor): (owner, name)
            for owner in self.module.modules()
            for name, tensor in owner.named_parameters(recurse=False)
        }
        found = []
        for part in parts:
            for tensor in parameters_of(self.module, part, self._name):
                segments = self._segments(part, len(tensor) if tensor.dim() else 0, by_kv)
                registry.claim(tensor, self.region, 0, segments)
                found.append(_ByHead(*places[id(tensor)], sum(w for _, w in segments), by_kv))
        return found

    def _explain_leftovers(self, registry: Registry) -> None:
        for part, tensor in registry.unclaimed(self.module):
            owner, size = part.rpartition(".")[0], len(tensor) if tensor.dim() else 0
            whole = (self._count * self._dim, self._kv_count * self._dim)
            is_norm = bool(owner) and tensor.dim() == 1
            if is_norm and size != self._dim and size in whole:
                advice = f"It spans all heads: if it is an RMS norm, name {owner} in `full_norms`."
            elif size in (self._count, whole[0]) and not (is_norm and size == self._dim):
                advice = f"It has a part for each head: name {owner or part} in `per_head`."
            else:
                advice = f"If all heads use the whole of it, name {owner or part} in `shared`."
            raise UsageError(f"The plan does not say how to split {self._name}.{part}. {advice}")

    def install(self, context: Context) -> None:
        def with_stand_ins(forward: Forward, *args: Any, **kwargs: Any) -> Any:
            replaced = self._stand_in()
            try:
                return forward(*args, **kwargs)
            finally:
                for one in replaced:
                    del vars(one.owner)[one.name]

        if self._by_head:  # inside the region's edge, where its weights have arrived
            override(self.module, with_stand_ins, compiles=True)
        super().install(context)
        for norm in self._norms:
            norm.install(context, self._has_gradient)

    @torch.compiler.disable
    def _stand_in(self) -> list[_ByHead]:
        """Hides the parameters that are not as the code expects them, by plain attributes."""
        picked = self._kv_pick is not None
        replaced = [one for one in self._by_head if self._empty or (one.by_kv and picked)]
        for one in replaced:
            stored: Tensor = getattr(one.owner, one.name)
            if self._empty or self._kv_pick is None:
                values = stored.new_zeros(one.width, *stored.shape[1:])
            else:
                values = stored.unflatten(0, (-1, one.width))[self._kv_pick].flatten(0, 1)
            vars(one.owner)[one.name] = values
        return replaced

    def _has_gradient(self) -> bool:
        """Whether the present call has a backward pass. All workers find the same."""
        tensors = (*(self._entered or ()), *self.module.parameters())
        return any(isinstance(x, Tensor) and x.requires_grad for x in tensors)

    def resize(self, geometry: Geometry, share: Share, device: torch.device) -> None:
        own, group = list(ranges.members(share[self._heads])), self._count // self._kv_count
        place = {kv: i for i, kv in enumerate(ranges.members(share[self._kv]))}
        needs = [place[head // group] for head in own]
        heads, kv_heads = len(needs), len(place)
        self._picks, self._kv_pick = [None] * len(self.columns), None
        # A KV head counts once in its group of workers: with the first of its query heads.
        counted = [kv * group in own for kv in place]
        if any(needs.count(i) * kv_heads != heads for i in range(kv_heads)):
            self._kv_pick = torch.tensor(needs).to(device)
            if self._inputs == 1:
                fused = [*range(heads), *(heads + at + i for at in (0, kv_heads) for i in needs)]
                self._picks[0] = torch.tensor(fused).to(device)
            else:
                self._picks[1:3] = self._kv_pick, self._kv_pick
            kv_heads, counted = heads, [head % group == 0 for head in own]
        for norm, counts in zip(self._norms, ([True] * heads, counted), strict=False):
            norm.resize(counts or [False], device)
        self._resized(heads)
        for one in self._by_head:
            if isinstance(depthwise := one.owner, nn.Conv1d):
                channels = one.width * max(kv_heads if one.by_kv else heads, 1)
                depthwise.groups = depthwise.in_channels = depthwise.out_channels = channels
        if self._spec.resize is not None:
            self._spec.resize(self.module, max(heads, 1), max(kv_heads, 1))

    def _arrange(self, index: int, output: Tensor) -> Tensor:
        pick = self._picks[index]
        if pick is None:
            return output
        width = self._dim if self._inputs == 1 else self._widths[index]
        return output.unflatten(-1, (-1, width)).index_select(-2, pick).flatten(-2)
