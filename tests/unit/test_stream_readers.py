"""One stream, read and read again. The oracle is a plain `for`."""

import datetime
import itertools
import random
from types import SimpleNamespace

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch.utils.data import get_worker_info

from ntp import private
from ntp.job.loader import Helpers
from ntp.job.streams.drawn import Copies, Drawn
from ntp.job.streams.positions import CPU, Order, Position
from ntp.job.streams.sharing import interleave
from ntp.state import codec
from tests.support.iterables import Plain, Resumable

COUNT = 230


class Reading:
    def __init__(self, dataset, window=1, stream=0, streams=1, at=None, copies=None):
        self.warnings = []
        helpers = Helpers(0, SimpleNamespace(worker=0), self.warnings.append)
        at = Position.decode((at or Position()).encode())
        order = Order(streams, 7, window)
        drawn = Drawn(copies or Copies(dataset, False), stream, order, at, helpers)
        for stop in range(at.taken, at.taken + 2 * COUNT, 50):  # several requests
            items = drawn.items(at.taken, stop)
        self.samples = [codec.decode(data, CPU) for data, _ in items]
        self.positions, self.error = [position for _, position in items], drawn.error


class Packing(Resumable):
    """Its state lacks what it has buffered."""

    def __iter__(self):
        source = super().__iter__()
        while buffer := list(itertools.islice(source, 7)):
            yield from buffer


class Drawing(Resumable):
    def __iter__(self):
        for row in super().__iter__():
            yield row, random.random(), float(np.random.randn()), float(torch.rand(()))


def from_parquet():
    for shard, rows in enumerate(np.array_split(np.arange(COUNT), 3)):
        pq.write_table(pa.table({"n": rows}), f"{shard}.parquet", row_group_size=20)
    return datasets.IterableDataset.from_parquet([f"{shard}.parquet" for shard in range(3)])


def pairs(batch):
    return {"n": [n for n in batch["n"] for _ in range(n % 3)]}


def mixed():
    parts = from_parquet(), from_parquet().map(lambda row: {"n": -row["n"]})
    return datasets.interleave_datasets(list(parts), [0.8, 0.2], seed=1)


KINDS = {  # and whether its state can be trusted
    "plain": (lambda: Plain(range(COUNT)), True),
    "resumable": (lambda: Resumable(range(COUNT)), True),
    "packing": (lambda: Packing(range(COUNT)), False),
    "parquet": (from_parquet, True),
    "mapped": (lambda: from_parquet().map(pairs, batched=True, batch_size=9), True),
    "mixed": (mixed, None),
    "shuffled": (lambda: from_parquet().shuffle(seed=3, buffer_size=40), False),
}


@pytest.fixture(autouse=True)
def _no_pause(monkeypatch):
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0)


@pytest.mark.parametrize(
    ("window", "every"), [(50, 97), *(pytest.param(n, 7, marks=pytest.mark.soak) for n in (1, 50))]
)
@pytest.mark.parametrize("kind", KINDS)
def test_it_goes_on_exactly_from_any_position(kind, window, every):
    make, trusted = KINDS[kind]
    dataset, plain = make(), list(make())
    whole = Reading(dataset, window)
    assert (whole.samples == plain) == (window == 1)
    assert sorted(whole.samples, key=repr) == sorted(plain, key=repr)
    warnings = []
    for at in whole.positions[::-every]:
        rest = Reading(dataset, window, at=at)
        assert (rest.samples, rest.error) == (whole.samples[at.taken :], "")
        warnings += rest.warnings
    assert trusted is None or trusted != any("is replayed" in warning for warning in warnings)


@pytest.mark.parametrize("window", [1, 5, 50])
def test_a_state_spares_the_replay_and_without_one_a_bar_shows_it(window, capsys):
    reads = []
    for kind in (Resumable, Plain):
        dataset = kind(range(COUNT), lambda index: reads.append(index))
        at = Reading(dataset, window).positions[200]
        reads.clear()
        Reading(dataset, window, at=at)
        assert reads[0] >= 136 if kind is Resumable else reads[0] == 0
        assert ("replaying stream 0" in capsys.readouterr().err) == (kind is Plain)


