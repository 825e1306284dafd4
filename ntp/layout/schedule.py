"""The order of a pipeline's passes: a pure function of the stage and the count of micro-batches.

    1F1B, 3 stages    stage 0   F0 F1 F2       B0 F3 B1    B2    B3
                      stage 1      F0 F1    B0 F2 B1 F3 B2    B3
                      stage 2         F0 B0 F1 B1 F2 B2 F3 B3

Every stage runs the user's loop, so all make their forward passes in one order. Each only puts its
backward passes off, by as many micro-batches as there are stages after it. With `split`, a backward
pass leaves out the weights' gradients (W), which no other stage waits for, and those fill what
would be idle time. That is the schedule ZB-H1 of Qi et al., "Zero Bubble Pipeline
Parallelism", with a third of 1F1B's idle time.

Two neighbours must hand over in one order. It is the later stage's: so before the earlier one sends
activations, it takes all the gradients that its neighbour sends before it would take those.
"""

from dataclasses import dataclass

from ntp.layout.grid import Grid


@dataclass(frozen=True)
class Schedule:
    """One stage's. Each method gives a running count, once `queued` losses have been handed in."""

    stage: int
    stages: int
    micro_batches: int
    split: bool = False

    def backward_passes(self, queued: int) -> int:
        """That this stage has run. The last micro-batch brings all the rest."""
        return _due(self.stages - 1 - self.stage, queued, self.micro_batches)

    def gradients_taken(self, queued: int) -> int:
        """Before it sends more activations: the backward passes that the next stage has run."""
        return _due(self.stages - 2 - self.stage, queued, self.micro_batches)

    def weight_passes(self, backward_passes: int) -> int:
        """That it has run after so many backward passes. The rest follow the last of those."""
        return max(0, backward_passes - self.stage * self.split)


def bubble(stages: int, micro_batches: int, split: bool = False) -> float:
    """A stage's idle time as a part of its work, if F, B and W take equally long."""
    return (stages - 1) / micro_batches / (3 if split and micro_batches >= stages else 1)


def bubble_warning(grid: Grid, global_batch: int, micro_batch: int) -> str:
    """Empty unless a stage would be idle for over a third of each step."""
    count = -(-global_batch // (grid.replicas * micro_batch))
    if (idle := bubble(grid.stages, count)) <= 0.5:
        return ""
    return (
        f"with {grid.stages} stages and {count} micro-batch{'es' * (count > 1)} a replica, the "
        f"pipeline's bubble is {idle / (1 + idle):.0%} of each step, or somewhat less under "
        f"step.run. Lower micro_batch or raise global_batch, for {4 * grid.stages} or more"
    )


def held_passes(stage: int, stages: int, micro_batches: int) -> int:
    """How many micro-batches' activations a stage holds at most, under 1F1B."""
    return min(micro_batches, stages - stage)


def _due(delay: int, queued: int, micro_batches: int) -> int:
    return queued if queued >= micro_batches else max(0, queued - delay)
