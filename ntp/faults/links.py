"""The fault `bad_link`: a group that flips a bit of each message from some peers."""

from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor

from ntp.comm.group import Group, Pending
from ntp.comm.reads import ReadGroup
from ntp.faults.injector import flip_bit


class _Garbling:
    members: tuple[int, ...]
    rank: int

    def __init__(self, bad_peers: Collection[int | None], *arguments: Any) -> None:
        """`bad_peers` grows as faults fire. None in it stands for every peer."""
        super().__init__(*arguments)
        self._bad_peers = bad_peers

    def all_to_all(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int]
    ) -> Pending:
        pending = super().all_to_all(output, input, output_sizes, input_sizes)  # type: ignore[misc]
        return self._garbled(pending, zip(self.members, output.split(output_sizes), strict=True))

    def _garbled(self, pending: Pending, arrivals: Iterable[tuple[int, Tensor]]) -> Pending:
        bad = self.members if None in self._bad_peers else self._bad_peers
        own = self.members[self.rank]
        return _Garbled(pending, [x for peer, x in arrivals if peer != own and peer in bad])


class GarblingGroup(_Garbling, Group):
    def ring_all_reduce(self, tensor: Tensor) -> Pending:
        neighbour = self.members[self.rank - 1]  # from whom the sum comes
        return self._garbled(super().ring_all_reduce(tensor), [(neighbour, tensor)])


class GarblingReadGroup(_Garbling, ReadGroup):
    pass


class _Garbled(Pending):
    def __init__(self, pending: Pending, messages: list[Tensor]) -> None:
        self._pending, self._messages = pending, messages

    def wait(self) -> None:
        self._pending.wait()
        while self._messages:
            if (message := self._messages.pop()).numel():
                flip_bit(message.data)
