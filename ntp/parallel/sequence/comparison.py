"""Compares two runs of the same code, operation by operation: on 14 tokens, and on 5 of them.

Code treats each token alone if every operation gives, for those 5, what it gave among the 14. A
tensor has tokens if its shape differs between the runs. Parameters and results are replaced by
noise as they come, so that no zero, such as a new gate's, hides a later operation.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ntp import private

ALL = 14
SOME = (9, 2, 13, 5, 0)  # none keeps its place or its neighbours
_TOLERANCE = 0.03  # of the largest value. A product in bf16 may round otherwise at another size

# One number for each element. Attention is seeded too, and must be compared.
_DRAWS = {"bernoulli", "dropout", "native_dropout", "rand", "randn", "randint", "uniform", "normal"}
_DRAWS |= {"exponential", "random", "rrelu_with_noise"}

MIXES = "mixes tokens, or depends on their positions or their number"


@dataclass
class Recording:
    """What the first run leaves for the second."""

    steps: list[tuple[Any, list[Any], list[tuple[Tensor, Tensor]]]] = field(default_factory=list)
    noise: dict[int, Tensor] = field(default_factory=dict)  # by parameter


class Comparison(private.DispatchMode):
    """One of the two runs. It changes no tensor that it did not make."""

    def __init__(
        self,
        recording: Recording,
        second: bool,
        allowed: Collection[int],
        refuse: Callable[[str], NoReturn],
    ) -> None:
        """`allowed` has the ids of the tensors from outside that may have a gradient."""
        super().__init__()
        self._recording, self._second, self._refuse = recording, second, refuse
        self._allowed, self._place = allowed, 0
        self.made: Any = WeakIdKeyDictionary()  # whether each has tokens, in the second run
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = op.overloadpacket.__name__, private.tree_leaves((args, kwargs))
        args, kwargs = private.tree_map_only(Tensor, self._own, (args, kwargs or {}))
        result = op(*args, **kwargs)
        outputs = [x for x in private.tree_leaves(result) if isinstance(x, Tensor)]
        random = name.removesuffix("_").removesuffix("_like") in _DRAWS
        numbers = [] if op.is_view else [x for x in args if isinstance(x, int | float)]
        self.step(
            name, numbers, outputs, known="empty" not in name and not random, new=not op.is_view
        )
        has_tokens = any(self.made[x] for x in outputs)
        had_tokens = any(self.made.get(x) for x in given if isinstance(x, Tensor))
        if self._second and not has_tokens:
            if random:
                self._refuse(f"draws random numbers that are not one for each token, in {name}")
            if had_tokens and not name.startswith("new_"):
                self._refuse(f"{MIXES}, in {name}")
        return result

    def step(
        self, name: str, numbers: list[Any], outputs: list[Tensor], known: bool, new: bool
    ) -> None:
        """If they are `known`, the outputs' values are compared. `new` ones become noise."""
        steps, self._place = self._recording.steps, self._place + 1
        if not self._second:
            steps.append((name, numbers, [self._record(x, new) for x in outputs]))
            return
        first = steps[self._place - 1] if self._place <= len(steps) else (None, [], [])
        if first[:2] != (name, numbers) or len(first[2]) != len(outputs):
            self._refuse(f"{MIXES}, in {name}")
        for output, (value, noise) in zip(outputs, first[2], strict=True):
            self.made[output] = output.shape != value.shape
            expected = _some_of(value, output.shape)
            if expected is None or (known and not _close(output, expected)):
                self._refuse(f"{MIXES}, in {name}")
            if new:
                output.copy_(_some_of(noise, output.shape))  # type: ignore[arg-type]

    def _record(self, output: Tensor, new: bool) -> tuple[Tensor, Tensor]:
        self.made[output], value = False, output.clone()
        if not (new and output.is_floating_point() and output.numel() >= ALL):
            return value, value
        return value, output.copy_(torch.randn(output.shape, device=output.device)).clone()

    def _own(self, x: Tensor) -> Tensor:
        if x in self.made:
            return x
        trains = isinstance(x, nn.Parameter)
        if (trains or x.requires_grad) and id(x) not in self._allowed:
            self._refuse(
                "uses a parameter, or a tensor with a gradient, that is neither the layer's own "
                "nor passed to it"
            )
        if id(x) not in self._copies:
            source, noise = x.detach(), self._recording.noise
            if trains and x.is_floating_point():
                source = noise.setdefault(id(x), torch.randn_like(source))
            self._copies[id(x)] = x, source.clone()
        return self._copies[id(x)][1]


def _some_of(tensor: Tensor, shape: torch.Size) -> Tensor | None:
    """What the second run should have, where the first had that. None if nothing has the shape."""
    if tensor.shape == shape:
        return tensor
    if tensor.dim() != len(shape):
        return None
    dims = [dim for dim, size in enumerate(shape) if size != tensor.shape[dim]]
    sizes, front = [shape[dim] for dim in dims], list(range(len(dims)))
    each, left = divmod(math.prod(sizes), len(SOME))
    if left or math.prod(tensor.shape[dim] for dim in dims) != each * ALL:
        return None
    moved = tensor.movedim(dims, front)
    by_token = moved.reshape(ALL, moved.numel() // ALL)
    some = torch.stack([by_token[token] for token in SOME])
    return some.view(*sizes, *moved.shape[len(dims) :]).movedim(front, dims)


def _close(got: Tensor, expected: Tensor) -> bool:
    if not (got.numel() and got.is_floating_point()):
        return torch.equal(got, expected)
    got, expected = (x.float().nan_to_num(0, 0, 0) for x in (got, expected))
    return bool((got - expected).abs().max() <= _TOLERANCE * expected.abs().max())
