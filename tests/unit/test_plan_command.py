"""`ntp plan`, and the models that it reads without building them."""

import contextlib
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

import ntp
from ntp.cli.main import main
from ntp.config.gpus import GPUS
from ntp.config.loading import load
from ntp.config.settings import Config, LayoutConfig
from ntp.errors import UsageError
from ntp.layout.grid import Grid
from ntp.parallel.checked import checked_plan
from ntp.parallel.model import ShardedModel
from ntp.parallel.plans.families import TESTED
from ntp.recipe.models import BuiltIn
from ntp.recipe.settings import TrainConfig
from ntp.recipe.sources import Sources
from ntp.sim.catalogue import MODELS, find_model, from_config
from ntp.sim.search import SAVINGS
from ntp.sim.sizing import Workload, need_bytes, planner_for
from ntp.state.live.holdings import Holdings
from ntp.state.live.optimizer import ShardedOptimizer
from tests.support import derived, families
from tests.support.together import Lone

CPU = torch.device("cpu")
LLAMA = {
    "model_type": "llama",
    **{"vocab_size": 768, "hidden_size": 64, "intermediate_size": 192},
    **{"num_hidden_layers": 3, "num_attention_heads": 12, "head_dim": 8},
}


def sharded(build, tp, stages=1):
    with torch.device("meta"):
        return ShardedModel(build(), None, Grid(2, tp, stages), torch.device("meta"))


def assert_is_the_runtimes(model, real, dtype):
    grid = real.geometry.grid
    geometry = model.geometry(grid)
    assert (geometry.spaces, geometry.work) == (real.geometry.spaces, real.geometry.work)
    assert model.params == sum(p.numel() for p in real.module.parameters())
    real.shard(geometry.stages[-1].home[0])
    trainer = ShardedOptimizer(real, torch.optim.AdamW([{"params": []}]), None, {})
    trainer._traits[0].states_per_element = 2
    ours, theirs = model.memory(geometry, dtype, 1e9), Holdings(trainer).memory(10**9, 32 << 20)
    assert ours.item_bytes == theirs.item_bytes
    assert ours == theirs or (grid.stages > 1 and ours.transfer_bytes >= theirs.transfer_bytes)


