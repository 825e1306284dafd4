"""Tables of numbers that only grow, packed so that a million rows fit in a page.

A column becomes integers, their differences, and then planes of those differences' bytes, which are
deflated. `assets/data.js` undoes that.
"""

import base64
import json
import zlib
from array import array
from typing import Any

import numpy as np

WHOLE, SECONDS, REAL = 1, 1000, 0  # a column's scale: exact, to the millisecond, or to 16 bits
_LARGEST = 2.0**49  # so that JavaScript holds a difference exactly


class Columns:
    """Named columns of equal length. Only the last row may yet change."""

    def __init__(self, **scales: int) -> None:
        self._scales = scales
        self.columns = {name: array("d" if scale else "f") for name, scale in scales.items()}
        self._arrays = list(self.columns.values())

    def __len__(self) -> int:
        return len(self._arrays[0])

    def add(self, *row: float) -> None:
        for column, value in zip(self._arrays, row, strict=True):
            column.append(value)

    def extend(self, *columns: list[float]) -> None:
        for column, values in zip(self._arrays, columns, strict=True):
            column.fromlist(values)

    def pack(self, start: int = 0, stride: int = 1) -> dict[str, Any]:
        """The rows from `start`. Of each `stride`, those with the least and the most `value`."""
        columns = {name: np.array(column[start:]) for name, column in self.columns.items()}
        if stride > 1:
            kept = _extremes(columns["value"], stride)
            columns = {name: values[kept] for name, values in columns.items()}
        packed = {name: _pack(columns[name], scale) for name, scale in self._scales.items()}
        count = len(next(iter(columns.values())))
        return {"from": start, "count": count, "stride": stride, "columns": packed}


def pack_json(value: object) -> str:
    return _text(zlib.compress(json.dumps(value, separators=(",", ":")).encode(), 3))


def _extremes(values: Any, stride: int) -> Any:
    runs = np.append(values, [np.nan] * (-len(values) % stride)).reshape(-1, stride)
    known, starts = ~np.isnan(runs), np.arange(len(runs)) * stride
    least, most = np.where(known, runs, np.inf).argmin(1), np.where(known, runs, -np.inf).argmax(1)
    return np.union1d(starts + least, starts + most)


def _pack(values: Any, scale: int) -> dict[str, Any]:
    if scale:
        whole = np.rint(np.clip(values * scale, -_LARGEST, _LARGEST)).astype(np.int64)
    else:
        whole = (values.view(np.uint32).astype(np.int64) + 128) >> 8
    steps = np.diff(whole, prepend=whole[:1])
    folded = ((steps << 1) ^ (steps >> 63)).astype("<u8")  # small either way
    planes = (int(folded.max(initial=0)).bit_length() + 7) // 8
    deflater = zlib.compressobj(strategy=zlib.Z_RLE)
    data = deflater.compress(folded.view(np.uint8).reshape(-1, 8).T[:planes].tobytes())
    first = int(whole[0]) if len(whole) else 0
    return {"scale": scale, "first": first, "data": _text(data + deflater.flush())}


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
