"""With sequence parallelism, a group's passes are those of the whole model, or are refused."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.data import default_collate

import ntp
from ntp.job.activations import Measurement
from ntp.parallel.layers.split import Split
from tests.support import families, together
from tests.support.parity import llama, randomized, tokens

soak = pytest.mark.soak
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
check = functools.partial(together.check, sequence_parallel=True)
sharded = functools.partial(together.sharded, sequence_parallel=True)
BATCH = default_collate(tokens()[:2])
SHORT = {"input_ids": BATCH["input_ids"][:1, :2], "labels": BATCH["input_ids"][:1, :2]}


def loss_of(model):
    return model(**BATCH).loss


def gathers(member):
    return sum(kind == "all_to_all" for kind, _ in member.sent)


def mostly_soak(cases, *in_ci):
    return [x if x in in_ci else pytest.param(x, marks=soak) for x in cases]


@pytest.mark.parametrize(
    ("degree", "checkpointing"),
    [(3, False), *(pytest.param(*x, marks=soak) for x in [(1, False), (3, True), (7, False)])],
)
@pytest.mark.parametrize("family", mostly_soak(families.OPTIONS, "glm4_moe", "gpt2"))
def test_every_family_on_many_tokens_and_on_fewer_than_workers(family, degree, checkpointing):
    whole = families.builder(family)()
    if checkpointing:
        whole.gradient_checkpointing_enable()
    check(whole, lambda model: model(**BATCH).loss + model(**SHORT).loss, degree)


@pytest.mark.parametrize("family", mostly_soak(["llama", "gpt2"], "gpt2"))
def test_nothing_is_gathered_but_at_the_edges(family):
    """Five for each block, two for the head, and one for the embedding's gradient."""
    whole = families.builder(family, num_hidden_layers=2)()
    _, members = check(whole, loss_of, 2)
    assert gathers(members[0]) == 4 * 5 + 2 + 1


@pytest.mark.parametrize("how", mostly_soak(["plain", "reentrant", "not reentrant"], "plain"))
def test_the_load_balancing_loss_with_padding(how):
    options = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "use_cache": False}
    whole = families.builder("mixtral", num_hidden_layers=2, **options)()
    if how != "plain":
        whole.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    mask = torch.arange(8) < torch.tensor([[8], [5]])
    check(whole, lambda m: m(**BATCH, attention_mask=mask).loss + m(**SHORT).loss, 3)


def test_the_load_balancing_loss_alone_under_checkpointing():
    """No gradient comes through the last layer's output."""
    whole = families.builder("mixtral", output_router_logits=True, use_cache=False)()
    whole.gradient_checkpointing_enable()
    check(whole, lambda model: model(BATCH["input_ids"]).aux_loss, 2)


@soak
def test_packed_sequences():
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]] * 2)
    whole = families.builder("llama", use_cache=False)()
    assert whole(**BATCH, position_ids=positions).loss != loss_of(whole)
    check(whole, lambda model: model(**BATCH, position_ids=positions).loss, 3)


@soak
def test_lora_with_a_frozen_base():
    check(randomized(families.with_lora(families.builder("llama")())), loss_of, 3)


@pytest.mark.parametrize(
    "how", mostly_soak(["reentrant", "not reentrant", "selective", "two layers"], "two layers")
)
def test_checkpoints_around_the_layers(how):
    options = {"use_reentrant": how == "reentrant"}
    if how == "selective":
        kept = [torch.ops.aten.addmm.default, torch.ops.aten.new_empty.default]
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, kept)

    def by_hand(model, batch):
        body, ids = model.model, batch["input_ids"]
        table = torch.ones(ids.shape[1], 2, dtype=torch.float64)
        x, (first, second) = body.embed_tokens(ids), body.layers
        if how == "two layers":
            x = checkpoint(
                lambda x: second(first(x, table, table).cumsum(1), table, table), x, **options
            )
        else:
            x = checkpoint(
                second, checkpoint(first, x, table, table, **options), table, table, **options
            )
        return body.norm(x).square().mean()

    whole = llama(layers=2)()
    whole.__class__ = type("ByHand", (type(whole),), {"forward": by_hand})
    check(whole, lambda model: model(BATCH) + model(SHORT), 3, gather_logits=True)


