"""Pages the tensors that autograd saves for the backward pass."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchspill import _torch_private as private
from torchspill.memory.pager import Pager
from torchspill.memory.stateful.blocks import Kind, Label
from torchspill.memory.stateful.layout import Layout
from torchspill.memory.stateful.paged import read_whole
from torchspill.memory.stateful.storage import SMALLEST_PAGED_BYTES, PagedStorage, storage_of

_LABEL = Label(Kind.ACTIVATION, "the forward pass")


class _Saved(NamedTuple):
    """``tensor`` is the saved tensor itself or, if that is paged here, an empty one with its version."""

    tensor: Tensor
    version: int
    layout: Layout | None = None
    storage: PagedStorage | None = None
    # While a leaf lives it is used itself, as autograd would see ``leaf.data = other``.
    leaf: weakref.ref[Tensor] | None = None


class Activations:
    """Saved-tensor hooks. A whole storage is paged, so views of any layout come back as they were."""

    def __init__(self, pager: Pager) -> None:
        # Weak, because Ctrl-C in a forward pass can leave the hooks pushed.
        self._pager = weakref.ref(pager)

    def start(self) -> None:
        current = private.current_pack_hook()
        if isinstance(current, Activations) and ((pager := current._pager()) is None or pager.closed):
            private.pop_saved_tensor_hooks()
        # A tracer would take what comes back from the pager for a constant.
        if (
            torch.is_grad_enabled()
            and private.can_push_saved_tensor_hooks()
            and not private.is_making_a_graph()
        ):
            private.push_saved_tensor_hooks(self, _unpack)

    def is_current(self) -> bool:
        return private.current_pack_hook() is self

    def stop(self) -> None:
        if self.is_current():
            private.pop_saved_tensor_hooks()

    @private.never_compiled
    def __call__(self, tensor: Tensor) -> _Saved:
        pager, version = self._pager(), private.version(tensor)
        if (
            pager is None
            or pager.closed
            or not (_is_worth_paging(tensor) and pager.already_serves(tensor.device))
        ):
            return _kept(tensor)
        with pager.exclusive():
            pager.prepare()
            storage = pager.adopt(tensor.untyped_storage(), _LABEL)
            pager.shared.note_saved(storage, tensor.nbytes)
        witness = tensor.detach()
        private.set_data(witness, torch.empty(0, device=tensor.device))
        leaf = weakref.ref(tensor) if tensor.is_leaf else None
        return _Saved(witness, version, Layout.of(tensor), storage, leaf)


def step_aside() -> None:
    """``torch.func`` refuses any hooks. Ours may be there for a running model, or after a Ctrl-C."""
    if isinstance(private.current_pack_hook(), Activations):
        private.pop_saved_tensor_hooks()


def _kept(tensor: Tensor) -> _Saved:
    # An output that held its own graph would never be freed.
    return _Saved(tensor if tensor.is_leaf else tensor.detach(), private.version(tensor))


@contextlib.contextmanager
def saving_copies_as(pairs: list[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """In each pair, what is saved of the ordinary copy is kept as a view of the paged original."""
    if not torch.is_grad_enabled():
        yield
        return
    by_storage = {private.storage_id(copy.untyped_storage()): original for copy, original in pairs}
    pack_others, unpack_others = private.current_saved_tensor_hooks() or (_kept, _unpack)

    @private.never_compiled
    def pack(tensor: Tensor) -> tuple[Callable[..., Any], Any]:
        is_plain = private.is_ordinary(tensor)
        original = by_storage.get(private.storage_id(tensor.untyped_storage())) if is_plain else None
        if original is None or private.version(tensor):
            return unpack_others, pack_others(tensor)
        skipped, layout = Layout.of(original).byte_range()[0], Layout.of(tensor)
        layout = layout._replace(offset=layout.offset + skipped // tensor.itemsize)
        return _unpack, _Saved(original.detach(), private.version(original), layout, storage_of(original))

    with torch.autograd.graph.saved_tensors_hooks(pack, _unpack_by_its_packer):
        yield


@private.never_compiled
def _unpack_by_its_packer(packed: tuple[Callable[..., Tensor], Any]) -> Tensor:
    return packed[0](packed[1])


def _is_worth_paging(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and private.is_ordinary(tensor)
        and tensor.untyped_storage().nbytes() >= SMALLEST_PAGED_BYTES
        and not isinstance(private.base_of(tensor), nn.Parameter)
        # A batch may be a small view of a data set that is an array or a mapped file.
        and (tensor.untyped_storage().resizable() or 2 * tensor.nbytes >= tensor.untyped_storage().nbytes())
    )


@private.never_compiled
def _unpack(saved: _Saved) -> Tensor:
    """Gives an ordinary tensor, since some backward formulas take other paths for a subclass."""
    tensor, version, layout, storage, leaf = saved
    # Hooks switch off autograd's own check.
    if private.version(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a tensor of shape {list(layout.shape if layout else tensor.shape)} is at version "
            f"{private.version(tensor)}; expected version {version} instead. Hint: enable anomaly detection "
            "to find the operation, with torch.autograd.set_detect_anomaly(True)."
        )
    if layout is None or storage is None:
        return tensor
    if leaf is not None and (alive := leaf()) is not None:
        return alive
    with storage.pager.exclusive():
        outside = storage.outside()
        return read_whole(storage, layout) if outside is None else layout.over(outside)
