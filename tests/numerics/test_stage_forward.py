"""A model cut into stages, all in one thread: what is exact, and what is refused."""

import contextlib
import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

import ntp
from ntp.layout.grid import Grid
from ntp.parallel.model import ShardedModel
from ntp.parallel.plans.families import plan_for
from ntp.parallel.stages.placeholder import Placeholder
from tests.numerics.test_families import padded
from tests.support import families
from tests.support.parity import STOCK_TOLERANCE, TOLERANCE, assert_close, randomized

IDS = torch.arange(12).view(2, 6) * 5 % 11


class Alone:
    """A group of one, and the neighbours of every stage. Gradients pass by autograd itself."""

    rank, size, in_function, trains = 0, 1, False, True

    def all_reduce(self, tensor):
        return self

    def send(self, handed):
        self.handed = handed
        return False

    def receive(self):
        return self.handed

    def wait(self, *_):
        pass

    after_forward = fail = wait


def staged(whole, plan, stages, layers=()):
    models = []
    for stage in range(stages):
        grid, cpu = Grid(1, 1, stages), torch.device("cpu")
        model = ShardedModel(copy.deepcopy(whole), plan, grid, cpu, stage_layers=layers)
        model.shard(model.geometry.built_by(stage).weights)
        models.append(model)
    return models


def check(whole, loss_of, plan=None, stages=3, layers=(), tolerance=TOLERANCE, in_function=False):
    models, alone = staged(whole, plan, stages, layers), Alone()
    alone.in_function = in_function
    with contextlib.ExitStack() as stack:
        for model in models:
            stack.enter_context(model.context.bound(alone, neighbours=alone))
        for model in models * 2:  # a stage's first pass differs from the others
            loss = loss_of(model.module)
            assert isinstance(loss, Placeholder) == (model is not models[-1])
        for model in models:
            stack.enter_context(model.context.products.into(NoSink()))
        loss.backward()
    expected = loss_of(whole)
    expected.backward()
    assert_close(loss.detach(), expected.detach(), tolerance, "the loss")
    scale = max(float(p.grad.abs().max()) for p in whole.parameters() if p.grad is not None)
    for name, parameter in whole.named_parameters():
        own = [model.module.get_parameter(name) for model in models]
        assert {p.dim() for p in own} == {parameter.dim()}
        found = [p.grad for p in own if p.grad is not None]
        assert bool(found) == (parameter.grad is not None), name
        if found:
            assert_close(sum(found), parameter.grad, tolerance, name, scale)
    return models


class NoSink:
    def takes(self, weight):
        return False


def stock(family, **changes):
    kinds = (
        {"layer_types": ["sliding_attention", "full_attention"] * 2} if "gemma" in family else {}
    )
    return families.builder(family, num_hidden_layers=4, **kinds, **changes)()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", families.OPTIONS)
def test_every_family_with_layers_that_do_not_divide(family, checkpointing):
    whole, batch = stock(family), default_collate(padded()[:3])
    if checkpointing:
        whole.gradient_checkpointing_enable()
    models = check(whole, lambda model: model(**batch).loss, tolerance=STOCK_TOLERANCE)
    common = {"transformer.wpe.weight"}
    tied = {"model.embed_tokens.weight", "transformer.wte.weight"}
    for name, _ in whole.named_parameters():
        holders = sum(model.module.get_parameter(name).numel() > 0 for model in models)
        twice = name in tied and whole.config.tie_word_embeddings
        assert holders == (3 if name in common else 1 + twice), name


@pytest.mark.parametrize("how", ["config", "argument"])
def test_the_load_balancing_loss_pools_all_stages(how):
    whole = stock("mixtral", output_router_logits=how == "config", router_aux_loss_coef=5.0)
    batch = default_collate(padded()[:3]) | (
        {} if how == "config" else {"output_router_logits": True}
    )
    check(whole, lambda model: model(**batch).loss, tolerance=STOCK_TOLERANCE)


def test_recorded_outputs_of_a_model_inside_another_are_whole_or_refused():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = stock("mixtral", router_aux_loss_coef=5.0, attn_implementation="eager")

        def forward(self, **options):
            return self.inner(IDS, labels=IDS, **options).loss

    whole = Wrapper()
    specs = [x for x in plan_for(whole.inner) if not isinstance(x, ntp.Vocabulary)]
    plan = [replace(spec, module=f"inner.{spec.module}") for spec in specs]
    check(whole, lambda model: model(output_router_logits=True), plan, tolerance=STOCK_TOLERANCE)
    with pytest.raises(ntp.UsageError, match="output_attentions=True"):
        check(Wrapper(), lambda model: model(output_attentions=True), plan)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
        self.gate = nn.Parameter(torch.tensor(0.7))

    def forward(self, x, *extras):
        return x + self.gate * self.mlp(x) + sum(extras)


