"""Each mistake gets one message that names a way out."""

import copy
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import ntp
from ntp.config.loading import load, resolve
from ntp.faults.errors import is_device_error
from ntp.recipe.settings import TrainConfig
from ntp.recipe.trainer import Recipe
from tests.support.launching import ROOT, command, inject, launch, shape
from tests.support.parity import Case, adamw, llama, tokens


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("layout.replica=2", "Did you mean layout.replicas"),
        ("+foo.bar=1", "Unknown setting"),
        ("layout.tp", "key=value"),
        ("layout.tp=eight", "layout.tp"),
        ("layout.tp=1,2", "layout.tp"),
        ("layout.tp=(", "layout.tp"),
        ("layout.tp=73", "from 1 to 72"),
        ("layout.replicas=0", "above 0"),
        ("layout.min_tp=3", "layout.tp=2"),
        ("layout=3", "layout"),
        ("batch.policy=drop", "keep, shrink"),
        ("recovery.hang_timeout_s=nan", "above 0"),
        ("recovery.heartbeat_s=100", "a third of recovery.hang_timeout_s=120"),
        ("recovery.slow_timeout_s=5", "at least recovery.hang_timeout_s"),
        ("model=huge", "small"),
        ("model.kv_heads=3", "divisor"),
        ("train.global_batch=1", "cannot be dealt"),
        ("train.micro_batch=0", "train.micro_batch"),
        (inject((4, 1)), "0 to 3"),
        (inject((1, 100)), "train.steps=100"),
        (inject((1, 1, "lunch")), "forward, backward"),
        (inject({"kind": "melt", "worker": 1, "step": 1}), "kill, device_error"),
        (inject({"kind": "kill", "worker": 1}), "step"),
        (inject({"kind": "kill", "worker": 1, "step": 1, "when": 2}), "when"),
        ("faults.inject=3", "faults.inject"),
        ("faults.inject=[3]", "faults.inject"),
        ("faults.inject={kind: kill}", "faults.inject"),
        ("data.path=missing.txt", "no file at 'missing.txt'"),
        ("data.seq_len=99999999", "too few"),
        ("model.name=./nowhere", "model.name"),
    ],
)
def test_bad_settings(override, words):
    with pytest.raises(ntp.UsageError) as refusal:
        Recipe().configure([override])
    assert words in str(refusal.value)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("path", ["runs/été (1), a=b", "${oops}", "007", "a\\${b}", "???"])
def test_paths_stay_text(path):
    assert load(TrainConfig, [f"run.dir={path}"], "train").run.dir == path
    assert resolve([f"run.dir='{path}'"]).run.dir == path


def test_a_config_built_in_python_is_checked_too():
    config = ntp.Config()
    config.run.dir = Path("here")
    config.faults.inject = [{"kind": "kill", "worker": 1, "step": 2}]
    assert resolve(config).faults.inject[0].phase == "forward"
    config.layout.replica = 2
    with pytest.raises(ntp.UsageError, match=r"layout\.replica"):
        resolve(config)
    del config.layout.replica
    config.layout.tp = "many"
    with pytest.raises(ntp.UsageError, match=r"layout\.tp"):
        resolve(config)


def test_the_command_refuses_before_it_starts_or_writes_anything():
    Path("empty.txt").write_text("\ufeff\r\n\n")
    command("-m", "ntp", "train", "run.dir=run", "data.path=empty.txt").refused("empty.txt")
    assert not Path("run").exists()


def test_someone_elses_log_is_never_overwritten():
    Path("run").mkdir()
    Path("run/events.jsonl").write_text("precious")
    launch(lambda job: None).refused("not ntp's")
    assert [path.read_text() for path in Path("run").iterdir()] == ["precious"]


def loop(job, body=None, build=None, optimize=adamw, after=None, leave=False, **options):
    model = job.parallelize((build or llama())())
    arguments = {"dataset": tokens(), "count": 2, "global_batch": 4, "micro_batch": 2, **options}
    optimizer, scheduler = optimize(model)
    for step in job.steps(optimizer=optimizer, scheduler=scheduler, **arguments):
        if leave and step.index:
            break
        with step:
            for batch in step.batches:
                if body is None:
                    step.backward(model(**batch).loss)
                else:
                    body(step, model(**batch).loss, optimizer)
    if after is not None:
        after(model)


def optimizer(kind, matrices=False):
    return lambda model: (kind([p for p in model.parameters() if p.dim() > matrices]), None)


def under_fp16(job):
    with torch.autocast("cpu", torch.float16):
        loop(job, build=llama(dtype=torch.float32))


def never_entered(job):
    model = job.parallelize(llama()())
    for _ in job.steps(tokens(), adamw(model)[0], count=2, global_batch=2, micro_batch=1):
        continue


def stray_scheduler(job):
    def optimize(model):
        made.append(torch.optim.lr_scheduler.StepLR(adamw(model)[0], 1))
        return made[0].optimizer, made[0]

    made = []
    loop(job, lambda step, loss, _: (step.backward(loss), made[0].step()), optimize=optimize)


def with_buffers(*dtypes):
    model = llama()()
    for index, dtype in enumerate(dtypes):
        model.register_buffer(f"buffer{index}", torch.arange(3).to(dtype))
    return model


