"""Feeds the controller from the store, and carries out its actions."""

from dataclasses import asdict
from pathlib import Path
from typing import Protocol

from ntp.config.settings import Config
from ntp.control.controller.controller import Controller
from ntp.control.controller.log_events import seating
from ntp.control.protocol import messages as m
from ntp.control.protocol.actions import Action, Answer, Boost, Discard, Log, Publish, Seal
from ntp.control.protocol.outbox import outlives_sender
from ntp.control.service.assignment import JobStart
from ntp.control.service.channel import LISTEN, Channel
from ntp.control.service.clock import Clock
from ntp.control.service.log_writer import LogWriter
from ntp.control.service.power_driver import PowerDriver
from ntp.goodput.events import FORMAT

# Ticks come through the store, behind the heartbeats sent before them. So a slow store or a slow
# controller makes nobody look silent.
TICK_S = 0.25
_LEAST_TICK_S = 0.05  # ticks that have queued up are handled as one


class CheckpointStore(Protocol):
    """The run's checkpoints."""

    def find(self) -> list[m.Archive]: ...

    def seal(self, archive: m.Archive, keep: int) -> Path: ...

    def discard(self, archive: m.Archive) -> None: ...

    def sweep(self) -> None: ...

    def finish(self) -> None: ...


class Driver:
    """The controller's event loop: it alone gives it messages and the time."""

    def __init__(
        self, config: Config, channel: Channel, checkpoints: CheckpointStore, job_start: JobStart
    ) -> None:
        self._config, self._channel = config, channel
        self._checkpoints, self._job_start = checkpoints, job_start
        self._clock = Clock(2 * TICK_S)
        self._generation = -1
        self._halted = False
        self._power = PowerDriver(config, channel, job_start.device)
        self.handled = 0  # messages so far

    def run(self, record: m.Record, silent_s: float = 0.0) -> None:
        """Control the job from that record on, until it ends or this controller is deposed.

        The controller before had been silent for `silent_s`.
        """
        channel, job_start = self._channel, self._job_start
        self._log = LogWriter(Path(job_start.dir), job_start.job, record.term, channel.check_term)
        if not self._log.begun:
            settings = asdict(self._config)
            self._log.write("start", **asdict(job_start), format=FORMAT, config=settings)
        if record.generation < 0:  # so any unfinished checkpoint is an earlier job's
            self._checkpoints.sweep()
            self._checkpoints.finish()
        if record.term:
            host = record.controller
            self._log.write("controller", term=record.term, host=host, silent_s=silent_s)
        controller = self._controller = Controller(
            self._config, self._clock.now(), self._checkpoints.find(), record, self._log.history
        )
        channel.facts.set_status(controller.status())
        for left in channel.leftovers(record.term - 1) if record.term else ():
            if outlives_sender(left):
                self._perform(controller.handle(left, self._clock.now()))
        channel.store.set_timeout(LISTEN)
        next_tick, stale = 0.0, True
        while controller.record.exit_code is None:
            message, now = channel.receive(record.term), self._clock.now()
            self.handled += 1
            if message is None or (isinstance(message, m.Tick) and now < next_tick):
                continue
            if isinstance(message, m.Ready) and message.flops:
                token, position = message.flops
                self._log.write("model", token_flops=token, position_flops=position)
            actions = controller.handle(message, now)
            stale = stale or bool(actions) or not isinstance(message, m.Passing)
            if isinstance(message, m.Tick):
                next_tick = self._clock.now() + _LEAST_TICK_S
                if (goodput := self._log.fresh_goodput()) is not None:
                    channel.facts.set_goodput(goodput)
            if stale and isinstance(message, m.Tick | m.Drain | m.Restore):
                channel.facts.set_status(controller.status())
                stale = False
            self._perform(actions)
        channel.flush()

    def _perform(self, actions: list[Action]) -> None:
        for action in actions:
            match action:
                case Log("layout", fields):
                    seats = seating(self._controller.record, self._config.layout.tp)
                    self._log.write("layout", **fields, **seats)
                case Log():
                    self._log.write(action.event, **action.fields)
                case Answer(request, refusal):
                    self._channel.facts.answer(request, refusal)
                case Seal():
                    self._channel.check_term()
                    self._seal(action)
                case Discard(archive):
                    self._checkpoints.discard(archive)
                case Publish(record):
                    if record.exit_code is not None:
                        self._checkpoints.finish()
                    self._channel.publish(record)
                    halted, self._halted = self._halted, record.state == m.HALT
                    if self._halted and not halted and record.exit_code is None:
                        self._log.write("halt", generation=record.generation)
                    if record.generation > self._generation:
                        self._generation = record.generation
                        self._channel.forget_groups(before=record.generation - 1)
                case Boost():
                    self._channel.check_term()
                    line, read_back = self._power.request(action)
                    if line is not None:
                        self._log.write("boost", **line)
                    if read_back is not None:
                        self._perform(self._controller.handle(read_back, self._clock.now()))

    def _seal(self, seal: Seal) -> None:
        step = seal.archive.step
        try:
            folder = self._checkpoints.seal(seal.archive, self._config.checkpoint.keep)
        except OSError as error:
            message = f"the checkpoint of step {step} was not saved: {error.strerror}"
            self._log.write("warning", message=message)
        else:
            self._log.write("checkpoint", step=step, dir=str(folder), bytes=seal.size)
            self._perform(self._controller.handle(m.Sealed(seal.archive), self._clock.now()))
