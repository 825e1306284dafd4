"""A report in words, for the terminal and for the page."""

import time
from collections.abc import Iterator
from typing import Any

from ntp.goodput import words
from ntp.terminal import table

Report = dict[str, Any]
COLUMNS = ("at", "step", "detect", "recover", "lost", "steps lost", "moved", "degrees", "boost")
_MOST_INCIDENTS = 50


def headline(report: Report) -> str:
    end, began = report["end"], report["began"]
    state = "has not ended" if end is None else "finished"
    if end is not None and end["exit_code"]:
        reason = str(end["reason"]).partition("\n")[0]
        state = f"ended with code {end['exit_code']}: {reason}"
    parts = [f"{words.count(report['steps'], 'step')} and {report['tokens']:,} tokens"]
    parts += [f"{report['launches']} launches"] * (report["launches"] > 1)
    parts += ["paced devices"] * report["paced"]
    if began is not None and 0 <= began < 2**32:
        parts.append(time.strftime("began %Y-%m-%d %H:%M:%S UTC", time.gmtime(began)))
    return f"{', '.join(parts)}; {state}"


def figures(report: Report) -> Iterator[tuple[str, str, str]]:
    """Name, value and context of each that is known."""
    if report["goodput"] is not None:
        yield "goodput", f"{report['goodput']:.1%}", f"of {words.duration(report['wall_s'])}"
    if report["effective_goodput"] is not None:
        yield "effective goodput", f"{report['effective_goodput']:.1%}", "of the healthy rate"
    if report["tokens_per_s"] is not None:
        healthy = report["healthy_tokens_per_s"]
        context = "" if healthy is None else f"healthy: {words.amount(healthy)}"
        yield "tokens a second", words.amount(report["tokens_per_s"]), context
    if report["mfu"] is not None:
        yield "MFU", f"{report['mfu']:.1%}", "of the bf16 peak"
    lost, held = words.amount(report["gpu_hours_lost"]), words.amount(report["gpu_hours"])
    yield "GPU-hours lost", lost, f"of {held}"
    if joules := report["energy_j"]:
        context = f"{words.amount(report['tokens'] / joules)} tokens a joule"
        yield "energy", f"{words.amount(joules / 3.6e6)} kWh", context


def row(incident: Report, began: float) -> list[str]:
    """In the order of `COLUMNS`."""
    return [
        words.clock(incident["time"] - began),
        str(incident["step"]),
        words.duration(incident["detect_s"]),
        words.duration(incident["recover_s"]) if incident["recovered"] else "not yet",
        words.duration(incident["lost_s"]),
        str(incident["lost_steps"]),
        words.size(incident["moved_bytes"]),
        words.change(incident),
        _boost(incident["boost"]),
    ]


def cause(incident: Report) -> str:
    return incident["cause"] + f"; from a {incident['restored']}" * bool(incident["restored"])


def render(report: Report) -> str:
    lines = [f"{report['run']}: {headline(report)}", ""]
    lines += [f"{name:<18}{value:>12}  {context}" for name, value, context in figures(report)]
    lines.append("")
    for name, seconds in {"productive": report["productive_s"], **report["badput_s"]}.items():
        share = seconds / (report["wall_s"] or 1)
        lines.append(f"{name:<18}{words.duration(seconds):>12}  {share:>6.1%}")
    if incidents := report["incidents"]:
        shown = incidents[-_MOST_INCIDENTS:]
        lines += ["", words.count(len(incidents), "incident")]
        if len(shown) < len(incidents):
            lines[-1] += f"; these are the last {len(shown)}, and --json has all"
        rows = [[*COLUMNS, "cause"], *([*row(x, report["began"]), cause(x)] for x in shown)]
        lines += table(rows, text_column=len(COLUMNS), indent="")
    return "\n".join(words.printable(line.rstrip()) for line in lines)


def _boost(boost: Report | None) -> str:
    if boost is None:
        return "-"
    where = f"on {len(boost['workers'])}{' (simulated)' * boost['simulated']}"
    if boost["power_ratio"] is not None:
        return f"{boost['power_ratio'] - 1:+.0%} power {where}"
    verb = "would ask" if boost["driver"] == "log" else "asked"
    return f"{verb} for {boost['requested_speed'] - 1:+.0%} speed {where}"
