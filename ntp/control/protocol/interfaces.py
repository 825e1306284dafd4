"""What a `Member` needs of its worker. A job has the real ones, and the simulation its own."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NoReturn, Protocol, TypeVar

from ntp.control.protocol import messages as m
from ntp.control.protocol.due_work import DueWork

G = TypeVar("G", covariant=True)  # what a worker runs with under one layout


@dataclass(frozen=True)
class Ballot:
    """What one worker brings to a vote."""

    totals: m.Totals  # its part of them
    evidence: m.Evidence | None = None
    is_step: bool = False
    times: tuple[float, float] = (0.0, 0.0)  # for `Timed`: its own work, and the whole
    expected: tuple[str, ...] = ()  # the names of the last vote's figures, which all workers know


class Client(Protocol):
    """The connection to the controller."""

    record: m.Record  # the latest

    def send(self, message: m.Message) -> None: ...

    def wait(
        self, wanted: Callable[[m.Record], bool], timeout_s: float | None, what: str
    ) -> m.Record: ...


class Groups(Protocol):
    """The worker's communicators. `ntp.comm.mesh.Mesh` describes each method."""

    @property
    def error(self) -> str | None: ...

    @property
    def halted(self) -> bool: ...

    def check(self) -> None: ...

    def fail(self, reason: str) -> NoReturn: ...

    def halt(self, generation: int) -> None: ...

    def begin(self, generation: int, keep: Collection[str]) -> None: ...

    def drop_prepared(self, keep: Collection[str]) -> None: ...


class State(Protocol[G]):
    """The worker's tensors, in the order of the calls in a generation."""

    def take_up(self, record: m.Record) -> G:
        """Restore what the record says, form its groups, and start its transfer."""

    def save(self, due: DueWork) -> None:
        """Start the copies for a snapshot or a checkpoint."""

    def prepare(self, due: DueWork, progress: m.Progress) -> Ballot:
        """Complete the transfer and the copies, and audit if that is due."""

    def tally(self, ballot: Ballot, pause: bool) -> m.Totals:
        """The vote's collective. `pause` is whether this worker has heard of one."""

    def settle(self, ballot: Ballot, totals: m.Totals) -> None:
        """Its vote has passed: free the old copies, and write any checkpoint that it confirmed."""

    def await_disk(self) -> None: ...

    def build_ahead(self, record: m.Record, on_done: Callable[[dict[str, int]], None]) -> None:
        """Start to build the groups that the record's proposal has, and its layout has not."""

    def fill_report(self, report: m.Report) -> m.Report:
        """Wait until nothing is in flight, and add what the worker holds."""

    def drop_generation(self, successor: m.Record) -> None:
        """Drop the generation, any save that no vote confirmed, and what the record resets."""
