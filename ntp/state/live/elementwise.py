"""Whether an optimizer gives on shards what it gives on whole tensors, and whether its state moves.

Copies of it are tried, so that users' own optimizers are judged by what they do and not by their
names. Each piece of a tensor gets a copy to itself, as each worker has.
"""

import contextlib
import copy
import math
import re
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ntp import private
from ntp.errors import UsageError
from ntp.state import codec

_SMALL, _MOST_ELEMENTS = (6, 8), 1 << 23
_GRADIENT_SCALES = (1.0, 1e-3, 1e2, 0.1)  # so that any threshold is crossed
_LONG_STEPS = 32  # on the small matrix, for one that changes its ways after a warm-up
_LEAST_RATE = 0.01  # a warm-up starts from 0, at which any optimizer would pass
_OWN = ("state", "param_groups", "step")  # the last is a scheduler's wrapper
_ADVICE = "Use an element-wise one, such as AdamW, Adam, SGD or RMSprop."
Place = tuple[Any, ...]


@dataclass
class Traits:
    states_per_element: int
    attributes: set[str]  # that its steps change, beside its state and its groups


def examine(optimizer: Optimizer, shapes: Mapping[Tensor, tuple[int, ...]]) -> Traits:
    """`shapes` has each parameter's whole shape. The optimizer is left as it is."""
    traits, tried = Traits(0, set()), set()
    stock = type(optimizer).__module__.startswith("torch.optim.")  # none goes by size or by step
    for group in optimizer.param_groups:
        options = {key: x for key, x in group.items() if key not in ("params", "param_names")}
        for index, real in enumerate(group["params"][: 1 if stock else None]):
            if not stock and "param_names" in group:  # layers that differ in number are alike
                options["param_names"] = [re.sub(r"\d+", "0", group["param_names"][index])]
            cases: list[tuple[tuple[int, ...], int]]
            cases = [(_SMALL, len(_GRADIENT_SCALES) if stock else _LONG_STEPS)]
            cases += [] if stock else [(_capped(shapes[real]), len(_GRADIENT_SCALES))]
            for shape, steps in cases:
                if math.prod(shape) > 1 and (key := (repr(options), shape)) not in tried:
                    tried.add(key)
                    _Trial(optimizer, options, real, shape, steps).judge(traits)
    return traits


def _capped(shape: Sequence[int]) -> tuple[int, ...]:
    sizes = list(shape)
    while math.prod(sizes) > _MOST_ELEMENTS:
        sizes[sizes.index(max(sizes))] //= 2
    return tuple(sizes)


