"""Named figures that a vote sums over all workers: the script's own, and gradient norms by layer.

Each is a total and a weight, kept on the device until the step's one read. The vote counts a figure
once in a group, so a replica's part of a mean does not depend on its degree.

Outside the model, earlier pipeline stages repeat some of the last stage's calls. They skip those on
the model's outputs, and in `step.run` all that follow its last call. So theirs are kept apart.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ntp import private
from ntp.control.protocol.messages import Totals
from ntp.errors import UsageError
from ntp.layout.units import Share
from ntp.parallel.gradients.gradient import Gradient
from ntp.parallel.model import ShardedModel
from ntp.parallel.stages.placeholder import Placeholder

# A figure's name in the vote begins with its kind.
_MEAN, _REPEATED, _NORM, _PRESENT = "m", "r", "n", "p"


class Figures:
    """One worker's, in one try at a step or an evaluation."""

    def __init__(self, device: torch.device) -> None:
        self._zero = torch.zeros((), dtype=torch.float64, device=device)
        self.sums: dict[str, Tensor] = {}  # [total, weight]

    def add(self, name: str, value: Any, weight: Any, repeated: bool = False) -> None:
        if not (isinstance(name, str) and name):
            raise UsageError(f"A figure's name is a string that is not empty, and {name!r} is not.")
        if isinstance(value, Placeholder) or isinstance(weight, Placeholder):
            return  # the last stage has it
        if isinstance(weight, Real) and not float(weight) >= 0:
            raise UsageError(f"The weight of {name!r} is a count of items, and {weight} is not.")
        count = self._scalar(weight, f"The weight of {name!r}")
        # A mean over nothing is NaN, and must add nothing.
        total = (self._scalar(value, repr(name)) * count).masked_fill(count == 0, 0)
        key = (_REPEATED if repeated else _MEAN) + name
        self.sums[key] = self.sums.get(key, 0) + torch.stack([total, count])

    def mark_present(self) -> None:
        """So that the vote has a figure, even if none is added."""
        self.sums[_PRESENT] = self._zero.expand(2)

    def add_norms(
        self, model: ShardedModel, gradients: Iterable[Gradient], duty: Share, degree: int
    ) -> None:
        """Of the summed gradients. `duty` has units that no other worker of the job counts."""
        layers, parts = _layer_names(model), defaultdict[str, list[Tensor]](list)
        for gradient in gradients:
            placement, whole = gradient.entry.placement, (gradient.total, gradient.cut)
            pairs = placement.views(*whole, *whole, placement.cut(duty))
            parts[layers[id(gradient.entry.tensor)]] += [x for x, _ in pairs if x.numel()]
        for name, views in parts.items():
            norms = torch.stack(private.foreach_norm(views)) if views else self._zero
            squared = norms.double().square().sum() * degree  # as the group's mean is taken
            self.sums[_NORM + name] = torch.stack([squared, self._zero])

    def _scalar(self, value: Any, what: str) -> Tensor:
        if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) == 1:
            if isinstance(value, Tensor) and value.device == self._zero.device:
                return value.detach().double().reshape(())
            value = value.item()
        if isinstance(value, Real | np.bool_):
            return self._zero.new_full((), float(value))
        advice = ""
        if hasattr(value, "shape"):
            advice = f" of {list(value.shape)}. Take its mean, and give the count as the weight"
        raise UsageError(
            f"{what} must be a number or a tensor of one element, not "
            f"{type(value).__name__}{advice}."
        )


def metrics_of(totals: Totals, stages: int) -> dict[str, float]:
    """Each name's mean, which is NaN if its weights are all 0, and each layer's norm."""
    found, sums = {}, {key: (total, weight) for key, total, weight in totals.figures}
    for key, (total, _) in sums.items():
        if key[0] in (_MEAN, _REPEATED):
            own, repeated = (sums.get(kind + key[1:], (0, 0)) for kind in (_MEAN, _REPEATED))
            found[key[1:]] = _mean(*own, *repeated, stages)
        elif key[0] == _NORM:
            found[f"grad_norm/{key[1:]}"] = total**0.5 / totals.weight if totals.weight else 0.0
    return found


def _mean(total: float, weight: float, more: float, more_weight: float, stages: int) -> float:
    """Earlier stages' calls count if they made all of the last's, or if it made none."""
    if not weight or math.isclose(more_weight, weight * (stages - 1)):
        total, weight = total + more, weight + more_weight
    return total / weight if weight else math.nan


def _layer_names(model: ShardedModel) -> dict[int, str]:
    """By parameter: its layer, or else its sharded block, or else the module that owns it."""
    names = {id(e.tensor): e.name.rpartition(".")[0] or e.name for e in model.parameters}
    modules = {module: private.plain_name(name) for name, module in model.module.named_modules()}
    blocks: Sequence[torch.nn.Module] = [module for _, module in reversed(model.regions)]
    for module in (*blocks, *(layer.module for layer in model.layers)):
        if module in modules:  # a tied weight goes by its first use
            names |= dict.fromkeys(map(id, module.parameters()), modules[module])
    return names
