"""What a model returns in a stage that does not have the head.

The last stage runs the same code on the real outputs, and sends back the gradients. So here any
arithmetic may give the placeholder again, and only a read is an error.
"""

import dis
import inspect
from collections.abc import Collection, Iterator
from typing import Any, NoReturn

from torch import Tensor

from ntp import private
from ntp.errors import UsageError

_READS = {"item", "tolist", "numpy", "backward"}
_SIZES = {"shape", "size", "dim", "ndim", "numel", "dtype"}
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
# With comparisons, or `if loss != loss:` would go one way here and another in the last stage.
_OTHERS = ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne")


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise UsageError(
        "Only the last pipeline stage has the model's outputs, and this stage tried to read one. "
        "Read step.loss after `with step:`. For a loss that reads the outputs, replace the `for` "
        "by step.run(fn), which runs the code after the model's last call in that stage alone."
    )


class Placeholder:
    """`own` has the ids of the parameters that the last stage lacks.

    If it is `lenient`, it stands for the logits and the other outputs too.
    """

    def __init__(self, own: Collection[int], device: Any, lenient: bool) -> None:
        self._own, self.device, self._lenient = own, device, lenient

    __bool__ = __float__ = __int__ = __index__ = __len__ = __array__ = _refuse

    def __getattr__(self, name: str) -> "Placeholder":
        if name.startswith("_"):
            raise AttributeError(name)
        arithmetic = name.endswith("loss") or (hasattr(Tensor, name) and name not in _SIZES)
        if name in _READS or not (self._lenient or arithmetic):
            _refuse()
        return self

    def __getitem__(self, key: Any) -> "Placeholder":
        return self.__getattr__(key) if isinstance(key, str) else self

    def __iter__(self) -> Iterator["Placeholder"]:
        """For `logits, loss = model(...)`. Only the caller's code says how many there are."""
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        if dis.opname[caller.f_code.co_code[caller.f_lasti]] != "UNPACK_SEQUENCE":
            _refuse()
        return iter([self] * caller.f_code.co_code[caller.f_lasti + 1])

    def __format__(self, spec: str) -> str:
        return _refuse() if spec else repr(self)

    def __repr__(self) -> str:
        return "<an output of the last stage>"

    def __call__(self, *args: Any, **kwargs: Any) -> "Placeholder":
        """Any method or operator."""
        for operand in private.tree_leaves((args, kwargs)):
            if isinstance(operand, Tensor) and not _leaves(operand).isdisjoint(self._own):
                raise UsageError(
                    "The loss has a term that is computed from an earlier pipeline stage's "
                    "parameters or activations, and only the last stage's loss counts. Use the "
                    "optimizer's weight_decay for a penalty, or layout.stages=1."
                )
        return self

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = private.tree_leaves((args, kwargs))
        return next(x for x in leaves if isinstance(x, cls))(args, kwargs)


for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS):
    setattr(Placeholder, f"__{_name}__", Placeholder.__call__)


def _leaves(tensor: Tensor) -> set[int]:
    """The ids of the tensors that would get a gradient from it."""
    found, seen, nodes = {id(tensor)} if tensor.requires_grad else set(), set(), [tensor.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            found.add(id(getattr(node, "variable", None)))
            nodes += [earlier for earlier, _ in node.next_functions]
    return found
