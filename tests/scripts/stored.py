"""The program that wrote the runs in tests/stored. Its first argument is the number of steps.

With `--frozen` as its second, the embedding does not train. `--layers` gives it two layers,
and `--stream` an iterable dataset.
"""

import sys

import torch

import ntp
from ntp.recipe.llama import Llama, Shape


class Stream:
    def __init__(self, rows):
        self.rows, self.done = rows, 0

    def __iter__(self):
        for self.done in range(self.done + 1, len(self.rows) + 1):  # noqa: B020
            yield self.rows[self.done - 1]

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]
        print("loaded the stream's state")


def train(job):
    model = job.parallelize(Llama(Shape(20, 8, 1 + ("--layers" in sys.argv), 2, 2, 8)).double())
    model.model.embed_tokens.requires_grad_("--frozen" not in sys.argv)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.arange(256).view(32, 8) ** 2 % 19]
    data = Stream(data) if "--stream" in sys.argv else data
    options = {"count": int(sys.argv[1]), "global_batch": 4, "micro_batch": 2}
    for step in job.steps(data, optimizer, scheduler=scheduler, **options):
        with step:
            for batch in step.batches:
                step.backward(model(**batch).loss)


if __name__ == "__main__":
    ntp.run(train, ["run.device=cpu", *(word for word in sys.argv[2:] if word[:2] != "--")])
