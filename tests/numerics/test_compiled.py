"""torch.compile breaks a layer only at its collectives, and trains as eager code does."""

import pytest
import torch
from torch import nn
from torch.utils.data import default_collate

from ntp.layout import bands
from ntp.layout.grid import Grid
from ntp.parallel.model import ShardedModel
from tests.support import families, together
from tests.support.launching import inject, shape
from tests.support.parity import Case, llama, own, tokens

soak = pytest.mark.soak
BATCH = default_collate(tokens()[:2])


@pytest.fixture(autouse=True)
def fresh():
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("split", [False, pytest.param(True, marks=soak)])
@pytest.mark.parametrize("family", ["qwen3", pytest.param("llama", marks=soak)])
def test_a_layer_breaks_only_at_its_collectives(family, split):
    def backend(graph, inputs):
        graphs.append(sum("ntp.project" in str(node.target) for node in graph.graph.nodes))
        assert not any(x.dim() > 1 for x in inputs if isinstance(x, nn.Parameter))
        return graph.forward

    module, graphs = families.builder(family, num_hidden_layers=3, use_cache=False)(), []
    model = ShardedModel(module, None, Grid(1, 2), together.CPU, sequence_parallel=split)
    model.shard(model.geometry.built_by(0).weights)
    for layer in module.model.layers:
        layer.compile(backend=backend)
    with model.context.bound(together.Lone(0, 2)):
        together.backward(model, module(**BATCH).loss)
    # For all three layers: a norm; attention; a sum and a norm; the MLP; a sum.
    assert graphs == [0, 3, 0, 2, 0]


@soak
def test_a_layer_with_lora_breaks_no_more_often():
    def backend(graph, inputs):
        graphs.append(sum("ntp.project" in str(node.target) for node in graph.graph.nodes))
        return graph.forward

    base, graphs = families.builder("llama", num_hidden_layers=3, use_cache=False)(), []
    model = together.sharded(families.with_lora(base).base_model.model.requires_grad_(), 2)[0]
    for layer in model.module.model.layers:
        layer.compile(backend=backend)
    with model.context.bound(together.Lone(0, 2)):
        together.backward(model, model.module(**BATCH).loss)
    assert graphs == [0, 6, 0, 4, 0]


@soak
@pytest.mark.parametrize("lora", [False, True])
def test_a_new_width_compiles_nothing(lora):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 12)
    build = families.builder(
        "llama", **heads, hidden_size=48, intermediate_size=24, use_cache=False
    )
    graphs, counts = [], []
    for degree in (2, 3, 4, 6):
        module = families.with_lora(build()).base_model.model if lora else build()
        model = together.sharded(module, degree)[0]
        layer = model.module.model.layers[0]
        layer.compile(backend=backend)
        with model.context.bound(together.Lone(0, degree)):
            together.backward(model, model.module(**BATCH).loss)
        counts.append(len(graphs))
    assert 0 < counts[0] == counts[3]


def compiled(backend, lora=False):
    def loss(model, batch, step):
        if hasattr(own, "job") and not hasattr(model, "compiled"):  # and not the reference
            model.compiled = True
            for layer in model.get_decoder().layers if lora else model.model.layers:
                layer.compile(backend=backend)
        return model(**batch).loss

    return loss


@soak
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_odd_uses_of_a_projection(backend):
    """The same call twice, an input from inside the graph, a hook, and a frozen weight."""

    def build():
        def forward(x):
            gate = mlp.gate_proj(x) + mlp.gate_proj(x)
            return mlp.down_proj(gate.tanh() * mlp.up_proj(x.sin()).cos())

        model = llama()()
        mlp, attention = model.model.layers[0].mlp, model.model.layers[0].self_attn
        mlp.forward = forward
        attention.k_proj.weight.requires_grad_(False)
        attention.v_proj.weight.register_hook(lambda gradient: 3 * gradient)
        return model

    Case(build, loss=compiled(backend), steps=2, processes=True).check(*shape(1, 2), faults=0)


@soak
def test_stages_and_bands_through_a_kill(monkeypatch):
    monkeypatch.setattr(bands, "LEAST_TOKENS", 1)
    monkeypatch.setattr(bands, "LEAST_BYTES", 1)
    case = Case(llama(layers=2), loss=compiled("aot_eager"), steps=3, processes=True, by_run=True)
    settings = ["layout.sequence_parallel=true", "snapshot.every=1", inject((4, 1))]
    run = case.check(*shape(1, 3, 2), *settings, faults=1)
    assert run.stage_degrees[:2] == [((3, 3),), ((3, 2),)]


@soak
@pytest.mark.parametrize("backend, split", [("aot_eager", True), ("inductor", False)])
def test_lora_through_a_kill(monkeypatch, backend, split):
    monkeypatch.setattr(bands, "LEAST_TOKENS", 1)
    monkeypatch.setattr(bands, "LEAST_BYTES", 1)
    build = families.builder("llama", use_cache=False)
    case = Case(lambda: families.with_lora(build()), loss=compiled(backend, True), processes=True)
    case.steps = 3
    settings = [f"layout.sequence_parallel={split}", "snapshot.every=1", inject((1, 1))]
    assert case.check(*shape(1, 3), *settings, faults=1).degrees[:2] == [(3,), (2,)]