class Own(nn.Module):
    """`body` runs the layers."""

    def __init__(self, body, block=Block):
        super().__init__()
        self.embedding, self.scale = nn.Embedding(11, 4), nn.Linear(4, 4)
        self.layers = nn.ModuleList(block() for _ in range(4))
        self.late, self.positions = nn.Linear(4, 4), nn.Embedding(6, 4)
        self.head, self.loss_function, self.body = nn.Linear(4, 11), ntp.causal_lm_loss, body

    def forward(self, ids):
        x = self.embedding(ids) + self.positions(torch.arange(ids.shape[1]))
        return self.loss_function(self.head(self.late(self.body(self, x))), ids)


BLOCKS = [ntp.Layers("layers.*"), ntp.MLP("layers.*.mlp", inputs="0", output="2")]
PLAN = [ntp.Vocabulary("embedding", head="head"), *BLOCKS]


def each(step):
    """A body that calls `step(model, layer, x, the first x)` for each layer."""

    def body(model, x):
        first = x
        for layer in model.layers:
            x = step(model, layer, x, first)
        return x

    return body


class Tupled(Block):
    def forward(self, x, mask):
        y = super().forward(x) * mask
        return y, mask, None, y.square().mean()


def tuples(model, x, uses_extra=False):
    mask = x.new_ones(x.shape[1], 1).cumsum(0) / 4
    for layer in model.layers:
        x, mask, cache, extra = layer(x, mask)
        assert cache is None
        x = x + extra if uses_extra else x
    return x


class InPlace(Block):
    def forward(self, x):
        x *= 0.5
        return super().forward(x)


class Keeps(Block):
    def forward(self, x, losses=None):
        y = super().forward(x)
        if losses is None:
            self.balance = y.square().mean()
        else:
            losses.append(y.square().mean())
        return y


def summed_extras(model, x):
    total, mask = 0, torch.ones(())
    for layer in model.layers:
        x, _, _, extra = layer(x, mask)
        total = total + extra
    return x + total


def in_pairs(model, x, reentrant=False):
    for at in (0, 2):
        x = checkpoint(nn.Sequential(*model.layers[at : at + 2]), x, use_reentrant=reentrant)
    return x


def with_list(model, x):
    losses = []
    for layer in model.layers:
        x = layer(x, losses)
    return x + sum(losses)


class Shares(Block):
    def forward(self, x, write):
        write(x.detach()) if callable(write) else None
        if isinstance(write, dict):
            x = x + write.setdefault("first", x.detach())
        elif isinstance(write, SimpleNamespace):
            write.depth += 1
        elif isinstance(write, torch.Tensor):
            write.mul_(0.5)
        return super().forward(x)


def given(make):
    def body(model, x):
        shared = make(model)
        for layer in model.layers:
            x = layer(x, shared)
        return x

    return body


def counting(read, place=lambda model: model):
    def body(model, x):
        owner = place(model)
        if not hasattr(owner, "seen"):
            owner.register_buffer("seen", torch.zeros(()), persistent=False)
        x = nn.Sequential(*model.layers)(x * (1 + 0 * read(model)))
        owner.seen += 1
        return x

    return body


SKIP_FROM_THE_START = each(lambda m, layer, x, first: layer(x, first))
EXACT = {
    "code between layers": (each(lambda m, layer, x, _: m.scale(layer(x)).tanh()), Block, PLAN),
    "a learned bias for all": (each(lambda m, layer, x, _: layer(x, m.scale.bias)), Block, PLAN),
    "only shapes are read": (
        each(lambda m, layer, x, first: layer(x, torch.ones_like(first), torch.ones(4).to(first))),
        Block,
        PLAN,
    ),
    "by keyword": (each(lambda m, layer, x, _: layer(x=x)), Block, PLAN),
    "a whole embedding for all": (SKIP_FROM_THE_START, Block, BLOCKS),
    "tuples": (tuples, Tupled, PLAN),
    "in place": (each(lambda m, layer, x, _: layer(x)), InPlace, PLAN),
    "a counter that is only written": (counting(lambda m: 0), Block, PLAN),
    "checkpoints of two layers": (in_pairs, Block, PLAN),
}


@pytest.mark.parametrize("name", EXACT)
def test_a_users_own_model(name):
    body, block, plan = EXACT[name]
    check(randomized(Own(body, block)), lambda model: model(IDS), plan, layers=[2, 1, 1])


