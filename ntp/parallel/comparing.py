"""Compares a sharded model with the whole one, in one process, with threads for workers."""

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ntp import private
from ntp.errors import UsageError
from ntp.layout.grid import Grid
from ntp.layout.units import Geometry, Share
from ntp.parallel.layers.experts import is_stock
from ntp.parallel.model import ShardedModel
from ntp.parallel.plans.changes import runs_on_cpu
from ntp.parallel.plans.families import is_pretrained, unwrap
from ntp.parallel.plans.plan import Plan

_TOLERANCE = 1e-4  # of a tensor's largest value; many models compute norms in float32
CPU = torch.device("cpu")


def prepared(model: nn.Module, dtype: torch.dtype = torch.float64) -> nn.Module:
    """Changes a copy that is made for a check: its type, eval mode, and noise in its weights."""
    model = model.to(CPU, dtype).eval()
    for module in model.modules():
        if is_stock(module) and private.experts_implementation(module) != "batched_mm":
            private.set_experts_implementation(module, "eager")  # the others take no float64
        if is_pretrained(module) and not runs_on_cpu(module.config):
            private.set_attention(module.config, "eager")  # the others need a GPU
    noise = torch.Generator().manual_seed(0)
    for parameter in model.parameters():  # zeros and ones would hide mistakes
        parameter.requires_grad_()
        parameter.data += 0.02 * torch.randn(parameter.shape, generator=noise, device=CPU)
    return model


class Reference:
    """A pass of the whole model, with the outputs and the gradients of the modules in `names`."""

    def __init__(
        self, copied: Callable[[], nn.Module], batch: Any, names: list[str], gather: bool
    ) -> None:
        """`copied` returns a new copy of the model each time."""
        self._copied, self._batch, self._names, self._gather = copied, batch, names, gather
        self._model = copied()
        self._expected = _run(self._model, names, batch)

    @property
    def is_finite(self) -> bool:
        return bool(self._expected.outputs["the model"][0].isfinite().all())

    def has_trained(self, name: str) -> bool:
        """Whether the pass gave that module a gradient."""
        return any(x.grad is not None for x in self._model.get_submodule(name).parameters())

    def wrong_layer(self, names: list[str]) -> str | None:
        """What keeps those modules from being a plan's layers."""
        inputs, outputs = self._expected.inputs, self._expected.outputs
        for before, name in zip([None, *names], names, strict=False):
            if len(inputs.get(name, ())) != 1 or len(outputs[name]) != 1:
                return f"{name} does not run just once, from a tensor to a tensor"
            if before is not None and _differs(inputs[name][0], outputs[before][0]):
                return f"{name} does not take the output of {before} as its first tensor"
        return None

    def difference(
        self, plan: Plan, tp: int, deal: Callable[[Geometry], Sequence[Share]]
    ) -> str | None:
        """The first, between it and workers with the shares that `deal` gives them."""

        def worker() -> ShardedModel:
            return ShardedModel(self._copied(), plan, Grid(1, tp), CPU, self._gather)

        workers = [worker()]
        shares = deal(workers[0].geometry)
        workers += [worker() for _ in shares[1:]]
        for one, share in zip(workers, shares, strict=True):
            one.shard(share)
        traces = _run_together(workers, self._names, self._batch)
        return _compare(self._model, self._expected, workers, traces)


@dataclass
class _Trace:
    outputs: dict[str, list[Tensor]] = field(default_factory=dict)  # in the order of completion
    gradients: dict[tuple[str, int], list[Tensor]] = field(default_factory=dict)  # of each input
    inputs: dict[str, list[Tensor]] = field(default_factory=dict)  # the first of each call
    running: list[str] = field(default_factory=list)
    error: Exception | None = None


def _run(model: nn.Module, names: list[str], batch: Any, trace: _Trace | None = None) -> _Trace:
    trace = trace or _Trace()

    def watch(name: str, module: nn.Module) -> None:
        places = itertools.count()

        def tap(x: Any) -> Any:
            """Lists and dicts stay themselves, since the module may write to them."""
            if type(x) is tuple:
                return tuple(map(tap, x))
            if isinstance(x, Tensor) and x.requires_grad:
                x, key = x.clone(), (name, next(places))  # the gradient is this module's alone
                x.register_hook(lambda g: trace.gradients.setdefault(key, []).append(g.clone()))
            return x

        def before(_: nn.Module, args: Any, kwargs: Any) -> Any:
            trace.running.append(name)
            first = _floats((args, kwargs))[:1]
            trace.inputs.setdefault(name, []).extend(x.detach().clone() for x in first)
            return tap(args), {key: tap(value) for key, value in kwargs.items()}

        def after(_: nn.Module, _args: Any, output: Any) -> None:
            trace.running.pop()
            first = _floats(output)[:1]
            trace.outputs.setdefault(name, []).extend(x.detach().clone() for x in first)

        module.register_forward_pre_hook(before, with_kwargs=True)
        module.register_forward_hook(after)

    for name in names:
        watch(name, unwrap(model).get_submodule(name))
    args = () if isinstance(batch, Mapping) else batch if isinstance(batch, tuple) else (batch,)
    output = model(*args, **(batch if isinstance(batch, Mapping) else {}))
    loss = getattr(output, "loss", None)
    result = [loss] if loss is not None else _floats(getattr(output, "logits", output))[:1]
    if not result:
        raise UsageError("The model returned no tensor. Give it labels, or gather_logits=True.")
    trace.outputs["the model"] = [result[0].detach()]
    weights = torch.randn(result[0].shape, generator=torch.Generator().manual_seed(0), device=CPU)
    (result[0] * weights).sum().backward()
    return trace


