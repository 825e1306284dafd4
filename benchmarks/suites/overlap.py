"""What resharding and a resize's transfer add to a step, on paced devices and limited links."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import scripted_job
from benchmarks.harness.common import Figure, estimate, notes
from benchmarks.harness.scripted_job import BACKWARD_S, FORWARD_S, TP, Facts, Line, last

# Each round takes these counts of micro-batches healthy, then degraded.
_ROUNDS = [(1, 8, 32), (1, 2, 4, 8), (1, 8, 16)]
_PAIRS = 4


def resharding(folder: Path) -> Iterator[Figure | str]:
    script = []
    for counts in _ROUNDS:
        script += [Line("return")] if script else []
        script += [*(Line("healthy", n) for n in counts), Line("shrink")]
        script += [Line("degraded", n) for n in counts]
        script += [Line("recall")] if counts is not _ROUNDS[-1] else []
    if isinstance(steps := scripted_job.run(folder, script), str):
        yield steps
        return
    healthy, degraded = (
        [(line.batches, facts) for line, facts in steps if line.name == name]
        for name in ("healthy", "degraded")
    )
    backward_s = [_backward_s(side) for side in (healthy, degraded)]
    direct, whole = defaultdict(list), defaultdict(list)
    for (count, before), (_, after) in zip(healthy, degraded, strict=True):
        step_s = count * (FORWARD_S + BACKWARD_S)
        exposed = [_closing_s(f) - s for f, s in zip((before, after), backward_s, strict=True)]
        direct[count].append(100 * (exposed[1] - exposed[0]) / step_s)
        whole[count].append(100 * (_step_s(after) - _step_s(before)) / step_s)
    for count, values in sorted(direct.items()):
        value, interval = estimate(values, statistics.mean)
        yield Figure(
            "exposed resharding",
            value,
            interval if len(values) > 2 else None,
            at_most=1 if count == 8 else None,
            plot="% of a step",
            x=("micro-batches", count),
            paced=True,
        )
    seconds = [v * n * (FORWARD_S + BACKWARD_S) / 100 for n in direct for v in direct[n]]
    yield Figure("exposed seconds, all steps", *estimate(seconds, statistics.mean), paced=True)
    yield Figure("% added to the whole step at 8", *estimate(whole[8], statistics.mean), paced=True)
    extra = sum(
        new["strays"] - old["strays"] + new["reordered"]
        for (_, before), (_, after) in zip(healthy, degraded, strict=True)
        for old, new in zip(_first_replica(before), _first_replica(after), strict=True)
    )
    yield Figure("bytes that the healthy replica reshards", extra, at_most=0)
    for name, side, pass_s in zip(
        ("healthy", "degraded"), (healthy, degraded), backward_s, strict=True
    ):
        step_s = statistics.median(_step_s(facts) for count, facts in side if count == 8)
        tail_s = statistics.median(last(f, "summed") - last(f, "computed") for _, f in side)
        closing_s = statistics.median(_closing_s(facts) for _, facts in side)
        yield (
            f"{name}: a step of 8 took {step_s:.2f} s, a backward pass {pass_s:.3f} s, and the "
            f"last with its sums {closing_s:.3f} s, of which {tail_s:.3f} s came after it"
        )


def transfer(folder: Path, *more: str, pairs: int = _PAIRS) -> Iterator[Figure | str]:
    """Both modes take the same step after the same resize. Hidden is what the overlap saves."""
    script = [
        line
        for mode in ("overlapped", "blocking") * pairs
        for line in (Line("shrink", 8, mode), Line("recall"), Line("return", 8, mode))
    ]
    if isinstance(steps := scripted_job.run(folder, script, *more), str):
        yield steps
        return
    for name in ("shrink", "return"):
        resizes = [facts for line, facts in steps if line.name == name]
        twins = list(zip(resizes[::2], resizes[1::2], strict=True))
        pause_s = statistics.mean(_since_moving(facts, "prepared") for _, facts in twins)
        whole = [(_since_moving(b, "done") - _since_moving(o, "done")) / pause_s for o, b in twins]
        parts = [_exposed(*pair) for pair in twins]
        direct = [1 - sum(exposed) / pause_s for exposed in parts]
        for method, values, target in (
            ("timed directly", direct, 0.9),
            ("by whole steps", whole, None),
        ):
            yield Figure(
                f"hidden in a {name}, {method}",
                *estimate(values, statistics.mean),
                at_least=target,
                plot="part of the blocking transfer",
                paced=True,
            )
        start, stalls, edges, vote = (1000 * statistics.mean(s) for s in zip(*parts, strict=True))
        yield (
            f"{name}: blocking pauses for {pause_s:.3f} s; overlapping exposes {start:.0f} ms at "
            f"the start, {stalls:.0f} for weights, {edges:.0f} at edges and {vote:.0f} at the vote"
        )
    forward_s = notes(folder, "paces")[-1][0]
    yield (
        f"a forward pass of {FORWARD_S} s has {forward_s:.3f} s of pace, under which work at its "
        "edges can hide; the replica's own collectives take the rest"
    )


def _step_s(facts: Facts) -> float:
    return last(facts, "done") - last(facts, "began")


def _closing_s(facts: Facts) -> float:
    """From the start of the last backward pass, until all have the sums."""
    return last(facts, "summed") - last(facts, "last_pass")


def _backward_s(steps: list[tuple[int, Facts]]) -> float:
    """A pass with no gradient sync, in the replica that loses a worker."""
    facts = [fact for _, step in steps for fact in step if fact["worker"] == TP]
    return statistics.median(seconds for fact in facts for _, seconds in fact["passes"][:-1])


def _first_replica(facts: Facts) -> Facts:
    return sorted((fact for fact in facts if fact["worker"] < TP), key=lambda f: f["worker"])


def _since_moving(facts: Facts, moment: str) -> float:
    return last(facts, moment) - last(facts, "moving")


def _exposed(overlapped: Facts, blocking: Facts) -> tuple[float, float, float, float]:
    """On the critical path, where each stretch lasts as long as in the replica's slowest worker."""
    replicas = []
    for index in range(2):
        members = [fact for fact in overlapped if fact["worker"] // TP == index]
        workers = [fact["stretches"] for fact in members]
        slowest = [map(max, zip(*alike, strict=True)) for alike in zip(*workers, strict=True)]
        real_s, bare_s, stalled_s = map(sum, zip(*slowest, strict=True))
        replicas.append((last(members, "computed"), real_s - bare_s, stalled_s))
    # A replica that would have ended early loses nothing by waiting for the other.
    end, added_s, stalled_s = max(replicas, key=lambda replica: replica[0] - replica[1])
    added_s += last(overlapped, "computed") - end
    over, block = (last(facts, "done") - last(facts, "summed") for facts in (overlapped, blocking))
    return _since_moving(overlapped, "prepared"), stalled_s, added_s - stalled_s, over - block
