"""Hosts that reach the store but not each other: which of them to leave out.

A host that cannot reach the store needs none of this. It is silent, so its workers are lost.
"""

from collections.abc import Collection, Mapping

from ntp.control.protocol.messages import HostBeat


class Partition:
    def __init__(self) -> None:
        self._beats: dict[int, HostBeat] = {}

    def hear(self, beat: HostBeat) -> None:
        self._beats[beat.host] = beat

    def answered(self, hosts: Collection[int], link_check: int) -> bool:
        return all(
            host in self._beats and self._beats[host].link_check >= link_check for host in hosts
        )

    def smaller_side(self, sizes: Mapping[int, int]) -> set[int]:
        """Drop the host that misses the most workers, until all the rest reach each other."""
        missed: dict[int, set[int]] = {host: set() for host in sizes}
        for host in sizes:
            for other in filter(missed.__contains__, self._beats[host].unreachable):
                missed[host].add(other)
                missed[other].add(host)
        counts = {host: sum(map(sizes.__getitem__, others)) for host, others in missed.items()}
        dropped = set()
        while any(counts.values()):
            worst = max(counts, key=lambda host: (counts[host], host))
            dropped.add(worst)
            del counts[worst]
            for other in missed[worst] - dropped:
                counts[other] -= sizes[worst]
        return dropped

    def reaches(self, host: int, others: Collection[int], link_check: int) -> bool:
        if not self.answered([host, *others], link_check):
            return False
        missed = set(self._beats[host].unreachable)
        return not any(o in missed or host in self._beats[o].unreachable for o in others)
