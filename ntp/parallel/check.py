"""`ntp.check_plan`: a sharded model against the whole one, with threads for workers."""

import copy
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ntp.errors import UsageError
from ntp.layout.balance import balance
from ntp.layout.grid import Grid
from ntp.parallel.layers.experts import is_stock
from ntp.parallel.model import ShardedModel
from ntp.parallel.plans.families import unwrap
from ntp.parallel.plans.plan import Plan
from ntp.private import (
    experts_implementation,
    set_experts_implementation,
    tree_leaves,
    tree_map_only,
)

_TOLERANCE = 1e-4  # of a tensor's largest value; many models compute norms in float32
_CPU = torch.device("cpu")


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
    whole = copy.deepcopy(model).to(_CPU, torch.float64).eval()
    for experts in filter(is_stock, whole.modules()):
        if experts_implementation(experts) != "batched_mm":
            set_experts_implementation(experts, "eager")  # the others take no float64
    noise = torch.Generator().manual_seed(0)
    for parameter in whole.parameters():  # zeros and ones would hide mistakes
        parameter.requires_grad_()
        parameter.data += 0.02 * torch.randn(parameter.shape, generator=noise, dtype=torch.float64)
    batch = tree_map_only(Tensor, lambda x: x.cpu().double() if x.is_floating_point() else x, batch)

    def sharded(degree: int) -> ShardedModel:
        return ShardedModel(copy.deepcopy(whole), plan, Grid(1, degree + 1), _CPU, gather_logits)

    # Inside a block, and in a head whose logits stay split, each worker sees only its part.
    split = sharded(1)
    hidden = {part for _, block in split.regions for part in block.modules() if part is not block}
    hidden |= {split.root, *(() if gather_logits else split.heads)}
    names = [name for name, module in split.root.named_modules() if module not in hidden]
    reference = copy.deepcopy(whole)
    expected = _run(reference, names, batch)
    _check_layers([layer.name for layer in split.layers], expected)

    for degree in degrees:
        workers = [sharded(degree) for _ in range(degree)]
        geometry = workers[0].geometry
        survivors = [worker for worker in range(degree + 1) if worker != degree // 2]
        shares = balance(geometry, survivors, [geometry.home[worker] for worker in survivors])
        for worker, share in zip(workers, shares, strict=True):
            worker.shard(share)
        problem = _compare(reference, expected, workers, _run_together(workers, names, batch))
        if problem:
            raise UsageError(f"The plan is wrong at degree {degree}: {problem}")


@dataclass
class _Trace:
    outputs: dict[str, list[Tensor]] = field(default_factory=dict)  # in the order of completion
    gradients: dict[str, list[Tensor]] = field(default_factory=dict)  # of inputs; the same
    inputs: dict[str, list[Tensor]] = field(default_factory=dict)  # the first of each call
    running: list[str] = field(default_factory=list)
    error: Exception | None = None


def _run(model: nn.Module, names: list[str], batch: Any, trace: _Trace | None = None) -> _Trace:
    trace = trace or _Trace()

    def watch(name: str, module: nn.Module) -> None:
        def tap(x: Tensor) -> Tensor:
            if x.requires_grad:
                x = x.clone()  # so that the gradient is this module's alone
                x.register_hook(lambda g: trace.gradients.setdefault(name, []).append(g.clone()))
            return x

        def before(_: nn.Module, args: Any, kwargs: Any) -> Any:
            trace.running.append(name)
            first = _floats((args, kwargs))[:1]
            trace.inputs.setdefault(name, []).extend(x.detach().clone() for x in first)
            return tree_map_only(Tensor, tap, (args, kwargs))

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
    weights = torch.randn(result[0].shape, generator=torch.Generator().manual_seed(0))
    (result[0] * weights).sum().backward()
    return trace


def _check_layers(names: list[str], trace: _Trace) -> None:
    for before, name in zip([None, *names], names, strict=False):
        if len(trace.inputs.get(name, ())) != 1 or len(trace.outputs[name]) != 1:
            problem = "does not run just once, from a tensor to a tensor"
        elif before is not None and _differs(trace.inputs[name][0], trace.outputs[before][0]):
            problem = f"does not take the output of {before} as its first tensor"
        else:
            continue
        raise UsageError(f"The plan's layer {name} {problem}. Name others, or drop ntp.Layers.")


def _floats(output: Any) -> list[Tensor]:
    return [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.is_floating_point()]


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


def _first_difference(
    got: dict[str, list[Tensor]], expected: dict[str, list[Tensor]]
) -> str | None:
    pairs = ((name, pair) for name in got for pair in zip(got[name], expected[name], strict=False))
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
        if name := _first_difference(trace.gradients, expected.gradients):
            return (
                f"the gradient of the input of {name} differs from the whole model's. All of a "
                "block's input must reach its output through the output projection."
            )
    gradients = {n: p.grad for n, p in reference.named_parameters() if p.grad is not None}
    floor = 1e-9 * max(float(gradient.abs().max()) for gradient in gradients.values())
    for entries in zip(*(worker.parameters for worker in workers), strict=True):
        name, placement = entries[0].name, entries[0].placement
        total = torch.zeros(placement.shape, dtype=torch.float64)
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
