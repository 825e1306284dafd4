"""A model that ntp has never seen, with its plan. Run it: python docs/examples/own_module.py"""

import torch
import torch.nn.functional as F
from torch import nn

import ntp


class SelfAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.query_norm = nn.LayerNorm(width // heads)
        self.out = nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(self.query_norm(q), k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.attention = SelfAttention(width, heads)
        self.mlp = nn.Sequential(nn.Linear(width, 100), nn.GELU(), nn.Linear(100, width))

    def forward(self, x):
        x = x + self.attention(self.norms[0](x))
        return x + self.mlp(self.norms[1](x))


class Model(nn.Module):
    def __init__(self, vocab=50, width=40, heads=5):
        super().__init__()
        self.embedding = nn.Embedding(vocab, width)
        self.layers = nn.Sequential(Layer(width, heads), Layer(width, heads))
        self.head = nn.Linear(width, vocab)
        self.loss_function = ntp.causal_lm_loss

    def forward(self, ids):
        return self.loss_function(self.head(self.layers(self.embedding(ids))), ids)


def set_heads(module, heads, kv_heads):
    module.heads = heads


PLAN = [
    ntp.Vocabulary("embedding", head="head"),
    ntp.Layers("layers.*"),
    ntp.Attention(
        "layers.*.attention",
        inputs="qkv",
        output="out",
        head_dim=8,
        shared=["query_norm"],
        resize=set_heads,
    ),
    ntp.MLP("layers.*.mlp", inputs="0", output="2"),
]


def train(job):
    model = job.parallelize(Model(), PLAN)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    dataset = torch.arange(40 * 16).remainder(50).view(40, 16)
    for step in job.steps(dataset, optimizer, count=10, global_batch=8, micro_batch=4):
        with step:
            for batch in step.batches:
                step.backward(model(batch))
        if step.committed and job.is_leader:
            print(step.index, step.loss, job.degrees)


if __name__ == "__main__":
    ntp.check_plan(Model(), PLAN, torch.randint(50, (2, 16)))
    ntp.run(train, ["layout.tp=3", "faults.inject=[{kind: kill, worker: 4, step: 5}]"])
