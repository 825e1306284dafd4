"""What a stage's worker holds: weights and optimizer state, and micro-batches' activations.

Both are read from live tensor storage. Snapshots, which are in the host's memory, do not count.
"""

import contextlib
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ntp
from benchmarks.harness.common import Figure, events, note, notes, settings
from benchmarks.harness.scripted_job import SHAPE
from ntp.recipe.llama import Llama

STAGES, TP, MICRO_BATCHES, SEQ_LEN = 4, 4, 8, 8
LOOP_AT, RUN_AT, KILLED_AT, VICTIM = 0, 1, 2, 1  # the first stage has the embedding, and is fullest


class Activations(TorchDispatchMode):
    """The storage that one step's forward passes make, for as long as anything keeps it."""

    def __init__(self) -> None:
        super().__init__()
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._inner: list[weakref.WeakSet[torch.UntypedStorage]] = []  # of MLPs, by micro-batch
        self.counts: list[int] = []  # after each forward pass
        self.sizes: list[int] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        made = _storages(result) - _storages((args, kwargs))
        self._made |= made
        if op is torch.ops.aten.silu.default:
            self._inner[-1] |= made
        return result

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[None]:
        self._inner.append(weakref.WeakSet())
        try:
            with self:
                yield
        finally:
            self.counts.append(sum(map(bool, self._inner)))
            self.sizes.append(sum(storage.nbytes() for storage in self._made))


def measure(folder: Path) -> Iterator[Figure | str]:
    kill = f"faults.inject=[{{kind: kill, worker: {VICTIM}, step: {KILLED_AT}}}]"
    quiet = ["recovery.rejoin_after_s=null", "stragglers.steps=0", "power.driver=none"]
    ntp.run(_train, [*settings(folder, 1, TP, STAGES), kill, *quiet])
    if len(events(folder, "fault")) != 1:
        raise RuntimeError("the kill did not fire")
    facts = notes(folder, "facts")
    with torch.device("meta"):
        whole = sum(3 * p.nbytes for p in Llama(SHAPE).parameters())  # with AdamW's moments
    yield f"1 x {STAGES} x {TP}, {SHAPE.layers} layers, {MICRO_BATCHES} micro-batches"
    for degree in (TP, TP - 1):
        fullest = max(fact["stored"] for fact in facts if fact["degree"] == degree)
        name = f"weights and state at degree {degree}, over an even share of the whole model's"
        yield Figure(name, fullest * STAGES * degree / whole, at_most=1.1)
    unit = {fact["worker"]: fact["sizes"][0] for fact in facts if fact["step"] == LOOP_AT}
    for name, index, target in (("the plain loop", LOOP_AT, STAGES), ("step.run", RUN_AT, None)):
        stages = [
            [f for f in facts if (f["step"], f["stage"]) == (index, s)] for s in range(STAGES)
        ]
        counts = [max(max(f["counts"]) for f in stage) for stage in stages]
        sizes = [max(max(f["sizes"]) / unit[f["worker"]] for f in stage) for stage in stages]
        if target is not None:
            yield Figure(f"micro-batches held in {name}", max(counts), at_most=target)
            yield f"by stage: {', '.join(map(str, counts))}"
        yield Figure(f"bytes kept from forward passes in {name}, over one pass's", max(sizes))
        yield f"by stage: {', '.join(f'{size:.2f}' for size in sizes)}"


def _train(job: ntp.Job) -> None:
    with torch.device("meta"):
        model = Llama(SHAPE)
    job.parallelize(model, init=Llama.init_weights)
    optimizer = torch.optim.AdamW(model.parameters())
    data = [{"input_ids": x, "labels": x} for x in torch.randint(SHAPE.vocab, (64, SEQ_LEN))]

    def loss(batch: dict[str, Tensor]) -> Tensor:
        with held.forward_pass() if step.index < KILLED_AT else contextlib.nullcontext():
            return model(**batch).loss

    count = KILLED_AT + 1
    for step in job.steps(data, optimizer, count=count, global_batch=MICRO_BATCHES, micro_batch=1):
        held = Activations()
        with step:
            if step.index == RUN_AT:
                step.run(loss)
            else:
                for batch in step.batches:
                    step.backward(loss(batch))
        if step.committed:
            place = {"step": step.index, "worker": job.worker, "stage": job.stage}
            state = {"degree": job.stage_degrees[0][job.stage], "stored": _stored(model, optimizer)}
            note(job.run_dir, "facts", place | state | {"counts": held.counts, "sizes": held.sizes})


def _stored(model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    tensors = [parameter.data for parameter in model.parameters()], [*optimizer.state.values()]
    return sum(storage.nbytes() for storage in _storages(tensors))


def _storages(tree: Any) -> set[torch.UntypedStorage]:
    """Without the stand-ins for an earlier stage's tensors, which take no memory."""
    tensors = [x for x in tree_leaves(tree) if type(x) in (Tensor, nn.Parameter)]
    return {tensor.untyped_storage() for tensor in tensors if not tensor.is_meta}
