"""Proposes how to split the blocks of a transformers model. `ntp.parallel.checked` tries that.

A config's `base_model_tp_plan` says which projections are split by column and by row, and what all
heads share. It gives no unit, and is often partial. Sizes and the library's usual names supply
the rest. Where they leave a doubt there are several proposals, the likeliest first.
"""

import copy
import functools
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from ntp import private
from ntp.parallel.plans.plan import MLP, Attention, Block, DenseExperts, Experts

_ROWS = (
    *("o_proj", "out_proj", "dense", "c_proj", "wo"),
    *("down_proj", "fc2", "fc_out", "w2", "dense_4h_to_h", "output_linear"),
)
_HEAD_DIMS = ("v_head_dim", "head_dim", "head_size")
_HEAD_COUNTS = ("num_k_heads", "num_heads", "num_attention_heads", "n_heads", "n_head")
_WIDTHS = ("split_size", "embed_dim", "hidden_size", "all_head_size")  # if they are of all heads
_OF_RECURRENCE = ("num_v_heads", "key_dim", "value_dim", "conv_dim")
_LATENT = ("q_proj", "q_b_proj", "kv_b_proj")
_QKV = "key_dim", "key_dim", "value_dim"

Styles = Mapping[str, str]  # what transformers declares for each part of a module


def is_projection(module: Any) -> bool:
    base = getattr(module, "base_layer", module)
    return isinstance(base, nn.Linear) or type(base).__name__ == "Conv1D"


def proposals(
    module: nn.Module, name: str, declared: Styles
) -> Iterator[tuple[nn.Module, list[Block]]]:
    """For each block inside `module`. Names are relative to the model that has declared those."""
    for part, child in private.unwrapped(module).named_children():
        child, path = private.unwrapped(child), f"{name}.{part}"
        if part == "experts":
            found = _experts(path, child, module)
        else:
            found = _column_row(path, child, _styles(path, declared))
        if found:
            yield child, found
        elif part != "experts":  # a list of them is called on other tokens each time
            yield from proposals(child, path, declared)


def _styles(path: str, declared: Styles) -> Styles:
    prefix = re.sub(r"(?<=\.)\d+(?=\.|$)", "*", path) + "."
    return {key.removeprefix(prefix): x for key, x in declared.items() if key.startswith(prefix)}


def _experts(path: str, module: nn.Module, mixture: nn.Module) -> list[Block]:
    if not any(tensor.dim() == 3 for tensor in module.parameters()):
        return []
    takes = inspect.signature(getattr(module, "base_layer", module).forward).parameters
    if len(takes) == 1 and hasattr(mixture, "router") and hasattr(mixture, "shared_expert"):
        return [DenseExperts(path)]
    return [Experts(path, resize=_count_experts)]


def _count_experts(module: Any, count: int) -> None:
    module.num_experts = count


def _column_row(path: str, module: Any, styles: Styles) -> list[Block]:
    sizes = {n: _sizes(x) for n, x in module.named_children() if is_projection(x)}
    rows = [n for n in sizes if styles.get(n, "").startswith("rowwise")]
    row = next((n for n in (*_ROWS, *rows) if n in (rows or sizes)), None)
    if row is None or len(sizes) < 2 or not sizes[row][1]:
        return []
    total, outputs = sizes[row][1], {n: size[0] for n, size in sizes.items() if n != row}
    parts = {n: x for n, x in _parts(module).items() if n != row}
    if hasattr(module, "num_k_heads") and hasattr(module, "conv1d"):
        return [_recurrent(path, module, row, parts)]
    if any(isinstance(x, nn.Conv1d) for x in module.modules()):
        return []  # Mamba and its kin, whose channels share a state
    dim = next((x for x in _HEAD_DIMS if _is_count(module, x)), None)
    if dim is not None and not total % getattr(module, dim):
        return list(_attention(Attention(path, output=row, head_dim=dim), module, outputs, styles))
    inputs = [n for n, size in outputs.items() if size and not size % total]
    shared = [n for n in parts if n not in inputs]
    if not inputs or len(inputs) < len(outputs):
        return []
    return [MLP(path, inputs=inputs, output=row, shared=shared)]


def _recurrent(path: str, module: Any, row: str, parts: Mapping[str, Any]) -> Attention:
    """A gated delta net. Its unit is a key head, with the value heads that it serves."""
    shared = [n for n in parts if n.endswith("norm")]
    per_head = {n: _QKV if n in ("conv1d", "in_proj_qkv") else () for n in parts if n not in shared}
    return Attention(
        path,
        inputs=(),
        output=row,
        heads="num_k_heads",
        shared=shared,
        per_head=per_head,
        resize=functools.partial(_resize, _OF_RECURRENCE, False),
    )


