"""`ntp.check_plan`: a sharded model against the whole one."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ntp.errors import UsageError
from ntp.layout.balance import balance
from ntp.layout.grid import Grid
from ntp.layout.units import Geometry, Share
from ntp.parallel.checked import checked_plan
from ntp.parallel.comparing import CPU, Reference, prepared
from ntp.parallel.model import ShardedModel
from ntp.parallel.plans.plan import Plan
from ntp.private import tree_map_only


def check_plan(
    model: nn.Module,
    plan: Plan | None,
    batch: Any,
    *,
    degrees: Sequence[int] = (2, 3, 7),
    gather_logits: bool = False,
) -> None:
    """Raise `UsageError`, naming the first module that differs, unless the plan is right.

    `batch` is a dict of keyword arguments, a tuple of arguments, or one tensor. The check runs on
    float64 copies in eval mode, so give it a small model; `model` itself is left as it is.
    """
    if any(parameter.is_meta for parameter in model.parameters()):
        raise UsageError("check_plan needs real weights: build a small version of the model.")
    whole = prepared(copy.deepcopy(model))
    plan = checked_plan(whole, gather_logits) if plan is None else plan
    batch = tree_map_only(Tensor, lambda x: x.cpu().double() if x.is_floating_point() else x, batch)

    # Inside a block, and in a head whose logits stay split, each worker sees only its part.
    split = ShardedModel(copy.deepcopy(whole), plan, Grid(1, 2), CPU, gather_logits)
    hidden = {part for _, block in split.regions for part in block.modules() if part is not block}
    hidden |= {split.root, *split.rewritten, *(() if gather_logits else split.heads)}
    names = [name for name, module in split.root.named_modules() if module not in hidden]
    reference = Reference(lambda: copy.deepcopy(whole), batch, names, gather_logits)
    if problem := reference.wrong_layer([layer.name for layer in split.layers]):
        raise UsageError(f"The plan's layer {problem}. Name others, or drop ntp.Layers.")
    for degree in degrees:
        if problem := reference.difference(plan, degree + 1, functools.partial(_one_lost, degree)):
            raise UsageError(f"The plan is wrong at degree {degree}: {problem}")


def _one_lost(degree: int, geometry: Geometry) -> Sequence[Share]:
    survivors = [worker for worker in range(degree + 1) if worker != degree // 2]
    return balance(geometry, survivors, [geometry.home[worker] for worker in survivors])
