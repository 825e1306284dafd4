"""A compact Llama in plain PyTorch, with the parameter names of the transformers one."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import ntp


@dataclass(frozen=True)
class Shape:
    vocab: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    channels: int
    tied: bool = False
    bias: bool = False
    rope_base: float = 10_000.0


@dataclass
class Output:
    loss: Tensor | None
    logits: Tensor


class LlamaAttention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_dim = shape.hidden // shape.heads
        kv = shape.kv_heads * self.head_dim
        self.q_proj = nn.Linear(shape.hidden, shape.hidden, shape.bias)
        self.k_proj = nn.Linear(shape.hidden, kv, shape.bias)
        self.v_proj = nn.Linear(shape.hidden, kv, shape.bias)
        self.o_proj = nn.Linear(shape.hidden, shape.hidden, shape.bias)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None = None) -> Tensor:
        # Head counts come from the projections' outputs, so they follow a resize.
        projected = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        q, k, v = (y.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for y in projected)
        q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
        mixed = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, enable_gqa=True
        )
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class LlamaMLP(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.hidden, shape.channels, shape.bias)
        self.up_proj = nn.Linear(shape.hidden, shape.channels, shape.bias)
        self.down_proj = nn.Linear(shape.channels, shape.hidden, shape.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class LlamaLayer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(shape.hidden, eps=1e-6)
        self.self_attn = LlamaAttention(shape)
        self.post_attention_layernorm = nn.RMSNorm(shape.hidden, eps=1e-6)
        self.mlp = LlamaMLP(shape)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None = None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), cos, sin, mask)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, shape: Shape, checkpointing: bool) -> None:
        super().__init__()
        self.shape, self.checkpointing = shape, checkpointing
        self.embed_tokens = nn.Embedding(shape.vocab, shape.hidden)
        self.layers = nn.ModuleList(LlamaLayer(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.hidden, eps=1e-6)

    def forward(self, input_ids: Tensor, position_ids: Tensor | None = None) -> Tensor:
        x: Tensor = self.embed_tokens(input_ids)
        dim = self.shape.hidden // self.shape.heads
        wide = torch.promote_types(x.dtype, torch.float32)
        exponents = torch.arange(0, dim, 2, dtype=wide, device=x.device) / -dim
        rates = self.shape.rope_base**exponents
        positions, mask = torch.arange(x.shape[1], device=x.device), None
        if position_ids is not None:
            positions, mask = position_ids[:, None], _within_documents(position_ids)
        angles = positions[..., None].to(wide) * rates
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            if self.checkpointing:
                x = checkpoint(layer, x, cos, sin, mask, use_reentrant=False)
            else:
                x = layer(x, cos, sin, mask)
        return self.norm(x)


class Llama(nn.Module):
    def __init__(self, shape: Shape, checkpointing: bool = False) -> None:
        super().__init__()
        self.model = Decoder(shape, checkpointing)
        self.lm_head = nn.Linear(shape.hidden, shape.vocab, bias=False)
        self.loss_function = ntp.causal_lm_loss
        if shape.tied:
            self.lm_head.weight = self.model.embed_tokens.weight
        self.apply(self.init_weights)

    @staticmethod
    def init_weights(module: nn.Module) -> None:
        if isinstance(module, nn.RMSNorm):
            module.reset_parameters()
        elif isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def ntp_plan(self) -> list[ntp.Vocabulary | ntp.Layers | ntp.Attention | ntp.MLP]:
        return [
            ntp.Vocabulary("model.embed_tokens", head="lm_head"),
            ntp.Layers("model.layers.*"),
            ntp.Attention("model.layers.*.self_attn"),
            ntp.MLP("model.layers.*.mlp"),
        ]

    def forward(
        self, input_ids: Tensor, labels: Tensor | None = None, position_ids: Tensor | None = None
    ) -> Output:
        logits = self.lm_head(self.model(input_ids, position_ids))
        return Output(None if labels is None else self.loss_function(logits, labels), logits)


def _within_documents(position_ids: Tensor) -> Tensor:
    """A causal mask of [batch, 1, seq, seq]. A document ends where the positions do not go on."""
    documents = (position_ids.diff(prepend=position_ids[:, :1]) != 1).cumsum(dim=-1)
    return (documents[:, None, :, None] == documents[:, None, None, :]).tril()


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)
