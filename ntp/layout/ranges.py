"""Sets of integers as sorted half-open ranges that neither overlap nor touch."""

from collections.abc import Iterable, Iterator

Ranges = tuple[tuple[int, int], ...]


def span(start: int, stop: int) -> Ranges:
    return ((start, stop),) if start < stop else ()


def count(ranges: Ranges) -> int:
    total = 0
    for start, stop in ranges:  # planning spends its time here, and `sum` takes three times as long
        total += stop - start
    return total


def members(ranges: Ranges) -> Iterator[int]:
    for start, stop in ranges:
        yield from range(start, stop)


def merge(spans: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        elif start < stop:
            merged.append((start, stop))
    return tuple(merged)


def union(a: Ranges, b: Ranges) -> Ranges:
    return merge(a + b) if a and b and a != b else a or b


def intersect(a: Ranges, b: Ranges) -> Ranges:
    common = []
    for a0, a1 in a:
        for b0, b1 in b:
            if a0 < b1 and b0 < a1:
                common.append((a0 if a0 > b0 else b0, a1 if a1 < b1 else b1))
    return tuple(common)


def subtract(a: Ranges, b: Ranges) -> Ranges:
    if a == b:
        return ()
    rest = []
    for start, stop in a:
        for b0, b1 in b:
            if b0 < stop and start < b1:
                if start < b0:
                    rest.append((start, b0))
                start = b1
        if start < stop:
            rest.append((start, stop))
    return tuple(rest)


def split(ranges: Ranges, n: int) -> tuple[Ranges, Ranges]:
    """The lowest `n` members, and the rest."""
    for index, (start, stop) in enumerate(ranges):
        if n < stop - start:
            cut = start + n
            return ranges[:index] + span(start, cut), span(cut, stop) + ranges[index + 1 :]
        n -= stop - start
    return ranges, ()


def locate(held: Ranges, wanted: Ranges) -> Iterator[tuple[int, int]]:
    """(position, length) of each range of `wanted`, a subset, where `held` is stored in order."""
    position = 0
    for start, stop in held:
        for w0, w1 in wanted:
            if start <= w0 < stop:
                yield position + w0 - start, w1 - w0
        position += stop - start
