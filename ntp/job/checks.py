"""A worker's checks for corruption before a vote. Their results come with the step's one read."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ntp.comm.linktest import LinkTest
from ntp.comm.mesh import Mesh
from ntp.control.protocol.messages import Evidence
from ntp.layout.layout import Layout
from ntp.state.live.fingerprints import Fingerprints
from ntp.state.transfer.chunks import Corrupt


class Checks:
    def __init__(self, transfers: list[Corrupt]) -> None:
        self.transfers = transfers
        self._links: LinkTest | None = None
        self._fingerprints: Fingerprints | None = None

    def test_links(self, mesh: Mesh, layout: Layout, seed: int) -> None:
        """All who train call it, after all of the step's other collectives."""
        self._links = LinkTest(mesh.device_groups(layout.seats), mesh.device, seed)

    def compare_copies(self, fingerprints: Fingerprints) -> None:
        self._fingerprints = fingerprints

    def read(self, sums: Sequence[Tensor]) -> tuple[list[float], Evidence, int]:
        """Returns the elements of `sums`, what the checks found, and the fingerprints' skew."""
        links, fingerprints = self._links, self._fingerprints
        counts = [(source, n) for corrupt in self.transfers for source, n in corrupt.items()]
        parts = [*sums, *(count.to(sums[0].device) for _, count in counts)]
        parts += [links.wrong] if links else []
        parts += [fingerprints.measure()] if fingerprints else []
        values = iter(torch.cat([part.to(torch.float64).view(-1) for part in parts]).tolist())
        numbers = list(itertools.islice(values, sum(map(Tensor.numel, sums))))
        bad_transfers = tuple(source for source, _ in counts if next(values))
        bad_links, bad_sum = links.read(values) if links else ((), False)
        prints, skew = fingerprints.read(values) if fingerprints else ((), 0)
        return numbers, Evidence(prints, bad_links, bad_sum, bad_transfers), skew
