"""The paged tensor: a handle that looks like an ordinary tensor, and fetches its bytes for each op."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torchspill import _torch as private
from torchspill.errors import TorchspillError
from torchspill.memory.paged.dispatch import Dispatcher
from torchspill.memory.paged.lender import storage_of
from torchspill.memory.stateful.blocks import Kind
from torchspill.memory.stateful.layout import Layout
from torchspill.memory.stateful.storage import PagedStorage

_OWN_ATTRIBUTES = ("_exportable", "_is_derived", "_lent_memory", "_is_param")
# They find ties by address, over a whole model, which the GPU may have no room for.
_SAVERS = (
    *(
        "torch.serialization",
        "torch.distributed.checkpoint",
        "torchspill.checkpoint",
        "torchspill.quant.files",
    ),
    *(
        "safetensors.",
        "huggingface_hub.serialization",
        "accelerate.",
        "peft.peft_model",
        "peft.tuners.tuners_utils",
    ),
    *("transformers.modeling_utils", "transformers.pytorch_utils", "transformers.trainer"),
)


class PagedTensor(Tensor):
    """Ops reach ``__torch_dispatch__``. The methods here are those that read memory without an op."""

    __torch_function__ = private.no_torch_function

    # Whether data_ptr() may answer outside manager.resident(): true of what state_dict() returns.
    _exportable = False
    _is_derived = False
    _lent_memory: Tensor | None = None

    @classmethod
    @private.never_compiled_unless_inlined
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatcher.run(func, args, kwargs or {})

    def inherit_from(self, base: "PagedTensor") -> None:
        """Called on each new view."""
        self._is_derived = True
        if base._exportable:
            self._exportable = True
        storage = storage_of(base)
        if storage.repointed is not None:
            storage.repointed[id(self)] = self

    def detach(self) -> Tensor:
        detached = super().detach()
        detached._exportable = True  # type: ignore[attr-defined]
        return detached

    @property
    def data(self) -> Tensor:
        return private.get_data(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, Tensor) and not value.is_meta:
            with torch.inference_mode(value.is_inference()):
                value = _dispatcher.shell_for(self, value)
        private.set_data(self, value)

    # --- Addresses ---

    @private.never_compiled
    def data_ptr(self) -> int:
        """An address with the current values, good until the next op on the tensor; or a named error."""
        storage = storage_of(self)
        if storage.on_gpu and storage.resident is None and private.called_to_flatten_an_rnn():
            # It leaves weights that seem to overlap as they are, and cuDNN joins them for each call.
            return 0
        exportable = self._exportable or storage.label.kind is Kind.TEMPORARY
        if storage.resident is None and not (storage.pager.closed or exportable or _is_called_by_a_saver()):
            raise TorchspillError(
                f"The {storage.label} is paged, so it has no address. Code that takes raw pointers must run "
                "inside `with manager.resident(tensor):`. To save it, use state_dict() or detach()."
            )
        start = self.storage_offset() * self.element_size()
        return self.untyped_storage().data_ptr() + start if self.numel() else 0  # type: ignore[return-value]

    const_data_ptr = data_ptr

    @private.never_compiled
    def untyped_storage(self) -> UntypedStorage:
        """A real storage, with an address that is unique and fixed, so ties can be found by it."""
        storage = storage_of(self)
        with storage.pager.exclusive():
            real = storage.pager.share(storage, on_disk=_wants_a_window(storage))
            # A window keeps its address by itself. Ordinary memory would go at the next op on any tensor.
            is_ordinary = storage.ordinary is not None and real.device == storage.device
            if is_ordinary and not (storage.pager.closed or storage.lives_in_its_window()):
                storage.note_addressed_by(self)
            return real

    @property
    def __cuda_array_interface__(self) -> Any:
        """Its consumers keep the address for as long as they keep this object, so the object is the loan."""
        if self.is_cpu or self.requires_grad or storage_of(self).resident is not None:
            return super().__cuda_array_interface__
        if not self._is_derived:
            raise AttributeError(
                f"The {storage_of(self).label} is paged. Take __cuda_array_interface__ from its detach(), "
                "which holds it on the GPU while it lives."
            )
        self._lent_memory = self._alias(on_disk=False)
        return self._lent_memory.__cuda_array_interface__

    @private.never_compiled
    def _alias(self, *, on_disk: bool) -> Tensor:
        storage = storage_of(self)
        with storage.pager.exclusive():
            return Layout.of(self).over(storage.pager.share(storage, on_disk=on_disk))

    def numpy(self, *, force: bool = False) -> Any:
        """Shares memory with the tensor, as ever, so the tensor is not paged while the array lives."""
        if not self.is_cpu:
            return self._ordinary_copy().requires_grad_(self.requires_grad).numpy(force=force)
        return self._alias(on_disk=False).requires_grad_(self.requires_grad).numpy(force=force)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._alias(on_disk=False).requires_grad_(self.requires_grad).__dlpack__(*args, **kwargs)

    def apply_(self, callable: Callable[..., Any]) -> Tensor:
        self._alias(on_disk=False).requires_grad_(self.requires_grad).apply_(callable)
        return self

    def is_shared(self) -> bool:
        return False

    def share_memory_(self) -> Tensor:
        raise TorchspillError(
            f"The {storage_of(self).label} is paged, so it cannot move to shared memory. "
            "Give each process its own model and manager, or call manager.close() first."
        )

    # --- Copies ---

    @private.never_compiled
    def _ordinary_copy(self) -> Tensor:
        storage = storage_of(self)
        if self.nbytes < storage.nbytes // 2:
            # A loop over its rows should find their block in memory, if there is room.
            with contextlib.suppress(TorchspillError):
                return read_whole(storage, Layout.of(self))
        with storage.pager.exclusive():
            return copy_of(Layout.of(self), lambda start, stop: storage.pager.copy_out(storage, start, stop))

    @property
    @private.never_compiled
    def traceable_copy(self) -> Tensor:
        """An ordinary tensor that passes gradients to this one. In any mode it has a version."""
        with torch.inference_mode(False), torch.enable_grad():
            copy = differentiable_copy(self)
        copy.__class__ = getattr(self, "ordinary_class", Tensor)
        vars(copy).update(users_attributes(self))
        return copy

    def tolist(self) -> Any:
        return self._ordinary_copy().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        storage = storage_of(self)
        if not storage.backing.alive:
            return f"<the discarded {storage.label}>"
        edge = private.printed_edge(self)
        if edge is None:
            return repr(self._ordinary_copy().requires_grad_(self.requires_grad))
        return private.summary_of(_corners(private.get_data(self), edge).requires_grad_(self.requires_grad))

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.dim() == 0 else object.__format__(self, format_spec)

    def __copy__(self) -> Tensor:
        return self._with_my_attributes(private.get_data(self))

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        """The copy is paged by the same manager, since there may be room for it nowhere else."""
        if not self.is_leaf:
            raise RuntimeError("Only Tensors created explicitly by the user (graph leaves) support deepcopy.")
        storage = storage_of(self)
        if storage not in memo:
            memo[storage] = clone_storage(storage)
        result = memo[id(self)] = self._with_my_attributes(wrap(memo[storage], Layout.of(self)))
        result.__dict__ = copy.deepcopy(result.__dict__, memo)
        result.grad = copy.deepcopy(self.grad, memo)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as the ordinary tensor would, so that it loads where torchspill is not installed."""
        ordinary = self.as_ordinary(self._alias(on_disk=True))
        vars(ordinary).update(users_attributes(self))
        return ordinary.__reduce_ex__(protocol)

    def as_ordinary(self, values: Tensor) -> Tensor:
        """``values``, with the class that this tensor would have if it were not paged."""
        cls = torch.nn.Parameter if isinstance(self, torch.nn.Parameter) else Tensor
        return private.as_class(cls, values, self.requires_grad)  # type: ignore[no-any-return]

    def _with_my_attributes(self, other: Tensor) -> Tensor:
        vars(other).update(users_attributes(self))
        other = other.requires_grad_(self.requires_grad)
        return torch.nn.Parameter(other, self.requires_grad) if private.is_marked_parameter(self) else other


