"""Keeps a gradient from taking over the memory of a saved tensor.

A custom backward may return a saved tensor as it is. Autograd makes ``.grad`` of any tensor that nothing else
holds, and what comes through saved-tensor hooks looks so. Clipping would then write to a weight, or a second
backward pass to what the first had saved. Without hooks, autograd sees the other holder, and copies.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, UntypedStorage

from torchspill import _torch as private
from torchspill.memory.paged.tensor import PagedTensor
from torchspill.memory.stateful.layout import Layout


class _Backward(threading.local):
    # While a custom backward runs, what it has unpacked that is not a copy.
    unpacked: weakref.WeakSet[UntypedStorage] | None = None


running = _Backward()


def note_unpacked(tensor: Tensor) -> None:
    if running.unpacked is not None and _has_a_storage(tensor):
        running.unpacked.add(private.own_storage(tensor))


def _has_a_storage(value: object) -> bool:
    return isinstance(value, PagedTensor) or (isinstance(value, Tensor) and private.is_ordinary(value))


@private.never_compiled_unless_inlined
def copy_what_was_saved(backward: Callable[..., Any], *args: Any) -> Any:
    saved: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
    outer, running.unpacked = running.unpacked, saved
    try:
        gradients = backward(*args)
    finally:
        running.unpacked = outer
    if not saved:
        return gradients

    def own(gradient: Any) -> Any:
        if not (_has_a_storage(gradient) and private.own_storage(gradient) in saved):
            return gradient
        # A view is taken over even without hooks. But a weight that is in place is itself unpacked as one.
        is_itself = isinstance(private.base_of(gradient), PagedTensor | None)
        return gradient.clone() if is_itself and Layout.of(gradient).is_dense() else gradient

    return tuple(map(own, gradients)) if isinstance(gradients, tuple) else own(gradients)
