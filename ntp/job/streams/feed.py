"""The batches of an iterable dataset: delivered and collated some steps ahead."""

import functools
from collections import deque
from collections.abc import Mapping

from ntp.comm.group import Group
from ntp.control.protocol.messages import Progress, Record
from ntp.errors import DataEnded, UsageError
from ntp.job.batch_sizes import BatchSizes
from ntp.job.data import EMPTY, Samples
from ntp.job.feed import Fed, Feed
from ntp.job.generation import Generation
from ntp.job.loader import Helpers, Loader
from ntp.job.stopwatch import DATA, Stopwatch
from ntp.job.streams.delivery import RECEIVED, Delivery, Readers
from ntp.job.streams.drawn import Copies, Drawn
from ntp.job.streams.positions import CPU, Cursor, Cursors, Position
from ntp.job.streams.sharing import interleave, stream_readers
from ntp.state import codec


class StreamFeed(Feed):
    def __init__(
        self,
        samples: Samples,
        sizes: BatchSizes,
        cursors: Cursors,
        helpers: Helpers,
        stopwatch: Stopwatch,
    ) -> None:
        self._sizes, self._cursors, self._helpers = sizes, cursors, helpers
        self._stopwatch = stopwatch
        self._loader = Loader(functools.partial(_collate, samples), helpers)
        self._copies = Copies(samples.dataset, forks=helpers.prefetch > 0)
        self._drawn: dict[int, Drawn] = {}
        self._heard: dict[int, bytes] = {}  # each stream's latest position, committed or not
        self._generation = -1  # of the next three
        self._readers: Readers
        self._ahead: deque[Delivery] = deque()
        self._requests: dict[Delivery, bytes] = {}  # to collate those

    def take(self, generation: Generation, record: Record, progress: Progress) -> Fed:
        host, shared = generation.replica_group, b""
        with self._stopwatch.on(DATA):
            if (firsts := generation.firsts_group) is None:
                self._keep_open({})
            else:
                cursor = self._cursors.committed
                self._keep_open(dict.fromkeys(_own_streams(record, firsts, cursor), cursor))
                due = self._deliver(firsts, record, progress, cursor)
                if host.rank == 0:
                    shared = self._collated(due, cursor, generation.seat.replica)
        own, total, after, data = codec.decode(host.share_bytes(shared, host.members[0]), CPU)
        if not total:
            raise DataEnded if progress.cursor else UsageError(EMPTY)
        self._cursors.expect(total, after)
        return Fed(data, own, total)

    def _keep_open(self, wanted: Mapping[int, Cursor]) -> None:
        """Have just those streams, at the cursor. A reader goes on wherever it can."""
        for stream in self._drawn.keys() - wanted.keys():
            self._drawn.pop(stream).close()
        for stream, cursor in wanted.items():
            position = Position.decode(cursor.positions[stream])
            if stream in self._drawn and self._drawn[stream].move_to(position):
                continue
            if stream in self._drawn:
                self._drawn.pop(stream).close()
            if stream in self._heard:  # else nothing would show that it has not started over
                position = position._replace(first=Position.decode(self._heard[stream]).first)
            self._drawn[stream] = Drawn(self._copies, stream, cursor.order, position, self._helpers)

    def _deliver(
        self, firsts: Group, record: Record, progress: Progress, cursor: Cursor
    ) -> Delivery:
        """Take each delivery one phase further, and this step's to its end."""
        ahead, layout, prefetch = self._ahead, record.layout, self._helpers.prefetch
        if self._generation != record.generation:
            loaders = [
                firsts.members.index(r.workers[0]) if r.groups else 0 for r in layout.replicas
            ]
            self._generation = record.generation
            self._readers = Readers(firsts, loaders, self._drawn, {})
            ahead.clear()
        depth = max(2, prefetch) + RECEIVED - 1
        batches = self._sizes.coming(progress.step, depth if prefetch else 1)
        wanted = [sum(self._sizes.deal(layout, batch)) for batch in batches]
        planned = [delivery.wanted for delivery in ahead]
        if ahead and (ahead[0].start != progress.cursor or planned != wanted[: len(ahead)]):
            ahead.clear()
        before = cursor.taken
        for index, batch in enumerate(batches):
            if index == len(ahead):
                deal = functools.partial(self._sizes.deal, layout, batch)
                ahead.append(Delivery(self._readers, before, wanted[index], deal))
            ahead[index].advance(min(RECEIVED, depth - index))
            before = ahead[index].after
            if sum(before) == ahead[index].start:  # all streams have ended
                break
        if prefetch and progress.step + len(batches) < self._sizes.count:
            _, beyond = interleave(before, self._readers.lengths, wanted[-1])
            for stream, drawn in self._drawn.items():
                drawn.ask_up_to(beyond[stream])
        due = ahead.popleft()
        if due.error:
            raise UsageError(due.error)
        self._heard |= due.positions
        return due

    def _collated(self, due: Delivery, cursor: Cursor, replica: int) -> bytes:
        """What a replica's first worker tells the others."""

        def request(delivery: Delivery) -> bytes:
            start = delivery.start + sum(delivery.counts[:replica])
            return codec.encode([start, delivery.samples], "samples")

        coming = (delivery for delivery in self._ahead if delivery.samples and not delivery.error)
        self._requests = {one: self._requests.get(one) or request(one) for one in (due, *coming)}
        data = self._loader.take(list(self._requests.values()))
        positions = [due.positions.get(k, old) for k, old in enumerate(cursor.positions)]
        after = Cursor(cursor.order, due.after, positions).encode()
        return codec.encode([due.counts[replica], sum(due.counts), after, data], "step.batches")


def _own_streams(record: Record, firsts: Group, cursor: Cursor) -> list[int]:
    readers = stream_readers(record.layout, cursor.order.streams)
    return [k for k, reader in enumerate(readers) if reader == firsts.members[firsts.rank]]


def _collate(samples: Samples, request: bytes) -> bytes:
    start, encoded = codec.decode(request, CPU)
    return samples.collated(start, len(encoded), lambda at: codec.decode(encoded[at], CPU))