def test_hidden_states_and_logits_that_the_script_reads_are_whole():
    def distilled(model):
        output = model(BATCH["input_ids"], output_hidden_states=True)
        last = model.model(BATCH["input_ids"]).last_hidden_state
        seen = [*output.hidden_states, last, output.logits, model.lm_head(last)]
        assert {type(x) for x in seen} == {torch.Tensor}
        return sum(x.cumsum(1).sin().mean() for x in seen)

    check(families.builder("llama", num_hidden_layers=2)(), distilled, 3, gather_logits=True)


@soak
def test_a_head_that_pools_the_tokens():
    model = transformers.LlamaForSequenceClassification(families.config("llama", num_labels=3))
    check(randomized(model), lambda m: m(BATCH["input_ids"], labels=torch.tensor([0, 2])).loss, 3)


@soak
def test_generate():
    whole, prompt = families.builder("llama")().eval(), BATCH["input_ids"][:1, :4]
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    models = sharded(whole, 3, gather_logits=True)
    found = together.run_together(models, lambda m, _: m.module.generate(prompt, **options))
    assert all(torch.equal(ids, whole.generate(prompt, **options)) for ids in found)


def test_each_worker_draws_its_own_residual_masks_and_a_recomputation_the_same():
    def work(model, _):
        hidden = model.module(**BATCH, output_hidden_states=True).hidden_states
        together.backward(model, hidden[1].square().sum())
        return hidden[1] != hidden[0], torch.rand(()).item()

    whole = families.builder("gpt2", num_hidden_layers=2, resid_pdrop=0.5, use_cache=False)()
    plain = sharded(whole, 2)
    (changed, draw), (same, other_draw) = together.run_together(plain, work)
    assert torch.equal(changed, same) and draw == other_draw
    assert len({str(row.tolist()) for row in changed.flatten(0, 1)}) == 16
    assert 0.65 < changed.double().mean() < 0.85  # either of the two blocks is kept
    whole.gradient_checkpointing_enable()
    together.run_together(again := sharded(whole, 2), work)
    gradients = map(together.summed_gradients, (plain, again))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("how", mostly_soak(["float32", "autocast", "lora"], "lora"))
def test_no_whole_hidden_state_is_saved_in_a_layer(how):
    whole = families.builder("llama", torch.bfloat16 if how == "lora" else torch.float32)()
    if how == "lora":
        whole = families.with_lora(whole)

    def saved_shapes(model, _):
        shapes = []

        def note(tensor):
            shapes.extend([tensor.shape] * bool(model.context.splitting.layer))
            return tensor.detach()

        hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
        with hooks, torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
            loss = model.module(**BATCH).loss
        together.backward(model, loss)
        return shapes

    if how == "lora":
        whole.enable_input_require_grads()
    split, plain = sharded(whole, 4), together.sharded(whole, 4)
    shapes = together.run_together(split, saved_shapes)[0]
    assert (1, 4, 20) in shapes and not {(2, 8, 20), (16, 20)} & set(shapes)
    together.run_together(plain, saved_shapes)
    got, expected = map(together.summed_gradients, (split, plain))
    scale = max(float(x.abs().max()) for x in expected.values())
    torch.testing.assert_close(
        got, expected, rtol=0, atol=scale * (1e-5 if how == "float32" else 0.03)
    )


