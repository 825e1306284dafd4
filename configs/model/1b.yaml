# 1B parameters before the vocabulary, with grouped KV heads: for GPUs.
hidden: 2048
layers: 16
heads: 32
kv_heads: 8
channels: 8192
autocast: true
