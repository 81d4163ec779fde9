"""Changes a tensor from ordinary to paged, or back, while it stays the same object."""

import gc
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchspill import _torch_private as private
from torchspill.errors import TorchspillError
from torchspill.memory.stateful.layout import Layout
from torchspill.memory.stateful.paged import PagedTensor, drop_own_attributes
from torchspill.memory.stateful.parameter import (
    page_gradient,
    paged_class_for,
)
from torchspill.memory.stateful.storage import PagedStorage


def can_swap(tensor: Tensor) -> bool:
    cls = type(tensor)
    simple = cls is Tensor or (
        issubclass(cls, nn.Parameter) and cls.__torch_function__ is private.no_torch_function
    )
    return (
        simple
        and private.is_ordinary(tensor)
        and tensor.is_leaf
        and not (tensor.is_cpu and tensor.is_shared())
    )


def swap_in(tensor: Tensor, storage: PagedStorage) -> None:
    cls: Any = type(tensor)
    with torch.inference_mode(tensor.is_inference()):
        wrapper_class = PagedTensor if cls is Tensor else paged_class_for(cls)
        _swap(tensor, private.as_class(wrapper_class, storage.shell(Layout.of(tensor)), tensor.requires_grad))


def _swap(tensor: Tensor, replacement: Tensor) -> None:
    """Keeps the object, so that ties, optimizers and weak references all follow."""
    in_older_graphs = tensor.requires_grad and private.other_holders(tensor) > 0
    only_accumulates = in_older_graphs and _refuse_older_graphs(tensor) == 1
    if tensor.grad_dtype != tensor.dtype:  # Once set, it no longer follows model.to(dtype).
        replacement.grad_dtype = tensor.grad_dtype
    replacement.grad = tensor.grad
    private.swap_contents(tensor, replacement)
    replacement.grad = None
    # The last step's loss keeps the old contents alive through their gradient accumulator, and must not
    # keep their bytes. Any further holder may still need them.
    if only_accumulates and not isinstance(replacement, PagedTensor):
        private.set_data(replacement, replacement.new_empty(()).expand(replacement.shape))
    elif in_older_graphs:
        replacement.register_hook(_refuse)  # A trace holds the old contents, and makes new graphs of them.


def _refuse_older_graphs(tensor: Tensor) -> int:
    """Returns how many holders the tensor has, its gradient accumulator among them."""
    with torch.enable_grad():
        accumulator = torch.autograd.graph.get_gradient_edge(tensor).node
    accumulator.register_prehook(_refuse)
    return private.other_holders(tensor)


def _refuse(_: object) -> None:
    raise TorchspillError(
        "This backward pass belongs to a graph, a trace or a DistributedDataParallel made before its "
        "parameters were managed or given back, so its gradients would be lost. "
        "Build it after manage() or close()."
    )


def live_tensors(cls: type[Tensor]) -> Iterator[Tensor]:
    # Not isinstance, which would wake lazy proxies by asking for their class.
    return (item for item in gc.get_objects() if issubclass(type(item), cls))


def _is_leaf(tensor: Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # A view that was made without grad, of a parameter that has since been updated.
        return False


def give_back(storages: Iterable[PagedStorage]) -> None:
    """Makes every wrapper of these storages an ordinary tensor. Results inside a live graph stay wrappers."""
    wanted = set(storages)
    found = [(tensor, tensor.grad) for tensor in live_tensors(PagedTensor) if _is_leaf(tensor)]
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
