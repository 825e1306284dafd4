"""Whether an optimizer gives the same result on shards as on whole tensors."""

import copy
import warnings
from collections import OrderedDict, defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ntp.errors import UsageError

_SHAPE = (6, 8)


def states_per_element(optimizer: Optimizer) -> int:
    """How many state tensors it keeps for a parameter. Refuses one that is not element-wise.

    It is tried on a small matrix, whole and in pieces, so that users' own optimizers are judged by
    what they do and not by their names.
    """
    name, most = type(optimizer).__name__, 0
    advice = "Use an element-wise one, such as AdamW, Adam, SGD or RMSprop."
    tried: list[str] = []
    for group in optimizer.param_groups:
        options = {key: value for key, value in group.items() if key not in _PER_PARAMETER}
        if repr(options) in tried or not group["params"]:
            continue
        tried.append(repr(options))
        device = group["params"][0].device
        try:
            whole, states = _trial(optimizer, options, device, [(slice(None), slice(None))])
            pieces, _ = _trial(optimizer, options, device, _PIECES)
        except Exception as error:
            raise UsageError(
                f"{name} cannot step on a shard ({type(error).__name__}: {error}). {advice}"
            ) from None
        shapes = {tuple(s.shape) for s in states if isinstance(s, Tensor) and s.dim()}
        nested = any(isinstance(s, list | tuple | dict) for s in states)
        if nested or shapes - {_SHAPE} or not torch.allclose(whole, pieces, rtol=1e-4, atol=1e-6):
            raise UsageError(
                f"{name} is not element-wise: its update of a shard would differ from that of the "
                f"whole tensor. {advice}"
            )
        most = max(most, sum(isinstance(s, Tensor) and s.dim() > 0 for s in states))
    return most


_PER_PARAMETER = ("params", "param_names")
_PIECES = [(slice(0, 2), slice(None)), (slice(2, None), slice(0, 3)), (slice(2, None), slice(3, 8))]


def _trial(
    optimizer: Optimizer,
    options: dict[str, Any],
    device: torch.device,
    places: list[tuple[slice, slice]],
) -> tuple[Tensor, list[Any]]:
    random = torch.Generator().manual_seed(0)
    scales = torch.logspace(-1, 1, 48, device="cpu").view(_SHAPE)
    weights, *gradients = (
        torch.randn(_SHAPE, generator=random, device="cpu") * scales for _ in range(4)
    )
    parameters = [nn.Parameter(weights[place].clone().to(device)) for place in places]

    twin = object.__new__(type(optimizer))
    for key, value in vars(optimizer).items():
        if key != "step":  # a scheduler's wrapper, bound to the real optimizer
            vars(twin)[key] = OrderedDict() if key.endswith("_hooks") else value
    twin.state = defaultdict(dict)
    # A warm-up starts from a rate of 0, at which any optimizer would pass.
    twin.param_groups = [{**copy.deepcopy(options), "lr": 0.1, "params": parameters}]
    with warnings.catch_warnings(action="ignore"):
        for gradient in gradients:
            for parameter, place in zip(parameters, places, strict=True):
                parameter.grad = gradient[place].clone().to(device)
            twin.step()
    result = torch.empty_like(weights)
    for parameter, place in zip(parameters, places, strict=True):
        result[place] = parameter.detach().cpu()
    return result, list(twin.state[parameters[0]].values())
