"""What workers and supervisors tell the controller, and the record that it publishes.

All of it travels as JSON: only the classes named here are ever built from the store's bytes.
"""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any, TypeVar

from ntp.config.settings import Fault
from ntp.layout.layout import Layout, Move, Replica, StageGroup
from ntp.layout.memory import Activations, Memory
from ntp.layout.units import Holding, Share, Space

Figure = tuple[str, float, float]  # a name, a total and a weight: see `ntp.job.figures`


@dataclass(frozen=True)
class Totals:
    """The result of a vote. Sums are over the whole job, before division by `weight`."""

    squared_norm: float = 0.0
    loss: float = 0.0
    weight: float = 0.0
    tokens: float = 0.0
    received_bytes: float = 0.0
    pause: bool = False
    unsaved: bool = False  # a worker could not write its snapshot
    garbled: bool = False  # a worker received something that failed its check
    skew: int = 0  # of the fingerprints, modulo `PRIME`: 0 if all copies agree
    # Of the digests of the user's objects, and of each worker's loss: see `ntp.job.agreement`.
    voters: float = 0.0
    digests: float = 0.0
    squared_digests: float = 0.0
    unsure: float = 0.0  # voters whose code between two steps was cut short
    drift: float = 0.0
    divisors: float = 0.0  # each `num_items_in_batch` that only the global batch can explain
    odd_divisors: float = 0.0  # how many those are
    batches: float = 0.0  # of the global batch, as each worker has it
    squared_batches: float = 0.0
    measurers: float = 0.0  # workers that took the gradient's norms by layer
    watchers: float = 0.0  # workers that looked for changes in place to their state
    editors: float = 0.0  # those that found one, or that know of one from an earlier vote
    bypassers: float = 0.0  # likewise, for a change through `.data` that a master missed
    abandoned: int = 0  # calls that an exception ended since the vote before
    used: str = ""  # "1" for each parameter that got a gradient anywhere
    figures: tuple[Figure, ...] = ()

    @property
    def corrupt(self) -> bool:
        return bool(self.garbled or self.skew)

    @property
    def edits(self) -> bool:
        """The script changes state before a vote."""
        return self._is_the_script(self.editors)

    @property
    def bypasses_masters(self) -> bool:
        return self._is_the_script(self.bypassers)

    def _is_the_script(self, finders: float) -> bool:
        """In one worker of many, a change is the hardware's."""
        return finders >= (1 if self.watchers == 1 else 2)


PRIME = 2**31 - 1  # a vote adds in float64, which is exact for millions of such numbers
SNAPSHOT, CHECKPOINT = "snapshot", "checkpoint"


@dataclass(frozen=True)
class Archive:
    """A saved state: that from which `step` starts."""

    kind: str
    step: int
    cursor: int
    generation: int = -1  # that wrote it, if this job did
    slot: int = 0  # which of a worker's two buffers has a snapshot


AS_BUILT = Archive(SNAPSHOT, 0, 0, -1, 1)  # what each worker built, before they first meet


@dataclass(frozen=True)
class Progress:
    """How far the job has come. It changes only when a vote passes, or a step is handed out."""

    votes: int = 0  # passed so far: one a step, and one for each other call that all workers make
    step: int = 0  # the next to train
    cursor: int = 0  # samples used
    yields: int = 0  # steps handed to the user's loop, committed or not
    totals: Totals = Totals()  # of the latest vote
    snapshot: Archive | None = None  # the latest that a vote confirmed
    unsaved_step: int | None = None  # of a snapshot that has failed since, in this generation
    saved_step: int = 0  # of the latest checkpoint begun
    audited_step: int | None = None  # None at the start, and after going back to an archive
    copied: bool = False  # units have moved since then
    data_end: int | None = None  # the samples in an iterable dataset, once a load has found no more

    def is_over(self, count: int) -> bool:
        return self.step >= count or self.cursor == self.data_end


@dataclass(frozen=True)
class StepResult:
    """The fields of a `step` event."""

    step: int
    time: float
    generation: int
    degrees: tuple[int, ...]
    loss: float
    grad_norm: float
    tokens: int
    samples: int
    skipped: bool
    duration_s: float
    received_bytes: int
    productive_s: float = 0.0
    data_s: float = 0.0
    checkpoint_s: float = 0.0
    loop_s: float = 0.0
    recovery_s: float = 0.0
    stage_degrees: tuple[tuple[int, ...], ...] = ()
    metrics: tuple[tuple[str, float], ...] = ()


