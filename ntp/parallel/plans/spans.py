"""Which pipeline stages hold each of a model's modules.

    the vocabulary's embedding                  the first
    a layer, with all that is in it             the one that the cut gives it
    the head, and modules after the layers      the last
    any other, such as learned positions        all, since each runs the code before the layers

"After" goes by the order of definition, as the forward code cannot be seen. But a vision
tower and its projector come before the layers, wherever they are defined.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from torch import nn

from ntp.errors import UsageError
from ntp.layout.cut import LOOKUP_COST, cut_layers, stage_work
from ntp.layout.units import Span
from ntp.parallel.plans.families import is_pretrained, text_config


class Spans:
    """The cut, and the stages that it gives each module."""

    def __init__(
        self,
        root: nn.Module,
        layers: Sequence[nn.Module],
        ends: Sequence[nn.Module],
        experts: Collection[nn.Module],
        stages: int,
        given: Sequence[int],
    ) -> None:
        """`ends` has the vocabulary's embedding and then its head, as far as the plan has them."""
        self.stages, self.all = stages, tuple(range(stages))
        self.counts = [len(layers)]
        self.work: tuple[float, ...] = (1.0,)
        self._held: dict[nn.Module, set[int]] = defaultdict(set)
        self._experts = experts
        self._chosen = getattr(text_config(root), "num_experts_per_tok", None)
        if stages == 1 and not given:
            return
        if not layers:
            raise UsageError(
                f"layout.stages={stages} needs to know the model's layers, and the plan names "
                'none. Add the modules that follow one another, as in ntp.Layers("layers.*").'
            )
        first = {part for embedding in ends[:1] for part in embedding.modules()}
        inside = {part for layer in layers for part in layer.modules()}
        defined = list(root.modules())
        later = defined[defined.index(layers[-1]) :]
        last = {x for x in later if x not in inside and not isinstance(x, nn.Embedding)} - first
        last -= _beside_the_text(root, layers[0])
        last |= {part for head in ends[1:] for part in head.modules()}
        costs = [self._cost(list(layer.modules())) for layer in layers]
        outer = self._cost(first), self._cost(last)
        self.counts = cut_layers(costs, *outer, stages, given)
        self.work = stage_work(costs, *outer, self.counts)
        by_layer = (stage for stage, count in enumerate(self.counts) for _ in range(count))
        places = zip(by_layer, (layer.modules() for layer in layers), strict=True)
        for stage, modules in ((0, first), (stages - 1, last), *places):
            for module in modules:
                self._held[module].add(stage)

    def of(self, modules: Collection[nn.Module]) -> Span:
        """The stages that hold any of those."""
        return tuple(sorted({s for module in modules for s in self._held.get(module, self.all)}))

    def _cost(self, modules: Collection[nn.Module]) -> float:
        """In parameters that each token is multiplied by."""
        total = 0.0
        for module in modules:
            for tensor in module.parameters(recurse=False):
                used = LOOKUP_COST if isinstance(module, nn.Embedding) else 1
                if module in self._experts and isinstance(self._chosen, int):
                    used = self._chosen / len(tensor)
                total += tensor.numel() * used
        return total


def _beside_the_text(root: nn.Module, layer: nn.Module) -> set[nn.Module]:
    """In a model of transformers that has a language model inside it, all the rest."""
    if not is_pretrained(root) or text_config(root) is root.config:
        return set()
    owners = [x for x in root.modules() if is_pretrained(x) and layer in x.modules()]
    return set(root.modules()) - set(owners[-1].modules())
