"""Keeps what a script does to a model on the meta device, so that `weights=` does not undo it.

torch drops what is loaded into a meta tensor, as `PeftModel.from_pretrained` does a whole adapter.
"""

import functools
import threading
import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ntp import private
from ntp.errors import UsageError

_LOADED, _PUT_IN = "_ntp_loaded", "_ntp_put_in"  # attributes, so that a module's copy has them too
_watched: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_script = threading.local()  # `adapters`: the name of each module of one that was loaded


@functools.cache
def watch() -> None:
    """In a worker, before `train` runs."""
    private.before_loading(_remember)
    nn.modules.module.register_module_parameter_registration_hook(_note_parameter)
    nn.modules.module.register_module_module_registration_hook(_note_module)


def was_watched(module: nn.Module) -> bool:
    """Whether it got its parameters after `watch`, so that no load into it can have been missed."""
    return module in _watched


def was_put_in(tensor: Tensor) -> bool:
    """Whether it is real, and has taken the place of a parameter on the meta device."""
    return bool(vars(tensor).get(_PUT_IN))


def take(model: nn.Module) -> dict[int, Tensor]:
    """The values that were loaded, by the id of the tensor that should have them."""
    adapters, found = vars(_script).pop("adapters", {}), {}
    for prefix, module in model.named_modules():
        adapters.pop(module, None)
        for name, values in vars(module).pop(_LOADED, {}).items():
            if (tensor := getattr(module, name)).shape != values.shape:
                raise _dropped(f"{prefix}.{name} was resized")
            found[id(tensor)] = values
    for name in adapters.values():
        raise _dropped(f"{name} was merged or removed")
    return found


def _dropped(what: str) -> UsageError:
    return UsageError(
        f"{what} on the meta device, which drops the values that were loaded. Do that to a model "
        "from from_pretrained. If it is too large, save the result once, and name it in weights=."
    )


def _remember(module: nn.Module, state: Mapping[str, Any], prefix: str) -> None:
    for name, own in (
        *module.named_parameters(recurse=False),
        *module.named_buffers(recurse=False),
    ):
        values = state.get(prefix + name)
        if own.is_meta and isinstance(values, Tensor) and not values.is_meta:
            vars(module).setdefault(_LOADED, {})[name] = values.detach()
            if ".lora_" in prefix:
                vars(_script).setdefault("adapters", {})[module] = prefix.rstrip(".")


def _note_parameter(module: nn.Module, name: str, new: Tensor) -> None:
    _watched.add(module)
    vars(module).get(_LOADED, {}).pop(name, None)
    if getattr(private.registered(module, name), "is_meta", False) and not new.is_meta:
        vars(new)[_PUT_IN] = True


def _note_module(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    old = private.registered(parent, name)
    if isinstance(old, nn.Module) and new is not None and any(p.is_meta for p in old.parameters()):
        for parameter in set(new.parameters()) - set(old.parameters()):
            vars(parameter)[_PUT_IN] = not parameter.is_meta