@pytest.mark.parametrize("checkpointing", [False, True])
def test_what_a_job_measures_at_one_degree_holds_at_another(checkpointing):
    def measured(degree):
        model, found = sharded(whole, degree)[0], []
        measurement = Measurement(model, 1, found.append)
        with model.context.bound(together.Lone(0, degree)), measurement.hooked():
            loss = model.module(**BATCH).loss  # noqa: F841 (it keeps the addresses apart)
            measurement.at_micro_batch(1, split=False)
        return found[0], lambda activations: activations.of(model.geometry, model.share, degree)

    whole = llama(8, 8, head_dim=2, vocab=68, layers=4, channels=24, checkpointing=checkpointing)()
    (at_four, _), (at_two, need_at_two) = measured(4), measured(2)
    assert at_four.token_bytes == at_two.token_bytes >= 4 * 16 * 16 * 8
    # What a block saves for all its units alike, such as rotary tables, is counted for each.
    assert 1 <= need_at_two(at_four) / need_at_two(at_two) < 1.05


def _mixed(scale):
    """Of a context, which may have any length."""
    return (
        scale.mean(1, keepdim=True)[..., :1] if getattr(scale, "shape", ())[2:] == (6,) else scale
    )


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 10), nn.Linear(10, 6)

    def forward(self, x, scale=1.0, then=lambda y: y):
        return then(self.down((self.up(x) * _mixed(scale)).cumsum(-2).tanh()))


class Layer(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.code, self.norm, self.block = code, nn.LayerNorm(6), Block()
        self.gate, self.table = nn.Parameter(torch.zeros(6)), nn.Parameter(torch.zeros(64, 6))
        self.conv, self.batch_norm = nn.Conv1d(6, 6, 3, padding=1), nn.BatchNorm1d(6)
        self.router, self.log = nn.Linear(6, 4), []
        self.register_buffer("calls", torch.zeros(()))
        for parameter in self.conv.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x, *more):
        return self.code(self, x + self.block(self.norm(x)), *more)


class Own(nn.Module):
    PLAN = (ntp.Layers("layers.*"), ntp.MLP("layers.*.block", inputs="up", output="down"))

    def __init__(self, code=lambda self, x: x, step=lambda self, layer, x: layer(x)):
        super().__init__()
        self.embed, self.step = nn.Embedding(67, 6), step
        self.outer = nn.Parameter(torch.linspace(1, 2, 6))
        self.layers = nn.ModuleList([Layer(code), Layer(code)])
        self.double()

    def forward(self, ids=BATCH["input_ids"]):
        x = self.embed(ids)
        for layer in self.layers:
            x = self.step(self, layer, x)
        return x.sin().mean()


def count_calls(self, x):
    self.calls += 1
    self.calls = self.calls + 1
    self.log.append(0)
    return x * self.calls.item() * len(self.log)


def routed(self, x):
    logits = self.router(x.flatten(0, 1))
    chosen = F.one_hot(logits.argmax(-1), 4)
    return x * (logits.softmax(-1) * chosen).sum(-1).view(*x.shape[:2], 1), logits


def with_balance(self, layer, x):
    x, logits = layer(x)
    return x + logits.softmax(-1).mean(0).square().sum()


def with_residual(self, layer, x):
    return sum(layer(x, x.flip(1)))


def in_place(self, layer, x):
    x = layer(x)
    x[:, 0] += x.sum(1)
    return x.mul_(0.5)


EXACT = {
    "mixing between the layers": {"step": lambda self, layer, x: layer(x).roll(1, 1) + x},
    "a change in place between them": {"step": in_place},
    "element-wise code between them": {"step": lambda self, layer, x: layer(x) * self.outer[1] + x},
    "tokens first": {"step": lambda self, layer, x: layer(x.transpose(0, 1)).transpose(0, 1)},
    "flat tokens": {"step": lambda self, layer, x: layer(x.reshape(-1, 6))},
    "a second hidden state": {"code": lambda self, x, y: (x * y, y), "step": with_residual},
    "an argument with a gradient": {
        "code": lambda self, x, more: x * more[0] + self.block(x, more[0].sum() + self.gate.sum()),
        "step": lambda self, layer, x: layer(x, (self.outer,)),
    },
    "mixing after the output projection": {
        "code": lambda self, x: self.block(x, then=lambda y: y.flip(1))
    },
    "a router's logits that are returned": {"code": routed, "step": with_balance},
    "a pointwise convolution": {
        "code": lambda self, x: F.conv1d(x.mT, self.table[:6, :, None] + 1).mT.sin()
    },
    "a norm with no epsilon": {"code": lambda self, x: x / x.std(-1, keepdim=True) + self.gate},
    "a context with the hidden state's shape": {
        "code": lambda self, x, context: self.block(x, context),
        "step": lambda self, layer, x: layer(x, x.flip(1).cos()),
    },
    "state that the probe must leave alone": {"code": count_calls},
}


