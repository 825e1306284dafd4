"""What a file of token ids says of itself: numpy's header, Megatron's index or llm.c's header."""

import struct
from pathlib import Path

import numpy as np

from ntp import UsageError
from ntp.recipe.text import LFS_POINTER, refuse_pointer

Extent = tuple[np.dtype, int, int]  # the type, the bytes before the first token, and the count

_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLM_C_HEADER = 1024
_ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd")  # zip, gzip and zstd
_WIDER = {1: "uint16", 2: "int32", 4: "int64"}
_SAMPLE_TOKENS = 1 << 16


def extent(path: Path, dtype: str) -> Extent:
    """`dtype` is for a file that states nothing."""
    try:
        with path.open("rb") as file:
            head, size = file.read(_LLM_C_HEADER), path.stat().st_size
        if head.startswith(LFS_POINTER.encode()):
            refuse_pointer(path)
        if size and (path.suffix.lower() == ".npy" or head.startswith(b"\x93NUMPY")):
            return _numpy(path)
        if (index := path.with_suffix(".idx")).is_file():
            return _indexed(index, size)
        if len(head) == _LLM_C_HEADER and (
            kind := _LLM_C_TYPES.get(struct.unpack("<2i", head[:8]))
        ):
            count = struct.unpack("<I", head[8:12])[0]
            return _checked(path, size, (np.dtype(kind), _LLM_C_HEADER, count))
        if head.startswith(_ARCHIVES):
            raise UsageError(f"{path} is an archive. Unpack it, or write the ids with numpy.save.")
        return _bare(path, size, dtype)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check data.path.") from None


def _numpy(path: Path) -> Extent:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # a garbled header raises whatever Python's own parser does
        raise UsageError(f"Cannot read {path}: {error}. Write it with numpy.save.") from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise UsageError(f"{path} must hold integers in C order, and holds {array.dtype}.")
    return array.dtype, array.offset, array.size


def _indexed(index: Path, size: int) -> Extent:
    """A header, each sequence's length, and each one's offset. fairseq's header is shorter."""
    with index.open("rb") as file:
        head = file.read(26).ljust(26, b"\0")
        magic, version, code, count = struct.unpack("<9sQBQ", head)
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
            raise UsageError(
                f"{index} is no index of integers in Megatron's mmap format. Move it away, and "
                "set data.token_dtype."
            )
        dtype, length = np.dtype(_MEGATRON_TYPES[code]), index.stat().st_size
        start = 26 if length == 26 + 12 * count else 34
        stated = 0
        if count and length >= start + 12 * count:
            file.seek(start + 4 * (count - 1))
            stated = int.from_bytes(file.read(4), "little")
            file.seek(start + 12 * count - 8)
            stated += int.from_bytes(file.read(8), "little") // dtype.itemsize
    return _checked(index.with_suffix(".bin"), size, (dtype, 0, stated))


def _checked(path: Path, size: int, stated: Extent) -> Extent:
    dtype, offset, count = stated
    if size != offset + count * dtype.itemsize:
        raise UsageError(
            f"{path} has {size:,} bytes, and its index or header tells of {count:,} {dtype.name} "
            "tokens. One of them is cut off or stale: copy or write them again."
        )
    return stated


def _bare(path: Path, size: int, dtype: str) -> Extent:
    kind, advice = np.dtype(dtype).newbyteorder("<"), "Set data.token_dtype to the type that it was"
    if size % kind.itemsize:
        raise UsageError(
            f"{path} has {size} bytes, which is no whole number of {dtype} tokens. {advice} "
            "written with."
        )
    ids = np.fromfile(path, kind, _SAMPLE_TOKENS)
    # The upper half of a wider id is 0, or up to 3 in a vocabulary of 262,144.
    lower, upper = ids[::2], ids[1::2]
    halves = len(upper) >= 8 and lower.any() and upper.max() <= 3 * (lower.max() > 255)
    if halves and kind.itemsize < 8 and size % (2 * kind.itemsize) == 0:
        raise UsageError(
            f"Read as {dtype}, every second id in {path} is 0 or nearly, so its ids are wider. "
            f"{advice} written with, such as {_WIDER[kind.itemsize]}. If {dtype} is right, save "
            "it as .npy."
        )
    return kind, 0, size // kind.itemsize
