"""A worker's side of the commit protocol, apart from its tensors, sockets and threads.

Every call that all workers make ends in the same way, which `Step._end` shows for a step:

    try:
        totals = member.vote(ballot)
    except Interrupted:
        totals = member.await_verdict()    # None, unless the vote passed in another worker
    if totals is not None:
        ...                                # only now may state change, and with no peer
    member.follow_verdict()

- A halted worker reports what it finished and what it holds, and then obeys only the verdict.
- The new layout is taken up later, by `adopt`, at the start of the next such call.
- A proposal's groups are built beside all that, and used only if the next record says to keep them.
- A record that only saves is obeyed wherever it is met, and that call never returns.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Generic, NoReturn, TypeVar

from ntp.config.settings import Config
from ntp.control.protocol import messages as m
from ntp.control.protocol.abandoned import AbandonedCalls
from ntp.control.protocol.commits import witnesses
from ntp.control.protocol.due_work import DueWork, due_work
from ntp.control.protocol.interfaces import Ballot, Client, G, Groups, State
from ntp.errors import RAISED, DataEnded, Interrupted, InvariantError, JobEnded

W = TypeVar("W")
LEFT_ALONE = (
    "Some workers wait for others that have returned from train. Every worker must take all the "
    "steps, and call job.full_state_dict and job.evaluate whenever one does: not under "
    "`if job.is_leader`."
)


class Member(Generic[G]):
    """One worker's place in the job: the record that it obeys, and how far it has come."""

    def __init__(
        self, config: Config, who: tuple[int, int], client: Client, groups: Groups
    ) -> None:
        self.worker = who[0]
        self.record = m.Record()  # the one obeyed; the client may have a later one
        self.progress = m.Progress()
        self.due = DueWork()  # the saves and the audit that are due at the next vote
        self.active = False  # it has a seat in the layout
        self.stepping = False  # inside a step, until that commits or is given up
        self.is_leader = who == (0, 0)
        self._config, self._who, self._client, self._groups = config, who, client, groups
        self._generation: G | None = None
        self._ballot: Ballot | None = None  # of a vote that it entered, and that has not passed
        self._next_record: m.Record | None = None  # heard, and not yet followed
        self._call_votes: int | None = None  # the count when the present call began
        self._snapshot: m.Archive | None = None  # the latest begun
        self._last_step: m.StepResult | None = None
        self._loading = False  # the next try's batches
        self._found_corruption = False
        self._changing = False  # its state may be half way between two that are sound
        self._final_weights_vote: int | None = None  # the vote at which it got the final weights
        self._proposal: int | None = None  # the number of the latest proposal
        self._abandoned = AbandonedCalls()

    def enrol(self, state: State[G], ready: m.Ready) -> None:
        self._state = state
        self._client.send(ready)
        self._enter_generation(self._client.wait(lambda r: self._who in r.members, None, "a place"))

    def tries(
        self,
        count: int,
        load: Callable[[], W],
        closing: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> Iterator[W | None]:
        """What `load` returns, for each try at a step. The loop's end runs inside `closing`.

        If others began a try that this worker missed, it gets a None, so that the user's code
        between steps runs equally often in all.
        """
        while True:
            self.check_caught()
            self._await_turn(steps_remain=not self.progress.is_over(count))
            work = []  # emptied by the yield: a try must not be kept alive from here
            if self._caught_up:
                if self.progress.is_over(count) or self.record.stop:
                    with closing():
                        if self._end_loop(count):
                            return
                    continue
                try:
                    self._loading = True
                    self._fail_if_peer_returned(self._client.record)
                    work.append(load())
                except Interrupted:
                    continue
                except DataEnded:  # all find that at the same load, or hear it in a verdict
                    self.progress = replace(self.progress, data_end=self.progress.cursor)
                    continue
                finally:
                    self._loading = False
            self.progress = replace(self.progress, yields=self.progress.yields + 1)
            yield work.pop() if work else None

    def adopt(self, overlap: bool = False) -> G:
        """Take up the present layout, if that is still to do. May raise `Interrupted`.

        Without `overlap` the transfer is complete on return, and the old copies are freed.
        """
        self._groups.check()
        if self._generation is None:
            self.note_leader()
            self._changing = True
            self._generation, self._changing = self._state.take_up(self.record), False
        if self.active and self.record.is_moving(self.progress) and not overlap:
            self._begin_joint_call()
            self.vote(self._plain_ballot())
        return self._generation

    def is_current(self, generation: object) -> bool:
        return generation is self._generation

    def note_leader(self) -> None:
        self.is_leader = self.active and self.record.leader == self.worker

    def open_step(self) -> None:
        self.stepping = True
        self._begin_due_work(final=False)

    def audit_next_vote(self) -> None:
        """Have the next vote audit the state, unless that is unchanged since the last audit."""
        changed = self.progress.audited_step != self.progress.step
        self.due = DueWork(audit=changed and self._config.audit.every > 0)

    def vote(self, ballot: Ballot) -> m.Totals:
        """Returns once the vote has passed. Raises `Interrupted` if only a verdict can tell."""
        self._ballot, self._changing = ballot, ballot.is_step
        pause = self._client.record.state == m.PAUSE
        totals = self._state.tally(self._abandoned.marked(ballot), pause)
        if totals.corrupt:  # all get the same totals, so it passes nowhere
            self._found_corruption = True
            self._groups.fail("a vote found corruption")
        self._abandoned.check(totals, len(self.record.layout.seats))
        return self._pass(totals)

    def await_verdict(self, at_boundary: bool = False) -> m.Totals | None:
        """Report, and wait for the next record. Returns the totals of a vote to roll forward."""
        self._call_votes = None
        report = m.Report(
            *self._who,
            generation=self.record.generation,
            progress=self.progress,
            at_boundary=at_boundary,
            error=self._groups.error,
            last_step=self._last_step,
            snapshot=self._snapshot,
            evidence=None if self._ballot is None else self._ballot.evidence,
            alarm=self._found_corruption,
        )
        self._client.send(self._state.fill_report(report))
        # A parked worker reports at once, but a pause comes only at the end of a step.
        recovery = self._config.recovery
        timeout_s = 2 * recovery.backstop_s + recovery.start_timeout_s if self.active else None
        record = self._next_record = self._client.wait(self._is_later, timeout_s, "a verdict")
        if self._who not in record.members:
            raise JobEnded  # evicted
        passed = self.active and record.progress.votes > self.progress.votes
        return self._pass(record.progress.totals) if passed else None

    def committed(self, result: m.StepResult) -> None:
        """Count the step, now that its update is done."""
        self._last_step, self.stepping, self._changing = result, False, False
        step, cursor = result.step + 1, self.progress.cursor + result.samples
        self.progress = replace(self.progress, step=step, cursor=cursor)
        if self.worker in witnesses(self.record.layout):
            self._client.send(m.Committed(*self._who, result, self.progress.snapshot))

    def follow_verdict(self) -> None:
        """Leave this generation for the verdict's, if there has been one."""
        if self._next_record is not None:
            self._enter_generation(self._next_record)

    def call(self, work: Callable[[G], Ballot], overlaps: bool = False) -> m.Totals | None:
        """Repeat `work`, which changes no state, until its vote passes. None if parked.

        If it `overlaps` messages with the script's code, an exception ends the job even if caught.
        """
        self.check_caught()
        self._deliver(returned=False)
        while True:
            adopted = False
            try:
                generation, adopted = self.adopt(), True
                if not self.active:
                    return None
                self._begin_joint_call()
                return self.vote(work(generation))
            except Interrupted:
                if not self.active:
                    return None
                if (totals := self._recover()) is not None and adopted:
                    return totals
            except Exception as error:
                self._call_votes = None
                self._abandoned.add(error, fatal=overlaps)
                raise

    def check_caught(self) -> None:
        """Wherever the script comes back to ntp, perhaps having caught what `call` raised."""
        if warning := self._abandoned.go_on():
            self._client.send(m.Remark(warning, once=True))

    def await_delivery(self, holder: tuple[int, int]) -> bool:
        """After a call that gave `holder` the final weights. False if it is lost with them."""
        votes = self.progress.votes
        if holder == self._who:
            self._final_weights_vote = votes
            return True
        while self.active and self._client.record.delivered < votes:
            if holder not in self.record.members:
                return False
            self._await_news(lambda record: record.delivered >= votes)
            if self._client.record.delivered < votes:
                self._recover()
        return True

    def fail(self, failure: m.Failed) -> None:
        """`train` has raised. Returns only if this worker can be of no help in saving."""
        saves = self.record.generation >= 0 and not self.record.saves_only
        self._client.send(replace(failure, saves=saves, step=self.progress.step))
        if saves and self._changing:
            self._client.send(m.Lost(*self._who, RAISED))
        elif saves:
            self._call_votes = None
            self._client.wait(lambda r: r.state == m.HALT or self._is_later(r), None, "a halt")
            while True:
                self._stand_by(at_boundary=False)

    def finish(self, altered: bool = False) -> NoReturn:
        """`train` has returned. Others may still need its report of the last vote."""
        self.check_caught()
        if self._abandoned.count:  # others may not have come to that call yet
            self.call(lambda _: self._plain_ballot())
        self._deliver(returned=True)
        if self.record.generation >= 0:
            self._state.await_disk()
        progress = self.progress
        finished = m.Finished(*self._who, progress.votes, self._last_step, progress.step, altered)
        over = progress.cursor == progress.data_end
        self._client.send(replace(finished, yields=progress.yields, over=over))
        if self.record.generation < 0:
            self._client.wait(lambda _: False, None, "the end")
        while True:
            self._stand_by(at_boundary=False)

    def hear(self, record: m.Record) -> None:
        """Each new record, at once, in whichever thread listens."""
        if record.state == m.HALT:
            self._groups.halt(record.generation)
        self._fail_if_peer_returned(record)
        number = None if record.proposal is None else record.proposal.number
        if number != self._proposal:
            self._proposal = number
            self._groups.drop_prepared(record.keep)
            if record.proposal is not None and self._who in record.proposal.members:
                on_done = functools.partial(self._prepared, record.proposal.number)
                self._state.build_ahead(record, on_done)

    def _prepared(self, proposal: int, sizes: dict[str, int]) -> None:
        if proposal == self._proposal:  # only the latest message is repeated to a new controller
            self._client.send(m.GroupsBuilt(*self._who, proposal, tuple(sizes.items())))

    def _await_turn(self, steps_remain: bool) -> None:
        """Between steps: return when this worker is in a generation that may run."""
        while True:
            if not self.active:
                self._stand_by(at_boundary=True)
            elif self._groups.halted or (steps_remain and self._pause_due):
                self._recover(at_boundary=steps_remain)
            else:
                return

    def _stand_by(self, at_boundary: bool) -> None:
        """With no work in this generation: hand over any units, and wait for its end."""
        if not self.active:
            with contextlib.suppress(Interrupted):
                self.adopt()
        self._await_news()
        self._recover(at_boundary)

    def _await_news(self, also: Callable[[m.Record], bool] = lambda _: False) -> None:
        if self._groups.error is None:
            self._client.wait(
                lambda r: r.state != m.RUN or self._is_later(r) or also(r), None, "news"
            )
        if self._is_later(self._client.record):
            raise JobEnded  # evicted

    def _deliver(self, returned: bool) -> None:
        if self._final_weights_vote is not None:
            self._client.send(m.Delivered(*self._who, self._final_weights_vote, returned))

    def _save_and_exit(self) -> NoReturn:
        """Save. The controller ends the job when the checkpoint is sealed, or has failed."""
        with contextlib.suppress(Interrupted):
            if self.active:
                self.adopt()
                self._begin_due_work(final=True)
                self.vote(self._plain_ballot())
        while True:
            self._stand_by(at_boundary=False)

    def _end_loop(self, count: int) -> bool:
        """Save, and vote once more. False if interrupted, since a restore may have undone steps."""
        finished, in_last_vote = self.progress.is_over(count), False
        try:
            self.adopt()
            self._begin_due_work(final=True)
            if self.due.checkpoint is not None:  # it is written once a vote has confirmed it
                self.vote(self._plain_ballot())
                self._begin_joint_call()
            self._state.await_disk()
            in_last_vote = True
            self.vote(self._plain_ballot())
        except Interrupted:
            if self._recover() is None or not (in_last_vote and self.active):
                return False
        if not finished:
            self.finish()  # preempted: the code after the loop is for a finished job
        self.note_leader()
        return True

    def _recover(self, at_boundary: bool = False) -> m.Totals | None:
        """Outside a step, where a vote that passed leaves nothing to apply."""
        totals = self.await_verdict(at_boundary)
        self.follow_verdict()
        return totals

    def _begin_due_work(self, final: bool) -> None:
        self._begin_joint_call()
        self.due = due_work(self._config, self.record, self.progress, final)
        self._snapshot = self.due.snapshot or self._snapshot
        self._state.save(self.due)

    def _plain_ballot(self) -> Ballot:
        return self._state.prepare(self.due, self.progress)

    def _pass(self, totals: m.Totals) -> m.Totals:
        ballot, self._ballot, self._call_votes = self._ballot, None, None
        if ballot is None:
            raise InvariantError(f"vote {self.progress.votes} passed without worker {self.worker}")
        self._state.settle(ballot, totals)
        self._abandoned.reset()
        progress, self.due = self.due.done(self.progress, totals), DueWork()
        self.progress = replace(progress, votes=progress.votes + 1, totals=totals)
        return totals

    def _enter_generation(self, record: m.Record) -> None:
        self._state.drop_generation(record)
        self._abandoned.reset()
        self._generation = self._ballot = self._next_record = self._last_step = None
        self.due = DueWork()
        self._found_corruption = self.stepping = self._changing = False
        restore_is_next = not record.layout.groups and self.worker in dict(record.resets)
        if record.restore is not None or restore_is_next:
            self._snapshot = None  # it may have failed its audit, unknown to a new controller
        yields = self.progress.yields if self.active else record.progress.yields
        self.record, self.progress = record, replace(record.progress, yields=yields)
        self.active = self.worker in record.layout.seats
        self._groups.begin(record.generation, record.keep)
        if record.saves_only:
            self._save_and_exit()

    def _begin_joint_call(self) -> None:
        """From here to the next vote, it is a mistake for any worker to have left `train`."""
        self._call_votes = self.progress.votes
        self._fail_if_peer_returned(self._client.record)

    def _fail_if_peer_returned(self, record: m.Record) -> None:
        votes, progress = self._call_votes, self.progress
        if (
            self._loading and progress.yields >= record.notes.final_yields
        ):  # a try that it never got
            votes = progress.votes
        if votes is not None and record.final_votes is not None and votes >= record.final_votes:
            self._client.send(m.Failed(LEFT_ALONE, 2, saves=True, step=progress.step))

    def _is_later(self, record: m.Record) -> bool:
        return record.generation > self.record.generation

    @property
    def _caught_up(self) -> bool:
        return self.progress.yields >= self.record.progress.yields

    @property
    def _pause_due(self) -> bool:
        if self.record.regroup:
            return self._caught_up
        return self.progress.totals.pause and self.progress.votes > self.record.progress.votes
