"""Sequence parallelism: between a layer's blocks, each worker has only its own tokens."""
