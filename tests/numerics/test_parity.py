"""The model trains exactly as one unsharded process would: whole, shrunk and regrown."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

import ntp
from tests.support.launching import inject, launch, shape
from tests.support.parity import Case, llama, own, tokens


def test_eight_to_seven_to_eight():
    """Clipping with norms, row biases, shared KV heads and tied embeddings; small chunks."""
    case = Case(llama(32, 8, layers=2, head_dim=2, channels=100), steps=4, regrown_by=(3,))
    run = case.check(
        *shape(2, 8),
        inject((11, 1, "backward")),
        "sync.bucket_bytes=2000",
        "reshard.chunk_bytes=4000",
        faults=1,
    )
    steps = run.events("step")
    assert [tuple(e["degrees"]) for e in steps] == [(8, 8), (8, 7), (8, 7), (8, 8)]
    assert all(event["grad_norm"] > case.clip for event in steps), "clipping never acted"
    assert [e["worker"] for e in run.events("worker")].count(11) == 2
    assert len(run.events("worker")) == 17, "a survivor was restarted"
    planned = [event["moved_bytes"] for event in run.events("layout")]
    assert planned == [0, steps[1]["received_bytes"], steps[3]["received_bytes"]]
    request, withdrawal = run.events("boost")
    assert request["workers"] == withdrawal["workers"] == [8, 9, 10, 12, 13, 14, 15]
    assert request["speed"] > 1 == withdrawal["speed"]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "tp"),
    [pytest.param(28, 4, 8, marks=pytest.mark.soak), (6, 1, 4), (2, 2, 3), (9, 3, 5)],
    ids=str,
)
def test_heads_that_the_degree_does_not_divide(heads, kv_heads, tp):
    case = Case(llama(heads, kv_heads, head_dim=2), steps=4, regrown_by=(3,))
    run = case.check(*shape(2, tp), inject((tp + 1, 1, "forward")), faults=1)
    assert run.degrees == [(tp, tp), (tp, tp - 1), (tp, tp)]


def test_no_replica_is_whole():
    """Ends with a different column missing from each, after passing through a parked replica."""
    case = Case(steps=6, global_batch=7, regrown_by=(5,))
    faults = inject((1, 1, "sync"), (6, 2, "forward"), (8, 3, "backward"), (11, 4, "commit"))
    run = case.check(*shape(3, 4), faults, "sync.bucket_bytes=500", faults=4)
    assert run.degrees == [(4, 4, 4), (3, 4, 4), (3, 3, 4), (3, 3, 3), (3, 3, 2), (4, 4, 4)]


def test_a_column_with_no_member_gets_an_appointed_proxy():
    case = Case(llama(6, 1), steps=5, regrown_by=(4,))
    run = case.check(*shape(2, 3), inject((0, 1, "forward"), (3, 2, "forward")), faults=2)
    assert run.degrees == [(3, 3), (2, 3), (2, 2), (3, 3)]


def test_the_loss_is_a_mean_over_all_labelled_tokens():
    """The replicas have 5 and 1 labelled tokens, then 3 and none, then none and 2."""
    data = tokens(6)
    for sample, labelled in zip(data, (5, 1, 3, 0, 0, 2), strict=True):
        sample["labels"] = sample["input_ids"].clone()
        sample["labels"][: 8 - labelled] = -100
    case = Case(data=data, steps=9, global_batch=2, regrown_by=(6,))
    run = case.check(*shape(2, 2), inject((3, 3, "forward")), faults=1)
    assert [event["tokens"] for event in run.events("step")] == [6, 3, 2] * 3
    assert run.events("layout")[1]["samples"] in ([2, 0], [1, 1])


def test_a_replica_with_no_sample_still_reduces():
    case = Case(llama(4, 4), global_batch=2, steps=4)
    faults = inject((5, 1, "forward"), (6, 1, "groups"), (7, 1, "groups"))
    run = case.check(*shape(2, 4), faults, "layout.min_tp=1", faults=3)
    assert run.degrees[-1] == (4, 1)
    assert run.events("layout")[-1]["samples"] == [2, 0]


def test_a_row_bias_is_added_once():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(3, 5), nn.Linear(5, 3)

        def forward(self, x):
            return self.down(self.up(x))

    def train(job):
        model = nn.Sequential(Block())
        for parameter in model.parameters():
            nn.init.zeros_(parameter)
        model[0].down.bias.data = torch.tensor([100.0, 200.0, 300.0])
        job.parallelize(model, [ntp.MLP("0", inputs="up", output="down")])
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        for step in job.steps(torch.ones(4, 3), optimizer, count=3, global_batch=4, micro_batch=1):
            with step:
                for batch in step.batches:
                    output = model(batch)
                    step.backward(output.sum())
            if step.committed:
                assert output.tolist() == [[100, 200, 300]]
                assert step.loss == 600

    run = launch(train, *shape(2, 3), inject((0, 1)), "recovery.rejoin_after_s=null").succeeded(1)
    assert [tuple(event["degrees"]) for event in run.events("step")] == [(3, 3), (2, 3), (2, 3)]


@pytest.mark.soak
def test_a_vocabulary_of_50257_with_targets_on_every_edge():
    from ntp.layout.balance import balance
    from ntp.layout.grid import Grid
    from ntp.parallel.model import ShardedModel

    build = llama(2, 1, vocab=50_257, head_dim=2)
    geometry = ShardedModel(build(), None, Grid(2, 7), torch.device("cpu")).geometry
    survivors = [0, 1, 3, 4, 5, 6]
    shares = geometry.home + balance(geometry, survivors, [geometry.home[w] for w in survivors])
    spans = [span for share in shares for span in geometry.spaces[1].items(share[1])]
    edges = torch.tensor([0, *sorted({row for a, b in spans for row in (a, b - 1)})])
    assert edges[-1] == 50_256 and len(edges) > 20
    data = [{"input_ids": ids, "labels": ids} for ids in (edges, edges.flip(0).roll(1))] * 2
    case = Case(build, data, steps=3, global_batch=4, regrown_by=(2,))
    run = case.check(*shape(2, 7), inject((9, 1)), faults=1)
    assert len(torch.load(run.dir / "weights.pt")["lm_head.weight"]) == 50_257


def test_each_sample_is_used_once_an_epoch_through_resizes():
    data = [{**sample, "id": index} for index, sample in enumerate(tokens(15))]

    def loss(model, batch, step):
        return model(batch["input_ids"], batch["labels"]).loss

    def record(job, step):
        if step.committed:
            ids = [int(index) for batch in step.batches for index in batch["id"]]
            (job.run_dir / f"ids-{step.index}-{job.worker // 2}").write_bytes(pickle.dumps(ids))

    case = Case(data=data, loss=loss, steps=10, shuffle=True, regrown_by=(4,), after_step=record)
    run = case.check(*shape(2, 2), inject((2, 3)), faults=1)
    paths = [run.dir / f"ids-{step}-{replica}" for step in range(10) for replica in (0, 1)]
    used = [index for path in paths for index in pickle.loads(path.read_bytes())]
    assert used == ntp.sample_order(15, 0, 60, seed=0)
    epochs = [used[start : start + 15] for start in range(0, 60, 15)]
    assert all(sorted(epoch) == list(range(15)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 4


def test_the_shrink_policy_leaves_samples_for_later_steps():
    case = Case(steps=5, global_batch=8, regrown_by=(4,))
    run = case.check(*shape(2, 3), inject((4, 1)), "batch.policy=shrink", faults=1)
    samples = [event["samples"] for event in run.events("step")]
    assert samples[0] == samples[4] == 8 > samples[1] > 4


@pytest.mark.parametrize("mode", ["overlapped", "blocking"])
def test_a_return_during_warm_up_with_two_parameter_groups(mode):
    def optimize(model):
        matrices = [p for p in model.parameters() if p.dim() > 1]
        vectors = [p for p in model.parameters() if p.dim() == 1]
        groups = [{"params": matrices}, {"params": vectors, "lr": 1e-2, "weight_decay": 0}]
        optimizer = torch.optim.AdamW(groups, lr=2e-3, eps=1e-6, amsgrad=True, fused=True)
        phases = [
            lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5),
            lr_scheduler.MultiStepLR(optimizer, [1, 1, 2], 0.5),
        ]
        return optimizer, lr_scheduler.SequentialLR(optimizer, phases, [5])

    case = Case(optimize=optimize, steps=9, regrown_by=(3,))
    case.check(*shape(2, 2), inject((0, 1)), f"reshard.mode={mode}", faults=1)


class Lion(torch.optim.Optimizer):
    """A user's own element-wise optimizer, smoothed so that rounding cannot flip a sign."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-2})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                state["step"] = state.get("step", 0) + 1
                trend = state.setdefault("trend", torch.zeros_like(p)).lerp_(p.grad, 0.1)
                p.sub_((1000 * trend).tanh(), alpha=group["lr"] / state["step"])


