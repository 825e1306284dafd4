"""Stored tensors that transformers renames or reshapes as it loads them.

Its files keep the form of a model's first release, such as LLaVA's `language_model.model.layers`.
"""

from collections import defaultdict
from collections.abc import Container
from typing import Any

from torch import Tensor, nn

from ntp import private
from ntp.errors import UsageError
from ntp.parallel.weights.stored import StoredTensors


class Conversions:
    """Renames the tensors in `stored`, by the model's own rules, and computes the others."""

    def __init__(self, model: nn.Module | None, stored: StoredTensors, own: Container[str]) -> None:
        """`own` has the names that need no renaming. Without a model nothing changes."""
        self._model, self._stored = model, stored
        self._sources: dict[str, list[tuple[str, Any]]] = defaultdict(list)
        if model is None:
            return
        rules, places = private.loading_rules(model), dict(stored.places)
        stored.places.clear()
        for key in sorted(places, key=_by_number):
            name, conversion = rules(key)
            targets = private.conversion_targets(conversion) if conversion else [name]
            if key in own and not any(target in own for target in targets):
                name, conversion = key, None
            stored.add(name, places[key])
            for target in targets if conversion else ():
                self._sources[target].append((name, conversion))

    def sources(self, target: str) -> list[str]:
        """The stored tensors that it is computed from; none if it is stored as it is."""
        return [name for name, _ in self._sources.get(target, ())]

    def read(self, target: str, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The whole of it."""
        stored = self._stored
        sources = [
            (name, conversion, stored.read(name, like, stored.places[name].shape, None))
            for name, conversion in self._sources[target]
            if not name.endswith(("_scale", "_scale_inv"))  # reading applies those
        ]
        whole = private.convert(self._model, sources).get(target)
        if whole is None or whole.shape != shape:
            raise UsageError(
                f"The tensors of {stored.name} do not make up {target}, of shape {list(shape)}. "
                "Check that the model's config is the one saved with the weights."
            )
        return whole.to(like.dtype)


def _by_number(key: str) -> list[tuple[int, str]]:
    """Expert 10 comes after expert 9."""
    return [(len(part) if part.isdigit() else 0, part) for part in key.split(".")]
