"""What the page is told of a run: all of it at first, and then what has changed."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ntp.goodput import text, words
from ntp.goodput.account import Account
from ntp.goodput.columns import Columns, pack_json
from ntp.goodput.curves import MOST_NAMES, Curves
from ntp.goodput.events import Event
from ntp.goodput.failures import Failure
from ntp.goodput.history import GridHistory
from ntp.goodput.incidents import Incident
from ntp.goodput.outages import Estimator
from ntp.goodput.reader import finite
from ntp.goodput.step_runs import StepRun
from ntp.goodput.workers import STATES

_SHOWN = {"start", "layout", "halt", "end", "power", "energy", "evaluation"}  # whoever they concern
_LONGEST_TEXT = 500
_MOST_MARKED = 512  # of an incident's workers
_GROUPS: dict[str, Callable[[Failure], Any]] = {
    "worker": lambda failure: failure.worker,
    "host": lambda failure: failure.device.host,
    "GPU": lambda failure: failure.device.uuid,
}


class Viewer(Account):
    """An account that also keeps the history that the page shows."""

    def __init__(self, log: Path) -> None:
        super().__init__(log)
        self.curves = Curves(self.ledger, self.workers)
        self.grid = GridHistory(self.ledger, self.workers)

    def view(
        self,
        estimator: Estimator | None = None,
        has: Mapping[str, int] | None = None,
        most_bytes: int | None = None,
    ) -> dict[str, Any]:
        """Times are in seconds from the first launch.

        `has` is an earlier view's. To stay within `most_bytes`, the script's figures are thinned.
        """
        has, curves, incidents = has or {}, self.curves, self.ledger.incidents_so_far()
        tables = {name: getattr(curves, name) for name in ("steps", "skipped", "undone")}
        tables |= {name: getattr(curves, name) for name in ("out", "boost_w", "power_w")}
        tables |= {f"e{index}": table for index, table in enumerate(curves.evaluations.values())}
        tables["changes"] = self.grid.changes
        metrics = {f"m{index}": table for index, table in enumerate(curves.metrics.values())}

        def pack(some: dict[str, Columns], stride: int = 1) -> dict[str, Any]:
            starts = {name: min(max(0, has.get(name, 0) - 1), len(some[name])) for name in some}
            return {name: table.pack(starts[name], stride) for name, table in some.items()}

        first = min(max(0, has.get("incidents", 0) - 2), len(incidents))  # which may have changed
        lists: dict[str, Any] = {
            "incidents": [self._incident(*x) for x in enumerate(incidents[first:], first)],
            "first_incident": first,
            "slowdowns": [round(x, 3) for x in self.slowdowns.seconds(len(incidents))],
            "launches": self.grid.launches,
            **self._hardware(),
        }
        if has.get("devices") != self.failures.device_changes:
            began, devices = self.ledger.began or 0.0, self.failures.devices.items()
            lists["devices"] = {w: [*x[:2], round(x.since - began, 3)] for w, x in devices}
        counts = {"incidents": len(incidents), "devices": self.failures.device_changes}
        view: dict[str, Any] = self._summary(estimator) | {
            "lists": pack_json(lists),
            "tables": pack(tables),
        }
        view["has"] = counts | {name: len(table) for name, table in (tables | metrics).items()}
        packed, stride = pack(metrics), 1
        if most_bytes is not None and metrics:
            room = max(most_bytes // 20, most_bytes - len(json.dumps(view)))
            while (size := len(json.dumps(packed))) > room:
                stride = max(4, stride * 2, int(stride * size / room))
                packed = pack(metrics, stride)
        view["tables"] |= packed
        return view

    def _note(self, event: Event) -> None:
        if event["event"] == "step":
            self.curves.add_steps([event], [self.ledger.now], [self.ledger.last_step_s])
            if self.grid.in_incident:
                self.grid.add_commit()
        elif self.ledger.began is not None and (self.workers.changed or event["event"] in _SHOWN):
            at = (finite(event.get("time")) or self.ledger.now) - self.ledger.began
            self.grid.add(event, at)
            self.curves.add(event, at)

    def _note_steps(self, run: StepRun) -> None:
        self.curves.add_steps(run.events, run.times, run.seconds)

    def _summary(self, estimator: Estimator | None) -> dict[str, Any]:
        report, ledger, curves = self.figures(), self.ledger, self.curves
        estimate = self.estimate(estimator)
        alerts = [
            *text.alerts(self, report),
            *((x, text.ERROR) for x in self.reader.problems()[:5]),
        ]
        return {
            "name": self.name,
            "began": ledger.began,
            "span": max(0.0, ledger.last_event_at - (ledger.began or 0.0)),
            "condition": text.condition(report),
            "running": bool(self.running) and ledger.began is not None,
            "ended": ledger.ending is not None,
            "vanished": self.vanished,
            "headline": text.headline(self, report),
            "alerts": [(alert[:_LONGEST_TEXT], level) for alert, level in alerts],
            "figures": list(text.figures(report)),
            "spent": text.spent(report),
            "slowdown": text.slowdown(report),
            "savings": estimate and text.savings(estimate),
            "restart": estimate and words.duration(estimate["restart_s"]),
            "saving": estimate and text.saving(estimate),
            "healthy_rate": report["healthy_tokens_per_s"],
            "simulated": self.workers.simulated,
            "states": STATES,
            "metrics": [name[:_LONGEST_TEXT] for name in curves.metrics],
            "evaluations": [name[:_LONGEST_TEXT] for name in curves.evaluations],
            "most_names": MOST_NAMES * curves.unplotted,
        }

    def _incident(self, index: int, incident: Incident) -> dict[str, Any]:
        moment, facts = self.grid.moment(index), incident.describe()
        return {
            "at": round(incident.time - (self.ledger.began or 0.0), 3),
            "until": round(moment.until, 3),
            "kind": "restart" if incident.restart else "fault" if incident.faulted else "pause",
            "cause": text.cause(facts)[:_LONGEST_TEXT],
            **{key: facts[key] for key in ("step", "lost_steps", "recovered")},
            **{key: round(facts[key], 6) for key in ("lost_s", "detect_s", "recover_s")},
            "moved": words.size(incident.moved_bytes),
            "degrees": words.differences(facts),
            "boost": facts["boost"] and text.boost(facts["boost"]),
            "workers": sorted(moment.lost or moment.others)[:_MOST_MARKED],
            "moment": [moment.launch, moment.changes, round(moment.at, 3)],
        }

    def _hardware(self) -> dict[str, Any]:
        failures, began = self.failures, self.ledger.began or 0.0
        numbers = {id(failure): number for number, failure in enumerate(failures.all)}

        def row(name: Any, own: list[Failure], sums: dict[str, Any]) -> dict[str, Any]:
            listed = [numbers[id(failure)] for failure in own]
            causes = text.causes(sums["causes"])[:_LONGEST_TEXT]
            return {"name": name, "out_s": round(sums["out_s"], 6), "causes": causes, "of": listed}

        hardware = {by: [row(*x) for x in failures.grouped(key)] for by, key in _GROUPS.items()}
        for worker in hardware["worker"]:
            worker["state"] = self.workers.state(worker["name"], self.vanished)
        each = [
            [
                round(x.time - began, 3),
                x.worker,
                x.cause,
                round(failures.out_s(x), 3),
                *x.device[:2],
            ]
            for x in failures.all
        ]
        return {"hardware": hardware, "failures": each}
