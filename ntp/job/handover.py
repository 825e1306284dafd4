"""Hands tensors from one stage group to its neighbour, whatever the two degrees are.

    senders     [a a a|b b b|c c c|d d d]    each has it all, and sends its own part
    receivers   [x x x x|y y y y|z z z z]    each takes a part, and then they gather

So every NIC carries a share, and the gather stays inside the receivers' domain. A note on the host
goes first, with the shapes: the device is never read. All workers of both groups make the same
calls in the same order. A sender does not wait.
"""

import json
import math
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ntp.comm.group import Group, Pending

_NOTE_BYTES = 256  # a longer note takes several messages
_MORE = b"+"
_MOST_IN_FLIGHT = 8  # collectives, each of which keeps its tensor alive


class Handover:
    """One worker's end of the link between its group and a neighbour."""

    def __init__(self, device: Group, host: Group, own: Group, others: Sequence[int]) -> None:
        """`device` and `host` have the workers of both groups."""
        self._device, self._host, self._own, self._others = device, host, own, tuple(others)
        self._sending: deque[Pending] = deque()

    def send(self, note: Any, tensors: Sequence[Tensor] = ()) -> None:
        kinds = [(str(tensor.dtype)[6:], tensor.shape) for tensor in tensors]
        text = json.dumps([note, kinds], separators=(",", ":")).encode()
        room, nothing = _NOTE_BYTES - 1, [0] * self._host.size
        sizes = [
            _NOTE_BYTES * (w in self._others and not self._own.rank) for w in self._host.members
        ]
        for start in range(0, len(text), room):
            block = (text[start : start + room] + _MORE * (start + room < len(text))).ljust(
                room + 1
            )
            copies = torch.frombuffer(bytearray(block * len(self._others)), dtype=torch.uint8)
            self._sending.append(
                self._host.all_to_all(copies.new_empty(0), copies[: sum(sizes)], nothing, sizes)
            )
        for tensor in tensors:
            flat = tensor.detach().reshape(-1).contiguous()
            start, stop = _parts(len(flat), self._own.size)[self._own.rank]
            sizes = self._overlaps(len(flat), start, stop)
            self._sending.append(
                self._device.all_to_all(flat.new_empty(0), flat[start:stop], nothing, sizes)
            )
        self.wait(but=_MOST_IN_FLIGHT)

    def receive(self) -> tuple[Any, list[Tensor]]:
        text, nothing = b"", [0] * self._host.size
        sizes = [_NOTE_BYTES * (worker == self._others[0]) for worker in self._host.members]
        while not text or text.endswith(_MORE):
            block = torch.empty(_NOTE_BYTES, dtype=torch.uint8, device="cpu")
            self._host.all_to_all(block, block.new_empty(0), sizes, nothing).wait()
            text = text.removesuffix(_MORE) + block.numpy().tobytes()
        note, kinds = json.loads(text)
        return note, [self._receive_one(vars(torch)[dtype], shape) for dtype, shape in kinds]

    def wait(self, but: int = 0) -> None:
        """For what was sent, `but` the latest few."""
        while len(self._sending) > but:
            self._sending.popleft().wait()

    def _receive_one(self, dtype: torch.dtype, shape: list[int]) -> Tensor:
        own, count, nothing = self._own, math.prod(shape), [0] * self._device.size
        whole = torch.empty(shape, dtype=dtype, device=own.transport.device)
        flat, parts = whole.view(-1), _parts(count, own.size)
        start, stop = parts[own.rank]
        sizes = self._overlaps(count, start, stop)
        self._device.all_to_all(flat[start:stop], flat.new_empty(0), sizes, nothing).wait()
        if own.size > 1:  # gloo has no uneven all-gather
            copies, sizes = flat[start:stop].repeat(own.size), [b - a for a, b in parts]
            own.all_to_all(flat, copies, sizes, [stop - start] * own.size).wait()
        return whole

    def _overlaps(self, count: int, start: int, stop: int) -> list[int]:
        """For each member, how much of that range is its part, if it is in the other group."""
        parts = zip(self._others, _parts(count, len(self._others)), strict=True)
        shared = {worker: max(0, min(stop, b) - max(start, a)) for worker, (a, b) in parts}
        return [shared.get(worker, 0) for worker in self._device.members]


def _parts(count: int, workers: int) -> list[tuple[int, int]]:
    return list(pairwise(count * rank // workers for rank in range(workers + 1)))