def plan(capsys, *words):
    main(["plan", *words, "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("family", TESTED)
@pytest.mark.parametrize("sparse", [False, True], ids=["as saved, in stages", "keys left out"])
def test_spaces_and_memory_are_the_runtimes(family, sparse):
    sizes = {"vocab_size": 9} if sparse else {"vocab_size": 4099, "num_hidden_layers": 2}
    saved = json.loads(families.config(family, **sizes).to_json_string())
    if sparse:
        optional = ("num_key_value_heads", "head_dim", "tie_word_embeddings", "attention_bias")
        optional += ("mlp_bias", "n_inner", "n_positions", "n_shared_experts", "use_qk_norm")
        saved = {key: value for key, value in saved.items() if key not in optional}
        saved |= {} if family == "gpt2" else {"hidden_size": 128, "num_attention_heads": 64}
    config, dtype = transformers.AutoConfig.for_model(**saved), "bfloat16" if sparse else "float32"
    build = transformers.AutoModelForCausalLM.from_config
    real = sharded(lambda: build(config).to(getattr(torch, dtype)), 3, 1 if sparse else 2)
    assert_is_the_runtimes(from_config(saved), real, dtype)


@pytest.mark.parametrize(
    ("family", "stages", "lora"),
    [
        ("minicpm3", 2, 3),  # with latent attention
        ("qwen3_next", 2, 0),
        *(
            pytest.param(x, s, 0, marks=pytest.mark.soak)
            for x in derived.TEXT
            for s in (1, 2)
            if (x, s) != ("qwen3_next", 2)
        ),
    ],
)
def test_a_derived_familys_spaces_are_the_runtimes(family, stages, lora):
    config = derived.config(family)
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
        linear = [name for name, x in module.model.named_modules() if type(x) is torch.nn.Linear]
        module = (
            families.with_lora(module, "|".join(f"model.{x}" for x in linear)) if lora else module
        )
    real = ShardedModel(module, checked_plan(module), Grid(2, 3, stages), torch.device("meta"))
    model = replace(from_config(json.loads(config.to_json_string())), lora=lora)
    geometry = model.geometry(real.geometry.grid)
    assert (geometry.spaces, geometry.work) == (
        real.geometry.spaces,
        pytest.approx(real.geometry.work),
    )
    assert model.params == sum(p.numel() for p in module.parameters())


def test_a_nested_config_with_defaults_left_out(capsys):
    text = {"hidden_size": 640, "intermediate_size": 2560, "num_hidden_layers": 2}
    vision = {"num_hidden_layers": 1, "vision_use_head": False}
    nested = {"model_type": "gemma3", "text_config": text, "vision_config": vision}
    Path("config.json").write_text(json.dumps(nested))
    Path("text.json").write_text(json.dumps(text | {"model_type": "gemma3_text"}))
    with torch.device("meta"):
        whole = transformers.Gemma3ForConditionalGeneration(
            transformers.AutoConfig.from_pretrained(".")
        )
    both, alone = (plan(capsys, name, "--seq-len", "64") for name in (".", "text.json"))
    assert both["columns"] == alone["columns"]
    assert both["params"] == whole.model.language_model.num_parameters()
    assert both["params"] + both["params_beside"] == whole.num_parameters()


@pytest.mark.parametrize(("family", "stages"), [("llama", 3), ("phi3", 1)])
def test_adapters_are_the_runtimes(family, stages):
    config = families.config(family, num_hidden_layers=4)
    build = transformers.AutoModelForCausalLM.from_config
    real = sharded(lambda: families.with_lora(build(config).bfloat16()), 3, stages)
    model = replace(from_config(json.loads(config.to_json_string())), lora=3)
    assert_is_the_runtimes(model, real, "bfloat16")


@pytest.mark.parametrize(("split", "selective"), [(0, 0), (1, 0), (0, 1), (1, 1)])
@pytest.mark.parametrize(("dtype", "rank"), [("float32", 0), ("bfloat16", 0), ("bfloat16", 3)])
def test_a_layers_activations_are_what_autograd_saves(dtype, rank, split, selective):
    """In a worker whose query heads need their own copies of K and V."""
    sizes = LLAMA | {"hidden_size": 48, "num_key_value_heads": 3}
    config = transformers.AutoConfig.for_model(**sizes, use_cache=False)
    module = transformers.AutoModelForCausalLM.from_config(config).to(getattr(torch, dtype))
    wrapped = families.with_lora(module) if rank else module
    real = ShardedModel(wrapped, None, Grid(2, 2), CPU, sequence_parallel=split)
    real.shard(real.geometry.home[0])
    saved, totals = {}, []
    weights = {p.untyped_storage().data_ptr() for p in module.parameters()}

    def note(tensor):
        if tensor.is_floating_point() and tensor.untyped_storage().data_ptr() not in weights:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    for layer in real.layers:
        layer.module.register_forward_hook(lambda *_: totals.append(sum(saved.values())))
    with (
        real.context.bound(Lone(0, 2)),
        torch.autograd.graph.saved_tensors_hooks(note, lambda x: x),
        ntp.selective_recomputation() if selective else contextlib.nullcontext(),
    ):
        module(input_ids=torch.zeros(2, 5, dtype=torch.long))

    def counted(layers):
        model = replace(from_config(config.to_dict()), layers=layers, lora=rank)
        work = Workload(model, GPUS["h100"], dtype, seq_len=500, micro_batch=2)
        work = replace(work, sequence_parallel=split, selective_recomputation=selective)
        planner = planner_for(work, Config(layout=LayoutConfig(2, 2)))
        state = planner.geometry.measure(planner.geometry.home[0], planner.memory.item_bytes)
        return need_bytes(planner) - state - planner.memory.activations[0].whole_bytes

    assert counted(3) - counted(2) == 100 * (totals[2] - totals[1])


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


def test_activations_count_and_follow_the_flags(capsys):
    def fullest(flags):
        columns = plan(capsys, *f"small --tp 2 {flags}".split())["columns"]
        return [columns[0][key] for key in ("memory_bytes", "activation_bytes")]

    (state, none), (memory, one) = fullest(""), fullest("--seq-len 4096")
    assert none == 0 and memory == state + one
    assert fullest("--seq-len 4096 --micro-batch 3")[1] == pytest.approx(3 * one, rel=0.01)
    assert one / 4 < fullest("--seq-len 4096 --checkpointing")[1] < one / 2
    split = fullest("--seq-len 4096 --sequence-parallel")[1]
    both = fullest("--seq-len 4096 --sequence-parallel --selective-recomputation")[1]
    assert one / 2 < split < 0.85 * one and split / 2 < both < 0.85 * split
    # The first of 4 stages holds 4 micro-batches of a layer each, if the batch has so many.
    assert one < fullest("--seq-len 4096 --stages 4")[1] < 1.1 * one
    assert fullest("--seq-len 4096 --stages 4 --local-batch 1")[1] < 0.6 * one
    assert state / 4 > fullest("--lora")[0] > fullest("--lora 4")[0] > state / 9


def test_losses_in_different_stages_are_packed(capsys):
    words = "small --tp 4 --stages 2 --lose 1,13 --batch-policy shrink"
    result = plan(capsys, *words.split())
    assert sorted(result["stage_degrees"]) == [[3, 3], [4, 4]]
    assert (result["stage_layers"], result["bubble"], result["fits"]) == ([2, 2], 1 / 8, True)
    (replica,) = result["damaged"]
    held = [(worker["worker"], worker["stage"]) for worker in replica["workers"]]
    assert held == [(0, 0), (2, 0), (3, 0), (12, 1), (14, 1), (15, 1)]
    slower = (replica["samples"] + 1) * replica["cost"] / (8 + 1)
    assert result["throughput"]["ntp"] == pytest.approx(13 / 16 / max(1, slower), rel=0.01)
    assert result["throughput"]["drop"] == 0.5


@pytest.fixture
def wide():
    """A model of 34B parameters in few layers, which is quick to plan."""
    sizes = {"hidden_size": 16_384, "intermediate_size": 65_536, "num_hidden_layers": 8}
    Path("config.json").write_text(
        json.dumps(LLAMA | sizes | {"num_attention_heads": 128, "head_dim": 128})
    )
    return "."


def test_fits_tells_of_the_healthy_job_and_of_the_damaged_one(capsys, wide):
    healthy, short = plan(capsys, wide), plan(capsys, wide, "--lose", "3")
    assert (healthy["fits"], short["fits"], short["degrees"]) == (True, False, [0, 8])
    assert short["healthy_bytes"] < short["limit_bytes"] < short["need_bytes"]
    never = plan(capsys, wide, "--seq-len", "8192")
    assert (never["fits"], never["degrees"], never["throughput"]["ntp"]) == (False, [0, 0], 0)


@pytest.mark.parametrize("output", [[], ["--json"]])
@pytest.mark.parametrize(
    ("flags", "complaint"), [("--tp 2", "does not fit"), ("--lose 3,11", "The job would stop")]
)
def test_a_job_that_cannot_run_keeps_its_exit_status(capsys, wide, flags, complaint, output):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", wide, *flags.split(), *output])
    out, err = capsys.readouterr()
    assert complaint in err
    assert json.loads(out)["fits"] is False if output else not out


@pytest.mark.parametrize("flags", ["--stages 1 --tp 2", "--tp 4 --seq-len 32768", "--lose 0-2"])
def test_following_the_advice_ends_it(capsys, wide, flags):
    options = plan(capsys, wide, *flags.split())["advice"].split(" short with ")[1][:-1]
    for option in options.split(", or with "):
        assert plan(capsys, wide, *flags.split(), *option.split(), "--lose", "2")["fits"]


def test_a_search_finds_layouts_that_fit_without_any_one_gpu(capsys, wide):
    words = [wide, "--gpu", "h200", "--seq-len", "8192"]
    layouts = plan(capsys, *words, "--gpus", "16")["layouts"]
    shapes = [(x["replicas"], x["stages"], x["tp"], [y for y in SAVINGS if x[y]]) for x in layouts]
    assert (shapes[0], shapes[-1]) == ((2, 1, 8, []), (1, 8, 2, list(SAVINGS[:2])))
    assert [x["speed"] for x in layouts] == sorted((x["speed"] for x in layouts), reverse=True)
    for replicas, stages, tp, savings in shapes:
        assert replicas * stages * tp == 16
        work = Workload(
            find_model(wide), GPUS["h200"], seq_len=8192, **dict.fromkeys(savings, True)
        )
        planner = planner_for(work, Config(layout=LayoutConfig(replicas, tp, stages=stages)))
        for column in range(tp):
            assert need_bytes(planner, range(column, 16, tp)) <= GPUS["h200"].memory_bytes
    way_out = plan(capsys, wide, "--gpus", "8")["advice"].split(" with ")[1][:-1]
    assert plan(capsys, wide, *way_out.split())["fits"]


@pytest.mark.parametrize(
    ("words", "line"),
    [
        ("tiny", "No worker is lost"),
        ("tiny --lose 11", "Replica 1 goes on at degree 7"),
        ("tiny --lose 0-4", "Replica 0 is parked: it has too few workers"),
        ("qwen2.5-32b --lose 0,1", "Replica 0 is parked: it has too little memory"),
        ("tiny --stages 2 --seq-len 64 --lose 11", "Replica 0 goes on at degrees 8, 7"),
        ("tiny --gpus 8 --tp 4", "--replicas 2 --stages 1 --tp 4"),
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
        ("tiny --stages 3", "Give --stages 2 or less"),
        ("tiny --seq-len 0", "--seq-len 0 is not valid"),
        ("tiny --seq-len 16000000 --micro-batch 999", "No degree or count of stages helps"),
        ("tiny --gpus 7", "No layout has just 7 GPUs"),
        ("tiny --gpus 8 --lose 1", "Leave out --lose"),
        ("tiny --stages 2 --lose 8-15,24-31", "No worker is left to train stage 1"),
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
        (json.dumps(LLAMA | {"model_type": "llama9"}), "transformers .* does not know"),
        (json.dumps(LLAMA | {"model_type": "t5"}), "no causal language model"),
        (json.dumps({"model_type": "olmo2", "hidden_size": "64"}), "transformers refuses it"),
        (
            json.dumps({"model_type": "llava", "text_config": {"num_hidden_layers": 10**9}}),
            "to 512",
        ),
        (json.dumps(LLAMA | {"num_hidden_layers": 10**9}), "1 to 512"),
        (json.dumps(LLAMA | {"hidden_size": "64"}), "hidden_size is '64'"),
        (json.dumps(LLAMA | {"mlp_bias": "false"}), "true or false"),
        (json.dumps(LLAMA | {"num_key_value_heads": 5}), "no multiple"),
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


def test_two_copies_of_the_state_are_counted_and_searched(capsys):
    job = ["llama3-70b", "--stages", "2", "--replicas", "8", "--lose", "3"]
    every, two = plan(capsys, *job), plan(capsys, *job, "--state-copies", "2")
    assert two["fits"] and not every["fits"] and not two["restored"]
    assert two["healthy_bytes"] / every["healthy_bytes"] == pytest.approx(9 / 18, rel=0.04)
    assert two["need_bytes"] >= 0.99 * two["damaged"][0]["peak_bytes"] > two["healthy_bytes"]
    lost = two["columns"][3]["params"]
    assert two["moved_bytes"] == pytest.approx((2 + 12 * 2 / 8) * lost, rel=0.2)
    assert plan(capsys, *job, "--state-copies", "1")["restored"]
    fastest = plan(capsys, "llama3-70b", "--gpus", "128", "--stages", "2", "--tp", "8")["layouts"]
    assert [layout["state_copies"] for layout in fastest] == [2]
