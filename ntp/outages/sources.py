"""Outages: which workers are gone, from when and for how long.

A source (`at_rate`, or `place` on a trace) gives a list sorted by start, in which no worker has two
outages at once. `window` and `compress` keep it so.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ntp.errors import UsageError
from ntp.layout.samples import derive_seed

DAY_S = 86_400.0
MAX_OUTAGES = 1_000_000
# Llama 3 (arXiv:2407.21783): 419 interruptions in 54 days on 16,384 GPUs.
LLAMA3_PER_GPU_DAY = 419 / 54 / 16_384
# The NTP paper's repairs (arXiv:2504.06095), as (share, seconds): hardware, and software.
PAPER_REPAIRS = ((0.78, 3 * DAY_S), (0.22, 3 * 3600.0))


@dataclass(frozen=True)
class Outage:
    start_s: float
    duration_s: float | None  # None: for good. 0: a crash, after which the device is ready at once
    workers: tuple[int, ...] = ()
    node: str | None = None  # as a trace names it, until `place` gives it workers
    one_gpu: bool = False  # the trace blames one GPU of the node, and does not say which

    @property
    def end_s(self) -> float:
        return math.inf if self.duration_s is None else self.start_s + self.duration_s


@dataclass(frozen=True)
class Trace:
    format: str  # infinitehbd, bamboo or csv
    outages: tuple[Outage, ...]
    span_s: float
    fleet: int = 0  # nodes that were watched, those that never failed included; 0 if unknown


def at_rate(
    workers: int,
    span_s: float,
    per_worker_day: float,
    repairs: Sequence[tuple[float, float | None]] = PAPER_REPAIRS,
    *,
    seed: int = 0,
    together: int = 1,
) -> list[Outage]:
    """Each live worker fails at this rate, and takes its aligned group of `together` with it.

    `repairs` lists (share, seconds), with None for a device that never returns.
    """
    per_s = workers * per_worker_day / DAY_S
    if not (per_s >= 0 and 0 <= per_s * span_s <= MAX_OUTAGES):
        raise UsageError(
            f"A rate of {per_worker_day:g} a GPU-day gives {per_s * span_s:.3g} faults; from 0 to "
            f"{MAX_OUTAGES:,} are allowed. Change the rate or the span."
        )
    draw = random.Random(derive_seed("outages", seed))
    shares, lengths = zip(*repairs, strict=True)
    outages, now_s = [], 0.0
    back_s: dict[int, float] = {}
    while per_s and (now_s := now_s + draw.expovariate(per_s)) < span_s:
        first = draw.randrange(workers) // together * together
        group = tuple(range(first, min(workers, first + together)))
        outage = Outage(now_s, draw.choices(lengths, shares)[0], group)
        if back_s.get(first, -1.0) < now_s:
            back_s[first] = outage.end_s
            outages.append(outage)
    return outages


def place(
    trace: Trace, workers: int, node_size: int, *, seed: int = 0, whole_nodes: bool = False
) -> list[Outage]:
    """The trace's outages on a job whose nodes have `node_size` workers each.

    Outages that name workers keep them. Where a trace says how large its fleet was, the job's nodes
    are a seeded sample of that fleet, so each fails as often as the trace's did; a larger job takes
    more copies of the fleet, each turned in time by a seeded amount. Otherwise node `3` is the
    job's fourth, and nodes with other names are numbered in the order of those names.
    A fault that is blamed on a GPU takes one worker of its node, unless `whole_nodes`.
    """
    draw = random.Random(derive_seed("place", seed))
    placed = [outage for outage in trace.outages if outage.node is None]
    for index, outage in _on_nodes(trace, -(-workers // node_size), draw):
        group = tuple(range(index * node_size, min(workers, (index + 1) * node_size)))
        one = draw.choice(group)
        group = (one,) if outage.one_gpu and not whole_nodes else group
        placed.append(Outage(outage.start_s, outage.duration_s, group))
    if (highest := max((max(o.workers) for o in placed), default=0)) >= workers:
        raise UsageError(
            f"The trace names worker {highest}, but the job has workers 0 to {workers - 1}. "
            "Use a larger job, or correct the trace."
        )
    return merged(placed)


def _on_nodes(trace: Trace, nodes: int, draw: random.Random) -> Iterator[tuple[int, Outage]]:
    by_name: dict[str, list[Outage]] = defaultdict(list)
    for outage in trace.outages:
        if outage.node is not None:
            by_name[outage.node].append(outage)
    names = sorted(by_name, key=lambda name: (len(name), name))
    if not trace.fleet:
        numbered = all(name.isdecimal() and len(name) < 10 for name in names)
        for position, name in enumerate(names):
            if (index := int(name) if numbered else position) >= nodes:
                raise UsageError(
                    f"The trace's node {name!r} would be node {index}, but the job has nodes 0 to "
                    f"{nodes - 1}. Use a larger job or smaller nodes, or correct the trace."
                )
            yield from ((index, outage) for outage in by_name[name])
        return
    if len(trace.outages) * (nodes // trace.fleet) > MAX_OUTAGES:
        raise UsageError(f"The trace gives over {MAX_OUTAGES:,} faults on so many nodes.")
    order = draw.sample(range(nodes), nodes)
    for first in range(0, nodes, trace.fleet):
        indices = order[first : first + trace.fleet]
        turn_s = draw.uniform(0, trace.span_s) if first else 0.0
        chosen = draw.sample(range(trace.fleet), len(indices))
        for index, which in zip(indices, chosen, strict=True):
            for outage in by_name[names[which]] if which < len(names) else ():
                yield from ((index, part) for part in _turned(outage, turn_s, trace.span_s))


def _turned(outage: Outage, by_s: float, span_s: float) -> Iterator[Outage]:
    """Later by `by_s`, where what passes the end of the span comes round to its start."""
    if not by_s:
        yield outage
        return
    start_s = (outage.start_s + by_s) % span_s
    length_s = min(outage.end_s, span_s) - outage.start_s
    yield replace(outage, start_s=start_s, duration_s=length_s)
    if start_s + length_s > span_s:
        yield replace(outage, start_s=0.0, duration_s=start_s + length_s - span_s)


def merged(outages: Iterable[Outage]) -> list[Outage]:
    """Sorted, with each worker's overlapping outages joined, and equal times grouped."""
    spans: dict[int, list[tuple[float, float | None, float]]] = defaultdict(list)
    for outage in sorted(outages, key=lambda outage: outage.start_s):
        for worker in outage.workers:
            own = spans[worker]
            if not own or outage.start_s > own[-1][2]:
                own.append((outage.start_s, outage.duration_s, outage.end_s))
            elif outage.end_s > own[-1][2]:
                length_s = None if outage.duration_s is None else outage.end_s - own[-1][0]
                own[-1] = (own[-1][0], length_s, outage.end_s)
    groups: dict[tuple[float, float | None], list[int]] = defaultdict(list)
    for worker in sorted(spans):
        for start_s, duration_s, _ in spans[worker]:
            groups[start_s, duration_s].append(worker)
    joined = (Outage(*times, tuple(group)) for times, group in groups.items())
    return sorted(joined, key=lambda outage: (outage.start_s, outage.workers))


def window(outages: Iterable[Outage], start_s: float, span_s: float) -> list[Outage]:
    """Those that touch this stretch, timed from its start. One under way then starts at 0."""
    kept = []
    for outage in outages:
        if start_s <= outage.start_s < start_s + span_s:
            kept.append(replace(outage, start_s=outage.start_s - start_s))
        elif outage.start_s < start_s < outage.end_s:
            rest_s = None if outage.duration_s is None else outage.end_s - start_s
            kept.append(replace(outage, start_s=0.0, duration_s=rest_s))
    return kept


def compress(outages: Iterable[Outage], factor: float) -> list[Outage]:
    """With time running `factor` times as fast: 86,400 makes a day of a trace a second."""
    if not 0 < factor < math.inf:
        raise UsageError(f"Time cannot be compressed by {factor:g}: the factor must be above 0.")
    return [
        replace(o, start_s=o.start_s / factor, duration_s=o.duration_s and o.duration_s / factor)
        for o in outages
    ]
