"""`ntp experiment`"""

import argparse
import functools
import json
import math
from pathlib import Path
from typing import Any

from ntp.cli.parsers import USUAL, add_command
from ntp.config.rules import require, require_positive
from ntp.errors import UsageError
from ntp.terminal import say, table

_POLICIES = ("restart", "drop", "ntp", "boost")
_OWN_SETTINGS = (
    *("run.dir", "train.steps", "train.verify", "layout.spares", "layout.speeds", "faults.inject"),
    *("cluster.store", "cluster.node", "cluster.workers"),
    *("recovery.rejoin_after_s", "recovery.max_attempts"),
)
_EPILOG = """\
examples:
  ntp experiment runs/a layout.tp=4 pace.sample_s=0.1 --outage 5:10:20 --outage 2:40
  ntp experiment runs/b layout.tp=4 pace.sample_s=0.1 --every-s 30 --out-s 10 --seconds 120
  ntp experiment runs/c layout.tp=8 pace.sample_s=0.1 --trace fault_trace.json
  ntp experiment runs/d layout.stages=2 train.micro_batch=1 pace.sample_s=0.1 --outage 5:10:20

docs/experiments.md says what each policy does.
"""


def add_parser(commands: Any) -> None:
    purpose = "run the same faults against several recovery policies, on real processes"
    parser = add_command(commands, "experiment", _experiment, purpose, _EPILOG)
    add = parser.add_argument
    add("out", metavar="OUT", type=Path, help="a new or empty folder, for the runs and results")
    add("overrides", nargs="*", metavar="key=value", help="settings of `ntp train`")
    add("--seconds", type=float, default=60, help="of each run (default: %(default)s)")
    add("--policies", nargs="+", choices=_POLICIES, default=_POLICIES, help="default: all")
    add("--restart-waits", action="store_true", help="restart only when every worker is back")
    add("--json", action="store_true", help="print the result as JSON")
    faults = parser.add_argument_group("faults")
    add = faults.add_mutually_exclusive_group(required=True).add_argument
    add("--outage", action="append", metavar="WORKER:START_S[:OUT_S]", help="may be repeated")
    add("--every-s", type=float, metavar="S", help="at random, on average this far apart")
    add("--trace", type=Path, metavar="FILE", help="InfiniteHBD's, Bamboo's, or a CSV")
    add = faults.add_argument
    add("--out-s", type=float, metavar="S", help="each random outage's length (default: for good)")
    factor = "of a trace's time (default: a public trace fits the run, and a CSV is as written)"
    add("--compress", type=float, metavar="FACTOR", help=factor)
    add("--node-size", type=int, metavar="N", help="workers in a trace's node (default: layout.tp)")
    add("--seed", type=int, default=0, help=USUAL)


def _experiment(arguments: argparse.Namespace) -> None:
    from ntp.cli import operate
    from ntp.experiment.results import compare, draw
    from ntp.experiment.trial import Setup, Trial, TrialError
    from ntp.recipe.trainer import Recipe

    for key in {override.partition("=")[0].lstrip("+") for override in arguments.overrides}:
        if key in _OWN_SETTINGS:
            raise UsageError(f"An experiment cannot take {key}. Leave it out.")
    require_positive("--seconds", arguments.seconds)
    overrides = ("checkpoint.every=10", *arguments.overrides)
    config, out = Recipe().configure(overrides), arguments.out.resolve()
    outages = _outages(arguments, config.layout.workers, config.layout.tp)
    try:
        out.mkdir(parents=True, exist_ok=True)
        if any(out.iterdir()):
            raise UsageError(f"{out} is not empty. Name a new folder.")
    except OSError as error:
        raise UsageError(f"Cannot use {out}: {error.strerror}.") from None
    if "boost" in arguments.policies and not (config.pace.sample_s or config.power.is_real):
        say("warning: without pace.sample_s or a real power.driver, a boost changes nothing")
    restore = functools.partial(operate.request, drain=False)
    setup = Setup(config, overrides, outages, arguments.seconds, arguments.restart_waits, restore)
    runs = {}
    for policy in dict.fromkeys(arguments.policies):
        say(f"running {policy} for {arguments.seconds:g} s, in {out / policy}")
        try:
            runs[policy] = Trial(setup, policy, out / policy).run()
        except TrialError as error:
            say(f"error: {policy} is left out, as {error}")
    if runs:
        result = compare(setup, out, runs)
        (out / "results.json").write_text(json.dumps(result))
        draw(result, _title(result), out / "results.png")
        print(json.dumps(result) if arguments.json else _describe(result, out))
    if runs.keys() != set(arguments.policies):
        raise SystemExit(1)


