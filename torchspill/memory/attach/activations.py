"""Pages the tensors that autograd saves for the backward pass."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, UntypedStorage, nn

from torchspill import _torch as private
from torchspill.memory.attach import returned
from torchspill.memory.paged import hits
from torchspill.memory.paged.lender import Lender, storage_of
from torchspill.memory.paged.tensor import PagedTensor, read_whole
from torchspill.memory.pager.bundles import Bundle, Member
from torchspill.memory.pager.in_place import Activation
from torchspill.memory.stateful.layout import Layout
from torchspill.memory.stateful.storage import SMALLEST_PAGED_BYTES, PagedStorage


class _Part(NamedTuple):
    """Of a tensor that was paged already."""

    storage: PagedStorage
    layouts: list[Layout]


class _Small(NamedTuple):
    pager: Lender
    member: Member
    layouts: tuple[Layout]


with torch.inference_mode(False):
    _NOTHING = torch.empty(0, device=private.CPU)

# The saved tensor, or an alias that keeps its version; that version; where its values are, and which layout
# there is its own; and, of a leaf, the leaf, which is used while it lives, as autograd would see
# ``leaf.data = other``. A plain tuple, as there is one for each operand of each op.
_Saved: TypeAlias = tuple[Tensor, int, Activation | _Part | _Small | None, int, weakref.ref[Tensor] | None]


class Activations:
    """Saved-tensor hooks. A whole storage is paged, so views of any layout come back as they were."""

    def __init__(self, pager: Lender) -> None:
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

    @private.never_compiled_unless_inlined
    def __call__(self, tensor: Tensor) -> _Saved:
        pager = self._pager()
        if type(tensor) is not Tensor or pager is None or pager.closed or not private.is_ordinary(tensor):
            return _kept(tensor)
        ordinary, base = tensor.untyped_storage(), private.base_of(tensor)
        nbytes = ordinary.nbytes()
        if nbytes < SMALLEST_PAGED_BYTES and (base is None or not isinstance(base, PagedTensor)):
            return _kept(tensor)
        if (in_place := pager.in_place.get(tensor.device)) is None:
            return _kept(tensor)
        if base is not None and not isinstance(base, PagedTensor) and nn.Parameter in type(base).__mro__:
            return _kept(tensor)
        data_set = None
        if tensor.nbytes < nbytes and not isinstance(base, PagedTensor):
            # A batch may be a small view of a data set: an array, a mapped file or a tensor.
            if not ordinary.resizable() and 2 * tensor.nbytes < nbytes:
                return _kept(tensor)
            data_set = None if tensor.requires_grad else base
        alias, leaf = tensor.detach(), weakref.ref(tensor) if tensor.is_leaf else None
        can_be_bundled = tensor.is_cpu and not isinstance(base, PagedTensor)
        with pager.counting:
            if in_place.has_everything or not can_be_bundled:
                activation, member = in_place.keep_activation(alias, ordinary, data_set), None
            else:
                activation, member = None, pager.bundles.add(ordinary)
            index = 0 if activation is None else len(activation.tensors) - 1
            is_due = member is not None and pager.bundles.is_full
        if is_due:
            with pager.exclusive():
                pager.prepare()
                pager.seal_bundle()
        if member is not None:
            private.set_data(alias, _NOTHING)
            return alias, private.version(tensor), _Small(pager, member, (Layout.of(tensor),)), 0, leaf
        if activation is None:
            del ordinary
            with pager.exclusive():
                pager.start_moving(tensor.device)
                pager.prepare()
                pager.page_activation(activation := Activation(in_place, None, alias))
        return alias, private.version(tensor), activation, index, leaf


def current_pager() -> Lender | None:
    hook = private.current_pack_hook()
    return hook._pager() if type(hook) is Activations else None


def step_aside() -> None:
    """``torch.func`` refuses any hooks. Ours may be there for a running model, or after a Ctrl-C."""
    if isinstance(private.current_pack_hook(), Activations):
        private.pop_saved_tensor_hooks()


def _kept(tensor: Tensor) -> _Saved:
    # An output that held its own graph would never be freed. A view of a leaf is no op's saved output.
    is_no_output = tensor.is_leaf or ((base := private.base_of(tensor)) is not None and base.is_leaf)
    return tensor if is_no_output else tensor.detach(), private.version(tensor), None, 0, None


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
        part = _Part(storage_of(original), [layout])
        return _unpack, (original.detach(), private.version(original), part, 0, None)

    with torch.autograd.graph.saved_tensors_hooks(pack, _unpack_by_its_packer):
        yield


@private.never_compiled
def _unpack_by_its_packer(packed: tuple[Callable[..., Tensor], Any]) -> Tensor:
    return packed[0](packed[1])


@private.never_compiled_unless_inlined
def _unpack(saved: _Saved) -> Tensor:
    """Gives an ordinary tensor, since some backward formulas take other paths for a subclass."""
    tensor, version, activation, index, leaf = saved
    # Hooks switch off autograd's own check.
    if private.version(tensor) != version:
        shape = (
            tensor.shape if activation is None or not activation.layouts else activation.layouts[index].shape
        )
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a tensor of shape {list(shape)} is at version "
            f"{private.version(tensor)}; expected version {version} instead. Hint: enable anomaly detection "
            "to find the operation, with torch.autograd.set_detect_anomaly(True)."
        )
    if activation is None:
        # Its ops then need no dispatch. But a graph for second derivatives would hold such an alias for good.
        is_in_passing = isinstance(tensor, PagedTensor) and not torch.is_grad_enabled()
        real = hits.view_of(tensor, storage_of(tensor)) if is_in_passing else None
        values = tensor if real is None else real
    elif leaf is not None and (alive := leaf()) is not None:
        values = alive
    elif returned.running.unpacked is None:
        return _values_of(tensor, activation, index)[0]
    else:
        with torch.inference_mode(False), torch.no_grad():
            found, is_a_copy = _values_of(tensor, activation, index)
            if is_a_copy:
                return found
            # A custom backward may write to it. With the same version, others that saved it will notice.
            with private.without_dispatch():
                private.set_data(values := Tensor.detach(tensor), found)
    if returned.running.unpacked is not None:
        returned.note_unpacked(values)
    return values


def _values_of(alias: Tensor, activation: Activation | _Part | _Small, index: int) -> tuple[Tensor, bool]:
    """With whether they are a copy."""
    if isinstance(activation, _Small):
        with activation.pager.counting:
            home = activation.member.home
        if isinstance(home, Bundle):
            return activation.layouts[0].over(_cut_out(activation.pager, home, activation.member)), True
        if not isinstance(home, PagedStorage):
            return activation.layouts[0].over(home), False
    else:
        values = private.get_data(alias)
        # Asked only now, as another thread may page it at any moment.
        if activation.storage is None:
            return values, False
        home = activation.storage
    with home.pager.exclusive():
        outside, layout = home.outside(), activation.layouts[index]
        return (read_whole(home, layout), True) if outside is None else (layout.over(outside), False)


def _cut_out(pager: Lender, bundle: Bundle, member: Member) -> UntypedStorage:
    if (copy := bundle.copy) is None:
        with pager.exclusive():
            pager.prepare()
            copy = pager.read(bundle.storage, 0, bundle.storage.nbytes)
            pager.bundles.keep_copy(bundle, copy)
    part = private.storage_at(copy.data_ptr() + member.start, member.nbytes, copy)
    # torch's own formulas only read it. A custom backward may write to it, or free it.
    return part if returned.running.unpacked is None else part.clone()  # type: ignore[no-untyped-call]
