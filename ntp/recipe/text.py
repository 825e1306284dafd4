"""Reading users' text files: plain, or JSON Lines."""

import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

from ntp import UsageError
from ntp.decoding import is_text, open_text

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
MAX_LINE_CHARS = 64 << 20
_PASSAGE_CHARS = 64 << 10

LFS_POINTER = "version https://git-lfs."


class Passage(NamedTuple):
    """A stretch of a document."""

    text: str
    begins: bool = True
    ends: bool = True


def refuse_pointer(path: Path) -> NoReturn:
    raise UsageError(f"{path} is a Git LFS pointer, and not the data. Run `git lfs pull`.")


def suffix(path: Path) -> str:
    """Without `.gz`, or what `split` adds to JSON Lines."""
    name = re.sub(r"(?<=\.jsonl)[._-]?(\d+|[a-z]{2})$", "", path.name.lower().removesuffix(".gz"))
    return Path(name).suffix


def passages(path: Path, field: str, on_read: Callable[[int], None]) -> Iterator[Passage]:
    """A text file is one document, and each line of JSON is one. `on_read` gets bytes consumed."""
    lines = _lines(path, on_read)
    if suffix(path) in JSON_SUFFIXES:
        for number, line in lines:
            if line.strip() and (text := _field(line, field, f"{path}, line {number}")):
                yield Passage(text)
        return
    block: list[str] = []
    size, blank, begins = 0, True, True
    for _, line in lines:
        # A tokenizer may join white space across a newline, so a cut avoids that if it can.
        clean = size >= _PASSAGE_CHARS and line[:1].strip() and block[-1][-2:-1].strip()
        if (clean or size >= 16 * _PASSAGE_CHARS) and not blank:
            yield Passage("".join(block), begins, ends=False)
            block, size, begins = [], 0, False
        block.append(f"{line}\n")
        size, blank = size + len(line) + 1, blank and not line.strip()
    if not blank:
        yield Passage("".join(block), begins)


def _lines(path: Path, on_read: Callable[[int], None]) -> Iterator[tuple[int, str]]:
    """Numbered, and without their endings."""
    number = position = 0
    try:
        with path.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if path.suffix.lower() == ".gz" else raw
            text = open_text(stream)
            if text.encoding.endswith(("-le", "-be")):  # with no BOM, and token ids look like that
                raise _not_text(path, 1)
            while line := text.readline(MAX_LINE_CHARS + 1):
                number += 1
                if number % 1024 == 0:
                    on_read(raw.tell() - position)
                    position = raw.tell()
                # Files joined by `cat` have a BOM where each began.
                line = line.removesuffix("\n").lstrip("\ufeff")
                _check(line, path, number)
                yield number, line
            on_read(raw.tell() - position)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read {path}: {reason}. Check data.path.") from None


def _check(line: str, path: Path, number: int) -> None:
    if len(line) > MAX_LINE_CHARS:
        raise UsageError(
            f"{path}, line {number}: longer than the limit of {MAX_LINE_CHARS:,} characters. "
            "Split it into several lines."
        )
    if number == 1 and line.startswith(LFS_POINTER):
        refuse_pointer(path)
    if "\0" in line or not is_text(line):
        raise _not_text(path, number)


def _not_text(path: Path, number: int) -> UsageError:
    return UsageError(
        f"{path}, line {number}: not UTF-8 text. Save the file as UTF-8; a file of token ids "
        "must end in .bin or .npy."
    )


def _field(line: str, field: str, where: str) -> str:
    try:
        record = json.loads(line)
    except RecursionError:
        raise UsageError(f"{where}: nested too deeply. Keep only the text's field.") from None
    except ValueError as error:
        reason = f"{error.msg}, column {error.colno}" if hasattr(error, "msg") else error  # type: ignore[attr-defined]
        remedy = "Each line must be one whole object."
        raise UsageError(f"{where}: not JSON ({reason}). {remedy}") from None
    if not isinstance(record, dict):
        raise UsageError(f'{where}: not an object. Each line must be like {{"{field}": "..."}}.')
    if field not in record:
        names = ", ".join(map(repr, list(record)[:10])) or "none"
        raise UsageError(f"{where}: no field {field!r}. Set data.field; its fields are: {names}.")
    text = record[field]
    if not (isinstance(text, str) and is_text(text)):
        raise UsageError(f"{where}: the field {field!r} is not text. Mend or remove the line.")
    return text
