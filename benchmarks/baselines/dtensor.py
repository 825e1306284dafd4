"""PyTorch's own tensor parallelism, set up as torchtitan does, with overlapped gradient sync."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as tensor_parallel
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel

from benchmarks.baselines.static import clip
from benchmarks.harness.workload import LR, Batch
from ntp.recipe.llama import Llama

_BUCKET_BYTES = 25 << 20  # DDP's


class DTensorLoop:
    """The update and the clipping work on the local shards, which spares them the dispatch."""

    def __init__(self, model: Llama, tp: int) -> None:
        shape = (dist.get_world_size() // tp, tp)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
        self.model, self._row, self._column = model, mesh.get_group("tp"), mesh.get_group("dp")
        plan = {
            "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
            "lm_head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
        }
        # A block's input is converted once, so that its gradient takes one all-reduce.
        for block, others in (("self_attn", 3), ("mlp", 0)):
            layouts = (Replicate(), *[None] * others)
            plan[f"model.layers.*.{block}"] = PrepareModuleInput(
                input_layouts=layouts, desired_input_layouts=layouts
            )
        for name in ("q", "k", "v", "o", "gate", "up", "down"):
            style = RowwiseParallel() if name in ("o", "down") else ColwiseParallel()
            plan[f"model.layers.*.{'self_attn' if len(name) == 1 else 'mlp'}.{name}_proj"] = style
        tensor_parallel.parallelize_module(model, mesh["tp"], plan, src_data_rank=None)
        model.loss_function = parallel_loss
        self._shards = {p: local(p).detach() for p in reversed(list(model.parameters()))}
        self.optimizer = torch.optim.AdamW(self._shards.values(), lr=LR)
        self._buckets: list[list[Tensor]] = [[]]
        for parameter in self._shards:
            if sum(self._shards[p].nbytes for p in self._buckets[-1]) >= _BUCKET_BYTES:
                self._buckets.append([])
            self._buckets[-1].append(parameter)
            parameter.register_post_accumulate_grad_hook(self._arrived)
        self._flats = []
        for bucket in self._buckets:
            shards = [self._shards[parameter] for parameter in bucket]
            self._flats.append(torch.empty(sum(shard.numel() for shard in shards)))
            views = self._flats[-1].split([shard.numel() for shard in shards])
            for shard, view in zip(shards, views, strict=True):
                shard.grad = view.view_as(shard)

    def step(self, batches: list[Batch]) -> float:
        total, self._works, self._ready = torch.zeros(()), [], set()
        for batch in batches:
            self._last = batch is batches[-1]
            with tensor_parallel.loss_parallel():
                loss = self.model(**batch).loss / len(batches)
                loss.backward()
            total += local(loss.detach())
        for work in self._works:
            work.wait()
        clip((shard.grad for shard in self._shards.values()), self._row)
        self.optimizer.step()
        self.model.zero_grad()
        return total.item()

    def _arrived(self, parameter: Tensor) -> None:
        if not self._last:
            return
        gradient = parameter.grad
        if isinstance(gradient, DTensor) and gradient.placements != parameter.placements:
            gradient = gradient.redistribute(placements=parameter.placements)  # the embedding's
        torch.div(local(gradient), self._column.size(), out=self._shards[parameter].grad)
        self._ready.add(parameter)
        turn = len(self._works)
        while turn < len(self._buckets) and self._ready.issuperset(self._buckets[turn]):
            flat, turn = self._flats[turn], turn + 1
            self._works.append(dist.all_reduce(flat, group=self._column, async_op=True))


def parallel_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), F.pad(labels[:, 1:], (0, 1), value=-100).flatten())


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