@dataclass(frozen=True)
class JobShape:
    """What all workers must agree on."""

    spaces: tuple[Space, ...]
    dataset_size: int | None  # None for a stream
    count: int
    global_batch: int  # the largest, if it follows a schedule
    stage_work: tuple[float, ...] = ()
    micro_batch: int = 1  # which sets the bubble, if there are stages


@dataclass(frozen=True)
class Evidence:
    """What a worker's checks found, just before it entered a vote."""

    fingerprints: tuple[tuple[str, int], ...] = ()  # named as in `ntp.state.live.fingerprints`
    bad_links: tuple[int, ...] = ()  # the workers whose part of the link test came wrong
    bad_sum: bool = False  # in the link test
    bad_transfers: tuple[int, ...] = ()  # the workers whose messages failed their checksums

    @property
    def garbled(self) -> bool:
        return bool(self.bad_links or self.bad_sum or self.bad_transfers)


@dataclass(frozen=True)
class FromWorker:
    worker: int
    incarnation: int  # how many processes this worker has had before


@dataclass(frozen=True)
class Started(FromWorker):
    pid: int
    gpu: str | None = None  # its name
    hostname: str | None = None


@dataclass(frozen=True)
class Identified(FromWorker):
    """The worker has opened its GPU."""

    uuid: str


@dataclass(frozen=True)
class Beat(FromWorker):
    """A worker's heartbeat."""

    progress: int  # changes whenever its training thread gets anywhere
    waiting_for: str | None = None  # a group, or the controller
    steady: bool = False  # inside a step, and not the first of its generation


@dataclass(frozen=True)
class Ready(FromWorker):
    """The worker has reached `job.steps`."""

    shape: JobShape
    digests: tuple[tuple[str, int], ...] = ()  # of the weights it built, by what they cover
    item_bytes: tuple[int, ...] = ()  # for each space: weights and optimizer state
    memory: Memory | None = None
    host: int = 0
    nvlink: str = ""  # the same for GPUs that share NVLink
    flops: tuple[float, ...] = ()  # for a token, and for each position of its sequence
    snapshot: bool = False  # it has taken `AS_BUILT`
    settings: int = 0  # a digest of its optimizer's and its scheduler's
    weight_bytes: tuple[int, ...] = ()  # the weights' part of `item_bytes`


@dataclass(frozen=True)
class Report(FromWorker):
    """The worker has left `generation`, and does nothing until there is a later one."""

    generation: int
    progress: Progress
    held: Holding | None = None  # None for what it built
    at_boundary: bool = False  # between steps, inside `job.steps`, where a joiner waits too
    item_bytes: tuple[int, ...] = ()
    groups: tuple[tuple[str, int, int], ...] = ()  # intact: name, size and collectives issued
    error: str | None = None
    last_step: StepResult | None = None
    snapshot: Archive | None = None  # the latest begun
    unreadable: bool = False  # the record's `restore` is, for the reason in `error`
    evidence: Evidence | None = None  # of a vote that it entered, and that did not pass
    alarm: bool = False  # it finished that vote, which found corruption


@dataclass(frozen=True)
class GroupsBuilt(FromWorker):
    """The worker has built what it could of a proposal's new groups."""

    proposal: int
    groups: tuple[tuple[str, int], ...] = ()  # name and size


@dataclass(frozen=True)
class Committed(FromWorker):
    """From a witness: it has applied that step."""

    result: StepResult
    snapshot: Archive | None = None


@dataclass(frozen=True)
class Interlude(FromWorker):
    """From one worker: how the time was spent up to a vote that is no step's."""

    generation: int
    time: float
    spent: tuple[tuple[str, float], ...]


@dataclass(frozen=True)
class Evaluated(FromWorker):
    """From the witnesses: what `job.evaluate` gave at that vote, if it was a dict."""

    votes: int
    step: int
    ema: bool
    metrics: tuple[tuple[str, float], ...]


@dataclass(frozen=True)
class Timed(FromWorker):
    """From a group's first worker: seconds a sample, in the first micro-batch of a step."""

    generation: int
    own_s: tuple[float, ...]  # by TP rank, with no waiting
    whole_s: float  # of the group's own stage, without the waits for other stages


@dataclass(frozen=True)
class Measured(FromWorker):
    """The activations that it has seen in that stage have grown."""

    stage: int
    activations: Activations


@dataclass(frozen=True)
class Saved(FromWorker):
    """Its part of a checkpoint is durable; or its part of either kind of archive failed."""

    archive: Archive
    writers: int = 0
    size: int = 0
    error: str | None = None


