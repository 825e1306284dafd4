"""Which worker takes which seat.

Without spares, each worker has its default seat. A spare takes a vacant seat and keeps it, so the
worker that it replaced comes back as the spare, and its return moves nothing.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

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

    def _seat_spares(
        self, idle: _Pools, vacant: dict[_Group, list[Seat]], allowed: _Domains
    ) -> Iterator[tuple[int, Seat]]:
        """First in the stages that have nobody, then in the groups that lack the fewest. Groups
        that are gone come last, and of those the ones whose stage has the fewest left."""
        tp, replicas = self.grid.tp, self.grid.replicas
        gone = [group for group, places in vacant.items() if len(places) == tp]
        missing = Counter(stage for _, stage in gone)
        empty = {stage for stage, count in missing.items() if count == replicas}

        def take(group: _Group, most: int) -> list[tuple[int, Seat]]:
            places = vacant.pop(group)
            pools = [pool for domain, pool in idle.items() if domain in allowed[group]]
            if len(places) == tp:  # a group that is gone may start anew in any domain
                pools = [pool for pool in idle.values() if len(pool) >= tp][:1] or pools
            del places[most:]
            taken = []
            for pool in pools:
                while pool and places:
                    taken.append((pool.pop(0), places.pop(0)))
            return taken

        for group in gone:
            if group[1] in empty:
                if taken := take(group, max(1, sum(map(len, idle.values())) // len(empty))):
                    empty.remove(group[1])
                    missing[group[1]] -= 1
                yield from taken
        urgency = dict.fromkeys(vacant, 0)
        for group in filter(vacant.__contains__, gone):
            urgency[group] = missing[group[1]]
            missing[group[1]] -= 1
        for group in sorted(vacant, key=lambda group: (len(vacant[group]), -urgency[group])):
            yield from take(group, tp)

    def _allowed_domains(self, seats: Seats) -> _Domains:
        """Those that each group began in, unless it has since moved to another."""
        first, present = self._domains_of(self.homes), self._domains_of(seats)
        return first | {group: now for group, now in present.items() if not now & first[group]}

    def _domains_of(self, seats: Mapping[int, Seat]) -> _Domains:
        found: _Domains = defaultdict(set)
        for worker, seat in seats.items():
            found[seat[:2]].add(self.domains.get(worker))
        return found