def _outages(arguments: argparse.Namespace, workers: int, tp: int) -> tuple[Any, ...]:
    from ntp.outages import sources as o
    from ntp.outages.traces import read_trace

    span_s, seed = arguments.seconds, arguments.seed
    for name, needed in (("out_s", "every_s"), ("compress", "trace"), ("node_size", "trace")):
        if getattr(arguments, name) is not None and getattr(arguments, needed) is None:
            raise UsageError(f"--{name} goes with --{needed}.".replace("_", "-"))
    if arguments.outage:
        found = o.merged(o.Outage(*_listed(text, workers, span_s)) for text in arguments.outage)
    elif arguments.trace is None:
        require_positive("--every-s", arguments.every_s)
        require(0 <= (arguments.out_s or 0) < math.inf, "--out-s", arguments.out_s, "0 or more")
        rate = o.DAY_S / arguments.every_s / workers
        found = o.at_rate(workers, span_s, rate, [(1, arguments.out_s)], seed=seed)
    else:
        trace, node_size = read_trace(arguments.trace), arguments.node_size
        require_positive("--node-size", node_size := tp if node_size is None else node_size)
        fitted = trace.span_s / span_s if trace.fleet and trace.span_s else 1
        factor = fitted if arguments.compress is None else arguments.compress
        found = o.compress(o.place(trace, workers, node_size, seed=seed), factor)
    if not (found := o.window(found, 0, span_s)):
        raise UsageError(
            f"No fault falls in the {span_s:g} s of a run. Raise --seconds or --compress, or try "
            "another --seed."
        )
    return tuple(found)


def _listed(text: str, workers: int, span_s: float) -> tuple[float, float | None, tuple[int]]:
    try:
        worker, *times = text.split(":")
        start_s, *out_s = map(float, times)
        in_job = 0 <= int(worker) < workers and 0 <= start_s < span_s
        if in_job and len(out_s) < 2 and 0 <= sum(out_s) < math.inf:
            return start_s, out_s[0] if out_s else None, (int(worker),)
    except ValueError:
        pass
    raise UsageError(
        f"--outage {text} is not valid. Give WORKER:START_S:OUT_S, with a worker from 0 to "
        f"{workers - 1} and a start before --seconds={span_s:g}. With no OUT_S it is out for good."
    )


def _title(result: dict[str, Any]) -> str:
    from ntp.goodput import words

    kind, count = "paced " * result["paced"], len(result["outages"])
    workers = words.shape(result["replicas"], result.get("stages", 1), result["tp"])
    shape = f"{workers} {kind}workers for {result['span_s']:g} s"
    outages = f"{count} outage{'s' * (count > 1)}"
    return f"{shape}, with {outages}; a healthy step takes {result['healthy_step_s']:.2f} s"


def _describe(result: dict[str, Any], out: Path) -> str:
    from ntp.sim.spec import LABELS

    rows = [["policy", "effective goodput", "goodput", "tokens", "steps undone", "launches"]]
    cells = "{effective_goodput:.1%} {goodput:.1%} {tokens:,} {lost_steps} {launches}"
    rows += [[LABELS[p], *cells.format_map(s).split()] for p, s in result["policies"].items()]
    return "\n".join([_title(result), *table(rows), f"The plot is {out / 'results.png'}"])
