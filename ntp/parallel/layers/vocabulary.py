"""The sharded embedding and output head, and the loss that goes with them."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ntp import private
from ntp.errors import UsageError
from ntp.layout.loss_chunks import count_chunks
from ntp.layout.units import Geometry, Share, block_size
from ntp.parallel.layers import loss
from ntp.parallel.layers.blocks import Forward, local_index
from ntp.parallel.layers.chunks import in_chunks
from ntp.parallel.layers.deferred import Deferred, Formula, deferred
from ntp.parallel.layers.items import Items
from ntp.parallel.layers.logits import Logits, Opener, Shard, refuse_other_gradients, withhold
from ntp.parallel.layers.projection import Projection, override
from ntp.parallel.layers.region import Context
from ntp.parallel.plans.families import from_transformers
from ntp.parallel.plans.registry import Registry


class VocabularyRows:
    """A space of the vocabulary's rows, and which of them this worker holds."""

    def __init__(self, registry: Registry, name: str, size: int) -> None:
        self.size, self.space = size, registry.space(name, size, block_size(size, registry.tp))

    def resize(self, geometry: Geometry, share: Share, device: torch.device) -> Tensor:
        """Returns `local` on the host: each row's place in the shard, or -1."""
        table = local_index(geometry, self.space, share, -1)
        self.items = geometry.spaces[self.space].items
        self.local = table.to(device)
        self.held = (table >= 0).nonzero()[:, 0].to(device)
        return table


class ShardedEmbedding:
    def __init__(self, registry: Registry, name: str, module: nn.Module) -> None:
        if not isinstance(module, nn.Embedding):
            raise UsageError(
                f"{name} is a {type(module).__name__}, and ntp splits only an nn.Embedding. With "
                "peft, leave it out of target_modules and modules_to_save."
            )
        if module.max_norm is not None or module.sparse or module.scale_grad_by_freq:
            raise UsageError(f"{name} cannot be split with max_norm, sparse or scale_grad_by_freq.")
        self.module = module
        self.region = registry.region(name, module)
        self.rows = VocabularyRows(registry, "vocabulary rows", module.weight.shape[0])
        self._padding = module.padding_idx
        registry.claim(module.weight, self.region, 0, [(self.rows.space, 1)])

    def install(self, context: Context) -> None:
        def embed(forward: Forward, ids: Tensor) -> Tensor:
            context.enter(self.region, ())
            # An id outside the vocabulary fails here, as it would in the whole embedding.
            rows = self.rows.local.index_select(0, ids.reshape(-1)).view(ids.shape)
            weight = self.module.weight
            if len(weight) == 0:
                return context.leave(weight.new_zeros(*ids.shape, weight.shape[1]), self.module)
            partial = forward(rows.clamp(min=0)).masked_fill(rows[..., None] < 0, 0)
            return context.leave(partial, self.module)

        override(self.module, embed)

    def resize(self, geometry: Geometry, share: Share, device: torch.device) -> None:
        table = self.rows.resize(geometry, share, device)
        padding = -1 if self._padding is None else int(table[self._padding])
        self.module.padding_idx = padding if padding >= 0 else None


