"""Steps one tensor apart from the rest of its optimizer, which is left as it is.

That is how a tensor is updated whole, in one worker, before the vote. After the vote the optimizer
itself steps without those tensors, and so keeps its own counts and calls its hooks.
"""

import contextlib
import copy
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

LISTS = "params", "param_names"  # of a group, with an item for each parameter


def step_alone(
    optimizer: Optimizer,
    attributes: Collection[str],
    parameter: Tensor,
    weights: Tensor,
    gradient: Tensor,
    state: dict[str, Any],
) -> tuple[Tensor, dict[str, Any]]:
    """Returns the new weights and state. `attributes` are those that a step would change."""
    twin: Any = object.__new__(type(optimizer))
    for key, value in vars(optimizer).items():
        if key != "step":  # a scheduler's wrapper
            own = copy.deepcopy(value) if key in attributes else value
            vars(twin)[key] = OrderedDict() if key.endswith("_hooks") else own
    twin.state = defaultdict(dict, {parameter: state})
    twin.param_groups = [
        {key: [x[place]] if key in LISTS else copy.deepcopy(x) for key, x in group.items()}
        for group in optimizer.param_groups
        for place, other in enumerate(group["params"])
        if other is parameter
    ]
    shard, parameter.grad = parameter.data, None
    try:
        parameter.data = weights
        parameter.grad = gradient
        twin.step()
        return parameter.data, twin.state[parameter]
    finally:
        parameter.grad = None
        parameter.data = shard


@contextlib.contextmanager
def without(optimizer: Optimizer, parameters: Collection[Tensor]) -> Iterator[None]:
    groups = optimizer.param_groups if parameters else []
    lists = [{key: group[key] for key in LISTS if key in group} for group in groups]
    for group, whole in zip(groups, lists, strict=True):
        rest = [place for place, x in enumerate(whole["params"]) if x not in parameters]
        group.update({key: [items[place] for place in rest] for key, items in whole.items()})
    try:
        yield
    finally:
        for group, whole in zip(groups, lists, strict=True):
            group.update(whole)
