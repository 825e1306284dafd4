"""The head and the loss in chunks give the whole model's loss and gradients."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

from ntp.layout import loss_chunks
from tests.support import families, nccl_rules, together
from tests.support.launching import inject, shape
from tests.support.parity import Case, assert_close, llama, own, randomized, tokens

BATCH = default_collate(tokens()[:2])  # 16 tokens, in 5 chunks
soak = pytest.mark.soak


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(loss_chunks, "LEAST_TOKENS", 3)


def check(whole, loss_of=lambda model: model(**BATCH).loss, degree=2, expected=5, **options):
    """Counts the loss's all-reduces, each of which is [degree + 1, tokens]."""
    _, members = together.check(whole, loss_of, degree, **options)
    sizes = [size for kind, size in members[0].sent if kind == "all_reduce"]
    assert sum(size / (degree + 1) in (3, 4, 16) for size in sizes) == expected


@pytest.mark.parametrize(
    "family", [x if x == "gemma3_text" else pytest.param(x, marks=soak) for x in families.OPTIONS]
)
def test_every_family_with_soft_capping_and_tied_embeddings(family):
    check(families.builder(family)())


def test_label_smoothing_with_split_tokens_and_a_worker_with_no_rows():
    def smoothed(model):
        return 3 * model(ids, ids).loss

    ids, whole = BATCH["input_ids"] % 2, llama(vocab=2)()
    edit(
        whole,
        lambda self, hidden, labels: self.loss_function(
            self.lm_head(hidden), labels, label_smoothing=0.2
        ),
    )
    check(whole, smoothed, degree=3, sequence_parallel=True)


def test_lora_on_the_head_alone():
    base = families.builder("qwen2")()
    check(randomized(families.with_lora(base, ["lm_head"])))


def edit(model, code):
    def forward(self, input_ids, labels):
        return type("Output", (), {"loss": code(self, self.model(input_ids), labels)})

    model.__class__ = type("Edited", (type(model),), {"forward": forward})


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 5 * gradient


def in_place(head, hidden):
    logits = head(hidden)
    logits /= 3
    return logits


def changed_later(head, hidden):
    logits = head(hidden)
    scaled = 2 * logits
    logits.mul_(3)
    return scaled


def hooked(head, hidden):
    logits = head(hidden)
    scaled = 2 * logits
    logits.register_hook(lambda gradient: 3 * gradient)
    return scaled


BETWEEN = {
    "scalars and casts": (lambda head, x: (1 - 2 * head(x).to("cpu").double()).clamp(max=1), 5),
    "in place": (in_place, 1),
    "in place, after a step that was noted": (changed_later, 1),
    "a hook": (hooked, 1),
    "two logits": (lambda head, x: head(x) + head(x.sin()), 1),
    "a detached part": (lambda head, x: (y := head(x)) * y.detach(), 1),
    "a function of its own": (lambda head, x: Doubled.apply(head(x) / 2), 1),
    "a reentrant checkpoint": (lambda head, x: checkpoint(head, x, use_reentrant=True) / 2, 1),
    "another checkpoint": (lambda head, x: checkpoint(head, x, use_reentrant=False), 5),
}


@pytest.mark.parametrize("case", BETWEEN)
def test_code_between_the_head_and_the_loss(case):
    (code, expected), whole = BETWEEN[case], llama()()
    edit(whole, lambda self, hidden, labels: self.loss_function(code(self.lm_head, hidden), labels))
    check(whole, expected=expected)


def test_a_hook_on_the_heads_weight_is_called_once():
    def tripled(model):
        model.lm_head.weight.register_hook(lambda gradient: 3 * gradient)
        return model(**BATCH).loss

    check(llama()(), tripled, expected=1)


def test_a_gradient_taken_before_the_backward_pass():
    def twice(model):
        loss = 3 * model(**BATCH).loss
        torch.autograd.grad(loss, model.model.norm.weight, retain_graph=True)
        return loss

    check(llama()(), twice)


@pytest.mark.parametrize("autocast", [False, True])
def test_no_logits_are_saved_and_bf16_is_as_near_as_without_chunks(autocast, monkeypatch):
    def work(model, _):
        def note(tensor):
            shapes.add(tuple(tensor.shape))
            return tensor.detach()

        hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
        with hooks, torch.autocast("cpu", torch.bfloat16, autocast):
            loss = model.module(**BATCH).loss
        together.backward(model, loss)

    whole, found = llama(dtype=torch.float32 if autocast else torch.bfloat16)(), []
    for least in (1, 16):
        monkeypatch.setattr(loss_chunks, "LEAST_TOKENS", least)
        shapes, models = set(), together.sharded(whole, 1)
        together.run_together(models, work)
        assert ((16, 67) in shapes) == (least == 16)
        found.append(together.summed_gradients(models))
    for name, gradient in found[0].items():
        assert_close(gradient, found[1][name], 2**-6, name)


@pytest.mark.parametrize(
    ("degree", "strict"), [(1, False), *(pytest.param(2, x, marks=soak) for x in (False, True))]
)
def test_step_run_over_stages_and_an_evaluation(degree, strict):
    def evaluate(job, step):
        if step.committed:
            value = job.evaluate(lambda batch: own.model(**batch).loss, tokens(2), micro_batch=2)
            (job.run_dir / f"value-{step.index}-{job.worker}").write_text(repr(value))

    options = {"steps": 2, "global_batch": 4, "micro_batch": 2, "after_step": evaluate}
    case = Case(llama(layers=2), by_run=True, **options)
    settings = [*shape(1, degree, 2), *nccl_rules.STRICT * strict]
    settings += ["snapshot.every=1", inject((3, 1, "backward"))] * (degree - 1)
    run = case.check(*settings, faults=degree - 1, setup=nccl_rules.install if strict else None)
    (model := case.build()).load_state_dict(torch.load(run.dir / "weights.pt"))
    value = float((run.dir / "value-1-0").read_text())
    assert value == pytest.approx(model(**BATCH).loss.item(), rel=1e-11)


@soak
def test_a_compiled_model():
    def loss(model, batch, step):
        if hasattr(own, "job") and not hasattr(model, "compiled"):  # and not the reference
            model.compiled = True
            model.compile(backend="aot_eager")
        return model(**batch).loss

    case = Case(families.builder("gemma3_text"), loss=loss, steps=2, processes=True)
    case.check(*shape(1, 2), faults=0)
