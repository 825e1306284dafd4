"""Updates whole tensors in a TP group, for optimizers such as Muon. It changes no state.

    gather    a tensor's gradient, weights and state go to its owner, shared KV rows once
    step      the owner updates that copy, at its true shape
    scatter   each member gets its new shards: the weights in place of the gradient

Each round gives every member one tensor, and tensors of like cost share a round. What lasts stays
in shards, so it moves and is saved as any state is, and applying the result needs no peer.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ntp.comm.group import Group
from ntp.layout import ranges
from ntp.layout.units import Share
from ntp.parallel.gradients.gradient import Gradient
from ntp.parallel.plans.placement import Cut
from ntp.state import codec
from ntp.state.live.optimizer import ShardedOptimizer
from ntp.state.live.states import Form, Update, form_of
from ntp.state.transfer.chunks import strides_of

_ALIGNMENT = 16
_Shape = tuple[tuple[int, ...], torch.dtype]
Sum = Callable[[Tensor], object]  # adds up a tensor on the host, in place


def update_whole(
    optimizer: ShardedOptimizer,
    gradients: Sequence[Gradient],
    shares: Sequence[Share],
    group: Group,
    host_sum: Sum,
) -> list[Update]:
    """All members call it with the same entries. `shares` has theirs, by rank."""
    order = sorted(gradients, key=lambda x: -_cost(x.entry.placement.shape))
    updates: dict[int, Update] = {}
    for start in range(0, len(order), group.size):
        tensors = [_Tensor(x, shares) for x in order[start : start + group.size]]
        results = _round(optimizer, tensors, group, host_sum)
        updates |= {id(x.gradient): result for x, result in zip(tensors, results, strict=True)}
    return [updates[id(gradient)] for gradient in gradients]


def share_forms(own: Sequence[Form | None], host_sum: Sum, device: torch.device) -> list[Form]:
    """Each form comes from the one worker that has it."""
    blobs = [b"" if form is None else codec.encode(form, "the optimizer's state") for form in own]
    lengths = torch.tensor(list(map(len, blobs)), device="cpu")
    host_sum(lengths)
    parts = (blob.ljust(n, b"\0") for blob, n in zip(blobs, lengths.tolist(), strict=True))
    joined = torch.frombuffer(bytearray(b"".join(parts)), dtype=torch.uint8)
    host_sum(joined)
    return [codec.decode(x.numpy().tobytes(), device) for x in joined.split(lengths.tolist())]


class _Tensor:
    """What each member holds of one, and what of that it is the first to hold."""

    def __init__(self, gradient: Gradient, shares: Sequence[Share]) -> None:
        self.gradient, self.entry, self.placement = (
            gradient,
            gradient.entry,
            gradient.entry.placement,
        )
        self.held = list(map(self.placement.cut, shares))
        self.first: list[Cut] = []
        covered: Cut = tuple(() for _ in self.held[0])
        for cut in self.held:
            self.first.append(tuple(map(ranges.subtract, cut, covered)))
            covered = tuple(map(ranges.union, cut, covered))

    def shapes(self, cut: Cut, dtypes: Sequence[torch.dtype]) -> list[_Shape]:
        return [(self.placement.shape_of(cut), dtype) for dtype in dtypes]

    def results(self, form: Form, rank: int) -> list[_Shape]:
        """What that member gets: its weights, its sharded state, and all of the other state."""
        dtypes = [self.gradient.total.dtype, *(vars(torch)[x] for x in form["tensors"].values())]
        others = [(tuple(shape), vars(torch)[name]) for name, shape in form["others"].values()]
        return self.shapes(self.held[rank], dtypes) + others


def _round(
    optimizer: ShardedOptimizer, tensors: list[_Tensor], group: Group, host_sum: Sum
) -> list[Update]:
    rank, device = group.rank, optimizer.model.device
    own, form, results = tensors[rank] if rank < len(tensors) else None, None, []
    wholes = _gather(optimizer, tensors, group)
    if own is not None:
        weights, state = optimizer.step_whole(own.entry, *wholes)
        form = form_of(state, own.placement.shape)
        results = [weights, *(state[key] for key in (*form["tensors"], *form["others"]))]
    del wholes
    forms = share_forms([form if x is own else None for x in tensors], host_sum, device)

    sent = [own.results(form, peer) if own and form else [] for peer in range(group.size)]
    taken = [x.results(known, rank) for x, known in zip(tensors, forms, strict=True)]
    outbox, inbox = _Box(sent, group), _Box(taken, group)
    for views, cut in zip(outbox.views, own.held if own else (), strict=False):
        assert own is not None and form is not None
        for place, (view, whole) in enumerate(zip(views, results, strict=True)):
            if place > len(form["tensors"]):
                view.copy_(whole)
            else:
                own.placement.copy(view, cut, whole, own.placement.whole)
    group.all_to_all(inbox.flat, outbox.flat, inbox.sizes, outbox.sizes).wait()
    updates = []
    for tensor, known, (weights, *states) in zip(tensors, forms, inbox.views, strict=False):
        tensor.gradient.total.copy_(weights)
        keys = (*known["tensors"], *known["others"])
        updates.append(Update(known, {k: x.clone() for k, x in zip(keys, states, strict=True)}))
    return updates


def _gather(optimizer: ShardedOptimizer, tensors: list[_Tensor], group: Group) -> list[Any]:
    """In an owner: its tensor's whole weights, gradient and sharded state."""
    rank, states = group.rank, [optimizer.states.sharded(x.entry) for x in tensors]
    shards = [
        [optimizer.wide_weights(x.entry.tensor), x.gradient.total, *state.values()]
        for x, state in zip(tensors, states, strict=True)
    ]
    dtypes = [[shard.dtype for shard in own] for own in shards]
    sent = [x.shapes(x.first[rank], kinds) for x, kinds in zip(tensors, dtypes, strict=True)]
    cuts = tensors[rank].first if rank < len(tensors) else []
    outbox = _Box(sent, group)
    inbox = _Box([tensors[rank].shapes(cut, dtypes[rank]) for cut in cuts], group)
    for tensor, views, own in zip(tensors, outbox.views, shards, strict=False):
        for view, shard in zip(views, own, strict=True):
            tensor.placement.copy(view, tensor.first[rank], shard, tensor.held[rank])
    group.all_to_all(inbox.flat, outbox.flat, inbox.sizes, outbox.sizes).wait()
    if not cuts:
        return []
    placement = tensors[rank].placement
    wholes = [inbox.flat.new_empty(placement.shape, dtype=dtype) for dtype in dtypes[rank]]
    for views, cut in zip(inbox.views, cuts, strict=True):
        for whole, view in zip(wholes, views, strict=True):
            placement.copy(whole, placement.whole, view, cut)
    return [*wholes[:2], dict(zip(states[rank], wholes[2:], strict=True))]


class _Box:
    """A flat buffer with tensors of those shapes for each member, as far as they are listed."""

    def __init__(self, shapes: list[list[_Shape]], group: Group) -> None:
        shapes = shapes + [[]] * (group.size - len(shapes))
        used = [[math.prod(shape) * dtype.itemsize for shape, dtype in run] for run in shapes]
        room = [[-(-size // _ALIGNMENT) * _ALIGNMENT for size in run] for run in used]
        self.sizes = list(map(sum, room))
        self.flat = torch.empty(sum(self.sizes), dtype=torch.uint8, device=group.transport.device)
        starts = itertools.accumulate(itertools.chain(*room), initial=0)
        typed = functools.cache(self.flat.view)
        self.views = [
            [
                typed(dtype).as_strided(shape, strides_of(shape), next(starts) // dtype.itemsize)
                for shape, dtype in run
            ]
            for run in shapes
        ]


def _cost(shape: Sequence[int]) -> int:
    """As that of orthogonalizing a matrix."""
    return math.prod(shape) * (min(shape) if len(shape) > 1 else 1)
