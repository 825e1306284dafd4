"""Families whose plans are derived: they train exactly, and nothing is split on a guess."""

import functools
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import default_collate

import ntp
from ntp.layout.grid import Grid
from ntp.parallel import checked
from ntp.parallel.checked import checked_plan
from ntp.parallel.model import ShardedModel
from ntp.parallel.plans.families import TESTED
from tests.support import derived, families, order, together
from tests.support.launching import command, inject, read_warnings, shape
from tests.support.parity import Case

soak = pytest.mark.soak
CPU = torch.device("cpu")
ALL = [*derived.TEXT, *derived.WITH_IMAGES]
SPLIT = "layout.sequence_parallel=true"
LAYOUTS = {
    "plain": shape(2, 4),
    "split": [*shape(2, 3), SPLIT],
    "stages": shape(2, 2, 2),
    "both": [*shape(2, 3, 2), SPLIT],
}
USUAL = {("olmo2", "split"), ("gemma3", "stages")}


def batch_of(family):
    return default_collate(derived.samples(family)[:3])


def split_modules(plan):
    return {x.module for x in plan if isinstance(x, ntp.Attention | ntp.MLP | ntp.Experts)}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param(*x, marks=[] if x in USUAL else soak)
        for x in ((f, y) for f in ALL for y in LAYOUTS)
    ],
)
def test_through_a_lost_worker(family, layout):
    returns = (2,) * (layout == "plain")
    case = Case(
        derived.builder(family), derived.samples(family), steps=2 + len(returns), regrown_by=returns
    )
    fault = inject((1, 1, "backward")), "sync.bucket_bytes=1000", "layout.min_tp=1"
    run = case.check(*LAYOUTS[layout], *fault, faults=1, setup=order.install)
    order.assert_one_order()
    (notice,) = (x for x in read_warnings(run.dir) if "bubble" not in x)
    assert "stay replicated" in notice and "is not split" not in notice
    assert ("model.vision_tower (" in notice) == (family in derived.WITH_IMAGES)
    assert len((run.dir / checked.FILE_NAME).read_text().split("\n")) == 2, "one worker checks"


@pytest.mark.parametrize(
    "family",
    [
        x
        if x in ("deepseek_v3", "gpt_oss", "llama4_text", "qwen3_next")
        else pytest.param(x, marks=soak)
        for x in ALL
    ],
)
def test_every_large_tensor_is_split_and_exact(family):
    model, batch = derived.builder(family)(), batch_of(family)
    plan = checked_plan(model)
    workers, _ = together.check(model, lambda x: x(**batch).loss, 4, plan, sequence_parallel=True)
    whole = [entry for entry in workers[0].parameters if not entry.placement.segments]
    small = r"norm|bias|router|\.gate\.|expert_gate|_a_proj|vision_tower|projector"
    assert [entry.name for entry in whole if not re.search(small, entry.name)] == []


@soak
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["olmo2", "gpt_oss", "qwen3_next", "llama4_text", "cohere"])
def test_checkpointing(family, reentrant):
    model, batch = derived.builder(family, use_cache=False)(), batch_of(family)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    together.check(model, lambda x: x(**batch).loss, 3, checked_plan(model))


@pytest.mark.parametrize("family", ["olmo2", pytest.param("deepseek_v3", marks=soak)])
def test_adapters_where_a_worker_has_no_head(family):
    """Its queries need no gradient in the first layer, while its peers' do."""
    model = derived.builder(family, num_attention_heads=2, num_key_value_heads=2)()
    model = families.randomized(families.with_lora(model, r".*\.(q|k|q_a|q_b|kv_b)_proj"))
    batch = batch_of(family)
    together.check(model, lambda x: x(**batch).loss, 3, checked_plan(model))


@pytest.mark.parametrize("family", ["granite", "llama"])
def test_a_block_that_the_script_has_changed_is_checked_and_left_whole(family):
    model = derived.builder(family)()

    class Mixing(type(model.model.layers[0].mlp)):
        def forward(self, x):
            return self.down_proj(self.gate_proj(x).softmax(-1) * self.up_proj(x))

    model.model.layers[1].mlp.__class__ = Mixing
    plan = checked_plan(model)
    assert {"model.layers.0.mlp", "model.layers.1.mlp"} & split_modules(plan) == {
        "model.layers.0.mlp"
    }
    notices, batch = [], batch_of(family)
    together.check(model, lambda x: x(**batch).loss, 3, plan, warn=notices.append)
    whole = sum(x.nbytes for n, x in model.named_parameters() if re.search(r"norm|1\.mlp", n))
    assert f" {whole:,} bytes stay" in notices[0]
    assert "mlp is not split: the output of model.layers.1.mlp differs" in notices[0]


def normalized(mlp, x):
    return mlp.down_proj(nn.functional.normalize(mlp.gate_proj(x) * mlp.up_proj(x), dim=-1))


def timed(mlp, calls):
    original = mlp.forward
    mlp.forward = lambda x: calls.append(1) or original(x)
    mlp.up_proj.register_forward_hook(lambda *_: calls.append(1))


