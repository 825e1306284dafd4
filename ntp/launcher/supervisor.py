"""Watches a few children until the job ends. It stays single-threaded, so that it can fork."""

import math
import select
import signal
import sys
import time
from collections.abc import Mapping, Sequence

from torch.distributed import DistError

from ntp.config.settings import Config
from ntp.control.channel import Channel
from ntp.control.messages import Failed, Preempted, Record
from ntp.launcher.child import NOTICES, Child
from ntp.launcher.slot import Slot

_POLL_S = 0.1
_GRACE_S = 3.0  # for the controller to log a signal and end the job


class Supervisor:
    def __init__(self, channel: Channel, services: Mapping[str, Child], config: Config) -> None:
        self._channel = channel
        self._services = services
        self._config = config
        self._version = 0
        self._record = Record()
        self._signal: int | None = None

    def run(self, slots: Sequence[Slot]) -> int:
        """Returns the job's exit code."""
        numbers = [signal.SIGINT, signal.SIGHUP, *NOTICES]
        heeded = [n for n in numbers if signal.getsignal(n) != signal.SIG_IGN]  # as under nohup
        previous = {n: signal.signal(n, lambda got, _: self._note(got)) for n in heeded}
        try:
            return self._watch(slots)
        except DistError as error:
            print(f"ntp: error: the job's store is gone: {error}".splitlines()[0], file=sys.stderr)
            return 1
        finally:
            children = [slot.child for slot in slots if slot.child is not None]
            for child in children:
                child.kill()
            for child in children:
                child.abandon()
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _note(self, number: int) -> None:
        self._signal = number  # so that Ctrl-C cuts a grace period short

    def _watch(self, slots: Sequence[Slot]) -> int:
        give_up_at, announced = math.inf, None
        while True:
            watched = [slot.child.pidfd for slot in slots if slot.child is not None]
            select.select([fd for fd in watched if fd is not None], [], [], _POLL_S)
            stopped = [name for name, child in self._services.items() if child.poll() is not None]
            if (version := self._channel.version()) != self._version:
                self._version, self._record = version, self._channel.record()
            if self._record.exit_code is not None:
                return self._wind_down(slots, self._record.exit_code)
            for name in stopped:
                print(f"ntp: error: the {name} {self._services[name].fate}", file=sys.stderr)
                self._channel.overrule(Record(exit_code=1))
                return 1
            now = time.monotonic()
            if (number := self._signal) is not None:
                if number != announced:
                    announced, give_up_at = number, min(give_up_at, now + self._announce(number))
                elif now > give_up_at:
                    return 128 + number
            for slot in slots:
                slot.advance(now, self._record)

    def _announce(self, number: int) -> float:
        """Tell the controller of a signal. Returns how long it has to end the job."""
        name = signal.Signals(number).name
        if number in NOTICES:
            self._channel.send(Preempted(f"preempted by {name}"))
            return self._config.preemption.grace_s + _GRACE_S
        self._channel.send(Failed(f"stopped by {name}", 128 + number))
        return _GRACE_S

    def _wind_down(self, slots: Sequence[Slot], exit_code: int) -> int:
        """Workers that finished may still be running the user's exit handlers."""
        finished = [s.child for s in slots if s.child and s.process in self._record.members]
        deadline = time.monotonic() + (0 if exit_code else self._config.recovery.patience_s)
        for child in finished:
            while self._signal is None and time.monotonic() < deadline:
                if child.wait(_POLL_S) is not None:
                    break
        return exit_code
