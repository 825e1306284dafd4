"""Watches and checks a job of tests/scripts/endless.py, whose run.dir is `run`."""

import math
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.utils.data import default_collate

import ntp
from ntp.state.storage.export import export
from tests.support.launching import read_events, wait_until
from tests.support.parity import LONG_TOLERANCE, adamw, assert_close, llama, tokens


def trains_at(*degrees):
    """Wait for two more steps in that shape."""
    before = len(read_events("run", "step"))

    def reached():
        assert not read_events("run", "end")[ended:]
        return [e["degrees"] for e in read_events("run", "step")[before:][-2:]] == [[*degrees]] * 2

    ended = len(read_events("run", "end"))
    wait_until(reached, f"steps at degrees {degrees}")


def compare():
    """Every logged step, and the weights in the last checkpoint, are those of one process."""
    count = export(Path("run"), Path("weights"), print)["step"]
    events = read_events("run", "step")
    assert {event["step"] for event in events} >= set(range(count)), "a step is not in the log"
    torch.manual_seed(0)
    model, data, losses = llama(layers=2)(), tokens(), []
    optimizer = adamw(model)[0]
    for step in range(count):
        order = ntp.sample_order(len(data), 6 * step, 6, seed=0)
        losses.append(model(**default_collate([data[index] for index in order])).loss)
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    for event in (event for event in events if event["step"] < count):
        assert math.isclose(event["loss"], losses[event["step"]].item(), rel_tol=LONG_TOLERANCE)
    for name, value in load_file("weights/model.safetensors").items():
        assert_close(value, model.state_dict()[name].detach(), LONG_TOLERANCE, name)
