"""A worker's budget of memory, and what counts against it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from operator import mul

from ntp.layout.units import Geometry, Holding, Share, without


@dataclass(frozen=True)
class Activations:
    """What one stage's passes take at their peak."""

    whole_bytes: int  # that each worker of the group has in full
    item_bytes: tuple[float, ...] = ()  # for each space: what goes with each item computed
    token_bytes: int = 0  # that sequence parallelism splits evenly among the group

    def of(self, geometry: Geometry, share: Share, degree: int) -> int:
        return self.of_items(geometry.item_counts(share), degree)

    def of_items(self, counts: Sequence[int], degree: int) -> int:
        own = sum(map(mul, counts, self.item_bytes)) + self.token_bytes / degree
        return self.whole_bytes + round(own)

    def __or__(self, other: "Activations") -> "Activations":
        """The larger of each figure."""
        sizes = zip_longest(self.item_bytes, other.item_bytes, fillvalue=0.0)
        whole = max(self.whole_bytes, other.whole_bytes)
        return Activations(whole, tuple(map(max, sizes)), max(self.token_bytes, other.token_bytes))


def largest(a: tuple[Activations, ...], b: tuple[Activations, ...]) -> tuple[Activations, ...]:
    """Stage by stage."""
    return tuple(x | y for x, y in zip_longest(a, b, fillvalue=Activations(0)))


@dataclass(frozen=True)
class Memory:
    limit_bytes: int
    item_bytes: tuple[int, ...]  # for each space: weights, gradients and optimizer state
    transfer_bytes: int  # buffers that exist only during a reshard
    activations: tuple[Activations, ...] = ()  # by stage, once they are known
    state_bytes: tuple[int, ...] = ()  # the optimizer state's part of `item_bytes`

    def of(self, geometry: Geometry, holding: Holding) -> int:
        """The weights, gradients and optimizer state of a worker with that holding."""
        others = without(holding.weights, holding.optimizer)
        whole = geometry.measure(holding.weights, self.item_bytes)
        return whole - geometry.measure(others, self.state_bytes)

    def grown(self, activations: tuple[Activations, ...]) -> "Memory":
        return replace(self, activations=largest(self.activations, activations))

    def too_small(self, need_bytes: int) -> str:
        what = "weights, gradients and optimizer state"
        if any(
            stage.whole_bytes or stage.token_bytes or any(stage.item_bytes)
            for stage in self.activations
        ):
            what = "weights, gradients, optimizer state and activations"
        return (
            f"No replica fits in memory: a worker would need {need_bytes / 2**30:.3g} GiB for "
            f"{what}, and has {self.limit_bytes / 2**30:.3g} GiB. Raise layout.tp or "
            "layout.stages, or layout.memory_gib if the device has more."
        )