def test_its_draws_come_again_and_leave_the_scripts_alone():
    before = random.getstate(), torch.get_rng_state()
    whole = Reading(Drawing(range(COUNT)))
    assert random.getstate() == before[0] and torch.equal(torch.get_rng_state(), before[1])
    assert len({sample[3] for sample in whole.samples}) > COUNT - 5
    rest = Reading(Drawing(range(COUNT)), at=whole.positions[149])
    assert (rest.samples, rest.warnings) == (whole.samples[150:], [])


def test_a_dataset_that_seeds_itself_gives_what_a_plain_loop_gets():
    class Seeded:
        def __iter__(self):
            random.seed(5)
            return (random.random() for _ in range(COUNT))

    assert Reading(Seeded()).samples == list(Seeded())


@pytest.mark.parametrize("streams", [2, 4])
@pytest.mark.parametrize("kind", ["parquet", "resumable", "unsplit"])
def test_streams_share_the_samples(kind, streams):
    dataset = iter(range(COUNT)) if kind == "unsplit" else KINDS[kind][0]()
    parts = [Reading(dataset, stream=k, streams=streams) for k in range(streams)]
    found = [sample for part in parts for sample in part.samples]
    assert sorted(found, key=repr) == sorted(dataset, key=repr)
    used = {"parquet": min(3, streams), "resumable": streams, "unsplit": 1}[kind]
    assert sum(bool(part.samples) for part in parts) == used
    assert bool(parts[0].warnings) == (used < streams) and get_worker_info() is None


def test_streams_take_turns_until_each_ends():
    assert interleave([0, 0, 0], {}, 5) == ([0, 1, 2, 0, 1], [2, 2, 1])
    assert interleave([2, 2, 1], {0: 3, 1: 2, 2: 4}, 9) == ([2, 0, 2, 2], [3, 2, 4])


@pytest.mark.parametrize("kind", [Plain, Resumable])
@pytest.mark.parametrize("rows", [range(1, COUNT), range(90)])
def test_other_samples_are_refused(kind, rows):
    rest = Reading(kind(rows), at=Reading(kind(range(COUNT))).positions[99])
    assert rest.samples == [] and "not the same when it is read again" in rest.error


@pytest.mark.parametrize("window", [1, 50])
@pytest.mark.parametrize("times", [1, 2])
def test_an_error_counts_if_it_comes_again(times, window):
    left = iter(range(times))

    def fail(index):
        if index == 120 and next(left, None) is not None:
            raise ConnectionError("no route")

    whole, read = Reading(Plain(range(COUNT)), window), Reading(Plain(range(COUNT), fail), window)
    assert read.samples == whole.samples[: COUNT if times == 1 else 120 // window * window]
    where = f"ConnectionError: no route ({__file__}, line"
    assert where in read.warnings[0] and (where in read.error) == (times == 2)


def test_what_cannot_be_read_or_shared_safely_is_refused():
    class Late:
        def __iter__(self):
            yield "a header"
            yield get_worker_info().id

    assert "only after its first sample" in Reading(Late(), streams=2).error
    assert "sample['x'] is a object" in Reading(Plain([{"x": object()}])).error
    copies = Copies((n for n in range(9)), False)
    assert Reading(None, copies=copies).samples == list(range(9))
    with pytest.raises(Exception, match="a generator, must be read again"):
        Reading(None, copies=copies)


def test_dates_and_images_travel():
    image = Image.fromarray(np.arange(48, dtype="uint8").reshape(4, 4, 3))
    rows = [datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), image, image.quantize(4)]
    when, *images = Reading(Plain(rows)).samples
    assert when == rows[0]
    assert [x.convert("RGB") for x in images] == [x.convert("RGB") for x in rows[1:]]


def test_torch_reads_the_worker_info_that_ntp_sets():
    assert private.swap_worker_info("info") is None
    assert get_worker_info() == private.swap_worker_info(None) == "info"
