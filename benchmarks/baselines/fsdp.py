"""FSDP2 over DTensor's tensor and sequence parallelism, set up as torchtitan does."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tensor_parallel
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
)

from benchmarks.baselines.dtensor import local, parallel_loss
from benchmarks.harness.workload import CLIP, LR, Batch, Workload
from ntp.recipe.llama import Llama


class FsdpLoop:
    """As ZeRO-2: weights are gathered once a step, and gradients reduced once."""

    def __init__(self, model: Llama, load: Workload) -> None:
        mesh = init_device_mesh("cpu", (load.replicas, load.tp), mesh_dim_names=("dp", "tp"))
        tokens, rest = Shard(1), (None, None, None)  # the rotary tables and the mask
        plan = {
            "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
            "model.layers.0": PrepareModuleInput(  # only here, as rotary tables need the length
                input_layouts=(Replicate(), *rest),
                desired_input_layouts=(tokens, *rest),
                use_local_output=True,
            ),
            "model.norm": SequenceParallel(),
            "lm_head": ColwiseParallel(
                input_layouts=tokens, output_layouts=Shard(-1), use_local_output=False
            ),
        }
        for block, more in (("self_attn", rest), ("mlp", ())):
            plan[f"model.layers.*.{block}"] = PrepareModuleInput(
                input_layouts=(tokens, *more), desired_input_layouts=(Replicate(), *more)
            )
        for name in ("input_layernorm", "post_attention_layernorm"):
            plan[f"model.layers.*.{name}"] = SequenceParallel()
        for name in ("q", "k", "v", "o", "gate", "up", "down"):
            row = name in ("o", "down")
            style = RowwiseParallel(output_layouts=tokens) if row else ColwiseParallel()
            plan[f"model.layers.*.{'self_attn' if len(name) == 1 else 'mlp'}.{name}_proj"] = style
        tensor_parallel.parallelize_module(model, mesh["tp"], plan, src_data_rank=None)
        model.loss_function = parallel_loss
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh["dp"], reshard_after_forward=False)
        self.model, self._first = model, mesh["tp"].get_local_rank() == 0
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=LR)

    def step(self, batches: list[Batch]) -> float:
        total = torch.zeros(())
        for batch in batches:
            self.model.set_requires_gradient_sync(batch is batches[-1])
            self.model.set_reshard_after_backward(batch is batches[-1])
            with tensor_parallel.loss_parallel():
                loss = self.model(**batch).loss / len(batches)
                loss.backward()
            total += local(loss.detach())
        # Vectors are replicated over the group. The local shards spare the clipping a dispatch.
        gradients = [local(parameter.grad) for parameter in self.model.parameters()]
        counted = [gradient for gradient in gradients if gradient.dim() > 1 or self._first]
        squared = torch.stack(torch._foreach_norm(counted)).square().sum()
        dist.all_reduce(squared)
        torch._foreach_mul_(gradients, (CLIP / (squared.sqrt() + 1e-6)).clamp(max=1))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total.item()
