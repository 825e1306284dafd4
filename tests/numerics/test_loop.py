"""Training as people do it: precision, evaluation, carried state and datasets."""

import os
import pickle
import random
import signal
from collections import Counter, OrderedDict, deque, namedtuple
from dataclasses import dataclass

import datasets
import numpy as np
import pytest
import torch
import transformers
from torch.utils.data import default_collate

import ntp
from ntp.state import codec
from ntp.state.live.states import MASTER
from tests.support.launching import inject, launch, shape
from tests.support.parity import Case, adamw, await_gate, await_returns, llama, own, tokens
from tests.support.tiny import Tally


def dumps(run, step):
    return [pickle.loads(path.read_bytes()) for path in sorted(run.dir.glob(f"state-{step}-*"))]


def test_bf16_autocast_over_fp32_weights():
    """The autocast is outside the loop, so its cache of casts would outlive each update."""

    class Autocast(Case):
        def train(self, job):
            with torch.autocast("cpu", torch.bfloat16):
                super().train(job)

    case = Autocast(llama(dtype=torch.float32), data=tokens(6), steps=10, regrown_by=(5,))
    run = case.run(*shape(2, 2), inject((3, 3)), "sync.bucket_bytes=1").succeeded(1)
    exact = Case(case.build, case.data, steps=10).run(*shape(1, 1), name="exact").succeeded()
    losses = [[event["loss"] for event in r.events("step")] for r in (run, exact)]
    assert losses[1][-1] < losses[1][0] - 0.3
    assert losses[0] != losses[1] and losses[0] == pytest.approx(losses[1], abs=0.02)
    assert {w.dtype for w in torch.load(run.dir / "weights.pt").values()} == {torch.float32}


def test_bf16_weights_keep_fp32_masters_through_a_reshard():
    """Each update is far below bf16's resolution, so only a master copy can add them up."""

    def optimize(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

        def inspect(*_):
            used = [p for p in model.parameters() if p.grad is not None]
            assert used and {p.grad.dtype for p in used} == {torch.float32}

        optimizer.register_step_pre_hook(inspect)
        return optimizer, None

    def freeze_matrices(model, index):
        for parameter in model.parameters():
            parameter.requires_grad_(index < 2 or parameter.dim() == 1)

    def check_dtypes(job, step):
        holdings = job._runtime.state.holdings
        for state in holdings.states():
            assert holdings.tensor(state).dtype == (torch.float32 if state.key else torch.bfloat16)

    case = Case(
        llama(dtype=torch.bfloat16),
        optimize=optimize,
        before_step=freeze_matrices,
        before_dump=check_dtypes,
        steps=5,
        regrown_by=(4,),
    )
    run = case.run(*shape(2, 3), inject((4, 2))).succeeded(1)
    for before, after in zip(dumps(run, 1), dumps(run, 4), strict=True):
        for (name, key), (placement, _, values) in before["tensors"].items():
            later = after["tensors"][name, key][2]
            if len(placement.shape) > 1:
                assert values.tobytes() == later.tobytes(), (name, key)
        weights, master = (after["tensors"]["model.norm.weight", key][2] for key in ("", MASTER))
        assert (weights == before["tensors"]["model.norm.weight", ""][2]).all()
        assert 0 < abs(weights - master).max() < 1e-4


def test_gradients_accumulate_in_fp32():
    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = torch.nn.Linear(1, 2), torch.nn.Linear(2, 1)

        def forward(self, x):
            return self.down(self.up(x))

    def train(job):
        model = torch.nn.Sequential(Scale()).bfloat16().requires_grad_(False)
        model[0].down.bias.requires_grad_()
        job.parallelize(model, [ntp.MLP("0", inputs="up", output="down")])
        data, optimizer = torch.ones(1, 1).bfloat16(), torch.optim.SGD([model[0].down.bias], 0)
        for step in job.steps(data, optimizer, count=1, global_batch=521, micro_batch=1):
            with step:
                for batch in step.batches:
                    step.backward(model(batch).sum())
            assert step.grad_norm == 1  # a bf16 sum of ones stops at 256

    launch(train, *shape(2, 1)).succeeded()


@pytest.mark.parametrize("fault", [(4, 2, "evaluate"), (0, 1, "optimizer")], ids=str)
def test_evaluation_through_a_fault(fault):
    held_out = tokens(11)

    def optimize(model):
        models.append(model)
        return adamw(model)

    def evaluate(job, step):
        if step.committed and step.index in (1, 2):
            loss = job.evaluate(lambda b: own.model(**b).loss, held_out, micro_batch=3)
            assert own.model.training
            mean_id = job.evaluate(
                lambda b: b["input_ids"].double().mean(), held_out, micro_batch=4
            )
            assert mean_id == pytest.approx(default_collate(held_out)["input_ids"].double().mean())
            (job.run_dir / f"loss-{step.index}-{job.worker}").write_text(repr(loss))

    models = []
    case = Case(optimize=optimize, after_step=evaluate, steps=3)
    case.processes = fault[2] == "evaluate"  # this phase's real SIGKILL
    run = case.check(*shape(2, 3), inject(fault), faults=1)
    expected = models[-1](**default_collate(held_out)).loss.item()
    losses = [float(path.read_text()) for path in run.dir.glob("loss-2-*")]
    assert losses == pytest.approx([expected] * 5, rel=1e-12)
    assert len({path.read_text() for path in run.dir.glob("loss-1-*")}) == 1


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast("cpu")], ids=["inference", "autocast"]
)
def test_a_reshard_inside_the_users_mode_of_evaluation(mode):
    def train(job):
        model = job.parallelize(llama(dtype=torch.float32)())
        for step in job.steps(tokens(), adamw(model)[0], count=3, global_batch=4, micro_batch=2):
            with step:
                for batch in step.batches:
                    step.backward(model(**batch).loss)
            with mode():
                job.evaluate(lambda batch: model(**batch).loss, tokens(12), micro_batch=2)
                if job.worker == 3:
                    os.kill(os.getpid(), signal.SIGKILL)
                job.evaluate(lambda batch: model(**batch).loss, tokens(12), micro_batch=2)

    run = launch(train, *shape(2, 2), "recovery.rejoin_after_s=null").succeeded()
    assert run.degrees == [(2, 2), (2, 1)]


