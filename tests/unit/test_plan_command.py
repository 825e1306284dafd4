"""`ntp plan`, and the models that it reads without building them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from ntp.cli.main import main
from ntp.config.loading import load
from ntp.errors import UsageError
from ntp.layout.grid import Grid
from ntp.parallel.model import ShardedModel
from ntp.parallel.plans.families import FAMILIES
from ntp.recipe.models import BuiltIn
from ntp.recipe.settings import TrainConfig
from ntp.recipe.sources import Sources
from ntp.sim.catalogue import MODELS, find_model, from_config
from ntp.state.live.holdings import Holdings
from ntp.state.live.optimizer import ShardedOptimizer
from tests.support import families

LLAMA = {
    "model_type": "llama",
    **{"vocab_size": 768, "hidden_size": 64, "intermediate_size": 192},
    **{"num_hidden_layers": 3, "num_attention_heads": 12, "head_dim": 8},
}


def sharded(build, tp):
    with torch.device("meta"):
        return ShardedModel(build(), None, Grid(2, tp), torch.device("meta"))


def plan(capsys, *words):
    main(["plan", *words, "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("sparse", [False, True], ids=["as saved", "keys left out"])
def test_spaces_and_memory_are_the_runtimes(family, sparse):
    saved = json.loads(families.config(family, vocab_size=9 if sparse else 4099).to_json_string())
    if sparse:
        optional = ("num_key_value_heads", "head_dim", "tie_word_embeddings", "attention_bias")
        optional += ("mlp_bias", "n_inner", "n_positions", "n_shared_experts", "use_qk_norm")
        saved = {key: value for key, value in saved.items() if key not in optional}
        saved |= {} if family == "gpt2" else {"hidden_size": 128, "num_attention_heads": 64}
    config, dtype = transformers.AutoConfig.for_model(**saved), "bfloat16" if sparse else "float32"
    build = transformers.AutoModelForCausalLM.from_config
    real, model = sharded(lambda: build(config).to(getattr(torch, dtype)), 3), from_config(saved)
    assert model.spaces(3) == real.geometry.spaces
    assert model.params == sum(p.numel() for p in real.module.parameters())
    real.shard(real.geometry.home[0])
    trainer = ShardedOptimizer(real, torch.optim.AdamW([{"params": []}]), None, {})
    trainer.states_per_element = 2
    assert model.memory(real.geometry, dtype, 1e9) == Holdings(trainer).memory(10**9, 32 << 20)


def test_presets_are_the_models_that_they_name():
    for name in ("tiny", "small", "1b"):
        built_in = BuiltIn(load(TrainConfig, [f"model={name}"], "train"), Sources(None))
        assert MODELS[name].spaces(7) == sharded(built_in.build, 7).geometry.spaces
    published = {"llama3-8b": 8_030_261_248, "llama3-70b": 70_553_706_496}
    assert {name: MODELS[name].params for name in published} == published
    assert MODELS["paper-480b"].params == pytest.approx(480e9, rel=0.002)


def test_a_plan_moves_the_lost_shard_and_prices_it(capsys):
    Path("config.json").write_text(json.dumps(LLAMA, indent=1), "utf-8-sig", newline="\r\n")
    result = plan(capsys, ".", "--tp", "4", "--lose", "5", "--dtype", "float32")
    (replica,), (_, column, *_) = result["damaged"], result["columns"]
    assert (result["degrees"], result["samples"], result["restored"]) == ([4, 3], [9, 7], False)
    assert result["moved_bytes"] == 12 * (column["params"] - 7 * 64)
    for space in find_model(".").spaces(4)[1:]:
        held = [i for w in replica["workers"] for s in w["holds"][space.name] for i in range(*s)]
        assert sorted(held) == list(range(space.size))
    assert [w["memory_bytes"] / w["params"] for w in replica["workers"]] == [16] * 3
    assert replica["cost"] == pytest.approx(4 / 3, rel=0.002)
    assert replica["power_to_hide"] ** 0.63 == pytest.approx(replica["cost"])
    assert replica["power_requested"] == 1.3
    rates = result["throughput"]
    assert rates["ntp"] == pytest.approx(8 / (7 * replica["cost"]))
    assert rates["drop"] == 0.5 < rates["ntp"] < rates["boost"] < rates["full_boost"] == 1


def test_a_transfer_takes_the_link_between_the_replicas(capsys):
    across = plan(capsys, "1b", "--lose", "3")
    assert across["transfer_s"] == pytest.approx(across["moved_bytes"] / 50e9, rel=0.15)
    inside = plan(capsys, "1b", "--lose", "3", "--gpu", "GB200", "--tp", "8")
    assert inside["moved_bytes"] == across["moved_bytes"]
    assert inside["weights_s"] < inside["transfer_s"] < across["transfer_s"] / 10


@pytest.mark.parametrize(
    ("words", "line"),
    [
        ("tiny", "No worker is lost"),
        ("tiny --lose 11", "Replica 1 goes on at degree 7"),
        ("tiny --lose 0-4", "Replica 0 is parked: it has too few workers"),
        ("qwen2.5-32b --lose 0,1", "Replica 0 is parked: it has too little memory"),
        ("tiny --lose 3 --lose 11", "goes back to a snapshot"),
        ("tiny --replicas 7 --lose 0 9 18 27 36 45", "2 more damaged replicas"),
    ],
)
def test_the_text_says_what_happens(capsys, words, line):
    main(["plan", *words.split()])
    assert line in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("llama-9000", "is no preset"),
        ("llama3-70b", "does not fit: at degree 8"),
        ("tiny --tp 9", "does not fit a domain of 8"),
        ("tiny --lose 16", "no worker 16"),
        ("tiny --lose x", "does not name workers"),
        ("tiny --lose 0-15", "The job would stop"),
        ("tiny --replicas 0", "--replicas 0 is not valid"),
        ("tiny --power nan", "--power nan is not valid"),
    ],
)
def test_bad_flags(capsys, words, complaint):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *words.split()])
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("{", "not valid JSON"),
        ("[]", "its model_type is None"),
        pytest.param(" " * (2 << 20), "larger than 1 MiB", id="large"),
        (json.dumps(LLAMA | {"model_type": "bert"}), "ntp knows these: llama"),
        (json.dumps(LLAMA | {"num_hidden_layers": 10**9}), "1 to 512"),
        (json.dumps(LLAMA | {"hidden_size": "64"}), "hidden_size is '64'"),
        (json.dumps(LLAMA | {"mlp_bias": "false"}), "true or false"),
        (json.dumps(LLAMA | {"num_key_value_heads": 5}), "no multiple"),
        (json.dumps({"model_type": "llama"}), "hidden_size is missing"),
    ],
)
def test_bad_configs(text, complaint):
    Path("config.json").write_text(text)
    with pytest.raises(UsageError, match=complaint):
        find_model("config.json")


def test_help_plan_and_simulate_import_no_torch():
    script = """if True:
        import contextlib, sys
        from ntp.cli.main import main
        with contextlib.suppress(SystemExit):
            main(["--help"])
        assert not {"numpy", "ntp.sim"} & sys.modules.keys()
        main(["plan", "tiny", "--lose", "3"])
        main(["simulate", "h100", "--model", "tiny", "--runs", "2", "--plot", "out.png"])
        assert not {"torch", "transformers"} & sys.modules.keys()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")
