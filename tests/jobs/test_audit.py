"""Silent corruption: flipped bits, and links that garble."""

import json
import os
import random
from dataclasses import replace

import pytest
import torch

from ntp.cli import operate
from ntp.control.controller.corruption import CorruptionFinder
from ntp.control.protocol.messages import PRIME, Evidence
from ntp.faults.injector import flip_bit
from ntp.job import saving
from ntp.layout.grid import Grid
from ntp.layout.layout import Layout, Replica, StageGroup
from ntp.layout.planner import Planner
from ntp.parallel.model import ShardedModel
from ntp.state.live.fingerprints import Fingerprints, _row_sums
from ntp.state.live.holdings import Holdings
from ntp.state.live.optimizer import ShardedOptimizer
from tests.support import nccl_rules
from tests.support.launching import fault, inject, read_events, restores, shape, wait_until
from tests.support.nccl_rules import STRICT
from tests.support.parity import Case, llama


def findings(run):
    return [(e["step"], e["kind"], e["culprits"]) for e in run.events("corruption")]


def holdings_of(replicas, tp, lost, dtype):
    """Each worker's state in a layout without `lost`, with no process and no group."""
    found, layout = {}, None
    for worker in sorted(set(range(replicas * tp)) - set(lost)):
        torch.manual_seed(0)
        whole = llama(6, 2, dtype=dtype)()
        model = ShardedModel(whole, None, Grid(replicas, tp), torch.device("cpu"), False)
        seats = {w: seat for w, seat in enumerate(model.geometry.grid.seats) if w not in lost}
        layout = Planner(model.geometry, 8).layout(seats, {})
        model.shard(layout.group_of(worker).share(model.geometry, worker), None)
        found[worker] = Holdings(
            ShardedOptimizer(model, torch.optim.SGD(whole.parameters()), None, {})
        )
    return found, layout


@pytest.mark.parametrize(
    ("replicas", "tp", "lost", "dtype"),
    [(2, 3, (), torch.float64), (3, 4, (1, 4, 6), torch.float32), (2, 4, (2, 6), torch.bfloat16)],
)
def test_any_one_bit_of_any_copy_shows(replicas, tp, lost, dtype):
    holdings, layout = holdings_of(replicas, tp, lost, dtype)
    prints = {worker: Fingerprints(held, layout, worker) for worker, held in holdings.items()}

    def skew(worker):
        return prints[worker].read(prints[worker].measure().tolist())[1]

    skews, rng = {worker: skew(worker) for worker in prints}, random.Random(0)
    assert sum(skews.values()) % PRIME == 0
    for worker, held in holdings.items():
        for state in held.states():
            data = held.tensor(state).data.view(-1).view(torch.uint8)
            if len(data):
                place, bit = rng.randrange(len(data)), 1 << rng.randrange(8)
                data[place] ^= bit
                assert skew(worker) != skews[worker], (worker, state.entry.name)
                data[place] ^= bit


def test_whole_patterns_show():
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        ones, values = torch.ones(4096, dtype=dtype), torch.rand(3, 64).to(dtype)
        assert _row_sums(ones, None) != _row_sums(0 * ones, None)
        assert (_row_sums(values, 0) != _row_sums(-values, 0)).all()
        assert torch.equal(_row_sums(values, 0), _row_sums(values.T.contiguous(), 1))


@pytest.mark.parametrize(
    ("values", "copied", "culprits"),
    [
        ([7, 0, 0, 0, 0, 0], False, (0,)),
        ([7, 7, 0, 0, 0, 0], False, ()),
        ([0, 0, 7, 0, 0, 0], True, ()),
    ],
    ids=["one copy", "one garbled sum", "after a transfer"],
)
def test_who_is_blamed_for_a_replicated_parameter(values, copied, culprits):
    layout = Layout(tuple(Replica((StageGroup((first, first + 1)),), 1) for first in (0, 2, 4)))
    evidence = {worker: Evidence((("0/0", value),)) for worker, value in enumerate(values)}
    found = CorruptionFinder().diagnose(layout, evidence, copied)
    assert found.culprits == culprits and values.index(7) in found.suspects


def test_a_garbled_snapshot_does_not_spread_to_sound_workers():
    def garble_worker_0():
        write = saving.map_part

        def garbled(mapping, pieces, about):
            if about["generation"] >= 0 and os.getpid() == pid_of(0):
                pieces = [replace(p, values=p.values + 1) if p.dim == 0 else p for p in pieces]
            return write(mapping, pieces, about)

        saving.map_part = garbled

    def pid_of(worker):
        started = wait_until(
            lambda: read_events("run", "layout") and read_events("run", "worker"), ""
        )
        return next(event["pid"] for event in started if event["worker"] == worker)

    settings = [*shape(3, 1), "audit.every=2", inject(fault("bitflip", 0, 1))]
    run = Case(steps=3, processes=True).check(*settings, faults=1, setup=garble_worker_0)
    assert findings(run) == [(2, "copies", [0])]


