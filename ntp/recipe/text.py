"""Reading users' text files: plain, JSON Lines, or tables."""

import contextlib
import gzip
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ntp import UsageError
from ntp.decoding import is_text, open_text
from ntp.recipe import tables
from ntp.recipe.chats import CHAT_FIELDS, Chat, parse_chat

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
MAX_LINE_CHARS = 64 << 20
_PASSAGE_CHARS = 64 << 10
_FROM_ARRAY = " `jq -c '.[]'` makes such lines of one array."

LFS_POINTER = "version https://git-lfs."


class Passage(NamedTuple):
    """A stretch of a document."""

    text: str
    begins: bool = True
    ends: bool = True
    where: str = ""


def refuse_pointer(path: Path) -> NoReturn:
    raise UsageError(f"{path} is a Git LFS pointer, and not the data. Run `git lfs pull`.")


def suffix(path: Path) -> str:
    """Without `.gz`, or what `split` adds to JSON Lines."""
    name = re.sub(r"(?<=\.jsonl)[._-]?(\d+|[a-z]{2})$", "", path.name.lower().removesuffix(".gz"))
    return Path(name).suffix


def passages(path: Path, field: str, on_read: Callable[[int], None]) -> Iterator[Passage | Chat]:
    """A text file is one document, and so is a row or a line of JSON. `on_read` gets bytes read."""
    if path.suffix.lower() in tables.TABLE_SUFFIXES:
        found = _rows(path, field, on_read)
    elif suffix(path) in JSON_SUFFIXES:
        found = _records(path, field, on_read)
    else:
        found = _plain(_lines(path, on_read))
    return (one for one in found if isinstance(one, Chat) or one.text)


def _records(path: Path, field: str, on_read: Callable[[int], None]) -> Iterator[Passage | Chat]:
    for number, line in _lines(path, on_read):
        if line.strip():
            record = _object(line, field, where := f"{path}, line {number}")
            name = _field_among(record, field, where)
            yield _document(record[name], record.get("tools"), name, where, name != field)


def _plain(lines: Iterator[tuple[int, str]]) -> Iterator[Passage]:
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


def _object(line: str, field: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except RecursionError:
        raise UsageError(f"{where}: nested too deeply. Keep only the text's field.") from None
    except ValueError as error:
        reason = f"{error.msg}, column {error.colno}" if hasattr(error, "msg") else error  # type: ignore[attr-defined]
        remedy = "Each line must be one whole object." + _FROM_ARRAY * line.startswith("[")
        raise UsageError(f"{where}: not JSON ({reason}). {remedy}") from None
    if not isinstance(record, dict):
        remedy = f'Each line must be like {{"{field}": "..."}}.'
        raise UsageError(f"{where}: not an object. {remedy}{_FROM_ARRAY * line.startswith('[')}")
    return record


def _rows(path: Path, field: str, on_read: Callable[[int], None]) -> Iterator[Passage | Chat]:
    def choose(names: Sequence[str]) -> list[str]:
        name = _field_among(names, field, str(path), "column")
        if names.count(name) > 1:
            raise UsageError(f"{path} has two columns named {name!r}. Remove one.")
        return [name, *["tools"] * ("tools" in names and name != "tools")]

    with contextlib.suppress(OSError), path.open("rb") as file:  # which the reader reports
        if file.read(len(LFS_POINTER)) == LFS_POINTER.encode():
            refuse_pointer(path)
    for number, row in enumerate(tables.rows(path, choose, on_read), 1):
        name, value = next(iter(row.items()))
        if isinstance(value, bytes):  # as older writers store strings
            value = value.decode(errors="surrogateescape")
        if name in CHAT_FIELDS or isinstance(value, list):
            value = tables.plain(value)
        tools = tables.plain(row.get("tools"))
        yield _document(value, tools, name, f"{path}, row {number}", name != field)


def _field_among(names: Collection[str], field: str, where: str, kind: str = "field") -> str:
    """Where there is no `text`, a chat's usual field serves."""
    for name in (field, *CHAT_FIELDS) if field == "text" else (field,):
        if name in names:
            return name
    listed = ", ".join(map(repr, list(names)[:10])) or "none"
    raise UsageError(f"{where}: no {kind} {field!r}. Set data.field; its {kind}s are: {listed}.")


def _document(value: Any, tools: Any, field: str, where: str, chat: bool) -> Passage | Chat:
    if isinstance(value, list) and (field in CHAT_FIELDS or dict in map(type, value)):
        return parse_chat(value, tools, where)
    if chat:
        raise UsageError(f"{where}: the field {field!r} is no list of messages. Mend or remove it.")
    if not (isinstance(value, str) and is_text(value)):
        raise UsageError(f"{where}: the field {field!r} is not text. Mend or remove it.")
    return Passage(value, where=where)
