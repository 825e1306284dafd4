"""Which stream each sample comes from, and which worker reads each stream."""

import heapq
from collections.abc import Mapping, Sequence

from ntp.layout.layout import Layout


def interleave(
    taken: Sequence[int], lengths: Mapping[int, int], count: int
) -> tuple[list[int], list[int]]:
    """The streams of the next `count` samples, and how many each has given by then.

    They take turns, so sample `i` comes from stream `i mod n` until one ends. It is then left out.
    """
    after, sources = list(taken), list[int]()
    turns = sorted((given, stream) for stream, given in enumerate(taken))
    while turns and len(sources) < count:
        given, stream = heapq.heappop(turns)
        if given != lengths.get(stream):
            sources.append(stream)
            after[stream] += 1
            heapq.heappush(turns, (given + 1, stream))
    return sources, after


def stream_readers(layout: Layout, streams: int) -> list[int]:
    """Each is the first worker of a stage group. A stream stays there unless that is parked."""
    replicas, stages = len(layout.replicas), len(layout.stage_degrees[0])
    firsts = [group.workers[0] for group in layout.groups]
    at_home = {layout.places[worker][:2]: worker for worker in firsts}
    homes = ((stream % replicas, stream // replicas % stages) for stream in range(streams))
    return [at_home.get(home, firsts[stream % len(firsts)]) for stream, home in enumerate(homes)]
