"""The files of snapshots and checkpoints: one safetensors file for each worker that writes.

A part has pieces of tensors, and says where each lies in the whole, in rows or columns. So parts
can be read under any layout. docs/checkpoints.md has the format.
"""

import contextlib
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ntp import private
from ntp.errors import UsageError
from ntp.layout import ranges
from ntp.state.checksum import checksum, flat_bytes, raw
from ntp.state.storage.mapping import Mapping

FORMAT = 3
STREAM_FORMAT = 3  # of a part whose description has an iterable dataset's position
FROZEN, DIGEST = (
    "frozen",
    "digest",
)  # a part's reference to its frozen weights, and their file's name
_DTYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint8: "U8", torch.bool: "BOOL", torch.complex64: "C64"},
    **{torch.uint16: "U16", torch.uint32: "U32", torch.uint64: "U64"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2"},
}

Runs = Sequence[Sequence[int]]  # the start in the whole tensor and the length of each, in order
Spans = Sequence[Sequence[int]]  # the same, within a piece


class UnreadableError(Exception):
    """A part is missing, incomplete or damaged."""


class DamagedError(UnreadableError):
    """One piece fails its checksum. Another part may have a sound copy."""


@dataclass(frozen=True)
class StoredPiece:
    key: str
    values: Tensor
    dim: int | None = None  # None for a whole tensor
    runs: Runs = ()


def format_of(has_frozen: bool) -> int:
    """Format 2 adds only frozen weights that are stored apart."""
    return 2 if has_frozen else 1


def check_format(found: object, path: Path) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise UsageError(
            f"{path} has checkpoint format {found}, and this ntp reads up to {FORMAT}. Upgrade ntp."
        )
    if found not in range(1, FORMAT + 1):
        raise UnreadableError(f"{path} states no format")