@pytest.mark.parametrize("case", EXACT)
def test_a_model_of_ones_own(case):
    check(Own(**EXACT[case]), lambda m: m() + m(SHORT["input_ids"][:, :1]), 2, Own.PLAN)


KEPT = []
MIXES = "mixes tokens"
REFUSED = {
    "a shift behind a zero gate": (lambda self, x: x + self.gate * x.roll(1, 1), MIXES, "roll"),
    "a convolution of zeros": (lambda self, x: x + self.conv(x.mT).mT, "layers.0.conv mixes"),
    "attention that the plan leaves out": (
        lambda self, x: F.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0],
        MIXES,
    ),
    "batch norm": (lambda self, x: self.batch_norm(x.mT).mT, "layers.0.batch_norm mixes"),
    "a mean over the batch": (lambda self, x: x - x.mean(0), MIXES, "test_sequence.py:"),
    "a softmax over the length": (lambda self, x: x.softmax(1), MIXES),
    "a capacity that does not bind": (lambda self, x: x * ((x > 0).cumsum(1) < 99), MIXES),
    "positions of zeros": (lambda self, x: x + self.table[: x.shape[1]], MIXES),
    "positions": (lambda self, x: x + torch.arange(x.shape[1])[:, None], MIXES, "arange"),
    "the length": (lambda self, x: x * (1 + 1e-9 * x.shape[1]), MIXES),
    "the length for a block": (lambda self, x: self.block(x, x.shape[1]), MIXES),
    "a mask": (lambda self, x: x * BATCH["labels"].ge(0)[..., None], MIXES),
    "a write to the first token": (lambda self, x: x.index_fill(1, torch.tensor([0]), 0), MIXES),
    "a read": (lambda self, x: x * len(x.detach().tolist()[0][0]), MIXES),
    "a dropped layer": (lambda self, x: x * torch.rand(()), "draws random numbers"),
    "a kept tensor": (lambda self, x: self.log.append(x.detach()) or x, "in layers.0.log"),
    "a tensor kept elsewhere": (lambda self, x: KEPT.append(x) or x, "layers.0 keeps"),
    "mixing only with gradients on": (lambda self, x: x.roll(+torch.is_grad_enabled(), 1), MIXES),
    "a hook on a gradient": (lambda self, x: x.register_hook(abs) and x, "a hook on the gradient"),
    "two inputs of a block": (lambda self, x: self.block(x, x[..., :1]), "a second tensor"),
}


@pytest.mark.parametrize("degree", mostly_soak([1, 3], 1))
@pytest.mark.parametrize("case", REFUSED)
def test_a_layer_that_needs_more_than_its_own_tokens_is_refused_by_name(case, degree):
    code, *words = REFUSED[case]
    with pytest.raises(ntp.UsageError) as caught:
        together.run_together(sharded(Own(code), degree, Own.PLAN), lambda m, _: m.module())
    assert all(word in str(caught.value) for word in ("layers.0", "turn the setting off", *words))


def test_mixing_that_only_training_or_a_larger_batch_brings():
    def work(model, _):
        model.module.eval()(SHORT["input_ids"])
        with pytest.raises(ntp.UsageError, match=MIXES):
            model.module.train(trains)(ids)

    trains, ids = True, SHORT["input_ids"]
    shifted = Own(lambda self, x: x.roll(int(self.training), 1))
    together.run_together(sharded(shifted, 1, Own.PLAN), work)
    trains, ids = False, BATCH["input_ids"][:, :2]
    by_sample = Own(lambda self, x, y: x + 0 * y, lambda self, layer, x: layer(x, x[:, :1]))
    together.run_together(sharded(by_sample, 1, Own.PLAN), work)


