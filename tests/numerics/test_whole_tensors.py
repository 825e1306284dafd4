"""Optimizers that need whole tensors, and the weights' average, follow one plain process's."""

import functools
import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from torch.utils.data import default_collate

from ntp.config.settings import STEP_PHASES
from ntp.state.live import optimizer as live
from tests.support import families, nccl_rules, order
from tests.support.chats import chat_tokenizer
from tests.support.launching import ROOT, command, inject, restores, shape
from tests.support.parity import Case, assert_close, llama, own, tokens

soak = pytest.mark.soak
SMALL = ["sync.bucket_bytes=500", "reshard.chunk_bytes=1500", "layout.min_tp=1"]


class Orthogonal(torch.optim.Optimizer):
    """Muon in the weights' own precision. torch's rounds to bf16, which would hide small errors."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.02, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                x = self.state[p].setdefault("momentum", torch.zeros_like(p)).lerp_(p.grad, 0.3)
                x = x / (x.norm() + 1e-3)
                for _ in range(3):
                    x = 1.5 * x - 0.5 * x @ x.mT @ x
                p -= group["lr"] * (p.shape[0] / p.shape[1] / group["count"]) ** 0.5 * x


def beside_adamw(model, kind=Orthogonal):
    named = dict(model.named_parameters())
    matrices = [
        named.pop(name) for name in list(named) if "layers" in name and named[name].ndim > 1
    ]
    both = [kind(matrices), torch.optim.AdamW(named.values(), lr=3e-3, eps=1e-4)]
    return both, [torch.optim.lr_scheduler.ExponentialLR(one, 0.9) for one in both]


def adafactor(model):
    return torch.optim.Adafactor(model.parameters(), eps=(1e-4, 1e-3)), None


def checked(case, *settings, faults):
    run = case.check(*SMALL, *settings, faults=faults, setup=order.install)
    order.assert_one_order()
    return run


def test_beside_adamw_with_shared_kv_heads_through_a_kill_and_a_return():
    case = Case(llama(6, 2), optimize=beside_adamw, steps=4, regrown_by=(3,))
    run = checked(case, *shape(2, 3), "audit.every=1", inject((1, 1, "optimizer")), faults=1)
    assert run.degrees == [(3, 3), (2, 3), (3, 3)] and not restores(run)


def test_state_of_another_shape_moves_and_is_restored_with_stages():
    case = Case(llama(layers=2), optimize=adafactor, steps=3, micro_batch=2)
    settings = ["snapshot.every=1", "audit.every=1", inject((2, 2, "backward"))]
    assert restores(checked(case, *shape(1, 2, 2), *settings, faults=1))


@soak
@pytest.mark.parametrize("optimize", [beside_adamw, adafactor])
def test_a_resume_at_another_layout(optimize):
    case = Case(families.builder("phi3", num_hidden_layers=2), optimize=optimize, steps=2)
    case.run(*shape(1, 3), "checkpoint.every=1").succeeded(0)
    assert restores(replace(case, steps=4).check(*shape(2, 2, 2), faults=0))


@soak
@pytest.mark.parametrize("seed", range(16))
def test_seeded_layouts_and_kills(seed):
    draw = random.Random(seed)
    replicas, tp, stages = draw.choice([(2, 3, 1), (2, 2, 2), (3, 2, 1), (1, 5, 1), (3, 1, 2)])
    victims = draw.sample(range(replicas * tp * stages), 2)
    kills = [(worker, 1 + draw.randrange(2), draw.choice(STEP_PHASES)) for worker in victims]
    settings = [*shape(replicas, tp, stages), inject(*kills), "snapshot.every=1", "audit.every=1"]
    settings += ["layout.state_copies=2"] * (replicas > 2)
    settings += [f"layout.sequence_parallel={seed % 4 == 0}", "recovery.rejoin_after_s=0"]
    optimize = adafactor if seed % 2 and replicas < 3 else beside_adamw
    case = Case(llama(4, draw.choice([1, 2]), layers=2), optimize=optimize, steps=5)
    run = case.run(*SMALL, *settings, setup=order.install)
    assert run.code == 0 and run.events("fault"), run.output
    case.compare(run)
    order.assert_one_order()


@soak
@pytest.mark.parametrize(
    "kind",
    [torch.optim.Muon, functools.partial(transformers.Adafactor, lr=0.01, relative_step=False)],
    ids=["torch's Muon", "transformers' Adafactor"],
)
def test_stock_optimizers(kind):
    case = Case(optimize=functools.partial(beside_adamw, kind=kind), steps=3)
    checked(case, *shape(2, 3), inject((1, 1)), faults=1)


@soak
def test_under_nccl_rules():
    case = Case(optimize=beside_adamw, steps=3, processes=True)
    settings = [*shape(2, 2), *nccl_rules.STRICT, inject((1, 1, "commit"))]
    case.check(*settings, faults=1, setup=nccl_rules.install)
    nccl_rules.assert_obeyed()


def test_bf16_weights_are_stepped_as_their_masters_and_owners_share_the_work(monkeypatch):
    def step_alone(optimizer, attributes, parameter, weights, gradient, state):
        assert weights.dtype == gradient.dtype == torch.float32
        with open("owners", "a") as file:
            print(own.worker, file=file)
        return original(optimizer, attributes, parameter, weights, gradient, state)

    def dump(job, step):
        masters = job._runtime.state.optimizer.states.masters
        assert all(torch.equal(masters[p].bfloat16(), p) for p in own.model.parameters())

    original = live.step_alone
    monkeypatch.setattr(live, "step_alone", step_alone)
    build = llama(layers=2, dtype=torch.bfloat16)
    Case(build, optimize=beside_adamw, steps=2, after_step=dump).run(*shape(1, 2)).succeeded(0)
    with open("owners") as file:
        assert sorted(file.read().split()) == ["0"] * 14 + ["1"] * 14


class Mixed(Orthogonal):
    """SGD, but for what is marked or has a decay. As in Muon's first code, all is stepped."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                gradient = torch.zeros_like(p) if p.grad is None else p.grad
                x = self.state[p].setdefault("momentum", torch.zeros_like(p)).lerp_(gradient, 0.3)
                marked = id(p) in self.marked or group.get("decay")
                p -= group["lr"] * (x / (x.norm() + 1e-3) if marked else x)


