"""A frozen second model through faults, against one process. Also `generate`, and trainers."""

import copy
import json
import pickle
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch.utils.data import default_collate

import ntp
from ntp.job.trainers import with_advice
from ntp.layout import loss_chunks
from tests.jobs.test_gpu_path import STRICT
from tests.support import families, nccl_rules, strict_device
from tests.support.chats import chat_tokenizer
from tests.support.launching import ROOT, command, inject, launch, restores, shape
from tests.support.parity import Case, llama, own, tokens

SOAK = pytest.mark.soak


def teacher():
    """Unlike the student in all but its vocabulary."""
    with torch.random.fork_rng():
        torch.manual_seed(5)
        return llama(heads=6, kv_heads=3, layers=3, channels=31)()


def count(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def distilled(model, batch, step):
    ids, labels = batch["input_ids"], batch["labels"]
    theirs, ours = own.teacher(ids), model(ids)
    losses = ntp.token_kl(ours, theirs, labels) - ntp.token_log_probs(ours, labels)
    return (losses + 0.1 * ntp.token_z_loss(ours, labels)).sum() / count(batch)


@dataclass
class Distilling(Case):
    teacher_first: bool = False

    def __post_init__(self):
        self.build, self.loss, self.weight = llama(layers=2), distilled, count

    def train(self, job):
        parallelize = job.parallelize

        def both(student):
            if not self.teacher_first:
                parallelize(student)
            own.teacher = parallelize(teacher(), frozen=True)
            return parallelize(student) if self.teacher_first else student

        job.parallelize, loss_chunks.LEAST_TOKENS = both, 8
        super().train(job)

    def reference_loss(self, model, samples, index, run):
        batch = default_collate(samples)
        labels = batch["labels"][:, 1:]
        ours, theirs = (x(batch["input_ids"]).logits[:, :-1] for x in (model, teacher()))
        q, p = ours.log_softmax(-1), theirs.detach().log_softmax(-1)
        losses = (p.exp() * (p - q)).sum(-1) + 0.1 * ours.logsumexp(-1).square()
        losses = losses + F.cross_entropy(ours.transpose(1, 2), labels, reduction="none")
        return losses[labels != -100].mean()

    def compare(self, run):
        """The losses vouch for the teacher's shards, and the final weights must lack it."""
        for path in run.dir.glob("state-*"):
            dump = pickle.loads(path.read_bytes())
            dump["tensors"] = {k: x for k, x in dump["tensors"].items() if "<frozen" not in k[0]}
            path.write_bytes(pickle.dumps(dump))
        super().compare(run)


def test_a_teacher_with_stages_and_split_tokens_through_a_kill_and_a_return():
    case = Distilling(steps=3, global_batch=4, regrown_by=(2,), teacher_first=True, by_run=True)
    layout = *shape(1, 3, 2), "layout.sequence_parallel=true", "snapshot.every=1"
    run = case.check(*layout, inject((4, 1, "commit")), faults=1)  # once its snapshot is whole
    assert run.stage_degrees == [((3, 3),), ((3, 2),), ((3, 3),)]
    assert restores(run) == [("snapshot", 1)]


@SOAK
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    ("layout", "victims"),
    [
        (shape(2, 3), [(4, 1, "forward"), (0, 2, "vote")]),
        ((*shape(3, 2), "layout.state_copies=2", "audit.every=1"), [(3, 1, "sync"), (4, 2)]),
        (shape(2, 2, 2), [(1, 1, "handover"), (6, 2, "optimizer")]),
        ((*shape(2, 2, 2), "layout.spares=1", "layout.stage_layers=[1,1]"), [(2, 1, "forward")]),
    ],
)
def test_a_teacher_at_other_layouts(layout, victims, first):
    back = {} if "layout.spares=1" in layout else {"regrown_by": (4,)}
    case = Distilling(steps=5, teacher_first=first, by_run=first, **back)
    case.check(*layout, "reshard.chunk_bytes=2000", inject(*victims), faults=len(victims))


@SOAK
def test_a_teacher_costs_no_read_from_the_device_and_keeps_one_order_of_collectives():
    def count_reads(job, step):
        (job.run_dir / f"reads-{step.index}-{job.worker}").write_text(str(len(strict_device.reads)))

    def clear(model, index):
        strict_device.reads.clear()

    case = Distilling(steps=3, before_step=clear, before_dump=count_reads)
    settings = *shape(2, 3), *STRICT, "snapshot.every=0", inject((4, 1, "backward"))
    run = case.check(*settings, faults=1, setup=nccl_rules.install)
    nccl_rules.assert_obeyed()
    assert {path.read_text() for path in run.dir.glob("reads-[02]-*")} == {"1"}


