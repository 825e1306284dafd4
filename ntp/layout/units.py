"""What a model is made of, and who holds it while the job is healthy."""

import bisect
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from operator import mul, or_

from ntp.layout import ranges
from ntp.layout.grid import Grid
from ntp.layout.ranges import Ranges

# The units that one worker holds of each space, in the order of `Geometry.spaces`.
Share = tuple[Ranges, ...]

# The stages that hold a space: as a rule one, and two for tied embeddings.
Span = tuple[int, ...]

# Space 0 has a single unit, which every worker holds: all that is neither sharded nor one stage's.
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
    stages: Span = (0,)
    replicated: bool = False  # its one unit is all of those stages' tensors that are not sharded
    model: int = 0  # 0 for the one that trains; the frozen ones count from 1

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


class Stage:
    """What the groups of one pipeline stage hold while they are healthy, by column."""

    def __init__(self, geometry: "Geometry", index: int, load: list[float]) -> None:
        self.spaces = frozenset(i for i, span in enumerate(geometry.spans) if index in span)
        self.dealt = [entry for entry in geometry.dealt if entry[0] in self.spaces]
        self.load = load  # in parameters
        self.home = tuple(only(share, self.spaces) for share in geometry.home)
        self.holdings = tuple(map(Holding.of, self.home))
        self.items = list(map(geometry.item_counts, self.home))  # of each space
        self._empty = geometry.nothing
        self._whole = [space for space in self.spaces if geometry.is_replicated(space)]
        self._followers = [(s, *x) for s, x in geometry.followers.items() if s in self.spaces]
        # The blocks whose optimizer state some groups may do without, the heaviest first: each
        # one's dealt space, and its parameters. What several stages hold is kept by all.
        blocks = {
            space: round(weight * geometry.spaces[space].size / geometry.spaces[space].block)
            for space, weight in self.dealt
            if geometry.spans[space] == (index,) and not geometry.spaces[space].model
        }
        self.blocks = dict(sorted(blocks.items(), key=lambda block: -block[1]))
        self._leaders = geometry.leaders
        self.holding = lru_cache(maxsize=4096)(self._holding)

    def _holding(self, share: Share, keeps: tuple[int, ...]) -> Holding:
        """Of a worker that computes with `share`, in a group that keeps those blocks' state."""
        dropped = self.blocks.keys() - keeps
        pairs = zip(share, self._leaders, strict=True)
        return Holding(share, tuple(() if leader in dropped else units for units, leader in pairs))

    def complete(self, dealt: dict[int, Ranges]) -> Share:
        """A whole share from its dealt units: add the KV heads they need and what is replicated."""
        return _complete(self._empty, dealt, self._whole, self._followers)


