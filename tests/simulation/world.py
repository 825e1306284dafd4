"""A seeded cluster: time, a store, hosts with their agents and supervisors, and faults.

The controller, the outbox and the workers' protocol are the real ones. Messages are late, and from
different senders out of order. Heartbeats are dropped, a dying process loses what it had in flight,
and a dying controller what it had not yet read or done.
"""

import heapq
import itertools
import random
from collections import Counter, defaultdict, deque
from dataclasses import replace

from ntp.config.settings import Config
from ntp.control.controller.controller import Controller
from ntp.control.controller.log_events import History, next_to_log
from ntp.control.protocol import messages as m
from ntp.control.protocol.actions import Log, Publish, Seal
from ntp.control.protocol.outbox import Outbox, outlives_sender
from ntp.layout.grid import Grid
from ntp.layout.units import Geometry, Space
from tests.simulation.invariants import Invariants
from tests.simulation.worker import Worker

FAULTS = ("kill", "freeze", "hang", "flip", "drain", "controller", "stall", "host", "partition")
SHAPES = (1, 2), (1, 3), (2, 1), (2, 2), (2, 3), (3, 2)  # replicas and degree
CALM_BY_S, END_BY_S = 60, 1500


def spaces(stages, tied):
    found = [Space("replicated", 1, 1)]
    for stage in range(stages):
        found.append(Space("heads", 6, 100, stages=(stage,)))
        found.append(Space("kv heads", 2, 10, follows=len(found) - 1, stages=(stage,)))
        found += [Space("norms", 1, 1, stages=(stage,), replicated=True)] * (stages > 1)
    return (*found, *[Space("rows", 5, 50, stages=tuple(sorted({0, stages - 1})))] * tied)


class Sender:
    """One connection to the store: in order, and late."""

    def __init__(self, world):
        self.world, self.alive, self._last, self._reset = world, True, 0.0, False
        self.outbox = Outbox(self._push)

    def _push(self, term, message):
        def arrive():
            self._reset = self._reset or (not self.alive and self.world.random.random() < 0.5)
            if not self._reset:
                self.world.inboxes[term].append(message)
                self.world.wake(term)

        self._last = max(self._last, self.world.now + self.world.delay())
        self.world.at(self._last, arrive)


class Driver:
    def __init__(self, world, host, record):
        self.world, self.host, self.term = world, host, record.term
        self.alive, self.stalled, self.fatal_in = True, False, None
        history = History(next_to_log(world.log, record.generation))
        self.controller = Controller(world.config, world.now, world.checkpoints, record, history)
        self.todo, self.lost_s = deque(), 0.0
        left = world.inboxes.pop(self.term - 1, ())
        kept = [x for x in left if outlives_sender(x)]
        world.inboxes[self.term].extendleft(reversed(kept))

    def work(self):
        world, inbox = self.world, self.world.inboxes[self.term]
        while self.alive and not self.stalled and (self.todo or inbox):
            if not self.todo:
                self.todo += self.controller.handle(inbox.popleft(), world.now - self.lost_s)
            elif self.fatal_in is not None and (fate := self.fatal_in()):
                self.fatal_in = None
                fate()
            else:
                self._perform(self.todo.popleft())

    def _perform(self, action):
        world = self.world
        deposed = world.record.term != self.term
        if isinstance(action, Publish | Seal) and deposed and world.fenced:
            world.seen["a deposed controller woke"] += 1
            self.alive = False
        elif isinstance(action, Publish):
            world.publish(action.record)
        elif isinstance(action, Log) and not deposed:  # its file has been replaced
            world.log.append({"event": action.event, **action.fields})
            world.invariants.logged(action.event, action.fields)
        elif isinstance(action, Seal):
            world.invariants.sealed(action.archive)
            world.after(world.delay(), lambda: self._seal(action.archive))

    def _seal(self, archive):
        if self.alive:
            self.world.checkpoints.append(archive)
            self.world.inboxes[self.world.record.term].append(m.Sealed(archive))
            self.world.wake(self.world.record.term)


