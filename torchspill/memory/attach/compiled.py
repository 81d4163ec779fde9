"""Lets a block that was given to ``torch.compile`` run as one graph.

The compiler cannot trace a paged tensor, and breaks its graph there. So for the length of a call, a compiled
block has ordinary copies of its tensors. What it saves of them for the backward pass is read again then.
That is done only under ``fullgraph=True``: between graphs, Python could do anything to a copy, unseen.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchspill import _torch as private
from torchspill.errors import TorchspillError
from torchspill.memory.attach import activations
from torchspill.memory.paged.lender import storage_of
from torchspill.memory.paged.tensor import PagedTensor

_COPIES_IN_A_BUDGET = 2


def prepare_if_compiled(module: nn.Module) -> None:
    call = private.compiled_call(module)
    if call is not None and not isinstance(call, _WithCopies) and private.is_one_functional_graph(call):
        private.set_compiled_call(module, _WithCopies(module, call))


class _WithCopies:
    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        self._module = weakref.ref(module)
        self._thread: threading.Thread | None = None
        self.__wrapped__ = call  # Libraries read its signature.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or private.is_transforming() or private.compiler_is_off():
            return self.__wrapped__(*args, **kwargs)
        module = self._module()
        assert module is not None
        if not private.in_backward():  # Checkpointing calls it again from autograd's thread.
            self._claim(module)
        with _copies_in(module):
            return self.__wrapped__(*args, **kwargs)

    def _claim(self, module: nn.Module) -> None:
        """A thread that trains would otherwise find another thread's copies in ``parameters()``."""
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.current_thread()
        if self._thread is not threading.current_thread():
            raise TorchspillError(
                f"A compiled {type(module).__name__} with paged weights belongs to the thread that first "
                f"called it, {self._thread.name}. Call it from there, or compile it without fullgraph=True."
            )


@contextlib.contextmanager
def _copies_in(module: nn.Module) -> Iterator[None]:
    places = [
        (holder, name, tensor)
        for part in module.modules()
        for holder in private.tensor_holders(part)
        for name, tensor in holder.items()
        if isinstance(tensor, PagedTensor)
    ]
    originals: dict[int, PagedTensor] = {id(tensor): tensor for _, _, tensor in places}
    # An RNN keeps a list of its weights.
    if not _can_be_copied(list(originals.values())) or any(
        isinstance(m, nn.RNNBase) for m in module.modules()
    ):
        yield
        return
    copies = {key: tensor.traceable_copy for key, tensor in originals.items()}
    try:
        for holder, name, tensor in places:
            holder[name] = copies[id(tensor)]
        with activations.saving_copies_as([(copies[key], tensor) for key, tensor in originals.items()]):
            yield
    finally:
        for holder, name, tensor in places:
            if holder.get(name) is copies[id(tensor)]:
                holder[name] = tensor
        for key, original in originals.items():
            _write_back_if_changed(original, copies[key])


def _can_be_copied(tensors: list[PagedTensor]) -> bool:
    """The copies are outside the budget, and would not share memory as their originals do."""
    storages = [storage_of(tensor) for tensor in tensors]
    if not storages or len(set(storages)) < len(storages):
        return False
    most = storages[0].pager.limit_on(storages[0].device) // _COPIES_IN_A_BUDGET
    return sum(tensor.nbytes for tensor in tensors) <= most


@torch.no_grad()
def _write_back_if_changed(original: Tensor, copy: Tensor) -> None:
    if private.version(copy):
        original.copy_(copy)
    elif not isinstance(original, nn.Parameter):  # BatchNorm changes its statistics without saying so.
        before, after = (tensor.reshape(-1).view(torch.uint8) for tensor in (original, copy))
        if not torch.equal(before, after):
            original.data.copy_(copy)
