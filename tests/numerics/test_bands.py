"""Gathers and scatters that run in bands, under their products, give what whole ones do."""

import copy
import functools
import threading

import pytest
import torch
from torch.utils.data import default_collate

import ntp
from ntp.layout import bands
from ntp.layout.grid import Grid
from ntp.parallel.layers import overlap
from ntp.parallel.model import ShardedModel
from tests.support import families, nccl_rules, order, together
from tests.support.launching import inject, shape
from tests.support.parity import Case, llama, randomized, tokens

soak = pytest.mark.soak
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
check = functools.partial(together.check, sequence_parallel=True)
BATCH = default_collate(tokens()[:2])
SHORT = dict.fromkeys(BATCH, BATCH["input_ids"][:1, :2])


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(bands, "LEAST_TOKENS", 1)
    monkeypatch.setattr(bands, "LEAST_BYTES", 1)


def thrice(model):
    """The first call only finds out which projections take the gathered input."""
    return model(**BATCH).loss + model(**SHORT).loss + model(**BATCH).loss


@pytest.mark.parametrize(("degree", "checkpointing"), [(3, False), (7, True)])
@pytest.mark.parametrize(
    "family", [x if x == "gpt2" else pytest.param(x, marks=soak) for x in families.OPTIONS]
)
def test_every_family(family, degree, checkpointing):
    whole = families.builder(family)()
    if checkpointing:
        whole.gradient_checkpointing_enable()
    check(whole, thrice, degree)


@soak
def test_lora_with_a_frozen_base():
    check(randomized(families.with_lora(families.builder("llama")())), thrice, 3)


def test_products_run_between_the_rounds(monkeypatch):
    models, events = together.sharded(llama()(), 2, sequence_parallel=True), {}
    fill = overlap._Product.fill

    def work(model, member):
        def all_to_all(*arguments):
            log.append("i")
            issue(*arguments)
            return type("Pending", (), {"wait": lambda _: log.append("w")})()

        together.backward(model, model.module(**BATCH).loss)
        log = events[threading.get_ident()] = []
        issue, member.all_to_all = member.all_to_all, all_to_all
        loss = model.module(**BATCH).loss
        log.append("|")
        together.backward(model, loss)
        return "".join(log).split("|")

    def noted(product, rows):
        events.get(threading.get_ident(), []).append("p")
        fill(product, rows)

    monkeypatch.setattr(overlap._Product, "fill", noted)
    forward, backward = together.run_together(models, work)[0]
    # Issues, waits and products: attention, the MLP, and the head's gather.
    assert forward == "ii wppp wppp pipi ww ii wpp wpp pipi ww iw".replace(" ", "")
    assert backward.count("iiiwpwp") == 2  # the gradient's two rounds, and the input's gather


def test_a_product_is_not_used_once_its_input_or_its_weight_has_changed():
    whole = llama()()

    def build():
        def forward(x):
            if calls:
                with torch.no_grad():
                    mlp.gate_proj.weight.mul_(2)
            return mlp.down_proj(mlp.gate_proj(x) * mlp.up_proj(3 * x if calls else x))

        model, calls = copy.deepcopy(whole), []
        mlp = model.model.layers[0].mlp
        mlp.forward = forward
        return model, calls

    @torch.no_grad()
    def second_loss(model, calls):
        model(**BATCH)
        calls.append(1)
        return float(model(**BATCH).loss)

    built, models = [build(), build()], []
    for worker, (module, _) in enumerate(built):
        grid = Grid(1, 2)
        models.append(ShardedModel(module, None, grid, together.CPU, sequence_parallel=True))
        models[-1].shard(models[-1].geometry.built_by(worker).weights)
    found = together.run_together(models, lambda _, member: second_loss(*built[member.rank]))
    assert found == pytest.approx([second_loss(*build())] * 2, rel=1e-11)


def test_autocast_and_selective_recomputation_keep_the_bits_of_whole_products(monkeypatch):
    whole = llama()().float()

    def gradients():
        def work(model, member):
            with torch.autocast("cpu", torch.bfloat16), ntp.selective_recomputation():
                loss = thrice(model.module)
            together.backward(model, loss)

        models = together.sharded(whole, 3, sequence_parallel=True)
        together.run_together(models, work)
        return together.summed_gradients(models)

    banded = gradients()
    monkeypatch.setattr(bands, "MOST_BANDS", 1)
    torch.testing.assert_close(banded, gradients(), rtol=0, atol=0)


@soak
@pytest.mark.parametrize("rules", [order, nccl_rules], ids=["gloo", "stand-in"])
def test_through_a_kill_and_a_return(rules):
    strict = rules is nccl_rules
    case = Case(steps=4, micro_batch=1, regrown_by=(3,), processes=strict)
    settings = ["layout.sequence_parallel=true", *(nccl_rules.STRICT if strict else ())]
    run = case.check(
        *settings, *shape(2, 3), inject((1, 1, "forward")), faults=1, setup=rules.install
    )
    assert run.degrees == [(3, 3), (2, 3), (3, 3)]
    nccl_rules.assert_obeyed() if strict else order.assert_one_order()
