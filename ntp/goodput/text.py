"""A report in words, for the terminal and for the page."""

from collections.abc import Iterator
from typing import Any

from ntp.goodput import words
from ntp.goodput.account import Account
from ntp.goodput.outages import Estimator
from ntp.goodput.workers import LOST, QUARANTINED
from ntp.terminal import table

Report = dict[str, Any]
GOOD, NOTE, WARNING, ERROR = "good", "note", "warning", "error"
POLICIES = {"drop": "dropping the replica", "restart": "restarting"}
_COSTS = ("detect", "recover", "lost", "steps lost", "slower")
_MOST_INCIDENTS, _MOST_WORKERS = 50, 5
_PREEMPTED = 75
_MANY_SKIPPED = 0.05


def condition(report: Report) -> tuple[str, str]:
    """A word or two for how the job stands, and how grave that is."""
    if report["began"] is None:
        return "waiting for the job", NOTE
    if (end := report["end"]) is None:
        if report["running"] is None:
            return "not running here", WARNING
        return ("running", GOOD) if report["running"] else ("not running", ERROR)
    if end["exit_code"] in (0, _PREEMPTED):
        return ("preempted", WARNING) if end["exit_code"] else ("finished", GOOD)
    return ("stopped", WARNING) if end["exit_code"] > 128 else ("failed", ERROR)


def headline(account: Account, report: Report) -> str:
    workers = account.workers
    parts = [f"{words.shape(workers.replicas, workers.stages, workers.tp)} workers"]
    parts = parts[: bool(workers.size)]
    parts += [f"{words.count(report['steps'], 'step')} and {report['tokens']:,} tokens"]
    parts += [f"{report['launches']} launches"] * (report["launches"] > 1)
    return ", ".join(parts + ["paced devices"] * report["paced"])


def alerts(account: Account, report: Report) -> Iterator[tuple[str, str]]:
    """What must be plain at a glance, and how grave each is."""
    end, (word, level) = report["end"], condition(report)
    if end is not None and end["exit_code"]:
        reason, verb = words.in_one_line(str(end["reason"])), word if level == ERROR else "ended"
        yield f"The job {verb} with code {end['exit_code']}: {reason}", level
    elif account.vanished:
        yield (
            "The job is not running, and never logged its end: it was killed, its host died, or "
            "this is a copy of its folder.",
            level,
        )
    elif report["running"] is None:
        yield "The log has no end, and no job's lock is beside it, so it may be a copy.", level
    for incident in account.ledger.incidents_so_far()[-1:]:
        if not incident.recovered:
            yield (
                f"No step has committed since: {incident.cause}.",
                ERROR if incident.faulted else WARNING,
            )
    if skipped := report["skipped_steps"]:
        share = skipped / (commits := report["steps"] + report["lost_steps"])
        what = f"{skipped:,} of {words.count(commits, 'step')} ({share:.1%}) skipped the update"
        why = "the gradient was not finite, or no token was labelled"
        yield f"{what}: {why}.", ERROR if share >= _MANY_SKIPPED else WARNING
    counts = account.workers.counts()
    if out := [f"{words.count(counts[x], 'worker')} {x}" for x in (LOST, QUARANTINED) if counts[x]]:
        when = "When it ended" if end else "Now" if report["running"] else "At the log's last line"
        yield f"{when}: {', '.join(out)}.", WARNING


def figures(report: Report) -> Iterator[tuple[str, str, str]]:
    """Name, value and context of each that is known."""
    if report["goodput"] is not None:
        yield "goodput", f"{report['goodput']:.1%}", f"of {words.duration(report['wall_s'])}"
    if report["effective_goodput"] is not None:
        yield "effective goodput", f"{report['effective_goodput']:.1%}", "of the healthy rate"
    lost_s = sum(report["badput_s"].values())
    slower = f"and {words.in_unit(report['slowdown_s'], lost_s)} in slower steps"
    yield (
        "time lost",
        words.in_unit(lost_s, lost_s),
        slower if report["slowdown_s"] else "to all causes",
    )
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


def spent(report: Report) -> list[tuple[str, float, str, str]]:
    """Each cause, with its seconds, those in one unit, and its share of the wall time."""
    lost_s, wall_s = sum(report["badput_s"].values()), report["wall_s"] or 1
    rows = {"productive": report["productive_s"], **report["badput_s"]}
    return [(x, s, words.in_unit(s, lost_s), f"{s / wall_s:.1%}") for x, s in rows.items()]


def slowdown(report: Report) -> str:
    if not (seconds := report["slowdown_s"]):
        return ""
    amount = words.in_unit(seconds, sum(report["badput_s"].values()))
    return f"Of the productive time, {amount} went to slower steps while workers were out."


