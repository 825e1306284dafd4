"""The groups that a worker belongs to under a layout. It is computed without communicating."""

from collections.abc import Sequence

from ntp.comm.group import GroupKey
from ntp.layout.layout import Layout, Move
from ntp.layout.units import REPLICATED, WEIGHTS, Geometry
from ntp.parallel.gradients.rounds import SyncGroups
from ntp.state.transfer.reshard import transfer_group


class Membership:
    """One worker's groups. Each is None unless it is a member; a parked one may move state."""

    def __init__(
        self, geometry: Geometry, layout: Layout, moves: Sequence[Move], worker: int, reads: bool
    ) -> None:
        """With `reads` the movers use UCX, and so their group is not among the `keys`."""

        def if_member(key: GroupKey) -> GroupKey | None:
            return key if worker in key.members else None

        firsts = tuple(group.workers[0] for group in layout.groups)
        self.firsts = if_member(GroupKey("host", firsts))
        self.movers = if_member(transfer_group(moves))
        self.settings_source, self.receivers = _settings_group(moves, worker)
        ends = ((move.source, move.target) for move in moves if self.movers)
        self.partners = sorted({w for pair in ends if worker in pair for w in pair} - {worker})
        self.keys = set(filter(None, (self.firsts, None if reads else self.movers, self.receivers)))
        if worker in layout.seats:
            index, stage, _ = layout.seats[worker]
            replica, spans = layout.replicas[index], geometry.spans_of(stage)
            self.sync = [SyncGroups.of(geometry, layout, worker, span) for span in spans]
            self.keys.update(*(groups.keys for groups in self.sync))
            self.keys.add(GroupKey("host", replica.workers))
            own, groups = replica.groups[stage].workers, replica.groups
            # The members of the hand-overs' groups, with the stage before and the one after.
            self.before = groups[stage - 1].workers + own if stage else ()
            self.after = own + groups[stage + 1].workers if groups[stage + 1 :] else ()
            for peers in filter(None, (own, self.before, self.after)):
                self.keys |= {GroupKey("tensor", peers), GroupKey("host", peers)}


def _settings_group(moves: Sequence[Move], worker: int) -> tuple[int, GroupKey | None]:
    """Returns the worker that sends this one the optimizer's settings, and the group for them."""
    replicated = [move for move in moves if move.space == REPLICATED and WEIGHTS in move.parts]
    for move in replicated:
        if worker in (move.source, move.target):
            receivers = [other.target for other in replicated if other.source == move.source]
            return move.source, GroupKey("host", tuple(sorted([move.source, *receivers])))
    return worker, None
