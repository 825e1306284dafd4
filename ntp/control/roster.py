"""Where each worker stands, as far as the controller knows."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ntp.control.messages import Finished, FromWorker, Lost, Probed, Ready, Record


@dataclass
class Roster:
    size: int
    members: dict[int, int] = field(default_factory=dict)  # the record's, less those lost since
    active: set[int] = field(default_factory=set)  # the layout's workers, less those lost since
    waiting: dict[int, Ready] = field(default_factory=dict)  # to become members
    finished: dict[int, Finished] = field(default_factory=dict)
    drained: set[int] = field(default_factory=set)
    dead: dict[int, int] = field(default_factory=dict)  # each worker's latest lost incarnation
    out: dict[int, str] = field(default_factory=dict)  # lost and not coming back for now, and why

    @property
    def deserted(self) -> bool:
        """No member is left that may train."""
        return self.members.keys() <= self.drained

    def is_void(self, message: FromWorker) -> bool:
        """What a lost process says does not count."""
        return message.incarnation <= self.dead.get(message.worker, -1)

    def lose(self, loss: Lost) -> None:
        self.dead[loss.worker] = loss.incarnation
        self.active.discard(loss.worker)
        for table in (self.members, self.waiting, self.finished):
            table.pop(loss.worker, None)

    def probed(self, probe: Probed) -> None:
        self.out.pop(probe.worker, None)
        if probe.quarantined or not probe.passed:
            self.out[probe.worker] = "quarantined" if probe.quarantined else "broken"

    def begin(self, record: Record) -> None:
        self.members = dict(record.members)
        self.active = self.members.keys() & set(record.layout.workers)
        self.waiting = {w: ready for w, ready in self.waiting.items() if w not in self.members}

    def available(self) -> set[int]:
        present = self.members.keys() | self.waiting.keys()
        return present - self.finished.keys() - self.drained

    def absent(self) -> set[int]:
        """Lost, with no replacement ready."""
        return self.dead.keys() - self.members.keys() - self.waiting.keys()

    def unheard(self) -> list[int]:
        """Before the first generation: those that have neither reached `job.steps` nor ended."""
        heard = self.waiting.keys() | self.dead.keys() | self.finished.keys()
        return [worker for worker in range(self.size) if worker not in heard]

    def state(self, worker: int, handing_over: Collection[int]) -> str:
        if worker in self.drained:
            return "draining" if worker in self.active or worker in handing_over else "drained"
        if worker in self.members:
            return "training" if worker in self.active else "parked"
        if worker in self.waiting or worker not in self.dead:
            return "joining"
        return self.out.get(worker, "lost")
