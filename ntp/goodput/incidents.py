"""Incidents, and when the faults behind them began.

last vote          fault           noticed          layout              commit
    |-- repeated --|-- detection --|---- recovery ----|-- recovery --|-- the step --|
"""

from dataclasses import dataclass, field
from typing import Any

from ntp.goodput.events import Event
from ntp.goodput.reader import number

_STOPPING = ("kill", "freeze", "hang", "device_error", "lost_node")  # kinds of injected fault
_AT_ONCE_S = 1.0  # a new controller has read what was waiting for it


@dataclass
class Incident:
    """A change of layout or a restart, from the last commit before it to the first one after."""

    time: float
    step: int
    degrees_before: list[int] | None
    stage_degrees_before: list[list[int]] | None  # None with one stage, as is `stage_degrees`
    degrees: list[int] | None = None
    stage_degrees: list[list[int]] | None = None
    causes: list[str] = field(default_factory=list)
    detect_s: float = 0.0
    recover_s: float = 0.0
    lost_s: float = 0.0
    lost_steps: int = 0
    moved_bytes: int = 0
    restored: str | None = None
    restart: bool = False
    faulted: bool = False  # a fault stopped the training, and no planned pause
    recovered: bool = False
    requests: list[Event] = field(default_factory=list)  # its `boost` events
    granted: float | None = None  # the highest limit read back, over the usual one

    @property
    def cause(self) -> str:
        return ", then ".join(dict.fromkeys(self.causes))

    def charge(self, cause: str, seconds: float) -> None:
        self.lost_s += seconds
        if cause == "detection":
            self.detect_s += seconds
        elif cause != "repeated":
            self.recover_s += seconds

    def describe(self) -> dict[str, Any]:
        boost = None
        if asked := [event for event in self.requests if event["requested_speed"] > 1]:
            boost = {
                "workers": sorted({worker for event in asked for worker in event["workers"]}),
                "requested_speed": max(event["requested_speed"] for event in asked),
                "power_ratio": self.granted,
                "driver": _text(asked[-1].get("driver")),
                "simulated": bool(asked[-1].get("simulated")),
            }
        names = "detect_s recover_s lost_s lost_steps moved_bytes degrees_before degrees restored"
        if self.stage_degrees_before or self.stage_degrees:
            names += " stage_degrees_before stage_degrees"
        return {
            **{"time": self.time, "step": self.step, "cause": self.cause},
            **{name: getattr(self, name) for name in names.split()},
            **{"recovered": self.recovered, "boost": boost},
        }


def _text(value: object) -> str | None:
    return None if value is None else str(value)


@dataclass(frozen=True)
class NoticedFault:
    began: float
    noticed: float
    cause: str = ""


class PendingFaults:
    """The faults that have stopped the training since the last layout was made."""

    def __init__(self, hang_timeout_s: float = 0.0) -> None:
        self.pending: list[NoticedFault] = []
        self._hang_timeout_s = hang_timeout_s
        self._injected_at: dict[int, float] = {}  # when a fault was injected, by worker
        self._vacancy = (0.0, 0.0)  # the latest time without a controller

    def fault(self, event: Event) -> None:
        if event.get("kind") in _STOPPING:
            self._injected_at[event["worker"]] = event["time"]

    def controller(self, event: Event) -> None:
        self._vacancy = event["time"] - number(event.get("silent_s", 0)), event["time"]

    def lost(self, event: Event, trained: bool) -> None:
        now, worker = event["time"], event["worker"]
        began = self._injected_at.pop(worker, now - number(event.get("silent_s", 0)))
        if began <= self._vacancy[1] + _AT_ONCE_S:
            began = min(began, self._vacancy[0])
        if trained:
            self.pending.append(
                NoticedFault(began, now, f"worker {worker} lost ({event.get('reason')})")
            )

    def halt(self, event: Event, due: float) -> None:
        """With nobody lost, as in a deadlock, the fault is dated from when a commit was `due`."""
        if not self.pending:
            now = event["time"]
            self.pending.append(NoticedFault(min(now, max(due, now - self._hang_timeout_s)), now))

    def causes(self) -> list[str]:
        return [fault.cause for fault in self.pending if fault.cause] or ["a collective failed"]

    def outlived(self, commit: float) -> None:
        self.pending = [fault for fault in self.pending if fault.noticed > commit]

    def split(self, start: float, stop: float, first: str) -> list[tuple[str, float]]:
        """The time before the first fault goes to `first`."""
        parts, at = [], start
        for fault in sorted(self.pending, key=lambda fault: fault.began):
            for cause, until in (first, fault.began), ("detection", fault.noticed):
                until = min(stop, max(at, until))
                parts.append((cause, until - at))
                at = until
            first = "recovery"
        return [*parts, ("recovery", stop - at)]
