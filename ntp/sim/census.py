"""The simulator's engine for large clusters: it counts domains by how many GPUs each has lost."""

from collections import Counter, defaultdict
from collections.abc import Collection

from ntp.sim.decisions import Decisions
from ntp.sim.spec import Change


class Census:
    """Domain `d` holds stage `d % stages`, as its workers' seats do.

    It has the workers from `d * (tp + spares)` on, of which the last are its spares.
    """

    watching = False

    def __init__(self, decisions: Decisions, policy: str, spare_domains: int = 0) -> None:
        shape = decisions.job.config.layout
        self._decisions, self._policy, self._stages = decisions, policy, shape.stages
        domains = range(shape.replicas * shape.stages + spare_domains)
        self._down: Counter[int] = Counter()  # by domain
        self._tallies = [Counter({0: len(domains[s :: shape.stages])}) for s in range(shape.stages)]
        self._idle: dict[int, set[int]] = {}  # by domain, once it has had a fault
        self.pace = decisions.pace(policy, self._tallies)

    def lose(self, workers: Collection[int]) -> Change:
        groups, hits = self._by_domain(workers), Counter[int]()  # by stage
        copies = {domain % self._stages: self._copies(domain % self._stages) for domain in groups}
        for domain, group in groups.items():
            idle = self._idle_of(domain)
            if group - idle and self._trains(domain):
                hits[domain % self._stages] += 1
            idle -= group
            self._recount(domain, len(group))
        self.pace = self._decisions.pace(self._policy, self._tallies)
        return Change(bool(hits), restored=any(n >= copies[stage] for stage, n in hits.items()))

    def admit(self, workers: Collection[int]) -> Change:
        before, grew = self.pace, False
        for domain, group in self._by_domain(workers).items():
            degree = self._degree(domain)
            self._idle_of(domain).update(group)
            self._recount(domain, -len(group))
            grew |= self._degree(domain) != degree
        self.pace = self._decisions.pace(self._policy, self._tallies)
        return Change(paused=grew or self.pace != before)

    def stepped(self) -> Change:
        return Change()

    def _by_domain(self, workers: Collection[int]) -> dict[int, set[int]]:
        groups = defaultdict(set)
        for worker in workers:
            groups[worker // self._decisions.domain].add(worker)
        return groups

    def _idle_of(self, domain: int) -> set[int]:
        stop = (domain + 1) * self._decisions.domain
        return self._idle.setdefault(domain, set(range(stop - self._decisions.spares, stop)))

    def _recount(self, domain: int, change: int) -> None:
        tally = self._tallies[domain % self._stages]
        tally -= Counter([self._down[domain]])
        self._down[domain] += change
        tally[self._down[domain]] += 1
        idle = self._idle[domain]
        while len(idle) > max(0, self._decisions.spares - self._down[domain]):
            idle.remove(min(idle))  # it takes a vacant seat

    def _degree(self, domain: int) -> int:
        return self._decisions.of(self._policy, domain % self._stages, self._down[domain]).degree

    def _copies(self, stage: int) -> int:
        """Of that stage's state, in groups that can train."""
        counts = self._tallies[stage].items()
        return sum(n for down, n in counts if self._decisions.of(self._policy, stage, down).degree)

    def _trains(self, domain: int) -> bool:
        """A sound group that stands by for want of other stages is taken to train."""
        fewest = min(self._tallies[domain % self._stages])
        return self._degree(domain) > 0 or self._down[domain] == fewest
