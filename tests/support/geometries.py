"""Models as the planner sees them."""

from ntp.layout.grid import Grid
from ntp.layout.units import Geometry, Space, block_size


def transformer(heads, kv_heads, channels, vocab, layers, replicas, tp, hidden=64, stages=1):
    spaces = [Space("replicated", 1, hidden), Space("rows", vocab, hidden, block_size(vocab, tp))]
    for _ in range(layers):
        spaces.append(Space("heads", heads, 2 * hidden * hidden // heads + 1))
        spaces.append(Space("kv", kv_heads, 2 * hidden * hidden // heads + 1, 1, len(spaces) - 1))
        spaces.append(Space("channels", channels, 3 * hidden, block_size(channels, tp)))
    return Geometry(spaces, Grid(replicas, tp, stages))
