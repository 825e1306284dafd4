"""A tensor of which each worker of a group stores only its own tokens.

It has the shape of the whole, and means the whole. An operation that is not element-wise gathers
it first, so whatever the model's code does with it between two layers is exact. Its gradient may be
split too, or whole: autograd sees no difference.

    rows   --joined-->   Split   --rows_of-->   rows          nothing is sent, in either pass
    whole  --rows_of-->  rows                                 the backward pass gathers

A worker with no token computes on one row of filler, whose gradient is 0. So no forward code or
kernel ever meets an empty dimension.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ntp import private
from ntp.errors import UsageError
from ntp.parallel.layers.tokens import Gather, Reducer, Tokens

PARTIAL = "_ntp_partial"  # in a node's metadata: behind it, gradients are sums over own tokens


class Splitting:
    """Where one model's passes are, with sequence parallelism."""

    def __init__(self, group: Callable[[], Reducer]) -> None:
        self.group = group
        self.reset()

    def reset(self) -> None:
        self.depth = 0  # of calls of the model and its parts, in which all workers are in step
        self.forward: Tokens | None = None  # of the layer that is being called
        self.backward: Tokens | None = None  # of the one that autograd is in, and may recompute
        self.entered: Tensor | None = None  # the gathered input of the block that is being called
        self.after_gather: Callable[[], None] | None = None  # the next one of the backward pass

    @property
    def layer(self) -> Tokens | None:
        return self.forward or (self.backward if private.in_backward() else None)

    def check(self, tokens: Tokens) -> None:
        """Before a gather that no edge asked for, which the peers must come to as well."""
        if not (self.depth or private.in_backward()) or tokens.group is not self.group():
            raise UsageError(
                "With layout.sequence_parallel=true each worker has only its own tokens of a "
                "hidden state, and one was read after the call of the model that made it. Have "
                "the model return it, as output_hidden_states=True does, which gathers it."
            )


@dataclass
class _Values:
    """Shared by a tensor and its aliases. Once it is gathered, only the whole counts."""

    tensor: Tensor
    gathered: bool = False


class Split(Tensor):
    """`tokens` are its leading dimensions."""

    __torch_function__: Any = private.no_torch_function
    tokens: Tokens
    splitting: Splitting
    _stored: _Values

    @staticmethod
    def __new__(cls, rows: Tensor, tokens: Tokens, splitting: Splitting) -> "Split":
        shape = (*tokens.shape, *rows.shape[1:])
        split: Split = private.make_dense_wrapper(cls, shape, rows.dtype, rows.device)
        split.tokens, split.splitting, split._stored = tokens, splitting, _Values(rows)
        return split

    def __init__(self, rows: Tensor, tokens: Tokens, splitting: Splitting) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a tensor that is split by tokens, of shape {tuple(self.shape)}>"

    @property
    def stored(self) -> Tensor:
        """What takes its memory. This and the next two are not differentiable."""
        return self._stored.tensor

    def rows(self) -> Tensor:
        return self.tokens.rows_of(self.stored) if self._stored.gathered else self.stored

    def start_gather(self, banded: bool = False) -> Gather:
        """Into a new tensor."""
        if self._stored.gathered:
            return Gather(self.stored.clone(), [])
        return self.tokens.gather(self.stored, banded)

    def tolist(self) -> Any:
        return self._whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._whole().numpy(force=force)

    def _whole(self) -> Tensor:
        if not self._stored.gathered:
            self.splitting.check(self.tokens)
            self._stored.tensor, self._stored.gathered = self.start_gather()(), True
        return self.stored

    def _like(self, rows: Tensor) -> "Split":
        return Split(rows, self.tokens, self.splitting)

    def _alias(self) -> "Split":
        alias = self._like(self.stored.new_empty(0, *self.shape[len(self.tokens.shape) :]))
        alias._stored = self._stored
        return alias

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given, name = (args, kwargs or {}), op.overloadpacket.__name__
        tensors = [x for x in private.tree_leaves(given) if isinstance(x, Tensor)]
        first = next(x for x in tensors if isinstance(x, cls))

        def call(convert: Callable[[Any], Tensor]) -> Any:
            args, kwargs = private.tree_map_only(cls, convert, given)
            return op(*args, **kwargs)

        if name in _RESHAPES and _form(call(_on_meta)) == _form(first):
            return first._alias()
        if name in _BY_SHAPE:
            return call(lambda x: x.stored.new_empty(()).expand(x.shape))
        stays = given[1].get("device") in (None, first.device)
        if _is_elementwise(op, name) and stays and all(_beside(x, first) for x in tensors):
            return private.tree_map_only(Tensor, first._like, call(cls.rows))
        result = call(cls._whole)
        return args[0] if isinstance(args[0], cls) and result is args[0].stored else result


