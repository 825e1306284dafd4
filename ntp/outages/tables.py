"""Tables of outages, as people type them and spreadsheets save them.

start_s,duration_s,worker
30,20,11
45,,8-15        no duration: for good
"""

import csv
import io
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ntp.errors import UsageError
from ntp.outages.sources import DAY_S, Outage, Trace

Row = tuple[int, list[str]]  # a line's number and its cells

_MAX_TITLE_ROWS = 50
_MAX_NAMED = 4_000_000  # workers, over all rows
_UNITS = {
    **dict.fromkeys(("", "s", "sec", "seconds"), 1.0),
    **dict.fromkeys(("min", "minutes"), 60.0),
    **dict.fromkeys(("h", "hours"), 3600.0),
    **dict.fromkeys(("d", "days"), DAY_S),
    "ms": 1e-3,
}
_NEVER = ("", "inf", "never", "null", "none", "nan", "na", "n/a", "-")
_REMARK = re.compile(r"#(\s|$)")  # and not a spreadsheet's #VALUE!
_DOUBTFUL = re.compile(r"\+?[1-9]\d{0,2}[.,]\d{3}")  # a thousand and more, or one and a bit?
_NUMBERED_NODES = re.compile(r"\d{1,9}(\.0+|([\s,;\u2013-]+\d{1,9})+)")
_NUMBERS = {
    mark: re.compile(
        rf"\+?((\d+|[1-9]\d{{0,2}}([{other}'\u2019\s]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
        r"([eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


@dataclass(frozen=True)
class Table:
    delimiter: str
    rows: list[Row]  # none is blank

    def numbers(self, cells: Sequence[tuple[int, str]]) -> list[float]:
        """Read with one decimal mark: the one that all of them allow."""
        marks = set(_NUMBERS)
        for line, text in cells:
            if not (marks := {mark for mark in marks if _NUMBERS[mark].fullmatch(text)}):
                raise UsageError(
                    f"line {line}: {text[:40]!r} is not a number from 0 up, written like the rest."
                )
        for line, text in cells if len(marks) > 1 else ():
            if _DOUBTFUL.fullmatch(text) and ("," in text or self.delimiter == ";"):
                raise UsageError(
                    f"line {line}: {text!r} could have a decimal or a thousands mark. Write it as "
                    f"{text}0 or as {re.sub('[.,]', '', text)}."
                )
        mark, values = max(marks), []
        for line, text in cells:
            values.append(float(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", ".")))
            if values[-1] > 1e15:
                raise UsageError(f"line {line}: {text[:40]!r} is too large for a time.")
        return values


def find(text: str, starts: Callable[[list[str]], bool]) -> Table | None:
    """The rows from the first that `starts` accepts, under whichever delimiter gives one."""
    for delimiter in ",;\t|":
        lines = io.StringIO(text, newline=None)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows: list[Row] = []
        try:
            for number, raw in enumerate(reader):
                cells = [cell.strip() for cell in raw]
                if any(cells) and not _REMARK.match(cells[0]) and (rows or starts(cells)):
                    rows.append((reader.line_num, cells))
                elif not rows and number > _MAX_TITLE_ROWS:
                    break
        except csv.Error as error:
            if rows:
                raise UsageError(f"line {reader.line_num}: {error}. Is a quote open?") from None
        if rows:
            return Table(delimiter, rows)
    return None


def _column(cell: str) -> tuple[str, float] | None:
    """A heading's name and unit: "Start (h)" and "start_h" are alike."""
    name, *unit = re.findall(r"[^\W_]+", cell.lower()) or [""]
    if name in ("start", "duration", "end"):
        return name, _UNITS.get("".join(word for word in unit if word != "time"), math.nan)
    plain = name.removesuffix("s")
    return (plain, 1.0) if plain in ("worker", "node") and unit in ([], ["id"], ["ids"]) else None


def is_header(cells: list[str]) -> bool:
    return len({column[0] for column in map(_column, cells) if column}) >= 2


def _columns(line: int, header: list[str]) -> dict[str, tuple[int, float]]:
    columns: dict[str, tuple[int, float]] = {}
    for index, cell in enumerate(header):
        if column := _column(cell):
            name, unit = column
            if name in columns:
                raise UsageError(f"line {line} has two columns for {name}. Keep one.")
            if math.isnan(unit):
                raise UsageError(f"line {line}: give {cell!r} a unit of ms, s, min, h or days.")
            columns[name] = (index, unit)
    for choices in (("start",), ("duration", "end"), ("worker", "node")):
        if not columns.keys() & choices:
            raise UsageError(
                f"line {line} has no column for {' or '.join(choices)}. The columns are start_s, "
                "duration_s or end_s (empty: for good), and worker or node."
            )
    if "duration" in columns:
        columns.pop("end", None)
    return columns


def outages(table: Table) -> Trace:
    (first, header), *rows = table.rows
    columns = _columns(first, header)
    records = []
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise UsageError(
                f"line {line} has more cells than the header. Quote a cell that holds a "
                f"{table.delimiter!r}."
            )
        if cells != header:  # as where two files were joined
            padded = cells + [""] * len(header)
            records.append((line, {name: padded[i] for name, (i, _) in columns.items()}))
    last = "duration" if "duration" in columns else "end"
    times = [
        (line, record[name])
        for line, record in records
        for name in ("start", last)
        if name == "start" or record[name].lower() not in _NEVER
    ]
    values, found, named = iter(table.numbers(times)), [], 0
    node_of: dict[int, str] = {}
    for line, record in records:
        start_s, duration_s = next(values) * columns["start"][1], None
        if record[last].lower() not in _NEVER:
            duration_s = next(values) * columns[last][1] - (start_s if last == "end" else 0)
            if duration_s < 0:
                raise UsageError(f"line {line}: the outage ends before it starts.")
        workers = _workers(line, record.get("worker", ""), _MAX_NAMED - named)
        if not (workers or record.get("node")):
            raise UsageError(f"line {line} names no worker and no node.")
        nodes: list[str | None] = [None if workers else record["node"]]
        if workers and (node := record.get("node")):
            if node_of.setdefault(workers[0], node) != node:
                raise UsageError(
                    f"line {line}: worker {workers[0]} was in another node before. Number workers "
                    "through the whole job, or leave out one of the two columns."
                )
        elif not workers and _NUMBERED_NODES.fullmatch(record["node"]):
            nodes = [*map(str, _workers(line, record["node"], _MAX_NAMED - named))]
        named += len(workers) + len(nodes) - 1
        found += [Outage(start_s, duration_s, workers, node) for node in nodes]
    found.sort(key=lambda outage: outage.start_s)
    span_s = max((o.start_s + (o.duration_s or 0) for o in found), default=0)
    return Trace("csv", tuple(found), span_s)


def _workers(line: int, text: str, most: int) -> tuple[int, ...]:
    try:
        return parse_workers(text, most)
    except UsageError as error:
        raise UsageError(f"line {line}: {error}") from None


def parse_workers(text: str, most: int = _MAX_NAMED) -> tuple[int, ...]:
    """From "3", "3 4", "3,4" or "8-15". A spreadsheet's "3.0" is 3."""
    workers: set[int] = set()
    for part in re.findall(r"[^\s,;]+", re.sub(r"(?<=\d) ?[-\u2013] ?(?=\d)", "-", text)):
        match = re.fullmatch(r"(\d{1,9})(?:\.0{1,2}|-(\d{1,9}))?", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise UsageError(f"{text[:40]!r} does not name workers. Write 11, or 3 4, or 8-15.")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        if (most := most - len(span)) < 0:
            raise UsageError(f"more than {_MAX_NAMED:,} workers are named.")
        workers.update(span)
    return tuple(sorted(workers))
