"""Files of token ids, memory-mapped, and the sequences packed from them."""

import bisect
import functools
import itertools
import mmap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ntp import UsageError
from ntp.recipe.token_formats import extent

TOKEN_SUFFIXES = (".bin", ".npy")
IGNORED = -100  # a label
# In a marked file, beside each id: a document starts here; this token is no label.
STARTS, UNLABELLED = 1 << 31, 1 << 30
_ID = UNLABELLED - 1
_SCAN_TOKENS = 1 << 20
_LARGE_PAGE = 2 << 20


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: np.dtype
    offset: int  # bytes before the first token
    length: int
    name: str  # what the user knows it as
    marked: bool = False
    chats: bool = False
    eos: int | None = None  # where it is not marked: the id that ends a document, if that matters

    @property
    def is_users(self) -> bool:
        return self.name == str(self.path)

    @staticmethod
    def open(path: Path, dtype: str) -> "TokenFile":
        """A user's. It is bare little-endian `dtype`, unless it states its own type."""
        return TokenFile(path, *extent(path, dtype), str(path))

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """All of it, with the place of each block."""
        for start in range(0, self.length, _SCAN_TOKENS):
            count = min(_SCAN_TOKENS, self.length - start)
            try:
                offset = self.offset + start * self.dtype.itemsize
                ids = np.fromfile(self.path, self.dtype, count, offset=offset)
            except OSError as error:
                raise UsageError(f"Cannot read {self.name}: {error.strerror}.") from None
            yield start, ids

    def read(self, start: int, stop: int) -> np.ndarray:
        """With any marks. With `eos`, the start of each document is marked too."""
        if self.eos is None:
            return _read(self, start, stop)
        ids = _read(self, start, stop)
        ids[np.r_[start == 0, ids[:-1] == self.eos]] |= STARTS
        return ids

    def check_ids(self, vocab: int, on_read: Callable[[int], None]) -> None:
        for start, block in self.blocks():
            ids = block & _ID if self.marked else block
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


def sample_of(marked: np.ndarray, positions: bool) -> dict[str, torch.Tensor]:
    """With `positions`, each document counts from 0, and none predicts the next one's start."""
    ids, unlabelled = marked & _ID, marked & (UNLABELLED | STARTS * positions) != 0
    sample = {"input_ids": ids, "labels": np.where(unlabelled, IGNORED, ids)}
    if positions:
        places = np.arange(len(ids))
        sample["position_ids"] = places - np.maximum.accumulate(places * (marked & STARTS != 0))
    return {key: torch.from_numpy(values) for key, values in sample.items()}


class Sequences:
    """The files' tokens end to end, cut into sequences of equal length, with no padding."""

    def __init__(
        self, files: Sequence[TokenFile], seq_len: int, numbers: range, positions: bool
    ) -> None:
        self._positions = positions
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
            parts.append(self._files[which].read(position - start, stop - start))
            position += len(parts[-1])
        return sample_of(np.concatenate(parts), self._positions)


def held_out(samples: int, validation: float) -> int:
    return max(1, round(samples * validation)) if validation else 0


def pack(
    files: Sequence[TokenFile], seq_len: int, validation: float, positions: bool = False
) -> tuple[Sequences, Sequences]:
    """The training sequences, and the last `validation` part of the corpus, held out."""
    tokens = sum(file.length for file in files)
    total = tokens // seq_len
    split = total - held_out(total, validation)
    if split < 1:
        raise UsageError(
            f"The data has {tokens} tokens, too few to train on sequences of data.seq_len={seq_len}"
            f"{' and hold some out' if validation else ''}. Use more text, or shorter sequences."
        )
    first, last = range(split), range(split, total)
    return Sequences(files, seq_len, first, positions), Sequences(files, seq_len, last, positions)
