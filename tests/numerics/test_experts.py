"""Routed experts of transformers, in each implementation, against the same experts unsharded.

`make test` also runs this file on the oldest transformers, so its tests must stay quick.
"""

import copy
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import default_collate
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import ntp
from ntp.layout import ranges
from ntp.layout.balance import balance
from ntp.layout.grid import Grid
from ntp.parallel.model import ShardedModel
from tests.support import families
from tests.support.launching import inject, shape
from tests.support.parity import randomized, tokens

FAMILIES = ["mixtral", "glm4_moe"]
KERNELS = [name for name in ("batched_mm", "grouped_mm", "auto") if name in ALL_EXPERTS_FUNCTIONS]
# grouped_mm takes no float64, and only rows that are multiples of 16 bytes.
SIZES = {"hidden_size": 16, "intermediate_size": 8, "moe_intermediate_size": 8}
TOKENS = 12


@pytest.fixture(autouse=True)
def _unwritten_rows_are_nan():
    """grouped_mm leaves the rows beyond its last offset unwritten, on CUDA as on the CPU."""
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    rows = torch.ones(2, 4, requires_grad=True)
    product = F.grouped_mm(rows, torch.ones(1, 4, 4), offs=torch.tensor([1], dtype=torch.int32))
    product.backward(torch.ones(2, 4))
    assert product[1].isnan().all() and rows.grad[1].isnan().all()
    yield
    torch.use_deterministic_algorithms(False)


class Alone:
    """A group that sums nothing, so that each worker gives its own part."""

    rank, size = 0, 1

    def all_reduce(self, tensor):
        return self

    def wait(self):
        pass


class Layer(nn.Module):
    """A family's experts, five of them, and the tokens for them. None goes to the last two."""

    def __init__(self, family, implementation):
        super().__init__()
        options = {**SIZES, "num_local_experts": 5, "num_hidden_layers": 1}
        options |= {"num_attention_heads": 2, "num_key_value_heads": 2, "first_k_dense_replace": 0}
        settings = transformers.AutoConfig.for_model(family, **options)
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(settings, experts_implementation="eager")
        kind = next(type(m) for name, m in model.named_modules() if name.endswith(".experts"))
        settings._experts_implementation = implementation
        torch.manual_seed(0)
        self.experts = kind(settings)
        for parameter in self.experts.parameters():
            nn.init.normal_(parameter, std=0.3)
        self.hidden = nn.Parameter(torch.randn(TOKENS, 16))
        self.weights = nn.Parameter(torch.rand(TOKENS, 2))
        self.ids = torch.rand(TOKENS, 3).argsort()[:, :2]

    def forward(self):
        return self.experts(self.hidden, self.ids, self.weights)


def workers(layer, degree):
    """Those of a replica that has lost one."""
    plan, cpu = [ntp.Experts("experts")], torch.device("cpu")
    models = [
        ShardedModel(copy.deepcopy(layer), plan, Grid(1, degree + 1), cpu) for _ in range(degree)
    ]
    geometry = models[0].geometry
    survivors = list(range(1, degree + 1))
    shares = balance(geometry, survivors, [geometry.home[worker] for worker in survivors])
    for model, share in zip(models, shares, strict=True):
        model.shard(share)
    return models


def run(model):
    with model.context.bound(Alone()):
        output = model.module()
        output.backward(torch.linspace(-1, 1, output.numel()).view_as(output))
    return output.detach()


def check(layer, degree):
    whole = copy.deepcopy(layer)
    expected = whole()
    expected.backward(torch.linspace(-1, 1, expected.numel()).view_as(expected))
    output = torch.zeros_like(expected)
    gradients = {name: torch.zeros_like(p) for name, p in whole.named_parameters()}
    for model in workers(layer, degree):
        output += run(model)
        held = list(ranges.members(model.share[1]))
        for name, parameter in model.module.named_parameters():
            if parameter.grad is not None:
                gradients[name][held if name.startswith("experts.") else ...] += parameter.grad
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(gradients, {n: p.grad for n, p in whole.named_parameters()})


