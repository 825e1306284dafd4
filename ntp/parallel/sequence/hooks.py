"""Keeps a module's hooks from taking one worker's tokens for all.

A script's hook runs, and may not read them. Gathering for it would hang if only some workers had
the hook. transformers' own hooks, which record outputs, get tensors that gather when they are read.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ntp import private
from ntp.errors import UsageError
from ntp.parallel.layers.split import Split, Splitting, joined

Table = dict[int, Callable[..., Any]]
_RECORDERS = ("transformers.", "ntp.parallel.stages.routers")
_LIBRARIES = ("torch.", "peft.")


class HookGuard:
    def __init__(self, root: nn.Module, on_rows: Collection[nn.Module], splitting: Splitting):
        """The modules of `on_rows` take and return a worker's rows as plain tensors."""
        self._on_rows, self._splitting = on_rows, splitting
        self._names = {module: private.plain_name(name) for name, module in root.named_modules()}

    @staticmethod
    def tables(modules: Iterable[nn.Module]) -> list[Table]:
        own = [table for module in modules for table in private.all_hooks(module)]
        return own + private.global_hooks()

    def cover(self, tables: list[Table]) -> None:
        """Before each pass, since a hook may come at any time."""
        for table in filter(None, tables):
            for key, hook in table.items():
                home = str(getattr(hook, "__module__", ""))
                if not (isinstance(hook, _Guarded) or home.startswith(_LIBRARIES)):
                    call = self._record if home.startswith(_RECORDERS) else self._withhold
                    table[key] = _Guarded(call, hook)

    def _record(self, hook: Callable[..., Any], module: nn.Module, *given: Any) -> Any:
        """Such as a router's logits, which are [tokens, experts]."""
        tokens = self._splitting.layer
        if tokens is None or module not in self._on_rows or len(given) != 2:
            return hook(module, *given)

        def split(x: Tensor) -> Tensor:
            if x.dim() != 2 or len(x) != max(tokens.own, 1):
                return x
            return joined(x, tokens.flattened(), self._splitting)

        return hook(module, given[0], private.tree_map_only(Tensor, split, given[1]))

    def _withhold(self, hook: Callable[..., Any], module: nn.Module, *given: Any) -> Any:
        tokens = self._splitting.layer if module in self._on_rows else None
        what = f"{getattr(hook, '__name__', 'A hook')}, a hook of {self._names.get(module)},"

        def is_split(x: Any) -> bool:
            rows = tokens is not None and isinstance(x, Tensor) and max(tokens.own, 1) in x.shape
            return rows or isinstance(x, Split)

        def hide(value: Any) -> Any:
            if not any(map(is_split, private.tree_leaves(value))):
                return value
            return private.tree_map_only(
                Tensor, lambda x: _Unreadable(x, what) if is_split(x) else x, value
            )

        def shown(value: Any) -> Any:
            return private.tree_map_only(_Unreadable, lambda x: x.original, value)

        hidden = list(map(hide, given))
        result = hook(module, *hidden)
        for original, copy in zip(given, hidden, strict=True):
            if type(original) is dict and copy is not original:  # it may have changed a keyword
                original.clear()
                original.update(shown(copy))
        return shown(result)


class _Guarded:
    def __init__(self, call: Callable[..., Any], hook: Callable[..., Any]) -> None:
        self._call, self._hook = call, hook

    @torch.compiler.disable
    def __call__(self, *arguments: Any) -> Any:
        return self._call(self._hook, *arguments)


class _Unreadable(Tensor):
    """Has a shape and a type, and raises at any other use."""

    __torch_function__: Any = private.no_torch_function
    original: Tensor
    what: str

    @staticmethod
    def __new__(cls, original: Tensor, what: str) -> "_Unreadable":
        x: _Unreadable = private.make_dense_wrapper(
            cls, original.shape, original.dtype, original.device
        )
        x.original, x.what = original, what
        return x

    def __init__(self, original: Tensor, what: str) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a tensor that is split by tokens>"

    def tolist(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(
            f"{self.what} uses a tensor of which, with layout.sequence_parallel=true, each worker "
            "has only its own tokens. Have the model return the tensor, as "
            "output_hidden_states=True does, or turn the setting off."
        )

    numpy = register_hook = retain_grad = tolist

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        next(x for x in private.tree_leaves((args, kwargs)) if isinstance(x, cls)).tolist()
