"""The floor: a plain static TP and DP loop on torch.distributed and DDP, with no ntp runtime."""

import time
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from benchmarks.harness.workload import CLIP, LR, Batch
from ntp.recipe.llama import Llama


class Row:
    """A replica's group. Paced as ntp is: a block's least time passes before its collective."""

    def __init__(self, group: Any) -> None:
        self.group, self.owed_s, self.resumed = group, 0.0, 0.0

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> None:
        if self.owed_s:
            time.sleep(max(0.0, self.resumed + self.owed_s - time.monotonic()))
        dist.all_reduce(tensor, op, group=self.group)
        self.owed_s, self.resumed = 0.0, time.monotonic()


class _SumForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, row: Row) -> Tensor:
        row.all_reduce(x)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _SumBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, row: Row, forward_s: float) -> Tensor:
        ctx.row, ctx.backward_s = row, 2 * forward_s
        row.owed_s += forward_s
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        gradient = gradient.contiguous()
        ctx.row.owed_s += ctx.backward_s
        ctx.row.all_reduce(gradient)
        return gradient, None, None


class Split(nn.Module):
    """The built-in Llama with equal slices: the degree must divide its KV heads."""

    def __init__(self, model: Llama, group: Any, sample_s: float | None = None) -> None:
        super().__init__()
        self.model, self.row = model, Row(group)
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                dim = int(name.endswith(("o_proj.weight", "down_proj.weight")))
                parameter.data = parameter.data.chunk(group.size(), dim)[group.rank()].clone()
        self.rows = len(model.lm_head.weight)
        self.first = self.rows * group.rank()
        blocks = [block for layer in model.model.layers for block in (layer.self_attn, layer.mlp)]
        work = {b: sum(p.numel() for p in b.parameters()) for b in (*blocks, model.lm_head)}
        self._sample_s = {b: (sample_s or 0) / 3 * n / sum(work.values()) for b, n in work.items()}
        for block in work:
            block.register_forward_pre_hook(self._enter)
        for block in blocks:
            block.register_forward_hook(lambda _m, _i, out: _SumForward.apply(out, self.row))
        model.model.embed_tokens.forward = self._embed
        model.loss_function = self._loss

    def forward(self, batch: Batch) -> Tensor:
        return self.model(**batch).loss

    def _enter(self, block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        forward_s = self._sample_s[block] * len(args[0])
        return _SumBackward.apply(args[0], self.row, forward_s), *args[1:]

    def _local(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        ids = ids - self.first
        return ids.clamp(0, self.rows - 1), (ids < 0) | (ids >= self.rows)

    def _embed(self, ids: Tensor) -> Tensor:
        rows, absent = self._local(ids)
        partial = F.embedding(rows, self.model.model.embed_tokens.weight)
        return _SumForward.apply(partial.masked_fill(absent[..., None], 0), self.row)

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits = logits[:, :-1]
        columns, absent = self._local(labels[:, 1:])
        peak = logits.detach().amax(dim=-1)
        self.row.all_reduce(peak, dist.ReduceOp.MAX)
        picked = logits.gather(-1, columns[..., None])[..., 0].masked_fill(absent, 0)
        parts = torch.stack([(logits - peak[..., None]).exp().sum(dim=-1), picked])
        total, target = _SumForward.apply(parts, self.row)
        return (total.log() + peak - target).mean()


class StaticLoop:
    """The default process group has all workers."""

    def __init__(self, model: Llama, tp: int, sample_s: float | None = None) -> None:
        self.group, column = groups(tp)
        self.split = Split(model, self.group, sample_s)
        if model.lm_head.weight.is_meta:  # a checkpoint will fill it
            model.to_empty(device="cpu")
        self.model: nn.Module = self.split
        if column.size() > 1:
            options = {"gradient_as_bucket_view": True, "init_sync": False}
            self.model = DistributedDataParallel(self.split, process_group=column, **options)
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=LR)

    def step(self, batches: list[Batch]) -> float:
        """Returns the replica's loss."""
        total = torch.zeros(())
        for batch in batches:
            self.model.require_backward_grad_sync = batch is batches[-1]  # as `no_sync` does
            loss = self.model(batch) / len(batches)
            loss.backward()
            total += loss.detach()
        clip((p.grad for p in self.model.parameters()), self.group)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total.item()


class ZeroLoop(StaticLoop):
    """The same, with torch's ZeRO-1 over each column."""

    def __init__(self, model: Llama, tp: int) -> None:
        super().__init__(model, tp)
        self.optimizer = ZeroRedundancyOptimizer(
            model.parameters(),
            torch.optim.AdamW,
            process_group=self.model.process_group,
            parameters_as_bucket_view=True,
            lr=LR,
        )


def groups(tp: int) -> tuple[Any, Any]:
    """This worker's replica and column."""
    worker, world = dist.get_rank(), dist.get_world_size()
    rows = [dist.new_group(list(range(first, first + tp))) for first in range(0, world, tp)]
    columns = [dist.new_group(list(range(c, world, tp))) for c in range(tp)]
    return rows[worker // tp], columns[worker % tp]


def clip(gradients: Iterable[Tensor], group: Any) -> None:
    """Matrices are sharded over the group, and vectors are replicated."""
    gradients = list(gradients)
    counted = [g for g in gradients if g.dim() > 1 or group.rank() == 0]
    squared = torch.stack(torch._foreach_norm(counted)).square().sum()
    dist.all_reduce(squared, group=group)
    torch._foreach_mul_(gradients, (CLIP / (squared.sqrt() + 1e-6)).clamp(max=1))
