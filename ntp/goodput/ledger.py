"""Where a run's time went, from its events alone. docs/goodput.md defines the figures.

Each vote's line says how the time since the vote before was spent, as the workers measured it.
What the lines leave uncovered belongs to an incident, a start or an end, or else it is `other`.
"""

from array import array
from collections.abc import Callable
from dataclasses import replace

from ntp.goodput import words
from ntp.goodput.events import Event
from ntp.goodput.incidents import Incident, PendingFaults
from ntp.goodput.reader import number
from ntp.goodput.stages import integers, stage_count, stage_degrees
from ntp.goodput.step_runs import StepRun

CAUSES = (
    *("startup", "data", "checkpoint", "evaluation", "loop"),
    *("detection", "recovery", "repeated", "downtime", "shutdown", "other"),
)
_MOST = 2**63
_SLOWEST = 10  # of the step before, for one that does not say how long it took
_MEASURED = tuple((cause, f"{cause}_s") for cause in ("data", "checkpoint", "evaluation", "loop"))


class Ledger:
    """Splits a run's wall time into productive time and each cause of badput, event by event."""

    def __init__(self, is_seated: Callable[[int], bool] | None = None) -> None:
        """`is_seated` is for a caller that keeps the latest layout's workers anyway."""
        self._is_seated = is_seated or (lambda w: any(w in row for row in self._seats or ()))
        self.began: float | None = None
        self.now = 0.0  # the time is accounted for up to here
        self.tokens = self.launches = self.undone = self.skipped = 0
        self.incidents: list[Incident] = []
        self.open: Incident | None = None
        self.ending: Event | None = None
        self.degrees: list[int] | None = None
        self.stages = 1
        self.stage_degrees: list[list[int]] | None = None  # None with one stage
        self.last_step_s = 0.0
        self._productive_s = 0.0
        self._badput_s = dict.fromkeys(CAUSES, 0.0)
        self._gap_cause = "other"  # the cause of time that no line covers
        self.last_event_at = 0.0
        self.stopped_at = 0.0  # the latest launch that is over
        self.excused_s = 0.0  # the downtime that the latest `end` took back
        self._since_finished: tuple[float, int] | None = None  # the downtime and commits then
        self._first_worker: float | None = None  # its start, since the latest step
        self._faults = PendingFaults()
        self._seats: list[list[int | None]] | None = None
        self._undone_by = (0, 0)  # the latest layout's generation, and its lost steps
        # Of each step that stands, since a restore may undo any number of them.
        self._indices, self._seconds, self._counts = array("q"), array("d"), array("q")
        self._handlers: dict[str, Callable[[Event], Incident | None]] = {
            **{"start": self._start, "step": self._step, "layout": self._layout, "end": self._end},
            **{"worker": self._worker, "lost": self._lost},
            **{"boost": self._boost, "power": self._power},
            "interlude": lambda event: self._cover(event, 0.0),
            "halt": lambda event: self._faults.halt(event, self.now + self.last_step_s),
            "fault": lambda event: self._faults.fault(event),
            "controller": lambda event: self._faults.controller(event),
            **dict.fromkeys(("checkpoint", "energy"), lambda event: None),
        }

    @property
    def steps(self) -> int:
        return len(self._indices)

    @property
    def is_halted(self) -> bool:
        """By a fault that no layout has answered yet."""
        return bool(self._faults.pending)

    @property
    def next_step(self) -> int:
        return self._indices[-1] + 1 if self._indices else 0

    @property
    def productive_s(self) -> float:
        """Clocks that differ can make the lines cover more time than has passed."""
        return max(0.0, self._productive_s + min(0.0, self._badput_s["other"]))

    @property
    def badput_s(self) -> dict[str, float]:
        return self._badput_s | {"other": max(0.0, self._badput_s["other"])}

    @property
    def wall_s(self) -> float:
        return self.productive_s + sum(self.badput_s.values())

    @property
    def goodput(self) -> float | None:
        return self.productive_s / wall_s if (wall_s := self.wall_s) else None

    def add(self, event: Event) -> Incident | None:
        """Account for an event. Returns the incident that it closes, if any."""
        if (handler := self._handlers.get(event["event"])) is None:
            return None
        time = number(event["time"])
        if self.began is None:
            self.began, self.now, self._gap_cause = time, time, "startup"
        closed = handler(event)
        if time > self.last_event_at:
            self.last_event_at = time
        return closed

    def add_steps(self, run: StepRun) -> bool:
        """As `add` for each, if they simply follow the latest step. Returns whether they do."""
        quiet = self.open is None and not self._faults.pending and self._gap_cause == "other"
        if not (quiet and self.steps and run.indices[0] == self.next_step):
            return False
        if run.times[0] < self.now or run.indices[-1] >= _MOST:
            return False
        productive_s = sum(run.seconds)
        self._badput_s["other"] += run.times[-1] - self.now - productive_s - sum(run.spent.values())
        for cause, seconds in run.spent.items():
            self._badput_s[cause] += seconds
        self._indices.extend(run.indices)
        self._seconds.fromlist(run.seconds)
        self._counts.fromlist(run.tokens)
        self._productive_s += productive_s
        self.tokens += sum(run.tokens)
        self.skipped += len(run.skipped)
        self.now, self.last_step_s = run.times[-1], run.seconds[-1]
        self.last_event_at = max(self.last_event_at, self.now)
        return True

    def incidents_so_far(self) -> list[Incident]:
        """With the faults that no layout has answered yet, as where a log is cut off."""
        if not self._faults.pending or self._gap_cause == "startup" or self.ending is not None:
            return self.incidents
        latest = replace(self.open or self._new_incident())
        latest.causes, latest.faulted = [*latest.causes, *self._faults.causes()], True
        until = max(self.now, self.last_event_at)
        before_fault = "recovery" if self.open else "repeated"
        for cause, seconds in self._faults.split(self.now, until, before_fault):
            latest.charge(cause, seconds)
        return [*self.incidents[: -1 if self.open else None], latest]

    def _step(self, event: Event) -> Incident | None:
        index, tokens = round(event["step"]), round(event["tokens"])
        if not (0 <= index < _MOST and 0 <= tokens < _MOST):
            raise ValueError("its step or its tokens are out of range")
        if self.stage_degrees is None:  # a rotated log may have no layout
            self.stage_degrees = stage_degrees(event, self.stages)
        seconds = event.get("productive_s", event.get("duration_s"))
        if seconds is None:  # another writer's log
            seconds = max(0.0, event["time"] - self.now)
            slowest_s = _SLOWEST * self.last_step_s or seconds
            seconds = min(seconds, slowest_s if self._gap_cause == "other" else self.last_step_s)
        self._cover(event, number(seconds))
        if self._indices and index <= self._indices[-1]:
            self._undo(index)
        self._indices.append(index)
        self._seconds.append(seconds)
        self._counts.append(tokens)
        self._productive_s += seconds
        self.tokens += tokens
        self.skipped += event.get("skipped") is True
        self.last_step_s, self._gap_cause, self._first_worker = seconds, "other", None
        return self._close()

    def _close(self) -> Incident | None:
        closed, self.open = self.open, None
        if closed is not None:
            closed.recovered = True
        return closed

    def _worker(self, event: Event) -> None:
        self._first_worker = self._first_worker or event["time"]

    def _cover(self, event: Event, productive_s: float) -> None:
        time, recovery_s = event["time"], number(event.get("recovery_s", 0.0))
        spent = [(cause, number(event[key])) for cause, key in _MEASURED if event.get(key)]
        gap = max(0.0, time - self.now) - productive_s - recovery_s
        for cause, seconds in spent:
            self._badput_s[cause] += seconds
            gap -= seconds
        if recovery_s:
            self._charge("recovery" if self._gap_cause == "other" else self._gap_cause, recovery_s)
        self._charge(self._gap_cause if gap > 0 else "other", gap)
        self.now = max(self.now, time)
        if self._faults.pending:
            self._faults.outlived(time)

    def _layout(self, event: Event) -> None:
        degrees, reason = integers(event["degrees"]), str(event["reason"])
        lost_steps = int(number(event.get("lost_steps", 0)))
        moved_bytes = int(number(event.get("moved_bytes", 0)))
        step, first = int(event.get("step", self.next_step - lost_steps)), not event["generation"]
        seats, by_stage = event.get("seats"), stage_degrees(event, self.stages)
        self._seats = seats
        if first:
            if self.steps and self._gap_cause != "startup":  # another writer's log, with no `start`
                self.launches = max(1, self.launches)
                self._start({"time": self._first_worker or event["time"]})
            self._faults.pending = []
        else:
            self._gap_cause = "shutdown" if reason == "stopping" else "recovery"
        was_open = self.open is not None
        if reason not in ("start", "stopping"):
            self._incident().causes.append(reason)
        self._settle(event["time"], "recovery" if was_open else "repeated")
        known = self.steps
        self._undo(step)
        # If a controller dies before it publishes a layout, the next logs that generation again.
        before, self._undone_by = self._undone_by, (event["generation"], lost_steps)
        lost_steps -= before[1] if before[0] == event["generation"] else 0
        if (incident := self.open) is not None and reason != "stopping":
            incident.lost_steps += max(0, lost_steps - (known - self.steps))  # whose lines are lost
            incident.step, incident.degrees, incident.moved_bytes = step, degrees, moved_bytes
            incident.restored = str(event.get("restored") or "") or incident.restored
            incident.stage_degrees = by_stage
        self.degrees, self.stage_degrees = degrees, by_stage

    def _start(self, event: Event) -> None:
        if "config" in event:
            self.stages = stage_count(event)
        if event.get("continued"):  # at the top of a rotated log
            self.degrees = integers(event.get("degrees", ())) or self.degrees
            self.stage_degrees = stage_degrees(event, self.stages) or self.stage_degrees
            if self.launches:
                return
        recovery = event.get("config", {}).get("recovery", {})
        faults = PendingFaults(number(recovery.get("hang_timeout_s", 0.0)))
        finished = self.ending is not None and not self.ending["exit_code"]
        before = self._badput_s["downtime"], self.steps + self.undone
        self._since_finished = before if finished else None
        if self.launches or self.steps:
            if self.ending is None:
                self._wind_up(min(self.last_event_at, event["time"]), "downtime")
            why = "the job vanished" if self.ending is None else str(self.ending.get("reason"))
            incident = self._incident()
            if self.ending is None or self.ending["exit_code"] != 1 or not incident.causes:
                incident.causes.append(words.in_one_line(why).partition("; ")[0])
            incident.causes.append("launched again")
            incident.restart, self._gap_cause = True, "downtime"
            self._settle(event["time"])
        self.launches += 1
        self._faults, self._gap_cause, self.ending = faults, "startup", None
        if event.get("continued"):
            self._gap_cause = "other"

    def _end(self, event: Event) -> Incident | None:
        reason = {"reason": str(event["reason"])} if event.get("reason") is not None else {}
        self.ending = event | reason | {"exit_code": int(event.get("exit_code", 0))}
        self._wind_up(event["time"], "shutdown")
        since, self._since_finished, self.excused_s = self._since_finished, None, 0.0
        if since and since[1] == self.steps + self.undone and not self.ending["exit_code"]:
            self.excused_s = self._badput_s["downtime"] - since[0]  # nothing was left to train
            self._charge("downtime", -self.excused_s)
        return None if self.ending["exit_code"] else self._close()

    def _wind_up(self, until: float, cause: str) -> None:
        self.stopped_at = until
        if self._gap_cause == "startup":
            self._faults.pending = []
        elif self._gap_cause == "other":
            self._gap_cause = cause
        if self._faults.pending:
            self._incident().causes += self._faults.causes()
        ended_well = self.ending is not None and not self.ending["exit_code"]
        self._settle(until, cause if ended_well else "repeated")

    def _lost(self, event: Event) -> None:
        self._faults.lost(event, self._seats is None or self._is_seated(event["worker"]))

    def _boost(self, event: Event) -> None:
        checked = {"workers": [int(worker) for worker in event["workers"]]}
        number(event["requested_speed"])
        if self.open is not None and event.get("reason") != "the job ended":
            self.open.requests.append(event | checked)

    def _power(self, event: Event) -> None:
        limits = zip(event["workers"], event["usual_w"], event["limit_w"], strict=True)
        ratios = {worker: number(now / usual) for worker, usual, now in limits if now > usual}
        for incident in self.incidents[-1:]:
            asked = {w for request in incident.requests for w in request["workers"]}
            if granted := [ratios[worker] for worker in ratios.keys() & asked]:
                incident.granted = max(incident.granted or 1.0, *granted)

    def _incident(self) -> Incident:
        if self.open is None:
            self.open = self._new_incident()
            self.incidents.append(self.open)
        self.open.faulted |= bool(self._faults.pending)
        return self.open

    def _new_incident(self) -> Incident:
        began = min((fault.began for fault in self._faults.pending), default=self.now)
        return Incident(max(began, self.now), self.next_step, self.degrees, self.stage_degrees)

    def _settle(self, until: float, before_fault: str = "") -> None:
        """Account for the time up to a moment that is no vote."""
        until = max(until, self.now)
        parts = [(self._gap_cause, until - self.now)]
        if self._faults.pending:
            parts, self._faults.pending = self._faults.split(self.now, until, before_fault), []
        for cause, seconds in parts:
            self._charge(cause, seconds)
        self.now = until

    def _undo(self, first: int) -> None:
        while self._indices and self._indices[-1] >= first:
            self._indices.pop()
            seconds = self._seconds.pop()
            self._productive_s -= seconds
            self._charge("repeated", seconds)
            self.tokens -= self._counts.pop()
            self.undone += 1
            if self.open is not None:
                self.open.lost_steps += 1

    def _charge(self, cause: str, seconds: float) -> None:
        self._badput_s[cause] += seconds
        if (incident := self.open) is None or cause in ("other", "shutdown"):
            return
        if cause != "startup" or incident.restart:
            incident.charge(cause, seconds)
