"""Lets a test advance a running controller's clock, in place of waiting for a timeout.

The clock jumps by a third of the default `recovery.hang_timeout_s` at a time, and only once every
worker has beaten again and is waiting for another, but for the one that the test holds up. So a
machine that is merely slow makes nobody late.
"""

import json
import os
from collections import deque
from pathlib import Path

from ntp.control.protocol import messages as m
from ntp.control.service import driver
from ntp.control.service.channel import Channel
from ntp.control.service.clock import Clock
from ntp.faults import injector
from tests.support.launching import wait_until

SETTINGS = ["recovery.heartbeat_s=0.02"]
TIMEOUT_S, _JUMP_S = 120, 40
_ORDER = Path("clock.json")


def advance(seconds, held_up=None, frozen=False):
    """From any process of the job. It returns at once."""
    partial = Path(f"clock-{os.getpid()}-{held_up}")
    partial.write_text(json.dumps([seconds, held_up, frozen]))
    partial.rename(_ORDER)


def sleep(seconds, worker):
    """Hold that worker up for so long."""
    advance(seconds, worker)
    wait_until(lambda: not _ORDER.exists(), "the controller's clock")


class _Inbox:
    """Passes the controller's messages on, with a host's beat and a tick after each jump."""

    def __init__(self):
        self.ahead_s = 0
        self._live, self._beats, self._added, self._host = set(), {}, deque(), None

    def receive(self, receive, *arguments):
        if self._added:
            return self._added.popleft()
        if self._jump_is_due():
            self.ahead_s += _JUMP_S
            self._added.append(m.Tick())
            return self._host
        message = receive(*arguments)
        if isinstance(message, m.HostBeat):
            self._host = message
        elif isinstance(message, m.Started):
            self._live.add(message.worker)
        elif isinstance(message, m.Lost):
            self._live.discard(message.worker)
        elif isinstance(message, m.Report):  # the generation has ended, and the order with it
            _ORDER.unlink(missing_ok=True)
        elif isinstance(message, m.Beat):
            self._beats[message.worker] = message
        return message

    def _jump_is_due(self):
        if not (self._host and _ORDER.exists()):
            self._beats = {}
            return False
        seconds, held_up, frozen = json.loads(_ORDER.read_text())
        beating = self._live - ({held_up} if frozen else set())
        if not beating <= self._beats.keys():
            return False
        if not all(self._beats[worker].waiting_for for worker in beating - {held_up}):
            return False
        self._beats = {}
        if seconds <= 0:
            _ORDER.unlink()
            return False
        advance(seconds - _JUMP_S, held_up, frozen)
        return True


def install():
    """As a job's `setup`. A `hang` or a `freeze` then outlasts the timeout, and a `slow` fault's
    delay passes on this clock."""
    inbox, receive, fire = _Inbox(), Channel.receive, injector.Injector._fire

    class AdvancedClock(Clock):
        def now(self):
            return super().now() + inbox.ahead_s

    def fire_and_advance(self, fault):
        if fault.kind == "slow":
            return sleep(fault.delay_s, fault.worker)
        if fault.kind in ("hang", "freeze"):
            advance(TIMEOUT_S + _JUMP_S, fault.worker, frozen=fault.kind == "freeze")
        return fire(self, fault)

    driver.Clock, injector.Injector._fire = AdvancedClock, fire_and_advance
    Channel.receive = lambda *arguments: inbox.receive(receive, *arguments)
