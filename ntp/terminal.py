"""Messages and tables for the terminal."""

import contextlib
import sys
from collections.abc import Sequence


def say(line: str) -> None:
    """On stderr, in one write, since several processes share it."""
    with contextlib.suppress(OSError):
        print(f"ntp: {line}\n", end="", file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[str]], text_column: int = 0, indent: str = "  ") -> list[str]:
    """Lines of aligned cells: the column of text to the left, and all others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.ljust if index == text_column else str.rjust for index in range(len(widths))]
    cells = (zip(pads, row, widths, strict=True) for row in rows)
    return [indent + "  ".join(pad(cell, width) for pad, cell, width in row) for row in cells]
