"""A model with a plan applied: its geometry, its tensors and the share that it stores."""

import functools
import math
import os
import statistics
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ntp import private
from ntp.errors import InvariantError, UsageError
from ntp.layout.grid import Grid
from ntp.layout.units import REPLICATED, Geometry, Share, Span
from ntp.parallel.identity import STARTING_NAME, STARTING_WEIGHTS, identify_model
from ntp.parallel.layers.attention import ShardedAttention
from ntp.parallel.layers.blocks import ShardedMLP
from ntp.parallel.layers.experts import ShardedDenseExperts, ShardedExperts
from ntp.parallel.layers.items import counter_for
from ntp.parallel.layers.packing import Packing
from ntp.parallel.layers.projection import override
from ntp.parallel.layers.region import Context, refuse_fp16
from ntp.parallel.layers.vocabulary import (
    ShardedEmbedding,
    ShardedHead,
    count_tokens,
    has_standard_loss,
)
from ntp.parallel.plans import plan as forms
from ntp.parallel.plans.families import (
    DerivedPlan,
    is_pretrained,
    plan_for,
    refuse_old_transformers,
    unwrap,
)
from ntp.parallel.plans.placement import Cut
from ntp.parallel.plans.registry import Entry, Registry, matching
from ntp.parallel.plans.spans import Spans
from ntp.parallel.replicated import describe_replicated
from ntp.parallel.sequence.calls import BlockEdges
from ntp.parallel.sequence.forward import SequenceForward, split_layers
from ntp.parallel.stages.forward import StageForward

# Gives a tensor's units. The default cuts them from the tensor that the user built.
Source = Callable[[Entry, Cut], Tensor]

_SAMPLED_ELEMENTS = 256


class Sharded(Protocol):
    @property
    def module(self) -> Any: ...

    def install(self, context: Context) -> None: ...

    def resize(self, geometry: Geometry, share: Share, device: torch.device) -> None: ...


