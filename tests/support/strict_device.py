"""A second device with CUDA's manners, on the CPU: no mixed operands, and every read is counted.

Its streams check the order of all operations: see `stream_order`.
"""

import functools
from types import SimpleNamespace

import torch
from torch.utils import backend_registration

from tests.support import stream_order

NAME = "strict"
aten = torch.ops.aten
reads = []  # the operations that made the host wait for the device
registered = {}  # the size of each range of host memory that the device can copy into directly
_libraries = []

_NESTED = list, tuple
_CPU = torch.device("cpu")
_COPIES = {aten.copy_.default, aten._to_copy.default}
_READS = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten.is_nonzero}


class StrictTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls,
            inner.shape,
            strides=inner.stride(),
            storage_offset=inner.storage_offset(),
            dtype=inner.dtype,
            device=f"{NAME}:0",
        )
        wrapper.host = inner
        return wrapper

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, value):
        torch.Tensor.data.__set__(self, value)
        self.host = value.host

    def __repr__(self):
        return f"strict({self.host!r})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs, mutable = kwargs or {}, op._schema.is_mutable
        tensors = _tensors((*args, *kwargs.values()))
        if op not in _COPIES and any(not isinstance(x, cls) and x.dim() for x in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
        target = _tensors(kwargs.get("out", args[0])) if mutable and op not in _COPIES else []
        if not all(isinstance(x, cls) for x in target):
            raise RuntimeError(f"Cannot write a device result to a host tensor, in {op}")
        to_host = str(kwargs.get("device")) == "cpu" or (
            op is aten.copy_.default and not isinstance(args[0], cls)
        )
        if to_host and args[2:] == (True,) and _is_registered(args[0]):
            return stream_order.current_stream().copy_later(args[0], args[1].host)
        waits = op.overloadpacket in _READS or (to_host and op in _COPIES)
        if waits:
            reads.append(str(op))
        if not op.is_view:
            stream_order.current_stream().admit()

        result = op(*_map(_unwrap, args), **{k: _map(_unwrap, x) for k, x in kwargs.items()})
        if not (op.is_view or op.overloadpacket is aten.set_):
            _check_order(op, args, kwargs, tensors, [] if to_host else result)
        if waits and not (kwargs.get("non_blocking") or args[2:] == (True,)):
            stream_order.current_stream().synchronize()
        if to_host:
            return result
        wrappers = {id(x.host): x for x in tensors if isinstance(x, cls)} if mutable else {}

        def wrap(inner):
            if id(inner) not in wrappers:
                return cls(inner) if isinstance(inner, torch.Tensor) else inner
            wrapper = wrappers[id(inner)]
            if (wrapper.shape, wrapper.stride()) != (inner.shape, inner.stride()):
                wrapper.data = cls(inner)  # as after `set_`, or a resized `out`
            return wrapper

        return _map(wrap, result)


# An operator's values nest only in lists and tuples. torch's pytree is far slower.
def _tensors(value):
    if isinstance(value, _NESTED):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _map(function, value):
    if isinstance(value, _NESTED):
        return type(value)([_map(function, item) for item in value])
    return function(value)


def _unwrap(value):
    if isinstance(value, StrictTensor):
        return value.host
    return _CPU if isinstance(value, torch.device) else value


def _check_order(op, args, kwargs, tensors, result):
    written = [] if op._schema.is_mutable else _tensors(result)
    for place, name in _outputs(op):
        given = _tensors(args[place] if place < len(args) else kwargs.get(name))
        written += [x.host for x in given if isinstance(x, StrictTensor)]
    shaped_like = "_like" in op.__name__ or op.__name__.startswith("new_")
    read = [x.host for x in tensors if isinstance(x, StrictTensor) and not shaped_like]
    stream_order.current_stream().run(op, read, written)


@functools.cache
def _outputs(op):
    arguments = enumerate(op._schema.arguments)
    return [(place, x.name) for place, x in arguments if x.alias_info and x.alias_info.is_write]


def _is_registered(tensor):
    low, high = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    met = [(at, at + size) for at, size in registered.items() if at < high and low < at + size]
    if met and not (met[0][0] <= low and high <= met[0][1]):
        raise RuntimeError("CUDA error: invalid argument, for a copy across a registration's end")
    return bool(met)


def _register(address, size, flags):
    if any(at < address + size and address < at + n for at, n in registered.items()):
        return 712
    registered[address] = size
    return 0


def _allocated(inner):
    stream_order.current_stream().run("an allocation", [], [inner])
    return StrictTensor(inner)


class _Module(backend_registration._DummyBackendModule):
    Stream, Event = stream_order.Stream, stream_order.Event
    stream = staticmethod(stream_order.stream)
    current_stream = staticmethod(stream_order.current_stream)
    set_device = staticmethod(stream_order.set_device)

    runtime = SimpleNamespace(
        cudaHostRegister=_register,
        cudaHostUnregister=lambda address: 0 if registered.pop(address, None) else 713,
        cudaGetErrorString="error {}".format,
    )

    def cudart(self):
        return self.runtime

    def synchronize(self, device=None):
        reads.append("synchronize")
        stream_order.synchronize()

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


def install():
    """Once in a process, and for good."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)

    def empty(size, dtype=None, memory_format=None, **_):
        return _allocated(torch.empty(size, dtype=dtype, memory_format=memory_format))

    def empty_strided(size, stride, dtype=None, **_):
        return _allocated(torch.empty_strided(size, stride, dtype=dtype))

    def copy_from(source, to, non_blocking=False):
        if not isinstance(to, StrictTensor):
            reads.append("copy to host")
        getattr(to, "host", to).copy_(getattr(source, "host", source))
        return to

    library.impl("empty.memory_format", empty, "PrivateUse1")
    library.impl("empty_strided", empty_strided, "PrivateUse1")
    library.impl("_copy_from", copy_from, "PrivateUse1")
