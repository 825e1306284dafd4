"""Pins each private interface that ntp uses, so that a new release of a library fails here."""

import copy
import subprocess
import sys
from datetime import timedelta

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import clip_grad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers import Glm4MoeForCausalLM, MixtralConfig, MixtralForCausalLM

from ntp import private
from ntp.config.versions import release
from ntp.launcher.child import Child
from tests.support.launching import ROOT


@pytest.fixture
def mixtral():
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    return MixtralForCausalLM(MixtralConfig(**sizes, **heads, num_local_experts=2))


def test_operations_on_lists_of_tensors():
    flat = torch.full((3,), torch.nan)
    views = list(flat.split([1, 2]))
    private.foreach_mul_(views, 0)
    assert flat.isnan().all()
    private.foreach_zero_(views)
    assert flat.tolist() == [0, 0, 0]
    private.foreach_copy_(views, [torch.tensor([1.0]), torch.tensor([2, 3], dtype=torch.bfloat16)])
    private.foreach_add_(views, [torch.ones(1), torch.ones(2)])
    private.foreach_mul_(views, 2)
    assert flat.tolist() == [4, 6, 8]
    assert [norm.item() for norm in private.foreach_norm(views)] == [4, 10]


def test_a_wrapper_tensor_has_no_storage_and_gets_every_operation():
    class Seen(torch.Tensor):
        __torch_function__ = private.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            seen.append(op.overloadpacket.__name__)
            return args[0]

    seen, like = [], torch.empty(2**20, 2**20, dtype=torch.bfloat16, device="meta")
    wrapper = private.make_wrapper(Seen, like, torch.device("cpu"))
    wrapper.relu_()
    assert (wrapper.shape, wrapper.dtype, wrapper.device.type) == (like.shape, like.dtype, "cpu")
    assert seen == ["relu_"]


def test_a_modules_forward_hooks_can_be_replaced():
    module = nn.Identity()
    handle = module.register_forward_hook(print)
    private.forward_hooks(module)[1][handle.id] = lambda *_: 2
    assert module(1) == 2
    handle.remove()
    assert module(1) == 1


def test_trees():
    tree = private.tree_map_only(int, lambda x: -x, {"a": (1, "b"), "c": [2]})
    assert tree == {"a": (-1, "b"), "c": [-2]} and private.tree_leaves(tree) == [-1, "b", -2]


def test_whether_a_profiler_runs():
    def main():  # in a child, as the profiler leaves threads behind
        before = private.profiler_enabled()
        with torch.autograd.profiler.profile():
            return 0 if private.profiler_enabled() and not before else 1

    assert Child(main).wait(120) == 0


def test_backward_is_told_from_grad():
    x, seen = torch.ones((), requires_grad=True), []
    y = 2 * x
    y.register_hook(lambda _: seen.append(private.accumulates_gradients()))
    y.backward(retain_graph=True)
    torch.autograd.grad(y, x)
    assert seen == [True, False]


def test_dispatch_modes_are_counted_and_suspended():
    x = torch.ones(2, 2)
    assert private.count_dispatch_modes() == 0
    with FlopCounterMode(display=False) as counter:
        assert private.count_dispatch_modes() == 1
        with private.without_dispatch_modes():
            x @ x
        x @ x
    assert counter.get_total_flops() == 16


def test_hooks_of_both_kinds_are_counted():
    x = torch.ones((), requires_grad=True)
    assert private.count_gradient_hooks(x) == 0
    first = x.register_hook(print)
    x.register_post_accumulate_grad_hook(print)
    assert private.count_gradient_hooks(x) == 2
    first.remove()
    assert private.count_gradient_hooks(x) == 1


def test_clipping_with_no_gradient_is_noticed(monkeypatch):
    monkeypatch.setattr(clip_grad, "_get_total_norm", clip_grad._get_total_norm)  # to undo it
    weight, calls = nn.Parameter(torch.ones(1)), []
    private.on_clipping_nothing(lambda: calls.append(1))
    assert nn.utils.clip_grad_norm_([weight], 1) == 0 and calls == [1]
    weight.grad = torch.tensor([3.0])
    assert nn.utils.clip_grad_norm_([weight], 1) == 3 and calls == [1]


