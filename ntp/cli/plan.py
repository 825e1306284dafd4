"""`ntp plan`"""

import argparse
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ntp.cli.parsers import USUAL, add_command
from ntp.config.gpus import GPUS
from ntp.terminal import table

_EPILOG = """\
models: tiny, small, 1b, llama3-8b, qwen2.5-32b, llama3-70b, llama3-405b, paper-480b

examples:
  ntp plan llama3-8b --gpu h100 --replicas 2 --tp 8 --lose 11
  ntp plan llama3-405b --gpu gb200 --replicas 16 --lose 72-75
  ntp plan path/to/config.json --lose 3,12 --json

docs/planning.md explains the figures.
"""
_MAX_WORKERS = 1 << 17
_MOST_SHOWN = 4  # damaged replicas


def add_parser(commands: Any) -> None:
    purpose = "show the layout after some workers are lost, and its cost, without running it"
    parser = add_command(commands, "plan", _plan, purpose, _EPILOG)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a preset, or a Hugging Face config.json or its folder")
    types = f"{', '.join(GPUS)}; {USUAL}"
    add("--gpu", type=str.lower, choices=GPUS, default="h100", metavar="TYPE", help=types)
    add("--replicas", type=int, default=2, metavar="N", help=USUAL)
    add("--tp", type=int, metavar="N", help="a healthy replica's degree; default: the GPU's domain")
    add("--lose", nargs="+", action="extend", metavar="WORKERS", help="as in 11, 3,12 or 8-15")
    add("--dtype", choices=("float32", "bfloat16"), default="bfloat16", help=f"of weights; {USUAL}")
    add("--local-batch", type=int, default=8, metavar="N", help=f"samples a replica; {USUAL}")
    add("--batch-policy", choices=("keep", "shrink"), default="keep", help=USUAL)
    power = f"the most that a boosted domain may draw; {USUAL}"
    add("--power", type=float, default=1.3, metavar="RATIO", help=power)
    add("--json", action="store_true", help="print the result as JSON, with every unit's holder")


def _plan(arguments: argparse.Namespace) -> None:
    from ntp.config.hardware import PowerConfig
    from ntp.config.settings import MAX_TP, BatchConfig, Config, LayoutConfig
    from ntp.outages.tables import parse_workers
    from ntp.sim.catalogue import find_model
    from ntp.sim.cluster import within
    from ntp.sim.plan import plan

    gpu, power = GPUS[arguments.gpu], arguments.power
    tp = gpu.domain if arguments.tp is None else arguments.tp
    within("--tp", tp, 1, MAX_TP)
    within("--replicas", arguments.replicas, 1, _MAX_WORKERS // tp)
    within("--local-batch", arguments.local_batch, 1, 1 << 16)
    within("--power", power, 1, 10)
    config = Config(
        layout=LayoutConfig(arguments.replicas, tp),
        batch=BatchConfig(arguments.batch_policy),
        power=PowerConfig(max_ratio=power, budget_ratio=power),
    )
    lost = parse_workers(",".join(arguments.lose or ()))
    batch = arguments.local_batch * arguments.replicas
    result = plan(find_model(arguments.model), gpu, config, batch, arguments.dtype, lost)
    result = {"model": arguments.model, "dtype": arguments.dtype, "power": power, **result}
    print(json.dumps(result) if arguments.json else "\n".join(describe(result)))


def describe(result: dict[str, Any]) -> Iterator[str]:
    columns, damaged, rates = result["columns"], result["damaged"], result["throughput"]
    yield (
        f"{result['model']}: {_size(result['params'], 'KMBT')} parameters in {result['dtype']} "
        f"with AdamW, as {len(result['degrees'])} x {len(columns)} {result['gpu']} GPUs of "
        f"{_bytes(result['limit_bytes'])}."
    )
    yield "Computed, not measured. Memory leaves out activations; counts are for a layer."
    yield from ("", "A healthy replica:", *_holders(columns, "column"))
    for replica in damaged[:_MOST_SHOWN]:
        yield ""
        if replica["parked"]:
            yield f"Replica {replica['replica']} is parked: it has {replica['parked']}."
            continue
        yield f"Replica {replica['replica']} goes on at degree {replica['degree']}:"
        yield from _holders(replica["workers"], "worker")
        ratio = replica["power_to_hide"]
        yield f"Its memory peaks at {_bytes(replica['peak_bytes'])} during the transfer."
        yield (
            f"A sample takes it {replica['cost']:.3f} times as long, so it gets "
            f"{replica['samples']} of {sum(result['samples'])}."
        )
        if ratio > 1:
            watts = ratio * result["power_w"]
            yield f"To hide that takes {ratio:.2f} times the power: {watts:.0f} W a GPU."
    if len(damaged) > _MOST_SHOWN:
        yield from ("", f"--json has {len(damaged) - _MOST_SHOWN} more damaged replicas.")
    if not damaged:
        yield from ("", "No worker is lost. Name some with --lose.")
        return
    yield ""
    if result["restored"]:
        yield "The last copy of some unit is lost: the job goes back to a snapshot or checkpoint."
    elif result["moved_bytes"]:
        yield (
            f"{_bytes(result['moved_bytes'])} move, in {result['transfer_s']:.3g} s, under the "
            f"next step; the weights, which it waits for, in {result['weights_s']:.3g} s."
        )
    yield (
        f"Throughput: {rates['ntp']:.1%} of the healthy job's; {rates['boost']:.1%} with a boost "
        f"of up to {result['power']:g}; {rates['drop']:.1%} if damaged replicas were dropped."
    )


def _holders(holders: Sequence[dict[str, Any]], name: str) -> list[str]:
    """A table of what each worker or column holds. Neighbours with equal counts share a row."""
    rows: list[tuple[list[dict[str, Any]], dict[str, str]]] = []
    for holder in holders:
        counts: dict[str, list[int]] = {}
        for space, items in holder["holds"].items():
            kind = "KV heads" if space.endswith("KV heads") else space.rpartition(" ")[2]
            kind = "shared channels" if "shared_experts" in space else kind
            kind = kind.replace("rows", "vocabulary")
            counts.setdefault(kind, []).append(sum(stop - start for start, stop in items))
        del counts["replicated"]
        cells = {kind: _span(n, "{:,}".format) for kind, n in counts.items()}
        if rows and rows[-1][1] == cells and rows[-1][0][-1]["worker"] == holder["worker"] - 1:
            rows[-1][0].append(holder)
        else:
            rows.append(([holder], cells))
    sizes = {"memory": "memory_bytes"}
    if name == "worker":
        sizes["receives"] = "received_bytes"
    lines = [[name, *rows[0][1], *sizes]]
    for group, cells in rows:
        who = _span((holder["worker"] for holder in group), str)
        most = [_bytes(max(holder[key] for holder in group)) for key in sizes.values()]
        lines.append([who, *cells.values(), *most])
    return table(lines)


def _span(values: Iterable[int], show: Any) -> str:
    ordered = sorted(values)
    return "-".join(dict.fromkeys(map(show, (ordered[0], ordered[-1]))))


def _size(value: float, units: Sequence[str]) -> str:
    power = min(len(units), max(1, (len(str(round(value * 1.0005))) - 1) // 3))
    return f"{value / 1000**power:.3g}{units[power - 1]}"


def _bytes(value: int) -> str:
    return _size(value, (" kB", " MB", " GB", " TB", " PB"))
