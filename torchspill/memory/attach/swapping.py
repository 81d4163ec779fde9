"""Changes a tensor from ordinary to paged, or back, while it stays the same object."""

import gc
import itertools
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torchspill import _torch as private
from torchspill.memory.attach import accumulators
from torchspill.memory.paged.parameter import (
    page_gradient,
    paged_class_for,
)
from torchspill.memory.paged.tensor import PagedTensor, drop_own_attributes
from torchspill.memory.stateful.layout import Layout
from torchspill.memory.stateful.storage import PagedStorage


def can_swap(tensor: Tensor) -> bool:
    cls = type(tensor)
    return (
        (cls is Tensor or (issubclass(cls, nn.Parameter) and not nn.parameter.is_lazy(tensor)))
        and private.is_ordinary(tensor)
        and tensor.is_leaf
        and not (tensor.is_cpu and tensor.is_shared())
    )


def swap_in(tensor: Tensor, storage: PagedStorage) -> None:
    cls: Any = type(tensor)
    with torch.inference_mode(tensor.is_inference()), private.without_subclass_functions():
        wrapper_class = PagedTensor if cls is Tensor else paged_class_for(cls)
        _swap(tensor, private.as_class(wrapper_class, storage.shell(Layout.of(tensor)), tensor.requires_grad))


def _swap(tensor: Tensor, replacement: Tensor) -> None:
    """Keeps the object, so that ties, optimizers and weak references all follow."""
    old = accumulators.accumulator_if_held(tensor)
    only_accumulates = private.other_holders(tensor) == 1
    if tensor.grad_dtype != tensor.dtype:  # Once set, it no longer follows model.to(dtype).
        replacement.grad_dtype = tensor.grad_dtype
    replacement.grad = tensor.grad
    private.swap_contents(tensor, replacement)
    replacement.grad = None
    if old is not None:
        accumulators.hand_over(old, tensor, replacement, only_accumulates)


def live_tensors(cls: type[Tensor], *, frozen_too: bool = False) -> list[Tensor]:
    """The collector lists what ``gc.freeze()`` has set aside only while that is undone."""
    if frozen_too:
        gc.unfreeze()
    # Not isinstance, which would wake lazy proxies by asking for their class.
    found = [item for item in gc.get_objects() if issubclass(type(item), cls)]
    if frozen_too:
        gc.freeze()
    return found


def without_unseen_holders(tensors: list[Tensor]) -> list[Tensor]:
    """Those that only Python's containers hold. An array holds its tensor unseen, and has its address too."""
    if not tensors:
        return []
    tensors = [*tensors, torch.empty(0)]  # The last shows what this function's own references add.
    seen = _references_from_containers(set(map(id, tensors)))
    unseen = [sys.getrefcount(tensor) - seen[id(tensor)] for tensor in tensors]
    return [tensor for tensor, count in zip(tensors[:-1], unseen, strict=False) if count <= unseen[-1]]


def _references_from_containers(ids: set[int]) -> Counter[int]:
    referents = itertools.chain.from_iterable(map(gc.get_referents, gc.get_objects()))
    return Counter(filter(ids.__contains__, map(id, referents)))


def _is_leaf(tensor: Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # A view that was made without grad, of a parameter that has since been updated.
        return False


def give_back(storages: Iterable[PagedStorage]) -> None:
    """Makes every wrapper of these storages an ordinary tensor. Results inside a live graph stay wrappers."""
    wanted = set(storages)
    _give_back(wanted, live_tensors(PagedTensor))
    if gc.get_freeze_count() and any(storage.has_wrappers() for storage in wanted):
        _give_back(wanted, live_tensors(PagedTensor, frozen_too=True))


def _give_back(wanted: set[PagedStorage], wrappers: list[Tensor]) -> None:
    found = [(tensor, tensor.grad) for tensor in wrappers if _is_leaf(tensor)]
    for tensor, _ in found:
        assert isinstance(tensor, PagedTensor)
        storage = getattr(private.own_storage(tensor), "paged", None)
        if storage in wanted:
            with torch.inference_mode(tensor.is_inference()):
                _swap(tensor, tensor.as_ordinary(Layout.of(tensor).over(storage.ordinary)))
            drop_own_attributes(tensor)
            private.remove_post_accumulate_hook(tensor, page_gradient)
    # A parameter holds its gradient's old contents, not the object.
    for tensor, gradient in found:
        tensor.grad = gradient
