"""The figure of `ntp experiment`."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ntp.sim.plots import COLOURS
from ntp.sim.spec import LABELS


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
