"""With pipeline stages, a job trains exactly as one unsharded process would."""

import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import default_collate

from ntp.config.settings import STEP_PHASES
from tests.support import families, order
from tests.support.launching import fault, inject, launch, read_warnings, shape
from tests.support.parity import Case, llama, own, tokens

soak = pytest.mark.soak
SMALL_PIECES = ["sync.bucket_bytes=500", "reshard.chunk_bytes=1500", "layout.min_tp=1"]


def checked(case, *settings, faults):
    run = case.check(*SMALL_PIECES, *settings, faults=faults, setup=order.install)
    order.assert_one_order()
    return run


@pytest.mark.parametrize("by_run", [False, pytest.param(True, marks=soak)], ids=["loop", "run"])
def test_a_middle_stage_shrinks_and_grows_back(by_run):
    """Tied embeddings, shared KV heads, clipping, and sequences of another length in each batch."""
    data = [{k: x[: 8 - i % 3] for k, x in sample.items()} for i, sample in enumerate(tokens())]

    class Ragged(Case):
        def reference_loss(self, model, samples, index, run):
            return families.SameMicroBatches.reference_loss(self, model, samples, index, run)

    def check_stage(job, step):
        assert job.stage == job.worker // 2 % 3

    options = {"global_batch": 7, "micro_batch": 1, "by_run": by_run, "before_dump": check_stage}
    case = Ragged(llama(4, 1, layers=4), data, steps=3, regrown_by=(2,), **options)
    run = checked(case, *shape(2, 2, 3), inject((3, 1, "backward")), faults=1)
    whole, short = ((2, 2, 2), (2, 2, 2)), ((2, 1, 2), (2, 2, 2))
    assert run.stage_degrees == [whole, short, whole] and run.degrees[1] == (1, 2)
    assert all(event["grad_norm"] > case.clip for event in run.events("step"))
    assert run.events("step")[1]["stage_degrees"] == [[2, 1, 2], [2, 2, 2]]


@soak
def test_losses_in_two_replicas_are_packed_into_one():
    case = Case(llama(6, 2, layers=2), steps=4, micro_batch=1, regrown_by=(3,))
    run = checked(case, *shape(2, 2, 2), inject((0, 0, "handover"), (7, 1, "sync")), faults=2)
    assert sorted(run.stage_degrees[2]) == [(1, 1), (2, 2)]
    assert run.stage_degrees[-1] == ((2, 2), (2, 2))


@soak
@pytest.mark.parametrize("seed", range(24))
def test_seeded_layouts_and_kills(seed):
    draw = random.Random(seed)
    replicas, tp, stages = draw.choice([(2, 2, 2), (2, 3, 2), (2, 2, 3), (3, 2, 2), (2, 1, 4)])
    victims = draw.sample(range(replicas * tp * stages), 3)
    phases = [*STEP_PHASES, "handover"]
    kills = [(worker, 1 + draw.randrange(2), draw.choice(phases)) for worker in victims]
    case = Case(
        llama(6, draw.choice([1, 2, 6]), layers=stages + draw.randrange(3), checkpointing=seed % 2),
        steps=5,
        global_batch=draw.randint(replicas, 11),
        micro_batch=draw.randint(1, 2),
        by_run=draw.random() < 0.5,
    )
    mode = f"reshard.mode={draw.choice(['overlapped', 'overlapped', 'blocking'])}"
    settings = [*shape(replicas, tp, stages), inject(*kills), mode, "snapshot.every=1"]
    run = case.run(*SMALL_PIECES, *settings, "recovery.rejoin_after_s=0", setup=order.install)
    assert run.code == 0 and run.events("fault"), run.output
    case.compare(run)
    order.assert_one_order()


def logits_loss(model, batch, step):
    logits = model(batch["input_ids"]).logits
    assert getattr(own, "job", None) is None or own.job.stage == 1, "only the last stage is here"
    targets = batch["labels"][:, 1:].flatten()
    each = F.cross_entropy(logits[:, :-1].flatten(0, 1), targets.clamp(min=0), reduction="none")
    return (each * (targets >= 0)).sum() / (targets >= 0).sum()  # torch's mean would give no NaN


