"""A model's stored buffers, which its forward pass may change or reassign."""

import torch
from torch import Tensor, nn

from ntp import private
from ntp.errors import UsageError
from ntp.parallel.model import ShardedModel, store
from ntp.parallel.plans.registry import Entry


class Buffers:
    """Keeps each as one tensor, and has a copy of it from the start of the present step."""

    def __init__(self, model: ShardedModel) -> None:
        self._device, self._places = model.device, model.buffer_places
        self.follow(any_type=True)
        self._entries = list(dict.fromkeys(entry for entry, _, _ in self._places))
        self.resized()

    def resized(self) -> None:
        """A worker has the buffers of one pipeline stage, and may have moved to another."""
        self.remembered: dict[Entry, Tensor] = {e: e.tensor.clone() for e in self._entries}

    def follow(self, any_type: bool = False) -> None:
        """Put the values of a reassigned one into the tensor that ntp knows, and that back."""
        for entry, owner, name in self._places:
            if (present := getattr(owner, name)) is not entry.tensor:
                self._take_over(entry, owner, name, present, any_type)

    def remember(self) -> None:
        if self._entries:
            self.follow()
            private.foreach_copy_(list(self.remembered.values()), self._live())

    def roll_back(self) -> None:
        if self._entries:
            self.follow()
            private.foreach_copy_(self._live(), list(self.remembered.values()))

    def _live(self) -> list[Tensor]:
        return [entry.tensor.data for entry in self._entries]

    def _take_over(
        self, entry: Entry, owner: nn.Module, name: str, present: Tensor | None, any_type: bool
    ) -> None:
        fits = present is not None and (any_type or present.dtype == entry.tensor.dtype)
        if present is None or not fits or present.shape != entry.tensor.shape:
            raise UsageError(
                f"The buffer {entry.name} has changed its shape or its type, so it cannot be saved "
                "or sent. Keep both, or, if it is a cache, register it with persistent=False."
            )
        with torch.inference_mode(False):
            store(entry.tensor, present.detach().clone(), self._device)
        setattr(owner, name, entry.tensor)
