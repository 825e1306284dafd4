"""What `ntp train` makes of tables, chats, weights and budgets."""

import json
from collections import Counter
from fractions import Fraction
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from pyarrow import feather
from safetensors.torch import load_file

import ntp
from ntp.recipe import corpus, data_files
from ntp.recipe.budget import Budget
from ntp.recipe.chats import Template, parse_chat
from ntp.recipe.samples import Corpus, Mixture, collate
from ntp.recipe.settings import DataConfig, LoopConfig
from ntp.recipe.text import passages
from ntp.recipe.trainer import Recipe
from tests.support.chats import CHATML, chat, chat_tokenizer, sums
from tests.support.launching import ROOT, command, inject, shape

LINES = ["Ünïcode, too.", "", "two\nlines"]
TABLE = pa.table({"id": [1, 2, 3], "text": LINES})


def load(path, tokenizer=None, **settings):
    data = DataConfig(**settings)
    paths, _ = data_files.find(str(path), ())
    files = corpus.prepare(data, paths, lambda: corpus.Tokenizer(tokenizer), 300)
    return Corpus([files], data, 0)


def write_lines(path, records):
    Path(path).write_text("".join(f"{json.dumps(record)}\n" for record in records))


def labelled(sample, tokenizer):
    return tokenizer.decode(sample["labels"][sample["labels"] != -100])


def typed(kind):
    return lambda path: pq.write_table(pa.table({"text": TABLE["text"].cast(kind)}), path)


