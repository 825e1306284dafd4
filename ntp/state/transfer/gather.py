"""Collects the whole weights in one worker's host memory, a chunk at a time."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor

from ntp.comm.group import Group
from ntp.layout.layout import Move, Replica
from ntp.layout.units import combined, without
from ntp.parallel.plans.registry import Entry
from ntp.state.live.holdings import Holdings, StateTensor
from ntp.state.transfer.chunks import Chunk, Corrupt, chunked, pieces_of


def gather_weights(
    holdings: Holdings,
    replica: Replica,
    group: Group,
    leader: int,
    chunk_bytes: int,
    corrupt: Corrupt,
    wanted: Callable[[Entry], bool],
) -> dict[str, Tensor] | None:
    """All of the leader's replica call this. Tied names get one tensor, as in `state_dict`."""
    model, geometry = holdings.model, holdings.model.geometry
    moves: dict[int, list[Move]] = {space: [] for space in range(len(geometry.spaces))}
    covered = geometry.nothing
    for members in reversed(replica.groups):  # only the last stage runs all of a forward pass
        for worker in members.workers:
            share = members.share(geometry, worker)
            for space, units in enumerate(without(share, covered)):
                moves[space] += [Move(worker, leader, space, units)] * bool(units)
            covered = combined(covered, share)

    entries = [entry for entry in model.trained.entries if wanted(entry)]
    pieces = [
        piece
        for entry in entries
        for space in dict.fromkeys(entry.placement.spaces)
        for piece in pieces_of(holdings, StateTensor(entry), moves[space], chunk_bytes)
    ]
    receives = group.members[group.rank] == leader
    wholes = {
        id(entry.tensor): torch.empty(entry.placement.shape, dtype=entry.tensor.dtype, device="cpu")
        for entry in (entries if receives else ())
    }
    for chunk in chunked(pieces, chunk_bytes):
        for piece, view in Chunk(holdings, group, chunk).receive(corrupt):
            entry = piece.state.entry
            whole = wholes[id(entry.tensor)]
            entry.placement.copy(whole, entry.placement.whole, view.cpu(), piece.cut)
    if not receives:
        return None
    everything = len(entries) == len(model.trained.entries)
    return OrderedDict(
        (name, wholes.get(id(value), value))
        for name, value in model.state_dict().items()
        if id(value) in wholes or (everything and name.endswith("_extra_state"))
    )
