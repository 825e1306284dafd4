"""A worker's end of the control plane."""

import contextlib
import threading
import time
from collections.abc import Callable

from torch.distributed import DistError

from ntp.config.settings import Fault
from ntp.control.protocol.messages import Beat, Fired, Message, Record
from ntp.control.service.channel import Channel
from ntp.control.service.facts import broken_key
from ntp.errors import JobEnded
from ntp.layout.samples import derive_seed


class ControllerClient:
    """Keeps the latest record."""

    def __init__(self, channel: Channel, who: tuple[int, int]) -> None:
        self.channel, self.who = channel, who
        self.record = Record()
        self.awaited: str | None = None
        self._store_lost = False
        self._changed = threading.Condition()

    def listen(self, hear: Callable[[Record], None]) -> None:
        """`hear` gets each record first, in the listening thread."""

        def deliver(news: Record | Exception) -> None:
            if isinstance(news, Record):
                hear(news)
            with self._changed:
                if isinstance(news, Record):
                    self.record = news
                else:
                    self._store_lost = True
                self._changed.notify_all()

        self.channel.listen_for_records(deliver)

    def beat(self, every_s: float, pulse: Callable[[], tuple[int, str | None, bool]]) -> None:
        """Send a `Beat` of those fields, from a thread, for as long as the process runs."""

        def loop() -> None:
            with contextlib.suppress(DistError):  # the store is gone, and so is the job
                while True:
                    progress, waiting_for, steady = pulse()
                    self.send(Beat(*self.who, progress, waiting_for, steady))
                    time.sleep(every_s)

        threading.Thread(target=loop, name="ntp-heartbeat", daemon=True).start()

    def send(self, message: Message) -> None:
        self.channel.send(message)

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

    def claim_fault(self, index: int, fault: Fault, step: int) -> bool:
        """Count a firing of an injected fault, for the whole job. False if it is used up."""
        store, key = self.channel.store, f"fired/{derive_seed(index, fault)}"
        if fault.rate is None:
            if (firing := store.add(key, 1)) > fault.times:
                return False
        elif step < store.add(key, 0):  # once a step, however often it is repeated
            return False
        else:
            firing = 1
            store.set(key, str(step + 1))
        if fault.probe == "fail":
            store.set(broken_key(self.who[0]), "")
        fired = Fired(*self.who, index, fault, step, firing)
        self.channel.facts.set_fired(fired)
        self.send(fired)
        self.channel.flush()
        return True
