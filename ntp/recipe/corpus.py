"""From `data.path` to files of token ids. Text is tokenized once, into a cache that all share."""

import contextlib
import fcntl
import functools
import hashlib
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from tqdm import tqdm

from ntp import UsageError
from ntp.recipe.chats import Chat, Template
from ntp.recipe.settings import DataConfig
from ntp.recipe.text import Passage, passages, suffix
from ntp.recipe.tokens import STARTS, TOKEN_SUFFIXES, UNLABELLED, TokenFile

D = TypeVar("D", Passage, Chat)
_CACHE_FORMAT = 3  # in every key, so that a change of the reading rules makes new files
_BATCH_CHARS = 1 << 20
_LINE_BEFORE = "a\n"
_MARKED = np.dtype("<u4")


class Tokenizer:
    """A Hugging Face tokenizer, or with None one token for each byte."""

    def __init__(self, inner: Any = None) -> None:
        self.inner = inner
        self.size = 256 if inner is None else len(inner)
        self.dtype = np.min_scalar_type(self.size - 1)
        if inner is None:
            self.identity = "bytes"
        else:
            backend = getattr(inner, "backend_tokenizer", None)
            rules = backend.to_str() if backend else repr(sorted(inner.get_vocab().items()))
            self.identity = _digest(rules, inner.eos_token_id)

    def encode(self, batch: list[Passage], marked: bool = False) -> np.ndarray:
        """A document ends with the end-of-text token or, in bytes, with a newline."""
        if self.inner is None:
            texts = [(p.text + "\n" * (p.ends and p.text[-1:] != "\n")).encode() for p in batch]
            ids, lengths = np.frombuffer(b"".join(texts), np.uint8), [*map(len, texts)]
        else:
            rows = self._rows(batch)
            ids = np.fromiter(itertools.chain.from_iterable(rows), self.dtype)
            lengths = [*map(len, rows)]
        if marked:
            ids, starts = ids.astype(_MARKED), np.cumsum([0, *lengths[:-1]])
            ids[starts[[p.begins and n > 0 for p, n in zip(batch, lengths, strict=True)]]] |= STARTS
        return ids

    def _rows(self, batch: list[Passage]) -> list[list[int]]:
        # A tokenizer may mark the start of a text, so a later passage gets a line before it.
        padded = [_LINE_BEFORE, *(_LINE_BEFORE * (not p.begins) + p.text for p in batch)]
        before, *encoded = self._ids(padded)
        rows = []
        for ids, passage in zip(encoded, batch, strict=True):
            if not passage.begins:
                apart = ids[: len(before)] == before
                ids = ids[len(before) :] if apart else self._ids([passage.text])[0]
            closed = passage.ends and self.inner.eos_token_id is not None
            rows.append(ids + [self.inner.eos_token_id] * closed)
        return rows

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return list(self.inner(texts, add_special_tokens=False, verbose=False).input_ids)