def labelled(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def test_step_run_serves_a_loss_that_reads_the_outputs_and_so_does_evaluate():
    """Two samples have no label, so that their micro-batch's gradients are NaN."""
    data = tokens()
    data[0]["labels"][:] = data[1]["labels"][:] = -100

    def evaluate(job, step):
        def weighted(batch):
            return logits_loss(own.model, batch, 0), labelled(batch)

        value = job.evaluate(weighted, data[2:23], micro_batch=2)
        (job.run_dir / f"value-{job.worker}").write_text(repr(value))

    options = {"parallelize": {"gather_logits": True}, "weight": labelled, "after_step": evaluate}
    case = Case(
        llama(layers=2), data, loss=logits_loss, steps=2, micro_batch=2, by_run=True, **options
    )
    run = checked(case, *shape(1, 2, 2), faults=0)
    (model := case.build()).load_state_dict(torch.load(run.dir / "weights.pt"))
    (value,) = {path.read_text() for path in run.dir.glob("value-*")}
    expected = logits_loss(model, default_collate(data[2:23]), 0).item()
    assert float(value) == pytest.approx(expected, rel=1e-11)


@pytest.mark.parametrize("by_run", [False, True], ids=["the loop", "step.run"])
def test_several_forward_passes_for_one_loss_under_checkpointing(by_run):
    def loss(model, batch, step):
        ids = batch["input_ids"]
        with torch.no_grad():
            baseline = model(ids, ids).loss * 0
        return model(ids, ids).loss + 0.5 * model(ids.flip(1), ids).loss + baseline

    build = llama(layers=3, checkpointing=True)
    case = Case(build, loss=loss, weight=lambda batch: 1, steps=2, micro_batch=1, by_run=by_run)
    checked(case, *shape(2, 1, 3), faults=0)


def test_all_forward_passes_first_and_a_micro_batch_left_out():
    class AllForward(Case):
        def backward(self, model, batch, step):
            if batch is step.batches[0]:
                for loss in [model(**each).loss for each in step.batches][:0:-1]:
                    step.backward(loss)

        def reference_loss(self, model, samples, index, run):
            return super().reference_loss(model, samples[1:], index, run)

    checked(AllForward(llama(layers=3), steps=2, micro_batch=1), *shape(1, 1, 3), faults=0)


def test_a_replica_with_no_micro_batch_and_an_infinity_in_the_first_stage():
    case = Case(llama(layers=2), steps=3, global_batch=2, micro_batch=1)
    settings = [*shape(2, 1, 2), "layout.speeds=[1, 1, 0.2, 1]"]
    run = case.run(*settings, inject(fault("nonfinite", 0, 1)), setup=order.install).succeeded(1)
    assert run.events("layout")[0]["samples"] == [2, 0]
    assert [event["skipped"] for event in run.events("step")] == [False, True, False]
    assert any("bubble is 50%" in message for message in read_warnings(run.dir))
    order.assert_one_order()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [pytest.param(False, marks=soak), True])
def test_the_load_balancing_loss_under_checkpointing(reentrant):
    def build():
        model = base()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    options = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "use_cache": False}
    base = families.builder("mixtral", num_hidden_layers=3, **options)
    case = families.SameMicroBatches(build, steps=2, micro_batch=1, global_batch=3, by_run=True)
    checked(case, *shape(1, 1, 3), faults=0)


def test_lora_with_a_frozen_first_stage_and_a_frozen_last_one():
    def build():
        model = families.with_lora(base(), ["q_proj", "down_proj"], layers_to_transform=[1])
        return families.randomized(model)

    base = families.builder("llama", num_hidden_layers=3)
    case = Case(build, steps=3, micro_batch=1)
    run = checked(case, *shape(2, 1, 3), inject((4, 1)), faults=1)
    assert run.degrees == [(1, 1), (1, 0)]


@soak
@pytest.mark.parametrize("what", ["layers", "model"])
def test_compiled(what):
    def loss(model, batch, step):
        if hasattr(own, "job") and not hasattr(model, "compiled"):  # and not the reference
            model.compiled = True
            for module in model.model.layers if what == "layers" else [model]:
                module.compile(backend="aot_eager")
        return model(**batch).loss

    build = families.builder("llama", num_hidden_layers=4)
    case = Case(build, loss=loss, steps=2, micro_batch=2, processes=True, by_run=True)
    case.check(*shape(1, 1, 3), faults=0)


