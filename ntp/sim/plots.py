"""The figure of `ntp simulate`."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ntp.sim.spec import LABELS

COLOURS = {"restart": "#777777", "drop": "#d55e00", "ntp": "#0072b2", "boost": "#009e73"}
_LOSSES = {
    "slowdown": "#e69f00",
    "recovery": "#cc79a7",
    "repeated": "#56b4e9",
    "checkpoint": "#bbbbbb",
    "downtime": "#333333",
}


def draw(result: dict[str, Any], title: str, path: Path) -> None:
    """For several cases, goodput across them; for one, throughput over time. And the losses."""
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    figure.suptitle(title, parse_math=False, wrap=True, fontsize="medium")
    left, right = figure.subplots(1, 2)
    cases = result["cases"]
    if len(cases) == 1:
        _over_time(left, cases[0], result["days"])
    else:
        _across(left, cases)
    left.legend(fontsize="small")
    left.grid(alpha=0.3)
    _losses(right, cases[-1], last=len(cases) > 1)
    figure.savefig(path, dpi=110)


def _band(axes: Axes, xs: list[float], points: list[Any], policy: str, marker: str = "") -> None:
    means, lows, highs = (
        [100 * (point["mean"] if point[key] is None else point[key]) for point in points]
        for key in ("mean", "low", "high")
    )
    axes.plot(xs, means, color=COLOURS[policy], label=LABELS[policy], marker=marker)
    axes.fill_between(xs, lows, highs, color=COLOURS[policy], alpha=0.2, linewidth=0)


def _over_time(axes: Axes, case: dict[str, Any], days: float) -> None:
    for policy, summary in case["policies"].items():
        points = summary["over_time"]
        _band(axes, [(i + 0.5) * days / len(points) for i in range(len(points))], points, policy)
    axes.set(xlabel="days", ylabel="% of the healthy rate", xlim=(0, days))
    axes.set_title("Throughput while it trains, with 95% intervals", fontsize="medium")


def _across(axes: Axes, cases: list[dict[str, Any]]) -> None:
    spares = len({case["spare_domains"] for case in cases}) > 1
    cases = sorted(cases, key=lambda case: case["spare_domains" if spares else "down"])
    xs = [case["spare_domains"] if spares else 100 * case["down"] for case in cases]
    for policy in LABELS:
        points = [case["policies"][policy]["effective_goodput"] for case in cases]
        _band(axes, xs, points, policy, marker="o")
    axes.set(xlabel="spare domains" if spares else "% of GPUs down", ylabel="%")
    axes.set_title("Effective goodput, with 95% intervals", fontsize="medium")


def _losses(axes: Axes, case: dict[str, Any], last: bool) -> None:
    names, summaries = [LABELS[policy] for policy in case["policies"]], case["policies"].values()
    totals = [0.0] * len(names)
    for cause, colour in _LOSSES.items():
        widths = [100 * summary["lost"][cause] for summary in summaries]
        if any(widths):
            axes.barh(names, widths, left=totals, color=colour, label=cause)
        totals = [total + width for total, width in zip(totals, widths, strict=True)]
    for name, summary in zip(names, summaries, strict=True):
        point = summary["effective_goodput"]
        if point["low"] is not None:
            mean, low, high = point["mean"], point["low"], point["high"]
            errors = [[100 * (high - mean)], [100 * (mean - low)]]
            axes.errorbar([100 * (1 - mean)], [name], xerr=errors, color="black", capsize=4)
    axes.invert_yaxis()
    lowest = min(s["effective_goodput"]["low"] or s["effective_goodput"]["mean"] for s in summaries)
    axes.set(xlabel="% of the time", xlim=(0, 115 * (1 - lowest) or 1))
    where = f" at {case['down']:.2%} down, {case['spare_domains']} spare domains" if last else ""
    axes.set_title(f"What is lost{where}", fontsize="medium")
    if any(totals):
        axes.legend(fontsize="small", loc="best")