def saved_with_splits(path):
    splits = {"test": datasets.Dataset(TABLE[:1]), "train": datasets.Dataset(TABLE)}
    datasets.DatasetDict(splits).save_to_disk(path, num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(path).map(lambda row: {"text": "cached beside the data"})


def like_the_hub(path):
    Path(path, "data").mkdir(parents=True)
    Path(path, "README.md").write_text("about")
    for name, rows in {"test-0": TABLE, "train-0": TABLE[:1], "train-1": TABLE[1:]}.items():
        pq.write_table(rows, f"{path}/data/{name}.parquet")


WRITERS = {
    "a.parquet": lambda path: pq.write_table(TABLE, path, row_group_size=2),
    "ZSTD.PARQUET": lambda path: pq.write_table(TABLE, path, compression="zstd"),
    "large.parquet": typed(pa.large_string()),
    "binary.parquet": typed(pa.binary()),
    "categories.parquet": typed(pa.dictionary(pa.int32(), pa.string())),
    "a.arrow": lambda path: feather.write_feather(TABLE, path, chunksize=2),
    "saved": saved_with_splits,
    "hub": like_the_hub,
}


@pytest.mark.parametrize("name", WRITERS)
def test_tables_read_as_json_lines_do(name):
    WRITERS[name](name)
    expected = "Ünïcode, too.\ntwo\nlines\n".encode()
    (sample,) = load(name, seq_len=len(expected)).training
    assert bytes(sample["input_ids"].tolist()) == expected


def test_bad_tables():
    pq.write_table(TABLE.rename_columns(["id", "body"]), "other.parquet")
    pq.write_table(pa.table({"text": ["a", None]}), "null.parquet")
    pq.write_table(TABLE[:0], "none.parquet")
    feather.write_feather(TABLE, "whole.arrow")
    Path("cut.parquet").write_bytes(Path("other.parquet").read_bytes()[:-20])
    Path("cut.arrow").write_bytes(Path("whole.arrow").read_bytes()[:-20])
    Path("lfs.parquet").write_text("version https://git-lfs.github.com/spec/v1\n")
    for name, words in {
        "other.parquet": "other.parquet: no column 'text'. Set data.field.*'id', 'body'",
        "null.parquet": "null.parquet, row 2: the field 'text' is not text",
        "none.parquet": "is empty",
        "cut.parquet": "Cannot read cut.parquet as parquet",
        "cut.arrow": "Cannot read cut.arrow as parquet or Arrow",
        "lfs.parquet": "git lfs pull",
    }.items():
        with pytest.raises(ntp.UsageError, match=words):
            load(name)


TURNS = [{"role": "system", "content": "yes"}, *chat("yes", " yes é ", "assistant", "no", "bye")]
BODY = "{{ m.content | trim }}"
TEMPLATES = {
    "plain": (CHATML, "yes é<|end|>\nno<|end|>\n"),
    "marked": (
        CHATML.replace(
            BODY,
            "{% if m.role == 'assistant' %}{% generation %}BODY{% endgeneration %}"
            "{% else %}BODY{% endif %}".replace("BODY", BODY),
        ),
        "yes éno",
    ),
    "reasons in the last turn": (
        CHATML.replace(BODY, "{% if loop.last and m.role == 'assistant' %}hm {% endif %}" + BODY),
        "yes é<|end|>\nno<|end|>\n",
    ),
    "ends the text": (
        CHATML + "{% if not add_generation_prompt %}<|stop|>{% endif %}",
        "yes é<|end|>\nno<|end|>\n",
    ),
    "prompts for reasoning": (
        CHATML + "{% if add_generation_prompt %}hm{% endif %}",
        "yes é<|end|>\nno<|end|>\n",
    ),
}


@pytest.mark.parametrize("kind", TEMPLATES)
def test_only_the_assistants_turns_are_labelled(kind):
    template, expected = TEMPLATES[kind]
    write_lines("a.jsonl", [{"messages": TURNS}])
    (sample,) = load("a.jsonl", tokenizer := chat_tokenizer(template), seq_len=200).training
    assert sample["input_ids"].tolist() == tokenizer.apply_chat_template(TURNS)["input_ids"]
    assert labelled(sample, tokenizer) == expected


def test_chats_read_alike_in_every_form():
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    chats, tokenizer = [chat("a", "b"), [*chat("c"), call]], chat_tokenizer()
    write_lines("a.jsonl", [{"messages": one} for one in chats])
    structs = pa.array(chats)  # so the first has a null for its tool calls
    pq.write_table(pa.table({"messages": structs}), "structs.parquet")
    pq.write_table(pa.table({"messages": [*map(json.dumps, chats)]}), "strings.parquet")
    shared = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    parts = [{"role": "user", "content": [{"text": "c"}]}, call | {"role": "Assistant "}]
    write_lines("other.jsonl", [{"conversations": shared}, {"conversations": parts}])
    for name in ("a.jsonl", "structs.parquet", "strings.parquet", "other.jsonl"):
        answers = [labelled(sample, tokenizer) for sample in load(name, tokenizer).training]
        assert answers == ["b<|end|>\n", '[{"name": "f"}]<|end|>\n']


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": chat("a")}, "no assistant turn.*'user'"),
        ({"messages": []}, "no assistant turn"),
        ({"messages": ["a"]}, "item 1 is no message"),
        ({"messages": "a"}, "no list of messages"),
        ({"messages": chat("a", None)}, "message 2 is not text"),
        ({"messages": chat("a", "raise")}, "template fails: not that"),
        ({"text": "a"}, "has text and chats"),
    ],
)
def test_a_bad_chat_is_named(record, words):
    check = "{% if messages[-1].content == 'raise' %}{{ raise_exception('not that') }}{% endif %}"
    write_lines("a.jsonl", [{"messages": chat("a", "b")}, record])
    with pytest.raises(ntp.UsageError, match=rf"a\.jsonl, line 2: .*{words}"):
        load("a.jsonl", chat_tokenizer(check + CHATML))