def results(train, *settings, name):
    run = launch(train, *settings, name=name).succeeded()
    return [pickle.loads(path.read_bytes()) for path in sorted(run.dir.glob("seen-*"))]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_dropout_differs_by_stage_and_the_scripts_own_draws_do_not():
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.5)
    build = families.builder("gpt2", num_hidden_layers=3, use_cache=False, **rates)
    ids = torch.arange(8)

    def train(job, checkpointing):
        model, seen = job.parallelize(build()), {"masks": [], "draws": []}
        if checkpointing:
            model.gradient_checkpointing_enable()
        dropout = model.transformer.h[job.stage].mlp.dropout
        dropout.register_forward_hook(lambda _m, _i, out: seen["masks"].append(out == 0))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in job.steps([ids], optimizer, count=2, global_batch=3, micro_batch=1):
            with step:
                for batch in step.batches:
                    first = model(batch, labels=batch).loss
                    seen["draws"].append((torch.rand(()).item(), random.random()))
                    step.backward(first + model(batch, labels=batch).loss, 1)
        seen["weights"] = job.full_state_dict()
        (job.run_dir / f"seen-{job.worker}").write_bytes(pickle.dumps(seen))

    plain, recomputed = (
        results(lambda job, on=on: train(job, on), *shape(1, 1, 3), name=f"r{on}") for on in (0, 1)
    )
    assert plain[0]["draws"] == plain[1]["draws"] == plain[2]["draws"]
    masks = [str(mask.tolist()) for seen in plain for mask in seen["masks"]]
    assert len(set(masks)) == len(masks) == 36
    torch.testing.assert_close(recomputed[0]["weights"], plain[0]["weights"], rtol=0, atol=0)


def test_bf16_has_the_bits_of_one_stage():
    """At degree 1 and with no tied weight, no sum is taken in another order but the norm's."""
    build = families.builder("qwen2", torch.bfloat16, num_hidden_layers=2)
    case = Case(build, steps=3, micro_batch=2, clip=None, by_run=True)
    runs = [case.run(*shape(1, 1, n), name=f"run-{n}").succeeded() for n in (1, 2)]
    one, two = (torch.load(run.dir / "weights.pt") for run in runs)
    torch.testing.assert_close(two, one, rtol=0, atol=0)
    assert two["lm_head.weight"].dtype == torch.bfloat16


def loop(body, **options):
    def train(job):
        model = job.parallelize(llama(layers=2)(), **options)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in job.steps(tokens(), optimizer, count=2, global_batch=4, micro_batch=1):
            with step:
                body(job, step, model)

    return train


def each_batch(loss):
    def body(job, step, model):
        for batch in step.batches:
            step.backward(loss(model, batch))

    return body


def calls_by_index(job, step, model):
    step.run(lambda batch: sum(model(**batch).loss for _ in range(1 + step.index)))


def first_norm(model):
    return model.model.layers[0].input_layernorm.weight.square().sum()


def caught_in_forward(job, step, model):
    for batch in step.batches:
        try:
            loss = model(batch["input_ids"], batch["labels"][:, 1:]).loss
        except (RuntimeError, ValueError):
            continue
        step.backward(loss)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (each_batch(lambda model, batch: model(**batch).loss.item()), "step.loss"),
        (calls_by_index, "more or less often"),
        (
            lambda job, step, model: step.run(lambda x: model(**x).loss + first_norm(model)),
            "which another pipeline stage holds",
        ),
        (each_batch(lambda model, batch: model.model(batch["input_ids"]).sum()), "step.run(fn)"),
    ],
    ids=["a read", "calls that vary", "another stage's parameter", "the body by itself"],
)
def test_mistakes_in_the_loop(body, words):
    launch(loop(body), *shape(1, 1, 2), "checkpoint.every=0").refused(words)


def test_an_error_caught_around_a_forward_pass_ends_the_job():
    run = launch(loop(caught_in_forward), *shape(1, 1, 2))
    assert run.code == 1 and "The script caught this" in run.output and not run.events("step")


def test_more_stages_than_layers():
    launch(loop(None), *shape(1, 1, 3)).refused("layout.stages=3", "only 2 layers")
