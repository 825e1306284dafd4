"""A worker's end of the control plane."""

import threading
from collections.abc import Callable, Sequence

from ntp.config.settings import Fault
from ntp.control.channel import Channel
from ntp.control.messages import Fired, Record


class JobEnded(BaseException):
    """The job is over, or its store is gone: the worker leaves without running more user code."""


class Link:
    """Keeps the latest record. `hear` gets each first, in the listening thread."""

    def __init__(self, channel: Channel, hear: Callable[[Record], None]) -> None:
        self.channel = channel
        self.record = Record()
        self._hear = hear
        self.awaited: str | None = None
        self._store_lost = False
        self._changed = threading.Condition()
        channel.listen_for_records(self._deliver)

    def wait(self, wanted: Callable[[Record], bool], timeout_s: float | None, what: str) -> Record:
        """With no timeout the wait lasts as long as the job, whose own waits all have deadlines."""

        def over() -> bool:
            return self._store_lost or self.record.exit_code is not None

        with self._changed:
            self.awaited = what
            came = self._changed.wait_for(lambda: over() or wanted(self.record), timeout_s)
            self.awaited = None
            if not came:
                raise TimeoutError(f"waited {timeout_s:g} s for the controller to send {what}")
            if over():
                raise JobEnded
            return self.record

    def claim_fault(
        self, faults: Sequence[Fault], worker: int, incarnation: int, index: int, step: int
    ) -> bool:
        store = self.channel.store
        if faults[index].rate is None:
            if store.add(f"fired/{index}", 1) > faults[index].times:
                return False
        elif step < store.add(f"fired/{index}", 0):  # once a step, however often it is repeated
            return False
        else:
            store.set(f"fired/{index}", str(step + 1))
        if faults[index].probe == "fail":
            store.set(broken_key(worker), "")
        self.channel.send(Fired(worker, incarnation, index, step))
        self.channel.flush()
        return True

    def _deliver(self, news: Record | Exception) -> None:
        if isinstance(news, Record):
            self._hear(news)
        with self._changed:
            if isinstance(news, Record):
                self.record = news
            else:
                self._store_lost = True
            self._changed.notify_all()


def broken_key(worker: int) -> str:
    """Set by an injected fault whose device is to fail its probes."""
    return f"broken/{worker}"
