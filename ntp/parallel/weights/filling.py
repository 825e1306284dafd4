"""Gives a model that was built on the meta device its values, one tensor at a time."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ntp import private
from ntp.errors import UsageError
from ntp.layout.samples import derive_seed
from ntp.layout.units import Share
from ntp.parallel.model import ShardedModel, Source, as_built, store
from ntp.parallel.plans.families import is_pretrained
from ntp.parallel.plans.placement import Cut
from ntp.parallel.plans.registry import Entry
from ntp.parallel.weights import meta_loads
from ntp.parallel.weights.adapters import check_adapters, reset_adapters
from ntp.parallel.weights.pretrained import Pretrained, listed

Init = Callable[[nn.Module], object] | bool


def source_for(
    model: ShardedModel,
    share: Share,
    weights: str | os.PathLike[str] | None,
    init: Init | None,
    seed: int,
) -> Source:
    """A tensor is what the script loaded or put there, else from `weights`, else from `init`."""
    loaded = meta_loads.take(model.module)
    files = None if weights is None else Pretrained(weights, model)
    on_meta = any(e.tensor.is_meta and ".lora_" not in e.name for e in model.entries)
    check_adapters(model, files is not None or on_meta, set(loaded))
    own = _own_init(model)
    initializer = _Initializer(model.module, init if callable(init) else own, seed)
    stored = {id(entry.tensor) for entry in model.entries}

    # Nothing is put in the model until all of this is done, so that `init` sees only meta tensors.
    made, drawn, kept = {}, [], []
    for entry in model.entries:
        is_adapter, placement = ".lora_" in entry.name, entry.placement
        needed = any(placement.cut(share))
        if (whole := loaded.get(id(entry.tensor))) is not None:
            whole = whole.to(entry.tensor.dtype)
        elif meta_loads.was_put_in(entry.tensor):
            whole = entry.tensor.detach()
        elif files is not None and files.has(entry):
            continue
        elif files is not None and on_meta and not (entry.tensor.is_meta or is_adapter):
            kept.append(entry.name)
        elif entry.tensor.is_meta and (init or is_adapter):
            if needed:
                whole = initializer.values(entry.name, entry.tensor, own if is_adapter else None)
            drawn += [entry.name] * (not is_adapter)
        elif files is not None and not is_adapter:
            raise files.missing(entry)
        elif entry.tensor.is_meta:
            raise UsageError(
                f"{entry.name} is on the meta device. Give job.parallelize weights=, a folder or "
                "hub name, or init=, a function that fills a module, or True for the model's own."
            )
        if whole is not None:
            made[entry] = placement.extract(whole, placement.whole, placement.cut(share))
    if files is not None:
        files.configure()
        if drawn:
            model.context.warn(f"{weights} lacks {listed(drawn)}, which init has filled")
        if kept:
            model.context.warn(f"{weights} lacks {listed(kept)}, which the script has filled")
    buffers = [
        (buffer, initializer.unstored(name, buffer, own))
        for name, buffer in model.module.named_buffers()
        if buffer.is_meta and id(buffer) not in stored
    ]
    for buffer, values in buffers:
        store(buffer, values, values.device)

    def source(entry: Entry, cut: Cut) -> Tensor:
        if entry in made:
            return made.pop(entry)
        if not any(cut):
            return torch.empty(
                entry.placement.shape_of(cut), dtype=entry.tensor.dtype, device="cpu"
            )
        return files.read(entry, cut) if files and files.has(entry) else as_built(entry, cut)

    return source


def _own_init(model: ShardedModel) -> Callable[[nn.Module], None]:
    owners = {  # the innermost, as a vision tower is
        module: owner
        for owner in (model.root, *filter(is_pretrained, model.root.modules()))
        for module in owner.modules()
    }

    def init(module: Any) -> None:
        if hasattr(module, "reset_lora_parameters"):
            reset_adapters(model, module)
        elif init_weights := private.weights_initializer(owners.get(module, model.root)):
            init_weights(module)
        elif hasattr(module, "reset_parameters"):
            module.reset_parameters()

    return init


class _Initializer:
    """Makes one tensor real and whole, and initialises the modules above it, as `apply` would.

    Its random stream is seeded by its name, so its values do not depend on the layout.
    """

    def __init__(self, model: nn.Module, init: Callable[[nn.Module], object], seed: int) -> None:
        self._model, self._init, self._seed = model, init, seed
        self._names: dict[int, list[str]] = {}
        everything = model.named_parameters, model.named_buffers
        for name, tensor in (
            pair for named in everything for pair in named(remove_duplicate=False)
        ):
            self._names.setdefault(id(tensor), []).append(name)
        self._order: dict[nn.Module, int] = {}
        model.apply(lambda module: self._order.update({module: len(self._order)}))

    def values(
        self, name: str, tensor: Tensor, init: Callable[[nn.Module], object] | None = None
    ) -> Tensor:
        if not tensor.is_floating_point():
            return self.unstored(name, tensor, None)
        whole = self._run(name, tensor, math.nan, init or self._init)
        if whole.numel() and whole.max().isnan():
            raise UsageError(f"init left {name} unset. It must fill every module's own tensors.")
        return whole

    def unstored(
        self, name: str, tensor: Tensor, fallback: Callable[[nn.Module], object] | None
    ) -> Tensor:
        for init in filter(None, (self._init, fallback)):
            first, second = (self._run(name, tensor, fill, init) for fill in (0, 1))
            if torch.equal(first, second):
                return first
        raise UsageError(
            f"The buffer {name} is on the meta device, and nothing computes it. Set it in init= "
            'or in its module\'s reset_parameters, or create it with device="cpu".'
        )

    def _run(
        self, name: str, tensor: Tensor, fill: float, init: Callable[[nn.Module], object]
    ) -> Tensor:
        paths = [alias.split(".") for alias in self._names[id(tensor)]]
        above = {
            self._model.get_submodule(".".join(path[:depth]))
            for path in paths
            for depth in range(len(path))
        }
        whole = torch.full(tensor.shape, fill, dtype=tensor.dtype, device="cpu")
        with self._replaced(tensor, paths, whole) as current, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(self._seed, "init", name))
            with torch.no_grad():
                for module in sorted(above, key=self._order.__getitem__):
                    init(module)
            return current().detach().to(tensor.dtype)

    @contextlib.contextmanager
    def _replaced(
        self, tensor: Tensor, paths: list[list[str]], whole: Tensor
    ) -> Iterator[Callable[[], Tensor]]:
        places = [(self._model.get_submodule(".".join(path[:-1])), path[-1]) for path in paths]
        if isinstance(tensor, nn.Parameter):
            whole = nn.Parameter(whole, tensor.requires_grad)
        for owner, attribute in places:
            setattr(owner, attribute, whole)
        try:
            yield lambda: getattr(*places[0])  # `init` may have assigned a new tensor
        finally:
            for owner, attribute in places:
                setattr(owner, attribute, tensor)