def test_long_chats_are_cut_and_short_ones_padded_or_packed():
    chats = chat("a", "b"), chat("a" * 50, "b"), chat("c", "d"), chat("a", "e" * 50)
    write_lines("a.jsonl", [{"messages": one} for one in chats])
    data = load("a.jsonl", tokenizer := chat_tokenizer(), seq_len=50, validation=0.3)
    assert "2 of the 4 chats" in data.notes[0] and "1 of those are left out" in data.notes[0]
    batch = collate([*data.training, *data.validation])
    answers = [labelled({"labels": row}, tokenizer) for row in batch["labels"]]
    assert answers == ["b<|end|>\n", "d<|end|>\n", "e" * 30] and data.sample_tokens == 23
    packed = collate(list(load("a.jsonl", tokenizer, seq_len=50, position_ids=True).training))
    assert packed["position_ids"].tolist() == [[*range(23), *range(23), *range(4)], [*range(50)]]
    with pytest.raises(ntp.UsageError, match=r"No chat is left.*Raise data\.seq_len"):
        load("a.jsonl", tokenizer, seq_len=9)
    with pytest.raises(ntp.UsageError, match="no chat template"):
        load("a.jsonl")


def test_packed_documents_count_their_own_positions():
    write_lines("a.jsonl", [{"text": text} for text in ("a\nb", "cdefg", "h")])
    tokenizer = chat_tokenizer()
    ids = tokenizer.encode("a\nb<|stop|>cdefg<|stop|>h<|stop|>")
    np.array(ids, "uint16").tofile("a.bin")
    for name, its in (("a.jsonl", None), ("a.jsonl", tokenizer), ("a.bin", tokenizer)):
        plain = collate(list(load(name, its, seq_len=6).training))
        batch = collate(list(load(name, its, seq_len=6, position_ids=True).training))
        assert batch["position_ids"].tolist() == [[0, 1, 2, 3, 0, 1], [0, 1, 2, 3, 0, 1]]
        assert list(plain) == ["input_ids", "labels"]
        assert plain["labels"].equal(plain["input_ids"]) and plain["labels"].equal(
            batch["input_ids"]
        )
        expected = plain["labels"].masked_fill(batch["position_ids"] == 0, -100)
        assert batch["labels"][:, 1:].equal(expected[:, 1:])


def test_a_mixture_keeps_its_weights_and_passes_over_each_source():
    sources = [[(name, n) for n in range(size)] for name, size in (("a", 50), ("b", 7), ("c", 9))]
    mixture = Mixture(sources, [0.6, 0.3, 0.1], 0)
    for start in (0, 12_345, 10**12):
        counts = Counter(mixture[index][0] for index in range(start, start + 100))
        assert [counts[name] for name in "abc"] == pytest.approx([60, 30, 10], abs=1)
    drawn = [sample for index in range(100) if (sample := mixture[index])[0] == "b"]
    assert sorted(drawn[:7]) == sorted(drawn[7:14]) == sources[1] and drawn[:7] != drawn[7:14]


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({"steps": 3}, [4, 4, 4]),
        ({"epochs": 2}, [4, 4, 2, 4, 4, 2]),
        ({"epochs": 1.3}, [4, 4, 2, 3]),
        ({"tokens": 64}, [4, 4]),
        ({"tokens": 65}, [4, 4, 4]),
        ({"tokens": 65, "ramp_steps": 3}, [1, 2, 3, 4]),
        ({"epochs": 1, "ramp_steps": 2, "first_batch": 2}, [2, 3, 4, 1]),
    ],
)
def test_budgets(settings, sizes):
    budget = Budget(LoopConfig(global_batch=4, **settings), 10, Fraction(8))
    assert [budget.at(step) for step in range(budget.steps)] == sizes


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("train.epochs=1 train.tokens=1e3", "null with train.epochs"),
        ("train.epochs=1 train.steps=100", "left out with train.epochs"),
        ("data.path=[a,b] data.weights=[1]", "each of the 2 entries"),
        ("data.path=[a,b] data.weights=[1,-1]", "0 or more"),
        ("train.first_batch=4", "train.ramp_steps"),
    ],
)
def test_bad_settings(overrides, words):
    with pytest.raises(ntp.UsageError, match=words):
        Recipe().configure(overrides.split())