def test_buffers_of_rare_types_are_saved_and_moved():
    dtypes = torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.uint32, torch.uint64
    case = Case(lambda: with_buffers(*dtypes), steps=4, regrown_by=(3,))
    assert case.check(*shape(1, 2), inject((1, 1)), faults=1).degrees == [(2,), (1,), (2,)]


MISTAKES = {
    "no plan for Sequential": lambda job: loop(job, build=lambda: nn.Sequential(nn.Linear(2, 2))),
    "LBFGS cannot step": lambda job: loop(job, optimize=optimizer(torch.optim.LBFGS)),
    "did not see": lambda job: loop(job, optimize=lambda model: adamw(nn.Linear(2, 2))),
    "cannot be dealt": lambda job: loop(job, global_batch=1),
    "cannot be saved": lambda job: loop(job, build=lambda: with_buffers(torch.complex128)),
    "map-style": lambda job: loop(job, dataset=torch.utils.data.DataLoader(tokens())),
    "dataset is empty": lambda job: loop(job, dataset=[]),
    "cannot send": lambda job: loop(job, collate=lambda samples: {"x": object()}),
    "disagree on the count": lambda job: loop(job, count=job.worker),
    "needs state_dict": lambda job: loop(job, state={"counter": 3}),
    "in place of loss.backward": lambda job: loop(job, lambda step, loss, _: loss.backward()),
    "remove the calls": lambda job: loop(job, lambda step, loss, optimizer: optimizer.step()),
    "more often": lambda job: loop(job, lambda s, x, _: (s.backward(x), s.backward(x))),
    "inside `with step:`. Call": lambda job: loop(job, lambda *_: job.full_state_dict()),
    "job.evaluate(fn": lambda job: loop(job, after=lambda model: model(torch.ones(1, 2).long())),
    "not under `if job": lambda j: loop(j, after=lambda _: j.is_leader and j.full_state_dict()),
    "called once a job": lambda j: loop(
        j, after=lambda m: j.steps([], None, count=1, global_batch=2, micro_batch=1)
    ),
    "never entered": never_entered,
    "pass clip=": lambda job: loop(
        job, lambda _s, _x, o: clip_grad_norm_(o.param_groups[0]["params"], 1)
    ),
    "and the scheduler, so remove": stray_scheduler,
    "Copy it before": lambda job: loop(job, after=copy.deepcopy),
    "loader.prefetch=0": lambda j: loop(j, collate=(c := nn.Identity()), state={"collate": c}),
    "have returned from train": lambda job: loop(job, leave=job.worker == 1),
    "fp16, which needs loss scaling": under_fp16,
    "drop the GradScaler": lambda job: loop(job, state={"scaler": torch.amp.GradScaler("cpu")}),
    "Use bfloat16": lambda job: loop(job, build=llama(dtype=torch.float16)),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_mistakes_in_the_users_loop(words):
    launch(MISTAKES[words], *shape(2, 2), processes="loader" in words).refused(words)


def test_all_may_break_out_of_the_loop_together():
    def train(job):
        loop(job, leave=True)
        time.sleep(0.5 * job.worker)  # the first to return must not make the others look late

    assert len(launch(train, *shape(2, 2)).succeeded().events("step")) == 1


def test_a_loader_that_leaves_alone_is_reported():
    def train(job):
        model = job.parallelize(llama()())
        for step in job.steps(tokens(), adamw(model)[0], count=2, global_batch=2, micro_batch=2):
            with step:
                step.backward(model(**step.batches[0]).loss)
            if job.is_leader:
                break

    launch(train, *shape(1, 2), "recovery.hang_timeout_s=1").refused("returned from train")


def test_a_token_beyond_the_vocabulary_is_never_silently_zero():
    run = launch(lambda job: loop(job, dataset=tokens(vocab=200)), *shape(1, 2))
    assert run.code == 1 and "index out of range" in run.output


def test_a_fault_that_never_fires_is_reported():
    run = launch(loop, *shape(1, 1), inject((0, 50)))
    assert run.code == 0 and "faults.inject[0] never fired" in run.output


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered"), True),
        (
            RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling cublasGemmEx"),
            True,
        ),
        (torch.distributed.DistBackendError("NCCL error in: ProcessGroupNCCL.cpp"), False),
        (RuntimeError("NCCL Error 6: remote process exited or there was a network error"), False),
        (torch.distributed.DistBackendError("NCCL error in: x.cpp, unhandled cuda error"), True),
        (torch.AcceleratorError("CUDA error: out of memory"), False),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), False),
        (RuntimeError("shapes cannot be multiplied"), False),
        (ValueError("my data says CUDA error"), False),
    ],
)
def test_which_errors_are_a_devices(error, expected):
    wrapped = KeyError("in my layer")
    wrapped.__cause__ = error
    assert is_device_error(error) == is_device_error(wrapped) == expected


def test_every_setting_is_documented():
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("settings.md", "train.md"))
    keys = [f"{g}.{key}" for g, group in vars(TrainConfig()).items() for key in vars(group)]
    assert [key for key in keys if f"`{key}`" not in pages] == []
