"""Sharded routed experts. Every worker sees all tokens, and computes those routed to its experts.

A *route* is one of a token's top-k choices. One to another worker's expert gets an id equal to this
worker's count of experts, which a user's own module must skip. The implementations in transformers
differ in what they do with that id, so each is called in the way that is exact for it:

    batched_mm, grouped_mm   all routes, with weight 0 on the others'. Nothing is read from the
                             device. batched_mm computes them and relies on that weight; grouped_mm
                             leaves their rows unwritten, and masks them.
    eager, and any other     this worker's routes alone. Finding them takes one read from the
                             device; eager takes several for each expert anyway.
"""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

from ntp import private
from ntp.config.versions import release
from ntp.errors import UsageError
from ntp.layout import ranges
from ntp.layout.units import Geometry, Share
from ntp.parallel.layers.blocks import Forward, local_index
from ntp.parallel.layers.projection import override
from ntp.parallel.layers.region import Context
from ntp.parallel.plans import plan
from ntp.parallel.plans.registry import Registry


class ShardedExperts:
    """A module that stacks its experts along the first dimension of each parameter."""

    token_inputs = 3
    saving_input = ()  # each expert takes its own rows from it

    def __init__(
        self, registry: Registry, name: str, module: nn.Module, spec: plan.Experts
    ) -> None:
        sizes = {tensor.shape[0] if tensor.dim() else 0 for tensor in module.parameters()}
        if len(sizes) != 1 or any("." in part for part, _ in module.named_parameters()):
            raise UsageError(
                f"{name} must keep its experts stacked, in parameters of its own whose first "
                "dimension is the expert. LoRA on experts is not supported: give it the "
                "attention's projections as target_modules."
            )
        self.module: Any = module
        self.region = registry.region(name, module)
        self._size = sizes.pop()
        self._space = registry.space(f"{name} experts", self._size)
        self._resize = spec.resize
        self._stock = is_stock(module)
        for tensor in module.parameters():
            registry.claim(tensor, self.region, 0, [(self._space, 1)])

    def install(self, context: Context) -> None:
        signature = inspect.signature(self.module.forward)
        self._masks = self._stock and _turn_masks_on(self.module)

        def experts(forward: Forward, *args: Any, **kwargs: Any) -> Tensor:
            given = signature.bind(*args, **kwargs)
            inputs = context.enter(self.region, given.args, self.module.training)
            hidden, ids, *rest = inputs
            if self._count == 0:
                return context.leave(torch.zeros_like(hidden), self.module, inputs)
            local = self._local.index_select(0, ids.flatten()).view_as(ids)
            if self._stock and self._count < self._size:
                call = self._all_routes if self._takes_all_routes() else self._own_routes
                partial = call(forward, hidden, local, *rest, **given.kwargs)
            else:
                partial = forward(hidden, local, *rest, **given.kwargs)
            return context.leave(partial.clone(), self.module, inputs)

        override(self.module, experts)

    def resize(self, geometry: Geometry, share: Share, device: torch.device) -> None:
        self._count = ranges.count(share[self._space])
        self._local = local_index(geometry, self._space, share, self._count).to(device)
        if self._stock and self._count:
            self.module.num_experts = self._count
        if self._resize is not None and self._count:
            self._resize(self.module, self._count)

    def _takes_all_routes(self) -> bool:
        implementation = private.experts_implementation(self.module)  # may change between calls
        if implementation in ("grouped_mm", "auto"):
            # With one expert, its histogram reads the ids' range from the device and puts them all
            # in the one bin, so it would multiply the other workers' routes too.
            return self._masks and self._count > 1
        return self._masks and implementation == "batched_mm"

    def _all_routes(
        self, forward: Forward, hidden: Tensor, ids: Tensor, weights: Tensor, *args: Any, **kw: Any
    ) -> Tensor:
        return forward(hidden, ids, weights.masked_fill(ids == self._count, 0), *args, **kw)

    def _own_routes(
        self, forward: Forward, hidden: Tensor, ids: Tensor, weights: Tensor, *args: Any, **kw: Any
    ) -> Tensor:
        """Each goes as a token with one choice. `hidden` is [tokens, width], `ids` [tokens, k]."""
        routes = (ids.flatten() < self._count).nonzero()[:, 0]
        if len(routes) == 0:
            return torch.zeros_like(hidden)
        own = (x.reshape(-1, 1)[routes] for x in (ids, weights))
        rows = forward(hidden[routes // ids.shape[1]], *own, *args, **kw)
        # Adding the rows by token would be nondeterministic on CUDA.
        by_route = rows.new_zeros(ids.numel(), rows.shape[1]).index_copy_(0, routes, rows)
        return by_route.unflatten(0, ids.shape).sum(dim=1).to(rows.dtype)


class ShardedDenseExperts(ShardedExperts):
    """Llama 4's mixture copies all tokens for each expert before it calls them.

    Those copies would cross the region's edges. So this takes the place of its forward code, and
    makes them inside, for the worker's own experts alone.
    """

    token_inputs = 2

    def __init__(
        self, registry: Registry, name: str, module: nn.Module, spec: plan.Experts
    ) -> None:
        super().__init__(registry, name, module, spec)
        self._mixture: Any = registry.parent_of(module)

    def install(self, context: Context) -> None:
        def mixture(_: Forward, hidden: Tensor) -> tuple[Tensor, Tensor]:
            hidden = hidden.reshape(-1, hidden.shape[-1])
            scores, logits = self._mixture.router(hidden)
            return self.module(hidden, scores) + self._mixture.shared_expert(hidden), logits

        def experts(forward: Forward, *given: Tensor) -> Tensor:
            hidden, scores = inputs = context.enter(self.region, given, self.module.training)
            if self._count == 0:
                return context.leave(torch.zeros_like(hidden), self.module, inputs)
            copies = hidden * scores.index_select(1, self._held).t().contiguous()[..., None]
            rows = forward(copies.flatten(0, 1)).view(copies.shape)
            return context.leave(rows.sum(dim=0), self.module, inputs)

        override(self._mixture, mixture, compiles=True)
        override(self.module, experts)

    def resize(self, geometry: Geometry, share: Share, device: torch.device) -> None:
        self._count = ranges.count(share[self._space])
        self._held = torch.tensor(list(ranges.members(share[self._space]))).long().to(device)


def is_stock(module: nn.Module) -> bool:
    """Whether these are experts that transformers runs by its `experts_implementation`."""
    return private.has_experts_implementation(module) and hasattr(module, "is_transposed")


def _turn_masks_on(module: Any) -> bool:
    """Returns whether batched_mm and grouped_mm now allow for other workers' routes.

    They always do in transformers 5.17, and since then only under a private flag.
    """
    return private.set_expert_parallel(module) or release(sys.modules["transformers"]) == (5, 17)
