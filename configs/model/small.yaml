# 13M parameters: on a CPU, arithmetic outweighs communication.
hidden: 512
layers: 4
heads: 8
kv_heads: 8
channels: 1536
