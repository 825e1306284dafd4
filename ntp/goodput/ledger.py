"""Where a run's time went, from its events alone."""

import statistics
from collections import deque
from dataclasses import dataclass, field

from ntp.goodput.events import Event


@dataclass
class Incident:
    """A change of layout, from the last commit before it to the first one after."""

    layouts: list[Event] = field(default_factory=list)
    boosts: list[Event] = field(default_factory=list)
    degrees_before: list[int] | None = None
    lost_s: float | None = None  # unknown until a step has committed on both sides


class Ledger:
    def __init__(self) -> None:
        self.steps = 0
        self.skipped = 0
        self.tokens = 0
        self.startup_s = 0.0
        self.productive_s = 0.0
        self.lost_s = 0.0
        self.open: Incident | None = None
        self._start = self._last_commit = 0.0
        self._degrees: list[int] | None = None
        self._kept: list[tuple[float, int]] = []  # each step's seconds and tokens, until undone
        self._intervals: deque[float] = deque(maxlen=15)

    @property
    def wall_s(self) -> float:
        """From the launch to the latest commit."""
        return self._last_commit - self._start

    def add(self, event: Event) -> Incident | None:
        """Account for an event. Returns the incident that it closes, if any."""
        kind = event["event"]
        if kind == "start":
            self._start = self._last_commit = event["time"]
        elif kind == "layout":
            if event["generation"] == 0:
                self.startup_s = event["time"] - self._start
                self._last_commit = event["time"]
            for _ in range(min(event["lost_steps"], len(self._kept))):
                productive_s, tokens = self._kept.pop()
                self.steps, self.tokens = self.steps - 1, self.tokens - tokens
                self.productive_s -= productive_s
                self.lost_s += productive_s
            if event["reason"] not in ("start", "stopping"):
                self.open = self.open or Incident(degrees_before=self._degrees)
                self.open.layouts.append(event)
            self._degrees = event["degrees"]
        elif kind == "boost" and self.open is not None and event["reason"] != "the job ended":
            self.open.boosts.append(event)
        elif kind == "step":
            return self._commit(event)
        return None

    def _commit(self, event: Event) -> Incident | None:
        interval = event["time"] - self._last_commit
        self._last_commit = event["time"]
        self.steps += 1
        self.skipped += event["skipped"]
        self.tokens += event["tokens"]
        productive = min(event["duration_s"], interval)
        incident, self.open = self.open, None
        if incident is None:
            self._intervals.append(interval)
        else:
            usual = statistics.median(self._intervals) if self._intervals else productive
            incident.lost_s = max(0.0, interval - usual)
            productive = min(productive, interval - incident.lost_s)
            self.lost_s += incident.lost_s
        self.productive_s += productive
        self._kept.append((productive, event["tokens"]))
        return incident
