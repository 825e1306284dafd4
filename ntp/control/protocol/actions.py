"""What the controller asks its driver to do."""

from dataclasses import dataclass
from typing import Any

from ntp.control.protocol.messages import Archive, Record


@dataclass(frozen=True)
class Publish:
    record: Record


@dataclass(frozen=True)
class Log:
    event: str
    fields: dict[str, Any]


@dataclass(frozen=True)
class Boost:
    workers: tuple[int, ...]
    speed: float  # against the usual
    ratio: float  # of the power limit to the usual; 1 withdraws the boost
    reason: str


@dataclass(frozen=True)
class Seal:
    """All parts of the checkpoint are durable."""

    archive: Archive
    size: int


@dataclass(frozen=True)
class Discard:
    archive: Archive


@dataclass(frozen=True)
class Answer:
    request: int
    refusal: str = ""


Action = Publish | Log | Boost | Seal | Discard | Answer