_dispatcher = Dispatcher(PagedTensor)


def _corners(tensor: Any, edge: int) -> Tensor:
    """An ordinary copy of what a summary shows, and of one more index where it leaves some out."""
    long = [dim for dim in range(tensor.dim()) if tensor.shape[dim] > 2 * edge + 1]
    if not long:
        return tensor._ordinary_copy()  # type: ignore[no-any-return]
    dim = max(long, key=tensor.stride)
    ends = tensor.narrow(dim, 0, edge + 1), tensor.narrow(dim, tensor.shape[dim] - edge, edge)
    return torch.cat([_corners(end, edge) for end in ends], dim)


def _wants_a_window(storage: PagedStorage) -> bool:
    """A window is host memory. Of a tensor on a GPU, only a saver can use that: a kernel needs the GPU's."""
    return not storage.on_gpu or _is_called_by_a_saver()


def _is_called_by_a_saver() -> bool:
    return private.calling_module().startswith(_SAVERS)


def wrap(storage: PagedStorage, layout: Layout) -> PagedTensor:
    return _dispatcher.wrap(storage, layout)  # type: ignore[no-any-return]


def users_attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in _OWN_ATTRIBUTES}


def drop_own_attributes(tensor: Tensor) -> None:
    for name in _OWN_ATTRIBUTES:
        vars(tensor).pop(name, None)


def copy_of(layout: Layout, read: Callable[[int, int], UntypedStorage]) -> Tensor:
    """An ordinary tensor with this layout, over only the bytes that it needs ``read`` to copy."""
    start, stop = layout.byte_range()
    return layout._replace(offset=0).over(read(start, stop))


def read_whole(storage: PagedStorage, layout: Layout) -> Tensor:
    """An ordinary copy, as a step of the schedule."""
    pager = storage.pager
    with pager.exclusive():
        pager.prepare()
        return copy_of(layout, lambda start, stop: pager.read(storage, start, stop))


class _OrdinaryCopy(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(paged: Tensor) -> Tensor:
        return read_whole(storage_of(paged), Layout.of(paged)).data  # At version 0.

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:  # type: ignore[override]
        return tangent


differentiable_copy: Callable[[Tensor], Tensor] = _OrdinaryCopy.apply


def clone_storage(storage: PagedStorage) -> PagedStorage:
    as_bytes = Layout(torch.uint8, (storage.nbytes,), (1,), 0)
    with storage.pager.exclusive():
        label = storage.label._replace(kind=Kind.TEMPORARY, role=None)
        clone = storage.pager.create(storage.nbytes, label, 0, storage.device)
    wrap(clone, as_bytes).copy_(wrap(storage, as_bytes))
    return clone


def share_on_assignment(target: Tensor, source: Tensor) -> None:
    """``ordinary.data = paged`` takes the wrapper's own storage, so that must be real just then."""
    if isinstance(source, PagedTensor) and not isinstance(target, PagedTensor):
        storage = storage_of(source)
        with storage.pager.exclusive():
            storage.repoint(source, storage.pager.share(storage, on_disk=False))


def alias_if_paged(value: Any) -> Any:
    return value._alias(on_disk=False) if isinstance(value, PagedTensor) else value
