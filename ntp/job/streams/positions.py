"""How far a job has come in its streams. It is small, and holds no samples.

The forms that `encode` gives are stored in checkpoints.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ntp.state import codec

CPU = torch.device("cpu")
NAME = "<stream>"  # among the objects that go to joiners and into archives


class Order(NamedTuple):
    """With the dataset, all that the order of the samples depends on."""

    streams: int
    seed: int
    window: int  # samples of one stream that are shuffled together; 1 for none

    def settings(self) -> dict[str, str]:
        names = "loader.streams", "the streams' seed", "the shuffle window"
        return dict(zip(names, map(str, self), strict=True))


class Mark(NamedTuple):
    """A place from which a stream can be read again."""

    read: int = 0  # samples before it
    checksum: int = 0  # of all those
    state: bytes = b""  # the dataset's and the random generators'; empty at the start


class Position(NamedTuple):
    """One stream, after `taken` samples. The last came from the window from `start` to `stop`."""

    taken: int = 0
    start: int = 0
    stop: int = 0
    checksum: int = 0  # of all samples before `stop`
    first: int = 0  # the checksum of the first alone, if it has ever been read
    mark: Mark = Mark()  # at `start` or before

    def encode(self) -> bytes:
        return codec.encode([*self[:-1], *self.mark], "a position")

    @staticmethod
    def decode(data: bytes) -> "Position":
        taken, start, stop, checksum, first, *mark = codec.decode(data, CPU)
        return Position(taken, start, stop, checksum, first, Mark(*mark))


class Cursor(NamedTuple):
    """All streams, between two steps. Only a stream's reader decodes its position."""

    order: Order
    taken: list[int]
    positions: list[bytes]

    def encode(self) -> bytes:
        return codec.encode([list(self.order), self.taken, self.positions], "a position")

    @staticmethod
    def decode(data: bytes) -> "Cursor":
        order, taken, positions = codec.decode(data, CPU)
        return Cursor(Order(*order), taken, positions)


class Cursors:
    """Every worker's copy of the cursor: before the open step, and after it.

    So a vote commits the positions by counting the step's samples, and needs no message for them.
    """

    def __init__(self, order: Order, used: Callable[[], int]) -> None:
        """`used` gives the number of samples in the committed steps."""
        self.scripted, self._used = order, used
        start = Cursor(order, [0] * order.streams, [Position().encode()] * order.streams)
        self._known = {0: start.encode()}

    @property
    def committed(self) -> Cursor:
        return Cursor.decode(self._known[self._used()])

    def expect(self, samples: int, cursor: bytes) -> None:
        """It counts if a step with that many samples commits."""
        used = self._used()
        self._known = {used: self._known[used], used + samples: cursor}

    def state_dict(self) -> dict[int, Any]:
        """Empty in a joiner that has yet to be told."""
        return {used: cursor for used, cursor in self._known.items() if used == self._used()}

    def load_state_dict(self, state: dict[int, Any]) -> None:
        self._known |= state