class ShardedModel:
    """The user's model under a plan. The constructor checks the plan, and `shard` applies it."""

    def __init__(
        self,
        module: nn.Module,
        plan: forms.Plan | None,
        grid: Grid,
        device: torch.device,
        gather_logits: bool = False,
        warn: Callable[[str], None] = lambda message: None,
        stage_layers: Sequence[int] = (),
        sequence_parallel: bool = False,
        beside: Context | None = None,
        frozen: bool = False,
    ) -> None:
        """`beside` is the context of any other model of the job."""
        if not isinstance(module, nn.Module):
            raise UsageError(f"job.parallelize takes an nn.Module, not a {type(module).__name__}.")
        refuse_old_transformers(module)
        self.module, self.device = private.unwrapped(module), device
        self.root = unwrap(module)
        self.origin: Path | None = None  # the folder that its weights came from
        self.context = Context(device, warn, beside)
        self.frozen: Sequence[ShardedModel] = ()  # the other models that it stands for
        registry = Registry(self.module, grid.tp, grid.stages)
        plan = plan_for(self.root) if plan is None else plan
        if plan is None:
            raise InvariantError(f"the plan of {type(self.root).__name__} has not been checked")
        self._derived = plan if isinstance(plan, DerivedPlan) else DerivedPlan()
        if self._derived.no_layers and (grid.stages > 1 or sequence_parallel):
            setting = f"stages={grid.stages}" if grid.stages > 1 else "sequence_parallel=true"
            raise UsageError(
                f"layout.{setting} needs layers that follow one another, and in "
                f"{type(self.root).__name__}, {self._derived.no_layers}. Leave the setting out."
            )
        self._blocks = _blocks(registry, self.root, plan, gather_logits)
        self.rewritten = self._modules_of(ShardedDenseExperts)  # they take other arguments now
        self.heads = self._modules_of(ShardedHead)
        ends, experts = (
            self._modules_of(ShardedEmbedding) + self.heads,
            self._modules_of(ShardedExperts),
        )
        layers = [layer.module for layer in registry.layers]
        if frozen and sum(stage_layers) != len(layers):  # that cut is the trained model's
            stage_layers = ()
        self.spans = Spans(self.root, layers, ends, experts, grid.stages, stage_layers)
        self.work = self.spans.work
        self.split_layers = split_layers(self.root, registry.layers) if sequence_parallel else []
        spaces, self.entries = registry.finish(self.spans, self.split_layers)
        self._stage_spaces = registry.stage_spaces
        self._stage_forward: StageForward | None = None
        self.parameters = [e for e in self.entries if isinstance(e.tensor, nn.Parameter)]
        stored = {id(entry.tensor): entry for entry in self.entries}
        self.buffer_places = [
            (stored[id(buffer)], owner, name)
            for owner in self.module.modules()
            for name, buffer in owner.named_buffers(recurse=False)
            if id(buffer) in stored
        ]
        self.region_of = {id(e.tensor): max(e.regions) for e in self.parameters if e.regions}
        self.regions, self.layers = registry.regions, registry.layers
        self.geometry = Geometry(spaces, grid, self.work)
        self.structure, self.options = identify_model(self.module, self.root, spaces)
        self.share = self.geometry.nothing
        for entry in self.parameters:
            if entry.tensor.requires_grad:
                refuse_fp16(entry.tensor.dtype)

    @property
    def trained(self) -> "ShardedModel":
        """Without any frozen models."""
        return self

    def check_frozen(self) -> None:
        """Refuse a frozen model that the script has changed."""

    @functools.cached_property
    def long_regions(self) -> frozenset[int]:
        """Those with at least the median work, counted in parameters: as a rule, the MLPs."""
        work = [0] * len(self.regions)
        for entry in self.parameters:
            for region in entry.regions if entry.placement.segments else ():
                if not isinstance(self.regions[region][1], nn.Embedding):
                    work[region] += math.prod(entry.placement.shape)
        typical = statistics.median_high(work)
        return frozenset(region for region, size in enumerate(work) if size >= typical)

    def shard(self, share: Share, source: Source | None = None) -> None:
        """Keep that share alone, on the device. One whole tensor is freed at a time."""
        for entry in self.entries:
            store(
                entry.tensor, (source or as_built)(entry, entry.placement.cut(share)), self.device
            )
        for buffer in self.module.buffers():
            store(buffer, buffer.detach(), self.device)
        for block in self._blocks:
            block.install(self.context)
        if counter := counter_for(self.root, self.context.items):
            override(self.root, counter, compiles=True)
        elif not self.heads and has_standard_loss(self.root):
            count_tokens(self.root, self.context)
        for part in filter(is_pretrained, self.root.modules()):  # a script may call the body
            if self.regions[0][1] in part.modules():
                Packing(part, self._derived.packs, self.context.warn)
        if self._derived.notice:
            self.context.warn(self._derived.notice)
        if self._derived.checked:
            whole = self._derived.left_whole
            self.context.warn(describe_replicated(self.entries, self.layers, whole))
        if self.split_layers:
            self._split_tokens()
        if self.spans.stages > 1:
            embeddings = self._modules_of(ShardedEmbedding)
            self._stage_forward = StageForward(
                self.root, self.layers, embeddings, self.spans, self.context
            )
        for module in self.module.modules():
            if hasattr(type(module), "save_pretrained"):
                _guard_saving(module)
        self.resized(share)
        self.options |= self._describe_weights()

    def _split_tokens(self) -> None:
        inside = {self.regions[i][1]: self.regions[i][0] for x in self.layers for i in x.regions}
        edges = {
            block.module: BlockEdges(inside[block.module], block.token_inputs, block.saving_input)
            for block in self._blocks
            if block.module in inside
            and isinstance(block, ShardedAttention | ShardedMLP | ShardedExperts)
        }
        if stray := [name for module, name in inside.items() if module not in edges]:
            raise UsageError(
                f"{stray[0]} lies inside a layer, where layout.sequence_parallel=true has only "
                "some of the tokens. Name other ntp.Layers, or turn the setting off."
            )
        partial = {id(entry.tensor): entry.name for entry in self.entries if entry.on_own_tokens}
        SequenceForward(self.root, self.split_layers, edges, partial, self.context)

    def _modules_of(self, kind: Any) -> list[nn.Module]:
        return [block.module for block in self._blocks if isinstance(block, kind)]

    def _describe_weights(self) -> dict[str, str]:
        """Their source, and with one stage a checksum of the ones that every worker has whole."""
        named = getattr(getattr(self.root, "config", None), "name_or_path", None)
        source, digest = str(self.origin or named or ""), 0
        source = os.path.abspath(source) if os.path.isdir(source) else source
        if self.spans.stages > 1:
            return {STARTING_NAME: source}
        for entry in self.parameters:
            if entry.placement.spaces == (REPLICATED,) and not entry.tensor.is_meta:
                first = entry.tensor.detach().flatten()[:_SAMPLED_ELEMENTS]
                digest = zlib.crc32(repr(first.tolist()).encode(), digest)
        return {STARTING_NAME: source, STARTING_WEIGHTS: f"{source} ({digest:08x})".strip()}

    def state_dict(self) -> dict[str, Any]:
        """The module's, of its very tensors, and under the names that it has without wrappers."""
        stored = self.module.state_dict(keep_vars=True)
        return {private.plain_name(name): value for name, value in stored.items()}

    def check_tensors(self) -> None:
        """Refuse a model that has gained or resized a tensor since it was sharded."""
        placements = {id(entry.tensor): entry.placement for entry in self.entries}
        for name, tensor in self.state_dict().items():
            if not isinstance(tensor, Tensor) or name.endswith("_extra_state"):
                continue
            known = placements.get(id(tensor))
            if known is None or tensor.shape != known.shape_of(known.cut(self.share)):
                raise UsageError(
                    f"{name} was added, replaced or resized after job.parallelize, so it would "
                    "not be saved or survive a fault. Make that change before the call, or, if it "
                    "is a cache, register it with persistent=False."
                )

    def resized(self, share: Share) -> None:
        """The tensors now store that share."""
        self.share = share
        for block in self._blocks:
            block.resize(self.geometry, share, self.device)
        self.stage = next(s for s, space in enumerate(self._stage_spaces) if share[space])
        self.context.foreign = {
            index: name
            for index, (name, module) in enumerate(self.regions)
            if self.stage not in self.spans.of([module])
        }
        self.own_regions = [i for i in range(len(self.regions)) if i not in self.context.foreign]
        if self._stage_forward is not None:
            last = self.spans.stages - 1
            own = [e for e in self.parameters if self.holds(e) and last not in self.span_of(e)]
            self._stage_forward.become(self.stage, own)

    def span_of(self, entry: Entry) -> Span:
        return self.geometry.spans[entry.placement.spaces[0]]

    def block_of(self, entry: Entry) -> int:
        """The space that names the block, whose optimizer state is kept or left as one."""
        return self.geometry.leaders[entry.placement.spaces[0]]

    def holds(self, entry: Entry) -> bool:
        """Whether it is of this worker's stage."""
        return self.stage in self.span_of(entry)