def _floats(output: Any) -> list[Tensor]:
    leaves = private.tree_leaves(output)
    return [x for x in leaves if isinstance(x, Tensor) and x.is_floating_point()]


class _SharedParts:
    """Where the threads meet for each all-reduce."""

    def __init__(self, size: int) -> None:
        self.barrier = threading.Barrier(size, timeout=600)
        self.parts: list[Tensor | None] = [None] * size


@dataclass
class _ThreadGroup:
    shared: _SharedParts
    rank: int
    size: int

    def all_reduce(self, tensor: Tensor | None) -> "_ThreadGroup":
        """None says that this worker has finished."""
        parts = self.shared.parts
        parts[self.rank] = None if tensor is None else tensor.clone()
        self.shared.barrier.wait()
        if len({None if part is None else part.shape for part in parts}) > 1:
            raise RuntimeError("the workers' partial results differ in shape or in number")
        if tensor is not None:
            tensor.copy_(torch.stack([part for part in parts if part is not None]).sum(dim=0))
        self.shared.barrier.wait()
        return self

    def all_to_all(self, *_: Any) -> "_ThreadGroup":
        raise NotImplementedError("check_plan keeps every token in every worker")

    def wait(self) -> None:
        pass


def _run_together(workers: list[ShardedModel], names: list[str], batch: Any) -> list[_Trace]:
    shared = _SharedParts(len(workers))

    def work(rank: int) -> _Trace:
        group, trace = _ThreadGroup(shared, rank, len(workers)), _Trace()
        try:
            with workers[rank].context.bound(group):
                _run(workers[rank].module, names, batch, trace)
            group.all_reduce(None)
        except threading.BrokenBarrierError:
            pass
        except Exception as error:
            trace.error = error
            shared.barrier.abort()
        return trace

    with ThreadPoolExecutor(len(workers)) as pool:
        return list(pool.map(work, range(len(workers))))


def _differs(got: Tensor, expected: Tensor, floor: float = 1e-12) -> bool:
    scale = float(expected.abs().max()) if expected.numel() else 0.0
    return got.shape != expected.shape or not torch.allclose(
        got.double(), expected.double(), rtol=0, atol=_TOLERANCE * scale + floor
    )


def _first_difference(got: dict[Any, list[Tensor]], expected: dict[Any, list[Tensor]]) -> Any:
    pairs = ((x, pair) for x in got for pair in zip(got[x], expected.get(x, ()), strict=False))
    return next((name for name, pair in pairs if _differs(*pair)), None)


def _compare(
    reference: nn.Module, expected: _Trace, workers: list[ShardedModel], traces: list[_Trace]
) -> str | None:
    for trace in traces:
        if name := _first_difference(trace.outputs, expected.outputs):
            return (
                f"the output of {name} differs from the whole model's. A block's output must be a "
                "sum over its units, and its forward code must use the worker's own head counts."
            )
    for trace in traces:
        if trace.error is not None:
            return (
                f"{(trace.running or ['the model'])[-1]} raised {type(trace.error).__name__}: "
                f"{trace.error}\nIf its forward code keeps sizes of its own, set them in `resize`."
            )
    for trace in traces:
        if key := _first_difference(trace.gradients, expected.gradients):
            return (
                f"the gradient of the input of {key[0]} differs from the whole model's. All of a "
                "block's input must reach its output through the output projection."
            )
    gradients = {n: p.grad for n, p in reference.named_parameters() if p.grad is not None}
    rounding = 1e-9 if all(x.dtype == torch.float64 for x in gradients.values()) else 1e-6
    floor = rounding * max(float(gradient.abs().max()) for gradient in gradients.values())
    for entries in zip(*(worker.parameters for worker in workers), strict=True):
        name, placement = entries[0].name, entries[0].placement
        total = torch.zeros(placement.shape, dtype=torch.float64, device=CPU)
        for worker, entry in zip(workers, entries, strict=True):
            if entry.tensor.grad is not None and (worker is workers[0] or not entry.whole_gradient):
                cut = placement.cut(worker.share)
                for into, part in placement.views(total, placement.whole, entry.tensor.grad, cut):
                    into += part
        if _differs(total, gradients.get(name, torch.zeros_like(total)), floor):
            return (
                f"the gradient of {name} differs from the whole model's. A module in `shared` must "
                "run before its block's output projection."
            )
    return None