def test_an_argument_that_has_the_hidden_states_shape_only_in_a_later_batch():
    def model(change):
        context = torch.linspace(0, 1, 96).double().view(2, 8, 6)
        return Own(lambda self, x, y: self.block(x, change(y)), lambda _, f, x: f(x, context))

    def shorter_first(model):
        return model(BATCH["input_ids"][:, :5]) + model()

    check(model(lambda y: y), shorter_first, 2, Own.PLAN)
    with pytest.raises(ntp.UsageError, match="in a tuple"):
        check(model(torch.sin), shorter_first, 2, Own.PLAN)


def test_dropout_and_noise_in_a_layer_and_a_pass_in_inference_mode():
    def work(model, _):
        with torch.inference_mode():
            return model.module(), model.module.eval()()

    noisy = Own(
        lambda self, x: F.dropout(x, 0.5, self.training) + self.training * torch.randn_like(x)
    )
    (trained, evaluated), other = together.run_together(sharded(noisy, 2, Own.PLAN), work)
    assert (trained, evaluated) == other and trained != evaluated
    assert evaluated.item() == pytest.approx(noisy.eval()().item(), rel=1e-11)


def keep_between(self, layer, x):
    self.kept = layer(x)
    return layer(x)


def reach_out(self, layer, x):
    layer.log[:] = [self.outer]
    return layer(x)


@pytest.mark.parametrize(
    ("options", "loss", "words"),
    [
        ({}, lambda m: m() + m.layers[1].norm.weight.sum(), "layers.1.norm.weight is used outside"),
        ({"step": lambda self, layer, x: layer(x + layer.gate)}, Own.__call__, "layers.0.gate is"),
        ({"step": reach_out, "code": lambda self, x: x * self.log[0]}, Own.__call__, "neither"),
        ({"step": keep_between}, lambda m: m() + m.kept.sum(), "was read after the call"),
        ({}, lambda m: m.layers[0].block(torch.ones(2, 6)), "was not called by its layer"),
        ({}, lambda m: m.layers[0].gate.register_hook(abs) and m(), "0.gate has a hook"),
    ],
    ids=[
        "a penalty",
        "before a layer",
        "an outer parameter",
        "a kept state",
        "a block alone",
        "a hook",
    ],
)
def test_other_refusals(options, loss, words):
    models = sharded(Own(**options), 2, Own.PLAN)
    with pytest.raises(ntp.UsageError, match=words):
        together.run_together(models, lambda m, _: together.backward(m, loss(m.module)))


def test_a_plan_with_no_layers_is_refused():
    with pytest.raises(ntp.UsageError, match="know the model's layers"):
        sharded(Own(), 1, Own.PLAN[1:])


@pytest.mark.parametrize("name", ["layers.0", "layers.1.norm", "layers.0.block.down"])
@pytest.mark.parametrize("kind", ["forward", "full_backward"])
def test_a_hook_runs_once_and_cannot_read_a_workers_tokens(name, kind):
    def work(model, _):
        register = getattr(model.module.get_submodule(name), f"register_{kind}_hook")
        register(lambda module, given, result: calls.append(0))
        together.backward(model, model.module())
        register(lambda module, given, result: calls.append(result[0].sum()))
        with pytest.raises(ntp.UsageError, match=f"a hook of {name},"):
            together.backward(model, model.module())

    calls = []
    together.run_together(sharded(Own(), 1, Own.PLAN), work)
    assert calls == [0, 0]


def test_what_passes_between_two_layers_has_only_the_workers_tokens():
    def step(self, layer, x):
        seen.append(len((x := layer(x)).stored) if isinstance(x, Split) else None)
        return layer(x)

    seen = []
    together.run_together(sharded(Own(step=step), 3, Own.PLAN), lambda m, _: m.module())
    assert sorted(filter(None, seen)) == [5, 5, 6]
