"""Feeds the controller from the store, and carries out its actions."""

import functools
from dataclasses import asdict, replace

from ntp.config.settings import Config
from ntp.control.controller.controller import Controller
from ntp.control.controller.log_events import History, seating
from ntp.control.protocol import messages as m
from ntp.control.protocol.actions import Action, Answer, Boost, Discard, Log, Publish, Seal
from ntp.control.protocol.outbox import outlives_sender
from ntp.control.service.assignment import JobStart
from ntp.control.service.channel import LISTEN, Channel
from ntp.control.service.clock import Clock
from ntp.control.service.log_writer import LogWriter
from ntp.control.service.power_driver import PowerDriver
from ntp.control.service.sealer import CheckpointStore, Sealer
from ntp.goodput.events import FORMAT
from ntp.goodput.folder import RunFolder

# Ticks come through the store, behind the heartbeats sent before them. So a slow store or a slow
# controller makes nobody look silent.
TICK_S = 0.25
_LEAST_TICK_S = 0.05  # ticks that have queued up are handled as one
_LAST_WRITES_S = 10.0  # for a disk that does not answer, at the end


class Driver:
    """The controller's event loop: it alone gives it messages and the time."""

    def __init__(
        self,
        config: Config,
        channel: Channel,
        checkpoints: CheckpointStore,
        job_start: JobStart,
        folder: RunFolder,
    ) -> None:
        self._config, self._channel = config, channel
        self._checkpoints, self._job_start, self._folder = checkpoints, job_start, folder
        self._clock = Clock(2 * TICK_S)
        self._generation = -1
        self._halted = False
        self._power = PowerDriver(config, channel, job_start.device)
        self.handled = 0  # messages so far

    def run(self, record: m.Record, silent_s: float = 0.0) -> None:
        """Control the job from that record on, until it ends or this controller is deposed.

        The controller before had been silent for `silent_s`.
        """
        channel, facts = self._channel, self._channel.facts
        checkpoints, history = self._take_over(record, silent_s)
        controller = self._controller = Controller(
            self._config, self._clock.now(), checkpoints, record, history
        )
        facts.set_status(controller.status())
        if record.term:
            unread = filter(outlives_sender, channel.leftovers(record.term - 1))
            for left in (*unread, *facts.last_fired(len(self._config.faults.inject))):
                self._handle(left)
        channel.store.set_timeout(LISTEN)
        next_tick, stale, goodput = 0.0, True, None
        while controller.record.exit_code is None:
            message, now = channel.receive(record.term), self._clock.now()
            self.handled += 1
            if message is None or (isinstance(message, m.Tick) and now < next_tick):
                continue
            self._note(message)
            actions = controller.handle(message, now)
            stale = stale or bool(actions) or not isinstance(message, m.Passing)
            if isinstance(message, m.Tick):
                next_tick = self._clock.now() + _LEAST_TICK_S
                self._log.tick()
                if (fresh := self._log.goodput) is not None and fresh != goodput:
                    facts.set_goodput(goodput := fresh)
            if stale and isinstance(message, m.Tick | m.Drain | m.Readmit):
                facts.set_status(controller.status())
                stale = False
            self._perform(actions)
        channel.flush()

    def _take_over(self, record: m.Record, silent_s: float) -> tuple[list[m.Archive], History]:
        config, facts, term = self._config, self._channel.facts, record.term
        aside = Channel(self._channel.address)  # for threads, while this one waits for a message
        self._check_term = functools.partial(aside.check_term, term)
        self._log = LogWriter(self._folder, self._check_term)
        self._sealer = Sealer(self._checkpoints, aside, term, config.checkpoint.keep)
        start = {"event": "start", **asdict(self._job_start), "format": FORMAT}
        start["config"], history = asdict(config), History()
        if term:
            history = self._log.take_over(start, term, facts.logged_steps(), record.generation)
            self._log.write("controller", term=term, host=record.controller, silent_s=silent_s)
        else:
            self._log.write("start", **start)
        history = replace(history, snapshots=tuple(facts.snapshots()))
        return self._sealer.known(starting=record.generation < 0), history

    def _handle(self, message: m.Message) -> None:
        self._note(message)
        self._perform(self._controller.handle(message, self._clock.now()))

    def _note(self, message: m.Message) -> None:
        """Log what the controller decides nothing by."""
        if isinstance(message, m.Ready) and message.incarnation:
            self._log.write("ready", worker=message.worker, incarnation=message.incarnation)
        if isinstance(message, m.Ready) and message.flops:
            token, position = message.flops
            self._log.write("model", token_flops=token, position_flops=position)
        elif isinstance(message, m.Sealed) and message.error is None:
            step = message.archive.step
            folder = f"{self._folder.present_name()}/checkpoints/step-{step:08d}"
            self._log.write("checkpoint", step=step, dir=folder, bytes=message.size)

    def _perform(self, actions: list[Action]) -> None:
        for action in actions:
            match action:
                case Log("layout", fields):
                    shape = self._config.layout
                    seats = seating(self._controller.record, shape.stages, shape.tp)
                    transport = "ucx" if self._controller.record.by_ucx else "collective"
                    self._log.write("layout", **fields, **seats, transport=transport)
                case Log():
                    self._log.write(action.event, **action.fields)
                case Answer(request, refusal):
                    self._channel.facts.answer(request, refusal)
                case Seal():
                    self._sealer.seal(action)
                case Discard(archive):
                    self._sealer.discard(archive)
                case Publish(record):
                    if record.exit_code is not None:
                        self._sealer.finish(_LAST_WRITES_S)
                        self._log.close(_LAST_WRITES_S)
                    self._log.flush()
                    self._channel.publish(record)
                    halted, self._halted = self._halted, record.state == m.HALT
                    if self._halted and not halted and record.exit_code is None:
                        self._log.write("halt", generation=record.generation)
                    if record.generation > self._generation:
                        self._generation = record.generation
                        self._channel.forget_groups(before=record.generation - 1)
                case Boost():
                    self._check_term()
                    line, read_back = self._power.request(action)
                    if line is not None:
                        self._log.write("boost", **line)
                    if read_back is not None:
                        self._handle(read_back)
