"""Python values as bytes, without pickle: decoding builds plain data and imports nothing.

The form is the length of a JSON text in 8 bytes, the text, and then the tensors' bytes.
"""

import dataclasses
import json
import sys
import zlib
from collections import Counter, OrderedDict, UserDict, defaultdict, deque
from collections.abc import Mapping
from datetime import date, datetime, time
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ntp.errors import UsageError
from ntp.state.checksum import raw

_SEQUENCES: dict[str, Any] = {c.__name__: c for c in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {c.__name__: c for c in (dict, OrderedDict, Counter)}
_FACTORIES = {"NoneType": None, **_SEQUENCES, **_MAPPINGS, "int": int, "float": float, "str": str}
_EXACT = (type(None), bool, int, float, str, bytes, deque, Tensor, torch.nn.Parameter, np.ndarray)
_PLAIN = {type(None), bool, int, float, str}
_DATES: dict[str, Any] = {c.__name__: c for c in (date, datetime, time)}
_MAX_DEPTH = 64


def digest(value: Any, what: str) -> int:
    """The same for equal values, in whatever order their sets and dicts were filled."""
    return zlib.crc32(encode(value, what, ordered=True))


def encode(value: Any, what: str, exact: bool = False, ordered: bool = False) -> bytes:
    """`what` names the value in the error for a part that cannot be carried.

    An object of an unknown subclass comes back as one of its base; with `exact`, it is refused.
    """
    blobs: list[bytes] = []

    def blob(data: bytes) -> int:
        blobs.append(data)
        return len(data)

    def pack(item: Any, path: str, depth: int) -> Any:
        def each(pairs: Any) -> list[Any]:
            return [pack(x, f"{path}[{key!r}]", depth + 1) for key, x in pairs]

        if depth > _MAX_DEPTH:
            raise UsageError(f"{what} is nested more than {_MAX_DEPTH} deep, or contains itself.")
        if type(item) in (int, float, str):
            return item
        if type(item) is list and set(map(type, item)) <= _PLAIN:  # as token ids are
            return ["sequence", "list", item]
        name = [type(item).__module__, type(item).__qualname__]
        if isinstance(item, Enum) and _find(*name) is type(item):
            return ["enum", name, pack(item.value, path, depth + 1)]
        if type(item) is defaultdict and item.default_factory in _FACTORIES.values():
            factory = getattr(item.default_factory, "__name__", "NoneType")
            return ["defaultdict", factory, pack(dict(item), path, depth)]
        if exact and not _keeps_its_type(item, _find(*name)):
            raise UsageError(
                f"{path} is a {type(item).__name__}, which would not come back as one after a "
                "fault. Convert it to plain data in state_dict, and back in load_state_dict."
            )
        if ordered and isinstance(item, Mapping | set | frozenset):
            item = sorted(item.items() if isinstance(item, Mapping) else item, key=_order)
        if isinstance(item, np.ndarray | np.generic) and item.dtype.kind in "biufcSU":
            scalar = isinstance(item, np.generic)
            return ["array", item.dtype.str, item.shape, scalar, blob(item.tobytes())]
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if isinstance(item, Tensor):
            data = bytes(raw(item))
            return [
                "tensor",
                str(item.dtype)[6:],
                item.shape,
                item.device.type != "cpu",
                blob(data),
            ]
        if type(item) in _DATES.values():
            return ["date", type(item).__name__, item.isoformat()]
        if isinstance(item, _find("PIL.Image", "Image") or ()):
            palette = item.palette and [item.palette.mode, item.getpalette(None)]
            return ["image", item.mode, item.size, palette, blob(item.tobytes())]
        if isinstance(item, bytes):
            return ["bytes", blob(item)]
        if isinstance(item, Mapping):
            kind = type(item).__name__ if type(item) in _MAPPINGS.values() else "dict"
            keys, values = each((key, key) for key in item), each(item.items())
            return ["mapping", kind, name if isinstance(item, UserDict) else None, keys, values]
        if isinstance(item, deque):
            return ["deque", item.maxlen, each(enumerate(item))]
        if _is_record(type(item)) and _find(*name) is type(item):
            fields = _fields(item)
            return ["record", name, list(fields), each(fields.items())]
        for kind, cls in reversed(_SEQUENCES.items()):
            if isinstance(item, cls) and not hasattr(item, "_fields"):
                return ["sequence", kind, each(enumerate(item))]
        raise UsageError(
            f"{path} is a {type(item).__name__}, which ntp cannot send to another worker. Use "
            "tensors, arrays, numbers and strings, in dicts, lists, tuples, or dataclasses and "
            "named tuples defined at the top level of a module."
        )

    text = json.dumps(pack(value, what, 0)).encode()
    return b"".join([len(text).to_bytes(8, "little"), text, *blobs])


def decode(data: bytes, device: torch.device, all_to_device: bool = False) -> Any:
    """Tensors that were on a device go to `device`; with `all_to_device`, every tensor does."""
    view, position = memoryview(data), 8 + int.from_bytes(data[:8], "little")

    def take(size: int) -> bytearray:
        nonlocal position
        position += size
        return bytearray(view[position - size : position])

    def tensor(dtype: torch.dtype, shape: list[int], on_device: bool, size: int) -> Tensor:
        flat = torch.frombuffer(take(size), dtype=dtype) if size else torch.empty(0, dtype=dtype)
        if not (on_device or all_to_device):
            return flat.view(shape)
        pinned = flat.pin_memory() if device.type == "cuda" else flat
        return pinned.view(shape).to(device, non_blocking=True)

    def unpack(node: Any) -> Any:
        match node:
            case ["tensor", dtype, shape, on_device, size]:
                return tensor(vars(torch)[dtype], shape, on_device, size)
            case ["array", dtype, shape, scalar, size]:
                array = np.frombuffer(take(size), dtype=dtype).reshape(shape)
                return array[()] if scalar else array
            case ["enum", name, value]:
                return _member(_find(*name), unpack(value))
            case ["defaultdict", factory, pairs]:
                return defaultdict(_FACTORIES[factory], unpack(pairs))
            case ["bytes", size]:
                return bytes(take(size))
            case ["date", kind, text]:
                return _DATES[kind].fromisoformat(text)
            case ["image", mode, shape, palette, size]:
                return _image(mode, shape, palette, bytes(take(size)))
            case ["sequence", kind, items]:
                return _SEQUENCES[kind](map(unpack, items) if list in map(type, items) else items)
            case ["deque", maxlen, items]:
                return deque(map(unpack, items), maxlen)
            case ["mapping", kind, name, keys, values]:
                pairs = dict(zip([*map(unpack, keys)], [*map(unpack, values)], strict=True))
                cls = name and _find(*name)
                return (cls if cls and issubclass(cls, UserDict) else _MAPPINGS[kind])(pairs)
            case ["record", name, fields, values]:
                return _record(_find(*name), dict(zip(fields, map(unpack, values), strict=True)))
        return node

    return unpack(json.loads(data[8:position]))


def _find(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _image(mode: str, shape: list[int], palette: Any, pixels: bytes) -> Any:
    """Only its pixels: no decoder of a file format runs."""
    from PIL import Image

    image = Image.frombytes(mode, (shape[0], shape[1]), pixels)
    if palette:
        image.putpalette(palette[1], palette[0])
    return image


def _order(item: Any) -> str:
    return repr(item[0] if isinstance(item, tuple) and item else item)


def _keeps_its_type(item: Any, found: Any) -> bool:
    if found is type(item) and (_is_record(found) or isinstance(item, UserDict)):
        return True
    known = (*_EXACT, *_SEQUENCES.values(), *_MAPPINGS.values())
    bases = (*known, Mapping)
    return type(item) in known or isinstance(item, np.generic) or not isinstance(item, bases)


def _member(cls: Any, value: Any) -> Any:
    if not (isinstance(cls, type) and issubclass(cls, Enum)):
        raise UsageError("A worker sent a member of an enum that this one has not defined.")
    return cls(value)


def _is_record(cls: Any) -> bool:
    named_tuple = isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")
    return named_tuple or dataclasses.is_dataclass(cls)


def _fields(item: Any) -> dict[str, Any]:
    if hasattr(item, "_asdict"):
        return dict(item._asdict())
    return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}


def _record(cls: Any, fields: dict[str, Any]) -> Any:
    """Built without running any code of the class."""
    if not _is_record(cls):
        raise UsageError("A worker sent a dataclass or named tuple that this one has not defined.")
    if issubclass(cls, tuple):
        return tuple.__new__(cls, fields.values())
    record = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record
