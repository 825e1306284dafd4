"""Loading batches. A replica's first worker loads, and sends the others the result.

So they all see the same batch whatever the dataset does. The random streams of torch, numpy and
Python are seeded by a sample's place in the job, so its draws do not depend on who loads it.
"""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from ntp.errors import UsageError
from ntp.layout.samples import derive_seed, sample_order
from ntp.state import codec

Collate = Callable[[list[Any]], Any]
EMPTY = "The dataset is empty: give it at least one sample."


def dataset_size(dataset: Any) -> int | None:
    """None for one that is read as a stream."""
    sized = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    wrong = isinstance(dataset, Mapping | DataLoader | str | bytes)
    if wrong or not (sized or isinstance(dataset, Iterable)):
        raise UsageError(
            f"The dataset is a {type(dataset).__name__}, and ntp needs a map-style one, with "
            "len(dataset) and dataset[i], or an iterable of samples. Pass a DataLoader's dataset, "
            "or one split."
        )
    if isinstance(dataset, IterableDataset) or not sized:
        return None
    if len(dataset) == 0:
        raise UsageError(EMPTY)
    return len(dataset)


def seed_host(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@dataclass(frozen=True)
class Samples:
    dataset: Any
    collate: Collate | None
    micro_batch: int
    seed: int
    shuffle: bool

    def sizes(self, count: int) -> list[int]:
        return [min(self.micro_batch, count - at) for at in range(0, count, self.micro_batch)]

    def load(self, start: int, count: int) -> bytes:
        """The micro-batches at those positions of the job's stream, encoded."""
        seed = self.seed if self.shuffle else None
        indices = sample_order(len(self.dataset), start, count, seed=seed)
        return self.collated(start, count, lambda at: self.dataset[indices[at]])

    def collated(self, start: int, count: int, sample: Callable[[int], Any]) -> bytes:
        """`sample` gives each of them by its place, from 0."""
        batches = []
        with streams_restored():
            for at in range(0, count, self.micro_batch):
                samples = []
                for place in range(at, min(count, at + self.micro_batch)):
                    seed_host(derive_seed(self.seed, "sample", start + place))
                    samples.append(sample(place))
                batches.append((self.collate or _collate)(samples))
        return codec.encode(batches, "step.batches")


def _collate(samples: list[Any]) -> Any:
    """torch's, except that a list of numbers is a sequence, as in a Hugging Face dataset's rows."""

    def tensors(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: tensors(item) for key, item in value.items()}
        if isinstance(value, list) and value and isinstance(value[0], int | float):
            return torch.tensor(value)
        return value

    return default_collate([tensors(sample) for sample in samples])


@contextlib.contextmanager
def streams_restored() -> Iterator[None]:
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])
