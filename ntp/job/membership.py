"""The groups that a worker belongs to under a layout. It is computed without communicating."""

from collections.abc import Sequence

from ntp.comm.group import GroupKey
from ntp.layout.layout import Layout, Move
from ntp.layout.routes import exchanges
from ntp.layout.units import REPLICATED, Geometry
from ntp.parallel.gradients.sync import sync_groups
from ntp.state.transfer.reshard import transfer_group


class Membership:
    """One worker's groups. Each is None unless it is a member; a parked one may move state."""

    def __init__(
        self, geometry: Geometry, layout: Layout, moves: Sequence[Move], worker: int
    ) -> None:
        def if_member(key: GroupKey) -> GroupKey | None:
            return key if worker in key.members else None

        firsts = tuple(group.workers[0] for group in layout.groups)
        self.firsts = if_member(GroupKey("host", firsts))
        self.movers = if_member(transfer_group(moves))
        self.settings_source, self.receivers = _settings_group(moves, worker)
        self.keys = {key for key in (self.firsts, self.movers, self.receivers) if key is not None}
        if worker in layout.seats:
            self.exchanges = exchanges(geometry, layout, worker, (0,))
            peers = layout.group_of(worker).workers
            self.keys |= {GroupKey("tensor", peers), GroupKey("host", peers)}
            self.keys |= set(sync_groups(geometry, layout, worker, self.exchanges))


def _settings_group(moves: Sequence[Move], worker: int) -> tuple[int, GroupKey | None]:
    """Returns the worker that sends this one the optimizer's settings, and the group for them."""
    replicated = [move for move in moves if move.space == REPLICATED]
    for move in replicated:
        if worker in (move.source, move.target):
            receivers = [other.target for other in replicated if other.source == move.source]
            return move.source, GroupKey("host", tuple(sorted([move.source, *receivers])))
    return worker, None
