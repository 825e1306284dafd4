"""A worker that runs the real protocol in a greenlet. Its state is a step number and a holding."""

import contextlib
import functools
from dataclasses import dataclass, replace

from greenlet import GreenletExit, getcurrent, greenlet

from ntp.control.protocol import messages as m
from ntp.control.protocol.interfaces import Ballot
from ntp.control.protocol.member import Member
from ntp.errors import Interrupted, JobEnded
from ntp.layout import ranges
from ntp.layout.units import PARTS, REPLICATED, Holding, without


class BugError(Exception):
    pass


@dataclass(frozen=True)
class State:
    step: int = 0  # updates applied
    flipped: int = 0  # what sets this copy apart from the others
    tainted: bool = False  # an update used gradients from a flipped copy


class Meeting:
    """A collective. When all have entered, each gets the result in its own time, unless halted."""

    def __init__(self, world, members, combine):
        self.world, self.members, self.combine, self.entered = world, members, combine, {}
        self.finished = self.abandoned = False

    def enter(self, process, value):
        self.entered[process] = value
        self.try_to_finish()

    def try_to_finish(self):
        if self.finished or len(self.entered) < len(self.members):
            return
        first = next(iter(self.entered)).host
        if not all(self.world.connected(first, process.host) for process in self.entered):
            return
        self.finished, result = True, self.combine(self.entered)

        def deliver(process):
            # What passes through a process that has died or given up may never come.
            broken = self.abandoned or not all(peer.alive for peer in self.entered)
            if process.meeting is self and not (broken and process.unlucky()):
                process.result = [result]
                process.resume()

        for process in self.entered:
            self.world.after(self.world.delay(), lambda process=process: deliver(process))


class Client:
    def __init__(self, process):
        self._process, self.record = process, m.Record()
        self.send = process.sender.outbox.send

    def wait(self, wanted, timeout_s, what):
        self._process.point()
        self._process.block(lambda: wanted(self.record), what)
        return self.record


class Groups:
    def __init__(self):
        self.generation, self._halted, self.error = -1, -2, None
        self.prepared = set()  # groups, by name

    @property
    def halted(self):
        return self._halted >= self.generation

    def check(self):
        if self.halted:
            raise Interrupted

    def fail(self, reason):
        self.error = self.error if self.halted else reason
        self.halt(self.generation)
        raise Interrupted

    def halt(self, generation):
        self._halted = max(self._halted, generation)

    def begin(self, generation, keep):
        self.generation, self.error = generation, None

    def drop_prepared(self, keep):
        self.prepared &= set(keep)


