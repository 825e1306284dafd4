"""All that ntp uses of the private interfaces of torch, transformers and the standard library.

tests/unit/test_private.py pins each, so a release that changes one fails there first.
"""

import atexit
import copy
import importlib
import sys
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad
from torch.utils import _python_dispatch, _pytree

# One kernel for a whole list of tensors. All but the norm work in place.
foreach_add_, foreach_mul_ = torch._foreach_add_, torch._foreach_mul_
foreach_copy_, foreach_zero_ = torch._foreach_copy_, torch._foreach_zero_
foreach_norm = torch._foreach_norm

tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
tree_flatten = _pytree.tree_flatten
DispatchMode = _python_dispatch.TorchDispatchMode
profiler_enabled = torch.autograd._profiler_enabled
accumulates_gradients = torch.autograd._is_checkpoint_valid  # False under `autograd.grad`
count_dispatch_modes = torch._C._len_torch_dispatch_stack
without_dispatch_modes = _python_dispatch._disable_current_modes
no_torch_function = torch._C._disabled_torch_function_impl
clear_exit_handlers, run_exit_handlers = atexit._clear, atexit._run_exitfuncs
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")  # by torch.compile and checkpoint_wrapper


def plain_name(name: str) -> str:
    """A module's or a tensor's name, as it is without torch's wrappers."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def swap_worker_info(info: Any) -> Any:
    """Set what `torch.utils.data.get_worker_info` returns. Returns what it was."""
    worker = torch.utils.data._utils.worker
    before, worker._worker_info = worker._worker_info, info
    return before


def unwrapped(module: nn.Module) -> nn.Module:
    inner = next((child for name, child in module.named_children() if name in _WRAPPED), None)
    return module if inner is None else unwrapped(inner)


def make_wrapper(cls: Any, like: Tensor, device: torch.device) -> Any:
    """A tensor of that subclass with no storage, whose operations go to `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(
        cls, like.shape, strides=like.stride(), dtype=like.dtype, device=device
    )


def make_dense_wrapper(cls: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def mutates(op: Any) -> bool:
    """For an operation that `__torch_dispatch__` is given."""
    return bool(op._schema.is_mutable)


def in_backward() -> bool:
    """Whether autograd has called this code, as it does for a recomputation."""
    return torch._C._current_graph_task_id() != -1


def may_be_differentiated() -> bool:
    """Whether a backward pass may follow what runs now. If that cannot be told, it may.

    Gradients are also off in the forward pass of a `Function`, such as a reentrant checkpoint,
    and only there forward-mode ones are too. Its node has edges if they were on outside it.
    """
    if torch.is_grad_enabled():
        return True
    if torch.is_inference_mode_enabled() or torch._C._is_fwd_grad_enabled():
        return False
    apply, frame, nodes = torch.autograd.Function.apply.__code__, sys._getframe(), []
    while (caller := frame.f_back) is not None:
        if caller.f_code is apply:
            nodes.append(frame.f_locals.get(next(iter(frame.f_code.co_varnames), "")))
        frame = caller
    return not nodes or any(getattr(node, "next_functions", True) for node in nodes)


def saved_tensors_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The innermost pair, to pack and to unpack."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def unpack_hooks(node: Any, names: tuple[str, ...]) -> list[Callable[..., Any] | None]:
    """Of those operands of a node that are tensors. None if one is not saved."""
    slots = (getattr(node, f"_raw_saved_{name}", None) for name in names)
    return [slot.unpack_hook for slot in slots if slot is not None]


def saved_value(node: Any, name: str) -> Any:
    return getattr(node, f"_saved_{name}")


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def before_loading(callback: Callable[[nn.Module, Mapping[str, Any], str], None]) -> None:
    """From now on, `load_state_dict` calls it for each module, with the state and the prefix."""
    original = nn.Module._load_from_state_dict

    def load(module: nn.Module, state: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        callback(module, state, prefix)
        original(module, state, prefix, *args, **kwargs)

    nn.Module._load_from_state_dict = load  # type: ignore[method-assign, assignment]


def registered(module: nn.Module, name: str) -> Tensor | nn.Module | None:
    """Its parameter or child. A wrapper's `__getattr__` may not work while it is being built."""
    return module._parameters.get(name, module._modules.get(name))


def was_read_from_json(lora_config: Any) -> bool:
    """peft keeps no other sign of that: a literal in a script is interned, and JSON's is not."""
    return lora_config.bias is not sys.intern("".join(list(lora_config.bias)))


def was_loaded_by_transformers(tensor: Tensor) -> bool:
    return getattr(tensor, "_is_hf_initialized", False)


def count_changes(tensor: Tensor) -> int:
    """In place, and not through `.data`."""
    return tensor._version


def inner_schedulers(scheduler: object) -> list[Any]:
    """Those that a `SequentialLR` or a `ChainedScheduler` is made of."""
    return list(getattr(scheduler, "_schedulers", ()))


def count_gradient_hooks(tensor: Tensor) -> int:
    return len(tensor._backward_hooks or ()) + len(tensor._post_accumulate_grad_hooks or ())


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Of `register_hook`, which `autograd.grad` calls too."""
    return bool(tensor._backward_hooks)


def forward_hooks(module: nn.Module) -> list[dict[int, Callable[..., Any]]]:
    """The module's own tables of those before and after its forward, by their handles' ids."""
    return [module._forward_pre_hooks, module._forward_hooks]


def add_hook_like(module: nn.Module, other: nn.Module, hook: Any, new: Any) -> None:
    """Register `new` on the module, in the way that the forward hook `hook` is on the other."""
    before, after = forward_hooks(other)
    for key in (key for key, known in before.items() if known is hook):
        module.register_forward_pre_hook(
            new, with_kwargs=key in other._forward_pre_hooks_with_kwargs
        )
    for key in (key for key, known in after.items() if known is hook):
        module.register_forward_hook(new, with_kwargs=key in other._forward_hooks_with_kwargs)


def all_hooks(module: nn.Module) -> list[dict[int, Callable[..., Any]]]:
    """Those, and the tables for the backward pass."""
    return [*forward_hooks(module), module._backward_pre_hooks, module._backward_hooks]


def global_hooks() -> list[dict[int, Callable[..., Any]]]:
    """The same four, for the hooks of all modules."""
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [vars(nn.modules.module)[f"_global_{kind}_hooks"] for kind in kinds]


def on_clipping_nothing(callback: Callable[[], None]) -> None:
    """From now on, `clip_grad_norm_` calls `callback` whenever it finds no gradient."""
    original = clip_grad._get_total_norm

    def total_norm(tensors: Any, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(tensors, list) and not tensors:
            callback()
        return original(tensors, *args, **kwargs)

    vars(clip_grad)["_get_total_norm"] = total_norm


def import_optimizer_dependencies() -> None:
    """Every optimizer makes this slow import at its first use."""
    importlib.import_module("torch._dynamo")


def dataset_steps(dataset: Any) -> list[Any]:
    """Of which a Hugging Face `IterableDataset` is made, such as a file's reader or a shuffle."""
    inner = [getattr(dataset, name, None) for name in ("_ex_iterable", "ex_iterable")]
    inner += getattr(dataset, "ex_iterables", ())
    return [x for step in inner if step is not None for x in (step, *dataset_steps(step))]


def count_cuda_devices() -> int:
    """As CUDA counts them. `torch.cuda.device_count` may ask NVML."""
    return torch._C._cuda_getDeviceCount()


def gloo_options(timeout: timedelta, address: str) -> Any:
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()
    options._timeout, options._devices = timeout, [gloo.create_device(hostname=address)]
    return options


def set_timeout(options: Any, timeout: timedelta) -> None:
    """In the options of any backend of torch.distributed."""
    options._timeout = timeout


def weights_initializer(model: nn.Module) -> Callable[[nn.Module], object] | None:
    """The function with which a transformers model fills one of its modules."""
    return getattr(model, "_init_weights", None)


def keys_to_ignore(model: nn.Module) -> list[str]:
    """Patterns for the stored tensors that a transformers model is known not to need."""
    return list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())


def as_saved(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under the names and in the shapes that a transformers model's `save_pretrained` writes."""
    loading = importlib.import_module("transformers.core_model_loading")
    return dict(loading.revert_weight_conversion(model, tensors))


def loading_rules(model: nn.Module) -> Callable[[str], tuple[str, Any]]:
    """What a transformers model's `from_pretrained` does with a stored name.

    The function gives its new name, and what `convert` needs if the values change too, or None.
    """
    loading = importlib.import_module("transformers.core_model_loading")
    mapping = importlib.import_module("transformers.conversion_mapping")
    rules = mapping.get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]

    def apply(key: str) -> tuple[str, Any]:
        renamed = loading.rename_source_key(key, renamings, [])[0]
        for converter in converters:
            target, pattern = loading.rename_source_key(renamed, [], [converter])
            if pattern is not None:
                return renamed, (converter, pattern, target)
        return renamed, None

    return apply


def conversion_targets(conversion: Any) -> list[str]:
    """The names of the tensors that it makes."""
    converter, _, first = conversion
    patterns = converter.target_patterns
    return [first.replace(patterns[0], pattern) for pattern in patterns]


def convert(model: Any, sources: list[tuple[str, Any, Tensor]]) -> dict[str, Tensor]:
    """From each stored tensor's name, conversion and values, in the order of their numbers."""
    rule, _, target = sources[0][1]
    converter = copy.deepcopy(rule)
    for key, (_, pattern, _), values in sources:
        converter.add_tensor(target, key, pattern, values)
    made = converter.convert(target, model=model, config=model.config)
    return {name: x[0] if isinstance(x, list) else x for name, x in made.items()}


def experts_implementation(experts: Any) -> str | None:
    return experts.config._experts_implementation


def has_experts_implementation(module: nn.Module) -> bool:
    return hasattr(getattr(module, "config", None), "_experts_implementation")


def set_experts_implementation(experts: Any, name: str) -> None:
    experts.config._experts_implementation = name


def attention_in(config: Any) -> str | None:
    return config._attn_implementation


def set_attention(config: Any, name: str) -> None:
    """Unlike a model's `set_attn_implementation`, it works for any model."""
    config._attn_implementation = name


def set_expert_parallel(experts: Any) -> bool:
    """Make transformers mask the routes to other workers. False if it has no such flag."""
    if has_flag := hasattr(experts, "_is_expert_parallel"):
        experts._is_expert_parallel = True
    return has_flag
