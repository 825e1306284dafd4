"""Feeds the controller from the store, and carries out its actions. A process of its own."""

import contextlib
import json
import queue
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

from ntp.config.settings import Config
from ntp.control.actions import Action, Answer, Boost, Discard, Log, Publish, Seal
from ntp.control.channel import ADDRESS_FILE, Channel
from ntp.control.controller import Controller
from ntp.control.messages import Archive, Beat, Drain, Message, Restore, Sealed, Tick
from ntp.goodput.console import Console
from ntp.goodput.events import FORMAT, EventLog
from ntp.hardware.power import SimulatedPower

_TICK_S = 0.1


class Shelf(Protocol):
    """The run's checkpoints."""

    def find(self) -> list[Archive]: ...

    def seal(self, archive: Archive, keep: int) -> Path: ...

    def discard(self, archive: Archive) -> None: ...

    def finish(self) -> None: ...


class Driver:
    def __init__(self, config: Config, channel: Channel, run_dir: Path, shelf: Shelf) -> None:
        self._shelf = shelf
        self._config = config
        self._channel = channel
        self._run_dir = run_dir
        self._log = EventLog(run_dir)
        self._log_failed = False
        self._console = Console()
        self._generation = -1
        self._clock, self._real = 0.0, time.monotonic()
        simulated = config.power.driver == "simulated"
        self._power = SimulatedPower(config.power.max_ratio) if simulated else None

    def run(self, device: str, launched: float) -> None:
        settings = asdict(self._config)
        where = str(self._run_dir)
        self._emit("start", time=launched, format=FORMAT, dir=where, device=device, config=settings)
        inbox: queue.SimpleQueue[Message | Exception] = queue.SimpleQueue()
        self._channel.listen_for_messages(inbox.put)
        controller = self._controller = Controller(self._config, self._now(), self._shelf.find())
        self._channel.show(controller.status())
        with contextlib.suppress(OSError):
            (self._run_dir / ADDRESS_FILE).write_text(json.dumps(asdict(self._channel.address)))
        next_tick, stale = 0.0, False
        while controller.record.exit_code is None:
            message: Message | Exception = Tick()
            if self._now() < next_tick:
                with contextlib.suppress(queue.Empty):
                    message = inbox.get(timeout=_TICK_S)
            if isinstance(message, Exception):
                raise message
            actions = controller.handle(message, self._now())
            stale = stale or bool(actions) or not isinstance(message, Beat | Tick)
            if isinstance(message, Tick):
                next_tick = self._now() + _TICK_S
            if stale and isinstance(message, Tick | Drain | Restore):
                self._channel.show(controller.status())
                stale = False
            self._perform(actions)

    def _now(self) -> float:
        """Stands still while this process does, or unread heartbeats would look like silence."""
        real = time.monotonic()
        self._clock += min(real - self._real, 5 * _TICK_S)
        self._real = real
        return self._clock

    def _perform(self, actions: list[Action]) -> None:
        for action in actions:
            match action:
                case Log():
                    self._emit(action.event, **action.fields)
                case Answer(request, refusal):
                    self._channel.answer(request, refusal)
                case Seal():
                    self._seal(action)
                case Discard(archive):
                    self._shelf.discard(archive)
                case Publish(record):
                    if record.exit_code is not None:
                        self._shelf.finish()
                    self._channel.publish(record)
                    if record.generation > self._generation:
                        self._generation = record.generation
                        self._channel.forget_groups(before=record.generation - 1)
                case Boost() if self._power is not None:
                    grants = [self._power.request(w, action.speed) for w in action.workers]
                    self._emit(
                        "boost",
                        workers=action.workers,
                        reason=action.reason,
                        requested_speed=action.speed,
                        **asdict(min(grants, key=lambda grant: grant.speed)),
                        simulated=True,
                    )

    def _seal(self, seal: Seal) -> None:
        step = seal.archive.step
        try:
            folder = self._shelf.seal(seal.archive, self._config.checkpoint.keep)
        except OSError as error:
            message = f"the checkpoint of step {step} was not saved: {error.strerror}"
            self._emit("warning", message=message)
        else:
            self._emit("checkpoint", step=step, dir=str(folder), bytes=seal.size)
            self._perform(self._controller.handle(Sealed(seal.archive), self._now()))

    def _emit(self, kind: str, /, **fields: Any) -> None:
        """A full disk or a closed terminal loses lines, and does not stop the training."""
        event = {"event": kind, "time": time.time(), **fields}
        lines = list(self._console.lines(event))
        try:
            self._log.write(event)
        except OSError as error:
            if not self._log_failed:
                lines.append(f"warning: events are being lost: {error.strerror} in {self._run_dir}")
            self._log_failed = True
        with contextlib.suppress(OSError):
            sys.stderr.write("".join(f"ntp: {line}\n" for line in lines))
