"""Short phrases that the terminal and the reports share."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress, islice
from operator import ne
from typing import Any

from ntp.goodput.events import Event

_MOST_NAMED = 3
_SHORT_LIST = 20  # characters


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def size(amount: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if amount < 999.5:
            return f"{amount:.3g} {unit}"
        amount /= 1000
    return f"{amount:.3g} TB"


def request(boost: Event) -> str:
    """Describes a `boost` event: what was asked for, which need not have been granted."""
    note = " (simulated)" * bool(boost.get("simulated"))
    pretend = boost.get("driver") == "log"
    if boost.get("requested_ratio", boost["requested_speed"]) == boost["requested_speed"] == 1:
        return "would withdraw the boost" if pretend else f"boost withdrawn{note}"
    wish = f"{boost['requested_speed'] - 1:+.0%} speed on {count(len(boost['workers']), 'worker')}"
    return f"{'would ask' if pretend else 'asked'} for {wish}{note}"


def duration(seconds: float) -> str:
    if seconds < 600:
        return f"{seconds:.{2 if seconds < 10 else 1}f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def in_unit(seconds: float, largest_s: float) -> str:
    """In the one unit of all the times that are shown with `largest_s`."""
    scale, unit = (1, "s") if largest_s < 600 else (60, "min") if largest_s < 7200 else (3600, "h")
    return f"{seconds / scale:,.2f} {unit}"


def date(unix_time: float) -> str:
    """With the time of day, in UTC."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(min(max(0, unix_time), 2**37)))


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def amount(value: float) -> str:
    """Three figures at least, and no exponent."""
    if value >= 99.95 or not value:
        return f"{value:,.0f}"
    return f"{value:.{min(6, 2 - math.floor(math.log10(abs(value))))}f}"


def shape(replicas: int, stages: int, tp: int) -> str:
    """To stand before "workers"."""
    if stages == 1:
        return f"{replicas} x {tp}"
    return f"{count(replicas, 'replica')} x {stages} stages x {tp}"


def chain(stage_degrees: Sequence[int]) -> str:
    """One replica's degrees, from its first stage to its last."""
    return "/".join(map(str, stage_degrees))


def degrees(lowest: Sequence[int], by_stage: Sequence[Sequence[int]] | None = None) -> str:
    """Lists the replicas' degrees, as 8,7 or 8/8,8/7; for a long list, how many have each."""
    rows = [tuple(row) for row in by_stage] if by_stage else [(degree,) for degree in lowest]
    if len(rows) <= 8 and sum(map(len, rows)) <= 16:
        return ",".join(map(chain, rows))
    counts = sorted(Counter(rows).items(), reverse=True)
    return ",".join(f"{chain(row)}{f' (x{n})' * (n > 1)}" for row, n in counts)


def change(incident: Mapping[str, Any]) -> str:
    """The degrees before and after an incident of the report, as far as they are known."""
    known = (key for key in ("degrees_before", "degrees") if incident[key] is not None)
    return " -> ".join(degrees(incident[key], incident.get(f"stage_{key}")) for key in known)


def differences(incident: Mapping[str, Any]) -> str:
    """As `change`, but a large job's names only the replicas that changed."""
    old, new = (incident.get(f"stage_{x}") or incident[x] for x in ("degrees_before", "degrees"))
    long = new and len(str(new[: _SHORT_LIST // 3 + 1])) > _SHORT_LIST  # each takes 3 or more
    if not (old and long and len(old) == len(new)):
        return change(incident)
    changed = list(compress(range(len(new)), map(ne, old, new)))
    parts = []
    for replica in changed[:_MOST_NAMED]:
        rows = (x if isinstance(x, list) else [x] for x in (old[replica], new[replica]))
        parts.append(f"replica {replica}: {' -> '.join(map(chain, rows))}")
    parts += [f"{len(changed) - _MOST_NAMED:,} more"] * (len(changed) > _MOST_NAMED)
    return "; ".join(parts) or "unchanged"


def in_one_line(reason: str) -> str:
    """Its first line; and of a traceback that follows, the last exception."""
    first, _, rest = reason.partition("\n")
    _, found, frames = rest.rpartition("Traceback (most recent call last):\n")
    errors = (line for line in frames.splitlines() if found and line[:1].strip())
    return " ".join([first, *islice(errors, 1)])


def printable(text: str) -> str:
    """Escapes control characters, so that a log's text cannot control the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