def test_choices_by_identity_by_a_later_setting_and_with_no_gradient():
    def optimize(model):
        model.optimizer = Mixed(model.parameters())
        model.optimizer.marked = {id(model.model.layers[0].mlp.up_proj.weight)}
        return model.optimizer, None

    def before_step(model, index):
        model.optimizer.param_groups[0]["decay"] = 0.1 * (index > 1)

    def loss(model, batch, step):
        if step == 1:  # the MLP is not used
            return model.model.layers[0].self_attn.o_proj.bias.square().sum() + 0 * len(batch)
        return model(**batch).loss

    options = {"optimize": optimize, "before_step": before_step, "loss": loss, "regrown_by": (4,)}
    case = Case(steps=5, global_batch=2, **options)
    checked(case, *shape(2, 2), inject((1, 3, "commit")), faults=1)


def with_a_hook(model):
    optimizer, _ = adafactor(model)
    optimizer.register_step_pre_hook(lambda *_: None)
    return optimizer, None


@pytest.mark.parametrize(
    ("optimize", "words"), [(with_a_hook, "step pre-hook"), (adafactor, "cannot deal it out")]
)
def test_refused_before_the_first_update(optimize, words):
    run = Case(optimize=optimize).run(*shape(2, 1), "layout.state_copies=1")
    run.refused(words)
    assert not run.events("step")


class Averaging(Case):
    def after_reference_step(self, model):
        torch.manual_seed(0)
        self.average = getattr(self, "average", None) or self.build().state_dict()
        for name, weights in model.state_dict().items():
            self.average[name] = self.average[name].lerp(weights, 0.25)


@pytest.mark.parametrize(
    ("layout", "fault"),
    [
        ([*shape(3, 2), "layout.state_copies=2"], (1, 3, "evaluate")),
        pytest.param(shape(2, 2, 2), (2, 1, "backward"), marks=soak),
        pytest.param([*shape(3, 2), "layout.state_copies=2"], (4, 3, "gather"), marks=soak),
    ],
)
def test_the_average_is_evaluated_gathered_and_exported_through_a_kill(layout, fault):
    def evaluate(job, step):
        if step.committed and step.index in (2, 3):
            loss = job.evaluate(lambda x: own.model(**x).loss, tokens(3), micro_batch=1, ema=True)
            if weights := job.full_state_dict(ema=True):
                torch.save((loss, weights), job.run_dir / "average.pt")

    def freeze(model, index):
        model.model.layers[0].mlp.requires_grad_(index < 2)

    options = {"after_step": evaluate, "before_step": freeze, "options": {"ema": 0.75}}
    case = Averaging(llama(layers=2), steps=4, **options)
    run = checked(case, *layout, "checkpoint.every=9", inject(fault), faults=1)
    loss, weights = torch.load(run.dir / "average.pt")
    command("-m", "ntp", "export", run.dir, "out", "--ema").succeeded()
    for found in (weights, safetensors.torch.load_file("out/model.safetensors")):
        for name, values in found.items():
            assert_close(values, case.average[name], 1e-11, name)
    (model := case.build()).load_state_dict(case.average)
    assert loss == pytest.approx(model(**default_collate(tokens(3))).loss.item(), rel=1e-11)


def test_the_example_of_pretraining_on_a_stream_through_a_kill():
    chat_tokenizer().save_pretrained("model")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "max_position_embeddings": 16}
    options = {"vocab_size": 259, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaConfig(**sizes, **options).save_pretrained("model")
    Path("corpus.jsonl").write_text((json.dumps({"text": "a b c d"}) + "\n") * 64)
    settings = "run.dir=run", *shape(1, 2), inject((0, 1, "commit"))
    run = command(ROOT / "docs/examples/pretrain.py", "model", "corpus.jsonl", "out", *settings)
    losses = [event["loss"] for event in run.succeeded(1).events("step")]
    assert len(losses) == 4 and losses == sorted(losses, reverse=True)
    command("-m", "ntp", "export", "run", "exported", "--ema").succeeded()
    saved = (safetensors.torch.load_file(f"{x}/model.safetensors") for x in ("out", "exported"))
    torch.testing.assert_close(*saved, rtol=0, atol=0)
