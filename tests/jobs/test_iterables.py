"""Iterable datasets and schedules of the global batch, held against one plain process."""

import itertools
import os
import random
import signal
from collections import Counter
from dataclasses import replace
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from ntp.job import loader
from ntp.job.streams import feed
from ntp.job.streams.drawn import Copies
from tests.support.iterables import Plain, Resumable
from tests.support.launching import inject, read_warnings, shape, wait_until
from tests.support.parity import Case, llama, own, tokens

ROWS = tokens(93)
AHEAD = "loader.prefetch=2"


def without_forks():
    """So that workers that are threads can deliver ahead."""
    loader.ForkedHelper = lambda serve, inherited: loader.InlineHelper(serve)
    feed.Copies = lambda dataset, forks: Copies(dataset, False)


def note_read(index):
    with open("reads", "a") as file:
        file.write(f"{index}\n")


def reads():
    return Counter(map(int, Path("reads").read_text().split()))


def check(case, *settings, faults, rows=ROWS):
    """The job must have trained on `rows`, in that order. Returns its steps' sizes too."""
    run = case.run(*settings, setup=None if case.processes else without_forks).succeeded(faults)
    sizes = list({event["step"]: event["samples"] for event in run.events("step")}.values())
    assert sum(sizes) == len(rows) or len(sizes) == case.steps
    replace(case, data=rows, steps=len(sizes), shuffle=False).compare(run)
    return run, sizes


def streamed(dataset, **options):
    return Case(data=dataset, **{"steps": 10**9, "global_batch": 13, "micro_batch": 7, **options})


def test_the_reader_dies_and_returns_and_the_end_is_saved():
    case = streamed(Resumable(ROWS, note_read), regrown_by=(7,))
    run, sizes = check(case, *shape(2, 2), AHEAD, inject((0, 5)), faults=1)
    assert sizes == [13] * 7 + [2] and run.degrees == [(2, 2), (1, 2), (2, 2)]
    assert [event["step"] for event in run.events("checkpoint")] == [8]
    assert run.output.count("the dataset has ended, after 93 samples") == 1
    assert reads()[30] == 1 < reads()[64]  # it went on from a state


def test_each_sample_is_read_once_through_a_fault_with_stages():
    case = streamed(Plain(ROWS, note_read), build=llama(layers=2), global_batch=23)
    settings = "loader.streams=4", AHEAD, inject((3, 1))
    _, sizes = check(case, *shape(2, 2, 2), *settings, faults=1)
    assert sizes == [23] * 4 + [1] and reads() == Counter(range(93))


def test_a_restore_from_a_snapshot_goes_back_in_the_stream():
    case = streamed(Resumable(ROWS, note_read))
    settings = "snapshot.every=4", "recovery.rejoin_after_s=null", inject((0, 6))
    run, _ = check(case, *shape(1, 2), *settings, faults=1)
    assert [event["step"] for event in run.events("layout") if event["restored"]] == [4]
    assert reads()[30] == 1 < reads()[64]  # it went on from a state


def hub_like():
    table = datasets.Dataset.from_list([{k: x.tolist() for k, x in row.items()} for row in ROWS])
    return table.to_iterable_dataset(num_shards=4)


def test_a_shuffled_resume_at_another_layout_takes_the_same_samples():
    def note(samples):
        with open(f"seen-{own.job.run_dir.name}", "a") as file:
            file.writelines(f"{sample['input_ids']}\n" for sample in samples)
        return {key: torch.tensor([sample[key] for sample in samples]) for key in samples[0]}

    case = streamed(hub_like(), shuffle=True, collate=note, build=llama(layers=2))
    settings = "loader.streams=3", "loader.shuffle_window=8"
    case.run(*shape(1, 1), *settings, name="whole").succeeded()
    by_ids = {str(row["input_ids"].tolist()): row for row in ROWS}
    order = Path("seen-whole").read_text().splitlines()
    assert sorted(order) == sorted(by_ids) and order[:6:3] != list(by_ids)[:2]
    replace(case, steps=4).run(*shape(2, 1), *settings).succeeded()
    run, _ = check(case, *shape(1, 1, 2), AHEAD, faults=0, rows=[by_ids[ids] for ids in order])
    assert "loader.streams is 3 in the checkpoint, and 1 in the script; the checkp" in run.output
    assert len(case.run(*shape(1, 1)).succeeded().events("step")) == 8  # it has ended
    Case(build=llama(layers=2)).run(*shape(1, 1)).refused("an iterable dataset, and this has a map")


def test_a_readers_process_dies_and_so_does_its_worker():
    def strike(index):
        if index == 75 and not Path("struck").exists():
            Path("struck").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    case = streamed(iter(Plain(ROWS, strike)), processes=True)  # a generator
    run, _ = check(case, *shape(2, 1), inject((0, 4)), faults=1)
    assert len(run.events("lost")) == 1 and "lost the process that read" in read_warnings("run")[0]


