"""A run's outages and measured costs, from which the simulator estimates other policies.

The simulator stands above this package, so a command hands it in as an `Estimator`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from ntp.goodput.events import Event
from ntp.goodput.ledger import Ledger
from ntp.goodput.rates import Rates
from ntp.goodput.reader import finite
from ntp.goodput.workers import IDLE, OUT, TRAINING, WorkerStates

_OWN_TIME = ("data", "evaluation", "loop", "other")  # which any policy would spend


@dataclass
class LaunchOutages:
    """One launch, from its first layout. Workers are numbered by their first places."""

    began: float
    shape: tuple[int, int, int, int]  # replicas, stages, degree and all workers
    shrinks: bool  # its batch, when a replica is missing
    checkpoint_every: int
    outages: list[list[Any]] = field(default_factory=list)  # worker, start_s, and end_s or None
    span_s: float = 0.0
    step_s: float = 0.0  # a healthy step's productive time
    samples: int = 0  # in a step


@dataclass(frozen=True)
class MeasuredCosts:
    between_s: float  # what the script spends between two steps
    stall_s: float  # from a fault to the next try
    regrow_s: float
    restart_s: float  # from a fault to a new launch's first step, with no wait in a queue
    save_s: float | None  # None if it saved no checkpoint


Estimator = Callable[[Sequence[LaunchOutages], MeasuredCosts], dict[str, dict[str, float]]]


class OutageRecord:
    """Records when each worker was away, by launch."""

    def __init__(self, ledger: Ledger, workers: WorkerStates, rates: Rates) -> None:
        self._ledger, self._workers, self._rates = ledger, workers, rates
        self._launches: dict[int, LaunchOutages] = {}  # by the ledger's count
        self._current: LaunchOutages | None = None
        self._launch, self._saves = workers.launch, 0
        self._settings: tuple[bool, int] = False, 0
        self._homes: dict[int, int] = {}
        self._open: dict[int, list[Any]] = {}

    def add(self, event: Event) -> None:
        """Call this after the ledger and the worker states have been given the event."""
        kind, workers, changed = event["event"], self._workers, self._workers.changed
        if workers.launch != self._launch or kind == "end":
            if self._current is not None:
                self._current.span_s = self._ledger.stopped_at - self._current.began
            self._launch, self._current, self._open = workers.launch, None, {}
        self._saves += kind == "checkpoint"
        if kind == "start":
            config = event.get("config", {})
            every = finite(config.get("checkpoint", {}).get("every")) or 0
            self._settings = config.get("batch", {}).get("policy") == "shrink", max(0, int(every))
        if self._current is None and workers.seating.seated and kind in ("start", "layout"):
            shape = workers.replicas, workers.stages, workers.tp, workers.size
            self._current = LaunchOutages(event["time"], shape, *self._settings)
            self._launches[self._ledger.launches] = self._current
            self._homes = {workers.seating.worker_at(place): place for place in workers.moved}
            changed = {w: x for w in range(workers.size) if (x := workers.state(w)) in OUT}
        if self._current is None or not changed or (time := finite(event.get("time"))) is None:
            return
        at_s = max(0.0, time - self._current.began)
        for worker, state in changed.items():
            if state in OUT and worker not in self._open and worker < workers.size:
                self._open[worker] = [self._homes.get(worker, worker), at_s, None]
                self._current.outages.append(self._open[worker])
            elif worker in self._open and (state in TRAINING or state == IDLE):
                self._open.pop(worker)[2] = at_s

    def estimate(self, estimator: Estimator) -> dict[str, Any] | None:
        """The report's `estimate`. None without an outage, or without a healthy step to go by."""
        ledger, launches = self._ledger, []
        if self._current is not None:
            self._current.span_s = ledger.now - self._current.began
        for number, launch in self._launches.items():
            launch.step_s, launch.samples = self._rates.healthy_step(number)
            if launch.step_s and launch.span_s > 0 and all(launch.shape):
                launches.append(launch)
        if not any(start_s < x.span_s for x in launches for _, start_s, _ in x.outages):
            return None
        within = [incident for incident in ledger.incidents if not incident.restart]
        faults = [x for x in within if x.faulted and x.recovered]
        pauses = [x.recover_s for x in within if not x.faulted and x.recovered]
        badput_s = ledger.badput_s
        costs = MeasuredCosts(
            between_s=sum(map(badput_s.__getitem__, _OWN_TIME)) / (ledger.steps + ledger.undone),
            stall_s=fmean([x.detect_s + x.recover_s for x in faults] or [0.0]),
            regrow_s=fmean(pauses or [0.0]),
            restart_s=fmean([x.detect_s for x in faults] or [0.0])
            + badput_s["startup"] / max(1, ledger.launches),
            save_s=badput_s["checkpoint"] / self._saves if self._saves else None,
        )
        lost_s = sum(incident.lost_s for incident in within) + self._rates.slowdown_s()
        policies = estimator(launches, costs)
        for policy in policies.values():
            policy["saved_s"] = policy["lost_s"] - lost_s
        assumed = {"restart_s": costs.restart_s, "save_s": costs.save_s}
        return {"simulated": True, "lost_s": lost_s, **policies, **assumed}
