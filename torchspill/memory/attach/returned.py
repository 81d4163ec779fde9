"""Keeps a gradient from taking over the memory of a saved tensor.

A custom backward may return a saved tensor as it is. Autograd makes ``.grad`` of any tensor that nothing else
holds, and what comes through saved-tensor hooks looks so. Clipping would then write to a weight, or a second
backward pass to what the first had saved. Without hooks, autograd sees the other holder, and copies.
"""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchspill import _torch as private
from torchspill.memory.paged.tensor import PagedTensor
from torchspill.memory.stateful.layout import Layout


class _Backward(threading.local):
    # While a custom backward runs, what it has unpacked that is not a copy.
    storage_ids: set[int | None] | None = None


running = _Backward()


def storage_id_of(value: object) -> int | None:
    has_one = isinstance(value, PagedTensor) or (isinstance(value, Tensor) and private.is_ordinary(value))
    return private.storage_id(private.own_storage(value)) if has_one else None  # type: ignore[arg-type]


@private.never_compiled_unless_inlined
def copy_what_was_saved(backward: Callable[..., Any], *args: Any) -> Any:
    outer, saved = running.storage_ids, set[int | None]()
    running.storage_ids = saved
    try:
        gradients = backward(*args)
    finally:
        running.storage_ids = outer
    saved.discard(None)
    if not saved:
        return gradients

    def own(gradient: Any) -> Any:
        if storage_id_of(gradient) not in saved or not Layout.of(gradient).is_dense():
            return gradient  # One with gaps is never taken over.
        # A view is, even without hooks. But a weight that is in place is itself unpacked as a view.
        is_itself = isinstance(private.base_of(gradient), PagedTensor | None)
        return gradient.clone() if is_itself else gradient

    return tuple(map(own, gradients)) if isinstance(gradients, tuple) else own(gradients)
