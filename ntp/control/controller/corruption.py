"""From the evidence of a vote that found corruption to what is wrong, and whose fault it is.

The evidence is sound, since that vote finished: so nobody's checks had been cut short by an abort.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from ntp.control.controller.explain import name_workers
from ntp.control.protocol.messages import PRIME, Evidence
from ntp.layout.layout import Layout

COPIES, LINK, TRANSFER = "copies", "link", "transfer"
ADDED = "column "  # fingerprints with such a name add up over a group's workers
_MOST_NAMED = 4


@dataclass(frozen=True)
class Corruption:
    """The fields of a `corruption` event."""

    kind: str
    message: str
    suspects: tuple[int, ...] = ()
    culprits: tuple[int, ...] = ()
    links: tuple[tuple[int, int], ...] = ()  # from, to

    @property
    def taints(self) -> bool:
        """Whether the live state may be wrong. A transfer's bad message was never used."""
        return self.kind != TRANSFER or bool(self.culprits)


class CorruptionFinder:
    def __init__(self) -> None:
        self._failed_before: set[frozenset[int]] = set()

    def diagnose(
        self, layout: Layout, evidence: Mapping[int, Evidence], copied: bool
    ) -> Corruption:
        """A bad link makes sound workers' copies differ, so the links are judged first.

        If units were `copied` since the last audit, a majority may be one wrong copy, multiplied.
        """
        tested = [(source, w) for w, found in evidence.items() for source in found.bad_links]
        moved = [(source, w) for w, found in evidence.items() for source in found.bad_transfers]
        if tested:
            return self._of_links(LINK, "garbled a known message", sorted({*tested, *moved}))
        if moved:  # its receiver had no whole state to take fingerprints of
            return self._of_links(TRANSFER, "failed a transfer's checksum", sorted(moved))
        if wrong := tuple(sorted(w for w, found in evidence.items() if found.bad_sum)):
            message = f"{name_workers(wrong)} got a known sum wrong"
            return Corruption(LINK, message, wrong, wrong if len(wrong) == 1 else ())
        return _of_copies(layout, evidence, blame=not copied)

    def _of_links(self, kind: str, what: str, links: list[tuple[int, int]]) -> Corruption:
        """The culprit is the worker with the most bad links. A lone link may be either end's
        fault; if it fails again one end goes, as the job then no longer needs it."""
        pairs = set(map(frozenset, links))
        counts = Counter(worker for pair in pairs for worker in pair)
        (worst, most), *others = counts.most_common()
        if all(count < most for _, count in others):
            culprits = {worst}
        else:
            culprits = {max(pair) for pair in pairs & self._failed_before}
        self._failed_before |= pairs
        names = ", ".join(f"{source} -> {target}" for source, target in links[:_MOST_NAMED])
        more = f" and {len(links) - _MOST_NAMED} more" * (len(links) > _MOST_NAMED)
        message = f"link{'s' * (len(links) > 1)} {names}{more} {what}"
        return Corruption(
            kind, message, tuple(sorted(counts)), tuple(sorted(culprits)), tuple(links)
        )


def _of_copies(layout: Layout, evidence: Mapping[int, Evidence], blame: bool) -> Corruption:
    """A culprit is a worker whose copy differs from that of a majority."""
    copies: dict[str, dict[int, list[list[int]]]] = defaultdict(lambda: defaultdict(list))
    for group in layout.groups:
        parts: dict[str, dict[int, int]] = defaultdict(dict)
        for worker in filter(evidence.__contains__, group.workers):
            for name, value in evidence[worker].fingerprints:
                if name.startswith(ADDED):
                    parts[name][worker] = value
                else:
                    copies[name][value].append([worker])
        if all(worker in evidence for worker in group.workers):
            for name, values in parts.items():
                copies[name][sum(values.values()) % PRIME].append(list(values))
    suspects: set[int] = set()
    culprits: set[int] = set()
    for versions in copies.values():
        commonest, *rest = sorted(versions.values(), key=len, reverse=True)
        odd = [holders for version in rest for holders in version]
        if blame and len(commonest) > len(odd):
            # A wrong copy that several share came from one garbled sum, not from each of them.
            culprits.update(alike[0][0] for alike in rest if list(map(len, alike)) == [1])
        elif odd:
            odd += commonest
        suspects.update(worker for holders in odd for worker in holders)
    whose = name_workers(suspects) if suspects else "a worker that is now lost"
    message = f"the audit found copies that differ, in {whose}"
    return Corruption(COPIES, message, tuple(sorted(suspects)), tuple(sorted(culprits)))
