"""Finds out whether a layer's code outside its blocks may run on a worker's own tokens.

The layer runs twice on a few made-up tokens, with its blocks replaced by noise and without its
hooks. Nothing is sent, so the verdict is the same at any degree, and a joiner may probe alone. The
layer's attributes, its buffers and the random streams are left as they were.
"""

import contextlib
import gc
import inspect
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ntp import private
from ntp.errors import UsageError
from ntp.faults.errors import is_device_error
from ntp.hardware.device import generator
from ntp.parallel.sequence.calls import Answer, whole_of
from ntp.parallel.sequence.comparison import ALL, MIXES, SOME, Comparison, Recording

_one_at_a_time = threading.Lock()  # the compiler's stance is the whole process's


class _Unanswered(Exception):
    """The real pass failed before it came to this block."""


class Probe:
    def __init__(
        self,
        name: str,
        layer: nn.Module,
        answers: Mapping[nn.Module, tuple[int, Answer]],
        partial: Collection[int],
    ) -> None:
        """`answers` has each block's width too. `partial` has the ids of the layers' parameters."""
        self._names = {part: f"{name}.{inner}".rstrip(".") for inner, part in layer.named_modules()}
        self._name, self._answers, self._partial = name, answers, partial
        self._refusal: UsageError | None = None

    def run(self, call: Callable[..., Any], hidden: Sequence[Tensor], others: Any) -> list[bool]:
        """`call` takes tensors like `hidden`. Returns which leaves of its result have tokens."""
        recording, rank, device = Recording(), hidden[0].dim() - 1, hidden[0].device
        shapes: list[tuple[int, ...]] = [(ALL,), (len(SOME),)]
        if rank > 1:
            shapes = [(*[1] * (rank - 2), 2, ALL // 2), (*[1] * (rank - 1), len(SOME))]
        allowed = {*self._partial, *map(id, private.tree_leaves(others))}
        with _isolated(device), contextlib.suppress(_Unanswered), contextlib.ExitStack() as held:
            held.callback(vars(self).pop, "_run", None)  # it leads back here, and has tensors
            for second, shape in enumerate(shapes):
                self._run = Comparison(recording, bool(second), allowed, self._refuse)
                with self._restoring(others):
                    found = self._once(call, hidden, shape)
                    self._check_nothing_is_kept()
            return found
        return []

    def stand_in(self, block: nn.Module, given: Sequence[Any], split: Collection[int]) -> Any:
        """In place of a block, of whose arguments those at the places `split` would be gathered."""
        inputs = [given[place] for place in split]
        self._compare("the input of a block", given)
        rest = [x for place, x in enumerate(given) if place not in split and whole_of(x) is None]
        if any(self._has_tokens(x) for x in private.tree_leaves(rest)):
            self._refuse(
                f"gives {self._names[block]} a second tensor that has a row for each token, or "
                "that comes from an argument with the hidden state's shape (in a tuple, that "
                "would stay whole)"
            )
        if block not in self._answers:
            raise _Unanswered
        width, answer = self._answers[block]
        return answer(_blank(*inputs[0].shape[:-1], width, like=inputs[0]))

    def _once(self, call: Callable[..., Any], hidden: Sequence[Tensor], shape: Any) -> Any:
        try:
            with _Unchecked(self._refuse, self._has_tokens), self._run:
                output = call(*(_blank(*shape, x.shape[-1], like=x) for x in hidden))
                self._compare("the layer's output", leaves := private.tree_leaves(output))
        except (UsageError, _Unanswered):
            raise
        except Exception as error:
            if is_device_error(error) or isinstance(error, torch.OutOfMemoryError):
                raise
            trace = inspect.getinnerframes(error.__traceback__, 0)  # type: ignore[arg-type]
            what = f"{MIXES}: on {len(SOME)} or {ALL} tokens it raised {error!r}"
            self._refuse(what, [info.frame for info in reversed(trace)])
        if self._refusal is not None:  # the model's code caught it
            raise self._refusal
        return list(map(self._has_tokens, leaves))

    def _compare(self, name: str, values: Any) -> None:
        """Which catches what a kernel of the model's own has done, unseen by torch."""
        leaves = private.tree_leaves(values)
        made = [x for x in leaves if isinstance(x, Tensor) and x in self._run.made]
        with private.without_dispatch_modes():
            numbers = [x for x in leaves if isinstance(x, int | float)]
            self._run.step(name, numbers, made, known=True, new=False)

    def _has_tokens(self, value: Any) -> bool:
        return isinstance(value, Tensor) and bool(self._run.made.get(value))

    def _check_nothing_is_kept(self) -> None:
        if any(self._run.made.values()):
            gc.collect()
        if any(self._run.made.values()):
            places = (
                f" in {name}.{key}"
                for module, name in self._names.items()
                for key, value in (*vars(module).items(), *module.named_buffers(recurse=False))
                if any(map(self._has_tokens, private.tree_leaves(value)))
            )
            self._refuse(f"keeps a tensor that has a row for each token{next(places, '')}", [])

    @contextlib.contextmanager
    def _restoring(self, others: Any) -> Iterator[None]:
        holders = [vars(module) for module in self._names]
        values = [*others, *(value for holder in holders for value in holder.values())]
        tables = [*holders, *private.global_hooks(), *(x for x in values if isinstance(x, dict))]
        saved: list[tuple[Any, Any]] = [(table, dict(table)) for table in tables]
        saved += [(value, list(value)) for value in values if isinstance(value, list)]
        own = [table for module in self._names for table in private.all_hooks(module)]
        for table in (*own, *private.global_hooks()):
            for key, hook in list(table.items()):  # but those that compute a weight
                if not str(getattr(hook, "__module__", "")).startswith("torch.nn.utils."):
                    del table[key]
        try:
            yield
        finally:
            for container, content in saved:
                container.clear()
                (container.extend if isinstance(content, list) else container.update)(content)

    def _refuse(self, what: str, frames: list[Any] | None = None) -> NoReturn:
        """Names the innermost of the layer's modules that is running, and the line."""
        frames = [info.frame for info in inspect.stack(0)] if frames is None else frames
        name, line = self._name, ""
        for frame in frames:
            owner, home = frame.f_locals.get("self"), frame.f_globals.get("__name__", "")
            if not (line or home.startswith(("torch.", "ntp.parallel.", "ntp.private"))):
                line = f" ({frame.f_code.co_filename}:{frame.f_lineno})"
            if isinstance(owner, nn.Module) and owner in self._names:
                name = self._names[owner]
                break
        else:
            line = ""
        self._refusal = self._refusal or UsageError(
            f"{name} {what}{line}. With layout.sequence_parallel=true, a layer has only some of "
            "the tokens outside the plan's blocks. Move that code into a block or out of the "
            "layer, or turn the setting off."
        )
        raise self._refusal


class _Unchecked(TorchFunctionMode):
    """For what torch does before it dispatches: `one_hot` checks its ids, and a read is direct."""

    def __init__(
        self, refuse: Callable[[str], NoReturn], has_tokens: Callable[[Any], bool]
    ) -> None:
        super().__init__()
        self._refuse, self._has_tokens = refuse, has_tokens

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is F.one_hot and (classes := kwargs.get("num_classes", [*args, -1][1])) > 0:
            return (args[0][..., None] == torch.arange(classes, device=args[0].device)).long()
        if op in (Tensor.tolist, Tensor.numpy) and args[0].dim():
            args[0].sum()  # which is refused if it has tokens
        if op is Tensor.register_hook and self._has_tokens(args[0]):
            self._refuse("has a hook on the gradient of a tensor that has a row for each token")
        return op(*args, **kwargs)


def _blank(*shape: int, like: Tensor) -> Tensor:
    """Which the comparison fills with noise. It needs a gradient, and is no leaf."""
    return torch.empty(shape, dtype=like.dtype, device=like.device).requires_grad_().clone()


@contextlib.contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    streams = {torch.default_generator, generator(device)}
    unsaved = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing)
    with _one_at_a_time, unsaved, private.without_dispatch_modes():
        states, caches = (
            [stream.get_state() for stream in streams],
            torch.is_autocast_cache_enabled(),
        )
        torch.set_autocast_cache_enabled(False)  # it would keep the casts of the noise
        try:
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            torch.set_autocast_cache_enabled(caches)
            for stream, state in zip(streams, states, strict=True):
                stream.set_state(state)
