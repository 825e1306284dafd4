"""Live tensor storage through a shrink and a return, counted at every operation."""

import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ntp
from benchmarks.harness.common import SHAPE, Figure, events, note, notes, settings
from ntp.recipe.llama import Llama

TP, VICTIM, KILLED_AT, BACK_AT = 8, 11, 2, 5
# The defaults, scaled as the tensors are from Llama 3 8B's.
CHUNK_BYTES, BUCKET_BYTES = (32 << 20) // 64, (25 << 20) // 64


class LiveStorage(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak = self.live = 0
        self._known: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in self._known:
                    self._known.add(id(storage))
                    self.live += storage.nbytes()
                    weakref.finalize(storage, self._freed, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _freed(self, key: int, size: int) -> None:
        self._known.remove(key)
        self.live -= size


def train(job: ntp.Job) -> None:
    recall, ready = job.run_dir / "recall", job.run_dir / "ready"
    if returning := bool(events(job.run_dir, "fault")):
        _await(recall)
    with LiveStorage() as storage:
        with torch.device("meta"):
            model = Llama(SHAPE)
        job.parallelize(model, init=Llama.init_weights)
        optimizer = torch.optim.AdamW(model.parameters())

        def before_update(*_: Any) -> None:
            sizes = [p.nbytes for p in model.parameters()]
            facts = {"peak": storage.peak, "share": 4 * sum(sizes), "tensor": max(sizes)}
            note(job.run_dir, "facts", {"step": step.index, "worker": job.worker, **facts})

        optimizer.register_step_pre_hook(before_update)
        data = [{"input_ids": x, "labels": x} for x in torch.randint(SHAPE.vocab, (8, 2))]
        storage.peak = storage.live
        if returning:
            ready.touch()
        for step in job.steps(data, optimizer, count=BACK_AT + 3, global_batch=4, micro_batch=1):
            if step.index == BACK_AT - 1:
                recall.touch()
                _await(ready)
            with step:
                for batch in step.batches:
                    step.backward(model(**batch).loss)
            if step.committed:
                storage.peak = storage.live


def measure(folder: Path) -> Iterator[Figure | str]:
    sizes = [f"reshard.chunk_bytes={CHUNK_BYTES}", f"sync.bucket_bytes={BUCKET_BYTES}"]
    kill = f"faults.inject=[{{kind: kill, worker: {VICTIM}, step: {KILLED_AT}}}]"
    quiet = ["snapshot.every=0", "checkpoint.every=0", "stragglers.steps=0", "power.driver=none"]
    ntp.run(train, [*settings(folder, 2, TP), *sizes, *quiet, kill, "recovery.rejoin_after_s=0"])
    facts = {(fact["step"], fact["worker"]): fact for fact in notes(folder, "facts")}
    shrink, back = (e["step"] for e in events(folder, "layout") if e["moved_bytes"])
    survivors, proxy = [w for w in range(TP, 2 * TP) if w != VICTIM], [VICTIM - TP]
    for name, step, workers in (
        ("shrink, the survivors", shrink, survivors),
        ("shrink, their source and proxy", shrink, proxy),
        ("return, the survivors", back, survivors),
        ("return, the worker itself", back, [VICTIM]),
    ):
        # The bare share is weights, gradients and moments. A usual step also has activations,
        # autograd's temporaries and, in a proxy, two buckets.
        for key, bound in (("share", "the bare share"), ("peak", "a usual step's peak")):
            ratios = []
            for worker in workers:
                around = [facts[at, worker] for at in (step - 1, step + 1) if (at, worker) in facts]
                share, tensor = (max(fact[k] for fact in around) for k in (key, "tensor"))
                ratios.append(facts[step, worker]["peak"] / (share + 2 * CHUNK_BYTES + tensor))
            plot = f"peak over {bound}, two chunks and a tensor"
            yield Figure(f"{name}, from {bound}", max(ratios), at_most=1, plot=plot)
    healthy = max(facts[1, worker]["peak"] / facts[1, worker]["share"] for worker in survivors)
    yield f"a healthy step peaks at {healthy:.3f} of a share of {facts[1, 0]['share'] / 1e6:.1f} MB"


def _await(path: Path) -> None:
    deadline = time.monotonic() + 600
    while not path.exists():
        assert time.monotonic() < deadline, f"{path.name} never came"
        time.sleep(0.05)