def savings(estimate: Report) -> list[tuple[str, float, str, str]]:
    """Each policy, with the seconds that it loses, those in one unit, and what ntp saved."""
    most_s = max(estimate["lost_s"], *(estimate[policy]["lost_s"] for policy in POLICIES))
    rows = [("ntp, measured", estimate["lost_s"], words.in_unit(estimate["lost_s"], most_s), "")]
    for policy, label in POLICIES.items():
        lost_s, saved_s = estimate[policy]["lost_s"], estimate[policy]["saved_s"]
        verdict = "ntp saved " if saved_s >= 0 else "ntp lost another "
        verdict += words.in_unit(abs(saved_s), most_s)
        rows.append((f"{label}, simulated", lost_s, words.in_unit(lost_s, most_s), verdict))
    return rows


def saving(estimate: Report) -> str:
    if estimate["save_s"] is None:
        return "No save has been timed, so the restarting job saves every step, for free."
    return f"A save stops the restarting job for {words.duration(estimate['save_s'])}."


def causes(counts: dict[str, int]) -> str:
    return "; ".join(cause + f" (x{count})" * (count > 1) for cause, count in counts.items())


def cause(incident: Report) -> str:
    return incident["cause"] + f"; from a {incident['restored']}" * bool(incident["restored"])


def boost(request: Report | None) -> str:
    if request is None:
        return "-"
    where = f"on {len(request['workers'])}{' (simulated)' * request['simulated']}"
    if request["power_ratio"] is not None:
        return f"{request['power_ratio'] - 1:+.0%} power {where}"
    verb = "would ask" if request["driver"] == "log" else "asked"
    return f"{verb} for {request['requested_speed'] - 1:+.0%} speed {where}"


def render(account: Account, estimator: Estimator | None = None) -> str:
    report = account.report(estimator, slice(-_MOST_INCIDENTS, None))
    title = f"{headline(account, report)}, began {words.date(report['began'] or 0)} UTC"
    lines = [f"{report['run']}: {title}; {condition(report)[0]}"]
    lines += [*(f"{level}: {alert}" for alert, level in alerts(account, report)), ""]
    lines += [f"{name:<18}{value:>12}  {context}" for name, value, context in figures(report)]
    lines += ["", *(f"{name:<18}{time:>12}  {share:>6}" for name, _, time, share in spent(report))]
    lines += filter(None, [slowdown(report)])
    if report["estimate"]:
        lines += ["", "Time lost to the same faults, as the simulator estimates it"]
        lines += table([(x, *rest) for x, _, *rest in savings(report["estimate"])], indent="")
        lines += [saving(report["estimate"])]
    lines += _workers(report["workers"])
    lines += _incidents(report, len(account.ledger.incidents_so_far()))
    return "\n".join(words.printable(line.rstrip()) for line in lines)


def _workers(workers: list[Report]) -> list[str]:
    if not (shown := workers[:_MOST_WORKERS]):
        return []
    title = f"{words.count(len(workers), 'worker')} failed"
    title += f"; these are the worst {len(shown)}, and --json has all" * (len(shown) < len(workers))
    places = [key for key in ("host", "uuid") if any(x[key] for x in shown)]
    most_s = max(x["out_s"] for x in shown)
    rows = [["worker", "failures", "out", "state", *places, "causes"]]
    for x in shown:
        sums = str(x["worker"]), str(x["failures"]), words.in_unit(x["out_s"], most_s), x["state"]
        rows.append([*sums, *(x[key] or "-" for key in places), causes(x["causes"])])
    return ["", title, *table(rows, text_column=len(rows[0]) - 1, indent="")]


def _incidents(report: Report, count: int) -> list[str]:
    if not (shown := report["incidents"]):
        return []
    title = words.count(count, "incident")
    title += f"; these are the last {len(shown)}, and --json has all" * (len(shown) < count)
    rows = [["UTC", "at", "step", *_COSTS, "moved", "degrees", "boost", "cause"]]
    for x in shown:
        when = words.date(x["time"]), words.clock(x["time"] - report["began"]), str(x["step"])
        detect, recover, lost = (f"{x[f'{key}_s']:,.2f} s" for key in ("detect", "recover", "lost"))
        costs = detect, recover if x["recovered"] else "not yet", lost, str(x["lost_steps"])
        done = words.size(x["moved_bytes"]), words.change(x), boost(x["boost"])
        rows.append([*when, *costs, f"{x['slowdown_s']:,.2f} s", *done, cause(x)])
    return ["", title, *table(rows, text_column=len(rows[0]) - 1, indent="")]