@dataclass(frozen=True)
class Finished(FromWorker):
    """`train` returned. The worker goes on answering halts until the job ends."""

    votes: int
    last_step: StepResult | None = None
    step: int = 0  # the next that it would have trained
    altered: bool = False  # the script has changed its weights since the loop
    yields: int = 0
    over: bool = False  # its dataset has ended


@dataclass(frozen=True)
class Delivered(FromWorker):
    """The leader got the final weights at that vote, and has since called ntp or returned."""

    votes: int
    returned: bool  # from `train`; else it may have yet to write them


@dataclass(frozen=True)
class Difference:
    """A setting in which a script differs from the checkpoint that it resumes."""

    name: str
    checkpoint: str
    script: str
    used: str  # which of those two


@dataclass(frozen=True)
class Resumed(FromWorker):
    step: int
    count: int
    differences: tuple[Difference, ...]
    rates: str  # the numbers in the optimizer's groups, as JSON


@dataclass(frozen=True)
class Lost(FromWorker):
    """From its supervisor: the worker's process has ended."""

    reason: str
    traceback: str = ""
    silent_s: float = 0.0  # since its last sign of life, if that is how it was found


@dataclass(frozen=True)
class Probed(FromWorker):
    """The device of that lost process was tested."""

    passed: bool
    stay_out_s: float | None = None  # None for good
    quarantined: bool = False


@dataclass(frozen=True)
class Fired(FromWorker):
    index: int  # its place in `faults.inject`
    fault: Fault
    step: int
    firing: int  # counted from 1


@dataclass(frozen=True)
class HostBeat:
    """A host is named by its first worker, and has the `count` workers from there on."""

    host: int
    count: int
    link_check: int = 0  # the latest that it has answered
    unreachable: tuple[int, ...] = ()  # hosts

    @property
    def workers(self) -> range:
        return range(self.host, self.host + self.count)


@dataclass(frozen=True)
class HealthReport:
    """From a host's monitor: the fields of a `health` event."""

    worker: int
    uuid: str
    reading: str
    detail: str
    verdict: str
    time: float


@dataclass(frozen=True)
class Power:
    """Each worker's usual limit and its present one, in watts, as read back."""

    limits: tuple[tuple[int, float, float], ...] = ()
    simulated: bool = False


@dataclass(frozen=True)
class Energy:
    """The fields of an `energy` event."""

    workers: tuple[int, ...]
    joules: tuple[float, ...]
    power_w: tuple[float | None, ...]
    seconds: float


@dataclass(frozen=True)
class Remark:
    """For the log, as a warning."""

    message: str
    once: bool = False  # however many workers send it


@dataclass(frozen=True)
class Refused:
    """A host cannot take part. That ends a job that has not begun."""

    reason: str


@dataclass(frozen=True)
class Failed:
    """End the job."""

    reason: str
    exit_code: int = 1
    saves: bool = False  # what is committed, first
    step: int = 0  # that its sender has reached


@dataclass(frozen=True)
class Preempted:
    """Save and stop."""

    reason: str


@dataclass(frozen=True)
class Sealed:
    """From the driver: the checkpoint is durable, unless there is an error."""

    archive: Archive
    size: int = 0
    error: str | None = None


@dataclass(frozen=True)
class Drain:
    worker: int
    request: int  # the number to answer to


@dataclass(frozen=True)
class Readmit:
    worker: int
    request: int


@dataclass(frozen=True)
class Tick:
    """Time has passed."""


FromMonitor = HealthReport | Power | Energy | Remark
Request = Failed | Preempted | Drain | Readmit
Message = FromWorker | FromMonitor | Request | HostBeat | Refused | Sealed | Tick
Passing = Beat | HostBeat | Tick | Timed | Energy  # the next will do, if one is lost

RUN, PAUSE, HALT = "run", "pause", "halt"
DRAINED, QUARANTINED, CUT_OFF = "drained", "quarantined", "cut off"


@dataclass(frozen=True)
class Proposal:
    """The layout that a pause would lead to, so that workers can build its groups beforehand.

    It binds nobody: the next layout is planned from the reports.
    """

    number: int
    members: tuple[tuple[int, int], ...]
    layout: Layout
    moves: tuple[Move, ...]


@dataclass(frozen=True)
class Ending:
    """How the job will end, once it has saved what it can of the steps before `step`."""

    reason: str
    exit_code: int
    step: int


