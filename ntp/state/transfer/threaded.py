"""A transfer by UCX reads: the same chunks in the same order, in a thread beside the training.

That thread packs, checks and unpacks as fast as the peers allow. The training thread only says when
it may begin, and waits for what it needs. The two never use the same state:

- Until `release`, and the first call after it, the script may still change the weights. So the
  thread goes only as far as it is told, and `release` waits for that.
- A forward pass may change a buffer, so its sender waits at that region, as a receiver does.
- All else stands still until `finish`. Peers read a chunk, and never a live tensor.
"""

import math
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from ntp.comm.reads import ReadGroup
from ntp.hardware.streams import side_stream
from ntp.layout.layout import Move
from ntp.state.live.holdings import Holdings
from ntp.state.transfer.reshard import REPLICATED_SECTION, Transfer


class ThreadedTransfer(Transfer):
    def __init__(
        self,
        holdings: Holdings,
        group: ReadGroup,
        moves: Sequence[Move],
        chunk_bytes: int,
        on_chunk: Callable[[], None],
    ) -> None:
        super().__init__(holdings, group, moves, chunk_bytes, on_chunk)
        # Not the refresh's stream, which waits for the compute stream, and that for the peers.
        self._reads, self._stream = group, side_stream(holdings.model.device, "reads")
        taken = {(x.space, part) for x in moves if x.target == self._worker for part in x.parts}
        sent = {(x.space, part) for x in moves if x.source == self._worker for part in x.parts}
        self._awaited = [  # the sections that hold this worker's passes up
            section
            for section, states in self._sections
            if section < self._regions
            and any(
                (space, state.part) in taken
                or ((space, state.part) in sent and _may_change(state.entry.tensor, section))
                for state in states
                for space in state.entry.placement.spaces
            )
        ]
        self._last = 2 * self._regions
        self._allowed = REPLICATED_SECTION - 1
        self._done: float = self._allowed  # the last section that is all packed and unpacked
        self._released = False
        group.run(self._work)

    def require(self, section: int) -> None:
        self._allow(section)
        if section > self._required:
            self._required = section
            needed = max((x for x in self._awaited if x <= section), default=-math.inf)
            self._reads.wait_until(lambda: self._done >= needed)
            if needed > -math.inf:
                self._join_marks(section)

    def prefetch(self, region: int) -> None:
        self._allow(region)

    def pace(self, fraction: float) -> None:
        self._allow(self._last)

    def flush(self) -> None:
        self._allow(self._last)

    def release(self) -> None:
        if self._allowed > REPLICATED_SECTION:
            self._reads.wait_until(lambda: self._done >= self._allowed)
            self._stream.join()
        self._released = True

    def finish(self) -> None:
        self._allow(self._last)
        self._reads.wait_until(lambda: self._done >= self._last)
        self._stream.join()

    def _allow(self, section: int) -> None:
        if (section := self._last if self._released else section) > self._allowed:
            self._stream.follow()
            self._allowed = section
            self._reads.nudge()

    def _work(self) -> None:
        with self._stream.entered(follow=False):
            while self._done < self._last:
                self._reads.idle_until(lambda: self._allowed > self._done)
                self._issue(allowed := self._allowed)
                while self._in_flight:
                    self._receive()
                self._done = max(self._done, allowed)
                self._reads.announce()
        self._spare.clear()

    def _after_chunk(self) -> None:
        super()._after_chunk()
        queues = self._in_flight, self._planned, self._sections
        self._done = min((queue[0][0] - 1 for queue in queues if queue), default=self._last)
        self._reads.announce()

    def _buffer(self, size: int) -> Tensor:
        if self._spare:
            self._reads.await_free(self._spare[-1])
        return super()._buffer(size)

    def _allocate(self, size: int) -> Tensor:
        return self._reads.buffer(size)


def _may_change(tensor: Tensor, section: int) -> bool:
    return section == REPLICATED_SECTION or not isinstance(tensor, nn.Parameter)
