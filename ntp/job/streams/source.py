"""One pass over one stream of the user's dataset, with random generators of its own.

A dataset with `shard` and `num_shards`, as Hugging Face's have, is cut by those. Any other finds
its part by `get_worker_info`, as under a `DataLoader`. If it never asks, stream 0 has all of it.
"""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ntp import private
from ntp.errors import UsageError
from ntp.job.data import seed_host, streams_restored
from ntp.job.streams.positions import CPU, Order
from ntp.layout.samples import derive_seed
from ntp.state import codec

END = object()


class _WorkerInfo:
    """Like torch's, and notes whether the dataset has asked which part is its own."""

    def __init__(self, index: int, count: int, seed: int, dataset: Any) -> None:
        self._index, self.num_workers, self.seed, self.dataset = index, count, seed, dataset
        self.asked = False

    @property
    def id(self) -> int:
        self.asked = True
        return self._index


class Source:
    """It changes `dataset`, which must be a copy. All other calls come inside `reading`."""

    def __init__(self, dataset: Any, stream: int, order: Order, warn: Callable[[str], None]):
        self._stream, self._streams, self._warn = stream, order.streams, warn
        self._dataset, self._iterator = dataset, None
        self._info: _WorkerInfo | None = None
        self._splits: bool | None = None  # by `get_worker_info`; known after the first sample
        seed = derive_seed(order.seed, "stream", stream)
        with streams_restored():
            seed_host(seed)
            self._seeded = self._random = _random_states()
        if order.streams > 1 and hasattr(dataset, "shard") and hasattr(dataset, "num_shards"):
            self._dataset = self._shard(dataset)
        elif order.streams > 1:
            self._info = _WorkerInfo(stream, order.streams, seed, dataset)

    @property
    def has_state(self) -> bool:
        return hasattr(self._dataset, "state_dict") and hasattr(self._dataset, "load_state_dict")

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        before = private.swap_worker_info(self._info)
        try:
            with streams_restored():
                _set_random_states(self._random)
                yield
                self._random = _random_states()
        finally:
            private.swap_worker_info(before)

    def save(self) -> bytes:
        drawn = {name: x for name, x in _random_states().items() if x != self._seeded[name]}
        return codec.encode([self._dataset.state_dict(), drawn], "its state_dict", exact=True)

    def load(self, saved: bytes) -> None:
        state, drawn = codec.decode(saved, CPU)
        self._dataset.load_state_dict(state)
        _set_random_states(self._seeded | drawn)

    def next(self) -> Any:
        """A sample, or `END`."""
        if self._iterator is None:
            self._iterator = iter(self._dataset)
        sample = next(self._iterator, END)
        if self._info is None:
            return sample
        if self._splits is None:
            self._splits = self._info.asked
            if not (self._splits or self._stream):
                self._warn(
                    f"loader.streams={self._streams}, but the dataset is read as one stream. To "
                    "share it, choose its part by torch.utils.data.get_worker_info in __iter__"
                )
        if self._splits != self._info.asked:
            raise UsageError(
                "The dataset called get_worker_info only after its first sample, so its streams "
                "would overlap. Call it at the top of __iter__, or set loader.streams=1."
            )
        return sample if self._splits or not self._stream else END

    def _shard(self, dataset: Any) -> Any:
        for step in private.dataset_steps(dataset):
            if getattr(step, "split_when_sharding", False):
                raise UsageError(
                    f"loader.streams={self._streams} would make the dataset's skip or take count "
                    "in each stream, and so give other samples. Choose them by file or by filter, "
                    "or set loader.streams=1."
                )
            if _is_unseeded(getattr(step, "generator", None)):
                raise UsageError(
                    f"The dataset is shuffled with no seed, so its {self._streams} streams would "
                    "not agree on their shards. Give it one."
                )
        count = min(self._streams, dataset.num_shards)
        if count < self._streams and not self._stream:
            self._warn(f"loader.streams={self._streams}, but the dataset has shards for {count}")
        if self._stream >= count:
            return ()
        shard = dataset.shard(count, self._stream)
        if epoch := getattr(dataset, "epoch", 0):
            shard.set_epoch(epoch)
        return shard


def _is_unseeded(generator: Any) -> bool:
    """numpy then takes 128 bits from the system."""
    sequence = getattr(getattr(generator, "bit_generator", None), "seed_seq", None)
    return isinstance(entropy := getattr(sequence, "entropy", 0), int) and entropy >= 2**80


def _random_states() -> dict[str, Any]:
    """As plain values, which compare."""
    _, words, spare = random.getstate()
    _, keys, *rest = np.random.get_state()
    return {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "python": (np.array(words, "<u4").tobytes(), spare),
        "numpy": (np.asarray(keys, "<u4").tobytes(), *rest),
    }


def _set_random_states(states: dict[str, Any]) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(states["torch"]), dtype=torch.uint8))
    words, spare = states["python"]
    random.setstate((random.Random.VERSION, tuple(np.frombuffer(words, "<u4").tolist()), spare))
    keys, place, has_spare, spare = states["numpy"]
    np.random.set_state(("MT19937", np.frombuffer(keys, "<u4"), place, has_spare, spare))