def test_a_stream_that_raises_ends_the_job_when_that_sample_is_due():
    case = streamed(Resumable(ROWS, lambda index: 1 / (index - 71)))
    run = case.run(*shape(2, 1), "loader.streams=2", AHEAD, setup=without_forks)
    run.refused("Stream 1 of the dataset raised ZeroDivisionError", Path(__file__).name)
    assert [event["step"] for event in run.events("checkpoint")] == [5]
    check(streamed(Resumable(ROWS)), *shape(1, 1), faults=0)


def test_a_stream_that_differs_when_read_again_is_refused():
    class Unseeded:
        def __iter__(self):
            return iter(ROWS[:1] + random.SystemRandom().sample(ROWS, len(ROWS)))

    run = streamed(Unseeded()).run(*shape(2, 1), inject((0, 2)))
    run.refused("not the same when it is read again", "first 26 samples")


def ramp(step):
    return 1 + 5 * step


@pytest.mark.parametrize("kind", [list, pytest.param(Resumable, marks=pytest.mark.soak)])
def test_the_global_batch_follows_a_schedule(kind):
    case = Case(data=kind(ROWS), steps=5, global_batch=ramp, micro_batch=6)
    _, sizes = check(case, *shape(2, 2), AHEAD, inject((3, 2)), faults=1)
    assert sizes == [1, 6, 11, 16, 21]


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("global_batch(4)=0", {"global_batch": lambda step: 4 - step}),
        ("different sizes", {"global_batch": lambda step: 6 - own.worker * (step == 1)}),
        ("dataset is empty", {"data": Plain([])}),
    ],
)
def test_mistakes(words, options):
    Case(**options).run(*shape(2, 1)).refused(words)


@pytest.mark.soak
@pytest.mark.parametrize("policy", ["keep", "shrink"])
@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize(
    "fault",
    [*itertools.product((0, 2), (0, 5), ("forward", "commit", "vote", "optimizer"))],
    ids=str,
)
def test_a_fault_at_any_phase_up_to_the_end(fault, streams, policy):
    case = streamed(Resumable(ROWS[:80]), global_batch=lambda step: 4 + 4 * step)
    settings = f"loader.streams={streams}", f"batch.policy={policy}", AHEAD, inject(fault)
    check(case, *shape(2, 2), *settings, faults=1, rows=ROWS[:80])


@pytest.mark.soak
@pytest.mark.parametrize(
    ("layout", "faults"),
    [
        ((*shape(2, 2), "layout.spares=1"), [(0, 3)]),
        ((*shape(2, 2), "layout.spares=1"), [(0, 7)]),
        ((*shape(2, 2), "layout.spares=1"), [(0, 7, "optimizer")]),
        ((*shape(3, 1), "layout.state_copies=2"), [(1, 2), (0, 6)]),
        ((*shape(2, 2), "reshard.mode=blocking"), [(0, 2), (2, 2, "transfer")]),
        (shape(2, 1, 2), [(0, 2)]),
        (shape(2, 2, 2), [(0, 2), (6, 4, "handover")]),
        (shape(2, 2), [(0, 7, "gather")]),
    ],
    ids=str,
)
def test_other_layouts_and_faults(layout, faults):
    case = streamed(Resumable(ROWS), build=llama(layers=2))
    check(case, *layout, "loader.streams=4", AHEAD, inject(*faults), faults=len(faults))


@pytest.mark.soak
def test_parquet_in_real_processes_with_a_buffer_that_its_state_lacks():
    rows = [{key: ids.tolist() for key, ids in row.items()} for row in ROWS]
    for shard in range(3):
        pq.write_table(pa.Table.from_pylist(rows[shard::3]), f"{shard}.parquet")
    stream = datasets.IterableDataset.from_parquet([f"{shard}.parquet" for shard in range(3)])
    stream = stream.shuffle(seed=1, buffer_size=10).with_format("torch")
    turns = itertools.zip_longest(*(stream.shard(2, index) for index in range(2)))
    order = [row for turn in turns for row in turn if row is not None]
    case = streamed(stream, processes=True, regrown_by=(6,))
    check(case, *shape(2, 2), "loader.streams=2", inject((2, 4)), faults=1, rows=order)
    assert len(order) == 93 and "is replayed from its start" in read_warnings("run")[0]


@pytest.mark.soak
def test_a_preemption_saves_the_position():
    def preempt(job, step):
        if step.index == 2 and job.worker == 0 and not Path("told").exists():
            Path("told").touch()
            os.kill(os.getppid(), signal.SIGTERM)
            wait_until(lambda: job._runtime.client.record.notes.preempted, "the notice")

    case = streamed(Resumable(ROWS), processes=True, after_step=preempt)
    assert case.run(*shape(2, 1), "loader.streams=2").code == 75
    run, _ = check(case, *shape(1, 2), faults=0)
    assert 3 <= run.events("resume")[0]["step"] < 8
