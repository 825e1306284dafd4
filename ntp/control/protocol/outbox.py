"""A process's messages to the controller, which may die with any of them unread.

Each controller has an inbox of its own, and is told again what still matters: the latest message of
each kind, and the latest commits. The controller takes any message twice.
"""

import threading
from collections.abc import Callable

from ntp.control.protocol import messages as m

_COMMITS_KEPT = 1024  # the steps that training may take while there is no controller


def outlives_sender(message: m.Message) -> bool:
    """Whether a new controller takes it from the old inbox. The others count only from a live
    process, which repeats them in their proper order."""
    repeated = m.Ready | m.GroupsBuilt | m.Committed | m.Report | m.Finished
    return not isinstance(message, m.Passing | repeated)


class Outbox:
    def __init__(self, push: Callable[[int, m.Message], None]) -> None:
        self._push = push  # to the inbox of that term
        self._term = 0
        self._standing: dict[object, m.Message] = {}
        self._lock = threading.Lock()

    def send(self, message: m.Message) -> None:
        with self._lock:
            if not isinstance(message, m.Passing | m.Remark):
                step = message.result.step if isinstance(message, m.Committed) else 0
                about = (getattr(message, name, None) for name in ("worker", "verdict"))
                key = type(message), *about, step % _COMMITS_KEPT
                self._standing.pop(key, None)
                self._standing[key] = message
            self._push(self._term, message)

    def follow(self, term: int) -> None:
        if term <= self._term:  # as nearly always: so no sender holds up the news of a halt
            return
        with self._lock:
            if term > self._term:
                self._term = term
                for message in self._standing.values():
                    self._push(term, message)
