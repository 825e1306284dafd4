"""Finds tensors with a gradient that a stage's layers leave behind, such as a layer's own loss.

The last stage would look for them in vain, and might train on without. So one pass is watched.
"""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ntp import private
from ntp.parallel.layers.absent import refuse_more

_LIBRARIES = ("ntp.", "torch.", "transformers.", "peft.")


class KeptTensors:
    """From before a stage's first layer, which is `given` those arguments, until `check`."""

    def __init__(self, root: nn.Module, given: Any, hooked: Sequence[nn.Module]) -> None:
        """The script's forward hooks are watched too, in the modules of `hooked`."""
        self._root, self._found = root, ""
        self._before = {id(tensor): tensor for _, tensor in self._in_containers(given)}
        self._hooks = [
            (hooks, key, hook)
            for layer in hooked
            for module in layer.modules()
            for hooks in private.forward_hooks(module)
            for key, hook in hooks.items()
            if not str(getattr(hook, "__module__", "")).startswith(_LIBRARIES)
        ]
        for hooks, key, hook in self._hooks:
            hooks[key] = self._watched(hook)

    def check(self, given: Any) -> None:
        new = (what for what, x in self._in_containers(given) if id(x) not in self._before)
        if what := self._found or next(new, ""):
            refuse_more(f"A layer leaves a tensor with a gradient in {what}")

    def close(self) -> None:
        for hooks, key, hook in self._hooks:
            if key in hooks:
                hooks[key] = hook

    def _in_containers(self, given: Any) -> Iterator[tuple[str, Tensor]]:
        holders = [("an argument", x) for x in (*given[0], *given[1].values())]
        holders = [(what, x) for what, x in holders if isinstance(x, list | dict)]
        for name, module in self._root.named_modules():
            # As `weight_norm` sets `weight` from `weight_g` and `weight_v`.
            derived = {x.rpartition("_")[0] for x, _ in module.named_parameters(recurse=False)}
            own = ((key, x) for key, x in vars(module).items() if key not in derived)
            holders += [(f"{name}.{key}".lstrip("."), x) for key, x in own]
        return ((what, tensor) for what, holder in holders for tensor in _with_gradients(holder))

    def _watched(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*arguments: Any) -> Any:
            seen = [*arguments[1:], *_with_gradients(arguments)]
            seen = [value for value in seen if _with_gradients(value)]
            counts = list(map(sys.getrefcount, seen))
            with _Results() as made:
                result = hook(*arguments)
            keeps = counts != list(map(sys.getrefcount, seen)) or any(
                x() is not None for x in made.all
            )
            if keeps and result is None:  # one that changes the output is part of the layer
                self._found = f"the forward hook {getattr(hook, '__name__', 'of a module')}"
            return result

        return watched


class _Results(TorchFunctionMode):
    """Notes the new tensors with a gradient, without keeping them alive."""

    def __init__(self) -> None:
        super().__init__()
        self.all: list[weakref.ref[Tensor]] = []

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        given = set(map(id, private.tree_leaves(args)))
        self.all += [weakref.ref(x) for x in _with_gradients(result) if id(x) not in given]
        return result


def _with_gradients(tree: Any) -> list[Tensor]:
    return [x for x in private.tree_leaves(tree) if isinstance(x, Tensor) and x.grad_fn is not None]
