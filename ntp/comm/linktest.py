"""Collectives with a known answer, which tell a link that garbles from one that is only slow."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ntp.comm.group import Group

_WORDS = 2048  # to each peer
_REACH = 36  # peers this many places away, either way round: all of the largest domain's
_MIXER = -0x61C8864680B583EB  # odd, so that all 64 bits of a word vary


class LinkTest:
    """One round of them. All members start it at the same place in the job's order."""

    def __init__(self, groups: Iterable[Group], device: torch.device, seed: int) -> None:
        self._sources: list[int | None] = []  # of each result; None for a sum
        self._words = torch.arange(seed, seed + _WORDS, device=device)
        distinct = {group.members: group for group in sorted(groups, key=lambda group: group.key)}
        tests = [self._test(group) for group in distinct.values() if group.size > 1]
        self.wrong = torch.cat([torch.zeros(0, dtype=torch.bool, device=device), *tests])

    def read(self, wrong: Iterator[float]) -> tuple[tuple[int, ...], bool]:
        """Takes `wrong`'s values. Returns whose messages were garbled, and whether a sum was."""
        failed = {source for source, flag in zip(self._sources, wrong, strict=False) if flag}
        return tuple(sorted(w for w in failed if w is not None)), None in failed

    def _test(self, group: Group) -> Tensor:
        size, own = group.size, group.rank
        peers = [r for r in range(size) if 0 < min((r - own) % size, (own - r) % size) <= _REACH]
        sizes = [_WORDS * (rank in peers) for rank in range(size)]
        places = torch.tensor(peers, device="cpu").to(self._words.device, non_blocking=True)
        sent, expected = self._message(own * size + places), self._message(places * size + own)
        received = torch.zeros_like(sent)
        exchange = group.all_to_all(received.view(-1), sent.view(-1), sizes, sizes)
        terms = (self._words % 251).float()  # small whole numbers, which add exactly in any order
        total = terms + own % 2
        reduction = group.all_reduce(total)
        exchange.wait()
        reduction.wait()
        self._sources += [*(group.members[rank] for rank in peers), None]
        bad_sum = (total != terms * size + size // 2).any().view(1)
        return torch.cat([(received != expected).any(dim=1), bad_sum])

    def _message(self, links: Tensor) -> Tensor:
        return (links[:, None] * _WORDS + self._words + 1) * _MIXER
