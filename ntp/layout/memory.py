"""A worker's budget of memory, and what counts against it."""

from dataclasses import dataclass

from ntp.layout.units import Geometry, Share


@dataclass(frozen=True)
class Activations:
    """What one stage's passes take at their peak."""

    whole_bytes: int  # that each worker of the group has in full
    item_bytes: tuple[float, ...] = ()  # for each space: what goes with each item computed

    def of(self, geometry: Geometry, share: Share) -> int:
        counts = zip(geometry.item_counts(share), self.item_bytes, strict=False)
        return self.whole_bytes + round(sum(count * size for count, size in counts))


@dataclass(frozen=True)
class Memory:
    limit_bytes: int
    item_bytes: tuple[int, ...]  # for each space: weights, gradients and optimizer state
    transfer_bytes: int  # buffers that exist only during a reshard
    activations: tuple[Activations, ...] = ()  # by stage, once they are known

    def too_small(self, need_bytes: int) -> str:
        what = "weights, gradients and optimizer state"
        if any(stage.whole_bytes for stage in self.activations):
            what = "weights, gradients, optimizer state and activations"
        return (
            f"No replica fits in memory: a worker would need {need_bytes / 2**30:.3g} GiB for "
            f"{what}, and has {self.limit_bytes / 2**30:.3g} GiB. Raise layout.tp or "
            "layout.stages, or layout.memory_gib if the device has more."
        )
