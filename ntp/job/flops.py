"""A model's FLOPs, for MFU."""

import math

from torch import nn

from ntp.parallel.model import ShardedModel
from ntp.parallel.plans.families import text_config


def count_flops(model: ShardedModel) -> tuple[float, ...]:
    """FLOPs for a token, and more for each position in its sequence. Empty if unknown.

    A weight takes 2 forward and 2 for the input's gradient, and 2 more if it trains.
    A frozen model is taken to run one forward pass.
    """
    trained, *frozen = found = [_count(model.trained, 4), *(_count(x, 2) for x in model.frozen)]
    if not all(found):
        return ()
    return sum(x[0] for x in found), trained[1] + sum(x[1] for x in frozen) / 3


def _count(model: ShardedModel, if_frozen: int) -> tuple[float, ...]:
    looked_up = {id(x.weight) for x in model.module.modules() if isinstance(x, nn.Embedding)}
    looked_up -= {id(tensor) for head in model.heads for tensor in head.parameters()}
    chosen = getattr(text_config(model.root), "num_experts_per_tok", None)
    token_flops, widths = 0.0, {}
    for entry in model.parameters:
        used = float(math.prod(entry.placement.shape) * (id(entry.tensor) not in looked_up))
        for segment in entry.placement.segments:
            space = segment.space
            if space.name.endswith(" experts"):
                if not isinstance(chosen, int):
                    return ()
                used *= chosen / space.size
            elif space.name.endswith(" heads") and space.follows is None:
                widths[space.name] = space.size * segment.width
        token_flops += used * (6 if entry.tensor.requires_grad else if_frozen)
    return token_flops, 12.0 * sum(widths.values())
