"""Says what a derived plan leaves whole, since that is what may not fit."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from ntp.parallel.plans.registry import Entry, Layer

_MOST_NAMED = 5


def describe_replicated(
    entries: Sequence[Entry], layers: Sequence[Layer], left_whole: Mapping[str, str]
) -> str:
    sizes, total = Counter[str](), 0
    for entry in entries:
        total += (size := math.prod(entry.placement.shape) * entry.tensor.element_size())
        if not entry.placement.segments:
            sizes[_part(entry, layers[0].name if layers else "")] += size
    named = [f"{name} ({_bytes(size)})" for name, size in sizes.most_common(_MOST_NAMED)]
    if rest := sizes.most_common()[_MOST_NAMED:]:
        named.append(f"{len(rest)} smaller parts ({_bytes(sum(size for _, size in rest))})")
    reasons = "".join(f". {name} is not split: {why}" for name, why in left_whole.items())
    return (
        f"of {_bytes(total)} of weights, {sizes.total():,} bytes stay replicated: "
        f"{', '.join(named) or 'none'}{reasons}"
    )


def _part(entry: Entry, layer: str) -> str:
    """A child of the layers, or the outermost module beside them."""
    name = re.sub(r"\.\d+(?=\.)", ".*", entry.name.removeprefix("base_model.model.")).split(".")
    path = re.sub(r"\.\d+$", ".*", layer).split(".")
    depth = next((i for i, (a, b) in enumerate(zip(name, path, strict=False)) if a != b), len(path))
    return ".".join(name[: depth + 1 + bool(entry.regions)])


def _bytes(count: int) -> str:
    power = min(4, (len(str(count)) - 1) // 3)
    return f"{count / 1000**power:.4g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"
