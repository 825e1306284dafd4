"""Where the bytes of users' files become text.

Nothing is guessed or replaced. A byte that is not valid UTF-8 becomes a lone surrogate, which
`require_text` refuses. So it is an error in what ntp uses, and harmless in what ntp skips, such as
the remarks of a spreadsheet that was saved as Windows-1252.
"""

import io
import json
from gzip import GzipFile
from typing import Any

from ntp.errors import UsageError


def open_text(stream: io.BufferedReader | GzipFile) -> io.TextIOWrapper:
    """UTF-8, UTF-16 or UTF-32, with any line ending. Damaged UTF-16 or 32 raises `UnicodeError`."""
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), "surrogateescape")


def decode(data: bytes, name: object) -> str:
    try:
        return open_text(io.BufferedReader(io.BytesIO(data))).read()
    except UnicodeError as error:
        raise UsageError(f"{name} is not text ({error}). Save it as UTF-8.") from None


def is_text(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def require_text(text: str, where: object) -> None:
    if not is_text(text):
        raise UsageError(f"{where}: not UTF-8 text. Save the file as UTF-8.")


def json_line(line: bytes) -> Any:
    """A line of a log, which is always UTF-8. Raises `ValueError` if it is not that, or no JSON."""
    return json.loads(line.decode().removeprefix("\ufeff"))
