"""Wrapper tensors, their storages and their identity."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils import _pytree

from torchspill._torch.base import CPU, C, Key, bits_of
from torchspill._torch.cuda import cuda_tensor_over

no_torch_function = C._disabled_torch_function_impl
make_wrapper: Any = Tensor._make_wrapper_subclass
without_subclass_functions = C.DisableTorchFunctionSubclass
without_torch_function = C.DisableTorchFunction
any_autocast = C._is_any_autocast_enabled
without_dispatch = C._DisableTorchDispatch
own_storage: Callable[[Tensor], UntypedStorage] = C.TensorBase.untyped_storage
get_data: Callable[[Tensor], Tensor] = C.TensorBase.data.__get__
set_data: Callable[[Tensor, Tensor], None] = C.TensorBase.data.__set__
set_conj: Callable[[Tensor, bool], None] = C._set_conj
set_neg: Callable[[Tensor, bool], None] = C._set_neg
forbid_data_pointer: Callable[[Tensor], None] = C._set_throw_on_mutable_data_ptr


# as_class(cls, tensor, requires_grad=False) is a tensor of that class, with the same storage and layout.
as_class: Callable[..., Any] = Tensor._make_subclass


def storage_at(address: int, nbytes: int, owner: object = None, device: torch.device = CPU) -> UntypedStorage:
    """A storage over memory that it does not own. It keeps ``owner`` alive, and so do its tensors."""
    storage = C._construct_storage_from_data_pointer(address, device, nbytes)
    storage.owner = owner
    return storage  # type: ignore[no-any-return]


_empty_tensors: dict[tuple[torch.dtype, bool], Tensor] = {}


def tensor_over(storage: UntypedStorage, dtype: torch.dtype, *layout: Any) -> Tensor:
    """With this offset, shape and stride. No tracer sees it being made."""
    if storage.device != CPU:
        return cuda_tensor_over(storage, dtype, *layout)
    with without_dispatch(), without_torch_function():
        key = dtype, torch.is_inference_mode_enabled()
        if (empty := _empty_tensors.get(key)) is None:
            with C._DisableFuncTorch():
                empty = _empty_tensors[key] = torch.empty(0, dtype=dtype, device=CPU)
        return get_data(empty).set_(storage, *layout)


storage_id: Callable[[UntypedStorage], int] = operator.attrgetter("_cdata")


def storage_is_held(holder: object, name: str) -> bool:
    """Whether the storage in this attribute has a tensor, or is referred to from anywhere else."""
    # The two references are the attribute and the argument. A variable here would be a third.
    return (
        sys.getrefcount(getattr(holder, name)) > 2 or C._storage_Use_Count(getattr(holder, name)._cdata) > 1
    )


def borrows_its_memory(storage: UntypedStorage) -> bool:
    """Whether the memory belongs to something that torch cannot see, such as an array or a file."""
    if storage.is_shared():
        return True
    if storage.resizable() or not storage.nbytes() or hasattr(storage, "owner"):
        return False
    # torch.load's storages cannot be resized either. But only torch's own memory can be copied on write.
    tensor = torch.empty(0, dtype=torch.uint8, device=CPU).set_(storage)
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:
        return True
    tensor.data_ptr()  # Takes the memory back from the clone, which has gone, with no copy.
    return False


_keys_of = C._dispatch_keys
_COMMONEST_KEYS = {
    bits_of(Key.CPU, Key.ADInplaceOrView, Key.AutogradCPU, Key.AutocastCPU),
    bits_of(Key.CUDA, Key.ADInplaceOrView, Key.AutogradCUDA, Key.AutocastCUDA),
}


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is only a layout over memory: not sparse, nested, lazy, meta, or a wrapper."""
    return _keys_of(tensor).raw_repr() in _COMMONEST_KEYS or (
        not tensor.is_meta
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor._python_dispatch)  # type: ignore[attr-defined]
        and not (C._functorch.is_functorch_wrapped_tensor(tensor) or tensor._is_zerotensor())
        and C._has_storage(tensor)
    )


def printed_edge(tensor: Tensor) -> int | None:
    """How many items of each end ``repr`` shows. None if it shows all."""
    options = torch._tensor_str.PRINT_OPTS
    return options.edgeitems if tensor.numel() > options.threshold else None


def summary_of(tensor: Tensor) -> str:
    """``repr``, as if it were large."""
    with torch._tensor_str.printoptions(threshold=0):
        return repr(tensor)


def inner_tensors(tensor: Tensor) -> list[tuple[str, Tensor]]:
    """Those that a wrapper says it is made of, by torch's flatten protocol."""
    flatten = getattr(type(tensor), "__tensor_flatten__", None)
    parts = () if flatten is None else ((name, getattr(tensor, name)) for name in flatten(tensor)[0])
    return [(name, part) for name, part in parts if isinstance(part, Tensor)]


def is_marked_parameter(tensor: Tensor) -> bool:
    return bool(tensor.__dict__.get("_is_param", False))


map_only: Any = _pytree.tree_map_only


def other_holders(tensor: Tensor) -> int:
    """How many graph nodes, views and other C++ objects refer to the tensor."""
    return int(C.TensorBase._use_count(tensor)) - 1


base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")


def swap_contents(tensor: Tensor, other: Tensor) -> None:
    """Makes ``tensor`` what ``other`` was, with its identity, attributes, weak references and hooks.

    ``torch.utils.swap_tensors`` refuses weakly referenced tensors, and silently disables hooks.
    """
    C._autograd._unsafe_set_version_counter(*_versions_of(other, tensor))
    swap_whole(tensor, other)
    # The hooks live in dicts on the Python object. Their setters attach them to the new contents.
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        hooks = getattr(tensor, name)
        if hooks is not None:
            setattr(tensor, name, hooks)


def swap_whole(tensor: Tensor, other: Tensor) -> None:
    """Each object gets all that the other stood for, with its version, gradient and hooks."""
    C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__


def _versions_of(target: Tensor, source: Tensor) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    if target.is_inference() or source.is_inference():
        return (), ()
    return (target,), (source._version,)
