"""Which worker takes which seat.

Without spares, each worker has its default seat. A spare takes a vacant seat and keeps it, so the
worker that it replaced comes back as the spare, and its return moves nothing. A group stays inside
one domain. It starts anew in another if that has enough spares, or if its stage has nobody else.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from ntp.layout.grid import Grid, Seat
from ntp.layout.layout import Layout

Seats = dict[int, Seat]  # by worker
Domain = int | str  # a host, or GPUs that share NVLink
_Group = tuple[int, int]  # a replica and a stage
_Domains = dict[_Group, set[Domain | None]]
_Pools = dict[Domain | None, list[int]]  # the workers that have no seat


def first_order(grid: Grid, domains: Mapping[int, Domain], workers: int) -> list[int]:
    """The first worker of each seat: by id, unless another order puts more groups in a domain."""
    tp, count = grid.tp, len(grid.seats)
    members: dict[Domain, list[int]] = defaultdict(list)
    for worker in sorted(domains):
        members[domains[worker]].append(worker)
    whole = [w for group in members.values() for w in group[: len(group) // tp * tp]]
    rest = [w for group in members.values() for w in group[len(group) // tp * tp :]]

    def crossings(order: list[int]) -> int:
        return sum(len({domains[w] for w in order[at : at + tp]}) > 1 for at in range(0, count, tp))

    order = list(range(count))
    return min(order, (whole + rest)[:count], key=crossings) if len(domains) == workers else order


@dataclass(frozen=True)
class Seating:
    grid: Grid
    homes: Mapping[int, Seat]  # the first seats
    domains: Mapping[int, Domain]  # by worker, as far as known

    def fill(self, available: Collection[int], before: Layout) -> Seats:
        """Who trains keeps its seat; then come the seats' first owners, and then the spares."""
        seats = {w: seat for w, seat in before.places.items() if w in available}
        if len(seats) == len(available):
            return seats
        for worker in self._outnumbered(seats, available):
            del seats[worker]
        allowed = self._allowed_domains(seats)
        taken = set(seats.values())
        idle: _Pools = defaultdict(list)
        for worker in sorted(w for w in available if w not in seats):
            seat, domain = self.homes.get(worker), self.domains.get(worker)
            if seat is not None and seat not in taken and domain in allowed[seat[:2]]:
                seats[worker] = seat
                taken.add(seat)
            else:
                idle[domain].append(worker)
        if not idle:
            return seats
        vacant: dict[_Group, list[Seat]] = defaultdict(list)
        for seat in self.grid.seats:
            if seat not in taken:
                vacant[seat[:2]].append(seat)
        return seats | dict(self._seat_spares(idle, vacant, allowed))

    def _outnumbered(self, seats: Seats, available: Collection[int]) -> list[int]:
        """The workers of groups that have moved to another domain, if more of their first owners
        are back. Those could not join them there."""
        homes = (self.homes.get(worker) for worker in available if worker not in seats)
        back = Counter(seat[:2] for seat in homes if seat)
        present: dict[_Group, list[int]] = defaultdict(list)
        for worker, seat in seats.items():
            if seat[:2] in back:
                present[seat[:2]].append(worker)
        return [
            worker
            for group, workers in present.items()
            if len(workers) < back[group]
            and self._first_domains[group].isdisjoint(map(self.domains.get, workers))
            for worker in workers
        ]

    def _seat_spares(
        self, idle: _Pools, vacant: dict[_Group, list[Seat]], allowed: _Domains
    ) -> Iterator[tuple[int, Seat]]:
        """First in the stages that have nobody, then in the groups that lack the fewest. Groups
        that are gone come last, and of those the ones whose stage has the fewest left."""
        tp, replicas = self.grid.tp, self.grid.replicas
        gone = [group for group, places in vacant.items() if len(places) == tp]
        missing = Counter(stage for _, stage in gone)
        empty = {stage for stage, count in missing.items() if count == replicas}

        def pools_for(group: _Group) -> list[list[int]]:
            own = [pool for domain, pool in idle.items() if domain in allowed[group]]
            if len(vacant[group]) < tp:
                return own
            return [pool for pool in idle.values() if len(pool) >= tp][:1] or own

        def largest_pool(_: _Group) -> list[list[int]]:
            return [max(idle.values(), key=len)]

        def take(group: _Group, pools: list[list[int]], most: int) -> list[tuple[int, Seat]]:
            places, taken = vacant[group][:most], []
            for pool in pools:
                while pool and places:
                    taken.append((pool.pop(0), places.pop(0)))
            return taken

        for source, group in product((pools_for, largest_pool), gone):
            if group[1] in empty:
                fair_part = max(1, sum(map(len, idle.values())) // len(empty))
                if taken := take(group, source(group), fair_part):
                    del vacant[group]
                    empty.remove(group[1])
                    missing[group[1]] -= 1
                yield from taken
        urgency = dict.fromkeys(vacant, 0)
        for group in filter(vacant.__contains__, gone):
            urgency[group] = missing[group[1]]
            missing[group[1]] -= 1
        for group in sorted(vacant, key=lambda group: (len(vacant[group]), -urgency[group])):
            yield from take(group, pools_for(group), tp)

    def _allowed_domains(self, seats: Seats) -> _Domains:
        """Those that each group began in, unless it has since moved to another."""
        first, present = self._first_domains, self._domains_of(seats)
        return first | {group: now for group, now in present.items() if not now & first[group]}

    @cached_property
    def _first_domains(self) -> _Domains:
        return self._domains_of(self.homes)

    def _domains_of(self, seats: Mapping[int, Seat]) -> _Domains:
        found: _Domains = defaultdict(set)
        for worker, seat in seats.items():
            found[seat[:2]].add(self.domains.get(worker))
        return found
