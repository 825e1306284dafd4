"""The built-in trainer's data files and models."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import ntp
from ntp.recipe import corpus, data_files, text
from ntp.recipe.settings import DataConfig
from ntp.recipe.tokens import pack
from tests.support import families
from tests.support.launching import command, inject, shape, torchrun

LINES = ["Ünïcode, too.", "  indented", "the end"]
RECORDS = [json.dumps({"id": 1, "text": line}, ensure_ascii=False) for line in LINES]
EXPECTED = "".join(f"{line}\n" for line in LINES).encode()


def read(path, vocab=256, **settings):
    paths, _ = data_files.find(str(path), ())
    files = corpus.prepare(DataConfig(**settings), paths, corpus.Tokenizer, vocab)
    (sample,) = pack(files, sum(file.length for file in files), 0)[0]
    return sample["input_ids"].tolist()


SAVED = {
    "clean": lambda lines: "".join(f"{line}\n" for line in lines).encode(),
    "no last newline": lambda lines: "\n".join(lines).encode(),
    "BOM and CRLF": lambda lines: "\r\n".join(lines).encode("utf-8-sig"),
    "CR": lambda lines: "\r".join(lines).encode(),
    "blank lines": lambda lines: ("\n" + "\n \t\n\n".join(lines) + "\n\n").encode(),
    "joined by cat": lambda lines: b"".join(f"{line}\n".encode("utf-8-sig") for line in lines),
    "UTF-16": lambda lines: "\r\n".join(lines).encode("utf-16"),
}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "A.JSONL.gz"])
def test_files_read_alike_however_they_were_saved(name, way):
    data = SAVED[way](LINES if name == "a.txt" else RECORDS)
    Path(name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    paragraphs = (name, way) == ("a.txt", "blank lines")  # which in plain text are data
    assert bytes(read(name)) == (data if paragraphs else EXPECTED)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"text": "cut', "not JSON"),
        (b"[1]", "not an object"),
        (b'{"body": "x"}', "no field 'text'.*'body'"),
        (b'{"text": null}', "not text"),
        (b'{"text": "\\ud800"}', "not text"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=range(7),
)
def test_a_bad_line_is_named(line, words):
    Path("a.jsonl").write_bytes(b'{"text": "fine"}\r\n\r\n' + line)
    with pytest.raises(ntp.UsageError, match=rf"a\.jsonl, line 3: .*{words}"):
        read("a.jsonl")
    assert not list(Path("cache").rglob("*.bin")), "half a file was cached"


def test_a_line_has_a_limit(monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_CHARS", 10)
    Path("a.txt").write_text("0123456789\n0123456789a")
    with pytest.raises(ntp.UsageError, match="line 2: longer than the limit"):
        read("a.txt")


def test_many_files_of_every_kind_are_packed_end_to_end():
    Path("data [1]").mkdir()
    np.arange(300, 305, dtype="uint16").tofile("data [1]/a.bin")
    np.save("data [1]/b.npy", np.arange(305, 311, dtype=">i8").reshape(2, 3))
    Path("data [1]/c.jsonl").write_text('{"body": "hi"}')
    everything = [*range(300, 311), *b"hi\n"]
    assert read("data [1]", 311, field="body") == everything
    assert read("data*/[ab].*", 311) == everything[:11]
    assert read("[data*/b.npy, data*/a.bin]", 311) == everything[5:11] + everything[:5]
    paths, _ = data_files.find("data [1]", ())
    files = corpus.prepare(DataConfig(field="body"), paths, corpus.Tokenizer, 311)
    training, held_out = ([s["labels"].tolist() for s in part] for part in pack(files, 4, 0.3))
    assert (training, held_out) == ([everything[:4], everything[4:8]], [everything[8:12]])


def test_bad_token_files():
    np.array([1, 2, 700, 3], dtype="uint16").tofile("a.bin")
    np.save("negative.npy", np.array([-100, 1]))
    np.save("floats.npy", np.ones(4))
    np.save("objects.npy", np.array([[1], [1, 2]], dtype=object))
    Path("odd.bin").write_bytes(b"abc")
    Path("empty.npy").touch()
    for name, words in {
        "a.bin": "token 2 has the id 700",
        "negative.npy": "id -100",
        "floats.npy": "integers",
        "objects.npy": "Cannot read",
        "odd.bin": "data.token_dtype",
        "empty.npy": "is empty",
    }.items():
        with pytest.raises(ntp.UsageError, match=words):
            read(name)
    assert read("a.bin", vocab=701) == [1, 2, 700, 3]


@pytest.mark.parametrize("splitter", ["Metaspace", "ByteLevel"])
def test_a_long_text_gets_the_tokens_that_it_would_whole(splitter, monkeypatch):
    whole = "one two\n\n\nthree \nfour\n  five\nsix\n" * 9
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = getattr(tokenizers.pre_tokenizers, splitter)()
    backend.train_from_iterator([*whole.split("\n"), "a", "\n", "\n\n"])
    inner = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    monkeypatch.setattr(text, "_PASSAGE_CHARS", 7)
    Path("a.txt").write_text(whole)
    passages = list(text.passages(Path("a.txt"), "", print))
    assert len(passages) > 9
    assert corpus.Tokenizer(inner).encode(passages).tolist() == inner.encode(whole)


def test_the_cache_follows_the_file():
    Path("a.txt").write_text("one")
    assert read("a.txt") == read("a.txt") == list(b"one\n")
    assert len(list(Path("cache").rglob("*.bin"))) == 1
    Path("a.txt").write_text("two")
    assert read("a.txt") == list(b"two\n")


def test_a_hugging_face_model_with_its_tokenizer_under_torchrun():
    words = [f"w{index}" for index in range(7)]
    tokenizer = families.tokenizer()
    tokenizer.save_pretrained("model")
    original = families.builder("llama", torch.float32)()
    original.save_pretrained("model")
    Path("a.jsonl").write_text(f"{json.dumps({'body': ' '.join(words)})}\n" * 200)

    run = command(
        *torchrun(2),
        *("-m", "ntp", "train", "run.dir=run", *shape(1, 2), inject((0, 3))),
        *("model.name=model", "model.checkpointing=true", "train.steps=20", "optim.lr=2e-2"),
        *("data.path=a.jsonl", "data.field=body", "data.seq_len=8", "data.validation=0.1"),
    ).succeeded(1)
    assert run.output.count("tokenizing:   0%") == 1
    ids = torch.tensor([[*range(3, 10), 2]])
    assert run.events("step")[0]["loss"] == pytest.approx(original(ids, labels=ids).loss.item())
    trained = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    loss = trained(ids, labels=ids).loss.item()
    assert loss < 2 and f"validation loss {loss:.4f}" in run.output
    assert len(transformers.AutoTokenizer.from_pretrained("run/model")) == len(tokenizer)
