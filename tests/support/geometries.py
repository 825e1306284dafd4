"""Models as the planner sees them."""

from ntp.layout.grid import Grid
from ntp.layout.units import Geometry, Space, block_size


def transformer(
    heads, kv_heads, channels, vocab, layers, replicas, tp, hidden=64, stages=1, work=()
):
    """With tied embeddings, and that many layers in each stage."""
    ends, head = tuple(sorted({0, stages - 1})), 2 * hidden * hidden // heads + 1
    spaces = [Space("replicated", 1, hidden)]
    spaces.append(Space("rows", vocab, hidden, block_size(vocab, tp), stages=ends))
    for stage in range(stages):
        own = {"stages": (stage,)}
        spaces += [Space("norms", 1, hidden, replicated=True, **own)] * (stages > 1)
        for _ in range(layers):
            spaces.append(Space("heads", heads, head, **own))
            spaces.append(Space("kv", kv_heads, head, 1, len(spaces) - 1, **own))
            spaces.append(Space("channels", channels, 3 * hidden, block_size(channels, tp), **own))
    return Geometry(spaces, Grid(replicas, tp, stages), work)