def test_state_is_carried_to_a_joiner_and_rewound_with_a_failed_try():
    def train(job):
        model, tally = job.parallelize(llama()()), Tally()
        options = {"count": 5, "global_batch": 4, "micro_batch": 2, "state": {"tally": tally}}
        await_gate(job)
        for step in job.steps(tokens(), adamw(model)[0], **options):
            with step:
                tally.seen[step.index] += 1
                for batch in step.batches:
                    step.backward(model(**batch).loss)
                if step.index == 2:
                    await_returns(job)
            tally.seen["tokens"] += 10 * step.committed
        assert tally.seen == {**dict.fromkeys(range(5), 1), "tokens": 50}

    settings = [*shape(2, 2), inject((0, 1, "sync")), "recovery.rejoin_after_s=0"]
    run = launch(train, *settings).succeeded(1)
    assert run.degrees[-1] == (2, 2)


class Noisy:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        seeded = [torch.rand(()).item(), random.random(), np.random.rand()]
        return {**tokens()[index], "seeded": torch.tensor(seeded), "wild": os.urandom(4).hex()}


def test_a_dataset_that_draws_random_numbers():
    def train(job):
        model, seen = job.parallelize(llama()()), []
        for step in job.steps(Noisy(), adamw(model)[0], count=4, global_batch=6, micro_batch=2):
            with step:
                for batch in step.batches:
                    step.backward(model(batch["input_ids"], batch["labels"]).loss)
            if step.committed:
                seen.append([(b["seeded"].tolist(), b["wild"]) for b in step.batches])
        (job.run_dir / f"seen-{job.worker}").write_bytes(pickle.dumps(seen))

    def seen(run, worker):
        return pickle.loads((run.dir / f"seen-{worker}").read_bytes())

    def draws(*replicas):
        steps = zip(*replicas, strict=True)
        return [row for step in steps for batches in step for rows, _ in batches for row in rows]

    settings = [*shape(2, 3), inject((3, 2)), "recovery.rejoin_after_s=null"]
    run = launch(train, *settings, processes=True).succeeded(1)  # with loaders of their own
    assert seen(run, 0) == seen(run, 1) == seen(run, 2) and seen(run, 4) == seen(run, 5)
    alone = launch(train, *shape(1, 1), "loader.prefetch=0", name="alone").succeeded()
    assert draws(seen(run, 0), seen(run, 4)) == draws(seen(alone, 0))
    assert len({tuple(row) for row in draws(seen(alone, 0))}) == 24


def test_batches_are_loaded_ahead():
    class Watched(list):
        def __getitem__(self, index):
            open(f"loaded-{index}", "w").close()
            return super().__getitem__(index)

    def wait_for_the_next(model, index):
        from tests.support.launching import wait_until

        if index == 0:
            wait_until(lambda: os.path.exists("loaded-17"), "two steps' samples", timeout_s=30)
            assert not os.path.exists("loaded-18")

    Case(data=Watched(tokens()), before_step=wait_for_the_next, processes=True).run(
        *shape(1, 2)
    ).succeeded()


@pytest.mark.parametrize("own_collate", [False, True])
def test_a_hugging_face_dataset(own_collate):
    rows = datasets.Dataset.from_list([{k: v.tolist() for k, v in s.items()} for s in tokens()])

    def collate(samples):
        columns = {key: [sample[key] for sample in samples] for key in samples[0]}
        return transformers.BatchEncoding(columns, tensor_type="pt")

    def loss(model, batch, step):
        return model(batch.input_ids if own_collate else batch["input_ids"], batch["labels"]).loss

    case = Case(data=rows, loss=loss, collate=collate if own_collate else None, steps=3)
    run = case.run(*shape(2, 2), inject((2, 1))).succeeded(1)
    Case(steps=3).compare(run)


Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Box:
    content: object


def test_the_codec_keeps_types_and_bits():
    value = {
        "tensors": [torch.randn(2, 3).bfloat16().t(), torch.tensor(True), torch.empty(0, 4)],
        (1, "key"): OrderedDict(a=Counter({3: 2}), b={1.5, None}),
        "odd": [float("inf"), 2**80, b"\0\xff", "é", deque([1], 4), Pair(1, Box(()))],
        "numpy": [np.float32(0.1), np.arange(6).reshape(2, 3), np.float64(0.5), np.array(["a"])],
    }
    assert repr(codec.decode(codec.encode(value, "it"), torch.device("cpu"))) == repr(value)
    cycle = []
    cycle.append(cycle)
    for bad, words in (({"a": [print]}, r"it\['a'\]\[0\] is a"), (cycle, "contains itself")):
        with pytest.raises(ntp.UsageError, match=words):
            codec.encode(bad, "it")