CHANGES = {
    "partial": lambda x, _: setattr(x, "forward", functools.partial(normalized, x)),
    "closure": lambda x, _: setattr(x, "forward", lambda hidden: normalized(x, hidden)),
    "hook": lambda x, _: x.down_proj.register_forward_pre_hook(lambda _, a: a[0].softmax(-1)),
    "activation": lambda x, _: setattr(x, "act_fn", nn.Sequential(nn.Softmax(-1))),
    "harmless": timed,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_one_late_block_is_checked(change):
    model, calls = derived.builder("llama", num_hidden_layers=4)(), []
    CHANGES[change](model.model.layers[3].mlp, calls)
    plan = checked_plan(model)
    assert plan.checked and not calls and "model.layers.2.mlp" in split_modules(plan)
    assert ("model.layers.3.mlp" in split_modules(plan)) == (change == "harmless")


def test_an_attention_function_of_the_scripts_is_checked(monkeypatch):
    def sloped(module, query, *others, **options):
        slopes = torch.arange(query.shape[1])[:, None, None]
        return sdpa(module, query * slopes, *others, **options)

    sdpa = transformers.AttentionInterface()["sdpa"]
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sloped", sloped)
    plan = checked_plan(derived.builder("llama", attn_implementation="sloped")())
    assert "differs" in plan.left_whole["model.layers.*.self_attn"]


def test_a_block_with_a_parameter_that_its_config_lacks_is_left_whole():
    model = derived.builder("llama")()
    model.model.layers[1].self_attn.scales = nn.Parameter(torch.ones(10))
    plan = checked_plan(model)
    assert "model.layers.1.self_attn" not in split_modules(plan)
    assert "cannot be checked" in plan.left_whole["model.layers.*.self_attn"]


@soak
def test_layers_that_use_the_heads_of_an_earlier_one_are_left_whole():
    sizes = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 4}
    sizes |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
    model = derived.builder("gemma4_text", vocab_size_per_layer_input=67, **sizes)()
    assert split_modules(checked_plan(model)) == {f"model.layers.{i}.mlp" for i in range(4)}


def test_a_verdict_is_read_back_for_that_config_alone(monkeypatch):
    model = derived.builder("smollm3")()
    state = torch.get_rng_state()
    first = checked_plan(model, folder=Path())
    assert torch.equal(state, torch.get_rng_state())
    with Path(checked.FILE_NAME).open("a") as file:
        file.write('\n{"torn')
    monkeypatch.setattr(checked, "shrunken", lambda *_: 1 / 0)
    assert split_modules(checked_plan(model, folder=Path())) == split_modules(first)
    with pytest.raises(ntp.UsageError, match=r"cannot check one.*ZeroDivisionError"):
        checked_plan(derived.builder("smollm3", attention_bias=True)(), folder=Path())
    for family in TESTED:  # the suite has checked those
        plan = checked_plan(families.builder(family)())
        assert not (plan.checked or plan.notice)


@soak
def test_layers_that_loop_are_refused_for_stages_by_name():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.HrmTextConfig())
    with pytest.raises(ntp.UsageError, match=r"stages=2 .* HrmText.*does not run just once"):
        ShardedModel(model, checked_plan(model), Grid(1, 2, 2), CPU)


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("gpt_oss", "sinks. It has a part for each head: name sinks in `per_head`"),
        ("olmo2", "spans all heads: if it is an RMS norm, name q_norm in `full_norms`"),
        ("qwen3_moe", "name q_norm in `shared`"),
    ],
)
def test_a_plans_error_names_the_obstacle(family, words):
    plan = [ntp.Attention("model.layers.*.self_attn")]
    with pytest.raises(ntp.UsageError, match=words) as error:
        ShardedModel(derived.builder(family)(), plan, Grid(1, 2), CPU)
    assert "peft" not in str(error.value)


def test_the_plan_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/plans.md").read_text()
    code = page.partition("## A transformers model")[2].split("```")[1].removeprefix("python")
    names = {"ntp": ntp, "small": derived.builder("gpt_oss")(), "batch": batch_of("gpt_oss")}
    exec(code.replace("batch)", "batch, degrees=[3])"), names)
    assert len(names["PLAN"]) == 4


@pytest.mark.parametrize(
    "family", [x if x == "llava" else pytest.param(x, marks=soak) for x in ALL]
)
def test_weights_as_transformers_saves_them_and_the_models_own_init(family):
    build = derived.builder(family, torch.float32)
    (model := build()).save_pretrained("saved")
    plan = checked_plan(model)
    merged, _ = families.filled(build, 3, "saved", plan=plan)
    torch.testing.assert_close(
        merged, {n: x.double() for n, x in model.state_dict().items() if n in merged}
    )
    assert all(
        x.isfinite().all() for x in families.filled(build, 1, init=True, plan=plan)[0].values()
    )


@soak
@pytest.mark.parametrize("family", ["llava", "gemma3", "gpt_oss"])
def test_ntp_train_and_export(family):
    model = derived.builder(family, torch.float32)()
    model.save_pretrained("base")
    families.tokenizer().save_pretrained("base")
    Path("text.txt").write_text("w1 w2 w3 " * 99)
    settings = ["model.name=base", "data.path=text.txt", "data.seq_len=8", "train.steps=2"]
    train = "-m", "ntp", "train", *shape(1, 3), *settings
    command(*train, "run.dir=run", "model.attention=eager", "data.position_ids=true").succeeded()
    command("-m", "ntp", "export", "run", "out").succeeded()
    before = model.state_dict()
    for folder in ("run/model", "out"):
        after, info = type(model).from_pretrained(folder, output_loading_info=True)
        assert not info["missing_keys"] and not info["unexpected_keys"]
        changed = {n for n, x in after.state_dict().items() if not torch.equal(x, before[n])}
        assert changed == {n for n in before if not re.search("vision_tower|projector", n)}
    assert (
        load_file("run/model/model.safetensors").keys()
        == load_file("base/model.safetensors").keys()
    )
    for attention, words in (("flex_attention", "only on GPUs"), ("fast", "cannot be used")):
        command(*train, "run.dir=no", f"model.attention={attention}", folder="no").refused(words)
