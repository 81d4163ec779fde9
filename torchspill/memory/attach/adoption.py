"""Finds the tensors of models and optimizers, and gives them to the pager."""

import contextlib
import functools
import gc
import itertools
import sys
import warnings
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from torchspill import _torch as private
from torchspill._imports import when_imported
from torchspill._sizes import KIB, format_size
from torchspill.errors import TorchspillError
from torchspill.memory.attach.changes import fingerprint_of_state
from torchspill.memory.attach.optimizer_state import state_tensors, tensors_within
from torchspill.memory.attach.sharding import Shard, Sharding
from torchspill.memory.attach.swapping import can_swap, live_tensors, swap_in, without_unseen_holders
from torchspill.memory.paged.lender import Lender, storage_of
from torchspill.memory.paged.parameter import (
    PagedParameter,
    page_future_gradients,
    page_gradient,
)
from torchspill.memory.paged.tensor import PagedTensor, drop_own_attributes, users_attributes
from torchspill.memory.pager.exclusion import deliver_signals
from torchspill.memory.pager.pager import grain_for
from torchspill.memory.stateful.blocks import Kind, Label
from torchspill.memory.stateful.storage import SMALLEST_PAGED_BYTES, PagedStorage
from torchspill.quant.packed import PackedTensor

# Smaller buffers are statistics, masks and frequencies, which cost more to page than to keep.
_SMALLEST_PAGED_BUFFER = 64 * KIB


