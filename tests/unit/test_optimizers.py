"""Which optimizers are accepted: those that are exact on shards, and whose state can move."""

import copy

import pytest
import torch

import ntp
from ntp.layout.grid import Grid
from ntp.parallel.model import ShardedModel
from ntp.parallel.weights.filling import source_for
from ntp.state.live.optimizer import ShardedOptimizer
from tests.support.parity import llama


class Plain(torch.optim.Optimizer):
    """SGD, on what `direction` makes of a gradient."""

    def __init__(self, parameters, lr=0.1, **options):
        super().__init__(parameters, {"lr": lr, **options})
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                parameter -= group["lr"] * self.direction(parameter, group)

    def direction(self, parameter, group):
        return parameter.grad / self.steps


class FactorsLargeMatrices(Plain):
    def direction(self, parameter, group):
        large = parameter.dim() == 2 and min(parameter.shape) >= 128
        return parameter.grad / (parameter.grad.norm(dim=0) if large else 1)


class NormalizesAfterAWarmUp(Plain):
    def direction(self, parameter, group):
        return parameter.grad / (parameter.grad.norm() if self.steps > 20 else 1)


class NormalizesSomeGroups(Plain):
    def direction(self, parameter, group):
        return parameter.grad / (parameter.grad.norm() if group.get("normalize") else 1)


class NormalizesByName(Plain):
    def direction(self, parameter, group):
        return parameter.grad / (
            parameter.grad.norm() if "o_proj" in group["param_names"][0] else 1
        )


class NormalizesAllTogether(Plain):
    def direction(self, parameter, group):
        others = (x.grad.norm() for x in group["params"] if x.grad is not None)
        return parameter.grad / sum(others)


class CountsTensors(Plain):
    def direction(self, parameter, group):
        self.steps += 1
        return parameter.grad / parameter.grad.norm() / self.steps


class KeepsBlocks(Plain):
    """As 8-bit optimizers do, for tensors that are large enough."""

    def direction(self, parameter, group):
        if parameter.numel() >= 4096:
            self.state[parameter]["scales"] = torch.ones(-(-parameter.numel() // 256))
        return parameter.grad


class HidesItsMomentum(Plain):
    def direction(self, parameter, group):
        momenta = vars(self).setdefault("momenta", {})
        momenta[parameter] = 0.9 * momenta.get(parameter, 0) + parameter.grad
        return momenta[parameter]


class Wraps(Plain):
    def __init__(self, parameters):
        self.optimizer = torch.optim.AdamW(parameters)


class HasModes(Plain):
    def train(self):
        pass

    eval = train


def sharded(dtype=torch.float32):
    """Its shards are smaller than 128 x 128, and its whole matrices are not."""
    model = ShardedModel(
        llama(4, 4, head_dim=32, dtype=dtype)(), None, Grid(1, 4), torch.device("cpu")
    )
    share = model.geometry.built_by(0).weights
    model.shard(share, source_for(model, share, None, None, 0))
    return model


def in_two_groups(parameters):
    first, *rest = parameters
    return NormalizesSomeGroups([{"params": [first]}, {"params": rest, "normalize": True}])


def whole(model, optimizer):
    found = ShardedOptimizer(model, optimizer, None, {})
    return {entry.name for entry in model.parameters if found.needs_whole(entry.tensor)}


@pytest.mark.parametrize(
    ("make", "always", "never"),
    [
        (FactorsLargeMatrices, "o_proj.weight", "down_proj.weight"),
        (NormalizesAfterAWarmUp, "o_proj.weight", None),
        (in_two_groups, "o_proj.weight", "embed_tokens.weight"),
        (lambda p: NormalizesSomeGroups(p, lr=0, normalize=True), "o_proj.weight", None),
        (KeepsBlocks, "o_proj.weight", "o_proj.bias"),
    ],
    ids=["large", "late", "a later group", "a rate of 0", "blocks"],
)
def test_which_tensors_are_stepped_whole(make, always, never):
    model = sharded()
    names = whole(model, make(model.module.parameters()))
    assert any(name.endswith(always) for name in names)
    assert not any(name.endswith(never or "?") for name in names)


def test_one_that_goes_by_names_is_tried_with_each():
    model = sharded()
    groups = [{"params": [pair]} for pair in model.module.named_parameters()]
    assert {name.split(".")[-2] for name in whole(model, NormalizesByName(groups))} == {"o_proj"}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (NormalizesAllTogether, "depends on others"),
        (CountsTensors, "depends on others"),
        (HidesItsMomentum, "cannot move"),
        (Wraps, "Pass the inner one, optimizer.optimizer"),
        (lambda p: [Plain(shared := list(p)), Plain(shared[:1])], "is in two of the optimizers"),
        (lambda p: [], "not an empty list"),
    ],
    ids=["a global norm", "a shared count", "hidden state", "a wrapper", "twice", "none"],
)
def test_refused(make, words):
    model = sharded()
    with pytest.raises(ntp.UsageError, match=words):
        ShardedOptimizer(model, make(model.module.parameters()), None, {})


def test_one_that_swaps_the_weights_needs_them_in_fp32():
    wide, narrow = sharded(), sharded(torch.bfloat16)
    ShardedOptimizer(wide, HasModes(wide.module.parameters()), None, {})
    with pytest.raises(ntp.UsageError, match=r"eval\(\) and train\(\)"):
        ShardedOptimizer(narrow, HasModes(narrow.module.parameters()), None, {})


@pytest.mark.parametrize("kind", [Plain, torch.optim.Adagrad, torch.optim.NAdam])
def test_the_trial_leaves_the_users_optimizer_alone(kind):
    model, calls = sharded(), []
    optimizer = kind(model.module.parameters())
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    before = (
        copy.deepcopy((optimizer.state_dict(), model.module.state_dict())),
        torch.get_rng_state(),
    )
    ShardedOptimizer(model, optimizer, None, {})
    after = (optimizer.state_dict(), model.module.state_dict()), torch.get_rng_state()
    assert repr(after) == repr(before) and not calls and not getattr(optimizer, "steps", 0)


def test_a_count_of_its_own_goes_to_a_joiner():
    models = sharded(), sharded()
    given = [
        [Plain([x]) for x in model.module.model.layers[0].mlp.parameters()] for model in models
    ]
    old, new = (ShardedOptimizer(*pair, None, {}) for pair in zip(models, given, strict=True))
    given[0][0].steps, given[0][1].steps = 7, 8
    new.adopt(old.describe(), new.model.share)
    assert [optimizer.steps for optimizer in given[1][:3]] == [7, 8, 0]


def test_state_that_was_made_before_the_shards_is_refused():
    module = llama(dtype=torch.float32)()
    optimizer = torch.optim.Adagrad(module.parameters())
    model = ShardedModel(module, None, Grid(1, 2), torch.device("cpu"))
    share = model.geometry.built_by(0).weights
    model.shard(share, source_for(model, share, None, None, 0))
    with pytest.raises(ntp.UsageError, match="Create it after job.parallelize"):  # noqa: RUF043
        ShardedOptimizer(model, optimizer, None, {})
