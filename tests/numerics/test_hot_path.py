"""Overlap in the backward pass, torch.compile and profiler traces."""

import functools
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ntp
from ntp.parallel.gradients.sync import GradientSync
from ntp.parallel.layers.linear import Products
from ntp.parallel.layers.overlap import Factor, Overlap
from tests.support import families
from tests.support.launching import inject, shape
from tests.support.parity import Case, llama, model_loss, own


def test_a_trace_names_the_phases_and_shows_weight_gradients_under_the_all_reduce():
    settings = ["profile.steps=[1,2]", "profile.workers=[1]", "audit.every=1", inject((3, 2))]
    run = Case(steps=3).check(*shape(2, 2), *settings, faults=1)
    traces = {path.name: json.loads(path.read_text()) for path in run.dir.glob("trace-*")}
    assert traces.keys() == {"trace-step1-worker1.json", "trace-step2-worker1.json"}
    events = [e for e in traces["trace-step1-worker1.json"]["traceEvents"] if e["ph"] == "X"]
    names = [event["name"] for event in sorted(events, key=lambda event: event["ts"])]
    phases = {"step", "backward", "sync", "audit", "read", "save", "vote", "update"}
    assert {name[4:] for name in names if name.startswith("ntp.")} == phases

    def inside(name, outer):
        return [
            e for e in events if e["name"] == name and 0 <= e["ts"] - outer["ts"] < outer["dur"]
        ]

    edges = sorted((e for e in events if e["name"] == "_EnterBackward"), key=lambda e: e["ts"])
    # The head, the MLP and attention: between issuing the sum and its wait, and into the bucket.
    assert [len(inside("aten::addmm_", edge)) for edge in edges] == [1, 2, 3]


@pytest.mark.soak
def test_compiled_layers_train_alike_and_compile_a_bounded_number_of_times():
    """Degrees 3, 2, 3, 2, 3: a layout that comes again compiles nothing."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def loss(model, batch, step):
        if "forward" in vars(model.lm_head) and not graphs:  # and not the reference
            for layer in model.model.layers:
                layer.compile(backend=backend)
        return model_loss(model, batch, step)

    def count(job, step):
        if job.worker == 0:
            with open("graphs", "a") as file:
                print(step.index, len(graphs), file=file)

    def setup():
        torch._dynamo.config.fail_on_recompile_limit_hit = True

    # As processes, since transformers keeps state in a global while it is compiled.
    options = {"steps": 5, "regrown_by": (2, 4), "after_step": count, "processes": True}
    case = Case(families.builder("llama"), loss=loss, **options)
    settings = [*shape(1, 3), "snapshot.every=1", inject((2, 1), (2, 3))]
    run = case.check(*settings, faults=2, setup=setup)
    assert run.degrees == [(3,), (2,), (3,), (2,), (3,)]
    with open("graphs") as file:
        counts = dict(map(int, line.split()) for line in file)
    assert 0 < counts[0] <= counts[2] == counts[4] <= 2 * counts[0]


def test_selective_checkpointing_and_a_checkpoint_inside_a_block():
    keep = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])

    def build():
        model = llama(layers=2)()
        first, mlp = model.model.layers[0], model.model.layers[1].mlp
        first.forward = functools.partial(
            checkpoint, first.forward, use_reentrant=False, context_fn=keep
        )

        def gated(x):
            return mlp.gate_proj(x).sigmoid() * mlp.up_proj(x)

        mlp.forward = lambda x: mlp.down_proj(checkpoint(gated, x, use_reentrant=False))
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.bias = None
        return model

    Case(build, steps=2).check(*shape(1, 2), faults=0)


def test_weight_gradients_in_the_bucket_beside_hooks_keywords_and_a_frozen_input():
    def build():
        model = llama(layers=2)()
        first, mlp = model.model.layers[0], model.model.layers[1].mlp
        for frozen in (model.model.embed_tokens, first.input_layernorm):
            frozen.requires_grad_(False)  # so no sum follows the first block's projections
        mlp.up_proj.weight.register_hook(lambda gradient: 3 * gradient)
        mlp.forward = lambda x: mlp.down_proj(input=mlp.gate_proj(input=x) * mlp.up_proj(x))
        return model

    Case(build, steps=2).check(*shape(1, 2), faults=0)


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x, condition=0):
        return self.down(self.up(x + condition).tanh())


class Implicit(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.condition = nn.Linear(4, 4), nn.Linear(4, 4)
        self.a, self.b, self.c = Conditioned(), Conditioned(), Conditioned()

    def forward(self, x):
        x = self.a(self.embed(x))
        x = x + self.b(x, self.condition(x))  # both inputs get one and the same gradient tensor

        @torch.enable_grad()
        def refine(gradient):  # which asks for no weight's gradient
            again = x.detach().requires_grad_()
            return gradient + torch.autograd.grad(self.c(again), again, gradient)[0]

        y = self.c(x)
        y.register_hook(refine)
        return y.square().mean()


def test_inputs_that_share_a_gradient_and_a_backward_pass_inside_a_hook():
    Case(
        lambda: Implicit().double(),
        list(torch.linspace(-2, 2, 288, dtype=torch.float64).view(24, 3, 4).sin()),
        loss=lambda model, batch, step: model(batch),
        steps=2,
        global_batch=4,
        parallelize={"plan": [ntp.MLP(name, inputs="up", output="down") for name in "abc"]},
    ).check(*shape(1, 2), faults=0)


def test_selective_checkpointing_still_sees_a_saved_product_change():
    keep = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    x, weight = torch.ones(2, 3, requires_grad=True), torch.ones(3, 3, requires_grad=True)

    factor = Factor(weight, None, False, weight.dtype)

    def block(x):
        return F.silu(Products(Overlap()).linear(x, factor, False, None), inplace=True)

    with pytest.raises(RuntimeError, match="has been mutated"):
        checkpoint(block, x, use_reentrant=False, context_fn=keep).sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_pass_without_gradients_leaves_the_sync_under_the_backward_pass(reentrant):
    def build():
        model = llama(layers=2)()
        for layer in model.model.layers if reentrant else ():
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=True)
        return model

    def loss(model, batch, step):
        with torch.no_grad():
            for _ in range(step):
                model(**batch)
        return model(**batch).loss

    def note_the_turns():
        launch_own = GradientSync.launch_own

        def noting(sync):
            with open(f"turns-{own.worker}", "a") as file:
                print(sync._rounds[0].turn, file=file)
            launch_own(sync)

        GradientSync.launch_own = noting

    case = Case(build, loss=loss, steps=2, global_batch=3)
    case.check(*shape(1, 1), "sync.bucket_bytes=1", faults=0, setup=note_the_turns)
    with open("turns-0") as file:
        plain, _, with_such_a_pass, _ = map(int, file)
    assert with_such_a_pass == plain > 1