class Adopter:
    """Callers hold the pager's lock."""

    def __init__(self, pager: Lender) -> None:
        self._pager = pager
        self.sharding = Sharding()
        self._states: dict[int, object] = {}
        self._unchecked: list[PagedStorage] = []
        # By id. The second has each one's name, and the cause with its remedy.
        self._unpaged: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._why_unpaged: dict[int, tuple[str, str]] = {}
        self._in_scripts: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._reasons_given: set[str] = set()
        _let_quanto_save()

    def check_model(self, model: nn.Module, destination: torch.device | None) -> None:
        """Refuses what cannot be managed, before anything is changed."""
        refuse_scripted(model)
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            tensor = private.local_part(tensor)
            tensor = tensor.qdata if isinstance(tensor, PackedTensor) else tensor
            if isinstance(tensor, PagedTensor):
                owner = storage_of(tensor).pager
                if owner is not self._pager and not owner.closed:
                    raise TorchspillError(
                        f"{name!r} is already paged by another manager. Use that one, or close it first."
                    )
            elif not (tensor.is_meta or self._pager.serves(tensor.device)):
                raise TorchspillError(
                    f"{name!r} is on {tensor.device}, and a manager pages the CPU and one CUDA device. "
                    "Move the model to one of those, or give each GPU's part a manager of its own."
                )
        wrapped = any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules())
        if destination is not None and any(
            p.is_cpu and (wrapped or private.is_distributed(p)) for p in model.parameters()
        ):
            raise TorchspillError(
                f"This model was sharded or wrapped for the CPU, so it cannot move to {destination}. "
                "Call manage() first, and then fully_shard or DistributedDataParallel."
            )

    @contextlib.contextmanager
    def without_reducers(self, model: nn.Module) -> Iterator[None]:
        """For a model that is, has or is within a DistributedDataParallel."""
        held = {id(p) for p in model.parameters() if can_swap(p) and private.other_holders(p)}
        wrappers = [
            item
            for item in ((*model.modules(), *gc.get_objects()) if held else ())
            if issubclass(type(item), nn.parallel.DistributedDataParallel)
        ]
        wrappers = [ddp for ddp in dict.fromkeys(wrappers) if not held.isdisjoint(map(id, ddp.parameters()))]
        if not all(map(private.ddp_is_unused, wrappers)):
            raise TorchspillError(
                "This DistributedDataParallel has already run, or has a hook or a process group of its own, "
                "so its parameters cannot be paged now. Call manage() first, and wrap the model afterwards."
            )
        with contextlib.ExitStack() as stack:
            for ddp in wrappers:
                stack.enter_context(private.ddp_without_reducer(ddp))
            yield

    def adopt_model(self, model: nn.Module, *, rename: bool, spare_graphs: bool) -> None:
        """With ``spare_graphs``, tensors that a live graph refers to are left for later."""
        _unflatten_rnns(model)
        parameters = ((name, parameter, True) for name, parameter in model.named_parameters())
        buffers = ((name, buffer, False) for name, buffer in model.named_buffers())
        self.adopt_tensors(itertools.chain(parameters, buffers), rename=rename, spare_graphs=spare_graphs)

    def adopt_tensors(
        self, tensors: Iterable[tuple[str, Tensor, bool]], *, rename: bool, spare_graphs: bool
    ) -> None:
        for name, tensor, is_parameter in tensors:
            if not is_parameter:
                self.adopt_buffer(tensor, name, rename=rename)
            elif not (spare_graphs and _is_in_a_graph(tensor)):
                self.adopt_parameter(tensor, name, rename=rename)

    def adopt_shards(self, shards: list[Shard]) -> None:
        """``adopt_model`` names them, but misses those that are gathered just now, and their flat aliases."""
        for name, parameter, flat in shards:
            self.adopt_parameter(parameter, name)
            local = private.local_part(parameter)
            if isinstance(local, PagedTensor) and can_swap(flat):
                storage = storage_of(local)
                if storage.ordinary is flat.untyped_storage():
                    swap_in(flat, storage)
                    self._page(storage)

    def adopt_parameter(self, parameter: Tensor, name: str, *, rename: bool = False) -> None:
        # functional_call puts tensors that are not parameters in their places.
        if not isinstance(parameter, nn.Parameter) or nn.parameter.is_lazy(parameter):
            return
        if isinstance(packed := private.local_part(parameter), PackedTensor):
            for part in () if self.sharding.is_gathered(parameter) else packed.parts():
                self._adopt(part, Label(Kind.PARAMETER, name), rename)
            return
        if isinstance(parameter, PagedParameter):
            storage = storage_of(parameter)
            if storage.pager is self._pager and not rename and storage.label.kind is not Kind.TEMPORARY:
                return
        elif self.sharding.is_gathered(parameter) or id(parameter) in self._in_scripts:
            return
        if not self._adopt(parameter, Label(Kind.PARAMETER, name), rename):
            if not parameter.is_meta and not isinstance(private.local_part(parameter), PagedTensor):
                self._leave(parameter, name, _why_unpaged(parameter))
            return
        if not isinstance(private.local_part(parameter), PagedTensor):  # Only the tensors inside it are.
            return
        if getattr(parameter, "ordinary_class", nn.Parameter) is not nn.Parameter:
            # A library's own class may keep scales beside its values, as bitsandbytes' does.
            for _, tensor in tensors_within((), users_attributes(parameter), set()):
                if tensor.nbytes >= SMALLEST_PAGED_BYTES:
                    self._adopt(tensor, Label(Kind.PARAMETER, name), rename)
        # nn.Parameter(paged) only marks its argument's class.
        if type(parameter) is PagedTensor:
            parameter.__class__ = PagedParameter
            drop_own_attributes(parameter)
        page_future_gradients(parameter)
        page_gradient(parameter)

    def _leave(self, parameter: Tensor, name: str, why: str) -> None:
        self._unpaged[id(parameter)] = parameter
        self._why_unpaged[id(parameter)] = name, why
        if why not in self._reasons_given:
            self._reasons_given.add(why)
            size = format_size(parameter.numel() * parameter.element_size())
            warnings.warn(
                f"The parameter {name!r} ({size}) cannot be paged, nor can others like it: {why}. "
                "They stay outside the budget, and report() counts them.",
                stacklevel=3,
            )

    def left_unpaged(self) -> list[tuple[str, int, str]]:
        """Each parameter's name and bytes, and the cause."""
        left = (
            (*self._why_unpaged[key], each)
            for key, each in list(self._unpaged.items())
            if not self.pages(each)
        )
        return [(name, each.numel() * each.element_size(), why) for name, why, each in left]

    def leave_scripted(self, model: nn.Module) -> None:
        for prefix, module in model.named_modules():
            for name, parameter in (
                module.named_parameters(prefix, recurse=False)
                if isinstance(module, torch.jit.ScriptModule)
                else ()
            ):
                self._in_scripts[id(parameter)] = parameter
                self._leave(
                    parameter, name, "TorchScript holds it. Use the module that the script was made from"
                )

    def adopt_buffer(self, buffer: Tensor, name: str, *, rename: bool = False) -> None:
        if nn.parameter.is_lazy(buffer):
            return
        if isinstance(buffer, PackedTensor):
            for part in buffer.parts():
                self._adopt(part, Label(Kind.BUFFER, name), rename)
        elif buffer.layout is torch.strided and buffer.nbytes >= _SMALLEST_PAGED_BUFFER and buffer.is_leaf:
            self._adopt(buffer, Label(Kind.BUFFER, name), rename)

    def adopt_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if (before := fingerprint_of_state(optimizer)) is not None and before == self._states.get(
            id(optimizer)
        ):
            return
        for parameter, path, tensor in state_tensors(optimizer, self.pages):
            local = private.local_part(parameter)
            owner = storage_of(local).label
            role = (path, owner.role, local.storage_offset())
            self._adopt(tensor, Label(Kind.OPTIMIZER_STATE, owner.name, role), rename=False)
        if id(optimizer) not in self._states:
            weakref.finalize(optimizer, self._states.pop, id(optimizer), None)
        self._states[id(optimizer)] = fingerprint_of_state(optimizer)

    def pages(self, parameter: Tensor) -> bool:
        local = private.local_part(parameter)
        return isinstance(local, PagedTensor) and storage_of(local).pager is self._pager

    def _adopt(self, tensor: Tensor, label: Label, rename: bool) -> bool:
        """Returns whether the tensor is now paged here."""
        if private.is_distributed(tensor):
            local = private.local_part(tensor)
            is_paged = self._adopt(local, label, rename)
            if is_paged:  # A DTensor's detach() does not reach that of its local part.
                local._exportable = True  # type: ignore[attr-defined]
            return is_paged
        if isinstance(tensor, PagedTensor):
            storage = storage_of(tensor)
            if storage.pager is self._pager and storage.label.kind is Kind.TEMPORARY:
                self._pager.relabel(storage, label)
            elif storage.pager is self._pager and rename:
                self._pager.relabel(storage, storage.label._replace(name=label.name))
            return storage.pager is self._pager
        if inner := private.inner_tensors(tensor):
            # A list, so that each is tried. Tables of codes are too small to be worth it.
            large = [
                (key, part)
                for key, part in inner
                if part.numel() * part.element_size() >= SMALLEST_PAGED_BYTES
            ]
            return all([self._adopt(part, _label_of_part(label, key), rename) for key, part in large])  # noqa: C419
        if not (can_swap(tensor) and self._pager.serves(tensor.device)):
            return False
        storage = self._pager.adopt(tensor.untyped_storage(), label)
        if label.kind is Kind.PARAMETER and not storage.blocks:
            storage.backing.grain = grain_for(tensor.shape, storage.nbytes, self._pager.block_bytes)
        swap_in(tensor, storage)
        self._page(storage)
        if storage.is_shared() and storage.nbytes:
            self._unchecked.append(storage)
        return True

    def _page(self, storage: PagedStorage) -> None:
        deliver_signals()
        self._pager.tidy()
        self._pager.page_if_unshared(storage)
        self._pager.allocator.note_freed(storage.nbytes)

    def adopt_aliases(self) -> None:
        """Pages the other tensors on what has been adopted, such as a state dict that is still held."""
        unchecked, self._unchecked = self._unchecked, []
        shared = self._page_or_keep(unchecked)
        if shared:
            self._swap_aliases_of(shared)
            shared = self._page_or_keep(shared)
        if shared:
            gc.collect()  # torch.load and torch.save leave their storages in cycles.
            self._page_or_keep(shared)

    def _page_or_keep(self, storages: list[PagedStorage]) -> list[PagedStorage]:
        for storage in storages:
            self._page(storage)
        return [storage for storage in storages if storage.is_shared()]

    def _swap_aliases_of(self, shared: list[PagedStorage]) -> None:
        by_id = {private.storage_id(s.ordinary): s for s in shared if s.ordinary is not None}

        def storage_under(tensor: Tensor) -> PagedStorage | None:
            is_simple = type(tensor) is Tensor and not tensor.requires_grad and can_swap(tensor)
            return by_id.get(private.storage_id(tensor.untyped_storage())) if is_simple else None

        aliases = list(filter(storage_under, live_tensors(Tensor)))
        # numpy() fixes a storage's size. So do the loaders, so that alone does not show an array.
        fixed = [tensor for tensor in aliases if not tensor.untyped_storage().resizable()]
        aliases = [tensor for tensor in aliases if tensor.untyped_storage().resizable()]
        for tensor in (*aliases, *without_unseen_holders(fixed)):
            if (storage := storage_under(tensor)) is not None:
                swap_in(tensor, storage)
                tensor._exportable = True  # type: ignore[attr-defined]

    def warn_of_shared(self) -> None:
        parameters = (s for s in self._pager.storages if s.label.kind is Kind.PARAMETER)
        shared = sorted((s for s in parameters if s.nbytes and s.is_shared()), key=lambda s: -s.nbytes)
        if shared:
            warnings.warn(
                f"{format_size(sum(s.nbytes for s in shared))} of parameters, among them "
                f"{shared[0].label.name!r}, share memory with an array, a storage, a view or a graph. "
                "They stay outside the budget until that is deleted.",
                stacklevel=4,
            )


