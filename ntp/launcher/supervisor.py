"""The parent of a host's workers until the job ends. It has no other thread, so it can fork."""

import contextlib
import math
import select
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from torch.distributed import DistError

from ntp.config.settings import NOTICES, Config
from ntp.control.protocol.messages import Failed, Lost, Preempted, Record, Remark
from ntp.control.service.assignment import Host
from ntp.control.service.clock import Silence
from ntp.goodput.events import EventLog, last_event, prepare_log
from ntp.goodput.folder import RunFolder
from ntp.launcher.agent import BUG, agent_key
from ntp.launcher.child import Child
from ntp.launcher.monitor import RESTORE_S
from ntp.launcher.rendezvous import Rendezvous
from ntp.launcher.sinks import Sinks
from ntp.launcher.worker_process import WorkerProcess, incarnation_key
from ntp.terminal import say

_POLL_S = 0.1
_CALM_POLL_S = 0.25  # while all of its workers run. A death wakes it at once
_GRACE_S = 3.0  # for the controller to log a signal and end the job
_AGENT_FAILS_S = 60.0  # for so long, an agent that is killed as it starts is started again


class _SupervisorEnds(Exception):
    """This supervisor ends, whatever becomes of the job."""


class Supervisor:
    """Starts, watches and restarts workers. A host's first one also runs its agent and monitor."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        host: Host,
        config: Config,
        agent: Callable[[], int] | None,
        monitor: Callable[[], int] | None,
        folder: RunFolder,
        siblings: Sequence[int],
    ) -> None:
        self._rendezvous, self._channel = rendezvous, rendezvous.channel
        self._host, self._config = host, config
        self._agent_main = agent
        self._agent: Child | None = None
        self._agent_silence = Silence(2 * max(_POLL_S, config.recovery.host_beat_s))
        self._agent_started = self._agent_last_lived = -math.inf
        self._monitor_main, self._monitor_due = monitor, 0.0
        self._monitor: Child | None = None
        self._folder, self._sinks = folder, Sinks(config, folder)
        self._siblings = siblings  # the host's other supervisors, unless torchrun watches them
        self._signal: int | None = None
        self._grace_ends = math.inf

    def run(self, start_workers: Callable[[], Sequence[WorkerProcess]]) -> int:
        """Returns the job's exit code."""
        numbers = [signal.SIGINT, signal.SIGHUP, *NOTICES]
        heeded = [n for n in numbers if signal.getsignal(n) != signal.SIG_IGN]  # as under nohup
        previous = {n: signal.signal(n, lambda got, _: self._note(got)) for n in heeded}
        workers: Sequence[WorkerProcess] = ()
        try:
            self._keep_agent()
            self._keep_monitor()
            workers = start_workers()
            return self._watch(workers)
        except DistError as error:
            cause = str(error).splitlines()[0].partition(". ")[0]
            return self._fail(
                f"the job's store at {self._channel.address} is gone, or out of reach ({cause}). "
                "Launch again with the same run.dir, to rejoin or to resume."
            )
        except _SupervisorEnds as why:
            return self._fail(str(why))
        finally:
            own = (self._agent, self._monitor, *(worker.child for worker in workers))
            children = [*filter(None, own), *self._sinks.children]
            for child in children:
                child.kill()
            for child in children:
                child.abandon()
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _note(self, number: int) -> None:
        self._signal = number  # so that Ctrl-C cuts a grace period short
        grace_s = self._config.preemption.grace_s if number != signal.SIGINT else 0.0
        self._grace_ends = min(self._grace_ends, time.monotonic() + grace_s)

    def _fail(self, message: str) -> int:
        say(f"error: {message}")
        return 1

    def _watch(self, workers: Sequence[WorkerProcess]) -> int:
        give_up_at, announced, next_heartbeat = math.inf, None, 0.0
        calm_s = max(_POLL_S, min(_CALM_POLL_S, self._config.recovery.host_beat_s))
        while True:
            watch = select.poll()
            for child in filter(None, (self._agent, *(worker.child for worker in workers))):
                for descriptor in filter(None, (child.pidfd, child.death_fd)):
                    watch.register(descriptor, select.POLLIN)
            calm = all(worker.process and worker.child and worker.child.pidfd for worker in workers)
            watch.poll(1000 * (calm_s if calm else _POLL_S))
            agent_ended = self._agent is not None and self._agent.poll() is not None
            orphaned = not all(map(_exists, self._siblings))  # before the record, which may say why
            record, now = self._channel.latest(), time.monotonic()
            if record.exit_code is not None:
                return self._wind_down(workers, record, record.exit_code)
            if orphaned and self._signal is None:
                self._note(signal.SIGTERM)  # as torchrun would
            if agent_ended:
                self._keep_agent()
            if now >= next_heartbeat:
                next_heartbeat = now + self._config.recovery.host_beat_s
                self._heartbeat()
                self._keep_monitor()
            self._sinks.keep(self._controls(record), lambda text: self._channel.send(Remark(text)))
            if (number := self._signal) is not None:
                if number != announced:
                    announced, give_up_at = number, min(give_up_at, now + self._announce(number))
                elif now > give_up_at:
                    return self._give_up(number)
            for worker in workers:
                worker.advance(now, record)

    def _controls(self, record: Record) -> bool:
        return self._agent is not None and record.controller == self._host.first

    def _heartbeat(self) -> None:
        if not self._rendezvous.heartbeat():
            reason = "this host was launched again, and that launch has taken its place"
            raise _SupervisorEnds(reason)
        if self._agent is not None:
            silent_s = self._agent_silence.after(self._channel.store.add(agent_key(self._host), 0))
            if silent_s >= max(_GRACE_S, self._config.recovery.hang_timeout_s):
                self._agent.kill()

    def _keep_agent(self) -> None:
        if self._agent_main is None:
            return
        now, ended = time.monotonic(), self._agent
        if now - self._agent_started < _POLL_S:
            return
        if now - self._agent_started >= _GRACE_S:
            self._agent_last_lived = now
        if ended and ((ended.exit_code or 0) > 0 or now - self._agent_last_lived > _AGENT_FAILS_S):
            reason = f"the agent of worker {self._host.first}'s host cannot run: {ended.fate}"
            alone = self._host.count == self._config.layout.workers
            controls = self._channel.latest().controller == self._host.first
            if alone or (controls and ended.exit_code == BUG):  # which the next would meet too
                end = Record(exit_code=1, reason=reason, controller=self._host.first)
                self._channel.overrule(end)
                self._log_end(reason, 1)
            raise _SupervisorEnds(reason)
        self._agent_silence.after(now)
        self._agent, self._agent_started = Child(self._agent_main), now

    def _keep_monitor(self) -> None:
        absent = self._monitor is None or self._monitor.poll() is not None
        if self._monitor_main and absent and time.monotonic() >= self._monitor_due:
            self._monitor_due = time.monotonic() + _GRACE_S
            self._monitor = Child(self._monitor_main)

    def _announce(self, number: int) -> float:
        """Tell the controller of a signal. Returns how long it has to end the job."""
        name = signal.Signals(number).name
        if number not in NOTICES:
            saves = number != signal.SIGINT  # which is in a hurry
            self._channel.send(Failed(f"stopped by {name}", 128 + number, saves))
            return _GRACE_S + saves * self._config.preemption.grace_s
        # When one supervisor dies, torchrun sends the others SIGTERM. That is no preemption.
        pids = self._channel.facts.supervisor_pids(self._host)
        dead = [worker for worker, pid in pids.items() if not _exists(pid)]
        leaving = dead and (self._host.count < self._config.layout.workers or 0 in dead)
        for worker in self._host.workers if leaving else dead:
            life = self._channel.store.add(incarnation_key(worker), 0) - 1
            self._channel.send(Lost(worker, life, "a supervisor of its host died"))
        if leaving:
            self._channel.flush()
            raise _SupervisorEnds(
                f"the supervisor of worker {dead[0]} is gone, so this host leaves the job"
            )
        self._channel.send(Preempted(f"preempted by {name}"))
        return self._config.preemption.grace_s + _GRACE_S

    def _give_up(self, number: int) -> int:
        """The controller has not ended the job in time."""
        reason = f"stopped by {signal.Signals(number).name}, before the last steps were saved"
        if self._agent is not None:
            self._agent.abandon()
            self._log_end(reason, 128 + number)
            self._fail(reason)
        return 128 + number

    def _log_end(self, reason: str, exit_code: int) -> None:
        """In place of this host's controller, which is dead. A child waits for the disk."""

        def write() -> int:
            end = {"event": "end", "time": time.time(), "reason": reason, "exit_code": exit_code}
            with contextlib.suppress(OSError):
                if last_event(run_dir := self._folder.path()).get("event") != "end":
                    prepare_log(run_dir)
                    EventLog(run_dir).write(end)
            return 1

        if self._channel.latest().controller == self._host.first:
            child = Child(write)
            child.wait(_GRACE_S)
            child.abandon()

    def _wind_down(self, workers: Sequence[WorkerProcess], record: Record, exit_code: int) -> int:
        """Workers that finished may still be running the user's exit handlers."""
        if exit_code and self._agent_main and record.controller != self._host.first:
            self._fail(record.reason)
        if self._monitor is not None and self._config.power.is_real:
            self._monitor.wait(RESTORE_S + 1)
        finished = [s.child for s in workers if s.child and s.process in record.members]
        deadline = time.monotonic() + (0 if exit_code else self._config.recovery.patience_s)
        for child in finished:
            while self._signal is None and time.monotonic() < deadline:
                if child.wait(_POLL_S) is not None:
                    break
        self._sinks.finish(self._controls(record), lambda: time.monotonic() >= self._grace_ends)
        return exit_code


def _exists(pid: int) -> bool:
    return Path(f"/proc/{pid}").exists()
