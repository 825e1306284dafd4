"""The floor: a plain static TP and DP loop on torch.distributed and DDP, with no ntp runtime."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ntp.recipe.llama import Llama


class _SumForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        dist.all_reduce(x, group=group)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _SumBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        gradient = gradient.contiguous()
        dist.all_reduce(gradient, group=ctx.group)
        return gradient, None


class _Split(nn.Module):
    """The built-in Llama with equal slices: the degree must divide its KV heads."""

    def __init__(self, model: Llama, group: Any) -> None:
        super().__init__()
        self.model, self.group = model, group
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                dim = int(name.endswith(("o_proj.weight", "down_proj.weight")))
                parameter.data = parameter.data.chunk(group.size(), dim)[group.rank()].clone()
        self.rows = len(model.lm_head.weight)
        self.first = self.rows * group.rank()
        for layer in model.model.layers:
            for block in (layer.self_attn, layer.mlp):
                block.register_forward_pre_hook(self._enter)
                block.register_forward_hook(lambda _m, _i, out: _SumForward.apply(out, group))
        model.lm_head.register_forward_pre_hook(self._enter)
        model.model.embed_tokens.forward = self._embed
        model.loss_function = self._loss

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(**batch).loss

    def _enter(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return _SumBackward.apply(args[0], self.group), *args[1:]

    def _local(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        ids = ids - self.first
        return ids.clamp(0, self.rows - 1), (ids < 0) | (ids >= self.rows)

    def _embed(self, ids: Tensor) -> Tensor:
        rows, absent = self._local(ids)
        partial = F.embedding(rows, self.model.model.embed_tokens.weight)
        return _SumForward.apply(partial.masked_fill(absent[..., None], 0), self.group)

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits = logits[:, :-1]
        columns, absent = self._local(labels[:, 1:])
        peak = logits.detach().amax(dim=-1)
        dist.all_reduce(peak, dist.ReduceOp.MAX, group=self.group)
        picked = logits.gather(-1, columns[..., None])[..., 0].masked_fill(absent, 0)
        parts = torch.stack([(logits - peak[..., None]).exp().sum(dim=-1), picked])
        total, target = _SumForward.apply(parts, self.group)
        return (total.log() + peak - target).mean()


class StaticLoop:
    def __init__(self, model: Llama, worker: int, replicas: int, tp: int, meeting: Path) -> None:
        world = replicas * tp
        dist.init_process_group("gloo", f"file://{meeting}", rank=worker, world_size=world)
        rows = [dist.new_group(list(range(r * tp, (r + 1) * tp))) for r in range(replicas)]
        columns = [dist.new_group(list(range(c, world, tp))) for c in range(tp)]
        self.group = rows[worker // tp]
        self.model = DistributedDataParallel(
            _Split(model, self.group),
            process_group=columns[worker % tp],
            gradient_as_bucket_view=True,
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)

    def step(self, batches: list[dict[str, Tensor]], clip: float) -> float:
        """Returns the gradient norm."""
        with self.model.no_sync():
            for batch in batches[:-1]:
                (self.model(batch) / len(batches)).backward()
        (self.model(batches[-1]) / len(batches)).backward()
        gradients = [p.grad for p in self.model.parameters()]
        counted = [g for g in gradients if g.dim() > 1 or self.group.rank() == 0]
        squared = torch.stack(torch._foreach_norm(counted)).square().sum()
        dist.all_reduce(squared, group=self.group)
        norm = squared.sqrt()
        torch._foreach_mul_(gradients, (clip / (norm + 1e-6)).clamp(max=1))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item()
