"""Gradient sync and state transfer on their own streams, as far as the strict device can tell."""

import json

import pytest
import torch

from ntp.hardware.streams import SideStream
from tests.support import nccl_rules, stream_order, strict_device
from tests.support.launching import inject, launch, shape
from tests.support.parity import Case, llama

STRICT = [f"run.device={strict_device.NAME}", "sync.bucket_bytes=700", "reshard.chunk_bytes=1500"]


def test_races_and_early_frees_are_noticed():
    def train(job):
        side, x = SideStream(job.device), torch.zeros(8, device=job.device)
        with side.entered():
            x[:4].add_(1)
        x[4:].add_(1)
        with pytest.raises(stream_order.StreamOrderError, match="races with a side stream"):
            x.sum()
        side.join()
        x.mul_(2)
        unordered = stream_order.stream(stream_order.Stream())
        with pytest.raises(stream_order.StreamOrderError, match="races with a compute"), unordered:
            x.sum()
        with side.entered():
            x.sum()
        del x
        with pytest.raises(stream_order.StreamOrderError, match="freed in use"):
            torch.zeros(8, device=job.device)

    launch(train, *shape(1, 1), *STRICT, setup=nccl_rules.install).succeeded()


def test_the_compute_stream_waits_only_for_what_it_needs():
    def count_joins(job, step):
        if step.committed:
            counts = [stream_order.joins.count(s) for s in dict.fromkeys(stream_order.joins)]
            (job.run_dir / f"joins-{step.index}-{job.worker}").write_text(json.dumps(counts))

    case = Case(
        llama(3, 1),
        steps=3,
        global_batch=5,
        before_step=lambda model, index: stream_order.joins.clear(),
        before_dump=count_joins,
    )
    settings = [*shape(2, 3), *STRICT, "snapshot.every=0", "recovery.rejoin_after_s=null"]
    run = case.check(*settings, inject((5, 1)), faults=1, setup=nccl_rules.install)
    nccl_rules.assert_obeyed()

    def joins(step, worker):
        return json.loads((run.dir / f"joins-{step}-{worker}").read_text())

    assert all(joins(step, worker) == [1] for step in (0, 2) for worker in range(5))
    assert joins(1, 2) == [1, 1], "the source waits for the sums, and for its transfer at the vote"
    assert max(joins(1, 3)) > 2, "a survivor waits for each block's weights"