class Geometry:
    """A model's spaces on a job's healthy shape.

    `home[column]` is what that column holds while healthy, over all stages; `stages` has each one's
    part. `owned[column]` is what the column reduces the gradients of: a unit with several holders
    is owned by the first. A space that several stages hold has the same columns in all of them.
    """

    def __init__(self, spaces: Sequence[Space], grid: Grid, work: Sequence[float] = ()) -> None:
        """`work` has each stage's time for a sample, in any unit."""
        self.spaces = tuple(spaces)
        self.grid, self.tp = grid, grid.tp
        self.work = [own / max(work) for own in work] if any(work) else [1.0] * grid.stages
        self.item_params = [space.item_params for space in self.spaces]
        self.nothing: Share = ((),) * len(self.spaces)
        self.empty = Holding.of(self.nothing)
        # For each space, the stages that hold it.
        self.spans = (tuple(range(grid.stages)), *(space.stages for space in self.spaces[1:]))
        weights = {
            index: float(space.item_params * space.block)
            for index, space in enumerate(self.spaces)
            if self.is_dealt(index)
        }
        self.followers = {  # of each space of KV heads: its query heads, and how many share one
            index: (space.follows, self.spaces[space.follows].size // space.size)
            for index, space in enumerate(self.spaces)
            if space.follows is not None
        }
        for index, (heads, group) in self.followers.items():
            weights[heads] += self.spaces[index].item_params / group
        # For each space, the one that names its block: for KV heads, that of their query heads.
        self.leaders = [x.follows or index for index, x in enumerate(self.spaces)]
        self._blocks = [space.block for space in self.spaces]
        self._ragged = [i for i, space in enumerate(self.spaces) if space.size % space.block]
        # The spaces that are dealt out, with one unit's weight. Heavy units go first, so that
        # light ones can even out what they leave.
        self.dealt = sorted(weights.items(), key=lambda entry: -entry[1])
        loads = [[0.0] * self.tp for _ in range(grid.stages)]
        self.home = self._deal_home(loads)
        self.stages = [Stage(self, index, load) for index, load in enumerate(loads)]
        # What a replica's workers hold when they start. It repeats with each replica.
        self._built = tuple(holding for stage in self.stages for holding in stage.holdings)
        self.owned = self._first_holders()
        self._owners = []  # of each space: columns own one range each, in their order
        for owned in zip(*self.owned, strict=True):
            columns = [column for column, units in enumerate(owned) if units]
            self._owners.append(([owned[column][-1][1] for column in columns], columns))

    def built_by(self, worker: int) -> Holding:
        """What a worker holds when it starts."""
        return self._built[worker % len(self._built)]

    def built_by_each(self, workers: Iterable[int]) -> dict[int, Holding]:
        built, count = self._built, len(self._built)
        return {worker: built[worker % count] for worker in workers}

    def is_whole(self, holdings: Iterable[Holding]) -> bool:
        """Whether between them they have all of the model's state."""
        found = reduce(or_, set(holdings), self.empty)
        whole = tuple(ranges.span(0, space.units) for space in self.spaces)
        return found == Holding.of(whole)

    def is_replicated(self, space: int) -> bool:
        return space == REPLICATED or self.spaces[space].replicated

    def is_dealt(self, space: int) -> bool:
        """Whether each unit of the space has just one holder in a group."""
        return not self.is_replicated(space) and self.spaces[space].follows is None

    def spans_of(self, stage: int) -> list[Span]:
        """Those that have any of the stage's parameters. Its own comes first."""
        pairs = zip(self.spans, self.spaces, strict=True)
        shared = {span for span, space in pairs if stage in span and space.item_params}
        return [(stage,), *sorted(shared - {(stage,)})]

    def by_owner(self, space: int, units: Ranges) -> Iterator[tuple[int, Ranges]]:
        """Split units by their home column."""
        if not units:
            return
        stops, columns = self._owners[space]
        first, last = bisect.bisect(stops, units[0][0]), bisect.bisect(stops, units[-1][1] - 1)
        for column in columns[first : last + 1]:
            if common := ranges.intersect(units, self.owned[column][space]):
                yield column, common

    def item_count(self, space: int, units: Ranges) -> int:
        what = self.spaces[space]
        beyond = max(0, units[-1][1] * what.block - what.size) if units else 0
        return ranges.count(units) * what.block - beyond

    def item_counts(self, share: Share) -> list[int]:
        pairs = zip(share, self._blocks, strict=True)
        counts = [ranges.count(units) * block if units else 0 for units, block in pairs]
        for space in self._ragged:
            counts[space] = self.item_count(space, share[space])
        return counts

    def measure(self, share: Share, per_item: Sequence[int]) -> int:
        return sum(map(mul, self.item_counts(share), per_item))

    def _deal_home(self, loads: list[list[float]]) -> tuple[Share, ...]:
        """Each model is dealt as if it were alone, since it is sharded before the next is seen."""
        columns: list[dict[int, Ranges]] = [{} for _ in range(self.tp)]
        alone: dict[tuple[int, int], list[float]] = defaultdict(lambda: [0.0] * self.tp)
        for space, weight in self.dealt:
            base, extra = divmod(self.spaces[space].units, self.tp)
            holders = [loads[stage] for stage in self.spans[space]]
            holders += [alone[self.spaces[space].model, stage] for stage in self.spans[space]]
            lightest = set(sorted(range(self.tp), key=holders[-1].__getitem__)[:extra])
            start = 0
            for column, dealt in enumerate(columns):
                stop = start + base + (column in lightest)
                dealt[space] = ranges.span(start, stop)
                for load in holders:
                    load[column] += (stop - start) * weight
                start = stop
        whole = list(filter(self.is_replicated, range(len(self.spaces))))
        followers = [(space, *heads) for space, heads in self.followers.items()]
        return tuple(_complete(self.nothing, dealt, whole, followers) for dealt in columns)

    def _first_holders(self) -> tuple[Share, ...]:
        owned, taken = [], self.nothing
        for share in self.home:
            owned.append(without(share, taken))
            taken = combined(taken, share)
        return tuple(owned)


def _complete(
    empty: Share, dealt: dict[int, Ranges], whole: list[int], followers: list[tuple[int, int, int]]
) -> Share:
    share = list(empty)
    for space, units in dealt.items():
        share[space] = units
    for space in whole:
        share[space] = ranges.span(0, 1)
    for space, heads, group in followers:
        share[space] = _kv_heads(dealt[heads], group)
    return tuple(share)


@lru_cache(maxsize=4096)  # layers are alike
def _kv_heads(heads: Ranges, group: int) -> Ranges:
    return ranges.merge((a // group, -(-b // group)) for a, b in heads)


def only(share: Share, spaces: Container[int]) -> Share:
    return tuple(units if space in spaces else () for space, units in enumerate(share))


def combined(a: Share, b: Share) -> Share:
    return tuple(map(ranges.union, a, b))


def without(a: Share, b: Share) -> Share:
    return tuple(map(ranges.subtract, a, b))