class _Trial:
    """Steps on one tensor, which stands in for `real`."""

    def __init__(
        self,
        optimizer: Optimizer,
        options: dict[str, Any],
        real: Tensor,
        shape: tuple[int, ...],
        steps: int,
    ) -> None:
        self._optimizer, self._real, self._steps = optimizer, real, steps
        self._name, self._options = type(optimizer).__name__, dict(options)
        if options.get("lr") is not None:
            self._options["lr"] = max(float(options["lr"]), _LEAST_RATE)
        random = torch.Generator().manual_seed(0)
        scales = torch.logspace(-1, 1, math.prod(shape), device="cpu").view(shape)
        self._weights, self._gradient = (
            torch.randn(shape, generator=random, device="cpu") * scales for _ in range(2)
        )

    def judge(self, traits: Traits) -> None:
        shape = self._weights.shape
        top, left = slice(0, shape[0] // 3), slice(0, 3 * shape[-1] // 8)
        rest = slice(top.stop, None)
        places: list[Place] = [(top,), (rest, ..., left), (rest, ..., slice(left.stop, None))]
        pieces = torch.empty_like(self._weights)
        with self._refusing_errors():
            whole = self._run((...,), traits, moves=False)
            for place in places if len(shape) > 1 else [(top,), (rest,)]:
                if pieces[place].numel():
                    pieces[place] = self._run(place, traits, moves=False)
            if self._differ(whole, pieces):
                raise self._not_elementwise()
            if self._differ(whole, self._run((...,), traits, moves=True)):
                raise self._immovable()

    def _run(self, place: Place, traits: Traits, moves: bool) -> Tensor:
        """With `moves`, a new copy takes over halfway, with only what a joiner is sent."""
        parameter = nn.Parameter(self._weights[place].clone().to(self._real.device))
        twin = self._copy(parameter)
        before = _attributes(twin)
        for step in range(self._steps):
            if moves and step == self._steps // 2:
                twin = self._moved(twin, parameter, traits)
            scale = _GRADIENT_SCALES[step % len(_GRADIENT_SCALES)]
            gradient = (self._gradient.flatten().roll(step).view_as(self._gradient) * scale)[place]
            parameter.grad = gradient.clone().to(parameter.device)
            twin.step()
        traits.attributes |= {k for k, now in _attributes(twin).items() if now != before.get(k)}
        if any(
            map(_has_elements, private.tree_leaves([vars(twin).get(k) for k in traits.attributes]))
        ):
            raise self._immovable()
        states = list(twin.state[parameter].values())
        for state in states:
            if isinstance(state, list | tuple | dict):
                raise self._not_elementwise()
            if _has_elements(state) and state.shape != parameter.shape:
                raise self._not_elementwise()
            if isinstance(state, Tensor) and type(state) not in (Tensor, type(parameter.detach())):
                raise self._immovable()
        traits.states_per_element = max(traits.states_per_element, sum(map(_has_elements, states)))
        return parameter.detach().cpu()

    def _copy(self, parameter: nn.Parameter) -> Any:
        """Of the optimizer, for that one parameter. It shares nothing that can be copied."""
        optimizer = self._optimizer
        twin: Any = object.__new__(type(optimizer))
        reals = (real for group in optimizer.param_groups for real in group["params"])
        memo: dict[int, Any] = {id(real): torch.empty(0, device="cpu") for real in reals}
        memo |= {id(self._real): parameter, id(optimizer): twin}
        for key, value in vars(optimizer).items():
            if key.endswith("_hooks"):  # the user's, which are for the real parameters
                vars(twin)[key] = OrderedDict()
            elif key not in _OWN:
                vars(twin)[key] = value
                with contextlib.suppress(TypeError, UsageError):  # a lock, or the model
                    vars(twin)[key] = (
                        value if isinstance(value, nn.Module) else copy.deepcopy(value, memo)
                    )
        twin.param_groups = [{**copy.deepcopy(self._options), "params": [parameter]}]
        twin.state = defaultdict(dict)
        for key, value in optimizer.state.get(self._real, {}).items():  # as Adagrad starts with
            first = float(value.flatten()[0]) if _has_elements(value) and value.numel() else 0.0
            filled = torch.full_like(parameter, first) if _has_elements(value) else None
            twin.state[parameter][key] = copy.deepcopy(value) if filled is None else filled
        if has_modes(twin):
            type(twin).train(twin)
        return twin

    def _moved(self, twin: Any, parameter: nn.Parameter, traits: Traits) -> Any:
        (group,) = twin.param_groups
        attributes = {name: vars(twin)[name] for name in traits.attributes if name in vars(twin)}
        sent = [dict(twin.state[parameter]), group | {"params": []}, attributes]
        state, options, attributes = codec.decode(codec.encode(sent, self._name), parameter.device)
        weights, successor = parameter.detach().clone(), self._copy(parameter)
        parameter.data = weights  # in case its `train` has changed them
        successor.state[parameter], successor.param_groups = (
            state,
            [options | {"params": [parameter]}],
        )
        vars(successor).update(attributes)
        return successor

    def _differ(self, a: Tensor, b: Tensor) -> bool:
        update = float((a - self._weights).abs().nan_to_num(0, 0, 0).max())
        return not torch.allclose(a, b, rtol=1e-6, atol=1e-4 * update, equal_nan=True)

    @contextlib.contextmanager
    def _refusing_errors(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
                yield
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"{self._name} cannot step on a shard ({type(error).__name__}: {error}). {_ADVICE}"
            ) from None

    def _not_elementwise(self) -> UsageError:
        return UsageError(
            f"{self._name} is not element-wise: its update of a shard would differ from that of "
            f"the whole tensor, at the shape {list(self._weights.shape)}. {_ADVICE}"
        )

    def _immovable(self) -> UsageError:
        return UsageError(
            f"{self._name} has state that cannot move to another worker. Keep it in "
            f"optimizer.state, as plain tensors and numbers. Or: {_ADVICE}"
        )


def has_modes(optimizer: object) -> bool:
    """Whether it has `train` and `eval`, which in a schedule-free one change the weights."""
    return all(callable(getattr(type(optimizer), name, None)) for name in ("train", "eval"))


def _has_elements(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _attributes(twin: Any) -> dict[str, bytes]:
    """Those that could be sent. Parameters are left out, since they change as well."""
    found = {}
    for name, value in vars(twin).items():
        holds_parameter = any(isinstance(x, nn.Parameter) for x in private.tree_leaves(value))
        keyed = isinstance(value, Mapping) and any(isinstance(key, Tensor) for key in value)
        if name not in _OWN and not (holds_parameter or keyed):
            with contextlib.suppress(UsageError):
                found[name] = codec.encode(value, name)
    return found
