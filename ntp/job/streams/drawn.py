"""The samples that a worker has drawn from one stream, and that no step has committed.

Its reader is in a new fork of the worker each time that it is opened, so the script's dataset is
never touched. One that dies or raises is opened once more at the same place.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from ntp.errors import UsageError
from ntp.job.loader import Helpers
from ntp.job.streams.positions import Mark, Order, Position
from ntp.job.streams.reader import BAD_MARK, ENDED, RAISED, Item, Reply, StreamReader


class Copies:
    """Gives the dataset as the script passed it. `forks` is whether a fork will copy it."""

    def __init__(self, dataset: Any, forks: bool) -> None:
        self._dataset, self._forks, self._used = dataset, forks, False

    def fresh(self, streams: int) -> Any:
        if self._forks:
            return self._dataset
        try:
            return copy.deepcopy(self._dataset)
        except Exception:  # a generator, or something with a lock or an open file
            if self._used and (streams > 1 or isinstance(self._dataset, Iterator)):
                raise UsageError(
                    f"The dataset, a {type(self._dataset).__name__}, must be read again, but it "
                    "cannot be copied. Pass an object whose __iter__ starts over and opens its "
                    "files, or leave loader.prefetch above 0."
                ) from None
            self._used = True
            return self._dataset


class Drawn:
    def __init__(
        self, copies: Copies, stream: int, order: Order, position: Position, helpers: Helpers
    ) -> None:
        self._reader: Callable[[Position], StreamReader] = lambda at: StreamReader(
            copies.fresh(order.streams), stream, order, at
        )
        self._stream, self._helpers = stream, helpers
        self._before = position  # the items
        self._items: list[Item] = []
        self._asked: deque[tuple[int, Future[bytes]]] = deque()
        self._failure = -1, ""  # the latest: where, and what
        self.ended = False
        self.error = ""  # that comes after the items
        self._open(position)

    @property
    def _last(self) -> Position:
        return self._items[-1][1] if self._items else self._before

    def move_to(self, position: Position) -> bool:
        """Forget what comes before it. False if it is not among the samples that are kept."""
        count = position.taken - self._before.taken
        if not 0 <= count <= len(self._items):
            return False
        here = self._items[count - 1][1] if count else self._before
        self._before, self._items = here, self._items[count:]
        return here.checksum == position.checksum

    def ask_up_to(self, stop: int) -> None:
        count = stop - self._last.taken - sum(count for count, _ in self._asked)
        if count > 0 and not (self.ended or self.error):
            self._asked.append((count, self._helper.ask(b"%d" % count)))

    def items(self, start: int, stop: int) -> list[Item]:
        """Fewer if the stream ends or fails first."""
        while self._last.taken < stop and not (self.ended or self.error):
            self.ask_up_to(stop)
            data = self._helpers.result(self._asked[0][1])
            self._asked.popleft()
            died = Reply([], RAISED, "lost the process that read it", [])
            self._hear(died if data is None else Reply.decode(data))
        return self._items[start - self._before.taken : stop - self._before.taken]

    def close(self) -> None:
        self._asked.clear()
        self._helper.close()

    def _open(self, position: Position) -> None:
        self._helper = self._helpers.start(self._reader(position).serve)

    def _hear(self, reply: Reply) -> None:
        self._items += reply.items
        warn, last, name = self._helpers.warn, self._last, f"stream {self._stream} of the dataset"
        for warning in reply.warnings:
            warn(warning)
        if not reply.outcome:
            return
        self.close()
        if reply.outcome == ENDED:
            self.ended = True
        elif reply.outcome == BAD_MARK:
            warn(
                f"{name} is replayed from its start, since after load_state_dict it "
                f"{reply.detail}. Its state_dict may lack a buffer, as after Hugging Face's "
                "shuffle: pass shuffle=True to job.steps in place of that"
            )
            self._open(last._replace(mark=Mark()))
        elif self._failure[0] == last.taken:
            then = "That came again" if reply.outcome == RAISED else reply.detail
            remedy = ". Mend it, and run the job again to resume." * (reply.outcome == RAISED)
            self.error = f"{name.capitalize()} {self._failure[1]}. {then}{remedy}"
        elif reply.outcome == RAISED:
            self._failure = last.taken, reply.detail
            warn(f"{name} {reply.detail}, and is opened again")
            try:
                self._open(last)
            except UsageError:
                self.error = f"{name.capitalize()} {reply.detail}."
        else:
            self.error = reply.detail
