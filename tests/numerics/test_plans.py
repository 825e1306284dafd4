"""Plans for users' own modules, and the examples in the docs."""

import difflib
import re
import runpy
from dataclasses import replace

import datasets
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import ntp
from ntp.layout.grid import Grid
from ntp.parallel.model import ShardedModel
from tests.support import families
from tests.support.launching import ROOT, command, inject, shape
from tests.support.parity import tokens

EXAMPLES = ROOT / "docs/examples"
example = runpy.run_path(str(EXAMPLES / "own_module.py"))
Model, (VOCABULARY, LAYERS, ATTENTION, MLP) = example["Model"], example["PLAN"]
IDS = torch.arange(12).view(2, 6)


def test_the_worked_example():
    run = command(EXAMPLES / "own_module.py").succeeded()
    assert re.search(r"^9 \S+ \(3, [23]\)$", run.output, re.MULTILINE)
    assert "worker 4 lost" in run.output


def test_the_check_leaves_the_model_alone():
    model = Model()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    ntp.check_plan(model, [VOCABULARY, ATTENTION, MLP], IDS, gather_logits=True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model(IDS).isfinite()


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        ([replace(ATTENTION, resize=None)], r"layers\.0\.attention"),
        ([replace(ATTENTION, shared=())], r"how to split layers\.0\.attention\.query_norm"),
        ([replace(ATTENTION, head_dim="size")], "no attribute size"),
        ([replace(ATTENTION, head_dim=7)], "heads of size 7"),
        ([replace(ATTENTION, output="proj")], "It has: qkv, query_norm, out"),
        ([replace(MLP, module="blocks.*.mlp")], "matches no module"),
        ([replace(MLP, inputs="1")], "is a GELU"),
        ([MLP, MLP], "overlap"),
        ([MLP, LAYERS, LAYERS], "layer layers.0 twice"),
        ([MLP, ntp.Layers("layers.*.mlp.0")], r"lies inside layers\.0\.mlp"),
        ([MLP, LAYERS, ntp.Layers("layers.*.norms")], r"lies inside layers\.0\."),
        ([MLP, ntp.Layers("blocks.*")], "matches no module"),
        ([LAYERS], "at least one"),
        ([ntp.Experts("layers.0.mlp")], "stacked"),
        ([], "at least one"),
        ({"layers.*.mlp": "colwise"}, "A plan is a list"),
        (None, "no plan for Model"),
    ],
)
def test_a_bad_plan_is_named(plan, words):
    with pytest.raises(ntp.UsageError, match=words):
        ntp.check_plan(Model(), plan, IDS)


def layers_of(model, plan=None):
    sharded = ShardedModel(model, plan, Grid(1, 2), torch.device("cpu"), False)
    return {layer.name: layer.regions for layer in sharded.layers}


def test_a_layer_knows_its_regions_and_a_plan_needs_none():
    expected = {"layers.0": (1, 2), "layers.1": (3, 4)}
    assert layers_of(Model(), [MLP, LAYERS, ATTENTION, VOCABULARY]) == expected
    assert layers_of(Model(), [MLP, ATTENTION, VOCABULARY]) == {}


@pytest.mark.parametrize("family", families.OPTIONS)
def test_a_familys_layers_hold_all_regions_but_the_vocabularys(family):
    model = families.builder(family, num_hidden_layers=2)()
    first, second = layers_of(model).values()
    assert first + second == tuple(range(1, 1 + len(first + second))) and len(first) == 2


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize(
    ("mlp", "words"),
    [
        (lambda a, _, b: nn.Sequential(a, nn.Softmax(-1), b), r"output of layers\.1\.mlp differs"),
        (Residual, r"gradient of the input of layers\.1\.mlp differs"),
    ],
    ids=["not a sum over channels", "a residual inside the block"],
)
def test_the_check_names_the_first_module_that_differs(mlp, words):
    model = Model()
    model.layers[1].mlp = mlp(*model.layers[1].mlp)
    with pytest.raises(ntp.UsageError, match=words):
        ntp.check_plan(model, [VOCABULARY, ATTENTION, MLP], IDS)


def test_a_head_is_never_silently_a_shard():
    model = Model()
    model.head.weight = model.embedding.weight
    with pytest.raises(ntp.UsageError, match=r"head\.weight is tied"):
        ntp.check_plan(model, [ntp.Vocabulary("embedding")], IDS)
    model.loss_function = lambda logits, ids: logits.logsumexp(-1).mean()
    with pytest.raises(ntp.UsageError, match="gather_logits=True"):
        ntp.check_plan(model, [VOCABULARY], IDS)
    ntp.check_plan(model, [VOCABULARY], IDS, gather_logits=True)


def test_both_sides_of_the_migration_guide():
    families.builder("llama")().save_pretrained("model")
    rows = [{key: value.tolist() for key, value in sample.items()} for sample in tokens(64)]
    datasets.Dataset.from_list(rows).save_to_disk("data")
    command(EXAMPLES / "before.py", "model", "data", "plain").succeeded()
    settings = ["run.dir=run", *shape(2, 3), inject((0, 4))]
    command(EXAMPLES / "after.py", "model", "data", "elastic", *settings).succeeded(1)
    plain, elastic, start = (
        load_file(f"{d}/model.safetensors") for d in ("plain", "elastic", "model")
    )
    torch.testing.assert_close(elastic, plain, rtol=0, atol=1e-5)
    assert all((plain[name] - start[name]).abs().max() > 1e-4 for name in plain)

    before, after = (
        (EXAMPLES / f"{side}.py").read_text().splitlines() for side in ("before", "after")
    )
    diff = [line.rstrip() for line in difflib.unified_diff(before, after, n=99)][3:]
    assert "\n".join(diff) in (ROOT / "docs/migration.md").read_text()
    added = [line for line in diff if line.startswith("+") and line != "+"]
    assert sum(not line.endswith(",") for line in added) <= 10  # a wrapped line counts once
