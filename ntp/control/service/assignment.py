"""What a launch tells each process that it starts."""

from dataclasses import dataclass

from ntp.comm.store import Address
from ntp.goodput.folder import RunFolder


@dataclass(frozen=True)
class Host:
    """It has `count` workers, from `first` on, and its agent listens at that address."""

    first: int
    count: int
    address: str = ""
    port: int = 0

    @property
    def workers(self) -> range:
        return range(self.first, self.first + self.count)


@dataclass(frozen=True)
class JobStart:
    """The fields of the `start` event."""

    job: str
    time: float
    dir: str
    device: str


@dataclass(frozen=True)
class Assignment:
    """Which worker of which job a child is, or whose device it probes."""

    call: int  # which of the script's calls to `ntp.run`
    address: Address
    job_start: JobStart
    host: Host
    worker: int = 0
    snapshots: tuple[str, ...] = ()  # the paths of its buffers
    incarnation: int = 0
    probe: bool = False
    gpu: int | None = None  # among those that it sees, if the launcher's binding decides that
    folder: RunFolder = RunFolder()  # noqa: RUF009 (immutable)

    @property
    def who(self) -> tuple[int, int]:
        return self.worker, self.incarnation

    @property
    def local_index(self) -> int:
        """Of its device."""
        return self.worker - self.host.first if self.gpu is None else self.gpu
