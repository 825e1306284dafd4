"""The checksum of transfers and snapshots, which a device computes at the speed of its memory."""

import torch
from torch import Tensor


def flat_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    if len(flat) == 1:  # which counts as contiguous with any stride
        flat = flat.as_strided((1,), (1,))
    return flat.view(torch.uint8) if len(flat) else flat.new_empty(0, dtype=torch.uint8)


def like(data: Tensor, model: Tensor) -> Tensor:
    """Those bytes, with the model's type and shape."""
    values = data.view(model.dtype) if len(data) else data.new_empty(0, dtype=model.dtype)
    return values.view(model.shape)


def checksum(data: Tensor) -> Tensor:
    """One int64 for a tensor of bytes, computed on its device. It is not 0 for zeros."""
    size = data.numel()
    if size < 8:
        return data.sum(0, keepdim=True, dtype=torch.int64) + (size + 1)
    if odd := size % 8:
        return checksum(data[:-odd]) + checksum(data[-odd:])
    words = (data.clone() if data.storage_offset() % 8 else data).view(torch.int64)
    return words.sum(0, keepdim=True) + (size + 1)


def raw(tensor: Tensor) -> memoryview:
    return flat_bytes(tensor.cpu()).numpy().data
