"""One worker's life under its supervisor.

training --dies--> probing --passes--> resting --rejoin_after_s--> training
                      ^---fails, and is tried again later
"""

from dataclasses import replace

from ntp.config.settings import RecoveryConfig
from ntp.control.channel import Channel
from ntp.control.messages import Lost, Probed
from ntp.launcher.child import Child
from ntp.launcher.spawn import Assignment, Spawner

_PROBE_AGAIN_S = 30.0


class Slot:
    def __init__(
        self, assignment: Assignment, spawner: Spawner, channel: Channel, recovery: RecoveryConfig
    ) -> None:
        self._assignment = assignment
        self._spawner = spawner
        self._channel = channel
        self._recovery = recovery
        self.child: Child | None = spawner.start(assignment)
        self._probing = False
        self._sound = True
        self._rejoin_at = self._probe_at = 0.0

    @property
    def process(self) -> tuple[int, int] | None:
        """The worker and incarnation that are training, if any."""
        training = self.child is not None and not self._probing
        return (self._assignment.worker, self._assignment.incarnation) if training else None

    def advance(self, now: float) -> None:
        who = self._assignment.worker, self._assignment.incarnation
        wait_s = self._recovery.rejoin_after_s
        if self.child is None:
            if wait_s is None or now < self._rejoin_at:
                return
            if self._sound:
                self._assignment = replace(self._assignment, incarnation=who[1] + 1)
                self.child = self._spawner.start(self._assignment)
            else:
                self._probe(now)
        elif not self._probing:
            if self.child.poll() is not None:
                self._channel.send(Lost(*who, self.child.fate))
                self._channel.flush()
                self._rejoin_at = now + (wait_s or 0)
                self._probe(now)
        elif self.child.poll() is not None or now > self._probe_at + self._recovery.probe_timeout_s:
            self._sound = self.child.exit_code == 0
            self._channel.send(Probed(*who, self._sound))
            self.child.abandon()
            self.child, self._probing = None, False
            if not self._sound:
                self._rejoin_at = max(self._rejoin_at, now + _PROBE_AGAIN_S)

    def _probe(self, now: float) -> None:
        self.child = self._spawner.start(replace(self._assignment, probe=True))
        self._probing, self._probe_at = True, now
