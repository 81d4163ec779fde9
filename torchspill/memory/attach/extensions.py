"""Teaches torch about paged tensors where it has no hook for a subclass. The guide lists each change."""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchspill import _torch as private
from torchspill import _torchscript
from torchspill.errors import TorchspillError
from torchspill.memory.attach import activations, returned
from torchspill.memory.paged import branching, hits, row_gradients
from torchspill.memory.paged.lender import storage_of
from torchspill.memory.paged.parameter import PagedParameter, as_subclass
from torchspill.memory.paged.tensor import PagedTensor, alias_if_paged, share_on_assignment


@functools.cache
def install() -> list[object]:
    """For good, since paged tensors can outlive their manager. The cache keeps the kernels registered."""
    private.accept_in_foreach(PagedTensor, PagedParameter)
    private.accept_in_make_fx(PagedTensor, PagedParameter)
    private.make_subclasses_of(PagedTensor, as_subclass)
    private.around_custom_backward(returned.copy_what_was_saved)
    private.before_to_dlpack(alias_if_paged)
    private.before_saved_tensor_hooks_are_forbidden(activations.step_aside)
    private.trace_as_attribute_in_subgraphs(PagedTensor, "traceable_copy", _refuse_to_write)
    _torchscript.refuse_to_save(
        PagedTensor, "paged. Call manager.close() before you script or trace, or use torch.export."
    )
    handlers = [*branching.handlers(), *row_gradients.handlers(), (torch.ops.aten.linear.default, _linear)]
    kernels = [private.intercept_for_wrappers(op, handler) for op, handler in handlers]
    return [*kernels, private.on_data_assignment(share_on_assignment)]


def _linear(is_plain: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return hits.linear(args, PagedTensor, activations.current_pager()) if is_plain else NotImplemented


def _refuse_to_write(tensor: Tensor) -> NoReturn:
    raise TorchspillError(
        f"A function that is given to torch.cond, flex_attention or the like changes the paged "
        f"{storage_of(tensor).label} in place, but sees only a copy. "
        "Return the new values, and assign them outside."
    )