@pytest.mark.parametrize(
    "make",
    [
        Lion,
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True),
        lambda p: torch.optim.NAdam(p, eps=1e-6, foreach=True),
        lambda p: torch.optim.Adagrad(p, initial_accumulator_value=0.1),
    ],
    ids=["own", "SGD", "NAdam", "Adagrad"],
)
def test_other_optimizers(make):
    case = Case(
        optimize=lambda m: (make(m.parameters()), None), steps=4, micro_batch=3, regrown_by=(3,)
    )
    case.check(*shape(2, 2), inject((1, 1)), faults=1)


@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj.weight", "model.norm.weight"])
def test_an_infinity_in_one_worker_makes_all_skip(name):
    def poison(model, index):
        if hook := vars(model).pop("poison", None):
            hook.remove()
        if index in (1, 3) and getattr(own, "worker", 4) == 4:  # the reference has no worker
            model.poison = model.get_parameter(name).register_hook(lambda g: g + torch.inf)

    run = Case(before_step=poison, steps=5).check(*shape(2, 3), inject((5, 2)), faults=1)
    assert [event["skipped"] for event in run.events("step")] == [False, True, False, True, False]
    assert "step 1 made no update" in run.output


def test_frozen_late_and_unused_parameters():
    def build():
        model = llama(layers=2)()
        model.late = nn.Parameter(torch.ones(3, dtype=torch.float64))
        model.never = nn.Parameter(torch.ones(3, dtype=torch.float64))
        model.model.layers[1].mlp.down_proj.weight.requires_grad_(False)
        model.model.embed_tokens.weight.requires_grad_(False)
        return model

    def thaw(model, index):
        if index == 3:  # once, so a worker that returns later must be told
            model.model.embed_tokens.weight.requires_grad_(True)

    def loss(model, batch, step):
        return model(**batch).loss * (model.late.square().mean() if step >= 6 else 1)

    case = Case(build, loss=loss, steps=9, before_step=thaw, regrown_by=(5, 8))
    run = case.check(*shape(2, 2), inject((1, 2), (3, 7)), faults=2)
    assert torch.load(run.dir / "weights.pt")["never"].tolist() == [1, 1, 1]