def test_an_epoch_of_chats_and_parquet_through_a_kill_is_one_processs():
    chat_tokenizer().save_pretrained("tokenizer")
    write_lines("chats.jsonl", [{"messages": one} for one in sums(14)])
    pq.write_table(pa.table({"text": ["x" * 63] * 10}), "text.parquet")
    run = command(
        *("-m", "ntp", "train", "run.dir=run", *shape(1, 2), inject((0, 1, "commit"))),
        *("data.path=[chats.jsonl,text.parquet,unused]", "data.weights=[3,1,0]"),
        *("data.tokenizer=tokenizer", "data.validation=0.1", "train.epochs=1"),
        *("train.global_batch=8", "train.first_batch=4", "train.ramp_steps=2"),
        *("train.verify=true", "model.dtype=float64", "model.layers=1"),
    ).succeeded(1)
    assert [event["samples"] for event in run.events("step")] == [4, 6, 8, 4]
    assert "differ from one plain process's" in run.output and "validation loss" in run.output


def test_the_example_of_chat_fine_tuning_through_a_kill():
    (tokenizer := chat_tokenizer()).save_pretrained("model")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, vocab_size=259, num_attention_heads=2)
    torch.manual_seed(0)
    (model := transformers.LlamaForCausalLM(config)).save_pretrained("model")
    write_lines("chats.jsonl", [{"messages": one} for one in sums(20)])
    settings = "run.dir=run", *shape(1, 2), "loader.shuffle_window=1", inject((0, 1, "commit"))
    example = ROOT / "docs/examples/chat.py"
    run = command(example, "model", "chats.jsonl", "tuned", *settings).succeeded(1)
    assert [event["samples"] for event in run.events("step")] == [8, 8, 4]

    samples = list(load("chats.jsonl", tokenizer).training)  # as `ntp train` labels them
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for start, event in zip((0, 8, 16), run.events("step"), strict=True):
        (loss := model(**collate(samples[start : start + 8])).loss).backward()
        assert event["loss"] == pytest.approx(loss.item(), rel=1e-5)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(load_file("tuned/model.safetensors"), model.state_dict())


@pytest.mark.soak
def test_packed_chats_and_text_on_stages_through_a_kill():
    chat_tokenizer().save_pretrained("tokenizer")
    write_lines("chats.jsonl", [{"messages": one} for one in sums(30)])
    write_lines("text.jsonl", [{"text": "x" * n} for n in range(1, 30)])
    run = command(
        *("-m", "ntp", "train", "run.dir=run", *shape(1, 2, 2), inject((1, 1, "commit"))),
        *("data.path=[chats.jsonl,text.jsonl]", "data.tokenizer=tokenizer", "train.tokens=1e3"),
        *("data.position_ids=true", "train.global_batch=6", "train.micro_batch=2"),
        *("train.verify=true", "model.dtype=float64", "layout.sequence_parallel=true"),
    ).succeeded(1)
    assert len(run.events("step")) == 3 and "differ from one plain process's" in run.output


@pytest.mark.soak
@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_no_damaged_byte_of_a_table_gives_a_traceback(name):
    WRITERS[name](name)
    whole, refused = Path(name).read_bytes(), 0
    for place in range(len(whole)):
        Path(name).write_bytes(whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :])
        try:
            list(passages(Path(name), "text", lambda _: None))
        except ntp.UsageError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("template", "labelled"),
    [
        (
            "{% for m in messages %}<|start|>{{ m.role[0] }}{{ m.content }}{% endfor %}",
            "A<|start|>C",
        ),
        (
            "{% for m in messages %}<|start|>{{ m.role[0] }}{{ m.content }}"
            "{{ '<|stop|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}",
            "A<|end|>C<|stop|>",
        ),
    ],
    ids=["closed by the next role", "the last turn is closed otherwise"],
)
def test_each_turn_has_its_closing_token_unless_its_weight_is_0(template, labelled):
    tokenizer = chat_tokenizer(template + "{{ '<|start|>a' * add_generation_prompt }}")
    messages = chat("1111", "A", "2222", "B", "3333", "C")
    messages[3]["weight"] = 0
    ids, mask = Template(tokenizer, "file").encode(parse_chat(messages, None, "line 1"))
    assert tokenizer.decode(np.array(ids)[mask]) == labelled
