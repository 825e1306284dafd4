"""Reads a trace of faults. The content tells its format: InfiniteHBD's, Bamboo's, or a table."""

import json
import math
from collections import defaultdict, deque
from itertools import chain
from pathlib import Path
from typing import Any

from ntp.decoding import decode
from ntp.errors import UsageError
from ntp.outages import tables
from ntp.outages.sources import DAY_S, Outage, Trace

MAX_BYTES = 32 << 20
# The published trace covers 400 servers, and names only those that failed.
_INFINITEHBD_FLEET = 400


def read_trace(path: str | Path) -> Trace:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(f"it is larger than {MAX_BYTES >> 20} MiB. Keep the part you need.")
        text = decode(data, "it")
        if text.lstrip().startswith(("[", "{")):
            return _infinitehbd(text)
        if data.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf")):
            raise UsageError("it is a workbook or an archive. Save it as CSV, or unpack it.")
        if table := tables.find(text, tables.is_header):
            return tables.outages(table)
        if table := tables.find(text, _is_bamboo):
            return _bamboo(table)
        raise UsageError(
            "it is in none of the known formats. Give InfiniteHBD's JSON, Bamboo's lines of "
            "milliseconds,add|remove,node, or a CSV with columns start_s, duration_s and worker."
        )
    except OSError as error:
        raise UsageError(f"Cannot read the trace {path}: {error.strerror}.") from None
    except UsageError as error:
        raise UsageError(f"Cannot read the trace {path}: {error}") from None


def _infinitehbd(text: str) -> Trace:
    """A node may have several faults at once, so an end is matched to a start of its own type."""
    try:
        records = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"it is not valid JSON ({error}).") from None
    if not isinstance(records, list) or not records:
        raise UsageError("InfiniteHBD's format is a list of events, as in its fault_trace.json.")
    events = [_event(record, number) for number, record in enumerate(records, 1)]
    first_s, last_s = min(e[0] for e in events), max(e[0] for e in events)
    zero_s = first_s if first_s > last_s - first_s > 0 else 0.0  # counted from some distant epoch
    outages: list[Outage] = []
    begun: dict[str, dict[str, deque[tuple[float, bool]]]] = defaultdict(lambda: defaultdict(deque))
    for time_s, ends, node, kind, one_gpu in sorted(events, key=lambda event: event[:2]):
        if not ends:
            begun[node][kind].append((time_s, one_gpu))
            continue
        waiting = begun[node][kind] or max(begun[node].values(), key=len)
        start_s, one_gpu = waiting.popleft() if waiting else (zero_s, one_gpu)  # before the trace
        outages.append(Outage(start_s - zero_s, time_s - start_s, (), node, one_gpu))
    for node, kinds in begun.items():
        for start_s, one_gpu in chain(*kinds.values()):
            outages.append(Outage(start_s - zero_s, None, (), node, one_gpu))
    fleet = max(_INFINITEHBD_FLEET, len({outage.node for outage in outages}))
    outages.sort(key=lambda outage: (outage.start_s, outage.node))
    return Trace("infinitehbd", tuple(outages), last_s - zero_s, fleet)


def _event(record: Any, number: int) -> tuple[float, bool, str, str, bool]:
    try:
        ends = {"fault_start": False, "fault_end": True}[record["event_type"]]
        time_s, kind = float(record["event_time"]) * DAY_S, record.get("fault_type") or {}
        if 0 <= time_s < math.inf and record["node_id"] is not None:
            one_gpu = str(kind.get("Class")).strip().upper() == "GPU"
            return time_s, ends, str(record["node_id"]), repr(sorted(kind.items())), one_gpu
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        pass
    raise UsageError(
        f"event {number} needs a node_id, an event_time in days from 0 up, and an event_type of "
        "fault_start or fault_end."
    )


def _is_bamboo(cells: list[str]) -> bool:
    return len(cells) >= 3 and cells[1].lower() in ("add", "remove")


def _bamboo(table: tables.Table) -> Trace:
    """Names never return, so each new node takes the place that has been vacant longest.

    The fleet is the most nodes that were up at once. The clock starts when the fleet has been
    gathered, at the last addition before the first removal.
    """
    for line, cells in table.rows:
        if not _is_bamboo(cells) or not cells[2]:
            raise UsageError(f"line {line} is not milliseconds,add|remove,node.")
    times = table.numbers([(line, cells[0]) for line, cells in table.rows])
    events = sorted(zip(times, table.rows, strict=True), key=lambda event: event[0])
    places: dict[str, int] = {}
    vacant: deque[tuple[int, float]] = deque()
    outages: list[Outage] = []
    fleet, now_s, zero_ms = 0, 0.0, events[0][0]
    for time_ms, (line, (_, action, name, *_)) in events:
        adds = action.lower() == "add"
        if adds == (name in places):
            raise UsageError(f"line {line}: {name} is {'already' if adds else 'not'} in the fleet.")
        if adds and not (vacant or outages):
            zero_ms = time_ms
        now_s = (time_ms - zero_ms) / 1000
        if not adds:
            vacant.append((places.pop(name), now_s))
            continue
        place, since_s = vacant.popleft() if vacant else (fleet, None)
        places[name], fleet = place, max(fleet, place + 1)
        if since_s is not None or now_s:
            outages.append(Outage(since_s or 0.0, now_s - (since_s or 0.0), (), str(place)))
    outages += [Outage(since_s, None, (), str(place)) for place, since_s in vacant]
    outages.sort(key=lambda outage: outage.start_s)
    return Trace("bamboo", tuple(outages), now_s, fleet)