@pytest.mark.parametrize("implementation", ["eager", *KERNELS])
@pytest.mark.parametrize("family", [*FAMILIES, "gpt_oss"])  # with biases, and only a user's plan
def test_the_workers_parts_add_up(family, implementation):
    layer = Layer(family, implementation)
    for degree in (1, 2, 3, 7):  # at 7, a worker has one expert or none
        check(layer, degree)


@pytest.mark.parametrize("name", ["deepgemm", "sonicmoe", "mine"])
def test_another_kernel_gets_only_its_workers_experts(name, monkeypatch):
    def kernel(module, hidden, ids, weights):
        assert ids.numel() and ids.max() < module.num_experts == len(module.down_proj)
        return ALL_EXPERTS_FUNCTIONS["batched_mm"](module, hidden, ids, weights)

    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, name, kernel)
    check(Layer("mixtral", name), 3)


def test_a_transformers_that_has_dropped_its_flag(monkeypatch):
    layer = Layer("mixtral", "grouped_mm")
    vars(layer.experts).pop("_is_expert_parallel", None)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "9.0.0")

    def kernel(module, hidden, ids, weights):
        assert ids.max() < module.num_experts
        return type(module).forward.__wrapped__(module, hidden, ids, weights)

    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, "grouped_mm", kernel)
    check(layer, 2)


class Work(TorchDispatchMode):
    """Counts what would be reads from a device, and the rows that grouped_mm multiplies."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        self.counts["reads"] += name in ("nonzero", "_local_scalar_dense")
        if name == "_grouped_mm":
            self.counts["rows"] += args[2].tolist()[-1]
        return op(*args, **kwargs or {})


def work(layer, degree):
    layer.eval()  # or each block draws a seed, on the host
    with Work() as whole:
        layer()
    models = workers(layer, degree)
    with Work() as parts:
        for model in models:
            with model.context.bound(Alone()):
                model.module()
    return whole.counts, parts.counts


@pytest.mark.parametrize("implementation", KERNELS)
def test_kernels_that_read_nothing_from_the_device_still_do_not(implementation):
    whole, parts = work(Layer("mixtral", implementation), 2)
    assert whole["reads"] == parts["reads"] == 0


@pytest.mark.parametrize("degree", [2, 5])
def test_grouped_mm_multiplies_each_routed_token_in_one_worker(degree):
    whole, parts = work(Layer("mixtral", "grouped_mm"), degree)
    assert whole["rows"] == parts["rows"] == 2 * 2 * TOKENS


def test_the_check_takes_a_model_with_the_default_implementation():
    settings = families.config("mixtral", experts_implementation=None)
    model = randomized(transformers.AutoModelForCausalLM.from_config(settings), torch.float32)
    default = model.config._experts_implementation
    ntp.check_plan(model, None, default_collate(tokens()[:2]), degrees=(2,))
    assert model.config._experts_implementation == default != "eager"


def job(family, implementation, tp):
    quick = family == "mixtral" and implementation in ("batched_mm", "grouped_mm") and tp == 3
    return pytest.param(family, implementation, tp, marks=() if quick else pytest.mark.soak)


@pytest.mark.parametrize(
    ("family", "implementation", "tp"),
    [job(f, name, tp) for f in FAMILIES for name in ("eager", *KERNELS) for tp in (3, 8)],
)
def test_through_a_shrink_and_a_grow(family, implementation, tp):
    dtype = torch.float64 if implementation in ("eager", "batched_mm") else torch.float32
    options = {"output_router_logits": True, "router_aux_loss_coef": 0.5, **SIZES}
    build = families.builder(family, dtype, experts_implementation=implementation, **options)
    case = families.SameMicroBatches(build, steps=3, micro_batch=1, global_batch=4, regrown_by=(2,))
    case.tolerance = None if dtype == torch.float64 else 1e-4
    result = case.check(*shape(2, tp), inject((tp + 1, 1)), faults=1)
    assert result.degrees == [(tp, tp), (tp, tp - 1), (tp, tp)]
