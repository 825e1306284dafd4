"""A script changes its weights in place, in the steps that move them: a drain's and a return's."""

import time
from dataclasses import dataclass

import pytest
import torch
from torch.autograd import Variable

from ntp.cli import operate
from ntp.faults.injector import flip_bit
from ntp.state.transfer.chunks import Chunk
from tests.support import ucx
from tests.support.launching import inject, restores, shape, wait_until
from tests.support.parity import Case, adamw, llama, own

soak = pytest.mark.soak
DRAIN, RETURN = 1, 3
TOP, FORWARD, HOOK, BACKWARD = PLACES = "top", "before forward", "pre-hook", "after backward"
TRANSPORTS = pytest.mark.parametrize("transport", ["collective", "ucx"])
WARNING = "transfers will not overlap"


@dataclass
class Editing(Case):
    where: str = TOP
    at: tuple = (0, 1, 2, 3)
    planned: bool = True
    drain: int = DRAIN  # the return comes two steps later

    def __post_init__(self):
        self.build, self.steps, self.global_batch, self.micro_batch = llama(layers=2), 4, 4, 4
        self.before_step = lambda model, index: self.edit(TOP, model, index)
        self.loss = self.forward

    def edit(self, where, module, index):
        for parameter in module.parameters() if where == self.where and index in self.at else ():
            parameter.data.clamp_(-0.1 / (1 + index), 0.1 / (1 + index))

    def forward(self, model, batch, index):
        self.edit(FORWARD, model, index)
        layer = model.model.layers[1]
        with layer.register_forward_pre_hook(lambda *_: self.edit(HOOK, layer, index)):
            return model(**batch).loss

    def backward(self, model, batch, step):
        super().backward(model, batch, step)
        self.edit(BACKWARD, model, step.index)
        if self.planned and own.worker == 0 and step.index + 1 in (self.drain, self.drain + 2):
            operate.request(own.job.run_dir, 1, drain=step.index + 1 == self.drain)
            wait_until(lambda: own.job._runtime.client.record.state != "run", "the pause")

    def reference_loss(self, model, samples, index, run):
        def late(_):
            Variable._execution_engine.queue_callback(lambda: self.edit(BACKWARD, model, index))

        loss = super().reference_loss(model, samples, index, run)
        loss.register_hook(late)
        return loss


def slowly():
    ucx.wrap(Chunk, "__init__", lambda pack, *rest: (time.sleep(0.003), pack(*rest))[1])


def exact(case, replicas, transport):
    run = case.check(*shape(replicas, 2), f"reshard.transport={transport}", faults=0, setup=slowly)
    assert [event["step"] for event in run.events("layout")] == [0, DRAIN, RETURN]
    assert run.output.count(WARNING) == bool(case.at) and not run.events("corruption")


def test_a_clamp_in_every_step_is_exact_with_one_replica():
    exact(Editing(), 1, "collective")


@soak
@TRANSPORTS
@pytest.mark.parametrize("where", PLACES)
def test_a_clamp_in_every_step_is_exact(where, transport):
    exact(Editing(where=where), 2, transport)


@soak
@TRANSPORTS
def test_without_a_change_nothing_is_said(transport):
    exact(Editing(at=()), 2, transport)


@soak
@TRANSPORTS
@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("at", [DRAIN, RETURN])
@pytest.mark.parametrize("where", PLACES)
def test_a_first_change_under_a_transfer_is_refused(where, at, replicas, transport):
    run = Editing(where=where, at=(at,)).run(*shape(replicas, 2), f"reshard.transport={transport}")
    assert run.code == 2 and "in a step that was moving them" in run.output
    assert len(run.events("step")) == at


@soak
@TRANSPORTS
@pytest.mark.parametrize("where", [TOP, FORWARD])
def test_a_change_before_the_first_edge_reaches_what_a_healthy_source_sends(where, transport):
    settings = [*shape(2, 2), f"reshard.transport={transport}", inject((3, 1, "optimizer"))]
    run = Editing(where=where, at=(2,), planned=False).check(*settings, faults=1, setup=slowly)
    assert run.events("layout")[1]["step"] == 2 and WARNING not in run.output


class Resetting(Editing):
    """Halves Adam's first moments, in place of the clamp."""

    def __post_init__(self):
        super().__post_init__()
        self.optimize = self.remember

    def remember(self, model):
        own.optimizer, scheduler = adamw(model)
        return own.optimizer, scheduler

    def edit(self, where, module, index):
        if where == self.where and index in self.at:
            for state in own.optimizer.state.values():
                state["exp_avg"].mul_(0.5)


@soak
@TRANSPORTS
def test_a_change_of_optimizer_state_is_exact_or_refused(transport):
    settings = [*shape(1, 2), f"reshard.transport={transport}"]
    refused = Resetting(at=(RETURN,)).run(*settings, name="once")
    assert refused.code == 2 and "in a step that was moving them" in refused.output

    case = Resetting(at=(1, 2, 3, 4), drain=2)
    case.steps = 5
    assert WARNING in case.check(*settings, faults=0, setup=slowly).output


@soak
@pytest.mark.parametrize("more", [[], ["layout.state_copies=2"]], ids=["all copies", "two"])
def test_bf16_masters_follow_a_clamp_through_data(more):
    def train(name, view):
        def clamp(job, step):
            with torch.no_grad():
                for parameter in own.model.parameters():
                    view(parameter).clamp_(-0.1 / (1 + step.index), 0.1 / (1 + step.index))

        case = Case(llama(dtype=torch.bfloat16), steps=4, after_step=clamp, regrown_by=(3,))
        run = case.run(*shape(3, 2), *more, inject((1, 1, "optimizer")), name=name).succeeded(1)
        assert ("through .data" in run.output) == (name == "data") and not restores(run)
        return [event["loss"] for event in run.events("step")]

    assert train("data", lambda x: x.data) == train("plain", lambda x: x)


@soak
def test_a_flipped_bit_under_a_transfer_is_the_audits_to_find():
    class Flipping(Editing):
        def edit(self, where, module, index):
            if (where, index, own.worker) == (BACKWARD, DRAIN, 2) and ucx.claim(2):
                flip_bit(module.model.norm.weight.data)

    run = Flipping().run(*shape(2, 2)).succeeded(0)
    assert ucx.struck() == 2 and run.events("corruption") and WARNING not in run.output