def test_the_first_replica_wins_if_workers_built_different_weights():
    class Unlike(Case):
        def train(self, job):
            torch.manual_seed(0 if job.worker < 3 else job.worker)
            super().train(job)

    def adagrad(model):  # whose state is there before the first step
        return torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.1), None

    run = Unlike(steps=2, optimize=adagrad).check(*shape(2, 3), faults=0)
    assert run.events("layout")[0]["moved_bytes"] > 0


def test_a_joiner_whose_optimizer_starts_two_states_as_one_tensor():
    class Eager(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 0.01})
            for p in self.param_groups[0]["params"]:
                self.state[p] = dict.fromkeys("mv", torch.zeros_like(p))

        @torch.no_grad()
        def step(self):
            for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
                state = self.state[p] or dict.fromkeys("mv", 0)
                m, v = 0.9 * state["m"] + p.grad, 0.9 * state["v"] + p.grad.square()
                self.state[p] = {"m": m, "v": v}
                p -= self.param_groups[0]["lr"] * m / (v.sqrt() + 1e-4)

    case = Case(optimize=lambda model: (Eager(model.parameters()), None), steps=4, regrown_by=(3,))
    run = case.check(*shape(2, 2), inject((1, 1)), faults=1)
    assert len(run.events("layout")) == 3, "the start, the loss and the return, and no restore"


def test_whole_logits_with_a_loss_of_the_users_own():
    def loss(model, batch, step):
        logits = model(batch["input_ids"]).logits
        targets = batch["labels"][:, 1:].flatten()
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), targets, label_smoothing=0.1)

    def labelled(batch):
        return (batch["labels"][:, 1:] != -100).sum()

    options = {"gather_logits": True}
    case = Case(loss=loss, weight=labelled, parallelize=options, steps=4, regrown_by=(3,))
    case.check(*shape(2, 3), inject((4, 1)), faults=1)


def test_the_users_own_mean_over_nothing_adds_nothing():
    def loss(model, batch, step):
        logits, labels = model(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
        each = F.cross_entropy(logits.transpose(1, 2), labels.clamp(min=0), reduction="none")
        return (each * (labels >= 0)).sum() / (labels >= 0).sum()

    data = tokens()
    data[0]["labels"][:] = data[1]["labels"][:] = -100
    case = Case(data=data, loss=loss, parallelize={"gather_logits": True}, steps=2, micro_batch=2)
    case.weight = lambda batch: (batch["labels"][:, 1:] >= 0).sum()
    case.check(*shape(2, 2), faults=0)


def test_a_model_called_twice_for_one_loss_under_checkpointing():
    def loss(model, batch, step):
        ids = batch["input_ids"]
        with torch.no_grad():
            baseline = model(ids, ids).loss * 0
        return model(ids, ids).loss + 0.5 * model(ids.flip(1), ids).loss + baseline

    case = Case(llama(layers=2, checkpointing=True), loss=loss, steps=3, regrown_by=(2,))
    case.check(*shape(2, 3), inject((2, 1, "backward")), "sync.bucket_bytes=1", faults=1)


def test_one_worker_and_one_replica():
    Case(steps=2).check(*shape(1, 1), faults=0)
