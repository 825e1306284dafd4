"""What a model is made of, and who holds it while the job is healthy."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import mul

from ntp.layout import ranges
from ntp.layout.grid import Grid
from ntp.layout.ranges import Ranges

# The units that one worker holds of each space, in the order of `Geometry.spaces`.
Share = tuple[Ranges, ...]

# Space 0 has a single unit, which every worker holds: all that is not sharded.
REPLICATED = 0

PARTS = WEIGHTS, OPTIMIZER = "weights", "optimizer"  # of a unit's state


@dataclass(frozen=True)
class Holding:
    """The units whose weights a worker holds, and those whose optimizer state it holds."""

    weights: Share
    optimizer: Share

    @staticmethod
    def of(share: Share) -> "Holding":
        return Holding(share, share)

    def __getitem__(self, part: str) -> Share:
        return self.weights if part == WEIGHTS else self.optimizer

    def __or__(self, other: "Holding") -> "Holding":
        return Holding(*(combined(self[part], other[part]) for part in PARTS))

    def __sub__(self, other: "Holding") -> "Holding":
        return Holding(*(without(self[part], other[part]) for part in PARTS))


@dataclass(frozen=True)
class Space:
    """A family of units: one layer's query heads, its KV heads or its channels; the vocabulary."""

    name: str
    size: int  # items: heads, channels or rows
    item_params: int  # parameter elements that go with one item
    block: int = 1  # items in a unit; the last unit may have fewer
    follows: int | None = None  # KV heads go wherever a query head of this space needs them

    @property
    def units(self) -> int:
        return -(-self.size // self.block)

    def items(self, units: Ranges) -> Ranges:
        if self.block == 1:
            return units
        return tuple((a * self.block, min(b * self.block, self.size)) for a, b in units)


def block_size(size: int, tp: int) -> int:
    """The largest block, up to the 64 that suits tensor cores, that still splits evenly enough.

    The largest share may exceed an even one by 1/16 while healthy, and by 1/8 one worker short.
    Where 64 is too large anyway, also by only 1/16 when one worker runs at half speed.
    """

    def excess(block: int, degree: float) -> float:
        units = -(-size // block)
        return min(size, -(-units // degree) * block) / -(-size // degree) - 1

    return next(
        block
        for block in (64, 32, 16, 8, 4, 2, 1)
        if excess(block, tp) <= 1 / 16 and excess(block, max(tp - 1, 1)) <= 1 / 8
        if block in (1, 64) or excess(block, tp - 0.5) <= 1 / 16
    )


class Geometry:
    """A model's spaces on a job's healthy shape.

    `home[column]` is what that column holds while healthy. `owned[column]` is the part of it whose
    gradients the column reduces: a unit with several holders is owned by the first.
    """

    def __init__(self, spaces: Sequence[Space], grid: Grid) -> None:
        self.spaces = tuple(spaces)
        self.grid, self.tp = grid, grid.tp
        self.nothing: Share = ((),) * len(self.spaces)
        self.empty = Holding.of(self.nothing)
        weights = {
            index: float(space.item_params * space.block)
            for index, space in enumerate(self.spaces)
            if index != REPLICATED and space.follows is None
        }
        self._followers = {  # of each space of KV heads: its query heads, and how many share one
            index: (space.follows, self.spaces[space.follows].size // space.size)
            for index, space in enumerate(self.spaces)
            if space.follows is not None
        }
        for index, (heads, group) in self._followers.items():
            weights[heads] += self.spaces[index].item_params / group
        self._blocks = [space.block for space in self.spaces]
        self._ragged = [i for i, space in enumerate(self.spaces) if space.size % space.block]
        # The spaces that are dealt out, with one unit's weight. Heavy units go first, so that
        # light ones can even out what they leave.
        self.dealt = sorted(weights.items(), key=lambda entry: -entry[1])
        self.home_load = [0.0] * self.tp
        self.home = self._deal_home()
        self.home_holdings = tuple(map(Holding.of, self.home))
        self.owned = self._first_holders()
        self._owners = []  # of each space: columns own one range each, in their order
        for owned in zip(*self.owned, strict=True):
            columns = [column for column, units in enumerate(owned) if units]
            self._owners.append(([owned[column][-1][1] for column in columns], columns))

    def built_by(self, worker: int) -> Holding:
        """What a worker holds when it starts."""
        return self.home_holdings[self.grid.default_seat(worker).column]

    def is_dealt(self, space: int) -> bool:
        """Whether each unit of the space has just one holder in a replica."""
        return space != REPLICATED and self.spaces[space].follows is None

    def complete(self, dealt: dict[int, Ranges]) -> Share:
        """A whole share from its dealt units: add the KV heads they need and what is replicated."""
        whole = {**dealt, REPLICATED: ranges.span(0, 1)}
        for space, (heads, group) in self._followers.items():
            whole[space] = _kv_heads(dealt[heads], group)
        return tuple(map(whole.__getitem__, range(len(self.spaces))))

    def by_owner(self, space: int, units: Ranges) -> Iterator[tuple[int, Ranges]]:
        """Split units by their home column."""
        if not units:
            return
        stops, columns = self._owners[space]
        first, last = (bisect.bisect(stops, unit) for unit in (units[0][0], units[-1][1] - 1))
        for column in columns[first : last + 1]:
            if common := ranges.intersect(units, self.owned[column][space]):
                yield column, common

    def item_count(self, space: int, units: Ranges) -> int:
        what = self.spaces[space]
        beyond = max(0, units[-1][1] * what.block - what.size) if units else 0
        return ranges.count(units) * what.block - beyond

    def item_counts(self, share: Share) -> list[int]:
        counts = list(map(mul, map(ranges.count, share), self._blocks))
        for space in self._ragged:
            counts[space] = self.item_count(space, share[space])
        return counts

    def measure(self, share: Share, per_item: Sequence[int]) -> int:
        return sum(map(mul, self.item_counts(share), per_item))

    @cached_property
    def home_items(self) -> list[list[int]]:
        """For each column, of each space."""
        return list(map(self.item_counts, self.home))

    def _deal_home(self) -> tuple[Share, ...]:
        columns: list[dict[int, Ranges]] = [{} for _ in range(self.tp)]
        for space, weight in self.dealt:
            base, extra = divmod(self.spaces[space].units, self.tp)
            lightest = set(sorted(range(self.tp), key=self.home_load.__getitem__)[:extra])
            start = 0
            for column, dealt in enumerate(columns):
                stop = start + base + (column in lightest)
                dealt[space] = ranges.span(start, stop)
                self.home_load[column] += (stop - start) * weight
                start = stop
        return tuple(map(self.complete, columns))

    def _first_holders(self) -> tuple[Share, ...]:
        owned, taken = [], self.nothing
        for share in self.home:
            owned.append(without(share, taken))
            taken = combined(taken, share)
        return tuple(owned)


@lru_cache(maxsize=4096)  # layers are alike
def _kv_heads(heads: Ranges, group: int) -> Ranges:
    return ranges.merge((a // group, -(-b // group)) for a, b in heads)


def combined(a: Share, b: Share) -> Share:
    return tuple(map(ranges.union, a, b))


def without(a: Share, b: Share) -> Share:
    return tuple(map(ranges.subtract, a, b))
