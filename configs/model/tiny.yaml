# 0.15M parameters: small enough for 16 workers on two cores.
hidden: 64
layers: 2
heads: 8
kv_heads: 8
channels: 224
