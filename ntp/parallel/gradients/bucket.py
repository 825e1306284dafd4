"""One bucket of gradients on one worker: where they accumulate, and the rounds of their sum.

    send     all-to-all: strays go to their proxies (see `ntp.layout.routes`)
    reduce   proxies add them in; the column all-reduces what it owns
    answer   all-to-all: the sums go back
    finish   a holder of strays puts the sums in its shards' order, in place

    its buffer, until then   | owned a | owned b | strays of a, b |
    and after                | shard a         | shard b          |

If only some groups keep the bucket's optimizer state, only they get the sums: the column reduces to
the first one's member, which passes them on to the others' when it would answer.

Each element is summed once and the result copied, so all of its holders get the same bits. What a
round needs only until the next lies in scratch buffers, which all buckets share.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ntp import private
from ntp.comm.group import Group, Pending
from ntp.layout import ranges
from ntp.layout.layout import Move
from ntp.layout.routes import Exchange
from ntp.layout.units import Share
from ntp.parallel.gradients.gradient import Cuts, Gradient, Piece, Run, carve, size_of
from ntp.parallel.plans.registry import Entry

Views = tuple[list[Tensor], list[Tensor]]


class _Leg:
    """This worker's part in one exchange. Its buffers have one run for each peer."""

    outbox: Tensor  # its strays
    inbox: Tensor  # others' strays, its guests
    replies: Tensor  # their sums
    returns: Tensor  # the sums of its strays

    def __init__(
        self, group: Group, routes: list[Move], gradients: list[Gradient], answered: bool
    ) -> None:
        def cuts(source: int, target: int) -> Cuts:
            return [
                (gradient, gradient.entry.placement.only(route.space, route.units))
                for route in routes
                if (route.source, route.target) == (source, target)
                for gradient in gradients
                if route.space in gradient.entry.placement.spaces
            ]

        self.group, self.answered, worker = group, answered, group.members[group.rank]
        strays = [cuts(worker, peer) for peer in group.members]
        self.guests = [cuts(peer, worker) for peer in group.members]
        self.strays = [pair for run in strays for pair in run]
        self.out_sizes, self.in_sizes = list(map(size_of, strays)), list(map(size_of, self.guests))


@dataclass(frozen=True)
class Keepers:
    """Who needs a bucket's sums."""

    groups: Container[int]  # their places among the span's copies
    own: bool  # this worker's group is one
    takers: tuple[int, ...] = ()  # their workers in this column; none if all its members do


