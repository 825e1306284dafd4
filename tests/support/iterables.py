"""Iterable datasets as users write them."""

from torch.utils.data import IterableDataset, get_worker_info


class Plain(IterableDataset):
    """It has no state. `on_read` gets the index of each row."""

    def __init__(self, rows, on_read=lambda index: None):
        self._rows, self._on_read, self._done = rows, on_read, 0

    def __iter__(self):
        info = get_worker_info()
        own = range(len(self._rows))
        for index in (own if info is None else own[info.id :: info.num_workers])[self._done :]:
            self._on_read(index)
            self._done += 1
            yield self._rows[index]


class Resumable(Plain):
    def state_dict(self):
        return {"done": self._done}

    def load_state_dict(self, state):
        self._done = state["done"]
