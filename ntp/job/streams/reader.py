"""Reads one stream on from a position, and says for each sample how to come back to it.

    reads      0 ........ mark ........ start ... taken ... stop
                          '-- read again, and checked ------'

Samples are shuffled within windows, so a window is made again from the mark before it, and no
sample is ever saved. A dataset's `state_dict` is never trusted: what follows a mark must have the
checksum that it had. With no mark, that is the whole stream so far.
"""

import itertools
import sys
import traceback
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ntp.errors import UsageError
from ntp.job.streams.positions import CPU, Mark, Order, Position
from ntp.job.streams.source import END, Source
from ntp.layout.samples import derive_seed
from ntp.state import codec

Item = tuple[bytes, Position]  # an encoded sample, and the position after it
ENDED, RAISED, REFUSED, BAD_MARK = "ended", "raised", "refused", "bad mark"


class Reply(NamedTuple):
    """The samples asked for. If they are fewer, `outcome` says why, and no more will come."""

    items: list[Item]
    outcome: str
    detail: str
    warnings: list[str]

    def encode(self) -> bytes:
        marks = {position.mark.read: list(position.mark) for _, position in self.items}
        rows = [[*position[:-1], position.mark.read] for _, position in self.items]
        return codec.encode([[data for data, _ in self.items], rows, marks, *self[1:]], "samples")

    @staticmethod
    def decode(data: bytes) -> "Reply":
        samples, rows, fields, *rest = codec.decode(data, CPU)
        marks = {read: Mark(*values) for read, values in fields.items()}
        positions = [Position._make([*row, marks[read]]) for *row, read in rows]
        return Reply(list(zip(samples, positions, strict=True)), *rest)


class _BadMarkError(Exception):
    pass


class StreamReader:
    """`serve` runs in a process of its own, or on a copy of the dataset."""

    def __init__(self, dataset: Any, stream: int, order: Order, position: Position) -> None:
        self._dataset, self._stream, self._order = dataset, stream, order
        self._warnings: list[str] = []
        self._source: Source
        self._marks, self._marking = deque([position.mark]), True
        self._read, self._checksum, _ = position.mark
        self._first = position.first
        self._items = self._from(position)
        self._finished = False

    def serve(self, request: bytes) -> bytes:
        """A `Reply` to a request for that many samples."""
        items, outcome, detail = list[Item](), "", ""
        try:
            if not hasattr(self, "_source"):
                warn = self._warnings.append
                self._source = Source(self._dataset, self._stream, self._order, warn)
            with self._source.reading():
                for item in itertools.islice(self._items, int(request)):
                    items.append(item)  # which keeps those before an error
            outcome = ENDED * (len(items) < int(request))
        except _BadMarkError as error:
            outcome, detail = BAD_MARK, str(error)
        except UsageError as error:
            outcome, detail = REFUSED, str(error)
        except Exception as error:
            outcome, detail = RAISED, f"raised {_describe(error)} after {self._read:,} samples"
        reply = Reply(items, outcome, detail, self._warnings).encode()
        self._warnings.clear()
        return reply

    def _from(self, position: Position) -> Iterator[Item]:
        """Reads a sample of the next window for each that it gives, so the pace is even."""
        window, size = self._seek(position), self._order.window
        while True:
            coming: list[bytes] = []
            ahead, error = self._reads(size), None
            order = np.random.RandomState(self._seed(position.start)) if size > 1 else None
            places = range(len(window)) if order is None else order.permutation(len(window))
            for place in places[position.taken - position.start :]:
                position = position._replace(taken=position.taken + 1)
                yield window[place], position
                try:
                    coming += itertools.islice(ahead, 1)
                except Exception as raised:  # it counts once this window is used up
                    error = raised
            if error is not None:
                raise error
            window, start = [*coming, *ahead], position.stop
            if not window:
                return
            latest = min(start, self._read - self._checked)
            while len(self._marks) > 1 and self._marks[1].read <= latest:
                self._marks.popleft()
            checksums = self._checksum, self._first
            position = Position(start, start, self._read, *checksums, self._marks[0])

    @property
    def _checked(self) -> int:
        """The fewest samples after a mark that must come again, for it to be used."""
        return min(64, max(8, self._read // 16))

    def _seed(self, start: int) -> int:
        return derive_seed(self._order.seed, "window", self._stream, start) % 2**32

    def _seek(self, position: Position) -> list[bytes]:
        """Read up to the end of the position's window, and return that."""
        if not position.mark.state:
            window = self._read_again(position)
            if (self._read, self._checksum) != (position.stop, position.checksum):
                raise self._differs(position.stop)
            return window
        try:
            self._source.load(position.mark.state)
            window = self._read_again(position)
        except Exception as error:
            raise _BadMarkError(f"raised {_describe(error)}") from None
        if (self._read, self._checksum) != (position.stop, position.checksum):
            raise _BadMarkError("gave other samples than before")
        return window

    def _read_again(self, position: Position) -> list[bytes]:
        skipped: Iterable[int] = range(self._read, position.start)
        recent = self._source.has_state and len(range(self._read, position.start)) <= 16
        if position.start and not (position.mark.state or recent):
            title = f"ntp: replaying stream {self._stream}"
            skipped = tqdm(skipped, title, unit=" samples", mininterval=1, file=sys.stderr)
        for _ in skipped:
            if self._next(keep=False) is None:
                return []
        return list(self._reads(position.stop - position.start))

    def _reads(self, count: int) -> Iterator[bytes]:
        for _ in range(count):
            if (data := self._next(keep=True)) is None:
                return
            yield data

    def _next(self, keep: bool) -> bytes | None:
        """A sample, encoded if it is to be kept; or None at the end."""
        if self._finished:
            return None
        if self._read - self._marks[-1].read >= max(self._order.window, self._checked):
            self._mark()
        sample, data = self._source.next(), None
        self._finished = sample is END
        if not self._finished:
            data = codec.encode(sample, "A stream's sample") if keep else b""
            digest = codec.digest(sample, "A stream's sample").to_bytes(4, "little")
            self._checksum = zlib.crc32(digest, self._checksum)
        if not self._read:
            if self._first not in (0, self._checksum):
                raise self._differs(1)
            self._first = self._checksum
        self._read += not self._finished
        return data

    def _mark(self) -> None:
        if self._marking and self._source.has_state:
            try:
                self._marks.append(Mark(self._read, self._checksum, self._source.save()))
            except Exception as error:
                self._marking = False
                self._warnings.append(f"a resume will replay the dataset: {_describe(error)}")
            # A replay passes many, and needs only those just before the next window.
            while len(self._marks) > 4:
                del self._marks[1]

    def _differs(self, count: int) -> UsageError:
        how = f"it ended after {self._read:,} of" if self._finished else "there is a change in"
        which = "sample" if count == 1 else f"{count:,} samples"
        return UsageError(
            f"The dataset is not the same when it is read again: {how} the first {which} "
            f"of stream {self._stream}, so samples would be lost or repeated. Each __iter__ must "
            "start over and give the same: fix any seed, sort any list of files, and leave the "
            "files as they were. For other data, `ntp export` the weights and use another run.dir."
        )


def _describe(error: Exception) -> str:
    """With the last line of the user's own code, or else of a library's."""
    if isinstance(error, UsageError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [x for x in frames[1:] if not x.filename.startswith((sys.prefix, sys.base_prefix, "<"))]
    last = ([x for x in own if "/ntp/job/" not in x.filename] or frames)[-1]
    what = " ".join(traceback.format_exception_only(error)[0].split())
    return f"{what} ({last.filename}, line {last.lineno})"