_RESHAPES = {"alias", "detach", "view", "_unsafe_view", "expand", "slice"}
_BY_SHAPE = {"new_empty", "new_zeros", "new_ones", "new_full", "is_same_size"}


def _on_meta(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def _form(x: Tensor) -> tuple[torch.Size, torch.dtype]:
    return x.shape, x.dtype


def _is_elementwise(op: Any, name: str) -> bool:
    known = torch.Tag.pointwise in op.tags or name in ("_to_copy", "masked_fill")
    return known and not (private.mutates(op) or torch.Tag.nondeterministic_seeded in op.tags)


def _beside(x: Tensor, first: Split) -> bool:
    if isinstance(x, Split):
        return not x._stored.gathered and (x.shape, x.tokens) == (first.shape, first.tokens)
    return not x.dim()


def rows_of(x: Tensor, tokens: Tokens, splitting: Splitting) -> Tensor:
    """This worker's rows of a tensor that is split or whole, or one row of filler."""
    rows: Tensor = _RowsOf.apply(x, tokens, splitting)
    return rows


def joined(rows: Tensor, tokens: Tokens, splitting: Splitting) -> Tensor:
    """The reverse."""
    split: Tensor = _Joined.apply(rows, tokens, splitting)
    if split.grad_fn is not None:
        split.grad_fn.metadata[PARTIAL] = True  # type: ignore[index]
    return split


def gathered(x: Tensor) -> Tensor:
    """As a plain tensor."""
    whole: Tensor = _Gathered.apply(x) if isinstance(x, Split) else x
    return whole


def by_token(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """For a function that treats each token alone."""
    if not isinstance(x, Split):
        return function(x)
    return joined(function(rows_of(x, x.tokens, x.splitting)), x.tokens, x.splitting)


def own_rows(x: Tensor, tokens: Tokens) -> Tensor:
    """Not differentiable, and with no filler."""
    if not isinstance(x, Split):
        return tokens.rows_of(x)
    if x.tokens.count == tokens.count and x.tokens.group is tokens.group:
        return x.rows().detach()
    return tokens.rows_of(x._whole())


class _RowsOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tokens, splitting: Splitting) -> Tensor:
        ctx.tokens, ctx.splitting, ctx.was_split = tokens, splitting, isinstance(x, Split)
        rows = own_rows(x, tokens)
        if len(rows):
            return rows
        filler = torch.linspace(-1, 2, rows.shape[1:].numel(), device=rows.device)  # has a variance
        return filler.to(rows.dtype).view(1, *rows.shape[1:]).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        split = Split(ctx.tokens.without_filler(gradient), ctx.tokens, ctx.splitting)
        return split if ctx.was_split else split._whole(), None, None


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tokens, splitting: Splitting) -> Tensor:
        ctx.tokens, ctx.splitting, ctx.layer = tokens, splitting, splitting.layer
        return Split(tokens.without_filler(rows.detach()), tokens, splitting)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.splitting.backward = ctx.layer
        rows = own_rows(gradient, ctx.tokens)
        return rows if len(rows) else rows.new_zeros(1, *rows.shape[1:]), None, None


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Split) -> Tensor:
        return x._whole().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
