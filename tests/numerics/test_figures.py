"""`step.log`, norms by layer and dicts from `job.evaluate`, against one plain process."""

import copy
import json
import math
import os
from collections import defaultdict
from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import default_collate

import ntp
from ntp.control.service.client import ControllerClient
from ntp.job.evaluation import _Unknown
from ntp.job.figures import Figures
from tests.support.launching import inject, launch, shape, wait_until
from tests.support.parity import Case, llama, own, tokens

SOAK = pytest.mark.soak
HELD_OUT = tokens(7)


def labelled(batch):
    return (batch["labels"][:, 1:] != -100).sum()


@dataclass
class Logging(Case):
    def backward(self, model, batch, step):
        loss, ids = model(**batch).loss, batch["input_ids"]
        step.log("loss", loss, labelled(batch))  # which only the last stage has
        step.log(f"ids of {step.index // 2}", ids.double().mean(), len(ids))
        step.log("nothing", math.nan, 0)
        step.backward(loss)

    def dump(self, job, step, *more):
        super().dump(job, step, *more)
        (job.run_dir / f"metrics-{step.index}-{job.worker}").write_text(json.dumps(step.metrics))

    def train(self, job):
        enter, steps = type(job).steps, self.steps

        def with_norms(*arguments, **options):
            for step in enter(job, *arguments, **options):
                yield _Entered(step, job.worker)
            found = job.evaluate(self.measure, HELD_OUT, micro_batch=2)
            (job.run_dir / f"metrics-{steps}-{job.worker}").write_text(json.dumps(found))

        job.steps = with_norms
        super().train(job)

    def measure(self, batch, model=None):
        ids = batch["input_ids"].double()
        return {"loss": (model or own.model)(**batch).loss, "first": (ids[:, 0].mean(), len(ids))}

    def compare(self, run):
        super().compare(run)
        torch.manual_seed(0)
        optimizer, _ = self.optimize(model := self.build())
        wanted = []
        for index in range(self.steps):
            batch = default_collate(self.data[index * self.global_batch :][: self.global_batch])
            (loss := model(**batch).loss).backward()
            squares = defaultdict(float)
            for name, parameter in model.named_parameters():
                layer = ".".join(name.split(".")[: 3 if ".layers." in name else -1])
                squares[f"grad_norm/{layer}"] += float(parameter.grad.square().sum())
            means = {
                "loss": loss.item(),
                f"ids of {index // 2}": batch["input_ids"].double().mean(),
            }
            means |= {"nothing": math.nan, "only in 1": index}
            wanted.append(means | {name: value**0.5 for name, value in squares.items()})
            torch.nn.utils.clip_grad_norm_(model.parameters(), self.clip)
            optimizer.step()
            optimizer.zero_grad()
        last = self.measure(default_collate(HELD_OUT), model)
        wanted.append({"loss": last["loss"].item(), "first": last["first"][0]})
        events = run.events("step") + run.events("evaluation")
        for index, (event, want) in enumerate(zip(events, wanted, strict=True)):
            want = pytest.approx({k: float(x) for k, x in want.items()}, rel=1e-9, nan_ok=True)
            assert event["step"] == index
            assert {k: math.nan if x is None else x for k, x in event["metrics"].items()} == want
            texts = [path.read_text() for path in run.dir.glob(f"metrics-{index}-*")]
            assert len(texts) > 1 and len(set(texts)) == 1 and json.loads(texts[0]) == want


class _Entered:
    """A step that logs as soon as it is entered, with or without a micro-batch."""

    def __init__(self, step, worker):
        self._step, self._worker = step, worker

    def __getattr__(self, name):
        return getattr(self._step, name)

    def __enter__(self):
        if (step := self._step.__enter__())._passes is not None:
            step.log_grad_norms()
            if self._worker == 1:
                step.log("only in 1", step.index)

    def __exit__(self, *error):
        return self._step.__exit__(*error)


def test_figures_with_stages_through_kills_in_a_step_and_in_an_evaluation():
    faults = inject((6, 1, "backward"), (0, 3, "evaluate"))
    Logging(llama(layers=2), steps=3, global_batch=7).check(*shape(2, 2, 2), faults, faults=2)


