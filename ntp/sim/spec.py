"""What is simulated, and what an engine tells of it."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from ntp.config.settings import Config
from ntp.layout.grid import Grid
from ntp.layout.memory import Memory
from ntp.layout.units import Geometry, Space

LABELS = {
    "restart": "restart from a checkpoint",
    "drop": "drop the replica",
    "ntp": "NTP",
    "boost": "NTP with boost",
}
POLICIES = tuple(LABELS)


@dataclass(frozen=True)
class Costs:
    """Times that the planner cannot know. Work that a fault throws away is counted apart."""

    step_s: float  # a healthy step
    restart_s: float  # from a fault to the start of the restarted job's first step
    stall_s: float  # from a fault to the start of the next try, in a job that goes on
    regrow_s: float = 0.0  # the pause for a new layout between two steps
    fixed_s: float = 0.0  # the part of a step that does not grow with its samples
    save_s: float = 0.0  # the pause for a checkpoint
    startup_s: float = 0.0  # before the first step
    join_s: float = 0.0  # from the end of an outage until its workers are ready


@dataclass(frozen=True)
class JobSpec:
    """The simulated job. Of `config`, only layout, batch, power, pace and save intervals count."""

    config: Config
    spaces: tuple[Space, ...]
    global_batch: int
    costs: Costs
    memory: Memory | None = None
    work: tuple[float, ...] = ()  # each stage's time for a sample, if they differ

    @cached_property
    def geometry(self) -> Geometry:
        shape = self.config.layout
        return Geometry(self.spaces, Grid(shape.replicas, shape.tp, shape.stages), self.work)


@dataclass(frozen=True)
class Throughput:
    samples: int  # in a step; 0 if the job cannot run
    time: float  # of their forward and backward passes, against a healthy step's
    whole: int  # replicas at their full degree


STOPPED = Throughput(0, 1.0, 0)


@dataclass(frozen=True)
class Change:
    halted: bool = False  # a worker that trained was lost
    restored: bool = False  # and with it the last copy of some unit
    paused: bool = False  # for a new layout


class Engine(Protocol):
    """The job's decisions. It knows nothing of time."""

    @property
    def pace(self) -> Throughput: ...

    @property
    def watching(self) -> bool:
        """Whether it has to be told of the next step."""

    def lose(self, workers: Collection[int]) -> Change: ...

    def admit(self, workers: Collection[int]) -> Change: ...

    def stepped(self) -> Change: ...
