"""Keeps what a script loads into tensors on the meta device, which torch itself drops.

`PeftModel.from_pretrained` over a meta model does that with the whole adapter.
"""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ntp import private

_loaded: weakref.WeakKeyDictionary[nn.Module, dict[str, Tensor]] = weakref.WeakKeyDictionary()
_watched: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@functools.cache
def watch() -> None:
    """In a worker, before `train` runs."""
    private.before_loading(_remember)
    nn.modules.module.register_module_parameter_registration_hook(
        lambda module, *_: _watched.add(module)
    )


def was_watched(module: nn.Module) -> bool:
    """Whether it got its parameters after `watch`, so that no load into it can have been missed."""
    return module in _watched


def take(model: nn.Module) -> dict[int, Tensor]:
    """The values that were loaded, by the id of the tensor that should have them."""
    places = ((module, _loaded.pop(module, {})) for module in model.modules())
    return {id(getattr(owner, name)): v for owner, values in places for name, v in values.items()}


def _remember(module: nn.Module, state: Mapping[str, Any], prefix: str) -> None:
    for name, own in (
        *module.named_parameters(recurse=False),
        *module.named_buffers(recurse=False),
    ):
        values = state.get(prefix + name)
        if own.is_meta and isinstance(values, Tensor) and not values.is_meta:
            _loaded.setdefault(module, {})[name] = values.detach()
