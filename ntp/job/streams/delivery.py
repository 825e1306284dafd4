"""Brings one step's samples from their readers to the replicas that train on them.

The first workers of all stage groups take part, on the host. Each stream has one reader among them.

    announce   each reader draws its samples, and tells each worker how many bytes it will get
    send       or, if a stream has ended, all deal the step again without it
    receive    a replica's first worker gets its samples, and all get the streams' new positions

A phase waits only for the collective of the phase before. So where each is run a step after the
last, no replica waits for another. All run the same phases in the same order. After a halt a
delivery is dropped, and the readers still have its samples.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch

from ntp.comm.group import Group
from ntp.job.streams.drawn import Drawn
from ntp.job.streams.positions import CPU
from ntp.job.streams.sharing import interleave
from ntp.state import codec

ANNOUNCED, SENT, RECEIVED = 1, 2, 3


@dataclass(frozen=True)
class Readers:
    """What the deliveries of one generation share."""

    group: Group
    loaders: list[int]  # by replica: the rank of its first worker
    own: Mapping[int, Drawn]  # by stream
    lengths: dict[int, int]  # of the streams that are known to end


class Delivery:
    def __init__(
        self, readers: Readers, before: list[int], wanted: int, deal: Callable[[int], list[int]]
    ) -> None:
        """`before` has the samples taken from each stream. `deal` shares some among replicas."""
        self.wanted, self.start = wanted, sum(before)
        self._readers, self._before, self._deal = readers, before, deal
        self._phases, self._done = self._run(), 0
        # Once it is sent:
        self.after: list[int] = []
        self.counts: list[int] = []  # by replica
        # Once it is received:
        self.samples: list[bytes] = []
        self.positions: dict[int, bytes] = {}  # of the streams that it takes from
        self.error = ""

    def advance(self, phase: int) -> None:
        while self._done < phase:
            next(self._phases, None)
            self._done += 1

    def _run(self) -> Iterator[None]:
        group, lengths, waited = self._readers.group, self._readers.lengths, False
        while True:
            parcels, end = self._pack()
            notes = torch.tensor([[len(parcel), *end] for parcel in parcels], device=CPU)
            heard, sizes = torch.empty_like(notes), [3] * group.size
            pending = group.all_to_all(heard.view(-1), notes.view(-1), sizes, sizes)
            if not waited:
                waited = True
                yield
            pending.wait()
            sizes, streams, ends = heard.T.tolist()
            if max(streams) < 0:
                break
            lengths |= {k: end for k, end in zip(streams, ends, strict=True) if k >= 0}
        sent = torch.frombuffer(bytearray().join(parcels), dtype=torch.uint8)
        received = torch.empty(sum(sizes), dtype=torch.uint8, device=CPU)
        pending = group.all_to_all(received, sent, sizes, list(map(len, parcels)))
        del parcels
        yield
        pending.wait()
        found: dict[int, bytes] = {}
        for parcel in received.split(sizes):
            error, positions, places, samples = codec.decode(parcel.numpy().tobytes(), CPU)
            self.error = self.error or error
            self.positions |= positions
            found.update(zip(places, samples, strict=True))
        self.samples = [found[place] for place in sorted(found)]

    def _pack(self) -> tuple[list[bytes], tuple[int, int]]:
        """A parcel for each worker; and a stream that proves too short and its length, or -1."""
        readers, before = self._readers, self._before
        sources, self.after = interleave(before, readers.lengths, self.wanted)
        self.counts = self._deal(len(sources))
        wanted = {k: drawn for k, drawn in readers.own.items() if self.after[k] > before[k]}
        for stream, drawn in wanted.items():  # so that they read at once
            drawn.ask_up_to(self.after[stream])
        samples, positions, error = {}, {}, ""
        for stream, drawn in wanted.items():
            items = drawn.items(before[stream], self.after[stream])
            if before[stream] + len(items) == self.after[stream]:
                samples[stream], positions[stream] = iter(items), items[-1][1].encode()
            elif drawn.ended:
                return [b""] * readers.group.size, (stream, before[stream] + len(items))
            else:
                error = drawn.error
        parts: list[tuple[list[int], list[bytes]]] = [([], []) for _ in readers.group.members]
        ranks = (r for r, n in zip(readers.loaders, self.counts, strict=True) for _ in range(n))
        for place, (stream, rank) in enumerate(zip(sources, ranks, strict=True)):
            if stream in samples:
                parts[rank][0].append(place)
                parts[rank][1].append(next(samples[stream])[0])
        return [codec.encode([error, positions, *part], "samples") for part in parts], (-1, -1)
