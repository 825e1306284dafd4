"""A host's monitor: watches its workers' GPUs through NVML, and sets their power limits.

It is a process of its own, with threads for each GPU, so a blocked call holds up nothing else.
"""

import contextlib
import math
import queue
import threading
import time

from torch.distributed import DistError

from ntp.comm.store import Address
from ntp.config.settings import Config
from ntp.config.verdicts import EVICT, IGNORE, verdict_for
from ntp.control.protocol import messages as m
from ntp.control.service.assignment import Host
from ntp.control.service.channel import Channel
from ntp.control.service.facts import unfit_key
from ntp.hardware.health import GONE, Health, Sample, sample
from ntp.hardware.limits import LimitError
from ntp.hardware.nvml import Gpu, NvmlError, Xids, open_gpus
from ntp.hardware.supply import Supply
from ntp.terminal import say

_POLL_S = 0.1
_CLEAN_POLLS = 3  # before an evicted worker's device may be probed
_LISTING_POLLS = 15
RESTORE_S = 3.0  # at the job's end. If it takes longer, the guardians finish it


def run_monitor(config: Config, address: Address, host: Host) -> int:
    with contextlib.suppress(DistError):
        _Monitor(config, Channel(address), host).run()
    return 0


def energy_polls(workers: int) -> int:
    """Between a host's `energy` events, which would otherwise be most of a large job's log."""
    return min(300, max(15, workers // 4))


class _Monitor:
    def __init__(self, config: Config, channel: Channel, host: Host) -> None:
        self.config, self.channel, self._host = config, channel, host
        self.boosts: dict[int, tuple[float, float]] = {}
        self.over = threading.Event()
        self._said: set[str] = set()
        self._gpus: dict[str, Gpu] = {}
        self._unlisted: list[int] = []
        self._list_again_at = 0.0

    def run(self) -> None:
        watchers: dict[int, _Watcher] = {}
        reported, metered = m.Power(), time.monotonic()
        interval_s = energy_polls(self.config.layout.workers) * self.config.health.poll_s
        while self.channel.latest().exit_code is None:
            if len(watchers) < self._host.count:
                self._add_watchers(watchers)
            if self.config.power.is_real:
                self.boosts = self.channel.facts.boosts()
                supplies = ((w, x.supply.usual_w, x.supply.limit_w) for w, x in watchers.items())
                known = tuple((w, usual, limit) for w, usual, limit in supplies if usual and limit)
                if known != reported.limits:
                    self.channel.send(reported := m.Power(known))
            if (seconds := time.monotonic() - metered) >= interval_s:
                metered += seconds
                if rows := [(w, *used) for w, x in watchers.items() if (used := x.take_energy())]:
                    workers, joules, power_w = zip(*rows, strict=True)
                    self.channel.send(m.Energy(workers, joules, power_w, seconds))
            time.sleep(self.config.recovery.host_beat_s / 4)
        self.over.set()
        deadline = time.monotonic() + RESTORE_S
        for watcher in watchers.values():
            watcher.thread.join(max(0.0, deadline - time.monotonic()))

    def _add_watchers(self, watchers: dict[int, "_Watcher"]) -> None:
        """A GPU that is off the bus is not listed, so the list is asked for again now and then."""
        if time.monotonic() >= self._list_again_at:
            for worker in self._unlisted:
                self.say(f"cannot watch worker {worker}, whose GPU NVML does not list")
            try:
                self._gpus = {gpu.uuid: gpu for gpu in open_gpus(self.config.health.call_timeout_s)}
            except NvmlError as error:
                self.say(f"cannot watch or boost its GPUs, as NVML does not work: {error}")
            self._list_again_at = time.monotonic() + _LISTING_POLLS * self.config.health.poll_s
        self._unlisted = []
        for worker in (w for w in self._host.workers if w not in watchers):
            if uuid := self.channel.facts.gpu_of(worker):
                if uuid in self._gpus:
                    watchers[worker] = _Watcher(self, worker, self._gpus[uuid])
                else:
                    self._unlisted.append(worker)

    def say(self, what: str) -> None:
        """Log a warning about this host, but each text only once."""
        if what not in self._said:
            self._said.add(what)
            self.channel.send(m.Remark(f"the host of worker {self._host.first} {what}"))


class _Watcher:
    """The threads that poll one GPU, listen for its Xids and apply its boosts."""

    def __init__(self, monitor: _Monitor, worker: int, gpu: Gpu) -> None:
        self._monitor, self._worker, self._gpu = monitor, worker, gpu
        self._settings = monitor.config.health
        self._xids: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._clean_polls = 0
        self._now, self._energy_j = Sample(), math.inf
        gpu.on_read_error = self._on_read_error
        self.supply = Supply(gpu, monitor.config, lambda why: monitor.say(f"has a GPU {why}"))
        self.thread = threading.Thread(target=self._watch, daemon=True)
        self.thread.start()
        threading.Thread(target=self._listen, daemon=True).start()

    def take_energy(self) -> tuple[float, float | None] | None:
        """The joules since the last call, and the present watts."""
        now = self._now
        if now.energy_j is None:
            return None
        joules, self._energy_j = max(0.0, now.energy_j - self._energy_j), now.energy_j
        return joules, now.power_w

    def _watch(self) -> None:
        monitor, health, real = self._monitor, Health(), self._monitor.config.power.is_real
        now, known, next_poll, followed = Sample(), dict[str, str](), 0.0, None
        with contextlib.suppress(DistError):
            while not monitor.over.wait(_POLL_S):
                while not self._xids.empty():
                    code = self._xids.get()
                    self._report(f"xid_{code}", f"Xid {code}")
                if polled := time.monotonic() >= next_poll:
                    next_poll, now = time.monotonic() + self._settings.poll_s, sample(self._gpu)
                    if self._now.energy_j is None and now.energy_j is not None:
                        self._energy_j = min(self._energy_j, now.energy_j)  # a reset clears it
                    self._now = now
                    found = health.findings(now)
                    for reading in found.keys() - known.keys():
                        self._report(reading, found[reading])
                    known = found
                    self._judge_fitness(now, found)
                boost = monitor.boosts.get(self._worker, (1.0, 1.0))
                if real and now.reachable and (polled or boost != followed):
                    followed = boost
                    self.supply.follow(*boost, now)
        try:
            if real:
                self.supply.restore()
        except LimitError as error:  # there is no controller left to tell
            problem = f"the power limit of {self._gpu.uuid} was not restored: {error}"
            say(f"warning: {problem}. Run `ntp power restore` there.")

    def _on_read_error(self, name: str, error: NvmlError) -> None:
        if error.code is None:
            self._monitor.say(f"cannot see the GPU of worker {self._worker}: NVML does not answer")
        elif error.code not in GONE:  # which is a reading of its own
            self._monitor.say(f"cannot see {name} of a GPU: {error}")

    def _report(self, reading: str, detail: str) -> None:
        verdict, channel = verdict_for(reading, self._settings.verdicts), self._monitor.channel
        if verdict == EVICT:
            self._clean_polls = 0
            channel.store.set(unfit_key(self._worker), "")
        if verdict != IGNORE:
            ailing = m.HealthReport(
                self._worker, self._gpu.uuid, reading, detail, verdict, time.time()
            )
            channel.send(ailing)

    def _judge_fitness(self, now: Sample, found: dict[str, str]) -> None:
        verdicts = (verdict_for(reading, self._settings.verdicts) for reading in found)
        self._clean_polls = self._clean_polls + 1 if now.reachable and EVICT not in verdicts else 0
        if self._clean_polls == _CLEAN_POLLS:
            self._monitor.channel.store.delete_key(unfit_key(self._worker))
        if not now.reachable:
            with contextlib.suppress(NvmlError):
                self._gpu.reopen()

    def _listen(self) -> None:
        """With a handle object of its own, since each makes one call at a time."""
        timeout_s, gpu = self._settings.call_timeout_s, self._gpu
        own = Gpu(gpu.handle, gpu.uuid, gpu.index, timeout_s)
        while True:
            try:
                own.handle = gpu.handle
                with contextlib.closing(Xids(own, timeout_s)) as xids:
                    while own.handle is gpu.handle:
                        if (code := xids.next(min(1.0, timeout_s / 2))) is not None:
                            self._xids.put(code)
            except NvmlError as error:
                with contextlib.suppress(DistError):
                    self._on_read_error("Xids", error)
                time.sleep(self._settings.poll_s)
