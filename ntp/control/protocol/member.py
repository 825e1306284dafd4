"""A worker's side of the commit protocol, apart from its tensors, sockets and threads.

- Every call that all workers make ends with a vote, and its effect is applied only by `on_pass`.
- A halted worker reports what it finished and what it holds. Then it obeys only the verdict: if
  that is one vote ahead, it runs `on_pass` in the old layout; otherwise the call is repeated.
- The new layout is taken up later, by `adopt`, at the start of the next such call.
- A proposal's groups are built beside all that, and used only if the next record says to keep them.
"""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Generic, NoReturn, Protocol, TypeVar

from ntp.config.settings import Config
from ntp.control.protocol import messages as m
from ntp.control.protocol.commits import witnesses
from ntp.control.protocol.due_work import DueWork, due_work
from ntp.errors import Interrupted, InvariantError

G = TypeVar("G")  # what a worker runs with under one layout
W = TypeVar("W")
OnPass = Callable[[m.Totals], None]
LEFT_ALONE = (
    "Some workers wait for others that have returned from train. Every worker must take all the "
    "steps, and call job.full_state_dict and job.evaluate whenever one does: not under "
    "`if job.is_leader`."
)


class JobEnded(BaseException):
    """The job is over, or its store is gone: the worker leaves without running more user code."""


class Line(Protocol):
    """To the controller."""

    record: m.Record  # the latest

    def send(self, message: m.Message) -> None: ...

    def wait(
        self, wanted: Callable[[m.Record], bool], timeout_s: float | None, what: str
    ) -> m.Record: ...


class Groups(Protocol):
    @property
    def error(self) -> str | None: ...

    @property
    def halted(self) -> bool: ...

    def check(self) -> None: ...

    def fail(self, reason: str) -> NoReturn: ...

    def halt(self, generation: int) -> None: ...

    def begin(self, generation: int, keep: Collection[str]) -> None: ...

    def drop_prepared(self, keep: Collection[str]) -> None: ...


