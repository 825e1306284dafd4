"""Collects a model's spaces and placements while its plan is applied."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn

from ntp import private
from ntp.errors import UsageError
from ntp.layout.units import REPLICATED, Space, Span
from ntp.parallel.plans.placement import Placement, Segment
from ntp.parallel.plans.spans import Spans

_OF_PEFT = re.compile("lora_|modules_to_save|original_module|trainable_tokens")
_PEFT = "Of peft's options, only plain LoRA on linear layers is supported."
_SHARED = "If all of the block's heads or channels use the whole of it, name it in `shared`."


@dataclass(frozen=True, eq=False)
class Entry:
    """A parameter, or a buffer of the state dict."""

    name: str
    tensor: Tensor
    placement: Placement
    regions: tuple[int, ...]  # that use it; none if it is used outside all of them
    on_own_tokens: bool = False  # it is used where sequence parallelism splits them
    frozen_model: int = 0  # as `Space.model`

    @property
    def whole_gradient(self) -> bool:
        """Each worker computes all of the replica's gradient, so one copy must count."""
        return not (self.regions or self.on_own_tokens)


@dataclass(frozen=True)
class Layer:
    """A module that a plan's `Layers` names."""

    name: str
    module: nn.Module
    regions: tuple[int, ...]  # that lie in it


@dataclass
class _Claim:
    dim: int | None
    segments: tuple[tuple[int, int], ...]
    regions: list[int]


