"""`token_log_probs`, `token_z_loss` and `token_kl`, against torch on whole logits."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ntp
from ntp.layout import loss_chunks
from ntp.layout.grid import Grid
from ntp.parallel.frozen import JointModel, freeze
from ntp.parallel.model import ShardedModel
from tests.support import families, together
from tests.support.parity import STOCK_TOLERANCE, TOLERANCE, assert_close, llama
from tests.support.together import CPU

IDS = torch.randint(3, (3, 9), generator=torch.Generator().manual_seed(0))
PLAN = [ntp.Vocabulary("embedding", head="head")]


class Capped(nn.Module):
    def __init__(self, rows=11, width=4, after=lambda x: (x / 3).tanh() * 3):
        super().__init__()
        self.embedding, self.head = nn.Embedding(rows, width), nn.Linear(width, rows)
        self.loss_function, self.after = ntp.causal_lm_loss, after
        self.double()

    def forward(self, input_ids):
        return self.after(self.head(self.embedding(input_ids)))


def labels_for(rows):
    labels = torch.randint(rows, IDS.shape, generator=torch.Generator().manual_seed(1))
    labels[0, :4] = labels[2] = -100
    return labels


def plainly(ours, theirs, labels):
    ours, theirs = (getattr(x, "logits", x)[:, :-1] for x in (ours, theirs))
    labels = labels[:, 1:]
    q, p = ((x / 2).log_softmax(-1) for x in (ours, theirs))
    return torch.stack(
        [
            -F.cross_entropy(ours.transpose(1, 2), labels, reduction="none"),
            ours.logsumexp(-1).square(),
            F.kl_div(q, p, log_target=True, reduction="none").sum(-1),
            F.kl_div(p, q, log_target=True, reduction="none").sum(-1),
        ]
    ) * (labels != -100)


def by_ntp(ours, theirs, labels):
    return torch.stack(
        [
            ntp.token_log_probs(ours, labels),
            ntp.token_z_loss(ours, labels),
            ntp.token_kl(ours, theirs, labels, temperature=2),
            ntp.token_kl(theirs, ours, labels, temperature=2),
        ]
    )


def pairs(student, teacher, degree, plan, gather=(False, False)):
    """The teacher's rows go to the workers in reverse, since after faults they need not match."""
    joined = []
    for worker in range(degree):
        ours = ShardedModel(copy.deepcopy(student), plan, Grid(1, degree), CPU, gather[0])
        freeze(other := copy.deepcopy(teacher))
        theirs = ShardedModel(other, plan, Grid(1, degree), CPU, gather[1], beside=ours.context)
        ours.shard(ours.geometry.built_by(worker).weights)
        theirs.shard(theirs.geometry.built_by(degree - 1 - worker).weights)
        joined.append(JointModel(ours, [theirs]))
    return joined


def check(student, teacher, degree, rows, plan=None, tolerance=TOLERANCE, **options):
    labels, models = labels_for(rows), pairs(student, teacher, degree, plan, **options)
    factors = torch.linspace(-1, 2, 4 * 3 * 8).view(4, 3, 8)

    def work(model, member):
        with model.context.bound(member, shares=[one.share for one in models]):
            found = by_ntp(model.module(input_ids=IDS), model.frozen[0].module(IDS), labels)
            together.backward(model, (found * factors).sum())
        return found.detach()

    wanted = plainly(student(input_ids=IDS), teacher.eval()(IDS), labels)
    (wanted * factors).sum().backward()
    for found in together.run_together(models, work):
        assert_close(found, wanted.detach(), tolerance, "the values")
    gradients = together.summed_gradients(models)
    expected = {name: p.grad for name, p in student.named_parameters() if p.grad is not None}
    assert gradients.keys() == expected.keys()
    scale = max(float(x.abs().max()) for x in expected.values())
    for name, gradient in expected.items():
        assert_close(gradients[name], gradient, tolerance, name, scale)


@pytest.fixture(params=["at once", "in chunks"])
def chunks(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "in chunks":
        monkeypatch.setattr(loss_chunks, "LEAST_TOKENS", 6)


def test_values_and_gradients_with_tied_embeddings_and_a_wider_teacher(chunks):
    check(llama()(), llama(heads=6)(), 3, 67)


def test_a_soft_cap_and_a_worker_with_no_rows(chunks):
    check(Capped(3), Capped(3, 5), 4, 3, PLAN)


@pytest.mark.parametrize("gather", [(True, False), (False, True), (True, True)])
def test_whole_logits_on_either_side(chunks, gather):
    check(Capped(), Capped(width=5), 2, 11, PLAN, gather=gather)


def test_a_model_of_transformers_with_an_adapter_on_its_head(chunks):
    student, teacher = (families.builder("llama")() for _ in range(2))
    rows = student.config.vocab_size
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    check(peft.get_peft_model(student, lora), teacher, 2, rows, tolerance=STOCK_TOLERANCE)


def test_under_autocast_with_checkpointed_layers(chunks):
    class Narrow(Capped):
        def forward(self, input_ids):
            with torch.autocast("cpu", torch.bfloat16):
                hidden = checkpoint(torch.sin, self.embedding(input_ids), use_reentrant=True)
                return self.head(hidden).float()

    # The head's gradient is rounded to bf16 once for each chunk, and the input's for each worker.
    check(Narrow().float(), Narrow().float(), 2, 11, PLAN, tolerance=2**-6)


def test_a_model_that_is_not_parallelized():
    ours, theirs, labels = Capped()(IDS), Capped()(IDS), labels_for(11)
    torch.testing.assert_close(by_ntp(ours, theirs, labels), plainly(ours, theirs, labels))


@pytest.mark.parametrize(
    ("after", "use", "words"),
    [
        (lambda x: x.log_softmax(-1), lambda x: x, "changed only element by element"),
        (lambda x: x, lambda x: x[:, 1:], "not shifted"),
        (lambda x: x, lambda x: x.double(), "must be int64"),
    ],
)
def test_what_is_refused(after, use, words):
    def work(model, member):
        ntp.token_log_probs(model.module(IDS), use(labels_for(11)))

    with pytest.raises(ntp.UsageError, match=words):
        together.run_together(together.sharded(Capped(after=after), 2, PLAN), work)


def test_another_vocabulary_and_an_earlier_steps_output_are_refused():
    with pytest.raises(ntp.UsageError, match="have 11 and 12 rows"):
        ntp.token_kl(Capped()(IDS), Capped(12)(IDS), IDS)
    models = together.sharded(Capped(), 1, PLAN)
    (output,) = together.run_together(models, lambda model, _: model.module(IDS))
    with pytest.raises(ntp.UsageError, match="from another step"):
        together.run_together(models, lambda *_: ntp.token_log_probs(output, IDS))