@functools.cache
def _let_quanto_save() -> None:
    """Its ``state_dict()`` takes whatever is not exactly a Tensor for a wrapper, and would flatten it."""
    module = "optimum.quanto.tensor.qtensor"

    def type_of(value: object) -> type:
        return Tensor if type(value) is PagedTensor else type(value)

    when_imported(module, lambda: vars(sys.modules[module]).update(type=type_of))


def _label_of_part(label: Label, key: str) -> Label:
    return label if label.role is None else label._replace(role=(label.role, key))


def _why_unpaged(parameter: Tensor) -> str:
    if parameter.layout is not torch.strided:
        return f"its layout is {parameter.layout}. Make it dense"
    if not private.is_ordinary(parameter) or not issubclass(type(parameter), nn.Parameter):
        return (
            f"a {type(parameter).__name__} has no __tensor_flatten__. Load it unquantized, or with quantize="
        )
    if parameter.is_cpu:
        return "it is in shared memory. Leave out share_memory()"
    return f"it is on {parameter.device}, which this manager does not serve. Give that device a manager"


def refuse_scripted(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and next(module.parameters(), None) is not None:
            raise TorchspillError(
                f"The module {name or module.original_name!r} is TorchScript, which keeps its parameters "
                "where they cannot be paged. Manage the module that it was made from."
            )


def _unflatten_rnns(model: nn.Module) -> None:
    """cuDNN takes the address of a storage that holds all of an RNN's weights, and no op fetches it."""
    for rnn in (module for module in model.modules() if isinstance(module, nn.RNNBase)):
        for weight in rnn.parameters(recurse=False):
            if not weight.is_cpu and can_swap(weight) and weight.untyped_storage().nbytes() > weight.nbytes:
                weight.data = weight.data.clone()


def _is_in_a_graph(parameter: Tensor) -> bool:
    is_swapped = not (isinstance(parameter, PagedTensor) or private.is_distributed(parameter))
    return is_swapped and private.other_holders(parameter) > 0