class Registry:
    """What the plan's blocks claim of a model. `finish` checks that nothing is left over."""

    def __init__(self, model: nn.Module, tp: int, stages: int = 1) -> None:
        self.tp, self.stages = tp, stages
        self.regions: list[tuple[str, nn.Module]] = []
        self.layers: list[Layer] = []
        self._model = model
        self._names = {id(tensor): name for name, tensor in model.named_parameters()}
        self._spaces = [Space("replicated", 1, 0)]
        self._claims: dict[int, _Claim] = {}
        self._whole: set[int] = set()

    def space(self, name: str, size: int, block: int = 1, follows: int | None = None) -> int:
        self._spaces.append(Space(name, size, 0, block, follows))
        return len(self._spaces) - 1

    def region(self, name: str, module: nn.Module) -> int:
        for other, known in self.regions:
            if known is module or name.startswith(f"{other}.") or other.startswith(f"{name}."):
                raise UsageError(f"The plan's blocks {other} and {name} overlap: keep one.")
        self.regions.append((name, module))
        return len(self.regions) - 1

    def layer(self, name: str, module: nn.Module) -> None:
        """In the order of the forward pass, once all regions are known."""
        if any(layer.module is module for layer in self.layers):
            raise UsageError(f"The plan names the layer {name} twice: keep one.")
        for other in (*(layer.name for layer in self.layers), *(x for x, _ in self.regions)):
            if name.startswith(f"{other}."):
                raise UsageError(
                    f"The plan's layer {name} lies inside {other}. Give ntp.Layers the modules "
                    "that follow one another, with the blocks inside them."
                )
        inside = (i for i, (x, _) in enumerate(self.regions) if f"{x}.".startswith(f"{name}."))
        self.layers.append(Layer(name, module, tuple(inside)))

    def claim(
        self, tensor: Tensor, region: int, dim: int | None, segments: Sequence[tuple[int, int]]
    ) -> None:
        """Split `tensor` along `dim`. With None it stays whole, and its gradients are summed."""
        if id(tensor) not in self._names:
            raise UsageError(
                f"{self.regions[region][0]} computes a weight from other parameters, so ntp "
                "cannot split it. Remove the parametrization."
            )
        new = _Claim(dim, () if dim is None else tuple(segments), [])
        claim = self._claims.setdefault(id(tensor), new)
        if (claim.dim, claim.segments) != (new.dim, new.segments):
            raise UsageError(
                f"{self._names[id(tensor)]} is tied between blocks that are split differently. "
                "Untie it; only the embedding and the output head may share a weight."
            )
        claim.regions.append(region)

    def parent_of(self, module: nn.Module) -> nn.Module:
        return next(x for x in self._model.modules() if module in x.children())

    def leave_whole(self, tensor: Tensor) -> None:
        self._whole.add(id(tensor))

    def unclaimed(self, module: nn.Module) -> list[tuple[str, Tensor]]:
        """Its parameters that the plan has left over so far, but for peft's."""
        named = module.named_parameters()
        return [(n, x) for n, x in named if not (self._is_claimed(x) or _OF_PEFT.search(n))]

    def _is_claimed(self, tensor: Tensor) -> bool:
        return id(tensor) in self._claims or id(tensor) in self._whole

    def finish(self, spans: Spans, split: Sequence[Layer]) -> tuple[list[Space], list[Entry]]:
        """`split` has the layers that run on a worker's own tokens."""
        self._check_claims()
        stored = set(map(id, self._model.state_dict(keep_vars=True).values()))
        buffers = [(name, b) for name, b in self._model.named_buffers() if id(b) in stored]
        named: list[tuple[str, Tensor]] = [*self._model.named_parameters(), *buffers]
        owners: dict[int, list[nn.Module]] = defaultdict(list)
        for module in self._model.modules():
            for own in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                owners[id(own)].append(module)

        self._replicated = {spans.all: REPLICATED}
        self.stage_spaces = [self._replicated_in((stage,)) for stage in spans.all]
        homes, params, users = {}, Counter[int](), defaultdict[int, list[nn.Module]](list)
        for _, tensor in named:
            claim, trains = self._claims.get(id(tensor)), isinstance(tensor, nn.Parameter)
            if claim is None or claim.dim is None:
                # A scalar's optimizer state travels with the settings, which all workers have.
                span = spans.all if trains and not tensor.dim() else spans.of(owners[id(tensor)])
                homes[id(tensor)] = space = self._replicated_in(span)
                params[space] += tensor.numel() * trains
                continue
            across = math.prod(n for d, n in enumerate(tensor.shape) if d != claim.dim)
            for space, width in claim.segments:
                params[space] += across * width
                users[space] += [self.regions[region][1] for region in claim.regions]
        spaces = [
            replace(x, item_params=params[i], stages=spans.of(users[i]) or x.stages)
            for i, x in enumerate(self._spaces)
        ]

        entries, in_split = [], {id(x) for layer in split for x in layer.module.parameters()}
        for name, tensor in named:
            claim = self._claims.get(id(tensor), _Claim(None, (), []))
            segments = tuple(Segment(i, spaces[i], width) for i, width in claim.segments)
            home = homes.get(id(tensor), REPLICATED)
            placement = Placement(tuple(tensor.shape), claim.dim or 0, segments, home)
            uses = tuple(claim.regions), id(tensor) in in_split and not claim.regions
            entries.append(Entry(private.plain_name(name), tensor, placement, *uses))
        return spaces, entries

    def _replicated_in(self, span: Span) -> int:
        if span not in self._replicated:
            self._replicated[span] = len(self._spaces)
            self._spaces.append(Space(f"replicated in {span}", 1, 0, stages=span, replicated=True))
        return self._replicated[span]

    def _check_claims(self) -> None:
        inside: set[nn.Module] = set()
        for name, module in self.regions:
            inside.update(module.modules())
            for part, tensor in module.named_parameters():
                if not self._is_claimed(tensor):
                    advice = _PEFT if _OF_PEFT.search(part) else _SHARED
                    raise UsageError(f"The plan does not say how to split {name}.{part}. {advice}")
        for name, module in self._model.named_modules():
            for part, tensor in module.named_parameters(recurse=False):
                if module not in inside and id(tensor) in self._claims:
                    raise UsageError(
                        f"{name}.{part} is tied to {self._names[id(tensor)]}, which the plan "
                        f"splits. Put {name} in the plan as the vocabulary's head, or untie it."
                    )


def submodule(parent: nn.Module, name: str, parent_name: str) -> nn.Module:
    try:
        return private.unwrapped(parent.get_submodule(name))
    except AttributeError:
        known = ", ".join(child for child, _ in parent.named_children())
        raise UsageError(
            f"The plan names {name}, but {parent_name} has no such module. It has: {known}."
        ) from None


def parameters_of(parent: nn.Module, name: str, parent_name: str) -> list[Tensor]:
    """A submodule's, or the one of that name."""
    own = dict(parent.named_parameters()).get(name)
    return list(submodule(parent, name, parent_name).parameters()) if own is None else [own]


def matching(model: nn.Module, pattern: str) -> list[tuple[str, nn.Module]]:
    expression = re.compile(re.escape(private.plain_name(pattern)).replace(r"\*", r"[^.]+"))
    named = ((private.plain_name(name), module) for name, module in model.named_modules())
    found = [(n, x) for n, x in named if expression.fullmatch(n) and private.unwrapped(x) is x]
    if not found:
        raise UsageError(
            f"The plan names {pattern}, which matches no module of {type(model).__name__}. Use "
            "names from model.named_modules(), with * for one level."
        )
    return found