def prepare(
    data: DataConfig, paths: Sequence[Path], tokenizer: Callable[[], Tokenizer], vocab: int
) -> list[TokenFile]:
    """`tokenizer` is called only if there is text. With no paths, that is Python's manual."""
    cache = cache_dir(data)
    if not paths:
        return [_python_manual(cache, tokenizer(), vocab, data.position_ids)]
    files = []
    with _progress(sum(path.stat().st_size for path in paths)) as on_read:
        for path in paths:
            stat = path.stat()
            stamp = (str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            if path.suffix.lower() in TOKEN_SUFFIXES:
                file = TokenFile.open(path, data.token_dtype)
                file = replace(file, eos=_eos(tokenizer(), path)) if data.position_ids else file
            else:
                first = next(passages(path, data.field, lambda _: None), None)
                text = passages(path, data.field, on_read)
                key, name = (stamp, suffix(path), data.field), str(path)
                if isinstance(first, Chat):
                    file = _chats(cache, key, _only(Chat, text), tokenizer(), name)
                else:
                    only = _only(Passage, text)
                    file = _tokenized(cache, key, only, tokenizer(), name, data.position_ids)
            if file.length == 0:
                raise UsageError(f"{path} is empty. Give data.path files that have text in them.")
            _check_ids(cache, (stamp, file.path.name), file, vocab, on_read)
            files.append(file)
    return files


def cache_dir(data: DataConfig) -> Path:
    if data.cache_dir:
        return Path(data.cache_dir).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ntp")


def _python_manual(cache: Path, tokenizer: Tokenizer, vocab: int, marked: bool) -> TokenFile:
    from pydoc_data.topics import topics

    text = map(Passage, topics.values())
    file = _tokenized(cache, ("pydoc", sys.version), text, tokenizer, "Python's manual", marked)
    _check_ids(cache, file.path.name, file, vocab, lambda _: None)
    return file


def _tokenized(
    cache: Path, key: object, text: Iterable[Passage], tokenizer: Tokenizer, name: str, marked: bool
) -> TokenFile:
    def write(file: IO[bytes]) -> None:
        for batch in _batches(text):
            file.write(tokenizer.encode(batch, marked).tobytes())

    path = _cached(cache / f"{_digest(key, tokenizer.identity, *['marked'] * marked)}.bin", write)
    dtype = _MARKED if marked else tokenizer.dtype
    return TokenFile(path, dtype, 0, path.stat().st_size // dtype.itemsize, name, marked)


def _chats(
    cache: Path, key: object, chats: Iterable[Chat], tokenizer: Tokenizer, name: str
) -> TokenFile:
    template = Template(tokenizer.inner, name)

    def write(file: IO[bytes]) -> None:
        for ids, labelled in map(template.encode, chats):
            marked = np.array(ids, _MARKED)
            marked[~labelled] |= UNLABELLED
            marked[0] |= STARTS | UNLABELLED
            file.write(marked.tobytes())

    path = _cached(cache / f"{_digest(key, tokenizer.identity, template.identity)}.bin", write)
    length = path.stat().st_size // _MARKED.itemsize
    return TokenFile(path, _MARKED, 0, length, name, marked=True, chats=True)


def _only(kind: type[D], documents: Iterable[Passage | Chat]) -> Iterator[D]:
    for document in documents:
        if not isinstance(document, kind):
            raise UsageError(f"{document.where}: the file has text and chats. Put them in two.")
        yield document


def _eos(tokenizer: Tokenizer, path: Path) -> int:
    if tokenizer.inner is None or tokenizer.inner.eos_token_id is None:
        raise UsageError(
            f"data.position_ids finds the documents in {path} by the end-of-text token. Name a "
            "tokenizer that has one in data.tokenizer."
        )
    return int(tokenizer.inner.eos_token_id)


def _check_ids(
    cache: Path, key: object, file: TokenFile, vocab: int, on_read: Callable[[int], None]
) -> None:
    marker = cache / f"{_digest(key, file.dtype, vocab)}.checked"
    _cached(marker, lambda _: file.check_ids(vocab, on_read if file.is_users else lambda _: None))


def _batches(text: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch: list[Passage] = []
    size = 0
    for passage in text:
        batch.append(passage)
        size += len(passage.text) + 64
        if size >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _cached(path: Path, write: Callable[[IO[bytes]], None]) -> Path:
    """Of all the processes that want the file, one writes it, whole, while the others wait."""
    if path.exists():
        return path
    partial = path.with_suffix(".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                try:
                    with partial.open("wb") as file:
                        write(file)
                        file.flush()
                        os.fsync(file.fileno())
                    partial.rename(path)
                finally:
                    partial.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(
            f"Cannot write tokens to {path.parent}: {error.strerror}. Set data.cache_dir."
        ) from None
    return path


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    """A bar that appears with the first work, so that only the process doing it shows one."""

    @functools.cache
    def bar() -> Any:
        tqdm.monitor_interval = 0  # no thread: this process forks the workers
        return bars.enter_context(tqdm(desc="tokenizing", total=total, unit="B", unit_scale=True))

    with contextlib.ExitStack() as bars:
        yield lambda count: bar().update(count)


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr((_CACHE_FORMAT, parts)).encode(), digest_size=12).hexdigest()
