"""Parses a log's lines. A large job's are mostly lists that the line before had too.

Such a list, or such a row of `seats`, is compared as bytes and not parsed again. The events then
share it, so nobody may change an event's lists.
"""

from typing import Any

import orjson

from ntp.decoding import json_line
from ntp.goodput.events import Event

_SHORT = 1000  # bytes; it is quicker to parse such a line whole
_STAND_IN = b"-7070707"  # for a list, while the rest of its line is parsed


class _KnownList:
    """The latest value of one key. It ends at the first `ending`."""

    def __init__(self, name: str, ending: bytes) -> None:
        self.name, self.key, self._ending = name, f'"{name}":'.encode(), ending
        self.text, self.value = b"[]", list[Any]()

    def take(self, line: bytes, start: int) -> int:
        """The list that begins there. Returns its end, or raises if it has another form."""
        if not line.startswith(self.text, start):
            text = line[start : line.index(self._ending, start) + len(self._ending)]
            self.value, self.text = orjson.loads(text), text
        return start + len(self.text)


class _KnownRows(_KnownList):
    """Likewise for a list of lists, of which few change at a time."""

    def __init__(self, name: str) -> None:
        super().__init__(name, b"]")
        self._rows: list[bytes] = []  # each with what stands before it

    def take(self, line: bytes, start: int) -> int:
        rows, values, at = self._rows.copy(), self.value.copy(), start
        for index, text in enumerate(rows):
            if not line.startswith(text, at):
                text, values[index] = self._row(line, at, index)
                rows[index] = text
            at += len(text)
        while not (rows and line.startswith(b"]", at)):
            text, value = self._row(line, at, len(rows))
            rows.append(text)
            values.append(value)
            at += len(text)
        self._rows, self.value = rows, values
        return at + 1

    def _row(self, line: bytes, at: int, index: int) -> tuple[bytes, list[Any]]:
        self._rows = []  # unless the line is taken: there may be fewer from now on
        self.value = []
        text = line[at : line.index(b"]", at) + 1]
        before, separator, rest = text.lstrip().partition(b"," if index else b"[")
        if before or not separator or not isinstance(value := orjson.loads(rest), list):
            raise ValueError("not a list of rows")
        return text, value


class LineParser:
    """Gives what `json_line` gives, and raises what it raises."""

    def __init__(self) -> None:
        self._of_steps = [_KnownList("degrees", b"]"), _KnownList("stage_degrees", b"]]")]
        self._lists = [*self._of_steps, _KnownRows("seats")]

    def parse(self, line: bytes) -> Any:
        try:
            return orjson.loads(line) if len(line) < _SHORT else self._in_parts(line)
        except (ValueError, LookupError, TypeError):  # also for NaN, which orjson refuses
            return json_line(line)

    def parse_steps(self, lines: list[bytes]) -> list[Event] | None:
        """Without their degrees. None unless all are JSON, and have those of the line before."""
        count = len(lines)
        for known in reversed(self._of_steps) if len(lines[0]) >= _SHORT else ():
            key, text = known.key, known.key + known.text
            if key in lines[0] and len(text) > _SHORT // 10:
                size, kept = len(key), len(text)
                lines = [
                    b"0".join((line[: at + size], line[at + kept :]))
                    for line in lines
                    if line.startswith(text, at := line.find(key))
                ]
        try:
            events = orjson.loads(b"[%b]" % b",".join(lines))
        except ValueError:
            return None
        return events if len(events) == count else None

    def _in_parts(self, line: bytes) -> Any:
        """The lists are looked for in the order in which a job writes them."""
        parts, cut, at = [], [], 0
        for known in self._lists:
            # Not through all the seats, for a key that the log does not have.
            if (start := line.find(known.key, at, at + 16 * _SHORT)) >= 0:
                parts.append(line[at : start + len(known.key)])
                at = known.take(line, start + len(known.key))
                cut.append(known)
        event = orjson.loads(_STAND_IN.join([*parts, line[at:]]))
        for known in cut:
            if event[known.name] != int(_STAND_IN):
                raise ValueError("the key was another object's")
            event[known.name] = known.value
        return event
