"""Finds hung workers by their heartbeats, and never blames one that is waiting for another.

All collectives share one order, so whatever a stuck worker has issued completes, and it is the one
worker with nothing in flight.
"""

from collections.abc import Collection

from ntp.config.settings import RecoveryConfig
from ntp.control.protocol.messages import Beat, HostBeat


class Liveness:
    """When each worker and host was last heard from, and last made progress."""

    def __init__(self, recovery: RecoveryConfig) -> None:
        self._recovery = recovery
        self._heard: dict[int, float] = {}
        self._beats: dict[int, Beat] = {}
        self._idle: dict[int, tuple[float, float]] = {}  # when that beat came first, and last
        self._host_heard: dict[int, float] = {}  # by worker: its host's last sign of life

    def hear_host(self, beat: HostBeat, now: float) -> None:
        self._host_heard.update(dict.fromkeys(beat.workers, now))

    def hear_worker(self, worker: int, now: float) -> None:
        self._heard[worker] = now
        if worker in self._host_heard:
            self._host_heard[worker] = now

    def take_over(self, workers: Collection[int], now: float) -> None:
        """Live workers answer a new controller at once, and the old one's host is overdue."""
        self._host_heard = dict.fromkeys(workers, now - self._recovery.host_s / 2)

    def stranded(self, workers: Collection[int], now: float) -> list[int]:
        """Those of the workers whose host has gone silent."""
        host_s = self._recovery.host_s
        return [w for w in workers if now - self._host_heard.get(w, now) >= host_s]

    def hear(self, beat: Beat, now: float) -> None:
        """A worker is idle for as long as it repeats the same beat."""
        since = self._idle[beat.worker][0] if beat == self._beats.get(beat.worker) else now
        self._beats[beat.worker], self._idle[beat.worker] = beat, (since, now)

    def _idle_s(self, worker: int) -> float:
        since, last = self._idle[worker]
        return last - since

    def begin(self, members: Collection[int], now: float) -> None:
        """A new generation: all members have just been heard from, and none is waiting yet."""
        self._heard, self._beats = dict.fromkeys(members, now), {}

    def hung(
        self,
        present: Collection[int],
        active: Collection[int],
        now: float,
        most_silent_s: float | None,
    ) -> dict[int, str]:
        """Each worker to evict, and why. A job that must save soon has a `most_silent_s`."""
        hang_s, slow_s = self._recovery.hang_timeout_s, self._recovery.patience_s
        beats = [self._beats[worker] for worker in present if worker in self._beats]
        holds_others_up = any(beat.waiting_for for beat in beats if beat.worker in active)
        found = {}
        for beat in beats:
            limit_s = hang_s if beat.steady and holds_others_up else slow_s
            if not beat.waiting_for and self._idle_s(beat.worker) >= limit_s:
                found[beat.worker] = f"stuck for {limit_s:g} s"
        hang_s = min(hang_s, most_silent_s or hang_s)
        silent = (worker for worker in present if now - self._heard.get(worker, now) >= hang_s)
        return found | dict.fromkeys(silent, f"silent for {hang_s:g} s")

    def silent_s(self, worker: int, now: float) -> float:
        """The time since the last sign of life of a worker that is stranded or hung."""
        host_s, own_s = (now - heard.get(worker, now) for heard in (self._host_heard, self._heard))
        if host_s >= self._recovery.host_s:
            return host_s
        stuck = own_s < self._recovery.hang_timeout_s and worker in self._beats
        return own_s + (self._idle_s(worker) if stuck else 0.0)

    def deadlock(self, active: Collection[int]) -> str | None:
        """Describes it if all wait and nothing moves: a link is down, or calls do not match."""
        beats = [self._beats.get(worker) for worker in sorted(active)]
        hang_s = self._recovery.hang_timeout_s
        if not all(x and x.waiting_for and self._idle_s(x.worker) >= hang_s for x in beats):
            return None
        waits = dict.fromkeys(beat.waiting_for for beat in beats if beat is not None)
        return f"all waited {hang_s:g} s, for {' or '.join(map(str, list(waits)[:3]))}"
