"""A Hugging Face stream whose shards would not add up to it is refused."""

import datasets
import pytest

import ntp
from ntp.job.streams.positions import Order
from ntp.job.streams.source import Source


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x.skip(3).map(dict), "skip or take"),
        (lambda x: x.take(3), "skip or take"),
        (lambda x: x.shuffle().map(dict), "no seed"),
    ],
)
def test_refused_with_several_streams_only(change, words):
    stream = datasets.Dataset.from_dict({"n": range(8)}).to_iterable_dataset(4)
    Source(stream.shuffle(seed=2**63), 0, Order(2, 0, 1), print)
    Source(change(stream), 0, Order(1, 0, 1), print)
    with pytest.raises(ntp.UsageError, match=words):
        Source(change(stream), 0, Order(2, 0, 1), print)
