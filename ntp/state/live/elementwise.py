"""Whether an optimizer gives on shards what it gives on whole tensors, and whether its state moves.

Copies of it are tried, so that users' own optimizers are judged by what they do and not by their
names. Each piece of a tensor gets a copy to itself, as each worker has. Where the pieces differ
from the whole, the tensor is stepped whole.
"""

import contextlib
import copy
import functools
import math
import re
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ntp import private
from ntp.errors import UsageError
from ntp.state import codec
from ntp.state.live.alone import LISTS, step_alone, without
from ntp.state.live.states import has_elements

_SMALL, _MOST_ELEMENTS = (6, 8), 1 << 23
_GRADIENT_SCALES = (1.0, 1e-3, 1e2, 0.1)  # so that any threshold is crossed
_LONG_STEPS = 32  # on the small matrix, for one that changes its ways after a warm-up
_LEAST_RATE = 0.01  # a warm-up starts from 0, at which any optimizer would pass
_OWN = ("state", "param_groups", "step")  # the last is a scheduler's wrapper
_ADVICE = "Use one that treats each tensor by itself, such as AdamW, SGD, Muon or Adafactor."
_PLAIN = int, float, str, list, tuple
Place = tuple[Any, ...]


@dataclass
class Traits:
    states_per_element: int = 0
    attributes: set[str] = field(default_factory=set)  # that its steps change, beside its state
    whole: set[Tensor] = field(default_factory=set)  # the parameters that it must step whole
    filled: set[Tensor] = field(default_factory=set)  # those whose missing gradient counts as 0


def examine(
    optimizer: Optimizer,
    shapes: Mapping[Tensor, tuple[int, ...]],
    first_states: Mapping[Tensor, Mapping[str, Any]],
) -> Traits:
    """`shapes` has each parameter's whole shape. The optimizer is left as it is."""
    traits, verdicts, trials = Traits(), dict[Any, tuple[bool, bool]](), dict[Tensor, _Trial]()
    stock = type(optimizer).__module__.startswith("torch.optim.")  # none goes by size or by step
    few = len(_GRADIENT_SCALES)
    for group in optimizer.param_groups:
        for index, real in enumerate(group["params"]):
            options = {key: x for key, x in group.items() if key not in LISTS}
            if not stock and "param_names" in group:  # layers that differ in number are alike
                options["param_names"] = [re.sub(r"\d+", "0", group["param_names"][index])]
            flags = {k: x for k, x in optimizer.state.get(real, {}).items() if type(x) is bool}
            given = optimizer, options, {**flags, **first_states.get(real, {})}, real
            small = trials[real] = _Trial(*given, _SMALL, few if stock else _LONG_STEPS)
            kind = repr((options, flags)), None if stock else small.first_step()
            for shape in [_SMALL] if stock else [_SMALL, _capped(shapes[real])]:
                if math.prod(shape) > 1 and (kind, shape) not in verdicts:
                    trial = small if shape is _SMALL else _Trial(*given, shape, few)
                    verdicts[kind, shape] = trial.judge(traits), trial is small and small.fills()
                whole, fills = verdicts.get((kind, shape), (False, False))
                traits.filled |= {real} if fills else set()
                if whole and shapes[real]:
                    traits.whole.add(real)
                    break
    for pair in _pairs(optimizer, traits.whole):
        _judge_apart([trials[real] for real in pair], optimizer, traits)
    traits.states_per_element *= 1 + bool(traits.whole)  # the next waits for the vote
    return traits