class Host:
    def __init__(self, world, first, count):
        self.world, self.first, self.workers = world, first, range(first, first + count)
        self.launch()

    def launch(self):
        self.up, self.sender, self.link_check = True, Sender(self.world), 0
        self.sender.outbox.follow(self.world.record.term)
        for worker in self.workers:
            self.world.buffers[worker] = {}
            self.start(worker)

    def start(self, worker):
        life = self.world.lives[worker]
        self.world.lives[worker] += 1
        self.world.workers[worker] = Worker(self.world, self, (worker, life), Sender(self.world))

    def died(self, process):
        world, sender = self.world, self.sender

        def tell(message, then=None):
            if sender.alive:
                sender.outbox.send(message)
                if then:
                    then()

        def probe():
            restart = world.random.choice([0, 1, 8])
            tell(m.Probed(*process.who, True), lambda: world.after(restart, start))

        def start():
            if sender.alive:
                self.start(process.worker)

        world.after(world.delay(), lambda: tell(m.Lost(*process.who, "killed"), probe))

    def lose(self):
        world = self.world
        self.up = self.sender.alive = False
        for worker in self.workers:
            world.workers[worker].die()
            world.buffers[worker] = {}
        if world.driver.host is self:
            world.driver.alive = False
        world.after(world.random.choice([1, 6, 15]), self.launch)

    def beat(self):
        world, record = self.world, self.world.record
        self.sender.outbox.follow(record.term)
        missed = tuple(h.first for h in world.hosts if not world.connected(self, h))
        self.sender.outbox.send(
            m.HostBeat(self.first, len(self.workers), record.link_check, missed)
        )
        for process in map(world.workers.__getitem__, self.workers):
            process.beat()
            if process.who in record.evicted and not process.unkillable:
                process.die()


