"""Lets a block that was given to ``torch.compile`` run as one graph.

The compiler cannot trace a paged tensor, and breaks its graph there. So for the length of a call, a compiled
block has ordinary copies of its tensors. What it saves of them for the backward pass is read again then.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchspill import _torch_private as private
from torchspill.memory import activations
from torchspill.memory.stateful.layout import Layout
from torchspill.memory.stateful.paged import PagedTensor
from torchspill.memory.stateful.storage import storage_of

_BLOCKS_IN_A_BUDGET = 2


def prepare_if_compiled(module: nn.Module) -> None:
    call = private.compiled_call(module)
    if call is not None and not isinstance(call, _WithCopies):
        private.set_compiled_call(module, _WithCopies(module, call))


class _OrdinaryCopy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, paged: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return activations.read_whole(storage_of(paged), Layout.of(paged)).data  # At version 0.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad


class _WithCopies:
    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        self._module = weakref.ref(module)
        self.__wrapped__ = call  # Libraries read its signature.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # It is part of a larger graph.
            return self.__wrapped__(*args, **kwargs)
        module = self._module()
        assert module is not None
        places = [
            (holder, name, tensor)
            for part in module.modules()
            for holder in private.tensor_holders(part)
            for name, tensor in holder.items()
            if isinstance(tensor, PagedTensor)
        ]
        originals: dict[int, Tensor] = {id(tensor): tensor for _, _, tensor in places}
        if not _are_worth_copying(list(originals.values())):
            return self.__wrapped__(*args, **kwargs)
        needs_grad = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(needs_grad):  # So that they have versions.
            copies = {key: _OrdinaryCopy.apply(tensor) for key, tensor in originals.items()}
        try:
            for holder, name, tensor in places:
                holder[name] = copies[id(tensor)]
            with activations.saving_copies_as([(copies[key], tensor) for key, tensor in originals.items()]):
                return self.__wrapped__(*args, **kwargs)
        finally:
            for holder, name, tensor in places:
                if holder.get(name) is copies[id(tensor)]:
                    holder[name] = tensor
            for key, original in originals.items():
                _write_back_if_changed(original, copies[key])


def _are_worth_copying(tensors: list[Tensor]) -> bool:
    """The copies are outside the budget, and would not share memory as their originals do."""
    storages = [storage_of(tensor) for tensor in tensors]
    if not storages or len(set(storages)) < len(storages):
        return False
    most = storages[0].pager.limit_on(storages[0].device) // _BLOCKS_IN_A_BUDGET
    return sum(tensor.nbytes for tensor in tensors) <= most


@torch.no_grad()
def _write_back_if_changed(original: Tensor, copy: Tensor) -> None:
    # BatchNorm changes its statistics without saying so.
    if private.version(copy) or not (isinstance(original, nn.Parameter) or torch.equal(original, copy)):
        original.copy_(copy)
