"""Sharded MLPs, and what attention has in common with them. Each keeps the model's forward code.

A worker with no head or channel of a block still runs that code, on one of zeros that the output
projection ignores. So no forward code or kernel ever meets an empty dimension.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ntp.errors import UsageError
from ntp.layout import ranges
from ntp.layout.units import Geometry, Share, block_size
from ntp.parallel.layers.projection import Projection, note_trainable, override
from ntp.parallel.layers.region import Context
from ntp.parallel.layers.split import by_token
from ntp.parallel.plans import plan
from ntp.parallel.plans.registry import Registry, parameters_of, submodule

Forward = Callable[..., Any]
Segments = Sequence[tuple[int, int]]  # of a split dimension: each one's space, and an item's width


class ColumnRowBlock:
    """Input projections split by output, then an output projection split by input."""

    token_inputs = 1  # how many of its first tensors have a row for each token

    def __init__(
        self,
        registry: Registry,
        name: str,
        module: nn.Module,
        spec: plan.Attention | plan.MLP,
        more: Sequence[str] = (),
    ) -> None:
        """`more` names input projections beyond the plan's `inputs`."""
        names = [spec.inputs] if isinstance(spec.inputs, str) else spec.inputs
        *self.columns, self.row = (
            Projection(f"{name}.{part}", submodule(module, part, name))
            for part in (*names, *more, spec.output)
        )
        self.module = module
        self.region = registry.region(name, module)
        self._empty = False
        self._entered: Sequence[Any] | None = None
        for part in spec.shared:
            for tensor in parameters_of(module, part, name):
                registry.claim(tensor, self.region, None, ())
        if self.row.base.bias is not None:
            registry.leave_whole(self.row.base.bias)

    @property
    def saving_input(self) -> list[Tensor]:
        """The parameters whose gradients are computed from the block's input."""
        return [tensor for column in self.columns for tensor, _ in column.by_output()]

    def claim(self, registry: Registry, columns: Sequence[Segments], row: Segments) -> None:
        self._widths = [sum(width for _, width in segments) for segments in columns]
        for projection, segments in zip(self.columns, columns, strict=True):
            for tensor, dim in projection.by_output():
                registry.claim(tensor, self.region, dim, segments)
        for tensor, dim in self.row.by_input():
            registry.claim(tensor, self.region, dim, row)

    def install(self, context: Context) -> None:
        def block(forward: Forward, *args: Any, **kwargs: Any) -> Any:
            note_trainable(self.columns)
            given = [*args, *kwargs.values()]
            inputs = context.enter(self.region, given, self.module.training)
            self._entered = inputs
            try:
                result = forward(*inputs[: len(args)], **_named(kwargs, inputs[len(args) :]))
            finally:
                missed, self._entered = self._entered is not None, None
            if missed:
                raise UsageError(f"{self.row.name} was not called, so its block cannot be summed.")
            return result

        def row(forward: Forward, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            entered, self._entered = self._entered or (), None
            partial = self.row.product(x[..., :0]) if self._empty else forward(x, *args, **kwargs)
            total, bias = context.leave(partial, self.module, entered), self.row.base.bias
            return total if bias is None else by_token(lambda x: x + bias.to(x.dtype), total)

        override(self.module, block, compiles=True)
        self.row.install(context, first=False)
        override(self.row.module, row)
        for index, projection in enumerate(self.columns):
            projection.install(context, first=True)
            projection.wrap(self._column(index))

    def _column(self, index: int) -> Forward:
        def column(forward: Forward, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if self._empty:
                return F.pad(self.columns[index].product(x), (0, self._widths[index]))
            return self._arrange(index, forward(x, *args, **kwargs))

        return column

    def _arrange(self, index: int, output: Tensor) -> Tensor:
        return output

    def _resized(self, items: int) -> None:
        self._empty = items == 0
        for projection in (*self.columns, self.row):
            projection.refresh()


class ShardedMLP(ColumnRowBlock):
    def __init__(self, registry: Registry, name: str, module: nn.Module, spec: plan.MLP) -> None:
        super().__init__(registry, name, module, spec)
        size = self.row.inputs
        for column in self.columns:
            if column.outputs % size:
                raise UsageError(
                    f"{column.name} has {column.outputs} outputs, which is no multiple of the "
                    f"{size} inputs of {self.row.name}. Check the plan's inputs and output."
                )
        self._space = registry.space(f"{name} channels", size, block_size(size, registry.tp))
        row = [(self._space, 1)]
        self.claim(registry, [row * (column.outputs // size) for column in self.columns], row)

    def resize(self, geometry: Geometry, share: Share, device: torch.device) -> None:
        self._resized(ranges.count(share[self._space]))


def local_index(geometry: Geometry, space: int, share: Share, absent: int) -> Tensor:
    """For each item of the space, its place in this worker's shard, or `absent`."""
    table = torch.full((geometry.spaces[space].size,), absent, device="cpu")
    place = 0
    for start, stop in geometry.spaces[space].items(share[space]):
        table[start:stop] = torch.arange(place, place + stop - start, device="cpu")
        place += stop - start
    return table


@torch.compiler.disable
def _named(names: dict[str, Any], values: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(names, values, strict=True))
