"""Data is read as what it is."""

import struct
from pathlib import Path

import numpy as np
import pytest

import ntp
from ntp.recipe import data_files
from tests.unit.test_corpus import read

IDS = [70_000, 1, 2, 300, 4, 5, 6, 7, 8, 9]


def megatron(dtype, code, ids=IDS):
    """Two documents."""
    np.array(ids, dtype).tofile("a.bin")
    head = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, 2, 3)
    lengths, offsets = (3, len(ids) - 3), (0, 3 * np.dtype(dtype).itemsize)
    Path("a.idx").write_bytes(head + struct.pack("<2i2q3q", *lengths, *offsets, 0, 1, 2))


@pytest.mark.parametrize("name", ["a", "a.bin", "a.idx", "."])
def test_an_index_gives_the_type(name):
    megatron("int32", 4)
    assert read(name, 70_001, cache_dir="../cache") == IDS
    assert data_files.find(name, ())[1] == []


def test_a_file_that_its_index_does_not_describe_is_refused():
    megatron("int32", 4)
    Path("a.bin").write_bytes(Path("a.bin").read_bytes()[:-4])
    with pytest.raises(ntp.UsageError, match="cut off or stale"):
        read("a.bin", 70_001)
    megatron("float32", 7)
    with pytest.raises(ntp.UsageError, match="no index of integers"):
        read("a.bin", 70_001)


def test_a_header_gives_the_type():
    header = np.zeros(256, "int32")
    header[:3] = 20240801, 7, len(IDS)
    Path("llm_c.bin").write_bytes(header.tobytes() + np.array(IDS, "uint32").tobytes())
    with open("numpy.bin", "wb") as file:
        np.save(file, np.array(IDS))
    assert read("llm_c.bin", 70_001) == read("numpy.bin", 70_001) == IDS


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (np.array(IDS, "int32").tobytes(), "its ids are wider.*int32"),
        (np.array(IDS, "int64").tobytes(), "its ids are wider"),
        (b"PK\x03\x04 as torch.save writes", "an archive"),
        (b"\x93NUMPY\x01\x00\x10\x00{'descr': ((((( \n", "Cannot read"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=["int32", "int64", "zip", "a garbled header", "a pointer"],
)
def test_what_is_no_uint16_is_refused(data, words):
    Path("a.bin").write_bytes(data)
    with pytest.raises(ntp.UsageError, match=words):
        read("a.bin", 70_001)


def test_only_the_data_in_a_folder_is_read():
    others = [
        "README.md",
        "_SUCCESS",
        "a.jsonl.bak",
        "dataset_info.json",
        "prepare.py",
        "vocab.txt",
    ]
    Path("data/run").mkdir(parents=True)
    data = [Path("data", name) for name in ("a.jsonl", "b.jsonl.00", "citation_pairs.jsonl")]
    for name in (*(path.name for path in data), "run/events.jsonl", *others):
        Path("data", name).write_text("" if name == "_SUCCESS" else '{"text": "a"}')
    paths, skipped = data_files.find("data", [Path("data/run").resolve()])
    assert (paths, [path.name for path in skipped]) == (data, others)
    assert read("data/b.jsonl.00") == list(b"a\n")
    assert read("data/README.md") == list(b'{"text": "a"}\n'), "a file that is named is data"
