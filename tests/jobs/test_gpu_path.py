"""The CUDA and NCCL path: on stand-ins everywhere, and on real GPUs where there are some."""

import json
import os
from pathlib import Path

import pytest
import torch

from ntp.comm.mesh import Mesh
from tests.support import families, nccl_rules, strict_device
from tests.support.launching import LOOP, command, inject, launch, read_events, shape, wait_until
from tests.support.nccl_rules import STRICT
from tests.support.parity import Case, llama


def test_the_strict_device_is_strict():
    def train(job):
        x = torch.ones(3, device=job.device)
        for mistake in (lambda: x + torch.ones(3), x.numpy, lambda: torch.ones(3).add_(x.sum())):
            with pytest.raises((RuntimeError, TypeError)):
                mistake()
        before = len(strict_device.reads)
        assert (x.sum().item(), x.tolist(), bool(x.any())) == (3, [1, 1, 1], True)
        assert len(strict_device.reads) == before + 3

    launch(train, *shape(1, 1), *STRICT, setup=nccl_rules.install).succeeded()


def test_shrink_and_grow_with_one_read_from_the_device_a_step():
    def count_reads(job, step):
        if step.committed:
            reads = strict_device.reads
            (job.run_dir / f"reads-{step.index}-{job.worker}").write_text(json.dumps(reads))

    def note_a_build(what):
        if what == "build":
            Path(f"built-in-{len(read_events('run', 'layout')) - 1}-{os.getpid()}").touch()

    def halt_late():
        nccl_rules.install(on_call=note_a_build)
        halt = Mesh.halt

        def late(*arguments):
            wait_until(Path("garbage").exists, "a kernel that waits for the dead")
            halt(*arguments)

        Mesh.halt = late

    class Logging(Case):
        def backward(self, model, batch, step):
            step.log_grad_norms()
            step.log("loss", loss := model(**batch).loss, len(batch["labels"]))
            step.log("index", torch.tensor(step.index))
            step.backward(loss)

    case = Logging(
        llama(6, 2),
        steps=7,
        global_batch=7,
        regrown_by=(5,),
        before_step=lambda model, index: strict_device.reads.clear(),
        before_dump=count_reads,
    )
    faults = inject((5, 2, "backward"), (0, 3, "sync"))
    run = case.check(*shape(2, 4), *STRICT, "snapshot.every=0", faults, faults=2, setup=halt_late)
    assert run.degrees == [(4, 4), (4, 3), (3, 3), (4, 4)]
    nccl_rules.assert_obeyed()
    returned = run.events("worker")[-1]["pid"]
    assert Path(f"built-in-2-{returned}").exists(), "a return's groups are built before its pause"
    assert not list(Path().glob("built-in-3-*"))
    for step in (0, 1, 4, 5, 6):  # healthy, degraded, and with a transfer under way
        counts = [len(json.loads(path.read_text())) for path in run.dir.glob(f"reads-{step}-*")]
        assert set(counts) == {1}


@pytest.mark.soak
@pytest.mark.parametrize(
    "faults",
    [
        [(4, 1, "forward"), (3, 1, "transfer")],
        [(4, 1, "vote"), (0, 1, "groups")],
        [(1, 1, "commit"), (0, 2, "transfer")],
    ],
    ids=str,
)
def test_second_faults_under_nccl_rules(faults):
    case = Case(llama(3, 1), steps=5, global_batch=5, regrown_by=(4,))
    settings = [*shape(2, 3), *STRICT, "layout.min_tp=1", inject(*faults)]
    case.check(*settings, faults=2, setup=nccl_rules.install)
    nccl_rules.assert_obeyed()


@pytest.mark.parametrize(
    "family",
    [*(pytest.param(name, marks=pytest.mark.soak) for name in ("llama", "gpt2")), "mixtral"],
)
def test_stock_models_under_nccl_rules(family):
    case = Case(families.builder(family), steps=3, regrown_by=(2,))
    case.check(*shape(2, 3), *STRICT, inject((4, 1)), faults=1, setup=nccl_rules.install)
    nccl_rules.assert_obeyed()


def test_a_fault_reaches_the_loop_from_autograds_device_thread():
    settings = ["run.dir=run", *shape(2, 3), *STRICT, "recovery.rejoin_after_s=null"]
    error = {"kind": "device_error", "worker": 0, "step": 3, "phase": "backward"}
    run = command(LOOP, "--strict", *settings, inject((4, 1, "backward"), error)).succeeded(2)
    assert run.degrees == [(3, 3), (3, 2), (2, 2)]
    assert [event["reason"] for event in run.events("lost")][1] == "device error"
    nccl_rules.assert_obeyed()


@pytest.mark.parametrize("workers", [1, 2])
def test_workers_pose_as_hosts_only_if_they_share_a_device(workers):
    def train(job):
        Path(f"host-{job.worker}").write_text(os.environ.get("NCCL_HOSTID", "its own"))

    settings = [*shape(1, workers), *STRICT, "run.share_gpus=true"]
    launch(train, *settings, setup=nccl_rules.install).succeeded()
    hosts = {path.read_text() for path in Path().glob("host-*")}
    assert len(hosts) == workers and ("its own" in hosts) == (workers == 1)


def test_a_crossed_order_is_noticed():
    Path("order-1").write_text("a/0\nb/0\n")
    Path("order-2").write_text("b/0\na/0\n")
    with pytest.raises(ValueError, match="cycle"):
        nccl_rules.assert_obeyed()
