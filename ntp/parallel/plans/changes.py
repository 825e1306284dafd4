"""What a script has changed in a transformers model's blocks, and doing the same to a copy of it.

A change is another class, a forward method of the instance, a forward hook inside the block, or
an attention function of the script's own. Any of them may mix heads or channels.
"""

import copy
import functools
import sys
import types
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from ntp import private

_LIBRARIES = ("torch.", "transformers.", "peft.", "kernels.")
_ELEMENTWISE = (nn.SiLU, nn.GELU, nn.ReLU, nn.Dropout, nn.Identity)
_PLAIN = (nn.Linear, nn.ModuleDict, nn.ParameterDict, *_ELEMENTWISE)
_HARMLESS = ("transformers.activations", "transformers.pytorch_utils", "peft.")

Twins = Mapping[nn.Module, nn.Module]


def changes_in(block: nn.Module) -> list[str]:
    """A name for each, which differs if its code does."""
    found, family = [], type(block).__module__
    for name, part in block.named_modules():
        if private.unwrapped(part) is not part:
            continue
        kind, own = type(part), vars(part).get("forward")
        known = kind in _PLAIN or kind.__module__.startswith(_HARMLESS)
        known = known or (kind.__module__ == family and family.startswith(_LIBRARIES))
        codes = [] if known and _is_librarys(kind.forward) else [kind.forward]
        codes += [] if own is None else [own]
        codes += [] if part is block else _script_hooks(part)  # its own see whole tensors
        found += [f"{private.plain_name(name)}:{kind.__name__}:{checksum(x)}" for x in codes]
    return found


def own_attention(config: Any) -> Any:
    """The function that the script has registered and chosen, or None."""
    name = private.attention_in(config) or ""
    function = sys.modules["transformers"].AttentionInterface().get(name)
    return None if function is None or "/" in name or _is_librarys(function) else function


def runs_on_cpu(config: Any) -> bool:
    """Whether a check keeps its attention. transformers' others equal the eager one."""
    return private.attention_in(config) in ("eager", "sdpa") or own_attention(config) is not None


def checksum(function: Any) -> str:
    """Of a callable's code. It is the same in every process."""
    code = getattr(_function_of(function), "__code__", None)
    if code is None:
        return type(function).__name__
    plain = [x for x in code.co_consts if isinstance(x, int | float | str)]
    return f"{zlib.crc32(code.co_code + repr((code.co_names, plain)).encode()):08x}"


def repeat_changes(twins: Twins, blocks: Iterable[nn.Module]) -> None:
    """`twins` has the copy's module for each real one. `blocks` are real, and changed."""
    for block in blocks:
        for real in block.modules():
            if (twin := twins.get(real)) is None:
                continue
            if type(real) is not type(twin) and not isinstance(real, nn.Linear):
                twin.__class__ = type(real)
                vars(twin).update({k: v for k, v in vars(real).items() if k not in vars(twin)})
            if "forward" in vars(real):
                twin.forward = _rebound(real.forward, twins)
            for name, child in real.named_children():
                if child not in twins and not any(True for _ in child.parameters()):
                    setattr(twin, name, copy.deepcopy(child))
            for hook in () if real is block else _script_hooks(real):
                private.add_hook_like(twin, real, hook, _rebound(hook, twins))


def _script_hooks(module: nn.Module) -> list[Any]:
    hooks = (hook for table in private.forward_hooks(module) for hook in table.values())
    return [hook for hook in hooks if not _is_librarys(hook)]


def _function_of(value: Any) -> Any:
    if isinstance(value, functools.partial):
        return _function_of(value.func)
    if isinstance(value, types.MethodType):
        return _function_of(value.__func__)
    return value if isinstance(value, types.FunctionType) else type(value).__call__


def _is_librarys(value: Any) -> bool:
    """By where its code is, since `functools.wraps` copies `__module__`."""
    return (
        getattr(_function_of(value), "__globals__", {}).get("__name__", "").startswith(_LIBRARIES)
    )


def _rebound(value: Any, twins: Twins, depth: int = 6) -> Any:
    """The same, for the copy's modules. Lists and dicts are copied, so a recorder notes nothing."""

    def inner(item: Any) -> Any:
        return _rebound(item, twins, depth - 1)

    if isinstance(value, nn.Module):
        return twins.get(value, value)
    if not depth:
        return value
    if isinstance(value, functools.partial):
        return functools.partial(
            inner(value.func), *map(inner, value.args), **inner(value.keywords)
        )
    if isinstance(value, types.MethodType):
        owner = value.__self__
        return types.MethodType(inner(value.__func__), inner(_own_state(owner, twins)))
    if isinstance(value, types.FunctionType) and not _is_librarys(value):
        code = value.__code__
        names = value.__globals__ | {
            x: inner(value.__globals__[x]) for x in code.co_names if x in value.__globals__
        }
        cells = tuple(_cell(cell, inner) for cell in value.__closure__ or ())
        function = types.FunctionType(code, names, None, inner(value.__defaults__), cells)
        function.__kwdefaults__ = inner(value.__kwdefaults__)
        return function
    if type(value) in (list, tuple):
        return type(value)(map(inner, value))
    if isinstance(value, dict):
        (copied := copy.copy(value)).update({key: inner(item) for key, item in value.items()})
        return copied
    return _own_state(value, twins) if callable(value) else value


def _own_state(owner: Any, twins: Twins) -> Any:
    """A shallow copy of an object of the script's, such as a timer."""
    plain = not isinstance(owner, nn.Module | type | types.FunctionType) and hasattr(
        owner, "__dict__"
    )
    if not plain or type(owner).__module__.startswith(_LIBRARIES):
        return owner
    copied = copy.copy(owner)
    vars(copied).update(_rebound(dict(vars(owner)), twins, 3))
    return copied


def _cell(cell: types.CellType, convert: Any) -> types.CellType:
    try:
        return types.CellType(convert(cell.cell_contents))
    except ValueError:  # it has no value yet
        return cell
