"""`ntp simulate`"""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from ntp.cli.parsers import USUAL, add_command
from ntp.config.gpus import GPUS
from ntp.errors import UsageError
from ntp.terminal import table

_EPILOG = """\
presets: a100, h100, h200, b200, gb200-nvl72, gb300-nvl72, paper

examples:
  ntp simulate gb200-nvl72 --plot goodput.png
  ntp simulate gb300-nvl72 --tp 64 --spares 8 --trace fault_trace.json
  ntp simulate paper --down 0.1% 0.2% 0.4% --plot paper.png

docs/planning.md has the defaults, and what the simulation assumes.
"""
_DAYS = 15.0


def add_parser(commands: Any) -> None:
    purpose = "predict a cluster's goodput under four recovery policies"
    parser = add_command(commands, "simulate", _simulate, purpose, _EPILOG)
    parser.add_argument("preset", nargs="?", default="gb200-nvl72", help=USUAL)
    title = "the cluster and the job, where they differ from the preset's"
    add = parser.add_argument_group(title).add_argument
    add("--gpu", type=str.lower, choices=GPUS, metavar="TYPE", help=", ".join(GPUS))
    add("--gpus", type=int, metavar="N", help="rounded down to whole replicas")
    add("--model", help="a preset, or a Hugging Face config.json or its folder")
    add("--tp", type=int, metavar="N", help="a healthy stage's degree")
    add("--spares", type=int, metavar="N", help="GPUs that stand by in each domain")
    add("--spare-domains", type=int, nargs="+", default=[0], metavar="N", help="beyond --gpus")
    add("--stages", type=int, metavar="N", help="pipeline stages in a replica, each in a domain")
    add("--dtype", choices=("float32", "bfloat16"), help="of the weights")
    add("--local-batch", type=int, metavar="N", help="a healthy replica's samples in a step")
    add("--seq-len", type=int, metavar="N", help="tokens in a sample")
    add("--batch-policy", choices=("keep", "shrink"), help="as the setting batch.policy")
    add("--power", type=float, metavar="RATIO", help="the most that a boosted domain may draw")
    add = parser.add_argument_group("costs").add_argument
    add("--step-s", type=float, metavar="S", help="a healthy step")
    add("--stall-s", type=float, metavar="S", help="from a fault to the next try, with no restart")
    add("--restart-s", type=float, metavar="S", help="from a fault to a restarted job's first step")
    add("--save-s", type=float, metavar="S", help="the pause for a checkpoint")
    add("--checkpoint-every", type=int, metavar="STEPS", help="0 for never")
    faults = parser.add_argument_group("faults (default: at Llama 3's rate)")
    add = faults.add_mutually_exclusive_group().add_argument
    add("--rate", type=float, nargs="+", metavar="R", help="faults a GPU-day")
    add("--down", type=fraction, nargs="+", metavar="PART", help="of the GPUs, as 0.004 or 0.4%%")
    add("--trace", type=Path, metavar="FILE", help="InfiniteHBD's, Bamboo's, or a CSV")
    faults.add_argument("--repair-h", type=float, metavar="H", help="hours that each repair takes")
    parser.add_argument("--days", type=float, help="default: 15, or a shorter public trace's")
    parser.add_argument("--runs", type=int, default=20, help=USUAL)
    parser.add_argument("--seed", type=int, default=0, help=USUAL)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="write a .png, .svg or .pdf")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def fraction(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def _simulate(arguments: argparse.Namespace) -> None:
    from ntp.sim.cluster import MAX_GPUS, PRESETS, within
    from ntp.sim.study import Study

    if (preset := PRESETS.get(arguments.preset.lower())) is None:
        raise UsageError(
            f"There is no preset {arguments.preset}. Choose from {', '.join(PRESETS)}."
        )
    given = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(preset)}
    cluster = dataclasses.replace(preset, **{k: v for k, v in given.items() if v is not None})
    cluster.validate()
    within("--runs", arguments.runs, 1, 1000)
    within("--days", arguments.days, 1e-4, 3650)
    for count in arguments.spare_domains:
        within("--spare-domains", count, 0, MAX_GPUS // cluster.domain)
    plot = arguments.plot
    if plot and (plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise UsageError(f"--plot {plot} must be a .png, .svg or .pdf in a folder that exists.")
    sources, span_s = _sources(arguments, GPUS[cluster.gpu].node)
    if len(sources) > 1 and len(arguments.spare_domains) > 1:
        raise UsageError("Give several values to --spare-domains or to the faults, but not both.")
    study = Study(cluster, span_s, arguments.runs, arguments.seed)
    cases = [study.case(source, n) for source in sources for n in arguments.spare_domains]
    result = {**study.setup(), "cases": cases}
    print(json.dumps(result) if arguments.json else describe(result), flush=True)
    if plot:
        from ntp.sim.plots import draw

        try:
            draw(result, _title(result), plot)
        except OSError as error:
            raise UsageError(f"Cannot write {plot}: {error.strerror}.") from None


def _sources(arguments: argparse.Namespace, node_size: int) -> tuple[list[Any], float]:
    from ntp.outages.sources import DAY_S, LLAMA3_PER_GPU_DAY, PAPER_REPAIRS
    from ntp.outages.traces import read_trace
    from ntp.sim.cluster import within
    from ntp.sim.study import rate_for, steady, traced

    span_s = (arguments.days or _DAYS) * DAY_S
    if arguments.trace is not None:
        if arguments.repair_h is not None:
            raise UsageError("A trace has repairs of its own: leave out --repair-h.")
        trace = read_trace(arguments.trace)
        if trace.fleet and trace.span_s < span_s:
            if arguments.days or not trace.span_s:
                days = trace.span_s / DAY_S
                raise UsageError(f"The trace covers only {days:.3g} days. Lower --days.")
            span_s = trace.span_s
        return [traced(trace, node_size)], span_s
    within("--repair-h", arguments.repair_h, 1e-3, 87_600)
    repairs = [(1.0, arguments.repair_h * 3600)] if arguments.repair_h else PAPER_REPAIRS
    for down in arguments.down or ():
        within("--down", down, 0, 0.5)
    for rate in arguments.rate or ():
        within("--rate", rate, 0, 1000)
    rates = arguments.rate or [rate_for(down, repairs) for down in arguments.down or ()]
    return [steady(rate, repairs) for rate in rates or [LLAMA3_PER_GPU_DAY]], span_s


def _title(result: dict[str, Any]) -> str:
    shape = "{replicas:,} replicas of degree {tp}".format_map(result)
    staged = result["stages"] > 1
    shape += " in {stages} stages with a bubble of {bubble:.0%}".format_map(result) * staged
    shape += f", each{' stage' * staged} in a domain of {result['tp'] + result['spares']}"
    shape += f" with {result['spares']} spare" * bool(result["spares"])
    return "Simulated: {model} on {gpus:,} {gpu} GPUs, as {0}".format(shape, **result)


def describe(result: dict[str, Any]) -> str:
    from ntp.sim.spec import LABELS

    def percent(point: dict[str, Any]) -> str:
        spread = "" if point["low"] is None else " ({low:.1%} to {high:.1%})".format_map(point)
        return f"{point['mean']:.1%}{spread.replace('%', '')}"

    lines = [
        f"{_title(result)}.",
        "Batch policy {batch_policy}, {local_batch} samples a replica, boosts up to {power:g} x "
        "{power_w:g} W.".format_map(result),
        "Assumed: a step takes {step_s:.3g} s, a stall {stall_s:.3g} s, a restart {restart_s:g} s "
        "and a save {save_s:g} s.".format_map(result),
        "Means of {runs} x {days:.3g} days, with 95% confidence intervals.".format_map(result),
    ]
    for case in result["cases"]:
        spares = f"; {case['spare_domains']} spare domains" * bool(case["spare_domains"])
        faults = f"{case['faults']:,.0f} faults a run; {case['down']:.2%} of GPUs down"
        lines += ["", faults + spares]
        owned = ["per GPU owned"] * bool(spares or result["spares"])
        rows = [["policy", "effective goodput", *owned, "goodput", "throughput"]]
        for policy, summary in case["policies"].items():
            keys = ["per_gpu_owned"] * len(owned) + ["goodput", "throughput"]
            others = [f"{summary[key]['mean']:.1%}" for key in keys]
            rows.append([LABELS[policy], percent(summary["effective_goodput"]), *others])
        lines += table(rows)
    return "\n".join(lines)