class ShardedHead:
    def __init__(
        self,
        registry: Registry,
        name: str,
        module: nn.Module,
        embedding: ShardedEmbedding,
        model: Any,
        gather: bool,
    ) -> None:
        self.module = module
        self._projection = Projection(name, module)
        rows = embedding.rows
        if self._projection.outputs != rows.size:
            raise UsageError(
                f"{name} has {self._projection.outputs} outputs, but the embedding has "
                f"{rows.size} rows. Leave the head out of the plan to keep it whole."
            )
        self._standard = has_standard_loss(model)
        if not (self._standard or gather):
            raise UsageError(
                f"{type(model).__name__} has a loss of its own, which needs whole logits. Call "
                "job.parallelize with gather_logits=True, or have the model compute its loss by "
                "self.loss_function = ntp.causal_lm_loss."
            )
        self.region = registry.region(name, module)
        if registry.stages > 1 and self._projection.base.weight is not embedding.module.weight:
            rows = VocabularyRows(registry, "rows of the head", rows.size)  # in another stage
        self._rows, self._model, self._gather = rows, model, gather
        self._in_model = False  # in its forward pass, where only the loss reads the logits
        self._split = False  # the latest logits
        self._stock = from_transformers(inspect.unwrap(type(model).forward))
        self._unlabelled = False  # the present call of the model, as far as can be told
        self._seen: Callable[[], Tensor | None] = lambda: None  # as the head's or the loss's logits
        for tensor, dim in self._projection.by_output():
            registry.claim(tensor, self.region, dim, [(rows.space, 1)])

    def install(self, context: Context) -> None:
        rows, self._context = self._rows, context

        def head(forward: Forward, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            (x,) = context.enter(self.region, [x])

            def project(x: Tensor) -> Tensor:
                return (
                    forward(x, *args, **kwargs) if len(rows.held) else self._projection.product(x)
                )

            if not context.products.in_backward:  # a recomputation goes as the forward pass did
                self._split = self._in_model
            if self._split:
                parameters = list(self.module.parameters())
                several = count_chunks(x.shape[:-1].numel(), x.shape[-1]) > 1
                watched = self._unlabelled and not self._stock  # for `_keep`
                if (several or watched) and not any(map(private.has_gradient_hooks, parameters)):
                    return deferred(Formula(project, None, x, parameters))
                self._seen = weakref.ref(logits := project(x))
                return logits
            logits = project(x)
            whole = logits.new_zeros(*logits.shape[:-1], rows.size)
            return context.leave(whole.index_copy(-1, rows.held, logits), self.module, [x])

        def sharded_loss(logits: Tensor, labels: Tensor, *_: Any, **options: Any) -> Tensor:
            if not self._split:
                return loss.causal_lm_loss(logits, labels, **options)
            refuse_other_gradients(logits, self.region, self.module)
            self._seen = weakref.ref(logits)
            summed = loss.sharded(context.current()[0], rows.local)
            if isinstance(logits, Deferred) and logits.is_pending:
                summed = in_chunks(summed, logits.formula, context.products)
            return loss.mean_loss(summed, logits, labels, options)

        def model(forward: Forward, *args: Any, **kwargs: Any) -> Any:
            self._in_model = self._split = True
            self._unlabelled = len(args) <= 1 and kwargs.get("labels") is None
            try:
                return withhold(forward(*args, **kwargs), self._keep)
            finally:
                self._in_model = False

        self._projection.install(context, first=True)
        override(self._projection.module, head)
        if self._standard or hasattr(self._model, "base_model_prefix"):  # the signature is known
            count_tokens(self._model, context, sharded_loss if self._standard else None)
        if not self._gather:
            override(self._model, model, compiles=True)

    def _keep(self, logits: Any) -> Opener:
        """What the model returned as its logits, for `ntp.token_log_probs` and the like."""
        context, rows = self._context, self._rows
        bound, adapters = context.current(), self._adapters()
        pending = isinstance(logits, Deferred) and logits.is_pending
        known = isinstance(logits, Tensor) and (self._stock or pending or self._is_seen(logits))

        def opened() -> Logits:
            if context.current() is not bound:
                raise UsageError("That output of the model is from another step or evaluation.")
            if not (known and logits.shape[-1] == len(rows.held)):
                raise UsageError(
                    f"ntp cannot tell that what {type(self._model).__name__} returns is its head's "
                    "logits, changed only element by element. Return those, and pass all inputs "
                    "but the first by name; or call job.parallelize with gather_logits=True."
                )
            refuse_other_gradients(logits, self.region, self.module)
            values = logits
            if adapters and isinstance(logits, Deferred) and logits.is_pending:
                if adapters != self._adapters():
                    raise UsageError(
                        "The head's adapters were switched between the call of the model and the "
                        "use of its output. Put both in the same `with model.disable_adapter():`."
                    )
                values = logits.formula.value()  # as their dropout could not be drawn again
            columns = list(map(rows.items, context.units_by_worker(rows.space)))
            return Logits(values, Shard(bound[0], columns, rows.held, rows.local, context.products))

        return opened

    def _is_seen(self, logits: Tensor) -> bool:
        unchanged = logits.is_inference() or not private.count_changes(logits)
        return logits is self._seen() and unchanged

    def _adapters(self) -> tuple[object, ...]:
        head: Any = self.module
        return (head.disable_adapters, *head.active_adapters) if hasattr(head, "lora_A") else ()

    def resize(self, geometry: Geometry, share: Share, device: torch.device) -> None:
        self._rows.resize(geometry, share, device)
        self._projection.refresh()


def count_tokens(model: Any, context: Context, replacement: Forward | None = None) -> None:
    """Have a language model's `loss_function`, or that in its place, note what it averages over."""
    compute = replacement or model.loss_function

    @torch.compiler.disable
    def loss_function(logits: Tensor, labels: Tensor, *args: Any, **options: Any) -> Tensor:
        result: Tensor = compute(logits, labels, *args, **options)
        count = loss.targets_of(labels, options)[1]
        context.items.note(result, Items(count, options.get("num_items_in_batch")))
        return result

    model.loss_function = loss_function


def has_standard_loss(model: Any) -> bool:
    """Whether it calls a `loss_function` that is the mean cross-entropy of each next token."""
    forward = inspect.unwrap(type(model).forward)
    if from_transformers(forward) and "loss_function" not in forward.__code__.co_names:
        return False
    own = getattr(model, "loss_function", None)
    stock = from_transformers(own) and getattr(own, "__name__", "") == "ForCausalLMLoss"
    return own is loss.causal_lm_loss or (stock and from_transformers(forward))