class Member(ABC, Generic[G]):
    def __init__(self, config: Config, who: tuple[int, int], link: Line, groups: Groups) -> None:
        self.config = config
        self.worker = who[0]
        self.record = m.Record()  # the one obeyed; the link may have a later one
        self.progress = m.Progress()
        self.active = False
        self.is_leader = who == (0, 0)
        self._who, self._line, self._groups = who, link, groups
        self._call_votes: int | None = None  # the count when the present call began
        self._generation: G | None = None
        self._on_pass: OnPass | None = None
        self._due = DueWork()  # that the next vote confirms
        self._snapshot: m.Archive | None = None  # the latest begun
        self._last_step: m.StepResult | None = None
        self._evidence: m.Evidence | None = None
        self._alarm = self._unreadable = False
        self._proposal: int | None = None  # the number of the latest record's

    @abstractmethod
    def _take_up(self) -> G:
        """Restore what the record says, form its groups, and start its transfer."""

    @abstractmethod
    def _prepare(self, record: m.Record, on_done: Callable[[dict[str, int]], None]) -> None:
        """Start to build the groups that the record's proposal has, and its layout has not."""

    @abstractmethod
    def _let_go(self, successor: m.Record) -> None:
        """Drop the generation, any save that no vote confirmed, and what the record resets."""

    @abstractmethod
    def _save(self, due: DueWork) -> None:
        """Start the copies, which are complete when the worker enters the next vote."""

    @abstractmethod
    def _settle(self) -> None:
        """A vote has passed: free the old copies, and write any checkpoint that it confirmed."""

    @abstractmethod
    def _await_disk(self) -> None: ...

    @abstractmethod
    def vote(self, on_pass: OnPass) -> None:
        """Complete all that is in flight, audit if that is due, and `_cast` a ballot."""

    def enrol(self, ready: m.Ready) -> None:
        self._line.send(ready)
        self._obey(self._line.wait(lambda r: self._who in r.members, None, "a place"))

    def tries(self, count: int, prepare: Callable[[], W]) -> Iterator[W | None]:
        """One item for each try at a step, until the loop is closed.

        If others began a try that this worker missed, it gets a None, so that the user's code
        between steps runs equally often in all.
        """
        while True:
            self._await_turn(steps_remain=self.progress.step < count)
            work = []  # emptied by the yield: a try must not be kept alive from here
            if self._caught_up:
                if self.progress.step >= count or self.record.stop:
                    if self._close_loop(count):
                        return
                    continue
                try:
                    work.append(prepare())
                except Interrupted:
                    continue
            self.progress = replace(self.progress, yields=self.progress.yields + 1)
            yield work.pop() if work else None

    def adopt(self, overlap: bool = False) -> G:
        """Take up the present layout, if that is still to do. May raise `Interrupted`.

        Without `overlap` the transfer is complete on return, and the old copies are freed.
        """
        self._groups.check()
        if self._generation is None:
            self.is_leader = self.record.leader == self.worker
            self._generation = self._take_up()
        if self.active and self._moving and not overlap:
            self._needs_all()
            self.vote(_nothing)
        return self._generation

    def runs(self, generation: G) -> bool:
        return generation is self._generation

    def open_step(self, final: bool = False) -> None:
        self._needs_all()
        self._due = due_work(self.config, self.record, self.progress, final)
        self._snapshot = self._due.snapshot or self._snapshot
        self._save(self._due)

    def audit_next_vote(self) -> None:
        """In a call that hands the state out, unless it has not changed since the last audit."""
        changed = self.progress.audited_step != self.progress.step
        self._due = DueWork(audit=changed and self.config.audit.every > 0)

    def committed(self, result: m.StepResult) -> None:
        self._last_step = result
        step, cursor = result.step + 1, self.progress.cursor + result.samples
        self.progress = replace(self.progress, step=step, cursor=cursor)
        if self.worker in witnesses(self.record.layout):
            self._line.send(m.Committed(*self._who, result, self.progress.snapshot))

    def call(self, work: Callable[[G, OnPass], None], on_pass: OnPass | None = None) -> bool:
        """Repeat `work` through faults until its vote passes. False if this worker is parked."""
        passed = False

        def note(totals: m.Totals) -> None:
            nonlocal passed
            passed = True
            (on_pass or _nothing)(totals)

        while not passed:
            try:
                generation = self.adopt()
                if not self.active:
                    return False
                self._needs_all()
                work(generation, note)
            except Interrupted:
                if not self.active:
                    return False
                self.recover()
        return True

    def recover(self, at_boundary: bool = False) -> None:
        self._call_votes, left = None, self.record.generation
        report = m.Report(
            *self._who,
            generation=left,
            progress=self.progress,
            at_boundary=at_boundary,
            error=self._groups.error,
            last_step=self._last_step,
            snapshot=self._snapshot,
            unreadable=self._unreadable,
            evidence=self._evidence,
            alarm=self._alarm,
        )
        record = self._await_verdict(report)
        if self._who not in record.members:
            raise JobEnded  # evicted
        if self.active and record.progress.votes > self.progress.votes:
            self._pass(record.progress.totals)
        self._obey(record)

    def finish(self) -> NoReturn:
        """`train` has returned. Others may still need this worker's word on the last vote."""
        if self.record.generation >= 0:
            self._await_disk()
        self._line.send(m.Finished(*self._who, self.progress.votes, self._last_step))
        if self.record.generation < 0:
            self._line.wait(lambda _: False, None, "the end")
        while True:
            self._stand_by(at_boundary=False)

    def hear(self, record: m.Record) -> None:
        """Each new record, at once, in whichever thread listens."""
        if record.state == m.HALT:
            self._groups.halt(record.generation)
        self._check_company(record)
        number = None if record.proposal is None else record.proposal.number
        if number != self._proposal:
            self._proposal = number
            self._groups.drop_prepared(record.keep)
            if record.proposal is not None and self._who in record.proposal.members:
                self._prepare(record, functools.partial(self._prepared, record.proposal.number))

    def _prepared(self, proposal: int, sizes: dict[str, int]) -> None:
        if proposal == self._proposal:  # only the latest message is repeated to a new controller
            self._line.send(m.Prepared(*self._who, proposal, tuple(sizes.items())))

    def _cast(
        self, on_pass: OnPass, evidence: m.Evidence | None, tally: Callable[[bool], m.Totals]
    ) -> None:
        """`tally` is the collective. It is told whether this worker has heard of a pause."""
        self._on_pass, self._evidence = on_pass, evidence
        totals = tally(self._line.record.state == m.PAUSE)
        if totals.garbled or totals.skew:  # all get the same totals, so it passes nowhere
            self._alarm = True
            self._groups.fail("a vote found corruption")
        self._pass(totals)

    def _await_verdict(self, report: m.Report) -> m.Record:
        """A subclass first waits until nothing is in flight, and adds what the worker holds."""
        self._line.send(report)
        # A parked worker reports at once, but a pause comes only at the end of a step.
        recovery = self.config.recovery
        timeout_s = 2 * recovery.backstop_s + recovery.start_timeout_s if self.active else None
        return self._line.wait(self._is_later, timeout_s, "a verdict")

    def _await_turn(self, steps_remain: bool) -> None:
        """Between steps: return when this worker is in a generation that may run."""
        while True:
            if not self.active:
                self._stand_by(at_boundary=True)
            elif self._groups.halted or (steps_remain and self._pause_due):
                self.recover(at_boundary=steps_remain)
            else:
                return

    def _close_loop(self, count: int) -> bool:
        """Save, and meet once more. One try, as a restore may leave steps to take again."""
        passed: list[m.Totals] = []
        finished = self.progress.step >= count
        try:
            self.adopt()
            self.open_step(final=True)
            if self._due.checkpoint is not None:  # it is written once a vote has confirmed it
                self.vote(_nothing)
                self._needs_all()
            self._await_disk()
            self.vote(passed.append)
        except Interrupted:
            self.recover()
        if not (passed and self.active):
            return False
        if not finished:
            self.finish()  # preempted: the code after the loop is for a finished job
        self.is_leader = self.record.leader == self.worker
        return True

    @property
    def _moving(self) -> bool:
        """The generation has a transfer, which no vote has confirmed."""
        return bool(self.record.moves) and self.progress.votes == self.record.progress.votes

    @property
    def _caught_up(self) -> bool:
        return self.progress.yields >= self.record.progress.yields

    @property
    def _pause_due(self) -> bool:
        if self.record.regroup:
            return self._caught_up
        return self.progress.totals.pause and self.progress.votes > self.record.progress.votes

    def _needs_all(self) -> None:
        """From here to the next vote, it is a mistake for any worker to have left `train`."""
        self._call_votes = self.progress.votes
        self._check_company(self._line.record)

    def _stand_by(self, at_boundary: bool) -> None:
        if not self.active:
            with contextlib.suppress(Interrupted):
                self.adopt()
        if self._groups.error is None:
            self._line.wait(lambda r: r.state != m.RUN or self._is_later(r), None, "news")
        if self._is_later(self._line.record):
            raise JobEnded  # evicted
        self.recover(at_boundary)

    def _is_later(self, record: m.Record) -> bool:
        return record.generation > self.record.generation

    def _pass(self, totals: m.Totals) -> None:
        on_pass, self._on_pass, self._call_votes = self._on_pass, None, None
        if on_pass is None:
            raise InvariantError(f"vote {self.progress.votes} passed without worker {self.worker}")
        self._settle()
        progress = self._due.done(self.progress, totals)
        self.progress = replace(progress, votes=progress.votes + 1, totals=totals)
        self._due, self._evidence = DueWork(), None
        on_pass(totals)

    def _obey(self, record: m.Record) -> None:
        self._let_go(record)
        self._generation = self._on_pass = self._last_step = self._evidence = None
        self._due, self._alarm, self._unreadable = DueWork(), False, False
        if record.restore is not None:  # it may have failed its audit, unknown to a new controller
            self._snapshot = None
        yields = self.progress.yields if self.active else record.progress.yields
        self.record, self.progress = record, replace(record.progress, yields=yields)
        self.active = self.worker in record.layout.indices
        self._groups.begin(record.generation, record.keep)

    def _check_company(self, record: m.Record) -> None:
        votes = self._call_votes
        if votes is not None and record.final_votes is not None and votes >= record.final_votes:
            self._line.send(m.Failed(LEFT_ALONE, 2))


def _nothing(_: m.Totals) -> None:
    pass
