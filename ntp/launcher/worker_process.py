"""One worker's life under its supervisor.

    training --dies--> probing --passes--> resting --its wait is over--> training
                          ^---fails, and is tried again later

Each life shorter than `stable_after_s` doubles the wait, and too many in a row end in quarantine.
"""

import math
import signal
import time
from dataclasses import replace

from ntp.config.settings import RecoveryConfig
from ntp.control.protocol.messages import Lost, Probed, Record
from ntp.control.service.assignment import Assignment
from ntp.control.service.channel import Channel
from ntp.control.service.facts import unfit_key
from ntp.launcher.child import Child
from ntp.launcher.spawn import Spawner

_PROBE_AGAIN_S = 1.0, 30.0  # at first, and at most
_PROBE_DELAY_S = 1.0  # at most, from a death to its probe: the survivors need the host first
_STACK_DUMP_S = 1.0  # for an evicted worker to write down its stacks


def incarnation_key(worker: int) -> str:
    return f"lives/{worker}"


class WorkerProcess:
    """Starts one worker and, when it dies, probes its device and starts it again."""

    def __init__(
        self, assignment: Assignment, spawner: Spawner, channel: Channel, recovery: RecoveryConfig
    ) -> None:
        self._assignment, self._spawner = assignment, spawner
        self._channel, self._recovery = channel, recovery
        self.child: Child | None = None
        self._short_lives = 0  # in a row
        self._probe_passed = True
        self._again_s = _PROBE_AGAIN_S[0]
        self._recalled: tuple[int, int] | None = None
        self._rejoin_at = self._kill_at = 0.0
        self._probe_at: float | None = None  # from a death until its probe starts
        self._start(time.monotonic(), probe=False)

    @property
    def process(self) -> tuple[int, int] | None:
        """The worker and incarnation that are training, if any."""
        return self._assignment.who if self.child is not None and not self._probing else None

    def advance(self, now: float, record: Record) -> None:
        if self._probe_at is not None:
            self._probe_if_due(now, self._probe_at)
        elif self.child is None:
            if self._assignment.who in record.recalled and self._recalled != self._assignment.who:
                self._recalled, self._short_lives, self._rejoin_at = self._assignment.who, 0, now
            # A probe that is stuck in the driver may not die, and others would only pile up.
            if now >= self._rejoin_at and self._last_probe.poll() is not None:
                unfit = self._channel.store.check([unfit_key(self._assignment.worker)])
                self._start(now, probe=unfit or not self._probe_passed)
        elif self._probing:
            if self.child.poll() == -signal.SIGKILL and now <= self._kill_at:  # not by its device
                self.child.abandon()
                self.child = self._spawner.start(replace(self._assignment, probe=True))
            elif self.child.poll() is not None or now > self._kill_at:
                self._conclude_probe(self.child, now)
        elif self.child.dying():
            self._channel.send(Lost(*self._assignment.who, self.child.fate))
            self._channel.flush()
            lasted = now - self._started_at >= self._recovery.stable_after_s
            self._short_lives = 1 if lasted else self._short_lives + 1
            self._rejoin_at = now + self._wait_s()
            # With a worker that keeps failing, the controller may be waiting for the probe.
            delay_s = min(_PROBE_DELAY_S, self._wait_s() / 2) if self._short_lives == 1 else 0.0
            self._probe_at = now + delay_s
            self._probe_if_due(now, self._probe_at)
        elif now > self._kill_at:
            self.child.kill()
        elif self._assignment.who in record.evicted:
            self._kill_at = min(self._kill_at, now + _STACK_DUMP_S)

    def _probe_if_due(self, now: float, due: float) -> None:
        if self.child is not None and self.child.poll() is not None:  # it has let go of the device
            self.child = None
        if self.child is None and now >= due:
            self._start(now, probe=True)

    def _wait_s(self) -> float:
        first_s = self._recovery.rejoin_after_s
        if first_s is None or self._short_lives >= self._recovery.quarantine_after:
            return math.inf
        doublings = self._short_lives - 1
        return max(first_s, 0.5) * 2**doublings if doublings else first_s

    def _start(self, now: float, probe: bool) -> None:
        if not probe:  # counted in the store, since this host may have been launched before
            life = self._channel.store.add(incarnation_key(self._assignment.worker), 1) - 1
            self._assignment = replace(self._assignment, incarnation=life)
        self.child = self._spawner.start(replace(self._assignment, probe=probe))
        self._probing, self._started_at, self._probe_at = probe, now, None
        self._kill_at = now + self._recovery.probe_timeout_s if probe else math.inf

    def _conclude_probe(self, probe: Child, now: float) -> None:
        passed = self._probe_passed = probe.exit_code == 0
        probe.abandon()
        self.child, self._last_probe = None, probe
        if not passed:
            self._rejoin_at = max(self._rejoin_at, now + self._again_s)
        first_s, longest_s = _PROBE_AGAIN_S
        self._again_s = first_s if passed else min(longest_s, 2 * self._again_s)
        stay_out_s = None if self._rejoin_at == math.inf else max(0.0, self._rejoin_at - now)
        quarantined = self._short_lives >= self._recovery.quarantine_after
        self._channel.send(Probed(*self._assignment.who, passed, stay_out_s, quarantined))