def check_dtype(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in _DTYPES:
        raise UsageError(
            f"{name} cannot be saved, since safetensors has no {tensor.dtype}. Give it another "
            "type, or register it as a buffer with persistent=False."
        )


def write_part(fd: int, pieces: Sequence[StoredPiece], about: dict[str, Any]) -> int:
    """A checkpoint's part, from the host, into an empty file. Returns its size."""
    pieces = aligned(pieces)
    header = _header(pieces, about, [{"crc32": zlib.crc32(raw(p.values))} for p in pieces])
    position = 8 + len(header)
    for piece in pieces:
        position = _write(fd, raw(piece.values), position)
    _seal(fd, header)
    return position


def map_part(mapping: Mapping, pieces: Sequence[StoredPiece], about: dict[str, Any]) -> None:
    """A snapshot's part, from the device, over the one that was there."""
    pieces = aligned(pieces)

    def header(sums: Iterable[int]) -> bytes:
        return _header(pieces, about, [{"crc32": None, "sum": _digits(sum)} for sum in sums])

    length = len(header([0] * len(pieces)))
    _write(mapping.fd, bytes(8), 0)
    mapping.resize(8 + length + sum(piece.values.nbytes for piece in pieces))
    _, sums = mapping.fill(8 + length, [piece.values for piece in pieces])
    _seal(mapping.fd, header(sums))


def aligned(pieces: Iterable[StoredPiece]) -> list[StoredPiece]:
    """The tensors in an order in which each starts at a multiple of its element's size."""
    return sorted(pieces, key=lambda piece: -piece.values.element_size())


def _header(
    pieces: Sequence[StoredPiece], about: dict[str, Any], sums: list[dict[str, Any]]
) -> bytes:
    places = {
        p.key: {"dtype": str(p.values.dtype)[6:], "dim": p.dim, "runs": p.runs, **sum}
        for p, sum in zip(pieces, sums, strict=True)
    }
    text = json.dumps(
        {"format": format_of(FROZEN in about or DIGEST in about), **about, "pieces": places}
    )
    crc32 = str(zlib.crc32(text.encode()))
    header: dict[str, Any] = {"__metadata__": {"ntp": text, "crc32": crc32}}
    size = 0
    for piece in pieces:
        values, start = piece.values, size
        size += values.nbytes
        kind, shape = _DTYPES[values.dtype], list(values.shape)
        header[piece.key] = {"dtype": kind, "shape": shape, "data_offsets": [start, size]}
    encoded = json.dumps(header).encode() + b" " * (10 - len(crc32))  # as long for any checksums
    return encoded + b" " * (-len(encoded) % 8)


def _digits(sum: int) -> str:
    return f"{sum % 2**64:016x}"


def _seal(fd: int, header: bytes) -> None:
    """Its length goes last, so that half a part never reads as one."""
    _write(fd, header, 8)
    _write(fd, len(header).to_bytes(8, "little"), 0)


def _write(fd: int, data: bytes | memoryview, position: int) -> int:
    view = memoryview(data)
    while view:
        written = os.pwrite(fd, view, position)
        view, position = view[written:], position + written
    return position


class Part(Protocol):
    """One worker's file of an archive. Both methods raise `UnreadableError`."""

    @property
    def name(self) -> str: ...

    def metadata(self) -> dict[str, str]: ...

    def read(self, key: str, place: dict[str, Any], dim: int | None, spans: Spans) -> list[Tensor]:
        """Each span of the piece; or, with `dim` None, all of it."""


@dataclass(frozen=True)
class LocalPart:
    path: Path
    label: Path | None = None  # for messages, where `path` is a descriptor's

    @classmethod
    def held(cls, path: Path, stack: contextlib.ExitStack) -> "LocalPart":
        try:
            return cls(Path(f"/proc/self/fd/{stack.enter_context(path.open('rb')).fileno()}"), path)
        except OSError:  # it is gone, which a read reports; or too many are open
            return cls(path)

    @property
    def name(self) -> str:
        return str(self.label or self.path)

    def metadata(self) -> dict[str, str]:
        try:
            if not self.path.is_file():  # a dead supervisor's path may lead anywhere
                raise OSError("it is not a file")
            with safe_open(self.path, "pt") as file:
                return file.metadata() or {}
        except (OSError, RuntimeError, SafetensorError) as error:
            raise UnreadableError(str(error)) from None

    def read(self, key: str, place: dict[str, Any], dim: int | None, spans: Spans) -> list[Tensor]:
        try:
            with safe_open(self.path, "pt") as file:
                values: Tensor = file.get_tensor(key)
        except (OSError, RuntimeError, SafetensorError) as error:
            raise UnreadableError(f"{Path(self.name).name}: {error}") from None
        if place["crc32"] is None:
            intact = place["sum"] == _digits(int(checksum(flat_bytes(values))))
        else:
            intact = place["crc32"] == zlib.crc32(raw(values))
        if not intact or str(values.dtype)[6:] != place["dtype"]:
            raise DamagedError(f"{key} in {Path(self.name).name} fails its checksum")
        return [values] if dim is None else [values.narrow(dim, *span) for span in spans]


class Parts:
    """Reads units from an archive's parts with that `identity`, and from `more` if need be.

    Frozen weights must come after a part that refers to them. Holds one piece in memory at a time.
    """

    def __init__(
        self, parts: Iterable[Part], identity: dict[str, Any], more: Iterable[Part] = ()
    ) -> None:
        self.about: dict[str, Any] = {}
        self._identity, self._more = identity, iter(more)
        self._pieces: dict[str, list[tuple[Part, dict[str, Any]]]] = {}
        self._skipped: list[str] = []
        self._frozen: set[str] = set()  # that the parts so far refer to
        for part in parts:
            self._add(part)

    def whole(self, key: str) -> Tensor:
        for part, place in self._pieces_of(key):
            if found := self._read(part, key, place, None, ()):
                return found[0]
        raise self._missing(key)

    def read(self, key: str, into: Tensor, dim: int | None, runs: Runs = ()) -> None:
        """Fill `into`, which stores those runs, or with `dim` None the whole tensor."""
        if dim is None:
            into.copy_(self.whole(key))
            return
        stored = lacking = ranges.merge((start, start + length) for start, length in runs)
        pieces = self._pieces_of(key)
        while lacking:
            part, place = next(pieces, (None, {}))
            if part is None:
                raise self._missing(key)
            has = ranges.merge((start, start + length) for start, length in place["runs"])
            wanted = ranges.intersect(lacking, has)
            spans = list(ranges.locate(has, wanted))
            if wanted and (found := self._read(part, key, place, dim, spans)):
                for span, values in zip(ranges.locate(stored, wanted), found, strict=True):
                    into.narrow(dim, *span).copy_(values)
                lacking = ranges.subtract(lacking, wanted)

    def _read(
        self, part: Part, key: str, place: dict[str, Any], dim: int | None, spans: Spans
    ) -> list[Tensor]:
        try:
            return part.read(place["key"], place, dim, spans)
        except DamagedError as error:
            self._skipped.insert(0, str(error))
            return []

    def _pieces_of(self, key: str) -> Iterator[tuple[Part, dict[str, Any]]]:
        known, given = self._pieces.setdefault(key, []), 0
        while True:
            yield from known[given:]
            given = len(known)
            if (part := next(self._more, None)) is None:
                return
            self._add(part)

    def _add(self, part: Part) -> None:
        try:
            metadata = part.metadata()
            if str(zlib.crc32(metadata["ntp"].encode())) != metadata["crc32"]:
                raise ValueError("its header fails its checksum")
            about = json.loads(metadata["ntp"])
        except (UnreadableError, ValueError, KeyError) as error:
            self._skipped.append(f"{Path(part.name).name}: {error}")
            return
        check_format(about.get("format"), Path(part.name))
        if self._identity.items() <= about.items() or about.get(DIGEST) in self._frozen:
            for key, place in about.pop("pieces").items():  # format 1 may have wrappers' names
                known = self._pieces.setdefault(private.plain_name(key), [])
                known.append((part, place | {"key": key}))
            self._frozen.add(about.get(FROZEN, ""))
            self.about.update(about)

    def _missing(self, key: str) -> UnreadableError:
        return UnreadableError("; ".join([f"some of {key} is missing", *self._skipped[:1]]))