MORE = "Only the hidden state"
REFUSED = {
    "the embeddings for all": (SKIP_FROM_THE_START, Block, MORE),
    "a residual outside": (each(lambda m, layer, x, _: x + layer(x)), Block, MORE),
    "a skip over all": (lambda m, x: x + nn.Sequential(*m.layers)(x), Block, "the head takes"),
    "a read": (each(lambda m, layer, x, first: layer(x) * first.max().item()), Block, MORE),
    "a read in place": (
        lambda m, x: nn.Sequential(*m.layers)(x) + m.scale.bias.data.add_(x[0, 0]),
        Block,
        MORE,
    ),
    "returned losses": (summed_extras, Tupled, MORE),
    "a loss kept in a layer": (each(lambda m, layer, x, _: layer(x)), Keeps, "layers.0.balance"),
    "losses in a list": (with_list, Keeps, "in an argument"),
    "a value with no gradient in a dict": (given(lambda m: {}), Shares, "in an argument"),
    "a count in an object": (given(lambda m: SimpleNamespace(depth=0)), Shares, "in an argument"),
    "a mask changed in place": (given(lambda m: torch.ones(())), Shares, "in an argument"),
    "a value kept in the model": (
        given(lambda m: lambda x: setattr(m, "first", x)),
        Shares,
        "leaves a value in first",
    ),
    "a counter read early": (counting(lambda m: m.seen.clone()), Block, "reads seen"),
    "an earlier layer's counter": (
        counting(lambda m: 0, lambda m: m.layers[0]),
        Block,
        "changes layers.0.seen",
    ),
    "backwards": (lambda m, x: nn.Sequential(*m.layers[::-1])(x), Block, "layers.3 out of turn"),
    "twice": (lambda m, x: nn.Sequential(*m.layers, *m.layers)(x), Block, "layers.0 out of turn"),
    "an early exit": (lambda m, x: nn.Sequential(*m.layers[:3])(x), Block, "did not run layers.3"),
    "a late module early": (lambda m, x: m.late(x), Block, "define it before them"),
    "a block by itself": (lambda m, x: m.layers[3].mlp(x), Block, "belongs to another"),
    "a reentrant checkpoint": (lambda m, x: in_pairs(m, x, True), Block, "each layer by itself"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_pass_between_stages_is_refused(name):
    body, block, words = REFUSED[name]
    with pytest.raises(ntp.UsageError, match=words):
        check(randomized(Own(body, block)), lambda model: model(IDS), PLAN, 2, layers=[1, 3])


@pytest.mark.parametrize(
    ("keep", "refused"),
    [
        (lambda out: out, True),
        (lambda out: out.square().mean(), True),
        (lambda out: out.square().mean().item(), False),
        (lambda out: out.detach(), False),
        (lambda out: out.register_hook(lambda gradient: None), False),
    ],
    ids=["the output", "a loss", "a number", "detached", "a hook of its own"],
)
def test_in_a_function_a_hook_may_keep_nothing_with_a_gradient(keep, refused):
    whole, kept = randomized(Own(each(lambda m, layer, x, _: layer(x)))), []
    whole.layers[0].mlp.register_forward_hook(lambda _m, _i, out: kept.append(keep(out)))
    with pytest.raises(ntp.UsageError, match="hook") if refused else contextlib.nullcontext():
        check(whole, lambda model: model(IDS), PLAN, 2, in_function=True)
    assert kept


def test_inputs_that_only_some_stages_would_have_are_refused():
    with pytest.raises(ntp.UsageError, match="generate does not work"):
        check(stock("llama"), lambda model: model.generate(IDS, max_new_tokens=2))
    with pytest.raises(ntp.UsageError, match="an earlier call"):
        check(stock("llama"), lambda model: model(model(IDS)[0].argmax(-1)))


def test_a_plan_with_no_layers_is_refused():
    with pytest.raises(ntp.UsageError, match=r"ntp\.Layers"):
        staged(Own(None), [PLAN[0], PLAN[2]], 2)


def test_the_placeholder_takes_arithmetic_and_refuses_reads():
    own = nn.Parameter(torch.ones(2))
    output = Placeholder({id(own)}, "cpu", lenient=False)
    logits, loss = output
    total = torch.zeros(())
    total += -((2 * output.loss + output["loss"] / 3) ** 2) + F.softplus(output[0].float())
    assert torch.stack([total, loss]).mean() * nn.Parameter(torch.ones(())) is output
    reads = [float, bool, len, list, "{:.2f}".format, lambda x: x.item(), lambda x: x.logits]
    for read in (*reads, lambda x: x.shape, lambda x: x["logits"], lambda x: bool(x != x)):
        with pytest.raises(ntp.UsageError, match=r"step\.run"):
            read(logits)
    with pytest.raises(ntp.UsageError, match="earlier pipeline stage's parameters"):
        loss + own.square().sum()
