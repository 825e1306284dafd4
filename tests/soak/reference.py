"""The weights that a soak must end at."""

import torch
from torch.utils.data import default_collate

import ntp
from tests.soak.job import BATCH, DATA, optimizer_for


def one_process(build, steps, seed):
    torch.manual_seed(seed)
    model = build()
    optimizer = optimizer_for(model)
    for step in range(steps):
        order = ntp.sample_order(len(DATA), step * BATCH, BATCH, seed=seed)
        model(**default_collate([DATA[index] for index in order])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def distance(weights, expected):
    return float(
        torch.stack([(x - expected[name]).abs().max() for name, x in weights.items()]).max()
    )