class Bucket:
    """The gradients of whole blocks, in one flat buffer. Guests are other workers' strays."""

    def __init__(
        self,
        entries: Sequence[Entry],
        dtype: torch.dtype,
        share: Share,
        owned: Share,
        column: Group,
        exchanges: Sequence[tuple[Exchange, Group]],
        keepers: Keepers,
        bf16: bool,
    ) -> None:
        """With `bf16`, the column sums a rounded copy."""
        self.kept, self._takers, self._bf16 = keepers.own, keepers.takers, bf16
        self.gradients = [Gradient(entry, entry.placement.cut(share)) for entry in entries]
        self._column, worker = column, column.members[column.rank]
        self._pending: list[Pending] = []
        self._passed: list[Pending] = []  # rounds whose results this worker has no use for
        spaces = {space for entry in entries for space in entry.placement.spaces}
        self._legs = [
            _Leg(group, routes, self.gradients, exchange.group in keepers.groups)
            for exchange, group in exchanges
            if (routes := [route for route in exchange.routes if route.space in spaces])
        ]
        # With a route to itself, this worker is appointed to sum units of an empty column.
        routes = [route for exchange, _ in exchanges for route in exchange.routes]
        self._appointed = self._cuts([r for r in routes if r.source == r.target == worker])

        cuts = [(g, g.entry.placement.cut(owned)) for g in self.gradients]
        sizes = [size_of(cuts), *(sum(leg.out_sizes) for leg in self._legs)]
        # No shard starts before its owned part, so they can be put in order from the last back.
        rooms = [max(size_of([(g, cut)]), size_of([(g, g.cut)])) for g, cut in cuts]
        self.flat = entries[0].tensor.new_empty(max(sum(sizes), sum(rooms)), dtype=dtype)
        self._owned, *outboxes = _split(self.flat, sizes)
        self._own = carve(self._owned, cuts)
        for gradient, (piece, cut) in self._own:
            gradient.pieces += [(piece, cut)] if any(cut) else []
            gradient.overhangs = any(map(ranges.subtract, cut, gradient.cut))
        for leg, outbox in zip(self._legs, outboxes, strict=True):
            leg.outbox = outbox
            for gradient, stray in carve(outbox, leg.strays):
                gradient.pieces.append(stray)
        self.reordered = not all(gradient.plain for gradient in self.gradients)
        for gradient, room in zip(self.gradients, _split(self.flat, rooms), strict=True):
            ((_, (gradient.total, _)),) = carve(room, [(gradient, gradient.cut)])
            if gradient.pieces and not self.reordered:
                gradient.total = gradient.pieces[0][0]

    def scratch_bytes(self) -> list[int]:
        """The sizes of three buffers: for guests, for appointed sums, and for answers."""
        return [sum(sizes) * self.flat.itemsize for sizes in self._scratch_sizes()]

    def bind(self, scratch: Sequence[Tensor]) -> None:
        inboxes, (self._appointed_sums,), answers = (
            _split(raw[: sum(sizes) * self.flat.itemsize].view(self.flat.dtype), sizes)
            for raw, sizes in zip(scratch, self._scratch_sizes(), strict=True)
        )
        sums, returned = _by_gradient(self._own), _by_gradient(self._own)
        for gradient, piece in carve(self._appointed_sums, self._appointed):
            sums[id(gradient)].append(piece)
        self._additions: list[Views] = []  # one for each peer, since two may add to the same sum
        self._replies: list[Views] = []
        for i, leg in enumerate(self._legs):
            leg.inbox, leg.replies, returns = inboxes[i], answers[2 * i], answers[2 * i + 1]
            self._additions += _beside(sums, leg.inbox, leg)
            self._replies += _beside(sums, leg.replies, leg) if leg.answered else []
            leg.returns = returns if self.reordered else leg.outbox
            for gradient, piece in carve(returns, leg.strays) if self.reordered else ():
                returned[id(gradient)].append(piece)
        self._order: list[tuple[Gradient, list[Run]]] = [
            (g, g.runs(returned[id(g)]))
            for g in reversed(self.gradients)
            if self.reordered and self.kept
        ]

    def seal(self, first_in_replica: bool) -> None:
        """Zero what must not count, once the backward pass has nothing more for this bucket."""
        self._counted: list[Tensor] = []
        pieces = [(g, piece) for g in self.gradients for piece, _ in g.pieces]
        if unused := [piece for g, piece in pieces if not g.touched]:
            private.foreach_zero_(unused)
        copies = [piece for g, piece in pieces if g.touched and g.entry.whole_gradient]
        if copies and not first_in_replica:
            private.foreach_mul_(copies, 0)  # unlike zeroing, this lets a non-finite value through

    def send(self) -> None:
        self._pending = [
            leg.group.all_to_all(leg.inbox, leg.outbox, leg.in_sizes, leg.out_sizes)
            for leg in self._legs
        ]

    def reduce(self) -> None:
        if self._additions:
            self._wait()
            if self._appointed:
                self._appointed_sums.zero_()
            for totals, guests in self._additions:
                private.foreach_add_(totals, guests)
            if self._appointed:
                self._counted.append(torch.linalg.vector_norm(self._appointed_sums))
        self._reduction = Pending(self._column, None)
        self._summed = self._owned.bfloat16() if self._bf16 else self._owned
        if self._owned.numel() and self._takers:
            self._reduction = self._column.reduce(self._summed, self._takers[0])
        elif self._owned.numel():
            self._reduction = self._column.all_reduce(self._summed)

    def answer(self) -> None:
        self._wait()  # the outbox is about to be written to
        for taker in self._takers[1:] if self._owned.numel() else ():
            self._pass_on(self._takers[0], taker)
        if self._replies or self._bf16:
            self._reduction.wait()
        if self._bf16:
            self._summed = self._owned.copy_(self._summed)
        for totals, replies in self._replies:
            private.foreach_copy_(replies, totals)
        self._pending = [
            leg.group.all_to_all(leg.returns, leg.replies, leg.out_sizes, leg.in_sizes)
            for leg in self._legs
            if leg.answered
        ]

    def _pass_on(self, source: int, target: int) -> None:
        column, count = self._column, self._owned.numel()
        worker = column.members[column.rank]
        taken = [count * ((peer, worker) == (source, target)) for peer in column.members]
        sent = [count * ((worker, peer) == (source, target)) for peer in column.members]
        if worker in (source, target):
            self._reduction.wait()
        else:
            self._passed.append(self._reduction)
        inbox, outbox = (self._summed[: sum(sizes)] for sizes in (taken, sent))
        self._reduction = column.all_to_all(inbox, outbox, taken, sent)

    def finish(self) -> None:
        """Put the sums in order, which frees the scratch buffers."""
        if self._replies or self.reordered:
            self._wait()
        if self.reordered:
            self._counted.append(torch.linalg.vector_norm(self._stripe()))
            for gradient, runs in self._order:
                gradient.assemble(runs)

    def counted(self) -> list[Tensor]:
        """Wait for all rounds. Returns what only this worker counts in the norm: sums, or norms."""
        self._wait()
        while self._passed:
            self._passed.pop().wait()
        counted = self._counted if self.reordered else [*self._counted, self._stripe()]
        return [sums for sums in counted if sums.numel()]

    def _stripe(self) -> Tensor:
        self._reduction.wait()
        takers = self._takers or self._column.members
        if (worker := self._column.members[self._column.rank]) not in takers:
            return self._owned[:0]
        return self._owned.tensor_split(len(takers))[takers.index(worker)]

    def _wait(self) -> None:
        while self._pending:
            self._pending.pop().wait()

    def _scratch_sizes(self) -> list[list[int]]:
        legs = [(sum(leg.in_sizes), sum(leg.out_sizes) * self.reordered) for leg in self._legs]
        return [[n for n, _ in legs], [size_of(self._appointed)], [n for leg in legs for n in leg]]

    def _cuts(self, routes: list[Move]) -> Cuts:
        units: dict[int, ranges.Ranges] = {}
        for route in routes:
            units[route.space] = ranges.union(units.get(route.space, ()), route.units)
        cuts = [
            (g, tuple(units.get(space, ()) for space in g.entry.placement.spaces))
            for g in self.gradients
        ]
        return [(gradient, cut) for gradient, cut in cuts if any(cut)]


def _split(flat: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return flat[: sum(sizes)].split(sizes) if sizes else ()


def _by_gradient(pieces: list[tuple[Gradient, Piece]]) -> dict[int, list[Piece]]:
    return {id(gradient): [piece] for gradient, piece in pieces}


def _beside(sums: dict[int, list[Piece]], flat: Tensor, leg: _Leg) -> list[Views]:
    """For each peer, matching views of the sums and of its guests in `flat`."""
    found = []
    for run, guests in zip(flat.split(leg.in_sizes), leg.guests, strict=True):
        pairs = [
            pair
            for gradient, guest in carve(run, guests)
            for total in sums[id(gradient)]
            for pair in gradient.entry.placement.views(*total, *guest)
        ]
        if pairs:
            found.append(([total for total, _ in pairs], [guest for _, guest in pairs]))
    return found
