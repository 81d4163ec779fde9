"""Paged parameters, and the hook that pages their gradients."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from torchspill import _torch as private
from torchspill.memory.paged.lender import Lender, storage_of
from torchspill.memory.paged.tensor import PagedTensor, wrap
from torchspill.memory.stateful.blocks import Kind, Label
from torchspill.memory.stateful.layout import Layout
from torchspill.memory.stateful.storage import lead_of

# Those of its own that a paged tensor's would hide.
_KEPT_BY_A_SUBCLASS = ("__torch_function__", "__copy__", "__deepcopy__")


class PagedParameter(PagedTensor, nn.Parameter):  # type: ignore[misc]
    """What a Parameter's class becomes while it is paged."""

    ordinary_class: type[nn.Parameter] = nn.Parameter

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Libraries write type(parameter)(values) to make another of the same kind.
        return cls.ordinary_class(*args, **kwargs)

    def detach(self) -> Tensor:
        return self._sibling(self) if private.called_by_parameter_constructor() else super().detach()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "Parameter containing:\n" + super().__repr__()

    def __copy__(self) -> Tensor:
        return self._sibling(self)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        source, values = storage_of(self), private.get_data(self).clone()
        if not isinstance(values, PagedTensor):  # Too small to have been paged as a result.
            with source.pager.exclusive():
                storage = source.pager.adopt(values.untyped_storage(), source.label._replace(role=None))
            values = wrap(storage, Layout.of(values))
        with source.pager.exclusive():
            source.pager.relabel(storage_of(values), source.label._replace(role=None))
        result = memo[id(self)] = self._sibling(values)
        return result

    def as_ordinary(self, values: Tensor) -> Tensor:
        return private.as_class(self.ordinary_class, values, self.requires_grad)  # type: ignore[no-any-return]

    def _sibling(self, values: Tensor) -> Tensor:
        shell = storage_of(values).shell(Layout.of(values))
        sibling: Tensor = private.as_class(type(self), shell, self.requires_grad)
        page_future_gradients(sibling)
        return sibling


@functools.cache
def paged_class_for(cls: type[nn.Parameter]) -> type[PagedParameter]:
    """A user's subclass of Parameter keeps its methods."""
    if cls is nn.Parameter:
        return PagedParameter
    kept = {name: inspect.getattr_static(cls, name, None) for name in _KEPT_BY_A_SUBCLASS}
    own = {
        name: value
        for name, value in kept.items()
        if value is not inspect.getattr_static(nn.Parameter, name, None)
    }
    return type(f"Paged{cls.__name__}", (PagedParameter, cls), {"ordinary_class": cls, **own})


def as_subclass(cls: type, values: Tensor, requires_grad: bool) -> Tensor | None:
    """What other libraries' parameters are made by. None for a class that cannot be paged."""
    if cls is not Tensor and not issubclass(cls, nn.Parameter | PagedTensor):
        return None
    paged = PagedTensor if cls is Tensor else cls if issubclass(cls, PagedTensor) else paged_class_for(cls)
    with private.without_torch_function():
        return private.as_class(paged, storage_of(values).shell(Layout.of(values)), requires_grad)  # type: ignore[no-any-return]


def page_future_gradients(parameter: Tensor) -> None:
    can_train = parameter.is_floating_point() or parameter.is_complex()
    if not can_train or parameter.is_inference() or page_gradient in private.post_accumulate_hooks(parameter):
        return
    # A frozen parameter refuses hooks, but may be unfrozen later.
    requires_grad = parameter.requires_grad
    parameter.requires_grad_(True).register_post_accumulate_grad_hook(page_gradient)
    parameter.requires_grad_(requires_grad)


@private.never_compiled_unless_inlined
def page_gradient(parameter: Tensor) -> None:
    """The parameter is paged, or is a DTensor whose local part is."""
    local = parameter if isinstance(parameter, PagedTensor) else private.local_part(parameter)
    if isinstance(local, PagedTensor):
        owner = storage_of(local)
        _, name, role = owner.backing.label
        page_gradient_as(parameter, owner.pager, Label(Kind.GRADIENT, name, ("gradient", role)))


def page_gradient_as(parameter: Tensor, pager: Lender, label: Label) -> None:
    # A gradient that requires grad is part of a graph for second derivatives, and must stay in it.
    if (whole := parameter.grad) is None or whole.requires_grad or private.is_making_a_graph():
        return
    gradient = whole if type(whole) is Tensor else private.local_part(whole)
    if isinstance(gradient, PagedTensor):
        storage = storage_of(gradient)
        if storage.label.kind is Kind.TEMPORARY:
            with storage.pager.exclusive():
                storage.pager.relabel(storage, label)
    elif private.is_ordinary(gradient) and _can_take(pager, gradient) and not _is_in_a_bucket(gradient):
        layout = Layout.of(gradient)
        # FSDP2 cuts a layer's gradients from one buffer, which could be freed only all at once.
        cut_out = gradient is not whole and layout.is_dense()
        in_place = None if cut_out else pager.keep_in_place(gradient, label)
        paged = _move(gradient, pager, label, cut_out) if in_place is None else wrap(in_place, layout)
        if gradient is whole:
            parameter.grad = paged
        else:
            private.set_local_part(whole, paged)


def _move(gradient: Tensor, pager: Lender, label: Label, cut_out: bool) -> Tensor:
    layout = Layout.of(gradient)
    with pager.exclusive():
        pager.prepare()
        pager.deferrals.run_overdue()
        if not cut_out:
            return wrap(pager.adopt(gradient.untyped_storage(), label), layout)
        storage = pager.create(
            gradient.nbytes, label, lead_of(gradient.data_ptr(), gradient.device), gradient.device
        )
        with torch.no_grad():
            return wrap(storage, layout._replace(offset=0)).copy_(gradient)


def _can_take(pager: Lender, gradient: Tensor) -> bool:
    return not pager.closed and (gradient.is_cpu or pager.already_serves(gradient.device))


def _is_in_a_bucket(gradient: Tensor) -> bool:
    """DDP holds such a view itself, and would average with other rounding if it did not find it again."""
    return private.base_of(gradient) is not None and private.other_holders(gradient) > 1