class Worker:
    """A process, and the `State` that its `Member` acts on."""

    def __init__(self, world, host, who, sender):
        self.world, self.host, self.who, self.sender = world, host, who, sender
        self.worker, self.client, self.groups = who[0], Client(self), Groups()
        self.member = Member(world.config, who, self.client, self.groups)
        self.alive, self.frozen, self.unkillable, self.stuck = True, False, False, False
        self.state, self.held = State(), world.geometry.built_by(self.worker)
        self.meeting = self.result = self.waiting_for = self._arriving = self._staged = None
        self.buggy = self.left_loop = self._in_users_code = False
        self.place = None  # in the user's code
        self._moves, self._writes, self._planned, self._unreadable = 0, 0, None, False
        self._written_at = 0.0
        self._greenlet = greenlet(self._main)
        world.invariants.processes.append(self)
        sender.outbox.follow(world.record.term)
        world.after(0, self.notice)

    record = property(lambda self: self.member.record)
    progress = property(lambda self: self.member.progress)
    active = property(lambda self: self.member.active)

    # The user's script.

    def _main(self):
        world, member = self.world, self.member
        try:
            self.client.send(m.Started(*self.who, 0))
            self._sleep(world.random.random())
            member.enrol(self, self._ready())
            overlap = world.config.reshard.mode == "overlapped"
            for generation in member.tries(world.shape.count, lambda: member.adopt(overlap)):
                index = self.progress.step
                committed = generation is not None and self._step()
                self._users_code(world.delay())
                if world.calls == "always" or (world.calls == "committed" and committed):
                    self._call(("call", self.progress.yields))
                if world.breaks and committed and index + 1 == world.steps:
                    break
            self.left_loop = True
            self._take_final_weights()
            if self.active and self.progress.step < world.steps:
                raise BugError("lost the last steps")
            member.finish()
        except BugError as error:
            with contextlib.suppress(JobEnded):
                member.fail(m.Failed(str(error)))
                self.block(lambda: False, None)
            self.die()
        except JobEnded:
            self.die()

    def _ready(self):
        world = self.world
        first = world.config.snapshot_every > 0 and world.record.generation < 0
        if first:
            world.buffers[self.worker][m.AS_BUILT.slot] = (
                m.AS_BUILT,
                (self.held.weights, self.state),
            )
        return m.Ready(*self.who, world.shape, host=self.host.first, snapshot=first)

    def _take_final_weights(self):
        """As `Job.full_state_dict` does, and then the script writes them."""
        while self._call("final"):
            holder = self._holder
            if self.member.await_delivery(holder):
                if holder == self.who and self.progress.step == self.world.steps:
                    self.point()
                    self.world.invariants.delivered(self)
                return
            self.world.seen["another leader got the weights"] += 1

    def _step(self):
        """As `Step._end` does."""
        member, index = self.member, self.progress.step
        try:
            self.place = "step", self.progress.yields
            member.open_step()
            self._users_code(0.3 + self.world.delay())
            totals = member.vote(self.prepare(member.due, self.progress))
        except Interrupted:
            totals = member.await_verdict()
            self.world.seen["a roll forward"] += totals is not None
        if totals is not None:
            self.point()
            self.world.invariants.updating(self, index)
            self.state = replace(self.state, step=index + 1, tainted=bool(totals.loss))
            degrees, generation = self.record.layout.degrees, self.record.generation
            member.committed(m.StepResult(index, 0, generation, degrees, 0, 0, 0, 6, 0, 0, 0))
        member.follow_verdict()
        self.place = None
        return totals is not None

    def _call(self, place):
        def work(generation):
            self.place = place
            self._holder = self.record.leader, dict(self.record.members)[self.record.leader]
            if place == "final":
                self.member.audit_next_vote()
            return self.prepare(self.member.due, self.progress)

        return self.member.call(work)

    # What the protocol leaves to a worker.

    def take_up(self, record):
        world = self.world
        if self.active and record.restore is not None:
            self._restore(record.restore)
        movers = {worker for move in record.moves for worker in (move.source, move.target)}
        if self.worker in movers:
            self._arriving = self._meet("transfer", movers, (self.state, self.held), self._ship)
            world.seen["a parked worker handed over"] += not self.active
        return record.generation

    def build_ahead(self, record, on_done):
        """One group of all, which takes a while, and now and then for ever."""
        proposal, world = record.proposal, self.world
        name = f"proposal {proposal.number}"
        world.proposed[name] = proposal.members
        self.groups.prepared.add(name)

        def built():
            if self.alive and not self.frozen:
                on_done({name: len(proposal.members)})

        if world.random.random() < 0.99:
            world.after(world.delay(), built)

    def _ship(self, record, entered):
        offers = {process.worker: offer for process, offer in entered.items()}
        for move in record.moves:
            for part in move.parts:
                has = offers[move.source][1][part][move.space]
                assert not ranges.subtract(move.units, has), move
        return offers

    def _fill(self):
        offers, self._arriving = self._arriving, None
        moves = [move for move in self.record.moves if move.target == self.worker]
        states = [offers[move.source][0] for move in moves]
        if self.held.weights[REPLICATED] or not states:
            states.append(self.state)
        self.state = self.world.invariants.merged(states)
        for move in moves:
            nothing = self.world.geometry.nothing
            arrived = tuple(move.units * (space == move.space) for space in range(len(nothing)))
            self.held |= Holding(*(arrived if part in move.parts else nothing for part in PARTS))

    def _restore(self, archive):
        self.point()
        world, found = self.world, self.world.parts[archive].values()
        if archive.kind == m.SNAPSHOT:
            near = (w for w, p in world.workers.items() if world.connected(self.host, p.host))
            buffers = (world.buffers[worker].get(archive.slot) for worker in near)
            found = [buffer[1] for buffer in buffers if buffer and buffer[0] == archive]
        lacking = self._holding.weights
        for share, _ in found:
            lacking = without(lacking, share)
        if any(lacking):
            self._unreadable = True
            self.groups.fail("it is not whole")
        self.state, self.held = world.invariants.merged([s for _, s in found]), self._holding
        world.seen[f"a restore from a {archive.kind}"] += 1

    def drop_generation(self, successor):
        for name in successor.keep:
            members = self.world.proposed[name]
            assert set(members) <= set(successor.members), "a group was kept without a member"
            assert self.who not in members or name in self.groups.prepared, "it has no such group"
            self.world.seen["a prepared group was used"] += 1
        self._arriving = self._staged = self._planned = None
        self._unreadable = False
        self.place = None if successor.saves_only else self.place
        if (share := dict(successor.resets).get(self.worker)) is not None:
            self.held = Holding.of(share)

    def fill_report(self, report):
        self.place = self.place if self.member.stepping else None
        self.point()
        return replace(report, held=self.held, unreadable=self._unreadable)

    def save(self, due):
        self._planned = due
        if self._arriving is None:
            self._copy()

    def _copy(self):
        due, self._planned = self._planned, None
        if due and due.snapshot:
            buffers = self.world.buffers[self.worker]
            buffers[due.snapshot.slot] = None
            self.point()
            buffers[due.snapshot.slot] = due.snapshot, (self._holding.optimizer, self.state)
        if due and due.checkpoint:
            self._staged = due.checkpoint, (self._holding.optimizer, self.state)

    def settle(self, ballot, totals):
        self.held, staged, self._staged = self._holding, self._staged, None
        writers = len(self.record.layout.workers)

        def write():
            if self.frozen:
                self.world.after(1, write)
            elif self.alive:
                self.world.parts[staged[0]][self.worker] = staged[1]
                self.client.send(m.Saved(*self.who, staged[0], writers))
                self._writes -= 1
                self.resume()

        if staged:
            self._writes += 1
            # A worker has one thread that writes, so its parts are done in order.
            self._written_at = max(self._written_at, self.world.now + self.world.delay())
            self.world.at(self._written_at, write)

    def await_disk(self):
        self.block(lambda: not self._writes, None)

    def prepare(self, due, progress):
        self.point()
        self.groups.check()
        if self._arriving is not None:
            self._fill()
            self._copy()
        return Ballot(m.Totals(), m.Evidence((("0/0", self.state.flipped),)) if due.audit else None)

    def tally(self, ballot, pause):
        audit, name = ballot.evidence is not None, ("vote", self.progress.votes)
        voter = Voter(self.progress, self.place, self.state, self.held, pause, audit)
        totals = self._meet(name, self.record.layout.workers, voter, self._count)
        self.place = self.place if self.member.stepping else None
        return totals

    def _count(self, record, entered):
        ballots = list(entered.values())
        self.world.invariants.voted(record, entered)
        skew = ballots[0].audit and len({ballot.state.flipped for ballot in ballots}) > 1
        taint = any(ballot.state.flipped or ballot.state.tainted for ballot in ballots)
        return m.Totals(loss=taint, pause=any(ballot.pause for ballot in ballots), skew=int(skew))

    @property
    def _holding(self):
        return self.record.layout.holding(self.world.geometry, self.worker)

    # Its process.

    def _meet(self, name, members, value, combine):
        self.groups.check()
        key = self.record.generation, name
        combine = functools.partial(combine, self.record)
        meeting = self.world.meetings.setdefault(key, Meeting(self.world, members, combine))
        self.meeting, self.result = meeting, None
        meeting.enter(self, value)
        self.point()
        self.block(lambda: self.result or self.groups.halted, "a group")
        self.meeting = None
        if not self.result:
            meeting.abandoned = True
            raise Interrupted
        self.point()
        return self.result[0]

    def unlucky(self):
        """Like gloo, a dead peer's neighbours get an error, and the rest wait."""
        draw = self.world.random.random()
        if draw < 0.2 and not self.groups.halted:
            self.groups.error = "a collective failed"
            self.groups.halt(self.groups.generation)
            self.resume()
        return draw < 0.6

    def point(self):
        """A fault may be waiting for this moment."""
        self._moves += 1
        if doom := self.world.doom.get(self.worker):
            doom[0] -= 1
            if doom[0] < 0:
                del self.world.doom[self.worker]
                doom[1](self)
        while self.frozen or self.stuck or not self.alive:
            self._greenlet.parent.switch()
        if self.buggy and self._in_users_code:
            self.buggy = False
            raise BugError("a bug")

    def block(self, over, what):
        self.waiting_for = what
        while not over():
            self._greenlet.parent.switch()
        self.waiting_for, self._moves = None, self._moves + 1

    def _sleep(self, seconds):
        until = self.world.now + seconds
        self.world.at(until, self.resume)
        self.block(lambda: self.world.now >= until, None)

    def _users_code(self, seconds):
        self._sleep(seconds)
        self._in_users_code = True
        try:
            self.point()
        finally:
            self._in_users_code = False

    def resume(self):
        if self.alive and not (self.frozen or self.stuck):
            self._greenlet.switch()

    def notice(self):
        record = self.world.record
        if self.alive and not self.frozen and record.exit_code is None:
            self.sender.outbox.follow(record.term)
            if self.who in record.evicted:
                return self.die()
            self.member.hear(record)
            self.client.record = record
            self.resume()

    def beat(self):
        dropped = self.world.random.random() < 0.02
        if self.alive and not (self.frozen or dropped):
            steady = self.place is not None and self.progress.step > self.record.progress.step
            waiting_for = None if self.stuck else self.waiting_for
            self.client.send(m.Beat(*self.who, self._moves, waiting_for, steady))

    def die(self):
        if self.alive:
            self.alive = self.sender.alive = False
            self.host.died(self)

    def freeze(self, seconds):
        """It runs on when it wakes, before it hears any news."""

        def wake():
            self.frozen = self.unkillable = False
            self.world.seen["an evicted worker woke"] += self.who in self.world.record.evicted
            self.resume()
            self.world.after(self.world.delay(), self.notice)

        if self.alive and not self.frozen:
            self.frozen = self.unkillable = True
            self.world.after(seconds, wake)

    def hang(self):
        self.stuck = self.stuck or self.record.generation >= 0

    def flip(self):
        if self.alive and self.active:
            self.state = replace(self.state, flipped=self.world.invariants.flipped())

    def close(self):
        assert getcurrent() is not self._greenlet
        if self._greenlet:
            self._greenlet.throw(GreenletExit)


@dataclass(frozen=True)
class Voter:
    progress: m.Progress
    place: object
    state: State
    held: Holding
    pause: bool
    audit: bool
