"""A loss has the weight that it would have in one process, and a shard never passes for a whole."""

import contextlib

import pytest
import torch
import transformers

import ntp
from tests.support import families
from tests.support.launching import inject, read_warnings, shape
from tests.support.parity import Case, llama, randomized, tokens


def count_labels(batch):
    return (batch["labels"][:, 1:] != -100).sum()


HEADS = {
    "TokenClassification": lambda index, ids: {"labels": (ids % 3).masked_fill(ids < index, -100)},
    "SequenceClassification": lambda index, ids: {"labels": -100 if index % 4 == 1 else index % 3},
    "QuestionAnswering": lambda index, ids: dict.fromkeys(
        ("start_positions", "end_positions"), 99 if index % 4 == 1 else index % 8
    ),
}


@pytest.mark.parametrize("head", HEADS)
def test_each_head_of_transformers(head):
    """Some of the items that each one averages over are ignored, unevenly."""
    labels = 2 if head == "QuestionAnswering" else 3
    config = families.config("llama", num_labels=labels, classifier_dropout=0.0)
    kind = getattr(transformers, f"LlamaFor{head}")
    ids = [sample["input_ids"] for sample in tokens()]
    data = [{"input_ids": row, **HEADS[head](7 * index, row)} for index, row in enumerate(ids)]
    case = Case(lambda: randomized(kind(config)), data, steps=2, micro_batch=2)
    case.check(*shape(2, 2), faults=0)


class WithItems(Case):
    """As transformers' `Trainer` divides: by the count of all that a process has in the step."""

    extra = 0

    def backward(self, model, batch, step):
        count = sum(map(count_labels, step.batches)) + self.extra
        step.backward(model(**batch, num_items_in_batch=count).loss)


def test_num_items_in_batch():
    case = WithItems(families.builder("llama"), steps=2, global_batch=8, micro_batch=1)
    case.check(*shape(1, 2), faults=0)
    case.extra = 5
    case.run(*shape(1, 2), name="other").refused("num_items_in_batch", "Leave it out")


@pytest.mark.parametrize("weight", [None, count_labels], ids=["no weight", "a weight"])
def test_several_losses_in_one_get_one_warning(weight):
    def twice(model, batch, step):
        return model(**batch).loss + model(batch["input_ids"], batch["input_ids"]).loss

    case = Case(loss=twice, steps=2, weight=weight or (lambda batch: None))
    warnings = read_warnings(case.run(*shape(2, 2)).succeeded().dir)
    assert ["several of the model's losses" in text for text in warnings] == [True] * (not weight)


def test_half_a_backward_pass_never_commits():
    class Careless(Case):
        def backward(self, model, batch, step):
            with contextlib.suppress(torch.OutOfMemoryError):
                step.backward(model(**batch).loss)

    def fail(gradient):
        raise torch.OutOfMemoryError

    def fail_in_step_1(model, index):
        if index == 1:
            model.model.embed_tokens.weight.register_hook(fail)

    run = Careless(before_step=fail_in_step_1).run(*shape(1, 2))
    assert run.code == 1 and "half of that pass" in run.output and len(run.events("step")) == 1


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_head_gives_whole_logits_when_it_is_called_directly(family):
    def with_z_loss(model, batch, step):
        hidden = model.base_model(batch["input_ids"]).last_hidden_state
        return model.lm_head(hidden).logsumexp(-1).square().mean()

    case = Case(families.builder(family), loss=with_z_loss, steps=3)
    case.check(*shape(2, 3), inject((1, 1)), faults=1)


def test_a_loss_that_reads_a_shard_is_refused_before_the_first_update():
    def penalized(model, batch, step):
        return model(**batch).loss + model.model.layers[0].mlp.up_proj.weight.square().sum()

    run = Case(llama(), loss=penalized).run(*shape(1, 2))
    run.refused("reads a shard as if it were the whole")
    assert run.events("step") == []


def test_a_loss_beside_the_models_own_gets_a_warning():
    def own_loss(model, batch, step):
        return model(**batch).logits.square().mean()

    case = Case(loss=own_loss, steps=1, parallelize={"gather_logits": True})
    (warning,) = read_warnings(case.run(*shape(1, 2)).succeeded().dir)
    assert "is not the model's own" in warning


def test_rates_from_the_sizes_of_shards_are_refused():
    def by_width(model):
        groups = [{"params": [p], "lr": 1 / p.shape[-1]} for p in model.parameters()]
        return torch.optim.SGD(groups), None

    Case(optimize=by_width).run(*shape(1, 3)).refused("read that before job.parallelize")


def test_a_hook_that_changes_gradients_gets_a_warning():
    def centred(model):
        def centre(*_):
            model.lm_head.weight.grad -= model.lm_head.weight.grad.mean()

        (optimizer := torch.optim.SGD(model.parameters())).register_step_pre_hook(centre)
        return optimizer, None

    (warning,) = read_warnings(Case(optimize=centred, steps=2).run(*shape(1, 2)).succeeded().dir)
    assert "sees only shards" in warning


def test_a_learned_scale_between_the_head_and_the_loss_is_refused():
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)
            self.scale = torch.nn.Parameter(torch.tensor(0.7))
            self.loss_function = ntp.causal_lm_loss

        def forward(self, ids):
            return self.loss_function(self.head(self.embedding(ids)) * self.scale, ids)

    plan, ids = [ntp.Vocabulary("embedding", head="head")], torch.arange(8).view(2, 4)
    with pytest.raises(ntp.UsageError, match=r"learned scale.*gather_logits=True"):
        ntp.check_plan(Scaled(), plan, ids, degrees=[2])
    ntp.check_plan(Scaled(), plan, ids, degrees=[2], gather_logits=True)