def outline(optimizer: Optimizer) -> str:
    """What the trial holds for: a new group, or a setting that is turned on, needs another."""

    def kind(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return len(value)
        return value if isinstance(value, str) else bool(value)

    return repr(
        [
            sorted(
                (k, kind(x)) for k, x in group.items() if "lr" not in k and isinstance(x, _PLAIN)
            )
            for group in optimizer.param_groups
        ]
    )


def _pairs(optimizer: Optimizer, whole: set[Tensor]) -> Iterator[list[Tensor]]:
    """A whole tensor of each kind of group, with another tensor of each kind."""
    groups = [group["params"] for group in optimizer.param_groups]
    kinds = {
        repr(group | dict.fromkeys(LISTS)): group["params"] for group in optimizer.param_groups
    }
    for own in kinds.values():
        for real in [real for real in own if real in whole][:1]:
            others = [x for params in (own, *groups) for x in params if x is not real]
            partners = {x in whole: x for x in reversed(others)}
            yield from [[real, partner] for partner in partners.values()] or [[real]]


def _judge_apart(trials: list["_Trial"], optimizer: Optimizer, traits: Traits) -> None:
    """Whole tensors are stepped one at a time, which must give what a step of all does."""

    def run(apart: bool) -> list[Tensor]:
        parameters = [trial.parameter((...,)) for trial in trials]
        twin = _copy(optimizer, list(zip(trials, parameters, strict=True)))
        pairs = zip(trials, parameters, strict=True)
        whole = {parameter for trial, parameter in pairs if apart and trial.real in traits.whole}
        for step in range(trials[0].steps):
            for place, (trial, parameter) in enumerate(zip(trials, parameters, strict=True)):
                gradient = trial.gradient(step + place).to(parameter.device)
                if parameter in whole:
                    state = copy.deepcopy(twin.state[parameter])
                    given = parameter, parameter.detach().clone(), gradient, state
                    parameter.data, twin.state[parameter] = step_alone(
                        twin, traits.attributes, *given
                    )
                else:
                    parameter.grad = gradient
            with without(twin, whole):
                twin.step()
        return [parameter.detach().cpu() for parameter in parameters]

    with trials[0].running(), trials[-1].running():
        if has_modes(optimizer) or any(map(_Trial.differ, trials, run(False), run(True))):
            raise UsageError(
                f"{type(optimizer).__name__} is not element-wise, and its update of one tensor "
                f"depends on others. {_ADVICE}"
            )


def _capped(shape: Sequence[int]) -> tuple[int, ...]:
    sizes = list(shape)
    while math.prod(sizes) > _MOST_ELEMENTS:
        sizes[sizes.index(max(sizes))] //= 2
    return tuple(sizes)


class _Trial:
    """Steps on made-up values. They are lent to the real parameter, which may be known by name."""

    def __init__(
        self,
        optimizer: Optimizer,
        options: dict[str, Any],
        state: Mapping[str, Any],
        real: Tensor,
        shape: tuple[int, ...],
        steps: int,
    ) -> None:
        self._optimizer, self.real, self._shape, self.steps = optimizer, real, shape, steps
        self._name, self.options, self.state = type(optimizer).__name__, dict(options), state
        self._odd_state = False
        if options.get("lr") is not None:
            self.options["lr"] = max(float(options["lr"]), _LEAST_RATE)

    @functools.cached_property
    def _values(self) -> list[Tensor]:
        """Of the weights, and of a gradient."""
        random, shape = torch.Generator().manual_seed(0), self._shape
        scales = torch.logspace(-1, 1, math.prod(shape), device="cpu").view(shape)
        return [torch.randn(shape, generator=random, device="cpu") * scales for _ in range(2)]

    def parameter(self, place: Place) -> Tensor:
        """Inside `running`."""
        self.real.grad, self.real.data = None, self._values[0][place].clone().to(self.real.device)
        return self.real

    def first_step(self) -> str:
        """Parameters that differ in this are treated differently."""
        with self.running():
            return repr(self._run((...,), Traits(), moves=False, steps=1).tolist())

    def fills(self) -> bool:
        """Whether it steps a parameter that has no gradient, as if that were 0."""

        def after(gradient: Tensor | None) -> Tensor:
            twin = _copy(self._optimizer, [(self, parameter := self.parameter((...,)))])
            for values in (self.gradient(0), gradient):
                before = parameter.detach().cpu().clone()
                parameter.grad = None if values is None else values.to(parameter.device)
                twin.step()
            return parameter.detach().cpu() - before

        with self.running(), contextlib.suppress(Exception):  # it may need a gradient
            return bool((found := after(None)).any()) and found.equal(after(0 * self.gradient(0)))
        return False

    def gradient(self, step: int) -> Tensor:
        scale = _GRADIENT_SCALES[step % len(_GRADIENT_SCALES)]
        return self._values[1].flatten().roll(step).view(self._shape) * scale

    def judge(self, traits: Traits) -> bool:
        """Returns whether it needs the whole tensor."""
        shape = self._shape
        top, left = slice(0, shape[0] // 3), slice(0, 3 * shape[-1] // 8)
        rest = slice(top.stop, None)
        places: list[Place] = [(top,), (rest, ..., left), (rest, ..., slice(left.stop, None))]
        pieces = torch.full_like(self._values[0], math.nan)
        with self.running():
            whole = self._run((...,), traits, moves=False)
            if self.differ(whole, self._run((...,), traits, moves=True)):
                raise self._immovable()
            with contextlib.suppress(Exception):  # as where a piece has too low a rank
                for place in places if len(shape) > 1 else [(top,), (rest,)]:
                    if pieces[place].numel():
                        pieces[place] = self._run(place, traits, moves=False)
        return self._odd_state or self.differ(whole, pieces)

    def _run(self, place: Place, traits: Traits, moves: bool, steps: int = 0) -> Tensor:
        """With `moves`, a new copy takes over halfway, with only what a joiner is sent."""
        parameter = self.parameter(place)
        twin = _copy(self._optimizer, [(self, parameter)])
        before = _attributes(twin)
        for step in range(steps or self.steps):
            if moves and step == self.steps // 2:
                twin = self._moved(twin, parameter, traits)
            parameter.grad = self.gradient(step)[place].clone().to(parameter.device)
            twin.step()
        traits.attributes |= {k for k, now in _attributes(twin).items() if now != before.get(k)}
        if any(
            map(has_elements, private.tree_leaves([vars(twin).get(k) for k in traits.attributes]))
        ):
            raise self._immovable()
        states = list(twin.state[parameter].values())
        for state in states:
            if isinstance(state, list | tuple | dict):
                raise self._immovable()
            if isinstance(state, Tensor) and type(state) not in (Tensor, type(parameter.detach())):
                raise self._immovable()
        shapes = [state.shape == parameter.shape for state in filter(has_elements, states)]
        self._odd_state |= not all(shapes)
        traits.states_per_element = max(traits.states_per_element, sum(shapes))
        return parameter.detach().cpu()

    def _moved(self, twin: Any, parameter: Tensor, traits: Traits) -> Any:
        (group,) = twin.param_groups
        attributes = {name: vars(twin)[name] for name in traits.attributes if name in vars(twin)}
        sent = [dict(twin.state[parameter]), group | {"params": []}, attributes]
        state, options, attributes = codec.decode(codec.encode(sent, self._name), parameter.device)
        weights, successor = parameter.detach().clone(), _copy(self._optimizer, [(self, parameter)])
        parameter.data = weights  # in case its `train` has changed them
        successor.state[parameter], successor.param_groups = (
            state,
            [options | {"params": [parameter]}],
        )
        vars(successor).update(attributes)
        return successor

    def differ(self, a: Tensor, b: Tensor) -> bool:
        update = float((a - self._values[0]).abs().nan_to_num(0, 0, 0).max())
        return not torch.allclose(a, b, rtol=1e-6, atol=1e-4 * update, equal_nan=True)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        real = self.real
        weights, gradient, trains = real.data, real.grad, real.requires_grad
        try:
            real.requires_grad_(True)
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
                yield
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"A copy of {self._name} cannot step ({type(error).__name__}: {error}). {_ADVICE}"
            ) from None
        finally:
            real.grad, real.data = None, weights
            real.requires_grad_(trains).grad = gradient

    def _immovable(self) -> UsageError:
        return UsageError(
            f"{self._name} has state that cannot move to another worker. Keep it in "
            f"optimizer.state, as plain tensors and numbers. Or: {_ADVICE}"
        )


def has_modes(optimizer: object) -> bool:
    """Whether it has `train` and `eval`, which in a schedule-free one change the weights."""
    return all(callable(getattr(type(optimizer), name, None)) for name in ("train", "eval"))


def _copy(optimizer: Optimizer, stand_ins: list[tuple[_Trial, Tensor]]) -> Any:
    """Of the optimizer, for those parameters. It shares nothing that can be copied."""
    twin: Any = object.__new__(type(optimizer))
    homes = {real: id(group) for group in optimizer.param_groups for real in group["params"]}
    memo: dict[int, Any] = dict.fromkeys(map(id, homes), torch.empty(0, device="cpu"))
    memo |= {id(trial.real): parameter for trial, parameter in stand_ins} | {id(optimizer): twin}
    for key, value in vars(optimizer).items():
        if key.endswith("_hooks"):  # the user's, which are for the real parameters
            vars(twin)[key] = OrderedDict()
        elif key not in _OWN:
            vars(twin)[key] = value
            with contextlib.suppress(TypeError, UsageError):  # a lock, or the model
                vars(twin)[key] = (
                    value if isinstance(value, nn.Module) else copy.deepcopy(value, memo)
                )
    groups: dict[int, dict[str, Any]] = {}
    twin.state = defaultdict(dict)
    for trial, parameter in stand_ins:
        own = {**copy.deepcopy(trial.options), "params": [parameter]}
        if (group := groups.setdefault(homes[trial.real], own)) is not own:
            group.update({key: group[key] + own[key] for key in LISTS if key in own})
        for key, value in trial.state.items():  # as Adagrad starts with
            first = float(value.flatten()[0]) if has_elements(value) and value.numel() else 0.0
            filled = torch.full_like(parameter, first) if has_elements(value) else None
            twin.state[parameter][key] = copy.deepcopy(value) if filled is None else filled
    twin.param_groups = list(groups.values())
    if has_modes(twin):
        type(twin).train(twin)
    return twin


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
