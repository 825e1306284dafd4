"""A resume says what differs from the checkpoint, and refuses another model."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import families
from tests.support.families import with_lora
from tests.support.launching import read_events, restores, saved_steps, shape, wait_until
from tests.support.parity import Case, llama, tokens


def cosine(rate=3e-3, decay=0.1, length=4):
    def optimize(model):
        optimizer = torch.optim.AdamW(model.parameters(), rate, eps=1e-4, weight_decay=decay)
        return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)

    return optimize


def differences(run):
    return {one["name"]: one["used"] for one in run.events("resume")[-1]["differences"]}


def stock(**changes):
    return families.builder("llama", **changes)


OTHER_MODELS = {
    "heads": (lambda: llama(4, 4), lambda: llama(2, 2, head_dim=8), "heads"),
    "rotary": (
        stock,
        lambda: stock(rope_parameters={"rope_type": "default", "rope_theta": 99.0}),
        "rope_theta",
    ),
    "activation": (stock, lambda: stock(hidden_act="gelu"), "hidden_act"),
    "an adapter's scale": (
        lambda: lambda: with_lora(stock()()),
        lambda: lambda: with_lora(stock()(), lora_alpha=1),
        "lora_alpha",
    ),
    "one layer's scale": (
        lambda: lambda: with_lora(stock()()),
        lambda: lambda: with_lora(stock()(), alpha_pattern={"q_proj": 64}),
        "alpha_pattern",
    ),
}


@pytest.mark.parametrize("change", OTHER_MODELS)
def test_another_model_with_tensors_of_the_same_shapes_is_refused(change):
    first, second, words = OTHER_MODELS[change]
    Case(first(), steps=1).run(*shape(1, 1)).succeeded()
    Case(second(), steps=2).run(*shape(1, 1)).refused(words)
    assert saved_steps() == ["step-00000001"]


def test_each_difference_is_told_with_the_side_that_won():
    Case(optimize=cosine(), steps=2).run(*shape(1, 2)).succeeded()
    assert differences(Case(optimize=cosine(), steps=2).run(*shape(2, 1)).succeeded()) == {}
    other = Case(data=tokens()[::-1], optimize=cosine(0.5, 0.0, 9), steps=1, global_batch=5)
    run = other.run(*shape(1, 2), "run.seed=1").succeeded()
    assert differences(run) == {
        **dict.fromkeys(("lr of group 0", "weight_decay of group 0"), "checkpoint"),
        "the scheduler's T_max": "checkpoint",
        "the model that training began from": "checkpoint",
        **dict.fromkeys(("count", "global_batch", "run.seed", "the data's checksum"), "script"),
    }
    assert run.events("resume")[-1]["groups"][0]["lr"] == pytest.approx(1.5e-3)
    assert "lr of group 0 is 0.003 in the checkpoint, and 0.5 in the script" in run.output
    assert "count=1 is below the checkpoint's step" in run.output


def test_the_scripts_rates_and_schedule_can_be_chosen():
    Case(optimize=cosine(), steps=2).run(*shape(1, 2)).succeeded()
    longer = Case(optimize=cosine(0.5, 0.0, 8), steps=4)
    run = longer.run(*shape(1, 2), "resume.settings=script").succeeded()
    assert set(differences(run).values()) == {"script"}
    (group,) = run.events("resume")[-1]["groups"]
    assert (group["lr"], group["weight_decay"]) == pytest.approx((0.25 * (1 + 0.5**0.5), 0))
    run = longer.run(*shape(1, 2)).succeeded()
    assert differences(run) == {}
    assert run.events("resume")[-1]["groups"][0]["lr"] == pytest.approx(0.25)


class Linear:
    def __init__(self, length):
        self.length = length

    def __call__(self, step):
        return max(0, 1 - step / self.length)


@pytest.mark.parametrize("kind", ["a function", "an object, which has state"])
def test_a_change_to_only_the_schedules_function_is_seen(kind):
    def decaying(length):
        def optimize(model):
            factor = Linear(length)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            function = (lambda step: factor(step)) if kind == "a function" else factor
            return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, function)

        return Case(optimize=optimize, steps=2)

    decaying(2).run(*shape(1, 1)).succeeded()
    winner = "script" if kind == "a function" else "checkpoint"
    assert differences(decaying(4).run(*shape(1, 1))) == {"the schedule's function": winner}
    run = decaying(4).run(*shape(1, 1), "resume.settings=script").succeeded()
    assert run.events("resume")[-1]["groups"][0]["lr"] == 0.05


@pytest.mark.parametrize("left", ["nothing", "its end"])
def test_a_log_that_was_emptied_or_cut_costs_no_step(left):
    Case(steps=2).run(*shape(1, 1)).succeeded()
    log = Path("run/events.jsonl")
    log.write_text("".join(log.read_text().splitlines(True)[-3:]) if left == "its end" else "")
    assert restores(Case(steps=3).run(*shape(1, 1)).succeeded()) == [("checkpoint", 2)]


@pytest.mark.parametrize("way", ["renamed", "copied and truncated"])
def test_a_log_that_is_rotated_under_the_job_begins_again(way):
    def rotate(job, step):
        if step.index == 1:
            wait_until(lambda: len(read_events("run", "step")) == 2, "the second step")
            if way == "renamed":
                shutil.move("run/events.jsonl", "run/events.jsonl.1")
            else:
                Path("run/events.jsonl").write_text("")

    run = Case(steps=4, after_step=rotate).run(*shape(1, 1)).succeeded()
    first = json.loads(Path("run/events.jsonl").read_text().splitlines()[0])
    assert (first["event"], first["continued"], first["degrees"]) == ("start", True, [1])
    assert [event["step"] for event in run.events("step")] == [2, 3]