@pytest.mark.parametrize(
    ("by_run", "checkpointing"),
    [(True, False), *(pytest.param(*x, marks=SOAK) for x in [(False, False), (True, True)])],
)
def test_a_name_from_several_places_has_the_mean_of_one_stage(by_run, checkpointing):
    data, build = tokens(4), llama(layers=4, checkpointing=checkpointing)

    def watched(model, log):
        def note(name, x):
            log(name, x.detach().square().mean(), len(x))

        def loss(batch):
            ids = batch["input_ids"].double()
            note("mixed", ids[:, 0])
            note("before", ids)
            value = model(**batch).loss
            note("mixed", ids[:, 1])
            log("mixed", value.detach(), len(ids))
            return value

        for module in (model.model.embed_tokens, *model.model.layers, model.model.norm):
            module.register_forward_hook(lambda _, given, output: note("outputs", output))
        for index, layer in enumerate(model.model.layers):
            layer.register_forward_pre_hook(lambda _, given: note("inputs", given[0]))
            layer.register_forward_hook(lambda *_, index=index: log("index", index, 1))
            layer.mlp.up_proj.weight.register_hook(lambda _, index=index: log("back", index, 1))
        return loss

    def train(job):
        model, sums = build(), defaultdict(lambda: torch.zeros(2, dtype=torch.float64))

        def add(name, value, weight):
            sums[name] += torch.tensor([value * weight, weight], dtype=torch.float64)

        plain = watched(whole := copy.deepcopy(model), add)
        whole.model.checkpointing = False
        for at in (0, 2):
            plain(default_collate(data[at : at + 2])).backward()
        loss = watched(job.parallelize(model), lambda *given: step.log(*given))
        optimizer = torch.optim.SGD(model.parameters())
        for step in job.steps(
            data, optimizer, count=1, global_batch=4, micro_batch=2, shuffle=False
        ):
            with step:
                step.log("stage", job.stage)
                if by_run:
                    step.run(loss)
                for batch in () if by_run else step.batches:
                    step.backward(loss(batch))
            wanted = {name: float(total / weight) for name, (total, weight) in sums.items()}
            assert step.metrics == pytest.approx(wanted | {"stage": 1}, rel=1e-9)

    launch(train, *shape(1, 1, 3)).succeeded()


def test_a_vote_that_rolls_forward_brings_the_figures():
    """Step 2 has a new name. Only replica 0 can finish its vote."""

    def slow_news():
        claim = ControllerClient.claim_fault

        def claim_late(self, *arguments):
            wait_until(lambda: os.path.exists("run/state-2-1"), "replica 0 to commit")
            return claim(self, *arguments)

        ControllerClient.claim_fault = claim_late

    run = Logging(steps=4).check(*shape(2, 3), inject((3, 2, "vote")), faults=1, setup=slow_news)
    assert run.events("layout")[1]["rolled_forward"] == 2


@SOAK
@pytest.mark.parametrize(
    ("layout", "victims"),
    [
        ((*shape(3, 3), "layout.state_copies=2"), [(4, 1, "sync"), (8, 2, "forward")]),
        ((*shape(2, 3), "layout.sequence_parallel=true"), [(4, 1, "vote"), (0, 2, "commit")]),
    ],
)
def test_figures_at_other_layouts(layout, victims):
    case = Logging(llama(6, 2, layers=2), steps=4, global_batch=3, micro_batch=1)
    case.check(*layout, inject(*victims), faults=len(victims))


def test_bad_figures_are_refused():
    figures = Figures(torch.device("cpu"))
    for arguments, words in (
        ((3, 1.0, 1), "is a string"),
        (("a", torch.ones(2), 1), "Take its mean"),
        (("a", "1", 1), "not str"),
        (("a", 1.0, -1), "count of items"),
    ):
        with pytest.raises(ntp.UsageError, match=words):
            figures.add(*arguments)
    parked = _Unknown("nan")
    assert math.isnan(parked) and math.isnan(parked["loss"]) and not dict(parked.items())

    def train(job):
        model = job.parallelize(llama()())
        sizes = {"count": 1, "global_batch": 1, "micro_batch": 1}
        for step in job.steps(HELD_OUT, torch.optim.SGD(model.parameters()), **sizes):
            assert job.evaluate(lambda batch: {}, HELD_OUT, micro_batch=7) == {}
            with step:
                if job.is_leader:
                    step.log_grad_norms()

    launch(train, *shape(1, 2)).refused("Only some workers called step.log_grad_norms")