def store(tensor: Tensor, values: Tensor, device: torch.device) -> None:
    """Give a tensor new contents of any shape, and keep its identity.

    Assigning `.data` instead would leave autograd the old shape while any old loss is alive.
    """
    values = values.to(device).contiguous()
    tensor.grad = None
    if tensor.device == values.device and tensor.dtype == values.dtype:
        with torch.no_grad():
            tensor.set_(values)  # type: ignore[call-overload]
    else:
        if isinstance(tensor, nn.Parameter):
            values = nn.Parameter(values, tensor.requires_grad)
        values.__dict__.update(tensor.__dict__)
        torch.utils.swap_tensors(tensor, values)


def as_built(entry: Entry, cut: Cut) -> Tensor:
    return entry.placement.extract(entry.tensor, entry.placement.whole, cut)


def _blocks(registry: Registry, root: nn.Module, plan: forms.Plan, gather: bool) -> list[Sharded]:
    """Register the plan's blocks and layers, in the order in which the model defines them."""
    given = plan if isinstance(plan, list | tuple) else ()
    specs = [spec for spec in given if not isinstance(spec, forms.Layers)]
    if not (specs and all(isinstance(spec, forms.Block) for spec in specs)):
        raise UsageError(
            "A plan is a list of ntp.Attention, ntp.MLP, ntp.Experts and ntp.Vocabulary, with at "
            f"least one of them, and perhaps ntp.Layers. This is {plan!r}."
        )
    vocabularies = [spec for spec in plan if isinstance(spec, forms.Vocabulary)]
    if len(vocabularies) > 1:
        raise UsageError("A plan can have one ntp.Vocabulary. Leave other embeddings out of it.")
    order = {module: place for place, module in enumerate(root.modules())}
    named = [
        (name, module, spec)
        for spec in plan
        if not isinstance(spec, forms.Vocabulary)
        for name, module in matching(root, spec.module)
    ]
    named.sort(key=lambda match: order[match[1]])
    kinds: dict[type, Callable[..., Sharded]] = {
        forms.Attention: ShardedAttention,
        forms.MLP: ShardedMLP,
        forms.Experts: ShardedExperts,
        forms.DenseExperts: ShardedDenseExperts,
    }
    embeddings = [ShardedEmbedding(registry, *matching(root, v.embedding)[0]) for v in vocabularies]
    blocks: list[Sharded] = [*embeddings]
    for name, module, spec in named:
        if not isinstance(spec, forms.Layers):
            blocks.append(kinds[type(spec)](registry, name, module, spec))
    for vocabulary, embedding in zip(vocabularies, embeddings, strict=True):
        if vocabulary.head is not None:
            name, module = matching(root, vocabulary.head)[0]
            blocks.append(ShardedHead(registry, name, module, embedding, root, gather))
    for name, module, spec in named:
        if isinstance(spec, forms.Layers):
            registry.layer(name, module)
    return blocks


def _guard_saving(module: Any) -> None:
    save = module.save_pretrained

    def save_pretrained(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("state_dict") is None:
            raise UsageError(
                "This worker has only its part of the weights. Call weights = "
                "job.full_state_dict() in every worker, then model.save_pretrained(folder, "
                "state_dict=weights) in the leader."
            )
        return save(*args, **kwargs)

    module.save_pretrained = save_pretrained
