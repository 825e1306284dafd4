"""The result of `ntp experiment` and its figure: each policy's goodput, from its run's log."""

import itertools
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ntp.experiment.trial import Setup, TrialRun
from ntp.goodput.account import Account
from ntp.goodput.events import FILE_NAME, Event
from ntp.sim.plots import COLOURS
from ntp.sim.spec import LABELS

FORMAT = 1


class _RunProgress:
    """A run's committed tokens and productive time, as they stood after each event."""

    def __init__(self, folder: Path, ran: TrialRun, span_s: float) -> None:
        self._began, self._span_s = ran.began, span_s
        self.healthy: list[Event] = []  # the steps before the clock started
        self.points: list[tuple[float, int, float]] = []
        self._steps: dict[int, tuple[int, float]] = {0: (0, 0.0)}  # by the count of steps
        self._saved = 0
        self._account = Account(folder / FILE_NAME, self._on_event)
        self._account.read()
        self.report = self._account.report()
        if ran.stopped:
            self.points.append((max(point[0] for point in self.points), *self._steps[self._saved]))

    def _on_event(self, event: Event) -> None:
        ledger, at_s = self._account.ledger, event["time"] - self._began
        if at_s > self._span_s:
            return
        if event["event"] == "checkpoint":
            self._saved = event["step"]
        elif event["event"] in ("step", "layout"):
            self._steps[ledger.next_step] = ledger.tokens, ledger.productive_s
            self.points.append((at_s, ledger.tokens, ledger.productive_s))
            self.healthy += [event] * (at_s <= 0 and event["event"] == "step")

    def summary(self, rate: float) -> dict[str, Any]:
        """From the last commit before the clock started."""
        start = max(i for i, point in enumerate(self.points) if point[0] <= 0)
        (start_s, tokens, productive_s), last = self.points[start], self.points[-1]
        wall_s = self._span_s - start_s
        last = last if last[1] >= tokens else self.points[start]  # it went back to before that
        return {
            "effective_goodput": (last[1] - tokens) / (rate * wall_s),
            "goodput": (last[2] - productive_s) / wall_s,
            "tokens": last[1] - tokens,
            "lost_steps": self.report["lost_steps"],
            "launches": self.report["launches"],
            "over_time": [(at_s, count - tokens) for at_s, count, _ in self.points[start:]],
        }


def compare(setup: Setup, folder: Path, runs: dict[str, TrialRun]) -> dict[str, Any]:
    progress = {
        policy: _RunProgress(folder / policy, ran, setup.span_s) for policy, ran in runs.items()
    }
    pairs = [pair for c in progress.values() for pair in itertools.pairwise(c.healthy[1:])]
    step_s = statistics.median(b["time"] - a["time"] for a, b in pairs)
    rate = statistics.fmean(step["tokens"] for _, step in pairs) / step_s
    layout = setup.config.layout
    return {
        "format": FORMAT,
        "replicas": layout.replicas,
        **({"stages": layout.stages} if layout.stages > 1 else {}),
        "tp": layout.tp,
        "paced": setup.config.pace.sample_s is not None,
        "span_s": setup.span_s,
        "healthy_step_s": step_s,
        "healthy_tokens_per_s": rate,
        "outages": [
            {"workers": o.workers, "start_s": o.start_s, "duration_s": o.duration_s}
            for o in setup.outages
        ],
        "policies": {
            policy: {"began": runs[policy].began, **run.summary(rate)}
            for policy, run in progress.items()
        },
    }


def draw(result: dict[str, Any], title: str, path: Path) -> None:
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    figure.suptitle(title, fontsize="medium")
    left, right = figure.subplots(1, 2, width_ratios=(2, 1))
    span_s, policies = result["span_s"], result["policies"]
    for number, outage in enumerate(result["outages"]):
        length_s = span_s if outage["duration_s"] is None else outage["duration_s"]
        edges = outage["start_s"], outage["start_s"] + length_s
        left.axvspan(*edges, color="black", alpha=0.07, label=None if number else "workers out")
    healthy = [0, span_s * result["healthy_tokens_per_s"]]
    left.plot([0, span_s], healthy, "k:", linewidth=1, label="with no fault")
    for policy, summary in policies.items():
        times, tokens = zip(*summary["over_time"], (span_s, summary["tokens"]), strict=True)
        left.step(times, tokens, where="post", color=COLOURS[policy], label=LABELS[policy])
    left.set(xlabel="seconds", ylabel="committed tokens", xlim=(0, span_s))
    left.legend(fontsize="small")
    shares = [100 * summary["effective_goodput"] for summary in policies.values()]
    bars = right.barh([LABELS[p] for p in policies], shares, color=[COLOURS[p] for p in policies])
    right.bar_label(bars, fmt="%.1f", padding=3)
    right.invert_yaxis()
    right.set(xlabel="effective goodput, %", xlim=(0, 115))
    figure.savefig(path, dpi=110)
