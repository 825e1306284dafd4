"""Files of token ids, memory-mapped, and the sequences packed from them."""

import bisect
import functools
import itertools
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ntp import UsageError
from ntp.recipe.token_formats import extent

TOKEN_SUFFIXES = (".bin", ".npy")
_SCAN_TOKENS = 1 << 20
_LARGE_PAGE = 2 << 20


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: np.dtype
    offset: int  # bytes before the first token
    length: int
    name: str  # what the user knows it as

    @property
    def is_users(self) -> bool:
        return self.name == str(self.path)

    @staticmethod
    def open(path: Path, dtype: str) -> "TokenFile":
        """A user's. It is bare little-endian `dtype`, unless it states its own type."""
        return TokenFile(path, *extent(path, dtype), str(path))

    def check_ids(self, vocab: int, on_read: Callable[[int], None]) -> None:
        for start in range(0, self.length, _SCAN_TOKENS):
            count = min(_SCAN_TOKENS, self.length - start)
            try:
                offset = self.offset + start * self.dtype.itemsize
                ids = np.fromfile(self.path, self.dtype, count, offset=offset)
            except OSError as error:
                raise UsageError(f"Cannot read {self.name}: {error.strerror}.") from None
            on_read(ids.nbytes)
            if int(ids.min()) < 0 or int(ids.max()) >= vocab:
                place = int(((ids < 0) | (ids >= vocab)).argmax())
                raise UsageError(
                    f"{self.name}: token {start + place} has the id {ids[place]}, outside the "
                    f"model's vocabulary of {vocab}. Check the tokenizer, data.token_dtype and "
                    "model.vocab."
                )


@functools.lru_cache(maxsize=64)  # each map holds a descriptor
def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _read(file: TokenFile, start: int, stop: int) -> np.ndarray:
    mapped, count = _mapped(file.path.absolute()), min(stop, file.length) - start
    offset = file.offset + start * file.dtype.itemsize
    ids = np.frombuffer(mapped, file.dtype, count, offset).astype(np.int64)
    # Unmap what the read brought in, or the resident size would grow with the corpus.
    first = offset // _LARGE_PAGE * _LARGE_PAGE
    mapped.madvise(mmap.MADV_DONTNEED, first, 2 * _LARGE_PAGE + count * file.dtype.itemsize)
    return ids


class Sequences:
    """The files' tokens end to end, cut into sequences of equal length, with no padding."""

    def __init__(self, files: Sequence[TokenFile], seq_len: int, numbers: range) -> None:
        self._files, self._seq_len, self._numbers = files, seq_len, numbers
        self._starts = [0, *itertools.accumulate(file.length for file in files)]

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        position = self._numbers[index] * self._seq_len
        stop, parts = position + self._seq_len, []
        while position < stop:
            which = bisect.bisect_right(self._starts, position) - 1
            start = self._starts[which]
            parts.append(_read(self._files[which], position - start, stop - start))
            position += len(parts[-1])
        ids = torch.from_numpy(np.concatenate(parts))
        return {"input_ids": ids, "labels": ids}


def pack(
    files: Sequence[TokenFile], seq_len: int, validation: float
) -> tuple[Sequences, Sequences]:
    """The training sequences, and the last `validation` part of the corpus, held out."""
    tokens = sum(file.length for file in files)
    total = tokens // seq_len
    held_out = max(1, round(total * validation)) if validation else 0
    if total - held_out < 1:
        raise UsageError(
            f"The data has {tokens} tokens, too few to train on sequences of data.seq_len={seq_len}"
            f"{' and hold some out' if validation else ''}. Use more text, or shorter sequences."
        )
    split = total - held_out
    return Sequences(files, seq_len, range(split)), Sequences(files, seq_len, range(split, total))