@SOAK
def test_a_resume_at_another_layout_and_in_the_other_order_and_an_export():
    Distilling(steps=1).run(*shape(1, 2)).succeeded()
    run = Distilling(steps=2, teacher_first=True).check(*shape(1, 3), faults=0)
    assert restores(run) == [("checkpoint", 1)]
    assert command("-m", "ntp", "export", "run", "out").code == 0
    exported, weights = load_file("out/model.safetensors"), torch.load("run/weights.pt")
    assert exported.keys() == weights.keys() - {"lm_head.weight"}
    torch.testing.assert_close(exported, {name: weights[name] for name in exported})


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("optimizer", "The optimizer has <frozen 1>."),
        ("same", "has already sharded"),
        ("changed", "was changed"),
        pytest.param("thawed", "requires a gradient", marks=SOAK),
    ],
)
def test_mistakes_with_a_frozen_model(mistake, words):
    def train(job):
        model, other = llama()(), llama()()
        job.parallelize(model)
        job.parallelize(model if mistake == "same" else other, frozen=True)
        extra = list(other.parameters()) if mistake == "optimizer" else []
        optimizer = torch.optim.SGD([*model.parameters(), *extra])
        for step in job.steps(tokens(), optimizer, count=1, global_batch=1, micro_batch=1):
            other.requires_grad_(mistake == "thawed")
            if mistake == "changed":
                other.load_state_dict(model.state_dict())
            with step:
                step.run(lambda batch: model(**batch).loss)

    launch(train, *shape(1, 1), "snapshot.every=0").refused(words)


def test_the_example_of_dpo_through_a_kill():
    (tokenizer := chat_tokenizer()).save_pretrained("model")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, vocab_size=259, num_attention_heads=2)
    torch.manual_seed(0)
    (model := transformers.LlamaForCausalLM(config)).save_pretrained("model")
    rows = [{"prompt": f"{n}+{n}=", "chosen": f"{2 * n}", "rejected": "no"} for n in range(24)]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    # A kill earlier in the step would race its snapshot, and might repeat the step before.
    settings = "run.dir=run", *shape(1, 2), inject((0, 1, "commit"))
    example = ROOT / "docs/examples/dpo.py"
    run = command(example, "model", "pairs.jsonl", "tuned", *settings).succeeded(1)

    def log_prob(of, row, side):
        prompt = tokenizer(row["prompt"])["input_ids"]
        answer = [*tokenizer.encode(row[side], add_special_tokens=False), tokenizer.eos_token_id]
        logits = of(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        return -F.cross_entropy(logits, torch.tensor(answer), reduction="sum")

    def margin(row):
        gains = (log_prob(model, row, x) - log_prob(reference, row, x) for x in list(row)[1:])
        return 0.1 * torch.sub(*gains)

    reference = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for start, event in zip((0, 8, 16), run.events("step"), strict=True):
        margins = torch.stack([margin(rows[i]) for i in ntp.sample_order(24, start, 8, seed=0)])
        (loss := -F.logsigmoid(margins).mean()).backward()
        assert event["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert event["metrics"]["margin"] == pytest.approx(margins.mean().item(), abs=1e-6)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert event["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
        optimizer.step()
        optimizer.zero_grad()
    assert event["metrics"]["margin"] > 1e-5
    torch.testing.assert_close(load_file("tuned/model.safetensors"), model.state_dict())


@SOAK
def test_generate_inside_an_evaluation_beside_a_frozen_models_loss():
    build, data = families.builder("llama"), tokens(5)

    def measure(model, other, batch):
        ids = model.generate(
            batch["input_ids"], max_new_tokens=3, min_new_tokens=3, do_sample=False
        )
        return {"new": (ids[:, -3:].double().mean(), len(ids)), "loss": other(**batch).loss}

    def train(job):
        model, other = build(), build()
        wanted = measure(model.eval(), other.eval(), default_collate(data))
        job.parallelize(model, gather_logits=True)
        job.parallelize(other, frozen=True)
        optimizer = torch.optim.SGD(model.parameters())
        for step in job.steps(data, optimizer, count=1, global_batch=2, micro_batch=1):
            found = job.evaluate(lambda batch: measure(model, other, batch), data, micro_batch=2)
            assert found["new"] == pytest.approx(wanted["new"][0].item())
            assert found["loss"] == pytest.approx(wanted["loss"].item())
            with step:
                step.run(lambda batch: model(**batch).loss)

    launch(train, *shape(2, 2), inject((1, 0, "evaluate")), processes=True).succeeded(1)


@pytest.mark.parametrize("module", ["trl.trainer.dpo_trainer", "lightning.pytorch.trainer.call"])
def test_an_error_from_inside_a_trainer_shows_the_loop(module):
    for error in (ntp.UsageError("a symptom"), ValueError("a symptom")):
        with pytest.raises(type(error)):
            exec("raise error", {"__name__": module, "error": error})
        advised = with_advice(error)
        assert "for step in job.steps(" in getattr(advised, "__notes__", [str(advised)])[0]


@SOAK
def test_a_model_that_is_handed_to_transformers_trainer():
    def train(job):
        model = job.parallelize(families.builder("llama")())
        arguments = transformers.TrainingArguments("out", max_steps=1, use_cpu=True, report_to=[])
        transformers.Trainer(model, arguments, train_dataset=tokens()).train()

    run = launch(train, *shape(1, 2), processes=True)
    run.refused("transformers' Trainer cannot train", "step.backward(model(**batch).loss)")
