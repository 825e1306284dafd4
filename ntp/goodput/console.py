"""What the terminal shows of the events: a line for each incident, and a closing summary."""

from collections.abc import Iterator

from ntp.goodput import words
from ntp.goodput.events import Event
from ntp.goodput.incidents import Incident
from ntp.goodput.ledger import Ledger
from ntp.goodput.stages import stage_count

_OF_FAULTS = ("detection", "recovery", "repeated", "downtime")


class Console:
    def __init__(self) -> None:
        self._ledger = Ledger()
        self._boosted: set[int] = set()

    def lines(self, event: Event) -> Iterator[str]:
        if (incident := self._ledger.add(event)) and incident.degrees is not None:
            yield _incident(incident)
        kind, skipped = event["event"], self._ledger.skipped
        if kind == "start":
            layout = event["config"]["layout"]
            shape = words.shape(layout["replicas"], stage_count(event), layout["tp"])
            yield f"{shape} workers on {event['device']}, logging to {event['dir']}"
        elif kind == "step" and event["skipped"] and skipped.bit_count() == 1:
            yield (  # at the 1st, 2nd, 4th, 8th and so on
                f"warning: step {event['step']} made no update, as its gradient was not finite or "
                f"it had no labelled token ({skipped} so far)"
            )
        elif kind == "layout" and event["restored"] and event["generation"] == 0:
            yield f"resuming at step {event['step']}"
        elif kind == "resume":
            yield from _resumed(event)
        elif kind == "probe" and event["quarantined"]:
            yield f"worker {event['worker']} keeps failing, and stays out until `ntp restore`"
        elif kind == "controller":
            yield f"a new controller has taken over, on the host of worker {event['host']}"
        elif kind == "power":
            yield from self._power(event)
        elif kind == "straggler":
            pace = f"runs at {event['speed']:.0%} of its peers' speed"
            yield f"worker {event['worker']} {'has caught up' if event['speed'] == 1 else pace}"
        elif kind == "health":
            finding = event.get("detail") or event.get("reading")
            yield f"the GPU of worker {event['worker']}: {finding} ({event.get('verdict')})"
        elif kind == "warning":
            yield f"warning: {event['message']}"
        elif kind == "end":
            if self._ledger.open is not None and self._ledger.open.degrees is not None:
                yield _incident(self._ledger.open)
            if event["exit_code"]:
                yield f"error: {event['reason']}"

    def _power(self, event: Event) -> Iterator[str]:
        """A line when a boost begins or ends, and none when it is only adjusted."""
        limits = list(zip(event["workers"], event["usual_w"], event["limit_w"], strict=True))
        note = " (simulated)" * bool(event.get("simulated"))
        raised = {w: (now, usual) for w, usual, now in limits if now > usual}
        ended = self._boosted & set(event["workers"]) - raised.keys()
        if begun := [raised[worker] for worker in raised.keys() - self._boosted]:
            now, usual = min(begun)
            who = words.count(len(begun), "worker")
            yield f"{who} boosted from {usual:.0f} to {now:.0f} W{note}"
        if ended:
            yield f"{words.count(len(ended), 'worker')} back at the usual power limit{note}"
        self._boosted = (self._boosted - ended) | raised.keys()


def _resumed(event: Event) -> Iterator[str]:
    for one in event["differences"]:
        yield (
            f"warning: {one['name']} is {one['checkpoint']} in the checkpoint, and {one['script']} "
            f"in the script; the {one['used']}'s is used"
        )
    kept = (one["name"] for one in event["differences"] if one["used"] == "checkpoint")
    if any("group" in name or "schedul" in name for name in kept):
        yield "resume.settings=script would take the script's rates and schedule"
    if event["count"] < event["step"]:
        yield (
            f"warning: count={event['count']} is below the checkpoint's step, so nothing is "
            f"trained, and the weights are those after {event['step']} steps"
        )


def _incident(incident: Incident) -> str:
    parts = [
        f"degrees {words.change(incident.describe())}",
        f"moved {words.size(incident.moved_bytes)}",
    ]
    if incident.restored:
        undone = f"{incident.lost_steps} steps undone"
        parts.append(f"restored from a {incident.restored}, with {undone}")
    if incident.recovered and incident.degrees_before is not None:
        parts.append(f"lost {incident.lost_s:.2f} s")
    parts += dict.fromkeys(map(words.request, incident.requests))
    return f"step {incident.step}: {incident.cause}; {'; '.join(parts)}"


def summary(ledger: Ledger) -> str:
    badput_s = ledger.badput_s
    startup_s, faults_s = badput_s.pop("startup"), sum(map(badput_s.pop, _OF_FAULTS))
    return (
        f"goodput {ledger.goodput or 0:.1%}: {ledger.steps} steps and {ledger.tokens:,} tokens in "
        f"{ledger.wall_s:.1f} s (productive {ledger.productive_s:.1f}, start-up {startup_s:.1f}, "
        f"incidents {faults_s:.1f}, the rest {sum(badput_s.values()):.1f})"
    )
