"""Selective recomputation saves less, and changes no bit of a gradient."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

import ntp
from tests.support import families, together
from tests.support.parity import llama, tokens

BATCH = default_collate(tokens()[:2])
soak = pytest.mark.soak


def passes(model, selective, autocast=False):
    """Returns the loss, and the bytes that were saved."""
    sizes, weights = {}, {p.untyped_storage().data_ptr() for p in model.parameters()}

    def note(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    torch.manual_seed(0)
    with (
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
        torch.autocast("cpu", torch.bfloat16, autocast),
        ntp.selective_recomputation() if selective else contextlib.nullcontext(),
    ):
        return model(**BATCH).loss, sum(sizes.values())


@pytest.mark.parametrize("how", ["bfloat16", "autocast"])
@pytest.mark.parametrize(
    "family", [x if x == "llama" else pytest.param(x, marks=soak) for x in families.OPTIONS]
)
def test_every_family(family, how):
    model = families.builder(family, torch.bfloat16 if how == "bfloat16" else torch.float32)()
    found = []
    for selective in (False, True):
        loss, size = passes(model, selective, how == "autocast")
        found.append((size, torch.autograd.grad(loss, list(model.parameters()))))
    assert found[1][0] < found[0][0]
    torch.testing.assert_close(found[1][1], found[0][1], rtol=0, atol=0)


@pytest.mark.parametrize("split", [False, True])
def test_an_mlp_keeps_two_of_four_and_a_norm_one_of_three(split):
    def work(model, _):
        loss, size = passes(model.module, selective)
        together.backward(model, loss)
        return size

    whole, found = llama()(), []
    for selective in (False, True):  # noqa: B007
        models = together.sharded(whole, 2, sequence_parallel=split)
        found.append((together.run_together(models, work)[0], together.summed_gradients(models)))
    # The head keeps what it has gathered of the last norm's output.
    mlp, norms = 2 * 16 * 11, (2 + 2 + 1) * 8 * 16 if split else (2 + 2 + 2) * 16 * 16
    assert found[0][0] - found[1][0] == 8 * (mlp + norms)
    torch.testing.assert_close(found[1][1], found[0][1], rtol=0, atol=0)


def clipped(x, y):
    product = x * y
    with torch.no_grad():
        product.clamp_(-0.1, 0.1)
    return product


@pytest.mark.parametrize(
    "code",
    [
        lambda x, y: (x * y.T).T[1:],
        lambda x, y: x * y.detach(),
        lambda x, y: (x * y).to(torch.bfloat16).float(),
        lambda x, y: F.gelu(x, approximate="tanh") * F.gelu(y),
        lambda x, y: F.silu(x * y, inplace=True),
        lambda x, y: checkpoint(torch.mul, x, y, use_reentrant=False),
        clipped,
    ],
    ids=["views", "a constant", "casts", "gelu", "in place", "a checkpoint", "with no gradient"],
)
def test_what_is_done_to_a_result_before_it_is_saved(code):
    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    (expected,) = torch.autograd.grad(code(x, x.cos()).sin().sum(), x)
    with ntp.selective_recomputation():
        loss = code(x, x.cos()).sin().sum()
    assert torch.equal(torch.autograd.grad(loss, x)[0], expected)


def test_an_operand_that_is_changed_later_is_still_an_error():
    x = torch.ones(3, requires_grad=True)
    with ntp.selective_recomputation():
        loss = ((y := x + 1) * x).sin().sum()
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize("cast", [torch.Tensor.bfloat16, lambda x: x], ids=["by hand", "autocast"])
def test_a_change_without_gradients_before_a_cast(cast):
    def gradient(scope):
        with scope, torch.autocast("cpu", torch.bfloat16):
            hidden = F.silu(x)
            with torch.no_grad():
                hidden.clamp_(max=0.1)
            loss = F.linear(cast(hidden), weight).sum()
        return torch.autograd.grad(loss, weight)[0]

    x, weight = (torch.linspace(-2, 2, 12).view(3, 4).requires_grad_() for _ in "xw")
    assert torch.equal(gradient(ntp.selective_recomputation()), gradient(contextlib.nullcontext()))
