"""Finds state that a forward pass writes in one stage and would read in another.

Each stage has its own copy of the model's attributes and buffers, and runs only a part of the pass.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

from torch import Tensor, nn

from ntp import private
from ntp.errors import UsageError
from ntp.parallel.layers.absent import refuse_more
from ntp.parallel.plans.spans import Spans

_BUILT_IN = frozenset(vars(nn.Module()))
_Values = list[tuple[Any, int]]  # tensors and numbers, each with its count of changes
_Modules = Sequence[tuple[str, nn.Module]]


class LayerWrites:
    """What a layer writes outside its stage's layers: into its arguments, or other modules."""

    def __init__(self, root: nn.Module, own: Iterable[nn.Module]) -> None:
        inside = {module for layer in own for module in layer.modules()}
        self._others = [(name, x) for name, x in root.named_modules() if x not in inside]

    def before(self, given: Any, hidden: Tensor) -> None:
        """The hidden state is the layer's to change."""
        args, kwargs = given
        self._arguments = [x for x in (*args, *kwargs.values()) if x is not hidden]
        self._before = self._read()

    def after(self, layer: str) -> None:
        for name, values in self._read().items():
            if not _same(values, self._before.get(name, [])):
                refuse_more(f"{layer} leaves a value in {name}, where a later layer could read it")

    def _read(self) -> dict[str, _Values]:
        seen: dict[int, _Values] = {}  # all modules may have one config
        found = {"an argument": _values(self._arguments)}
        for name, _, key, value in _attributes(self._others):
            if id(value) not in seen:
                seen[id(value)] = _values(value)
            found[f"{name}.{key}".lstrip(".")] = seen[id(value)]
        return found


class LateWrites:
    """In the last stage: what the model's code changes once earlier stages have ended their pass.

    Those would never see the change. That is harmless in a counter that is only written. So from
    then on, such a value is hidden from the code that the earlier stages run too.
    """

    def __init__(self, root: nn.Module, layers: Sequence[nn.Module], spans: Spans) -> None:
        last, inside = spans.stages - 1, {x for layer in layers for x in layer.modules()}
        named = [(name, x, spans.of([x])) for name, x in root.named_modules()]
        self._shared = [
            (name, x) for name, x, span in named if span[:-1] and last in span and x not in inside
        ]
        self._foreign = [
            (name, x)
            for name, x, span in named
            if last not in span and (x in layers or any(True for _ in x.buffers(recurse=False)))
        ]
        self._late: dict[tuple[nn.Module, str], str] = {}
        self._hidden = contextlib.ExitStack()

    def begin_pass(self) -> None:
        for (module, key), name in self._late.items():
            self._hidden.enter_context(_hiding(module, key, name))

    def first_stage_ends(self) -> None:
        self._shared_before = _plain(self._shared)

    def last_stage_begins(self) -> None:
        self.reveal()
        self._foreign_before = _plain(self._foreign)

    def reveal(self) -> None:
        self._hidden.close()

    def end_pass(self) -> None:
        for _, _, name in _changed(self._foreign_before, _plain(self._foreign)):
            raise UsageError(
                f"The model changes {name} after that layer's pipeline stage, which would never "
                "see the change. Change it inside the layer, or between steps."
            )
        for module, key, name in _changed(self._shared_before, _plain(self._shared)):
            self._late[module, key] = name


class _Hidden:
    """Takes an attribute's place, and refuses any use."""

    def __init__(self, name: str) -> None:
        self._name = name

    def refuse(self, *_: Any) -> NoReturn:
        raise UsageError(
            f"The model reads {self._name} in code that earlier pipeline stages run, and changes "
            "it where they have stopped, so they would go on with an old value. Change it before "
            "the first layer, or between steps."
        )

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        next(x for x in private.tree_leaves((args, kwargs)) if isinstance(x, cls)).refuse()

    __getattr__ = refuse


for _op in "add sub mul truediv floordiv mod pow matmul and or xor".split():  # noqa: SIM905
    setattr(_Hidden, f"__{_op}__", _Hidden.refuse)
    setattr(_Hidden, f"__r{_op}__", _Hidden.refuse)
for _op in "bool int float index neg abs lt le gt ge eq ne len getitem iter".split():  # noqa: SIM905
    setattr(_Hidden, f"__{_op}__", _Hidden.refuse)


@contextlib.contextmanager
def _hiding(module: nn.Module, key: str, name: str) -> Iterator[None]:
    """A module's own dictionary comes before its buffers."""
    own, hidden = vars(module), _Hidden(name)
    before = {key: own[key]} if key in own else {}
    own[key] = hidden
    yield
    if own.get(key) is hidden:  # else the model has set it anew
        del own[key]
        own.update(before)


def _attributes(modules: _Modules) -> Iterator[tuple[str, nn.Module, str, Any]]:
    for name, module in modules:
        for key, value in (*vars(module).items(), *module.named_buffers(recurse=False)):
            if key not in _BUILT_IN:
                yield name, module, key, value


def _plain(modules: _Modules) -> dict[tuple[nn.Module, str, str], _Values]:
    """The attributes that are tensors or numbers."""
    return {
        (module, key, f"{name}.{key}".lstrip(".")): [_counted(value)]
        for name, module, key, value in _attributes(modules)
        if isinstance(value, Tensor | int | float)
    }


def _changed(before: dict[Any, _Values], after: dict[Any, _Values]) -> list[Any]:
    return [key for key, values in after.items() if not _same(values, before.get(key, []))]


def _values(tree: Any) -> _Values:
    """With those of plain objects. Each layer has its own part of transformers' cache."""
    found = []
    for leaf in private.tree_leaves(tree):
        opaque = isinstance(leaf, Tensor) or callable(leaf) or hasattr(leaf, "get_seq_length")
        found += [leaf] if opaque else private.tree_leaves(getattr(leaf, "__dict__", leaf))
    return [_counted(value) for value in found if isinstance(value, Tensor | int | float)]


def _counted(value: Any) -> tuple[Any, int]:
    counts = isinstance(value, Tensor) and not value.is_inference()
    return value, private.count_changes(value) if counts else 0


def _same(a: _Values, b: _Values) -> bool:
    return len(a) == len(b) and all(
        m == n and (x is y or (not isinstance(x, Tensor) and not isinstance(y, Tensor) and x == y))
        for (x, m), (y, n) in zip(a, b, strict=True)
    )
