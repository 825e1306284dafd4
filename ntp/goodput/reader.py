"""Reads an event log as it grows. The file is opened anew each time, as it may be replaced."""

import math
import os
from collections.abc import Callable
from pathlib import Path

from ntp.errors import UsageError
from ntp.goodput.events import FILE_NAME, FORMAT, Event
from ntp.goodput.lines import LineParser

LONGEST_LINE = 4 << 20
_MOST_NAMED = 100
_STEP, _RUN_LINES = (b'{"event": "step",', b'{"event":"step",'), 256
_BUFFER_BYTES = 1 << 20
_TAIL_BYTES = 256  # bytes before the offset, by which a file is known again
_NO_EVENT = "it is not a JSON object with an `event`"
_NUMBERS = (int, float)
UNFIT = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


def log_of(run: Path) -> Path:
    """`run` is a run's folder, or its log."""
    path = run / FILE_NAME if run.is_dir() else run
    if not path.is_file():
        raise UsageError(f"{run} has no {FILE_NAME}. Name the run.dir of a job.")
    return path


def number(value: float) -> float:
    """Returns the value, or raises `ValueError` if it is not finite or too large to sum."""
    if not -1e100 < value < 1e100:
        raise ValueError(f"{value} is not a finite number")
    return value


def finite(value: object) -> float | None:
    return value if isinstance(value, _NUMBERS) and -1e100 < value < 1e100 else None


class Reader:
    """Passes each new event to `take`, and records the corrupt lines.

    Those are no event, or lack a field that `take` needs. A launch's torn last line is skipped.
    """

    def __init__(
        self,
        path: Path,
        take: Callable[[Event], object],
        take_steps: Callable[[list[Event]], bool] | None = None,
    ) -> None:
        """`take_steps` is offered the inner steps of each run of them, and says if it took them."""
        self.path, self._take, self._take_steps = path, take, take_steps
        self.offset = self.line = 0
        self.corrupt: dict[int, str] = {}  # the first few, by line number
        self.corrupt_count = 0
        self._parser, self._tail = LineParser(), b""
        self._maybe_torn: int | None = (
            None  # a line that is torn, unless more of its launch follows
        )
        self._mid_line = False

    def replaced(self) -> bool:
        """Whether the file no longer begins with what was read. A new controller's copy does."""
        try:
            with self.path.open("rb", buffering=0) as file:
                start = self.offset - len(self._tail)
                return os.pread(file.fileno(), len(self._tail), start) != self._tail
        except OSError:
            return False

    def read(self, most_lines: float = math.inf) -> bool:
        """Hand over the new events. Returns whether it reached the end."""
        with self.path.open("rb", buffering=_BUFFER_BYTES) as file:
            file.seek(self.offset)
            try:
                steps: list[bytes] = []
                in_runs = self._take_steps is not None and most_lines == math.inf
                readline = file.readline
                while most_lines > 0:
                    text = readline(LONGEST_LINE)
                    if in_runs and text.startswith(_STEP) and text[-1] == 10:  # a whole line
                        steps.append(text)
                        if len(steps) == _RUN_LINES:
                            self._next_steps(steps)
                        continue
                    if steps:
                        self._next_steps(steps)
                    if not self._next(text):
                        return True
                    most_lines -= 1
                return False
            finally:
                start = max(0, self.offset - _TAIL_BYTES)
                self._tail = os.pread(file.fileno(), self.offset - start, start)

    def problems(self) -> list[str]:
        named = [f"{self.path}, line {line}: {why}" for line, why in self.corrupt.items()]
        more = self.corrupt_count - len(named)
        return named + [f"{self.path}: {more:,} more corrupt lines"] * (more > 0)

    def _next_steps(self, lines: list[bytes]) -> None:
        """Empties the list."""
        self._next(lines[0])
        inner, rest = lines[1:-1], lines[1:]
        lines.clear()
        if len(inner) > 2 and self._maybe_torn is None and self._take_steps is not None:
            events = self._parser.parse_steps(inner)
            if events is not None and self._take_steps(events):
                self.offset, self.line = self.offset + sum(map(len, inner)), self.line + len(inner)
                rest = rest[-1:]
        for text in rest:
            self._next(text)

    def _next(self, text: bytes) -> bool:
        whole, long = text.endswith(b"\n"), len(text) == LONGEST_LINE
        event = None
        if not self._mid_line:
            try:
                event = self._parser.parse(text)
                event = event if isinstance(kind := event["event"], str) else None
            except UNFIT:
                event = None
        if not (whole or long or event):
            return False  # its writer may yet finish it
        if event is not None and kind == "start":
            self._check_format(event)
        continued, self._mid_line = self._mid_line, not whole
        self.offset, self.line = self.offset + len(text), self.line + (not continued)
        if event is None and (continued or not text.strip(b"\xef\xbb\xbf \t\r\n")):
            return True
        if self._maybe_torn is not None and (event is None or kind != "start"):
            self._mark_corrupt(self._maybe_torn, _NO_EVENT)
        self._maybe_torn = None
        if event is not None:
            try:
                self._take(event)
            except KeyError as error:
                self._mark_corrupt(self.line, f"the event lacks the field {error}")
            except UNFIT as error:
                self._mark_corrupt(
                    self.line, f"a field of the event is not valid ({str(error)[:100]})"
                )
        elif long:
            self._mark_corrupt(self.line, f"it is longer than {LONGEST_LINE >> 20} MiB")
        elif text.count(b"{") > text.count(b"}") or b"\0" in text:
            self._maybe_torn = self.line
        else:
            self._mark_corrupt(self.line, _NO_EVENT)
        return True

    def _check_format(self, start: Event) -> None:
        if (finite(start.get("format")) or 0) > FORMAT:
            raise UsageError(
                f"{self.path} has event format {start['format']}, and this ntp reads {FORMAT}. "
                "Upgrade ntp."
            )

    def _mark_corrupt(self, line: int, why: str) -> None:
        self.corrupt_count += 1
        if len(self.corrupt) < _MOST_NAMED:
            self.corrupt[line] = why