class World:
    def __init__(self, seed, fenced=True, few_copies=False):
        self.random = rng = random.Random(seed)
        self.fenced = fenced
        self.config = config = Config()
        layout, recovery = config.layout, config.recovery
        layout.replicas, layout.tp = rng.choice(SHAPES)
        staging = random.Random(f"stages {seed}")
        layout.stages = staging.choice([1, 1, 1, 2, 2, 3] if layout.workers < 6 else [1, 1, 1, 2])
        if layout.stages > 1:
            layout.replicas += layout.replicas * layout.tp < 4 and staging.random() < 0.6  # to pack
            layout.min_tp = staging.choice([None, None, layout.tp])
        dealing = random.Random(f"copies {seed}")
        if few_copies:  # of the optimizer state
            layout.replicas = dealing.choice([3, 4] if layout.stages * layout.tp < 4 else [3])
            layout.state_copies = dealing.choice([1, 2, 2, 2])
        layout.spares = rng.choice([0, 0, 1, 2])
        config.reshard.mode = rng.choice(["overlapped", "overlapped", "blocking"])
        config.snapshot.every = rng.choice([None, 0, 1, 3])
        config.checkpoint.every, config.checkpoint.keep = rng.choice([2, 4]), 100
        config.audit.every = rng.choice([1, 3])
        recovery.hang_timeout_s, recovery.host_timeout_s, recovery.slow_timeout_s = 8, 5, 12
        recovery.max_attempts, recovery.start_timeout_s, recovery.probe_timeout_s = 99, 200, 10
        self.steps, self.calls = rng.randint(3, 9), rng.choice(["never", "committed", "always"])
        self.breaks = rng.random() < 0.2  # after `steps`, out of a longer loop
        config.preemption.grace_s = 30
        model = spaces(layout.stages, tied=layout.stages > 1 and staging.random() < 0.5)
        self.geometry = Geometry(model, Grid(layout.replicas, layout.tp, layout.stages))
        self.shape = m.JobShape(model, 100, self.steps + self.breaks, 6)

        self.now, self._events, self._order = 0.0, [], itertools.count()
        self.record, self.inboxes = m.Record(), defaultdict(deque)
        self.log = []
        self.seen = Counter()  # what this run reached
        self.invariants = Invariants(self)
        self.workers, self.lives, self.buffers = {}, Counter(), {}
        self.meetings, self.parts, self.checkpoints = {}, defaultdict(dict), []
        self.proposed = {}  # the members of each group that was prepared
        self.cut, self.doom = None, {}
        self._lease_at = 0.0
        size = rng.choice([layout.workers, layout.tp, 2])
        firsts = range(0, layout.workers, size)
        self.hosts = [Host(self, first, min(size, layout.workers - first)) for first in firsts]
        self.driver = Driver(self, self.hosts[0], self.record)
        self.drivers = [self.driver]
        self.faults = rng.randint(0, 6)
        kinds = rng.sample(FAULTS, rng.randint(1, len(FAULTS)))  # few kinds make for deep runs
        for _ in range(self.faults):
            self.at(rng.uniform(0, rng.choice([4, 15, 40])), getattr(self, f"_{rng.choice(kinds)}"))
        if rng.random() < 0.08:
            self.at(rng.uniform(0, 6), self._bug)
        self.at(0, self._second)

    def run(self):
        while self.record.exit_code is None:
            self.now, _, event = heapq.heappop(self._events)
            assert self.now < END_BY_S, f"no progress: {self.record}"
            event()
            self.invariants.check()
        self.invariants.ended(self.record)
        return self.seen

    def close(self):
        for process in self.invariants.processes:
            process.close()

    def at(self, time, event):
        heapq.heappush(self._events, (time, next(self._order), event))

    def after(self, delay, event):
        self.at(self.now + delay, event)

    def delay(self):
        draw = self.random.random()
        return draw * 0.02 if draw < 0.9 else (draw - 0.9) * 8

    def wake(self, term):
        for driver in self.drivers:
            if driver.term == term:
                driver.work()

    def publish(self, record):
        self.invariants.published(record)
        self.record = record
        for process in self.workers.values():
            self.after(self.delay(), process.notice)

    def connected(self, a, b):
        return (a is self.cut) == (b is self.cut)

    def _second(self):
        driver, up = self.driver, [host for host in self.hosts if host.up]
        for host in up:
            host.beat()
        if driver.alive and not driver.stalled:
            self._lease_at = self.now
            driver.host.sender.outbox.send(m.Tick())
        elif up and (
            self.now - self._lease_at >= 5 or (driver.host.up and not driver.alive)  # a restart
        ):
            host = driver.host if driver.host.up and not driver.alive else self.random.choice(up)
            self.publish(replace(self.record, term=self.record.term + 1, controller=host.first))
            self.driver = Driver(self, host, self.record)
            self.drivers = [old for old in self.drivers if old.alive] + [self.driver]
            self.seen[f"a takeover in {self.record.state}"] += 1
            self.driver.work()
        self.after(1, self._second)

    def _at_some_point(self, fate):
        """Now, or at one of the next points of a worker's protocol."""
        worker = self.random.randrange(self.config.layout.workers)
        if self.random.random() < 0.3:
            fate(self.workers[worker])
        else:
            self.doom[worker] = [self.random.randrange(10), fate]

    def _bug(self):
        self.workers[self.random.randrange(self.config.layout.workers)].buggy = True

    def _kill(self):
        self._at_some_point(lambda process: process.die())

    def _freeze(self):
        self._at_some_point(lambda process: process.freeze(self.random.choice([2, 9, 20])))

    def _hang(self):
        self._at_some_point(lambda process: process.hang())

    def _flip(self):
        self.workers[self.random.randrange(self.config.layout.workers)].flip()

    def _drain(self):
        worker = self.random.randrange(self.config.layout.workers)
        self.inboxes[self.record.term].append(m.Drain(worker, 0))
        self.at(CALM_BY_S, lambda: self.inboxes[self.record.term].append(m.Readmit(worker, 0)))

    def _between_actions(self, fate):
        driver, countdown = self.driver, iter([None] * self.random.randrange(4))
        driver.fatal_in = lambda: next(countdown, lambda: fate(driver))

    def _controller(self):
        self._between_actions(lambda driver: setattr(driver, "alive", False))

    def _stall(self):
        def stall(driver):
            driver.stalled, length = True, self.random.choice([3, 8, 12])

            def wake():
                driver.stalled, driver.lost_s = False, driver.lost_s + length
                driver.work()

            self.after(length, wake)

        self._between_actions(stall)

    def _host(self):
        def lose(process):
            if len(self.hosts) > 1 and process.host.up:
                process.host.lose()

        self._at_some_point(lose)

    def _partition(self):
        if len(self.hosts) > 1 and self.cut is None:
            self.cut = self.random.choice(self.hosts)
            self.after(self.random.choice([3, 20, 40]), self._heal)

    def _heal(self):
        self.cut = None
        for meeting in list(self.meetings.values()):
            meeting.try_to_finish()