def test_a_checkpoint_garbled_on_its_way_from_the_device_is_not_kept():
    def garbling_device():
        nccl_rules.install()
        saving.replace = lambda piece, values: replace(piece, values=values + (piece.dim == 0))

    run = Case(steps=1).run(*shape(1, 1), *STRICT, setup=garbling_device)
    assert run.code == 1 and "The last checkpoint, of step 1, was not saved" in run.output
    assert "garbled on its way from the device" in run.output and run.events("checkpoint") == []


def test_weights_handed_out_inside_the_loop_are_audited():
    case = Case(steps=3, after_step=lambda job, step: job.full_state_dict())
    run = case.check(*shape(2, 1), inject(fault("bitflip", 0, 1)), faults=1)
    assert findings(run) == [(2, "copies", [])]


def test_a_failed_transfer_is_not_blamed_on_its_sound_sender():
    run = Case(steps=3).check(
        *shape(2, 3), inject(fault("bad_link", 0, 1), (1, 1, "commit")), faults=2
    )
    assert [culprits for *_, culprits in findings(run)] == [[0]] and run.degrees[-1] == (0, 3)


def test_two_copies_that_differ_go_back_and_nothing_corrupt_is_saved():
    settings = ["audit.every=3", "snapshot.every=3", "checkpoint.every=5"]
    run = Case(steps=7).check(*shape(2, 2), *settings, inject(fault("bitflip", 3, 4)), faults=1)
    assert findings(run) == [(5, "copies", [])], "the audit before a save"
    assert run.events("corruption")[0]["suspects"] == [1, 3]
    assert restores(run) == [("snapshot", 3)] and run.degrees == [(2, 2), (2, 2)]
    assert run.events("checkpoint")[0]["time"] > run.events("corruption")[0]["time"]
    assert "copies that differ, in workers 1, 3" in run.output


def test_the_odd_one_of_three_is_evicted_until_it_is_restored():
    def operator(job, step):
        if job.worker == 0 and step.index == 5 and step.committed:
            wait_until(lambda: operate.status(job.run_dir)["workers"][2] == "quarantined", "status")
            operate.request(job.run_dir, 2, drain=False)
            wait_until(lambda: job._runtime.client.record.state == "pause", "the pause")

    settings = [*shape(3, 2), "audit.every=2", "snapshot.every=2", inject(fault("bitflip", 2, 3))]
    run = Case(steps=8, after_step=operator).check(*settings, faults=1)
    assert findings(run) == [(4, "copies", [2])]
    assert run.degrees == [(2, 2, 2), (2, 1, 2), (2, 2, 2)]


def test_a_flip_in_the_last_step_never_reaches_the_final_weights():
    flip = inject(fault("bitflip", 0, 2, phase="optimizer"))
    run = Case(steps=3).check(*shape(2, 1), flip, faults=1)
    assert findings(run) == [(3, "copies", [])] and restores(run) == [("snapshot", 0)]


def test_a_lone_replica_compares_the_copies_that_it_has():
    def flip_a_norm(job, step):
        if (job.worker, step.index, job.degrees) == (1, 2, (3,)):
            flip_bit(job._runtime.state.model.root.model.norm.weight.data)

    run = Case(steps=5, after_step=flip_a_norm).check(*shape(1, 3), faults=0)
    assert findings(run) == [(3, "copies", [1])] and restores(run) == [("snapshot", 2)]


@pytest.mark.soak
def test_a_bad_adapter_is_named_and_evicted_under_nccl_rules():
    settings = [*shape(2, 2), *STRICT, "audit.every=2", inject(fault("bad_link", 1, 1))]
    run = Case(steps=4).check(*settings, faults=1, setup=nccl_rules.install)
    assert findings(run) == [(2, "link", [1])] and run.degrees == [(2, 2), (1, 2)]
    assert "links 0 -> 1, 3 -> 1 garbled a known message, worker 1 evicted" in run.output
    nccl_rules.assert_obeyed()


def test_one_bad_link_is_named_and_then_left_out_and_a_slow_one_is_only_slow():
    faults = inject(fault("bad_link", 0, 1, peer=2), fault("slow", 1, 1, times=9, delay_s=0.1))
    run = Case(steps=4).run(*shape(2, 2), "audit.every=2", faults).succeeded()
    Case(steps=4).compare(run)
    assert [e["links"] for e in run.events("corruption")] == [[[2, 0]]] * 2
    assert [culprits for _, _, culprits in findings(run)] == [[], [2]]
    assert run.degrees[-1] == (2, 1) and run.events("lost") == []


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["snapshot.every=0"], "no audited snapshot or checkpoint"),
        (["recovery.max_attempts=2"], "no one worker can be blamed"),
    ],
)
def test_the_job_stops_rather_than_go_on_with_wrong_weights(settings, words):
    def keep_flipping(job, step):
        if job.worker == 1 and step.index == 1:
            flip_bit(next(job._runtime.state.model.root.parameters()).data)

    run = Case(after_step=keep_flipping).run(*shape(2, 1), "audit.every=3", *settings)
    assert run.code == 1 and words in run.output and "workers 0, 1" in run.output
    assert not (run.dir / "weights.pt").exists() and run.events("checkpoint") == []
    assert max(event["step"] for event in run.events("step")) == 2, json.dumps(findings(run))
