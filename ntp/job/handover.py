"""Hands tensors from one stage group to its neighbour, whatever the two degrees are.

    senders     [a a a|b b b|c c c|d d d]    each has it all, and sends its own part
    receivers   [x x x x|y y y y|z z z z]    each takes a part, and then they gather

So every NIC carries a share, and the gather stays inside the receivers' domain. Of a `Split` tensor
the parts are each worker's own tokens, and nothing is gathered. A note on the host goes first, with
the shapes: the device is never read. All workers of both groups make the same calls in the same
order. A sender does not wait.
"""

import json
import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ntp.comm.group import Group, Pending
from ntp.parallel.layers.split import Split, Splitting
from ntp.parallel.layers.tokens import Tokens, parts

_NOTE_BYTES = 256  # a longer note takes several messages
_MORE = b"+"
_MOST_IN_FLIGHT = 8  # collectives, each of which keeps its tensor alive


class Handover:
    """One worker's end of the link between its group and a neighbour."""

    def __init__(
        self, device: Group, host: Group, own: Group, others: Sequence[int], splitting: Splitting
    ) -> None:
        """`device` and `host` have the workers of both groups."""
        self._device, self._host, self._own, self._others = device, host, own, tuple(others)
        self._splitting = splitting
        self._sending: deque[Pending] = deque()

    def send(self, note: Any, tensors: Sequence[Tensor] = ()) -> None:
        kinds = [(str(x.dtype)[6:], x.shape, _token_dims(x)) for x in tensors]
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
            if isinstance(tensor, Split):
                own = tensor.rows().detach().reshape(-1).contiguous()
            else:
                start, stop = parts(tensor.numel(), self._own.size)[self._own.rank]
                own = tensor.detach().reshape(-1).contiguous()[start:stop]
            sizes = self._overlaps(tensor.shape, _token_dims(tensor))
            self._sending.append(self._device.all_to_all(own.new_empty(0), own, nothing, sizes))
        self.wait(but=_MOST_IN_FLIGHT)

    def receive(self) -> tuple[Any, list[Tensor]]:
        text, nothing = b"", [0] * self._host.size
        sizes = [_NOTE_BYTES * (worker == self._others[0]) for worker in self._host.members]
        while not text or text.endswith(_MORE):
            block = torch.empty(_NOTE_BYTES, dtype=torch.uint8, device="cpu")
            self._host.all_to_all(block, block.new_empty(0), sizes, nothing).wait()
            text = text.removesuffix(_MORE) + block.numpy().tobytes()
        note, kinds = json.loads(text)
        return note, [self._receive_one(vars(torch)[dtype], *form) for dtype, *form in kinds]

    def wait(self, but: int = 0) -> None:
        """For what was sent, `but` the latest few."""
        while len(self._sending) > but:
            self._sending.popleft().wait()

    def _receive_one(self, dtype: torch.dtype, shape: list[int], token_dims: int) -> Tensor:
        own, nothing = self._own, [0] * self._device.size
        sizes, dims = self._overlaps(shape, token_dims), token_dims or len(shape)
        tokens = Tokens(tuple(shape[:dims]), self._splitting.group() if token_dims else own)
        rows = torch.empty(tokens.own, *shape[dims:], dtype=dtype, device=own.transport.device)
        self._device.all_to_all(rows.view(-1), rows.new_empty(0), sizes, nothing).wait()
        if token_dims:
            return Split(rows, tokens, self._splitting)
        return tokens.gather(rows)() if own.size > 1 else rows.view(shape).detach()

    def _overlaps(self, shape: Sequence[int], token_dims: int) -> list[int]:
        """For each member of the other group, the elements that are its part and this worker's."""
        dims = token_dims or len(shape)
        count, width = math.prod(shape[:dims]), math.prod(shape[dims:])
        start, stop = parts(count, self._own.size)[self._own.rank]
        theirs = zip(self._others, parts(count, len(self._others)), strict=True)
        shared = {worker: max(0, min(stop, b) - max(start, a)) for worker, (a, b) in theirs}
        return [width * shared.get(worker, 0) for worker in self._device.members]


def _token_dims(tensor: Tensor) -> int:
    """0 for a whole tensor, which is dealt by elements."""
    return len(tensor.tokens.shape) if isinstance(tensor, Split) else 0