def _attention(
    spec: Attention, module: Any, outputs: Mapping[str, int], styles: Styles
) -> Iterator[Attention]:
    dim, total = getattr(module, str(spec.head_dim)), _sizes(getattr(module, spec.output))[1]
    heads, parts = total // dim, _parts(module)
    queries = [n for n in outputs if n in ("q_proj", "q_gate_proj")]
    readings: list[tuple[Sequence[str], Sequence[str]]] = [((), ())]  # `inputs`, and `per_head`
    if "kv_b_proj" in outputs:
        readings = [((), [n for n in _LATENT if n in outputs])]
    elif queries and {"k_proj", "v_proj"} <= outputs.keys():
        readings = [((queries[0], "k_proj", "v_proj"), ())]
    elif fused := [n for n, size in outputs.items() if size > total][:1]:
        readings = [(fused, ()), ((), fused)]  # all queries first, or each head's three together
    widths = tuple(x for x in _WIDTHS if getattr(module, x, None) == total)
    resize = functools.partial(_resize, widths, _reads_config(module))

    for inputs, known in readings:
        roles: dict[str, list[str]] = {"per_head": [*known], "per_kv_head": []}
        roles |= {"shared": [], "full_norms": []}
        for name, part in parts.items():
            if name not in (*inputs, *known, spec.output):
                role = _role(name, part, styles.get(name, ""), heads, dim, outputs)
                roles[role].append(name)
        roles["full_norms"].sort(key=lambda name: name.startswith("k"))
        if inputs or roles["per_head"]:
            yield replace(spec, inputs=inputs, resize=resize, **roles)  # type: ignore[arg-type]


def _role(
    name: str, part: Any, style: str, heads: int, dim: int, outputs: Mapping[str, int]
) -> str:
    """The argument of `Attention` that should name a submodule or a parameter."""
    if "colwise" in style:
        return "per_head"
    if name in outputs:  # a gate, or what makes a latent
        gates = outputs[name] in (heads, heads * dim) and re.match("g(ate)?_", name)
        return "per_head" if gates else "shared"
    if isinstance(part, nn.Parameter):
        return "per_head" if part.shape[:1] in ((heads,), (heads * dim,)) else "shared"
    weight, own = getattr(part, "weight", None), outputs.get(f"{name[0]}_proj")
    if not isinstance(weight, nn.Parameter) or weight.numel() != own or "kv_b_proj" in outputs:
        return "shared"
    if weight.dim() == 2:  # a norm with weights of its own for each head
        return "per_kv_head" if name.startswith("k") else "per_head"
    return "shared" if own == dim else "full_norms"


def _resize(widths: Sequence[str], in_config: bool, module: Any, heads: int, kv_heads: int) -> None:
    """Sets the attributes in which transformers' attention modules keep their counts."""
    counts = [name for name in _HEAD_COUNTS if _is_count(module, name)]
    values = dict.fromkeys(counts, heads)
    for name in widths if counts else ():
        values[name] = getattr(module, name) // getattr(module, counts[0]) * heads
    values |= {"num_key_value_heads": kv_heads, "num_key_value_groups": heads // kv_heads}
    vars(module).update({name: value for name, value in values.items() if name in vars(module)})
    if in_config:
        module.config = copy.copy(module.config)  # the model's own must go on describing the whole
        module.config.num_attention_heads = heads


def _reads_config(module: nn.Module) -> bool:
    forwards = (inspect.unwrap(x.forward) for x in type(module).__mro__ if hasattr(x, "forward"))
    codes = (getattr(forward, "__code__", None) for forward in forwards)
    reads = any("num_attention_heads" in getattr(code, "co_names", ()) for code in codes)
    return reads and hasattr(module, "config") and not hasattr(module, "num_attention_heads")


def _parts(module: nn.Module) -> dict[str, Any]:
    """Its own parameters, and its children that have any."""
    children = {n: x for n, x in module.named_children() if any(True for _ in x.parameters())}
    return dict(module.named_parameters(recurse=False)) | children


def _sizes(projection: Any) -> tuple[int, int]:
    """Its outputs and its inputs."""
    base = getattr(projection, "base_layer", projection)
    return (
        (base.out_features, base.in_features) if isinstance(base, nn.Linear) else (base.nf, base.nx)
    )


def _is_count(module: nn.Module, name: str) -> bool:
    return type(vars(module).get(name)) is int and vars(module)[name] > 0
