"""The snapshots and checkpoints that the job can go back to, if a unit has no live copy."""

from collections.abc import Iterable

from ntp.config.settings import Config
from ntp.control.protocol.actions import Action, Discard, Log, Seal
from ntp.control.protocol.messages import SNAPSHOT, Archive, Report, Saved, Sealed

_SLOW_SEAL_S = 5.0


class RestorePoints:
    def __init__(self, checkpoints: Iterable[Archive], config: Config) -> None:
        self._keep = config.checkpoint.keep
        # A lone replica has few copies to compare, and would lose a step at each fault by waiting.
        self._awaits_audit = config.audit.every > 0 and config.layout.replicas > 1
        self._checkpoints = {archive.step: archive for archive in checkpoints}
        self._snapshots: dict[int, Archive] = {}  # the latest begun in each slot
        self._unreadable: set[Archive] = set()
        self._parts: dict[Archive, dict[int, Saved]] = {}
        self._undone: list[Seal] = []  # whole only after the job went back past them
        self._sealing: dict[Archive, float] = {}  # since when
        self._slow: set[Archive] = set()  # of those
        self._most_wait_s = config.recovery.hang_timeout_s
        self.failure: tuple[Archive, str] | None = None  # the latest checkpoint that failed

    @property
    def saved_step(self) -> int:
        steps = [step for step, known in self._checkpoints.items() if known not in self._unreadable]
        return max(steps, default=0)

    def best(self) -> Archive | None:
        """The newest, even an unconfirmed snapshot: the workers find out whether it is whole."""
        candidates = {*self._checkpoints.values(), *self._snapshots.values()} - self._unreadable
        return max(
            candidates, key=lambda a: (a.step, a.kind == SNAPSHOT, a.generation), default=None
        )

    def is_sealing(self, step: int) -> bool:
        return any(archive.step >= step for archive in self._sealing)

    def better_is_near(self, now: float) -> bool:
        """Whether a newer one than `best` is being sealed, and is still worth the wait."""
        step = -1 if (best := self.best()) is None else best.step
        return any(a.step > step and now - t < self._most_wait_s for a, t in self._sealing.items())

    def overdue(self, now: float) -> list[Action]:
        slow = [a for a, since in self._sealing.items() if now - since >= _SLOW_SEAL_S]
        news, self._slow = [archive for archive in slow if archive not in self._slow], set(slow)
        wait = f"has waited {_SLOW_SEAL_S:g} s for the disk, and is not yet safe"
        return [_warning(f"the checkpoint of step {archive.step} {wait}") for archive in news]

    def begun(self, snapshots: Iterable[Archive | None]) -> None:
        for new in filter(None, snapshots):
            old = self._snapshots.get(new.slot, new)
            self._snapshots[new.slot] = max(old, new, key=lambda a: (a.generation, a.step))

    def reported(self, report: Report) -> None:
        self.begun([report.progress.snapshot, None if self._awaits_audit else report.snapshot])

    def distrust(self, snapshots: Iterable[Archive | None]) -> None:
        self._unreadable.update(filter(None, snapshots))

    def unreadable(self, archive: Archive, why: str, now: float) -> list[Action]:
        known = archive in self._unreadable
        self._unreadable.add(archive)
        actions: list[Action] = []
        if not known and archive.kind != SNAPSHOT:  # which the fault may just have cut short
            actions.append(_warning(f"the checkpoint of step {archive.step} is damaged: {why}"))
        if self._undone and self.best() is None:  # better than losing the run
            actions.append(self._seal(self._undone.pop(), now))
        return actions

    def saved(self, part: Saved, went_back: tuple[int, int], now: float) -> list[Action]:
        archive = part.archive
        if archive.kind == SNAPSHOT:
            return [_warning(f"worker {part.worker} cannot take snapshots: {part.error}")]
        self._parts.setdefault(archive, {})[part.worker] = part
        if len(self._parts[archive]) < part.writers or archive in self._sealing:
            return []
        parts = self._parts.pop(archive).values()
        if errors := [part.error for part in parts if part.error]:
            return self._failed(archive, errors[0])
        known = self._checkpoints.get(archive.step)
        sealing = any(other.step == archive.step for other in self._sealing)
        if sealing or (known is not None and known not in self._unreadable):
            return [Discard(archive)]
        seal, (generation, step) = Seal(archive, sum(part.size for part in parts)), went_back
        if generation > archive.generation and step < archive.step:
            self._undone.append(seal)
            return []
        return [self._seal(seal, now)]

    def sealed(self, sealed: Sealed) -> list[Action]:
        archive = sealed.archive
        self._sealing.pop(archive, None)
        if sealed.error is not None:
            return self._failed(archive, sealed.error)
        self._checkpoints[archive.step] = archive
        self._parts = {a: parts for a, parts in self._parts.items() if a.step >= archive.step}
        self._undone = [seal for seal in self._undone if seal.archive.step > archive.step]
        steps = sorted(step for step in self._checkpoints if step <= archive.step)
        for step in steps[: -self._keep]:
            del self._checkpoints[step]
        return []

    def _seal(self, seal: Seal, now: float) -> Seal:
        self._sealing[seal.archive] = now
        return seal

    def _failed(self, archive: Archive, why: str) -> list[Action]:
        self.failure = archive, why
        message = f"the checkpoint of step {archive.step} was not saved: {why}"
        return [_warning(message), Discard(archive)]


def _warning(message: str) -> Log:
    return Log("warning", {"message": message})
