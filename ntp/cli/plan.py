"""`ntp plan`"""

import argparse
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ntp.cli.parsers import USUAL, add_command
from ntp.config.gpus import GPUS
from ntp.errors import UsageError
from ntp.terminal import table

if TYPE_CHECKING:
    from ntp.sim.sizing import Workload

_EPILOG = """\
models: tiny, small, 1b, llama3-8b, qwen2.5-32b, llama3-70b, llama3-405b, paper-480b

examples:
  ntp plan llama3-8b --gpu h100 --replicas 2 --tp 8 --lose 11
  ntp plan llama3-70b --stages 4 --seq-len 8192 --checkpointing --lose 11
  ntp plan llama3-70b --gpu h200 --gpus 128 --seq-len 8192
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
    add("--gpus", type=int, metavar="N", help="find the fastest layouts that fit one GPU short")
    add("--replicas", type=int, metavar="N", help="default: 2")
    add("--stages", type=int, metavar="N", help="pipeline stages in a replica; default: 1")
    add("--tp", type=int, metavar="N", help="a healthy stage's degree; default: the GPU's domain")
    add("--lose", nargs="+", action="extend", metavar="WORKERS", help="as in 11, 3,12 or 8-15")
    add("--dtype", choices=("float32", "bfloat16"), default="bfloat16", help=f"of weights; {USUAL}")
    add("--seq-len", type=int, metavar="N", help="tokens in a sample; with it, activations count")
    add("--micro-batch", type=int, default=1, metavar="N", help=f"samples in a pass; {USUAL}")
    add("--checkpointing", action="store_true", help="recompute each layer's activations")
    cheap = "recompute only the results of norms and activation functions"
    add("--selective-recomputation", action="store_true", help=cheap)
    add("--sequence-parallel", action="store_true", help="split the tokens between blocks")
    adapters = "train only adapters on the layers' projections, of rank 16 unless one is given"
    add("--lora", type=int, nargs="?", const=16, metavar="RANK", help=adapters)
    add("--state-copies", type=int, metavar="N", help="of the optimizer state; default: all")
    add("--local-batch", type=int, metavar="N", help="samples a replica; default: 8 micro-batches")
    add("--batch-policy", choices=("keep", "shrink"), default="keep", help=USUAL)
    power = f"the most that a boosted domain may draw; {USUAL}"
    add("--power", type=float, default=1.3, metavar="RATIO", help=power)
    add("--json", action="store_true", help="print the result as JSON, with every unit's holder")


def _plan(arguments: argparse.Namespace) -> None:
    from ntp.config.hardware import PowerConfig
    from ntp.config.settings import BatchConfig, Config, LayoutConfig
    from ntp.outages.tables import parse_workers
    from ntp.sim.cluster import within
    from ntp.sim.plan import plan
    from ntp.sim.search import SAVINGS, too_large

    work, power = _workload(arguments), arguments.power
    facts = {"model": arguments.model, "dtype": work.dtype, "power": power}
    facts |= {key: getattr(work, key) for key in ("seq_len", "micro_batch", *SAVINGS)}
    facts |= {"lora": work.model.lora, "state_copies": work.state_copies}
    facts |= {"params_beside": work.model.beside}
    if arguments.gpus is not None:
        return _search(arguments, work, facts)
    tp, stages = arguments.tp or work.gpu.domain, arguments.stages or 1
    within("--replicas", arguments.replicas, 1, _MAX_WORKERS // (tp * stages))
    config = Config(
        layout=LayoutConfig(arguments.replicas or 2, tp, stages=stages),
        batch=BatchConfig(arguments.batch_policy),
        power=PowerConfig(max_ratio=power, budget_ratio=power),
    )
    result = facts | plan(work, config, parse_workers(",".join(arguments.lose or ())))
    if arguments.json:
        print(json.dumps(result))
        # Programs that ask about one stage's weights and state alone may rely on the exit status.
        if (
            arguments.stages
            or work.seq_len
            or work.model.lora
            or work.state_copies
            or work.sequence_parallel
        ):
            return None
    if result["healthy_bytes"] > result["limit_bytes"]:
        raise UsageError(f"{too_large(work, config, result['healthy_bytes'])} {result['advice']}")
    if not any(result["degrees"]):
        raise UsageError(f"The job would stop. {_shortfall(result)}")
    if not arguments.json:
        print("\n".join(describe(result)))


def _shortfall(result: dict[str, Any]) -> str:
    return f"With none parked a GPU would need {_bytes(result['need_bytes'])}. {result['advice']}"


def _workload(arguments: argparse.Namespace) -> "Workload":
    from ntp.config.settings import MAX_TP
    from ntp.sim.catalogue import find_model
    from ntp.sim.cluster import within
    from ntp.sim.sizing import Workload, check_shape

    within("--gpus", arguments.gpus, 2, _MAX_WORKERS)
    within("--tp", arguments.tp, 1, MAX_TP)
    within("--stages", arguments.stages, 1, _MAX_WORKERS)
    within("--seq-len", arguments.seq_len, 1, 1 << 24)
    within("--local-batch", arguments.local_batch, 1, 1 << 16)
    within("--micro-batch", arguments.micro_batch, 1, 1 << 16)
    within("--lora", arguments.lora, 1, 1 << 12)
    within("--state-copies", arguments.state_copies, 1, _MAX_WORKERS)
    within("--power", arguments.power, 1, 10)
    work = Workload(
        replace(find_model(arguments.model), lora=arguments.lora or 0),
        GPUS[arguments.gpu],
        arguments.dtype,
        arguments.local_batch or 8 * arguments.micro_batch,
        arguments.seq_len,
        arguments.micro_batch,
        arguments.checkpointing,
        state_copies=arguments.state_copies,
        sequence_parallel=arguments.sequence_parallel,
        selective_recomputation=arguments.selective_recomputation,
    )
    check_shape(work, arguments.tp or 1, arguments.stages or 1)
    return work


def _search(arguments: argparse.Namespace, work: "Workload", facts: dict[str, Any]) -> None:
    from ntp.sim.search import RESERVE, SAVINGS, flag, none_found, search

    if arguments.lose:
        raise UsageError("--gpus tries a loss in every stage itself. Leave out --lose or --gpus.")
    gpus, policy, gpu = arguments.gpus, arguments.batch_policy, work.gpu
    layouts = search(work, gpus, policy, arguments.tp, arguments.stages, arguments.replicas)
    advice = None if layouts else none_found(work, gpus, policy)
    facts |= {"params": work.model.params, "gpu": gpu.name, "limit_bytes": int(gpu.memory_bytes)}
    result = facts | {"gpus": gpus, "fits": bool(layouts), "advice": advice, "layouts": layouts}
    if arguments.json:
        return print(json.dumps(result))
    if advice:
        raise UsageError(advice)
    rows = [["flags", "one GPU short", "speed"]]
    for layout in layouts:
        flags = "--replicas {replicas} --stages {stages} --tp {tp}".format_map(layout)
        flags += "".join(f" {flag(name)}" for name in SAVINGS if layout[name])
        flags += f" --state-copies {layout['state_copies']}" * bool(layout["state_copies"])
        rows.append([flags, _bytes(layout["need_bytes"]), f"{layout['speed']:.0%}"])
    title = (
        f"The fastest layouts that fit one GPU short, with {RESERVE:.0%} of the memory to spare:"
    )
    lines = [*_heading(result, f"on {gpus:,}"), "", title, *table(rows)]
    if any(layout["replicas"] == 1 for layout in layouts):
        lines += ["", "With one replica, a loss sends the job back to a snapshot or checkpoint."]
    print("\n".join(lines))


def _heading(result: dict[str, Any], where: str) -> Iterator[str]:
    from ntp.sim.models import DTYPES

    weight, _, kept = DTYPES[result["dtype"]]
    adapters = f" on adapters of rank {result['lora']}" * bool(result["lora"])
    yield (
        f"{result['model']}: {_size(result['params'], 'KMBT')} parameters in {result['dtype']} "
        f"with AdamW{adapters}, {where} {result['gpu']} GPUs of {_bytes(result['limit_bytes'])}."
    )
    if beside := result["params_beside"]:
        yield (
            f"That is its language model. Every GPU also holds the other {_size(beside, 'KMBT')}, "
            f"such as a vision tower: {_bytes(beside * kept)} more, or {_bytes(beside * weight)} "
            "if they are frozen."
        )
    if result["seq_len"] is None:
        yield "Computed, not measured. Memory leaves out activations: --seq-len counts them."
    else:
        passes = "{micro_batch} x {seq_len:,} tokens".format_map(result)
        recomputed = ", partly recomputed" * result["selective_recomputation"]
        recomputed = ", recomputed" if result["checkpointing"] else recomputed
        recomputed = ", split" * result["sequence_parallel"] + recomputed
        yield f"Computed, not measured. Memory has the activations of {passes} a pass{recomputed}."


def describe(result: dict[str, Any]) -> Iterator[str]:
    damaged, rates, layers = result["damaged"], result["throughput"], result["stage_layers"]
    staged = len(layers) > 1
    shape = [len(result["degrees"]), *[len(layers)] * staged, result["tp"]]
    yield from _heading(result, f"as {' x '.join(map(str, shape))}")
    if staged:
        yield (
            f"Its stages have {', '.join(map(str, layers))} layers. Under 1F1B each idles for "
            f"{result['bubble']:.0%} of its work; a larger --local-batch lowers that."
        )
    yield from ("", "A healthy replica, with counts for a layer:")
    yield from _holders(result["columns"], "column", staged)
    for replica in damaged[:_MOST_SHOWN]:
        yield ""
        if replica["parked"]:
            yield f"Replica {replica['replica']} is parked: it has {replica['parked']}."
            continue
        degrees = ", ".join(map(str, result["stage_degrees"][replica["replica"]]))
        yield f"Replica {replica['replica']} goes on at degree{'s' * staged} {degrees}:"
        yield from _holders(replica["workers"], "worker", staged)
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
    if not result["fits"]:
        yield _shortfall(result)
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


def _holders(holders: Sequence[dict[str, Any]], name: str, staged: bool) -> list[str]:
    """A table of what each worker or column holds. Neighbours with equal counts share a row."""
    rows: list[tuple[list[dict[str, Any]], dict[str, str]]] = []
    for holder in holders:
        counts: dict[str, list[int]] = {}
        for space, items in holder["holds"].items():
            if not space.startswith("replicated"):
                counts.setdefault(_kind(space), []).append(sum(b - a for a, b in items))
        cells = {"stage": str(holder["stage"])} if staged else {}
        cells |= {kind: _span(n, "{:,}".format) for kind, n in counts.items()}
        if rows and rows[-1][1] == cells and rows[-1][0][-1]["worker"] == holder["worker"] - 1:
            rows[-1][0].append(holder)
        else:
            rows.append(([holder], cells))
    sizes = {"memory": "memory_bytes"}
    if holders[0]["activation_bytes"]:
        sizes["of it, activations"] = "activation_bytes"
    if name == "worker":
        sizes["receives"] = "received_bytes"
    kinds = dict.fromkeys(kind for _, cells in rows for kind in cells)
    lines = [[name, *kinds, *sizes]]
    for group, cells in rows:
        who = _span((holder["worker"] for holder in group), str)
        most = [_bytes(max(holder[key] for holder in group)) for key in sizes.values()]
        lines.append([who, *(cells.get(kind, "0") for kind in kinds), *most])
    return table(lines)


def _kind(space: str) -> str:
    names = {"KV heads": "KV heads", "shared_expert": "shared channels", "rows": "vocabulary"}
    return next((kind for word, kind in names.items() if word in space), space.rpartition(" ")[2])


def _span(values: Iterable[int], show: Any) -> str:
    ordered = sorted(values)
    return "-".join(dict.fromkeys(map(show, (ordered[0], ordered[-1]))))


def _size(value: float, units: Sequence[str]) -> str:
    power = min(len(units), max(1, (len(str(round(value * 1.0005))) - 1) // 3))
    return f"{value / 1000**power:.3g}{units[power - 1]}"


def _bytes(value: int) -> str:
    return _size(value, (" kB", " MB", " GB", " TB", " PB"))