@dataclass(frozen=True)
class Notes:
    """What only the next controller needs, and no live process would tell it again."""

    homes: tuple[int, ...] = ()  # each seat's first worker, unless they are in order of id
    speeds: tuple[tuple[int, float], ...] = ()  # of the workers that are slow
    ailments: tuple[tuple[int, float], ...] = ()  # the time of each worker's last one heeded
    places: tuple[tuple[int, int, str], ...] = ()  # lost workers, their hosts and their NVLinks
    activations: tuple[Activations, ...] = ()  # the largest measured, by stage
    losses: tuple[tuple[int, str], ...] = ()  # who and why, until the job has recovered from them
    went_back: tuple[int, int] = (0, 0)  # the generation and step of the latest restore
    proposals: int = 0  # made so far
    preempted: str = ""  # why, if so
    ending: Ending | None = None
    shape: int = 0  # a digest of the `JobShape`
    holder: int | None = None  # the worker that has the final weights, until `train` returns there
    final_yields: int = 0  # of the first worker that returned from `train`
    evaluated: tuple[int, int] = (0, 0)  # the vote and the step of the latest `Evaluated`


@dataclass(frozen=True)
class Record:
    """All that the controller publishes, as one value, so that nobody sees half of a change.

    `state` goes from RUN to PAUSE (leave after the next vote) or HALT (leave now). The next
    generation begins once every live member has reported, so no member ever misses one.
    """

    # The generation, fixed when it begins.
    generation: int = -1
    members: tuple[tuple[int, int], ...] = ()  # worker and incarnation, parked ones too
    progress: Progress = Progress()  # the verdict: a member one vote behind rolls forward
    layout: Layout = Layout()  # noqa: RUF009 (immutable)
    leader: int = 0  # nobody leads while all are parked, as they may be in a regrouping
    resets: tuple[tuple[int, Share], ...] = ()  # workers that hold less than they believe
    keep: tuple[str, ...] = ()  # groups that carry over
    moves: tuple[Move, ...] = ()
    by_ucx: bool = False  # those; else by collectives
    restore: Archive | None = None  # every worker goes back to it
    away: tuple[int, ...] = ()  # hosts that are not worth asking for their part of it
    regroup: bool = False  # take no step in this layout, but report from between two
    stop: bool = False  # take no more steps: save, and end
    saves_only: bool = False  # and do that at once, without running any more of the user's code
    # What changes while it runs.
    state: str = RUN
    proposal: Proposal | None = None
    final_votes: int | None = None  # a worker returned from `train` after this many
    delivered: int = 0  # the latest `Delivered.votes`
    exit_code: int | None = None  # set when the job has ended
    reason: str = ""  # why it has
    # For supervisors and agents.
    evicted: tuple[tuple[int, int], ...] = ()  # processes to kill
    recalled: tuple[tuple[int, int], ...] = ()  # lost processes to replace without more delay
    barred: tuple[tuple[int, str], ...] = ()  # workers that may not train, and why
    link_check: int = 0  # hosts test their links to each other whenever this grows
    # The controller.
    term: int = 0  # how many controllers the job has had before
    controller: int = 0  # the host of this one
    notes: Notes = Notes()

    def noting(self, **fields: Any) -> "Record":
        return amended(self, notes=amended(self.notes, **fields))

    def is_moving(self, progress: Progress) -> bool:
        """Whether it has a transfer that no vote has confirmed yet."""
        return bool(self.moves) and progress.votes == self.progress.votes


Amendable = TypeVar("Amendable", Record, Notes)


def amended(value: Amendable, **fields: Any) -> Amendable:
    """With those fields; the same object if it has them already, which is then not published."""
    changed = any(getattr(value, name) != new for name, new in fields.items())
    return dataclasses.replace(value, **fields) if changed else value


_CLASSES = {
    cls.__name__: cls
    for cls in (
        *(Activations, Fault, Holding, Layout, Memory, Move, Replica, Space, StageGroup),
        *(Archive, Evidence, JobShape, Notes, Progress, Proposal, Record, StepResult, Totals),
        *(Difference, Ending, HostBeat, Refused, Failed, Preempted, Sealed, Drain, Readmit, Tick),
        *(HealthReport, Energy, Power, Remark),
        *FromWorker.__subclasses__(),
    )
}


def encode(value: Message | Record) -> str:
    def fields(item: Any) -> dict[str, Any]:
        pairs = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        return {"": type(item).__name__, **pairs}

    return json.dumps(value, default=fields, separators=(",", ":"))


def decode(text: bytes | str) -> Any:
    def frozen(item: Any) -> Any:
        return tuple(map(frozen, item)) if isinstance(item, list) else item

    def build(fields: dict[str, Any]) -> Any:
        cls = _CLASSES[fields.pop("")]
        return cls(**{name: frozen(item) for name, item in fields.items()})

    return json.loads(text, object_hook=build)
