"""Where a step's batches come from. `IndexedFeed` is for map-style datasets."""

from typing import NamedTuple, Protocol

from ntp.control.protocol.messages import Progress, Record
from ntp.job.batch_sizes import BatchSizes
from ntp.job.data import Samples
from ntp.job.generation import Generation
from ntp.job.loader import Helpers, Loader
from ntp.job.resuming import ScriptSetup
from ntp.job.stopwatch import DATA, Stopwatch


class Fed(NamedTuple):
    data: bytes  # this replica's micro-batches, encoded
    own: int  # samples in those
    total: int  # in the step


class Feed(Protocol):
    def take(self, generation: Generation, record: Record, progress: Progress) -> Fed:
        """All who train call it before each try. It communicates, and may raise `DataEnded`."""


class IndexedFeed(Feed):
    """A replica's first worker loads its samples, and sends the others the batches."""

    def __init__(
        self,
        samples: Samples,
        sizes: BatchSizes,
        setup: ScriptSetup,
        helpers: Helpers,
        stopwatch: Stopwatch,
    ) -> None:
        self._sizes, self._setup, self._stopwatch = sizes, setup, stopwatch
        self._loader = Loader(lambda request: samples.load(*map(int, request.split())), helpers)
        self._depth = 1 + helpers.prefetch

    def take(self, generation: Generation, record: Record, progress: Progress) -> Fed:
        host, replica = generation.replica_group, generation.seat.replica
        runs, cursor, data = [], progress.cursor, b""
        for batch in self._sizes.coming(progress.step, 1 if host.rank else self._depth):
            counts = self._sizes.deal(record.layout, batch)
            runs.append((cursor + sum(counts[:replica]), counts[replica], sum(counts)))
            cursor += sum(counts)
        if host.rank == 0:
            with self._stopwatch.on(DATA):
                data = self._loader.take([b"%d %d" % run[:2] for run in runs])
        data = host.share_bytes(data, host.members[0])
        start, own, total = runs[0]
        self._setup.batches = start, own, data
        return Fed(data, own, total)
