"""The simulator's engine for large clusters: it counts domains by how many GPUs each has lost."""

from collections import Counter, defaultdict
from collections.abc import Collection

from ntp.sim.decisions import Decisions, Mix
from ntp.sim.spec import Change


class Census:
    """Domain `d` has the workers from `d * (tp + spares)` on, of which the last are its spares."""

    watching = False

    def __init__(self, decisions: Decisions, policy: str, spare_domains: int = 0) -> None:
        self._decisions, self._policy, self._stages = decisions, policy, decisions.job.stages
        domains = decisions.job.config.layout.replicas * self._stages + spare_domains
        self._down: Counter[int] = Counter()  # by domain
        self._census = Counter({0: domains})  # domains, by GPUs down
        self._idle: dict[int, set[int]] = {}  # by domain, once it has had a fault
        self.pace = decisions.pace(self._policy, self._mix())

    def lose(self, workers: Collection[int]) -> Change:
        running, hit = self._running(), 0
        for domain, group in self._by_domain(workers).items():
            idle = self._idle_of(domain)
            hit += bool(group - idle) and self._trains(domain)
            idle -= group
            self._recount(domain, len(group))
        self.pace = self._decisions.pace(self._policy, self._mix())
        return Change(hit > 0, restored=hit > 0 and (hit >= running or running < 2 * self._stages))

    def admit(self, workers: Collection[int]) -> Change:
        before, grew = self.pace, False
        for domain, group in self._by_domain(workers).items():
            degree = self._degree(self._down[domain])
            self._idle_of(domain).update(group)
            self._recount(domain, -len(group))
            grew |= self._degree(self._down[domain]) != degree
        self.pace = self._decisions.pace(self._policy, self._mix())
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
        self._census[self._down[domain]] -= 1
        self._down[domain] += change
        self._census[self._down[domain]] += 1
        self._census = +self._census
        idle = self._idle[domain]
        while len(idle) > max(0, self._decisions.spares - self._down[domain]):
            idle.remove(min(idle))  # it takes a vacant seat

    def _degree(self, down: int) -> int:
        return self._decisions.of(self._policy, down).degree

    def _running(self) -> int:
        return sum(count for down, count in self._census.items() if self._degree(down))

    def _trains(self, domain: int) -> bool:
        down = self._down[domain]
        return self._degree(down) > 0 or down == self._mix()[0][0]

    def _mix(self) -> Mix:
        """Pipelines are filled with the best domains first, which packs the damaged ones."""
        mix, domains = [], 0
        for down, count in sorted(self._census.items()):
            if replicas := (domains + count) // self._stages - domains // self._stages:
                mix.append((down, replicas))
            domains += count
        return tuple(mix)
