"""How many items each of a model's own losses is a mean over, so that it gets its right weight."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ntp.errors import UsageError

_KEY = "_ntp_items"


@dataclass(frozen=True)
class Items:
    count: Tensor
    divisor: Tensor | float | None = None  # `num_items_in_batch`, if the sum was divided by that


class LossItems:
    """Notes the model's losses, and finds which of them a loss for `step.backward` is made of."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self.reset()

    def reset(self) -> None:
        self._latest: Items | None = None
        self._open = 0  # differentiable losses that no backward pass has used

    def note(self, loss: Tensor, items: Items) -> None:
        loss.__dict__[_KEY] = items
        if loss.grad_fn is not None:
            loss.grad_fn.metadata[_KEY] = items  # type: ignore[index]
            self._open += 1
        if loss.grad_fn is not None or not self._open:
            self._latest = items

    def is_loss(self, value: object) -> bool:
        return hasattr(value, _KEY)

    def of(self, value: object) -> Items | None:
        """Its own, if it is a loss of the model's, or else the latest loss's."""
        return getattr(value, _KEY, self._latest)

    def take(self, loss: Tensor, weighted: bool) -> Items | None:
        """`weighted` is whether the user gave its weight."""
        items = self.of(loss)
        found = list(_noted_in(loss)) if self._open > 1 or (self._open and not items) else []
        if self._open and items and not weighted and not next(_noted_in(loss), None):
            self._warn(
                "a loss for step.backward is not the model's own, and is weighted as that one is, "
                "by its labels. Give it its own: step.backward(loss, weight=...)"
            )
        if len(found) > 1 and not weighted:
            self._warn(
                "a loss for step.backward is made of several of the model's losses, and has the "
                "weight of only one. Give it its own: step.backward(loss, weight=...)"
            )
        if found and not any(items is one for one in found):
            items = found[0]
        self._latest, self._open = None, max(0, self._open - max(1, len(found)))
        return items


def _noted_in(loss: Tensor) -> Iterator[Items]:
    nodes: deque[Any] = deque([loss.grad_fn])
    seen = set()
    while nodes:
        if (node := nodes.popleft()) is not None and node not in seen:
            seen.add(node)
            if _KEY in node.metadata:
                yield node.metadata[_KEY]
            else:
                nodes += [earlier for earlier, _ in node.next_functions]


def counter_for(model: nn.Module, items: LossItems) -> Callable[..., Any] | None:
    """For `override`, if it has a head of transformers' that is no language model's."""
    names = [cls.__name__ for cls in type(model).__mro__ if cls.__module__[:13] == "transformers."]
    count = next((rule for end, rule in _HEADS.items() for n in names if n.endswith(end)), None)
    if count is None:
        return None
    signature = inspect.signature(model.forward)

    @torch.compiler.disable
    def note(output: Any, given: Mapping[str, Any]) -> None:
        first = output[0] if isinstance(output, tuple) else getattr(output, "loss", None)
        if isinstance(first, Tensor) and not first.dim() and (n := count(given)) is not None:
            items.note(first, Items(n))
        if (choice := getattr(output, "mc_loss", None)) is not None:
            items.note(choice, Items((given["mc_labels"] != -100).sum()))

    def counted(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        note(output, {**dict(zip(signature.parameters, args, strict=False)), **kwargs})
        return output

    return counted


def _labelled(given: Mapping[str, Any], first: int = 0) -> Tensor | None:
    labels = given.get("labels")
    return None if labels is None else (labels[..., first:] != -100).sum()


def _sequences(given: Mapping[str, Any]) -> Tensor | None:
    """Only a class can be ignored: a regression's target may well be -100."""
    labels = given.get("labels")
    classes = (
        labels is not None and not labels.is_floating_point() and len(labels) == labels.numel()
    )
    return _labelled(given) if classes else None


def _answers(given: Mapping[str, Any]) -> Tensor | None:
    """A position beyond the sequence is ignored. This reads from the device."""
    if given.get("start_positions") is None or given.get("end_positions") is None:
        return None
    inputs = given["inputs_embeds"] if given.get("input_ids") is None else given["input_ids"]
    starts, ends = ((given[f"{x}_positions"] < inputs.shape[1]).sum() for x in ("start", "end"))
    if starts != ends:
        raise UsageError(
            "An answer starts inside its sequence and ends beyond it, so the loss is the sum of "
            "two means that have no one weight. Put both of its positions at 0, or both beyond."
        )
    count: Tensor = starts
    return count


_HEADS: dict[str, Callable[[Mapping[str, Any]], Tensor | None]] = {
    "ForTokenClassification": _labelled,
    "ForMaskedLM": _labelled,
    "ForSequenceClassification": _sequences,
    "ForQuestionAnswering": _answers,
    "DoubleHeadsModel": lambda given: _labelled(given, first=1),
}
