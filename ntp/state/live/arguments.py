"""Refuses optimizers, schedulers and other objects that `job.steps` could not keep exact."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ntp.errors import UsageError
from ntp.parallel.layers.region import refuse_fp16
from ntp.parallel.model import ShardedModel
from ntp.state.live.elementwise import has_modes
from ntp.state.live.several import listed
from ntp.state.live.states import has_elements


def check_arguments(
    model: ShardedModel, optimizers: list[Any], scheduler: Any, objects: Any
) -> None:
    if not optimizers:
        raise UsageError("job.steps takes a torch optimizer or a list of them, not an empty list.")
    for optimizer in optimizers:
        _check_optimizer(model, optimizer)
        if optimizers[1:] and has_modes(optimizer):
            raise UsageError(
                f"{type(optimizer).__name__}'s eval() and train() change the weights, so it must "
                "be the only optimizer. Give it all of the parameters."
            )
    owners = Counter(
        p for x in optimizers for p in {p for g in x.param_groups for p in g["params"]}
    )
    for entry in (entry for entry in model.parameters if owners[entry.tensor] > 1):
        raise UsageError(f"{entry.name} is in two of the optimizers. Give it to one.")
    schedulers = [] if scheduler is None else listed(scheduler)
    if any(type(one).__name__ == "AcceleratedScheduler" for one in schedulers):
        raise UsageError("Pass the scheduler itself, and leave out accelerator.prepare.")
    if any(isinstance(one, ReduceLROnPlateau) for one in schedulers):
        raise UsageError(
            "ReduceLROnPlateau needs a metric. Pass it as state={'plateau': scheduler}, and step "
            "it yourself after a committed step."
        )
    if not isinstance(objects, Mapping):
        raise UsageError("job.steps takes `state` as a dict from names to objects.")
    carried = {f"state[{name!r}]": thing for name, thing in objects.items()}
    for name, thing in (*carried.items(), *(("scheduler", one) for one in schedulers)):
        if isinstance(thing, torch.amp.GradScaler):
            refuse_fp16(torch.float16)
        if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
            raise UsageError(f"{name} needs state_dict and load_state_dict, to survive a fault.")


def check_known(model: ShardedModel, optimizer: Optimizer) -> None:
    known = {entry.tensor: entry for entry in model.parameters}
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        if parameter not in known:
            raise UsageError(
                "The optimizer has a parameter that job.parallelize did not see. Put it in the "
                "model, and add any adapter, before that call."
            )
        if known[parameter].frozen_model:
            raise UsageError(
                f"The optimizer has {known[parameter].name}, of a model that job.parallelize was "
                "given with frozen=True, and that never trains. Give it only the other model's."
            )


def _check_optimizer(model: ShardedModel, optimizer: Any) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"job.steps takes a torch optimizer, not a {name}.")
    if inner := [key for key, value in vars(optimizer).items() if isinstance(value, Optimizer)]:
        raise UsageError(
            f"{name} wraps another optimizer, whose state ntp would miss. Pass the inner one, "
            f"optimizer.{inner[0]}, and leave out accelerator.prepare if that made it."
        )
    check_known(model, optimizer)
    known = {entry.tensor: entry for entry in model.parameters}
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        states = filter(has_elements, optimizer.state.get(parameter, {}).values())
        if any(state.shape != parameter.shape for state in states):
            raise UsageError(
                f"{name} has state for {known[parameter].name} that is not shaped as this worker's "
                "shard. Create it after job.parallelize, and resume by run.dir."
            )
        if has_modes(optimizer) and parameter.requires_grad and parameter.element_size() < 4:
            raise UsageError(
                f"{name}'s eval() and train() change the weights, and would miss the fp32 copies "
                "that ntp steps for bf16 ones. Keep the weights in fp32, under torch.autocast."
            )
