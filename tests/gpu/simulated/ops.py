"""Runs each op on the device by the CPU's kernel, over the same memory."""

import ctypes
import functools

import torch

from . import runtime, streams

aten = torch.ops.aten
CPU = torch.device("cpu")
_LIBRARIES = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")


def _over(storage, like):
    tensor = torch.empty(0, dtype=like.dtype, device=storage.device)
    tensor.set_(storage, like.storage_offset(), like.shape, like.stride())
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    if not tensor.numel():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CPU)
    storage = torch._C.TensorBase.untyped_storage(tensor)
    assert storage.data_ptr(), "A kernel was given a tensor with no memory."
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return _over(alias, tensor)


def extent(tensor, writes):
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), span * tensor.itemsize * bool(tensor.numel()), writes


def _to_device(tensor, device):
    storage = torch.UntypedStorage(tensor.untyped_storage().nbytes(), device=device)
    streams.current().launch("A result", [(storage.data_ptr(), storage.nbytes(), True)])
    ctypes.memmove(storage.data_ptr(), tensor.untyped_storage().data_ptr(), storage.nbytes())
    return _over(storage, tensor)


@functools.cache
def _signature(op):
    arguments = op._schema.arguments
    return [a.name for a in arguments], {a.name for a in arguments if a.alias_info and a.alias_info.is_write}


def _each(change, value):
    return type(value)(map(change, value)) if type(value) in (list, tuple) else change(value)


def _run(op, *args, **kwargs):
    """It makes no reference cycle, which would keep its operands alive after it has returned."""
    (names, written), device = _signature(op), torch.device("sim", 0)
    originals, ranges = {}, []

    def to_host(name, value):
        if isinstance(value, torch.device):
            return CPU
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_cpu:
            if (value.dim() or name in written) and name != "indices":
                raise RuntimeError(f"Expected all tensors to be on the same device: {name} of {op} is not.")
            return value
        alias = _on_host(value)
        originals[id(alias)] = value, alias
        ranges.append(extent(value, name in written))
        return alias

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        return originals[id(value)][0] if id(value) in originals else _to_device(value, device)

    args = [_each(functools.partial(to_host, name), value) for name, value in zip(names, args, strict=False)]
    kwargs = {name: _each(functools.partial(to_host, name), value) for name, value in kwargs.items()}
    streams.current().launch(str(op), ranges)
    result = op(*args, **kwargs)
    for original, alias in originals.values():
        if alias.shape != original.shape:  # An empty ``out`` has grown.
            grown = _to_device(alias, device)
            original.set_(grown.untyped_storage(), alias.storage_offset(), alias.shape, alias.stride())
    if isinstance(result, int | float | complex):
        streams.current().synchronize()
    return _each(to_device, result)


def _copy_from(source, target, non_blocking=False):
    stream = streams.current()
    if source.is_cpu != target.is_cpu:
        on_host = source if source.is_cpu else target
        alike = source.dtype == target.dtype and source.is_contiguous() and target.is_contiguous()
        if non_blocking and alike and runtime.is_pinned(on_host.data_ptr(), target.nbytes):
            stream.copy_later(target.data_ptr(), source.data_ptr(), target.nbytes)
            return target
        runtime.calls["blocking copy"] += 1
    stream.launch("A copy", [extent(source, False), extent(target, True)])
    _on_host(target).copy_(_on_host(source))
    if source.is_cpu != target.is_cpu:
        stream.synchronize()
    return target


def _convolution_backward(grad, x, weight, *options):
    return _run(aten.convolution_backward.default, grad, x, weight, [len(weight)], *options)


def _histogram(values, *options):
    """CUDA's takes integers."""
    return _run(aten.histc.default, values.double(), *options).to(values.dtype)


def install():
    fallback, named = _LIBRARIES
    fallback.fallback(_run, "PrivateUse1")
    for name, kernel in {
        "_copy_from": _copy_from,
        "histc": _histogram,
        "record_stream": lambda tensor, stream: None,
        "convolution_overrideable": functools.partial(_run, aten.convolution.default),
        "convolution_backward_overrideable": _convolution_backward,
    }.items():
        named.impl(name, kernel, "PrivateUse1")
