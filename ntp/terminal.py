"""Messages and tables for the terminal."""

import contextlib
import os
import sys
from collections.abc import Sequence


def reopen_closed_streams() -> None:
    """As after `2>&-`, where the next file to be opened would get the stream's lines."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115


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
