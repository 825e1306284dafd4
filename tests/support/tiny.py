"""The least training that a job can do."""

from collections import Counter

import torch

from ntp.recipe.llama import Llama, Shape


class Rows:
    """Each has 5 labelled tokens. `on_read` gets the index of each that is read alone."""

    def __init__(self, on_read=lambda index: None):
        ids = torch.randint(50, (64, 6), generator=torch.Generator().manual_seed(0))
        self._rows, self._on_read = [{"input_ids": x, "labels": x} for x in ids], on_read

    def __len__(self):
        return len(self._rows)

    def __getitem__(self, index):
        self._on_read(index)
        return self._rows[index]


def steps(job, rows, count, batch):
    """Yields each try once it has been made."""
    model = job.parallelize(Llama(Shape(50, 12, 1, 6, 6, 24)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    options = {"count": count, "global_batch": batch, "micro_batch": 1, "shuffle": False}
    for step in job.steps(rows, optimizer, **options):
        with step:
            for micro_batch in step.batches:
                step.backward(model(**micro_batch).loss)
        yield step


class Tally:
    def __init__(self):
        self.seen = Counter()

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]