def test_exit_handlers_and_what_an_optimizer_imports():
    program = """
import atexit, os, sys, torch
from ntp import private
private.import_optimizer_dependencies()
before = len(sys.modules)
torch.optim.AdamW([torch.ones(1, requires_grad=True)]).step()
print(len(sys.modules) - before < 20)
atexit.register(print, "cleared")
private.clear_exit_handlers()
atexit.register(print, "run", flush=True)
private.run_exit_handlers()
os._exit(0)
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT) == b"True\nrun\n"


@pytest.mark.skipif(torch.version.cuda is None, reason="only a CUDA build of torch has it")
def test_cuda_counts_its_own_devices():
    assert private.count_cuda_devices() == 0  # the tests hide them all


def test_the_options_of_gloo():
    options = private.gloo_options(timedelta(seconds=77), "127.0.0.1")
    assert len(options._devices) == 1
    assert dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options).options._timeout.seconds == 77
    private.set_timeout(options, timedelta(seconds=88))  # which NCCL's options inherit too
    assert dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options).options._timeout.seconds == 88


def test_a_transformers_model_fills_its_modules(mixtral):
    layer = nn.Linear(2, 2)
    private.weights_initializer(mixtral)(layer)
    assert not layer.bias.any() and private.weights_initializer(layer) is None


def test_the_implementation_of_experts(mixtral):
    experts = mixtral.model.layers[0].mlp.experts
    assert private.has_experts_implementation(experts)
    assert not private.has_experts_implementation(nn.Linear(1, 1))
    mixtral.set_experts_implementation("batched_mm")
    assert private.experts_implementation(experts) == "batched_mm"
    private.set_experts_implementation(experts, "unknown")
    with pytest.raises(KeyError, match="unknown"):
        mixtral(torch.tensor([[1]]))


def test_experts_skip_the_routes_to_other_workers(mixtral):
    experts = mixtral.model.layers[0].mlp.experts
    mixtral.set_experts_implementation("batched_mm")
    assert private.set_expert_parallel(experts) or release(sys.modules["transformers"]) == (5, 17)
    assert not experts(torch.ones(1, 8), torch.tensor([[2]]), torch.zeros(1, 1)).any()


def test_the_names_and_modules_inside_wrappers():
    layer = nn.Linear(1, 1)
    model = torch.compile(nn.Sequential(torch.compile(checkpoint_wrapper(layer))))
    assert [private.plain_name(name) for name, _ in model.named_parameters()] == [
        "0.weight",
        "0.bias",
    ]
    assert private.unwrapped(private.unwrapped(model)[0]) is layer
    assert private.registered(layer, "bias") is layer.bias and not private.registered(layer, "no")
    assert private.registered(nn.Sequential(layer), "0") is layer


def test_a_load_is_seen_in_each_module(monkeypatch):
    monkeypatch.setattr(nn.Module, "_load_from_state_dict", nn.Module._load_from_state_dict)
    model, seen = nn.Sequential(nn.Linear(1, 1)), []
    private.before_loading(lambda module, state, prefix: seen.append((module, prefix, len(state))))
    model.load_state_dict(model.state_dict())
    assert seen == [(model, "", 2), (model[0], "0.", 2)]


def test_a_saved_lora_config_is_told_from_a_new_one():
    peft.LoraConfig().save_pretrained("adapter")
    assert private.was_read_from_json(peft.LoraConfig.from_pretrained("adapter"))
    assert not private.was_read_from_json(peft.LoraConfig(bias="none"))


def test_changes_in_place_are_counted():
    x = torch.ones(1)
    assert private.count_changes(x) + 1 == private.count_changes(x.mul_(2))


def test_what_transformers_ignores_and_how_it_saves(mixtral):
    assert private.keys_to_ignore(mixtral) == []
    assert private.keys_to_ignore(Glm4MoeForCausalLM), "its layer for predicting further tokens"
    mixtral.save_pretrained("saved")
    tensors = private.as_saved(mixtral, mixtral.state_dict())
    torch.testing.assert_close(tensors, load_file("saved/model.safetensors"), rtol=0, atol=0)


def test_how_transformers_converts_what_it_loads(mixtral):
    rules, name = private.loading_rules(mixtral), "model.layers.0.mlp.experts.gate_up_proj"
    stored = private.as_saved(mixtral, {name: mixtral.get_parameter(name).detach()})
    sources = [(*rules(key), values) for key, values in sorted(stored.items())]
    assert all(".mlp." in key and private.conversion_targets(x) == [name] for key, x, _ in sources)
    assert torch.equal(private.convert(mixtral, sources)[name], mixtral.get_parameter(name))
    assert rules("model.norm.weight") == ("model.norm.weight", None)


def test_a_hook_is_registered_as_another_was():
    one, other, seen = torch.nn.Identity(), torch.nn.Identity(), []
    one.register_forward_pre_hook(print, with_kwargs=True)
    one.register_forward_hook(print)
    private.add_hook_like(other, one, print, lambda *given: seen.append(type(given[2])))
    other(1)
    assert seen == [dict, int]


def test_the_implementation_of_attention(mixtral):
    config = copy.deepcopy(mixtral.config)
    private.set_attention(config, "eager")
    assert (private.attention_in(mixtral.config), private.attention_in(config)) == ("sdpa", "eager")
    assert len(type(mixtral)(config)(torch.tensor([[1]]), output_attentions=True).attentions)


def test_what_transformers_has_loaded_is_marked(mixtral):
    mixtral.save_pretrained("saved")
    assert private.was_loaded_by_transformers(mixtral.from_pretrained("saved").lm_head.weight)
    assert not private.was_loaded_by_transformers(mixtral.lm_head.weight)


def test_the_parts_of_a_scheduler():
    part = torch.optim.lr_scheduler.ConstantLR(torch.optim.SGD([torch.ones(1)]))
    assert private.inner_schedulers(torch.optim.lr_scheduler.ChainedScheduler([part])) == [part]
    assert private.inner_schedulers(part) == []


def test_what_autograd_says_of_its_hooks_and_its_passes():
    def unpack(x):
        seen.append(private.in_backward())
        return x

    seen, x = [], torch.full((2,), 3.0, requires_grad=True)
    assert private.saved_tensors_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
        assert private.saved_tensors_hooks()[1] is unpack
        product = x * x.detach()
    assert private.unpack_hooks(product.grad_fn, ("self", "other", "none")) == [None, unpack]
    assert private.saved_value(product.grad_fn, "other").tolist() == [3, 3]
    product.sum().backward()
    assert seen == [False, True]
    assert private.base_of(product[:1][0]) is private.base_of(product) is product
    x.register_post_accumulate_grad_hook(print)
    assert not private.has_gradient_hooks(x)
    x.register_hook(print)
    assert private.has_gradient_hooks(x)
    assert private.mutates(torch.ops.aten.mul_.Tensor) > private.mutates(torch.ops.aten.mul.Tensor)


def test_the_tables_of_all_four_kinds_of_hook():
    module, kinds = nn.ReLU(), ("forward_pre", "forward", "full_backward_pre", "full_backward")
    for kind, own, common in zip(
        kinds, private.all_hooks(module), private.global_hooks(), strict=True
    ):
        getattr(module, f"register_{kind}_hook")(print)
        with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
            assert list(own.values()) == list(common.values()) == [print]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_whether_a_backward_pass_may_follow_is_known_inside_checkpoints(mode):
    x, found = torch.ones(1, requires_grad=True), []

    def note(x):
        found.append(private.may_be_differentiated())
        return x * 2

    with mode():
        note(x)
        checkpoint(note, x, use_reentrant=False)
        checkpoint(note, x, use_reentrant=True)
        checkpoint(lambda x: checkpoint(note, x, use_reentrant=True), x, use_reentrant=True)
    assert found == [mode is torch.enable_grad] * 4
