"""`torch.distributed.pipelining`'s 1F1B over the static TP and DP loop, with no ntp runtime."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.parallel import DistributedDataParallel

from benchmarks.baselines.static import Split
from benchmarks.harness.workload import CLIP, LR, Batch, Workload
from ntp.recipe.llama import Llama


class StageSplit(Split):
    """One of `stages` equal runs of layers. The other stages' modules are deleted."""

    def __init__(self, model: Llama, group: Any, stage: int, stages: int) -> None:
        super().__init__(model, group)
        decoder: Any = model.model
        count = len(decoder.layers) // stages
        decoder.layers = decoder.layers[stage * count : (stage + 1) * count]
        if stage > 0:
            decoder.embed_tokens = nn.Identity()
        if stage < stages - 1:
            decoder.norm = nn.Identity()
            model.add_module("lm_head", nn.Identity())

    def forward(self, x: Any) -> Tensor:
        """From token ids or a hidden state, to a hidden state or this worker's logits."""
        return self.model(x).logits


class PipelinedLoop:
    """The default process group has all workers, in ntp's order.

    As a careful user would have it: shapes are declared, outputs are not kept, the loss is scaled
    in place of the gradients, and DDP reduces under the last backward pass.
    """

    def __init__(self, model: Llama, load: Workload) -> None:
        grid = torch.arange(load.workers).view(load.replicas, load.stages, load.tp)
        self._load, self._group = load, _own_group(grid.flatten(0, 1))
        self._chain = _own_group(grid.transpose(1, 2).flatten(0, 1))
        self._replica = _own_group(grid.flatten(1))
        column = _own_group(grid.flatten(1).T)
        self._stage = self._chain.rank()
        self._split = StageSplit(model, self._group, self._stage, load.stages)
        self._module: nn.Module = self._split
        if load.replicas > 1:
            self._module = DistributedDataParallel(
                self._split, process_group=column, gradient_as_bucket_view=True, init_sync=False
            )
        self._schedules: dict[int, Schedule1F1B] = {}  # by sequence length, as shapes are static
        self.optimizer = torch.optim.AdamW(self._split.parameters(), lr=LR)

    def step(self, batches: list[Batch]) -> float:
        """Returns the replica's loss."""
        ids = torch.cat([batch["input_ids"] for batch in batches])
        if (length := ids.shape[1]) not in self._schedules:
            self._schedules[length] = self._schedule(length, len(batches))
        inputs = [ids] if self._stage == 0 else []
        losses: list[Tensor] = []
        self._schedules[length].step(*inputs, target=ids, losses=losses, return_outputs=False)
        # Matrices are sharded over the group, and vectors and the loss are replicated.
        gradients = [p.grad for p in self._split.parameters() if p.grad is not None]
        first = self._group.rank() == 0
        counted = [gradient for gradient in gradients if gradient.dim() > 1 or first]
        squared = torch.stack(torch._foreach_norm(counted)).square().sum()
        loss = sum((part.detach() for part in losses if first), torch.zeros(()))
        totals = torch.stack([squared, loss])
        dist.all_reduce(totals, group=self._replica)
        torch._foreach_mul_(gradients, (CLIP / (totals[0].sqrt() + 1e-6)).clamp(max=1))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return totals[1].item()

    def _schedule(self, length: int, count: int) -> Schedule1F1B:
        load, tokens = self._load, (self._load.micro_batch, length)
        hidden = torch.empty(*tokens, load.shape.hidden, requires_grad=True)
        logits = torch.empty(*tokens, self._split.rows, requires_grad=True)
        stage = PipelineStage(
            self._module,
            self._stage,
            load.stages,
            torch.device("cpu"),
            input_args=hidden if self._stage else torch.zeros(tokens, dtype=torch.long),
            output_args=hidden if self._stage < load.stages - 1 else logits,
            group=self._chain,
        )

        def loss(output: Tensor, labels: Tensor) -> Tensor:
            return self._split._loss(output, labels) / count

        return Schedule1F1B(stage, count, loss, scale_grads=False)


def _own_group(members: Tensor) -> Any:
    """Forms a group of each row, and returns this worker's."""
    return dist.new_subgroups_by_enumeration(members.tolist())[0]
