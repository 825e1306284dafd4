"""Buffers and `state=`: each is saved and sent as it was at its step, or refused."""

import enum
from collections import OrderedDict, defaultdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ntp
from ntp.state import codec
from ntp.state.storage.export import export
from tests.support.launching import inject, launch, restores, shape
from tests.support.parity import Case, adamw, llama, tokens
from tests.support.tiny import Tally


class Phase(enum.IntEnum):
    WARM_UP = 1


def loop(job, model, count=3, **options):
    """Yields each try once it has been made."""
    options |= {"count": count, "global_batch": 2, "micro_batch": 2}
    for step in job.steps(tokens(), adamw(model)[0], **options):
        with step:
            for batch in step.batches:
                step.backward(model(**batch).loss)
        yield step


def test_an_average_of_a_shard_is_refused_before_it_is_saved():
    def train(job):
        model, average = job.parallelize(llama()()), Tally()
        average.seen = torch.zeros(())
        for _ in loop(job, model, state={"average": average}):
            average.seen = 0.9 * average.seen + model.lm_head.weight.detach().mean()

    run = launch(train, *shape(1, 2), "checkpoint.every=1")
    run.refused("state['average'] differs between workers")
    assert run.events("checkpoint") == []


def counting(change):
    def build():
        model = llama()()
        model.register_buffer("passes", torch.zeros(1, dtype=torch.float64))
        model.register_forward_pre_hook(lambda module, _: setattr(module, "passes", change(module)))
        return model

    return build


@pytest.mark.parametrize("phase", ["backward", "optimizer"])
def test_a_reassigned_buffer_is_undone_with_a_try_and_saved_with_a_step(phase):
    case = Case(counting(lambda model: model.passes + 1), steps=3, micro_batch=6)
    assert restores(case.check(*shape(1, 3), inject((1, 1, phase)), faults=1))
    export(Path("run"), Path("out"), pytest.fail)
    assert load_file("out/model.safetensors")["passes"] == 3


def test_a_buffer_that_grows_or_comes_late_is_refused():
    Case(counting(lambda model: model.passes.repeat(2))).run(*shape(1, 1)).refused("its shape")
    late = Case(before_step=lambda model, _: model.register_buffer("late", torch.ones(1)), steps=1)
    late.run(*shape(1, 1), name="late").refused("late was added")


def test_types_come_back_as_they_were_or_are_refused():
    def again(value):
        return codec.decode(codec.encode(value, "it", exact=True), torch.device("cpu"))

    value = [defaultdict(list, {Phase.WARM_UP: [1]}), torch.arange(6).view(1, 6)[:, -1]]
    assert repr(again(value)) == repr(value)
    for odd in (
        defaultdict(lambda: 1),
        type("Own", (OrderedDict,), {})(),
        type("Own", (int,), {})(),
    ):
        with pytest.raises(ntp.UsageError, match="would not come back as one"):
            again({"odd": odd})


def test_equal_objects_agree_in_whatever_order_they_were_filled():
    assert codec.digest({"a": 1, "b": {2, 3}}, "it") == codec.digest({"b": {3, 2}, "a": 1}, "it")
    assert codec.digest({"a": 1, "b": 2}, "it") != codec.digest({"a": 2, "b": 1}, "it")
